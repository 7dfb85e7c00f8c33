//! Who holds back cleanup, and who holds a table's lock.

use crate::pg::Oid;
use crate::pg::catalog::{self, Class, security};
use crate::pg::heap::remote;
use crate::pg::process::proc_array;
use crate::pg::runtime::memory::in_scratch_memory;
use crate::pg::runtime::transaction::is_standby;
use crate::pg::sql::views;
use crate::pg::stats::aging;
use model::layout::xid::Xid;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;

/// The columns of `vacuum_ext.blocker`, and the oldest XID that it holds for each class of table.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Blocker {
    kind: String,
    identifier: String,
    database: Option<String>,
    xid_age: u32,
    since: Option<String>,
    remedy: String,
    detail: Option<String>,
    shared: u32,
    catalogs: Option<u32>,
    tables: Option<u32>,
    /// The age of what it holds of the tables in its own database, and in any other.
    own_age: u32,
    other_age: u32,
}

/// A connection's oldest temporary table.
#[derive(Serialize)]
struct TempTable {
    datid: Oid,
    schema: Oid,
    name: String,
    frozen: u32,
}

/// Oldest first. The caller's own transaction is left out.
pub fn all() -> Vec<Blocker> {
    let in_use = proc_array::notable().into_iter().filter(|it| it.temp_schema.is_some());
    select(temp_tables(&Vec::from_iter(in_use.map(|it| it.database))))
}

/// The same less the temporary tables of young databases, each of which takes a scan of `pg_class`.
pub fn of_age() -> Vec<Blocker> {
    select(temp_tables(&[]))
}

/// The same less all temporary tables, which hold back no cleanup.
pub fn of_cleanup() -> Vec<Blocker> {
    select(Vec::new())
}

fn select(temp_tables: Vec<TempTable>) -> Vec<Blocker> {
    views::select(
        include_str!("blockers.sql"),
        &(proc_array::notable(), temp_tables, slots_saved_at()),
    )
}

/// In this database and, for those who may see them, in the old ones and in `also`.
fn temp_tables(also: &[Oid]) -> Vec<TempTable> {
    let (xids, here) = (aging::clock(None, Default::default()).xids, catalog::this_database().0);
    let is_wanted = |&(oid, frozen): &(Oid, Xid)| {
        let is_old = xids.next.wrapping_sub(frozen.0) >= xids.table_age();
        oid == here || ((is_old || also.contains(&oid)) && security::may_read_all_stats())
    };
    let mut oldest = BTreeMap::new();
    for (datid, _) in catalog::databases().into_iter().filter(|it| !is_standby() && is_wanted(it)) {
        let find =
            || remote::Database::open(datid)?.tables(|it| it.is_temp_table && it.frozen_xid != 0);
        let mut tables = in_scratch_memory(|| {
            let own = |it: remote::Table| TempTable {
                datid,
                schema: it.schema,
                name: it.name,
                frozen: it.frozen_xid,
            };
            Vec::from_iter(find().into_iter().flatten().map(own))
        });
        tables.sort_by_key(|it| xids.next.wrapping_sub(it.frozen));
        oldest.extend(tables.into_iter().map(|it| ((datid.to_u32(), it.schema.to_u32()), it)));
    }
    oldest.into_values().collect()
}

/// A slot is written when it advances. Before 17 nothing else tells for how long it has not, and
/// from 17 on a restart makes the server forget.
fn slots_saved_at() -> BTreeMap<String, i64> {
    let slots = std::fs::read_dir("pg_replslot").into_iter().flatten().flatten();
    let saved = |slot: std::fs::DirEntry| {
        Some((
            slot.file_name().into_string().ok()?,
            slot.path().join("state").metadata().ok()?.mtime(),
        ))
    };
    slots.filter_map(saved).collect()
}

/// Which of `blockers` keeps the table's horizon at `horizon`.
pub fn of_horizon<'b>(blockers: &'b [Blocker], class: &Class, horizon: Xid) -> Option<&'b Blocker> {
    let held = |blocker: &Blocker| match class {
        Class { is_shared: true, .. } => Some(blocker.shared),
        _ if class.is_catalog() => blocker.catalogs,
        _ => blocker.tables,
    };
    blockers.iter().find(|blocker| held(blocker).is_some_and(|xid| !horizon.precedes(Xid(xid))))
}

impl Blocker {
    /// Such as "backend 4711".
    pub fn name(&self) -> String {
        format!("{} {}", self.kind, self.identifier)
    }

    pub fn holds_before(&self, xid: Xid) -> bool {
        Xid(self.shared).precedes(xid)
    }

    /// Of an ordinary table in this database.
    pub fn holds_rows_before(&self, xid: Xid) -> bool {
        self.tables.is_some_and(|held| Xid(held).precedes(xid))
    }

    /// A standby tells its horizon only now and then, so it may hold nothing any more.
    pub fn is_feedback(&self) -> bool {
        self.kind == "standby" || self.detail.as_deref() == Some("physical, active")
    }
}

/// What a lock is wanted for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    Vacuum,
    /// Any lock on the table is in the way.
    Truncation,
}

/// Who holds, or is queued for, a lock on the table or its indexes that is in the way.
pub fn of_lock(table: Oid, purpose: Purpose) -> Option<String> {
    #[derive(Deserialize)]
    struct Holder {
        name: String,
    }
    const QUERY: &str = "
        SELECT concat(
            CASE WHEN l.pid IS NULL THEN 'a prepared transaction'
                 WHEN backend_type = 'autovacuum worker' THEN 'autovacuum worker ' || l.pid
                 ELSE 'backend ' || l.pid END,
            CASE WHEN granted THEN ' holds ' ELSE ' waits for ' END, mode,
            CASE WHEN relation <> wanted THEN ' on ' || relation::regclass END) AS name
        FROM pg_locks l LEFT JOIN pg_stat_activity a USING (pid),
             LATERAL (SELECT ($1 ->> 0)::oid, ($1 ->> 1)::bool) asked (wanted, is_exclusive)
        WHERE locktype = 'relation' AND l.pid IS DISTINCT FROM pg_backend_pid()
          AND database IN (0, (SELECT oid FROM pg_database WHERE datname = current_database()))
          AND mode <> 'SIReadLock'
          AND (is_exclusive OR mode NOT IN ('AccessShareLock', 'RowShareLock', 'RowExclusiveLock'))
          AND relation IN (SELECT wanted UNION ALL SELECT indexrelid FROM pg_index WHERE indrelid = wanted)
        ORDER BY granted DESC, relation <> wanted, leader_pid IS NOT NULL, xact_start, l.pid LIMIT 1";
    let asked = (table.to_u32(), purpose == Purpose::Truncation);
    views::select::<Holder>(QUERY, &asked).pop().map(|holder| holder.name)
}
