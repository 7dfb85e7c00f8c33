//! The extension's own rows, a short log for every relation.
//!
//! They are read and written as the server does its catalogs, without SQL. So no search path,
//! trigger or isolation level has a say: under `SERIALIZABLE`, two runs that used SQL would make
//! each other's commit fail. Only `reset` waits for another transaction.

use super::call::{parse, to_datum};
use super::insert;
use crate::pg::Oid;
use crate::pg::catalog::extension::{self, NAME};
use crate::pg::catalog::{self, security};
use crate::pg::process::lock::{Lock, Wait};
use crate::pg::process::lock_tag;
use crate::pg::runtime::error::{Code, Error};
use crate::pg::runtime::memory::in_scratch_memory;
use crate::pg::runtime::{settings, text, transaction};
use crate::pg::storage::relation::{Relation, Unavailable};
use pgrx::pg_sys::{self, Datum, ScanDirection};
use serde::Serialize;
use serde_json::Value;
use std::ffi::CStr;
use std::ops::ControlFlow;

const HISTORY: &CStr = c"history_rows";
const STATE: &CStr = c"state_rows";
const JOBS: &CStr = c"job_rows";
const RUN_ID: &CStr = c"run_id";

/// The logs, open for writing.
pub struct Store {
    pub history: Log,
    pub state: Log,
    run_id: Relation,
    extension: Extension,
}

impl Store {
    /// `Ok(None)` in a database that has no store of our layout. A cancel is raised, and any other
    /// error is returned. Needs a snapshot that protects rows: not one of `each_vacuum`.
    pub fn read_state<R>(body: impl FnOnce(&Log) -> R) -> Result<Option<R>, Error> {
        let Some(extension) = Extension::find() else { return Ok(None) };
        unless_cancelled(|| Ok(Some(body(&extension.log(STATE, Lock::Inspect)?))))
    }

    /// As `read_state`. Like `ANALYZE`, it writes in a read-only transaction too.
    pub fn write<R>(body: impl FnOnce(&Store) -> R) -> Result<Option<R>, Error> {
        let Some(extension) = Extension::find() else { return Ok(None) };
        let run = || {
            // The lock that an index takes is the one for changing rows.
            let store = Store {
                run_id: extension.open(RUN_ID, Lock::Index)?,
                history: extension.log(HISTORY, Lock::Index)?,
                state: extension.log(STATE, Lock::Index)?,
                extension,
            };
            [&store.history, &store.state].iter().for_each(|log| log.table.keep_lock());
            // SAFETY: a variable of this process. After an error the abort restores it.
            let was_read_only = unsafe { (&raw mut pg_sys::XactReadOnly).replace(false) };
            let result = security::as_role(store.run_id.form().relowner, || body(&store));
            // SAFETY: as above.
            unsafe { pg_sys::XactReadOnly = was_read_only };
            Ok(Some(result))
        };
        // By then the transaction has its XID, so only the disk or a user's index can fail it.
        if transaction::may_write_in_subtransaction() { unless_cancelled(run) } else { run() }
    }

    /// The log of jobs, which is kept by role.
    pub fn jobs(&self) -> Log {
        let log =
            self.extension.log(JOBS, Lock::Index).unwrap_or_else(|flaw| Error::from(flaw).raise());
        log.table.keep_lock();
        log
    }

    /// Not by `nextval`, which would change what `lastval` tells the caller.
    pub fn next_run_id(&self) -> i64 {
        let (sequence, tag) =
            (Datum::from(self.run_id.oid()), lock_tag::claim_on(&self.run_id.class));
        let mode = pg_sys::ExclusiveLock as pg_sys::LOCKMODE;
        // SAFETY: each function gets the types that it takes. Nothing waits under the lock.
        unsafe {
            pg_sys::LockAcquire(&tag, mode, false, false);
            let last =
                pgrx::direct_function_call(pg_sys::pg_sequence_last_value, &[Some(sequence)]);
            let next: i64 = last.unwrap_or(0) + 1;
            pgrx::direct_function_call::<i64>(
                pg_sys::setval_oid,
                &[Some(sequence), Some(next.into())],
            );
            pg_sys::LockRelease(&tag, mode, false);
            next
        }
    }
}

