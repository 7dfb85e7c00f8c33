//! A relation with a short log for each of many things, which is read and written without SQL.

use super::insert::Inserter;
use crate::pg::process::lock::{self, Lock, Wait};
use crate::pg::runtime::memory::in_scratch_memory;
use crate::pg::runtime::text;
use crate::pg::sql::call::{parse, to_datum};
use crate::pg::storage::relation::Relation;
use crate::pg::{Oid, check_for_interrupts};
use pgrx::pg_sys::{self, Datum, ScanDirection, ScanKeyData};
use serde::de::DeserializeOwned;
use serde_json::Value;
use std::ffi::CStr;
use std::ops::ControlFlow;

pub(super) const DATABASE: &CStr = c"datid";

/// What a log is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Key {
    /// Invalid for the store's own, so that a copy of that keeps its rows.
    pub database: Oid,
    pub oid: Oid,
}

impl Key {
    pub const fn here(oid: Oid) -> Self {
        Self { database: Oid::INVALID, oid }
    }
}

/// Its first columns are an OID, `number` and `run_id`. They are its unique key, after `datid` if
/// it has that.
pub struct Log {
    key: Relation,
    /// Their locks keep an insert from waiting.
    _other_indexes: Vec<Relation>,
    pub(super) table: Relation,
    columns: Vec<(String, Oid)>,
    database: Option<usize>,
}

/// `None` if they are not those of a log.
pub(super) fn columns(table: &Relation) -> Option<Vec<(String, Oid)>> {
    // SAFETY: the table is open.
    let shape = unsafe { pgrx::PgTupleDesc::from_pg_unchecked((*table.raw()).rd_att) };
    let columns: Vec<_> = shape.iter().map(|c| (c.name().to_owned(), c.atttypid)).collect();
    let types = [pg_sys::OIDOID, pg_sys::INT8OID, pg_sys::INT8OID];
    columns.iter().map(|column| column.1).take(3).eq(types).then_some(columns)
}

/// Whether it has every row, in our order. What a `REINDEX CONCURRENTLY` has left may not.
fn is_key(index: &Relation, columns: &[i16]) -> bool {
    // SAFETY: an open index has its `pg_index` row, and options for each of its key columns.
    index.read(|entry| unsafe {
        let (row, predicate) = (&*entry.rd_index, pg_sys::Anum_pg_index_indpred as i32);
        row.indisvalid
            && row.indisunique
            && row.indkey.values.as_slice(row.indnkeyatts as usize) == columns
            && std::slice::from_raw_parts(entry.rd_indoption, columns.len()).iter().all(|&o| o == 0)
            && pg_sys::heap_attisnull(entry.rd_indextuple, predicate, std::ptr::null_mut())
    })
}

pub struct Entry<'a> {
    log: &'a Log,
    datums: Vec<Datum>,
    nulls: Vec<bool>,
    place: pg_sys::ItemPointerData,
    length: u32,
}

impl Entry<'_> {
    pub fn key(&self) -> Key {
        let oid = |at: usize| Oid::from(self.datums[at].value() as u32);
        Key { database: self.log.database.map_or(Oid::INVALID, oid), oid: oid(0) }
    }

    pub fn number(&self) -> i64 {
        self.datums[1].value() as i64
    }

    pub fn run_id(&self) -> i64 {
        self.datums[2].value() as i64
    }

    fn find(&self, name: &str, kind: Oid) -> Option<Datum> {
        let at = self.log.columns.iter().position(|c| c.0 == name && c.1 == kind)?;
        (!self.nulls[at]).then(|| self.datums[at])
    }

    /// Whether it has that column, with a value.
    pub fn has(&self, name: &str) -> bool {
        self.log
            .columns
            .iter()
            .zip(&self.nulls)
            .any(|(column, is_null)| column.0 == name && !is_null)
    }

    pub fn bigint(&self, name: &str) -> Option<i64> {
        Some(self.find(name, pg_sys::INT8OID)?.value() as i64)
    }

    pub fn text(&self, name: &str) -> Option<String> {
        self.printed(name, pg_sys::TEXTOID, pg_sys::F_TEXTOUT)
    }

    /// In microseconds, as `store::clock` counts.
    pub fn time(&self, name: &str) -> Option<i64> {
        Some(self.find(name, pg_sys::TIMESTAMPTZOID)?.value() as i64)
    }

    /// What it takes in the heap and in the TOAST table.
    pub fn bytes(&self) -> u64 {
        let has_length =
            |kind| [pg_sys::TEXTOID, pg_sys::TEXTARRAYOID, pg_sys::JSONBOID].contains(kind);
        let columns = self.log.columns.iter().zip(self.datums.iter().zip(&self.nulls));
        let long = columns.filter(|((_, kind), (_, is_null))| has_length(kind) && !**is_null);
        // SAFETY: each is a varlena, in a buffer that the scan has pinned.
        let outside = long.map(|(_, (&datum, _))| unsafe {
            let is_outside = pgrx::varlena::varatt_is_1b_e(datum.cast_mut_ptr());
            if is_outside { pg_sys::toast_datum_size(datum) as u64 } else { 0 }
        });
        u64::from(self.length) + outside.sum::<u64>()
    }

    /// The value of a `jsonb` column, if it has one that we can read.
    pub fn json<T: DeserializeOwned>(&self, name: &str) -> Option<T> {
        serde_json::from_str(&self.printed(name, pg_sys::JSONBOID, pg_sys::F_JSONB_OUT)?).ok()
    }

    fn printed(&self, name: &str, kind: Oid, output: u32) -> Option<String> {
        let datum = self.find(name, kind)?;
        // SAFETY: the datum is of the function's type, in a buffer that the scan has pinned.
        Some(in_scratch_memory(|| unsafe {
            text::from_server(pg_sys::OidOutputFunctionCall(output.into(), datum))
        }))
    }
}

