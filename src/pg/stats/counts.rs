//! The cumulative statistics of any database, which are in shared memory and need no connection.

use crate::pg::runtime::memory::in_scratch_memory;
use crate::pg::{Oid, compat};
use model::schedule::launcher::appends::Written;
use model::schedule::launcher::heap::Counts;
use model::schedule::launcher::rota::Pulse;
use pgrx::pg_sys;

pub fn is_shared(table: Oid) -> bool {
    // SAFETY: compares a number.
    unsafe { pg_sys::IsSharedRelation(table) }
}

pub fn of_table(database: Oid, table: Oid) -> Counts {
    let database = if is_shared(table) { Oid::INVALID } else { database };
    let Some(entry) = in_scratch_memory(|| compat::table_counters(database, table)) else {
        return Counts::default();
    };
    let (changed, analyses) = compat::changes_and_analyses(&entry);
    Counts {
        dead: compat::dead_rows(&entry),
        inserted: compat::inserts_since_vacuum(&entry),
        changed,
        visits: compat::vacuums(&entry) + analyses,
        autoanalyses: compat::autoanalyses(&entry),
        written: Written {
            inserted: entry.tuples_inserted as u64,
            altered: (entry.tuples_updated + entry.tuples_deleted) as u64,
        },
    }
}

/// How often a table of this database has been vacuumed or analyzed, by anybody.
pub fn visits(table: Oid) -> u64 {
    // SAFETY: set when the process connects.
    of_table(unsafe { pg_sys::MyDatabaseId }, table).visits
}

/// An invalid OID stands for the shared catalogs.
pub fn pulse(database: Oid) -> Pulse {
    // SAFETY: takes a value. The entry, if there is one, is read at once.
    let rows =
        unsafe { pg_sys::pgstat_fetch_stat_dbentry(database).as_ref() }.map(compat::rows_written);
    let definitions = compat::table_counters(database, pg_sys::RelationRelationId)
        .map(|it| (it.tuples_inserted + it.tuples_updated + it.tuples_deleted) as u64);
    Pulse { rows: rows.unwrap_or(0), definitions: definitions.unwrap_or(0) }
}

/// The server's counts for a table that has many dead rows.
#[derive(Clone, Copy)]
pub struct Garbage {
    pub database: Oid,
    pub table: Oid,
    pub dead: u64,
    pub live: u64,
    pub vacuums: u64,
    /// 0 if it never was.
    pub vacuumed_at: i64,
}

/// The tables in any database that have at least so many dead rows.
pub fn garbage(least: u64) -> Vec<Garbage> {
    let mut found = Vec::new();
    compat::each_table_counters(|database, table, entry| {
        let (dead, live) = (compat::dead_rows(entry), compat::live_rows(entry));
        let (vacuums, vacuumed_at) = (compat::vacuums(entry), compat::vacuumed_at(entry));
        found.extend((dead >= least).then_some(Garbage {
            database,
            table,
            dead,
            live,
            vacuums,
            vacuumed_at,
        }));
    });
    found
}