/// Empties every log. It deletes rows under the lock that runs take, so they go on recording.
pub fn reset() {
    // SAFETY: checks this process's state, given a C string.
    unsafe { pg_sys::PreventCommandIfReadOnly(c"vacuum_ext.reset_history()".as_ptr()) };
    let emptied = Store::write(|store| {
        for log in [&store.history, &store.state, &store.jobs()] {
            log.remove(&mut [], true);
        }
    });
    emptied
        .and_then(|done| done.ok_or_else(|| Flaw::of(HISTORY, Trouble::Altered).into()))
        .unwrap_or_else(|e| e.raise());
}

fn unless_cancelled<R>(body: impl FnOnce() -> Result<R, Error>) -> Result<R, Error> {
    match transaction::attempt(body) {
        Err(error) if error.code == Code::ERRCODE_QUERY_CANCELED => error.raise(),
        result => result?,
    }
}

#[derive(Clone, Copy)]
struct Extension {
    oid: Oid,
    schema: Oid,
}

impl Extension {
    /// `None` also in parallel mode, which allows no subtransaction, and while older SQL has a
    /// store of another layout.
    fn find() -> Option<Self> {
        // SAFETY: reads this process's state.
        let this = Self::installed().filter(|_| !unsafe { pg_sys::IsInParallelMode() })?;
        (this.member(HISTORY).is_some() || extension::older_version().is_none()).then_some(this)
    }

    fn installed() -> Option<Self> {
        let found = |oid: Oid| Some(oid).filter(|&oid| oid != pg_sys::InvalidOid);
        // SAFETY: catalog lookups by a C string. The schema's is the cheaper, so it comes first.
        unsafe {
            let schema = found(pg_sys::get_namespace_oid(NAME.as_ptr(), true))?;
            Some(Self { oid: found(pg_sys::get_extension_oid(NAME.as_ptr(), true))?, schema })
        }
    }

    /// Anybody may create a schema of this name, so its relations need not be the extension's.
    fn member(self, name: &CStr) -> Option<Oid> {
        // SAFETY: catalog lookups by a C string and by value.
        unsafe {
            let oid = pg_sys::get_relname_relid(name.as_ptr(), self.schema);
            let extension = pg_sys::getExtensionOfObject(pg_sys::RelationRelationId, oid);
            (extension == self.oid).then_some(oid)
        }
    }

    fn open(self, name: &CStr, lock: Lock) -> Result<Relation, Flaw> {
        match self.member(name).map(|oid| Relation::open(oid, lock, Wait::No)) {
            Some(Ok(relation)) => Ok(relation),
            Some(Err(Unavailable::Locked)) => Err(Flaw::of(name, Trouble::Locked)),
            Some(Err(Unavailable::Dropped)) | None => Err(Flaw::of(name, Trouble::Altered)),
        }
    }

    /// A log that is not populated is written like any other: its `REFRESH` selects from itself.
    fn log(self, name: &CStr, lock: Lock) -> Result<Log, Flaw> {
        let table = self.open(name, lock)?;
        // SAFETY: the table is open.
        let shape = unsafe { pgrx::PgTupleDesc::from_pg_unchecked((*table.raw()).rd_att) };
        let columns: Vec<_> = shape.iter().map(|c| (c.name().to_owned(), c.atttypid)).collect();
        let types = [pg_sys::OIDOID, pg_sys::INT8OID, pg_sys::INT8OID];
        if !columns.iter().map(|column| column.1).take(3).eq(types) {
            return Err(Flaw::of(name, Trouble::Altered));
        }
        let mut indexes = indexes_of(&table, lock).ok_or(Flaw::of(name, Trouble::Locked))?;
        let key = indexes.iter().position(is_key).ok_or(Flaw::of(name, Trouble::Keyless))?;
        Ok(Log { key: indexes.swap_remove(key), _other_indexes: indexes, table, columns })
    }
}

/// All that the executor or the planner would lock. `None` if that would wait.
fn indexes_of(table: &Relation, lock: Lock) -> Option<Vec<Relation>> {
    // SAFETY: the table is open.
    let oids = unsafe { catalog::index_oids(table.raw()) };
    let opened = oids.into_iter().map(|oid| Relation::open(oid, lock, Wait::No));
    opened.filter(|index| !matches!(index, Err(Unavailable::Dropped))).map(Result::ok).collect()
}