fn condition(column: usize, strategy: u32, function: u32, value: Datum) -> ScanKeyData {
    let (mut key, column) = (ScanKeyData::default(), column as i16 + 1);
    // SAFETY: fills in a local.
    unsafe { pg_sys::ScanKeyInit(&mut key, column, strategy as u16, function.into(), value) };
    key
}

fn is_oid(column: usize, oid: Oid) -> ScanKeyData {
    condition(column, pg_sys::BTEqualStrategyNumber, pg_sys::F_OIDEQ, oid.into())
}

impl Log {
    /// `None` if none of `indexes` is its key.
    pub(super) fn new(
        table: Relation,
        columns: Vec<(String, Oid)>,
        mut indexes: Vec<Relation>,
    ) -> Option<Self> {
        let is_database =
            |c: &(String, Oid)| c.0.as_bytes() == DATABASE.to_bytes() && c.1 == pg_sys::OIDOID;
        let database = columns.iter().position(is_database);
        let wanted = Vec::from_iter(database.into_iter().chain(0..3).map(|at| at as i16 + 1));
        let key = indexes.swap_remove(indexes.iter().position(|index| is_key(index, &wanted))?);
        Some(Self { key, _other_indexes: indexes, table, columns, database })
    }

    /// Of its heap, its key and its TOAST table, used or not.
    pub fn bytes(&self) -> u64 {
        let toast = self
            .table
            .class
            .toast
            .and_then(|toast| Relation::open(toast, Lock::Inspect, Wait::No).ok());
        let parts = [&self.table, &self.key].into_iter().chain(&toast);
        parts.map(|part| u64::from(part.pages()) * u64::from(pg_sys::BLCKSZ)).sum()
    }

    /// Until the transaction ends. It keeps nobody from reading or writing. False if another
    /// transaction has the claim, and it is not to `wait` for that.
    pub fn claim(&self, wait: bool) -> bool {
        lock::claim(&self.key.class, wait)
    }

    fn in_database(&self, database: Oid) -> Vec<ScanKeyData> {
        Vec::from_iter(self.database.map(|column| is_oid(column, database)))
    }

    fn about(&self, key: Key, also: Option<ScanKeyData>) -> Vec<ScanKeyData> {
        let mut conditions = self.in_database(key.database);
        conditions.extend([is_oid(0, key.oid)].into_iter().chain(also));
        conditions
    }

    /// Goes from the last key and the newest entry backward. It sees all that is committed by now,
    /// and takes no predicate lock.
    fn scan<R>(
        &self,
        mut conditions: Vec<ScanKeyData>,
        mut visit: impl FnMut(&Entry) -> ControlFlow<R>,
    ) -> Option<R> {
        let (table, width) = (self.table.raw(), self.columns.len());
        let (datums, nulls) = (vec![Datum::from(0); width], vec![true; width]);
        let mut entry = Entry { log: self, datums, nulls, place: Default::default(), length: 0 };
        // SAFETY: both relations are open, the arrays have a place for each column, and a row is
        // used only until the next is fetched. After an error the abort ends the scan.
        unsafe {
            let (snapshot, count) = (&raw mut pg_sys::SnapshotSelfData, conditions.len() as i32);
            let (key, conditions) = (self.key.raw(), conditions.as_mut_ptr());
            let scan = pg_sys::systable_beginscan_ordered(table, key, snapshot, count, conditions);
            let (mut result, backward) = (None, ScanDirection::BackwardScanDirection);
            while result.is_none()
                && let Some(row) = pg_sys::systable_getnext_ordered(scan, backward).as_mut()
            {
                check_for_interrupts();
                let (datums, nulls) = (entry.datums.as_mut_ptr(), entry.nulls.as_mut_ptr());
                pg_sys::heap_deform_tuple(row, (*table).rd_att, datums, nulls);
                (entry.place, entry.length) = (row.t_self, row.t_len);
                result = visit(&entry).break_value();
            }
            pg_sys::systable_endscan_ordered(scan);
            result
        }
    }

    /// Each key's entries come together, newest first.
    pub fn each(&self, mut visit: impl FnMut(&Entry)) {
        self.scan::<()>(Vec::new(), |entry| {
            visit(entry);
            ControlFlow::Continue(())
        });
    }

    pub fn newest<R>(&self, key: Key, read: impl Fn(&Entry) -> R) -> Option<R> {
        self.find(key, |entry| Some(read(entry)))
    }

