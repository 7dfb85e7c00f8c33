//! `pg_class`, `ANALYZE`, the cumulative statistics, and the progress view.

use super::freezing::raw;
use crate::pg::runtime::ffi;
use model::statistics::{Amounts, Statistics};
use pgrx::pg_sys::{self, Oid};
use std::ffi::c_void;
use std::ptr::null_mut;
use std::time::Duration;

/// # Safety
/// The relation is open under a vacuum's lock.
pub unsafe fn write_statistics(relation: pg_sys::Relation, new: &Statistics) -> bool {
    let (xid, mxid) = raw(new.horizon.unwrap_or_default());
    let mut advanced = false;
    // SAFETY: the caller's promise. Invalid IDs mean no change.
    unsafe {
        pg_sys::vac_update_relstats(
            relation,
            new.size.pages,
            new.size.rows,
            new.map.visible.min(new.size.pages),
            #[cfg(feature = "pg18")]
            new.map.frozen.min(new.size.pages),
            new.has_index.unwrap_or(true),
            xid,
            mxid,
            &mut advanced,
            std::ptr::null_mut(),
            new.has_index.is_none(),
        );
    }
    advanced
}

#[cfg_attr(not(feature = "pg18"), expect(unused_variables))]
pub fn report_vacuum(heap: pg_sys::Oid, is_shared: bool, live: i64, dead: i64, elapsed: Duration) {
    // SAFETY: takes values only.
    unsafe {
        pg_sys::pgstat_report_vacuum(
            heap,
            is_shared,
            live,
            dead,
            #[cfg(feature = "pg18")]
            (pg_sys::GetCurrentTimestamp() - elapsed.as_micros() as i64),
        );
    }
}

pub fn dead_rows(entry: &pg_sys::PgStat_StatTabEntry) -> u64 {
    #[cfg(feature = "pg15")]
    return entry.n_dead_tuples.max(0) as u64;
    #[cfg(not(feature = "pg15"))]
    return entry.dead_tuples.max(0) as u64;
}

/// The rows changed since the last `ANALYZE`, and how many of those there have been.
pub fn changes_and_analyses(entry: &pg_sys::PgStat_StatTabEntry) -> (u64, u64) {
    #[cfg(feature = "pg15")]
    let changes = entry.changes_since_analyze;
    #[cfg(not(feature = "pg15"))]
    let changes = entry.mod_since_analyze;
    (changes.max(0) as u64, entry.analyze_count as u64 + autoanalyses(entry))
}

pub fn autoanalyses(entry: &pg_sys::PgStat_StatTabEntry) -> u64 {
    #[cfg(feature = "pg15")]
    return entry.autovac_analyze_count as u64;
    #[cfg(not(feature = "pg15"))]
    return entry.autoanalyze_count as u64;
}

pub fn analyzed_at(entry: &pg_sys::PgStat_StatTabEntry) -> i64 {
    #[cfg(feature = "pg15")]
    return entry.analyze_timestamp.max(entry.autovac_analyze_timestamp);
    #[cfg(not(feature = "pg15"))]
    return entry.last_analyze_time.max(entry.last_autoanalyze_time);
}

pub fn vacuums(entry: &pg_sys::PgStat_StatTabEntry) -> u64 {
    #[cfg(feature = "pg15")]
    let automatic = entry.autovac_vacuum_count;
    #[cfg(not(feature = "pg15"))]
    let automatic = entry.autovacuum_count;
    (entry.vacuum_count + automatic) as u64
}

pub fn inserts_since_vacuum(entry: &pg_sys::PgStat_StatTabEntry) -> u64 {
    #[cfg(feature = "pg15")]
    return entry.inserts_since_vacuum.max(0) as u64;
    #[cfg(not(feature = "pg15"))]
    return entry.ins_since_vacuum.max(0) as u64;
}

pub fn rows_written(entry: &pg_sys::PgStat_StatDBEntry) -> u64 {
    #[cfg(feature = "pg15")]
    return (entry.n_tuples_inserted + entry.n_tuples_updated + entry.n_tuples_deleted) as u64;
    #[cfg(not(feature = "pg15"))]
    return (entry.tuples_inserted + entry.tuples_updated + entry.tuples_deleted) as u64;
}

/// Of a table in any database, which is invalid for a shared one.
pub fn table_counters(database: Oid, table: Oid) -> Option<pg_sys::PgStat_StatTabEntry> {
    #[cfg(not(feature = "pg18"))]
    use {pg_sys::Oid as Object, pg_sys::PgStat_Kind::PGSTAT_KIND_RELATION};
    #[cfg(feature = "pg18")]
    use {pg_sys::PGSTAT_KIND_RELATION, u64 as Object};
    #[cfg(feature = "pg18")]
    let table = u64::from(table.to_u32());
    unsafe extern "C-unwind" {
        fn pgstat_fetch_entry(kind: u32, database: Oid, object: Object) -> *const c_void;
    }
    // SAFETY: takes values. The entry, if there is one, is of that kind and is copied at once.
    unsafe {
        let fetch = || pgstat_fetch_entry(PGSTAT_KIND_RELATION, database, table);
        ffi::guarded(fetch).cast::<pg_sys::PgStat_StatTabEntry>().as_ref().copied()
    }
}