/// Whether it has every row, in our order. What a `REINDEX CONCURRENTLY` has left may not.
fn is_key(index: &Relation) -> bool {
    // SAFETY: an open index has its `pg_index` row, and options for each of its key columns.
    index.read(|entry| unsafe {
        let (row, predicate) = (&*entry.rd_index, pg_sys::Anum_pg_index_indpred as i32);
        row.indisvalid
            && row.indisunique
            && row.indkey.values.as_slice(row.indnkeyatts as usize) == [1, 2, 3]
            && std::slice::from_raw_parts(entry.rd_indoption, 3) == [0; 3]
            && pg_sys::heap_attisnull(entry.rd_indextuple, predicate, std::ptr::null_mut())
    })
}

/// What is wrong with one of the store's relations.
#[derive(Serialize)]
pub struct Flaw {
    relation: String,
    trouble: Trouble,
}

#[derive(Serialize)]
#[serde(rename_all = "snake_case")]
enum Trouble {
    Locked,
    Altered,
    Keyless,
    /// SQL cannot read it.
    Unpopulated,
}

impl Flaw {
    fn of(relation: &CStr, trouble: Trouble) -> Self {
        Self { relation: relation.to_string_lossy().into_owned(), trouble }
    }
}

impl From<Flaw> for Error {
    fn from(Flaw { relation, .. }: Flaw) -> Self {
        Error::new(
            Code::ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
            format!("vacuum_ext.{relation} is locked, or has been altered or dropped"),
            "The check recording of vacuum_ext.health() says which, and has the remedy.",
        )
    }
}

/// Opens the store as a run would, so it waits for no lock, and it keeps none.
pub fn flaws() -> Vec<Flaw> {
    let Some(extension) = Extension::installed() else {
        return vec![Flaw::of(HISTORY, Trouble::Altered)];
    };
    let of_log = |name| match extension.log(name, Lock::Index) {
        Ok(log) => (!log.table.form().relispopulated).then(|| Flaw::of(name, Trouble::Unpopulated)),
        Err(flaw) => Some(flaw),
    };
    let of_logs = [HISTORY, JOBS, STATE].into_iter().filter_map(of_log);
    of_logs.chain(extension.open(RUN_ID, Lock::Index).err()).collect()
}

/// A relation whose first columns and unique key are `relid`, `number` and `run_id`.
pub struct Log {
    key: Relation,
    /// Their locks keep an insert from waiting.
    _other_indexes: Vec<Relation>,
    table: Relation,
    columns: Vec<(String, Oid)>,
}

pub struct Entry<'a> {
    log: &'a Log,
    datums: Vec<Datum>,
    nulls: Vec<bool>,
    place: pg_sys::ItemPointerData,
}

impl Entry<'_> {
    pub fn relation(&self) -> Oid {
        Oid::from(self.datums[0].value() as u32)
    }

    fn number(&self) -> i64 {
        self.datums[1].value() as i64
    }

    pub fn run_id(&self) -> i64 {
        self.datums[2].value() as i64
    }

    /// The value of a `jsonb` column. Null if it has none that we can read.
    pub fn json(&self, name: &str) -> Value {
        let found = self.log.columns.iter().position(|c| c.0 == name && c.1 == pg_sys::JSONBOID);
        let Some(at) = found.filter(|&at| !self.nulls[at]) else { return Value::Null };
        let output = Oid::from(pg_sys::F_JSONB_OUT);
        let json = in_scratch_memory(|| {
            // SAFETY: the datum is jsonb, in a buffer that the scan has pinned.
            unsafe { text::from_server(pg_sys::OidOutputFunctionCall(output, self.datums[at])) }
        });
        serde_json::from_str(&json).unwrap_or_default()
    }
}

fn condition(column: i16, strategy: u32, function: u32, value: Datum) -> pg_sys::ScanKeyData {
    let mut key = pg_sys::ScanKeyData::default();
    // SAFETY: fills in a local.
    unsafe { pg_sys::ScanKeyInit(&mut key, column, strategy as u16, function.into(), value) };
    key
}

fn about(relation: Oid) -> pg_sys::ScanKeyData {
    condition(1, pg_sys::BTEqualStrategyNumber, pg_sys::F_OIDEQ, relation.into())
}