    /// From the newest entry for which `read` gives something.
    pub fn find<R>(&self, key: Key, read: impl Fn(&Entry) -> Option<R>) -> Option<R> {
        let visit =
            |entry: &Entry| read(entry).map_or(ControlFlow::Continue(()), ControlFlow::Break);
        self.scan(self.about(key, None), visit)
    }

    /// The newest entry of each key in a database, at one descent of the index for each.
    pub fn all_newest<R>(&self, database: Oid, read: impl Fn(&Entry) -> R) -> Vec<(Oid, R)> {
        let mut found: Vec<(Oid, R)> = Vec::new();
        loop {
            let mut conditions = self.in_database(database);
            conditions.extend(found.last().map(|(last, _)| {
                condition(0, pg_sys::BTLessStrategyNumber, pg_sys::F_OIDLT, (*last).into())
            }));
            match self.scan(conditions, |entry| ControlFlow::Break((entry.key().oid, read(entry))))
            {
                Some(next) => found.push(next),
                None => return found,
            }
        }
    }

    /// The other databases that it has entries for.
    pub fn databases(&self) -> Vec<Oid> {
        let mut found: Vec<Oid> = Vec::new();
        while let Some(column) = self.database {
            let below = found.last().map(|&last| {
                condition(column, pg_sys::BTLessStrategyNumber, pg_sys::F_OIDLT, last.into())
            });
            match self.scan(Vec::from_iter(below), |entry| ControlFlow::Break(entry.key().database))
            {
                None | Some(Oid::INVALID) => break,
                Some(next) => found.push(next),
            }
        }
        found
    }

    /// Adds rows, whose fields are matched to columns by name, and keeps the newest `keep` of each
    /// key. A string for a `jsonb` column is JSON text. Returns their bytes.
    pub fn append(&self, run_id: i64, keep: i64, rows: &[(Key, Value)]) -> u64 {
        let mut bytes = 0;
        let mut append = |inserter: &Inserter, key: Key, row: &Value| {
            let number = self.newest(key, |entry| entry.number()).unwrap_or(0) + 1;
            if number > keep {
                self.remove_up_to(key, number - keep);
            }
            let first = [key.oid.into(), number.into(), run_id.into()].map(|datum| (datum, false));
            let rest = self.columns.iter().enumerate().skip(first.len());
            let rest = rest.map(|(at, (name, kind))| match &row[name] {
                _ if Some(at) == self.database => (key.database.into(), false),
                Value::Null => (Datum::from(0), true),
                Value::String(json) if *kind == pg_sys::JSONBOID => (parse(json, *kind), false),
                value => (to_datum(value, *kind), false),
            });
            let (mut datums, mut nulls): (Vec<_>, Vec<_>) = first.into_iter().chain(rest).unzip();
            // SAFETY: a datum of the right type for each column.
            unsafe {
                let shape = (*self.table.raw()).rd_att;
                let row = pg_sys::heap_form_tuple(shape, datums.as_mut_ptr(), nulls.as_mut_ptr());
                bytes += u64::from((*row).t_len);
                inserter.insert(row);
            }
        };
        if !rows.is_empty() {
            // SAFETY: a log that is written has been opened with the locks for that.
            unsafe {
                Inserter::with(&self.table, |inserter| {
                    for (key, row) in rows {
                        in_scratch_memory(|| append(inserter, *key, row));
                    }
                });
            }
        }
        bytes
    }

    pub fn remove_all(&self, key: Key) {
        self.remove(self.about(key, None), false, |_| true);
    }

    /// It asks about the newest first.
    pub fn remove_where(&self, key: Key, is_due: impl FnMut(&Entry) -> bool) {
        self.remove(self.about(key, None), false, is_due);
    }

    fn remove_up_to(&self, key: Key, number: i64) {
        let old = condition(1, pg_sys::BTLessEqualStrategyNumber, pg_sys::F_INT8LE, number.into());
        self.remove(self.about(key, Some(old)), false, |_| true);
    }

    pub(super) fn empty(&self, spared: Option<Key>) {
        self.remove(Vec::new(), true, |entry| Some(entry.key()) != spared);
    }

    /// Unless it is to `wait`, it passes over a row that another transaction is removing.
    fn remove(&self, which: Vec<ScanKeyData>, wait: bool, mut is_due: impl FnMut(&Entry) -> bool) {
        // SAFETY: not in parallel mode. A row of the current command could not be deleted.
        unsafe { pg_sys::CommandCounterIncrement() };
        self.scan::<()>(which, |entry| {
            let (mut place, mut failure) = (entry.place, pg_sys::TM_FailureData::default());
            if is_due(entry) {
                // SAFETY: the scan's pin keeps the row in its place.
                unsafe {
                    let (command, none) = (pg_sys::GetCurrentCommandId(true), std::ptr::null_mut());
                    let table = self.table.raw();
                    pg_sys::heap_delete(
                        table,
                        &mut place,
                        command,
                        none,
                        wait,
                        &mut failure,
                        false,
                    );
                }
            }
            ControlFlow::Continue(())
        });
    }
}
