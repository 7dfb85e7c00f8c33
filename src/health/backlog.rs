//! Finds the tables in any database that have too many dead rows.
//!
//! The server's counts name the suspects. Only their databases' catalogs are read, and only of
//! those that are over their threshold a few pages.

use crate::pg::Oid;
use crate::pg::catalog::{self, security};
use crate::pg::heap::remote::{Database, Table};
use crate::pg::runtime::memory::in_scratch_memory;
use crate::pg::runtime::transaction::is_standby;
use crate::pg::stats::counts::{self, Garbage};
use crate::pg::stats::{autovacuum, lookout};
use model::inspect::glimpse::Glimpse;
use model::inspect::lookout::{MOST_SUSPECTS, Reading, Suspect};
use model::layout::page::PAGE_SIZE;
use serde::Serialize;
use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};

const LEAST_BYTES: u64 = 64 << 20;
const THRESHOLDS: f64 = 2.0;
const SAMPLE_PAGES: u32 = 16;

#[derive(Serialize)]
pub struct Backlog {
    datid: Oid,
    relid: Oid,
    /// Of the table, also for its TOAST table. `None` if the caller may not know.
    name: Option<String>,
    is_toast: bool,
    is_catalog: bool,
    rows: u64,
    bytes: u64,
    least_bytes: u64,
    was_read: bool,
    /// A horizon of this age keeps half of them.
    deleter_age: Option<u32>,
    has_autovacuum: bool,
    vacuums: u64,
    vacuumed_seconds_ago: Option<f64>,
    seen_seconds_ago: f64,
}

/// The largest first. A standby's counts are those of its time as a primary.
pub fn find(now: Reading) -> Vec<Backlog> {
    if is_standby() {
        return Vec::new();
    }
    let mut suspects = counts::garbage(LEAST_BYTES / PAGE_SIZE as u64);
    suspects.sort_by_key(|it| it.database.to_u32());
    let databases = suspects.chunk_by(|a, b| a.database == b.database);
    let found = databases.filter_map(|suspects| in_scratch_memory(|| in_database(suspects, now)));
    let mut all = Vec::from_iter(found.flatten());
    all.sort_by_key(|it| Reverse(it.bytes));
    all.truncate(MOST_SUSPECTS);

    let suspect = |it: &Backlog| Suspect {
        database: it.datid.to_u32(),
        table: it.relid.to_u32(),
        vacuums: it.vacuums,
        since: now.at,
    };
    let mut suspects = Vec::from_iter(all.iter().map(suspect));
    lookout::get().inspect(|lookout| lookout.update(|it| it.follow(&mut suspects, now.at)));
    for (backlog, suspect) in all.iter_mut().zip(suspects) {
        backlog.seen_seconds_ago = (now.at - suspect.since) as f64 / 1e6;
    }
    all
}

fn in_database(suspects: &[Garbage], now: Reading) -> Option<Vec<Backlog>> {
    let database = Database::open(suspects[0].database)?;
    let oids = HashSet::<Oid>::from_iter(suspects.iter().map(|it| it.table));
    let tables = database
        .tables(|it| !it.is_temp() && (oids.contains(&it.oid) || oids.contains(&it.toast)))?;
    let (heaps, owners): (HashMap<_, _>, HashMap<_, _>) =
        tables.iter().map(|it| ((it.oid, it), (it.toast, it))).unzip();
    let judge = |counted: &Garbage| {
        let heap = *heaps.get(&counted.table)?;
        judge(&database, [heap, owners.get(&heap.oid).unwrap_or(&heap)], counted, now)
    };
    Some(suspects.iter().filter_map(judge).collect())
}

fn judge(
    database: &Database,
    [heap, owner]: [&Table; 2],
    counted: &Garbage,
    now: Reading,
) -> Option<Backlog> {
    let (threshold, has_autovacuum) = autovacuum::threshold_of(heap, owner);
    let pages = (counted.dead as f64 > THRESHOLDS * threshold).then(|| database.pages(heap))?;
    let dead_share = counted.dead as f64 / (counted.dead + counted.live) as f64;
    let dead_part = |bytes: u64| (bytes as f64 * dead_share) as u64;
    let size =
        Some(u64::from(pages) * PAGE_SIZE as u64).filter(|&size| dead_part(size) > LEAST_BYTES)?;
    // Its size alone would count the free space that earlier bloat has left.
    let mut glimpse = Glimpse::default();
    database.sample(heap, SAMPLE_PAGES, |page| glimpse.add(page, now.next_xid as u32));
    let bytes = dead_part(glimpse.tuple_bytes(pages).unwrap_or(size));
    let may_know = counted.database == catalog::this_database().0 || security::may_read_all_stats();
    (bytes > LEAST_BYTES).then(|| Backlog {
        datid: counted.database,
        relid: heap.oid,
        name: may_know.then(|| owner.name.clone()),
        is_toast: heap.oid != owner.oid,
        is_catalog: catalog::is_built_in(owner.oid),
        rows: counted.dead,
        bytes,
        least_bytes: LEAST_BYTES,
        was_read: glimpse.tuple_bytes(pages).is_some(),
        deleter_age: glimpse.median_age(dead_share),
        has_autovacuum,
        vacuums: counted.vacuums,
        vacuumed_seconds_ago: (counted.vacuumed_at != 0)
            .then(|| (now.at - counted.vacuumed_at) as f64 / 1e6),
        seen_seconds_ago: 0.0,
    })
}