impl Log {
    /// Sees all that is committed by now, and takes no predicate lock.
    fn scan<R>(
        &self,
        conditions: &mut [pg_sys::ScanKeyData],
        direction: ScanDirection::Type,
        mut visit: impl FnMut(&Entry) -> ControlFlow<R>,
    ) -> Option<R> {
        let (table, width) = (self.table.raw(), self.columns.len());
        let (datums, nulls) = (vec![Datum::from(0); width], vec![true; width]);
        let mut entry = Entry { log: self, datums, nulls, place: Default::default() };
        // SAFETY: both relations are open, the arrays have a place for each column, and a row is
        // used only until the next is fetched. After an error the abort ends the scan.
        unsafe {
            let (snapshot, count) = (&raw mut pg_sys::SnapshotSelfData, conditions.len() as i32);
            let (key, conditions) = (self.key.raw(), conditions.as_mut_ptr());
            let scan = pg_sys::systable_beginscan_ordered(table, key, snapshot, count, conditions);
            let mut result = None;
            while result.is_none()
                && let Some(row) = pg_sys::systable_getnext_ordered(scan, direction).as_mut()
            {
                let (datums, nulls) = (entry.datums.as_mut_ptr(), entry.nulls.as_mut_ptr());
                pg_sys::heap_deform_tuple(row, (*table).rd_att, datums, nulls);
                entry.place = row.t_self;
                result = visit(&entry).break_value();
            }
            pg_sys::systable_endscan_ordered(scan);
            result
        }
    }

    pub fn newest<R>(&self, relation: Oid, read: impl Fn(&Entry) -> R) -> Option<R> {
        let backward = ScanDirection::BackwardScanDirection;
        self.scan(&mut [about(relation)], backward, |entry| ControlFlow::Break(read(entry)))
    }

    /// The newest entry of each relation, at one descent of the index for each.
    pub fn all_newest<R>(&self, read: impl Fn(&Entry) -> R) -> Vec<(Oid, R)> {
        let mut found: Vec<(Oid, R)> = Vec::new();
        loop {
            crate::pg::check_for_interrupts();
            let below = found.last().map(|(last, _)| {
                condition(1, pg_sys::BTLessStrategyNumber, pg_sys::F_OIDLT, (*last).into())
            });
            let mut conditions = Vec::from_iter(below);
            let take = |entry: &Entry| ControlFlow::Break((entry.relation(), read(entry)));
            match self.scan(&mut conditions, ScanDirection::BackwardScanDirection, take) {
                Some(next) => found.push(next),
                None => return found,
            }
        }
    }

    /// Adds `row`, whose fields are matched to columns by name, and keeps the newest `keep`.
    /// A string for a `jsonb` column is JSON text.
    pub fn append(&self, relation: Oid, run_id: i64, row: &Value, keep: i64) {
        in_scratch_memory(|| {
            let number = self.newest(relation, |entry| entry.number()).unwrap_or(0) + 1;
            if number > keep {
                self.remove_up_to(relation, number - keep);
            }
            let key = [relation.into(), number.into(), run_id.into()].map(|datum| (datum, false));
            let rest = self.columns[key.len()..].iter().map(|(name, kind)| match &row[name] {
                Value::Null => (Datum::from(0), true),
                time if *kind == pg_sys::TIMESTAMPTZOID => (to_datum(time, pg_sys::INT8OID), false),
                Value::String(json) if *kind == pg_sys::JSONBOID => (parse(json, *kind), false),
                value => (to_datum(value, *kind), false),
            });
            let (mut datums, mut nulls): (Vec<_>, Vec<_>) = key.into_iter().chain(rest).unzip();
            // SAFETY: a datum of the right type for each column. A log that is written has been
            // opened with the locks for that.
            unsafe {
                let (table, datums) = (self.table.raw(), datums.as_mut_ptr());
                let row = pg_sys::heap_form_tuple((*table).rd_att, datums, nulls.as_mut_ptr());
                insert::row(&self.table, row);
                pg_sys::CommandCounterIncrement();
            }
        });
    }

    pub fn remove_all(&self, relation: Oid) {
        self.remove_up_to(relation, i64::MAX);
    }