/// Visits the counters of every table and index in the cluster, each with its database and its OID.
/// `visit` runs under locks, and must not call the server.
pub fn each_table_counters(mut visit: impl FnMut(Oid, Oid, &pg_sys::PgStat_StatTabEntry)) {
    #[cfg(feature = "pg18")]
    use pg_sys::PGSTAT_KIND_RELATION;
    #[cfg(not(feature = "pg18"))]
    use pg_sys::PgStat_Kind::PGSTAT_KIND_RELATION;
    // SAFETY: the scan locks a part of the table at a time, which keeps its entries from being freed.
    // After an error the abort releases the locks.
    unsafe {
        let mut scan = std::mem::zeroed();
        ffi::dshash_seq_init(&mut scan, ffi::pgStatLocal.shared_hash, false);
        while let Some(entry) = ffi::guarded(|| ffi::dshash_seq_next(&mut scan))
            .cast::<ffi::PgStatShared_HashEntry>()
            .as_ref()
        {
            if entry.key.kind == PGSTAT_KIND_RELATION && !entry.dropped {
                #[cfg(feature = "pg18")]
                let table = Oid::from(entry.key.objid as u32);
                #[cfg(not(feature = "pg18"))]
                let table = entry.key.objoid;
                let body = pg_sys::dsa_get_address(ffi::pgStatLocal.dsa, entry.body);
                let body = body.cast::<ffi::PgStatShared_Relation>();
                pg_sys::LWLockAcquire(&raw mut (*body).header.lock, pg_sys::LWLockMode::LW_SHARED);
                visit(entry.key.dboid, table, &(*body).stats);
                pg_sys::LWLockRelease(&raw mut (*body).header.lock);
            }
        }
        ffi::dshash_seq_term(&mut scan);
    }
}

pub fn live_rows(entry: &pg_sys::PgStat_StatTabEntry) -> u64 {
    #[cfg(feature = "pg15")]
    return entry.n_live_tuples.max(0) as u64;
    #[cfg(not(feature = "pg15"))]
    return entry.live_tuples.max(0) as u64;
}

/// When the last vacuum ended, or 0.
pub fn vacuumed_at(entry: &pg_sys::PgStat_StatTabEntry) -> i64 {
    #[cfg(feature = "pg15")]
    return entry.vacuum_timestamp.max(entry.autovac_vacuum_timestamp);
    #[cfg(not(feature = "pg15"))]
    return entry.last_vacuum_time.max(entry.last_autovacuum_time);
}

/// From 18 on, autovacuum's threshold for dead rows has a ceiling. `own` are the table's options.
#[cfg_attr(not(feature = "pg18"), expect(unused_variables))]
pub fn most_dead_rows(own: Option<pg_sys::AutoVacOpts>) -> Option<f64> {
    #[cfg(not(feature = "pg18"))]
    return None;
    #[cfg(feature = "pg18")]
    {
        let own = own.map(|own| f64::from(own.vacuum_max_threshold)).filter(|&own| own >= -1.0);
        let setting = || crate::pg::runtime::settings::number(c"autovacuum_vacuum_max_threshold");
        Some(own.unwrap_or_else(setting)).filter(|&most| most >= 0.0)
    }
}

pub const COUNTS_FROZEN_PAGES: bool = cfg!(feature = "pg18");

/// The share of a table's rows that autovacuum's threshold for inserts goes by.
#[cfg_attr(not(feature = "pg18"), expect(unused_variables))]
pub fn unfrozen_share(form: &pg_sys::FormData_pg_class) -> f64 {
    #[cfg(not(feature = "pg18"))]
    return 1.0;
    #[cfg(feature = "pg18")]
    return 1.0 - (f64::from(form.relallfrozen) / f64::from(form.relpages.max(1))).clamp(0.0, 1.0);
}

/// The slots of `pg_stat_progress_vacuum` whose meaning depends on the version.
pub fn progress_slots(amounts: &Amounts) -> impl IntoIterator<Item = (u32, u64)> {
    #[cfg(any(feature = "pg15", feature = "pg16"))]
    return [
        // The set holds at best one item a bit.
        (pg_sys::PROGRESS_VACUUM_MAX_DEAD_TUPLES, amounts.dead_set_limit * 8),
        (pg_sys::PROGRESS_VACUUM_NUM_DEAD_TUPLES, amounts.dead_items),
    ];
    #[cfg(any(feature = "pg17", feature = "pg18"))]
    return [
        (pg_sys::PROGRESS_VACUUM_MAX_DEAD_TUPLE_BYTES, amounts.dead_set_limit),
        (pg_sys::PROGRESS_VACUUM_DEAD_TUPLE_BYTES, amounts.dead_set_bytes),
        (pg_sys::PROGRESS_VACUUM_NUM_DEAD_ITEM_IDS, amounts.dead_items),
        (pg_sys::PROGRESS_VACUUM_INDEXES_TOTAL, amounts.indexes),
        (pg_sys::PROGRESS_VACUUM_INDEXES_PROCESSED, amounts.indexes_done),
    ];
}

/// Goes in by the entry that `ANALYZE` shares with `VACUUM`: only that one guards against nesting.
pub fn analyze(
    oid: pg_sys::Oid,
    mut params: pg_sys::VacuumParams,
    ring: pg_sys::BufferAccessStrategy,
) {
    assert_eq!(params.options & pg_sys::VACOPT_VACUUM, 0);
    // SAFETY: it locks the relation and checks the privilege itself; a snapshot is active.
    // Below the top level it stays in our transaction.
    unsafe {
        let relation = pg_sys::makeVacuumRelation(null_mut(), oid, null_mut());
        pg_sys::vacuum(
            pg_sys::lappend(null_mut(), relation.cast()),
            &mut params,
            ring,
            #[cfg(not(feature = "pg15"))]
            pg_sys::CurrentMemoryContext,
            false,
        );
    }
}
