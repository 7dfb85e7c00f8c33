//! Who holds back cleanup, and who holds a table's lock.

use crate::pg::Oid;
use crate::pg::catalog::Class;
use crate::pg::process::proc_array;
use crate::pg::sql::views;
use model::layout::xid::Xid;
use serde::{Deserialize, Serialize};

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
}

/// Oldest first. The caller's own transaction is left out.
pub fn all() -> Vec<Blocker> {
    select(true)
}

/// The same less the temporary tables, which hold back no cleanup and take a scan of `pg_class`.
pub fn of_cleanup() -> Vec<Blocker> {
    select(false)
}

fn select(temp_tables: bool) -> Vec<Blocker> {
    views::select(include_str!("blockers.sql"), &(proc_array::notable(), temp_tables))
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

    pub fn remedy(&self) -> &str {
        &self.remedy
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