    pub fn remove_run(&self, relation: Oid, run_id: i64) {
        let run = condition(3, pg_sys::BTEqualStrategyNumber, pg_sys::F_INT8EQ, run_id.into());
        self.remove(&mut [about(relation), run], false);
    }

    fn remove_up_to(&self, relation: Oid, number: i64) {
        let old = condition(2, pg_sys::BTLessEqualStrategyNumber, pg_sys::F_INT8LE, number.into());
        self.remove(&mut [about(relation), old], false);
    }

    /// Unless it is to `wait`, it passes over a row that another transaction is removing.
    fn remove(&self, which: &mut [pg_sys::ScanKeyData], wait: bool) {
        self.scan(which, ScanDirection::ForwardScanDirection, |entry| {
            let (mut place, mut failure) = (entry.place, pg_sys::TM_FailureData::default());
            // SAFETY: the scan's pin keeps the row in its place.
            unsafe {
                let (command, no_check) = (pg_sys::GetCurrentCommandId(true), std::ptr::null_mut());
                let table = self.table.raw();
                pg_sys::heap_delete(
                    table,
                    &mut place,
                    command,
                    no_check,
                    wait,
                    &mut failure,
                    false,
                );
            }
            ControlFlow::<()>::Continue(())
        });
    }
}

/// Marks a heap as being looked after until the transaction ends. False if somebody else has.
/// It is not a lock on the heap, so asking makes no run yield.
pub fn try_claim(heap: &crate::pg::catalog::Class) -> bool {
    let tag = lock_tag::claim_on(heap);
    // SAFETY: locks by value.
    let result = unsafe { pg_sys::LockAcquire(&tag, pg_sys::ExclusiveLock as _, false, true) };
    result != pg_sys::LockAcquireResult::LOCKACQUIRE_NOT_AVAIL
}

/// While it lives, `job_history` shows the job as running.
pub struct Running(pg_sys::LOCKTAG);

impl Running {
    const MODE: pg_sys::LOCKMODE = pg_sys::AccessShareLock as _;

    pub fn new(run_id: i64) -> Self {
        let (tag, for_session) = (lock_tag::job(run_id), true);
        // SAFETY: locks by value, in a mode that waits for nobody.
        unsafe { pg_sys::LockAcquire(&tag, Self::MODE, for_session, false) };
        Self(tag)
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            // SAFETY: unlocks by value.
            unsafe { pg_sys::LockRelease(&self.0, Self::MODE, true) };
        }
    }
}

/// Whether `job_history` can be read, and without a wait. It then can until the transaction ends.
pub fn jobs_are_readable() -> bool {
    let open = || {
        let extension = Extension::installed()?;
        let [view, rows] =
            [c"job_history", JOBS].map(|name| extension.open(name, Lock::Inspect).ok());
        let rows = rows.filter(|rows| rows.form().relispopulated)?;
        Some((indexes_of(&rows, Lock::Inspect)?, [view?, rows]))
    };
    let Some((indexes, relations)) = open() else { return false };
    indexes.iter().chain(&relations).for_each(Relation::keep_lock);
    true
}

/// Lets the current transaction commit without waiting for the disk or for a standby.
pub fn commit_lazily() {
    settings::set(c"synchronous_commit", c"off", pg_sys::GucAction::GUC_ACTION_LOCAL);
}

/// Makes the current transaction's commit wait for the disk, and not for a standby.
pub fn commit_locally() {
    settings::set(c"synchronous_commit", c"local", pg_sys::GucAction::GUC_ACTION_LOCAL);
}

/// Now, as a `timestamptz` column takes it: in microseconds.
pub fn clock() -> i64 {
    // SAFETY: reads the clock.
    unsafe { pg_sys::GetCurrentTimestamp() }
}

/// Differs after `pg_upgrade`, and after a restore from a dump.
pub fn cluster_id() -> u64 {
    // SAFETY: reads the control file's copy in shared memory.
    unsafe { pg_sys::GetSystemIdentifier() }
}

/// An XID that is in use or past, with its epoch.
pub fn widen(xid: model::layout::xid::Xid) -> u64 {
    // SAFETY: reads the shared counter under its lock.
    let next = unsafe { pg_sys::ReadNextFullTransactionId() }.value;
    next.saturating_sub((next as u32).wrapping_sub(xid.0).into())
}
