//! What keeps the store from growing for ever.

use super::state::{BYTES_WRITTEN, CHARTER};
use crate::pg::Oid;
use crate::pg::catalog::{self, Class};
use crate::pg::sql::store::Store;
use crate::pg::sql::store::log::{Key, Log};
use serde_json::json;
use std::cmp::Reverse;
use std::collections::HashMap;

/// The history of this many dropped heaps stays.
const DROPPED_HEAPS: usize = 1000;
/// Finding them looks at every heap, so only one run in this many does it.
const RUNS_PER_SWEEP: i64 = 128;
/// Of live rows. Those that wait for a vacuum need room too.
const MOST_BYTES: u64 = 32 << 20;
/// History is measured whenever this much has been added.
const BYTES_PER_SWEEP: u64 = 4 << 20;
/// A row's line pointer and index entry.
const ROW_OVERHEAD: u64 = 64;

/// A job that was called in another database can make the numbers leap.
pub fn forget_dropped(store: &Store, (last_run_id, run_id): (i64, i64)) {
    if run_id / RUNS_PER_SWEEP > last_run_id / RUNS_PER_SWEEP {
        forget_dropped_heaps(&store.history, DROPPED_HEAPS);
        forget_dropped_heaps(&store.state, 0);
        let databases = store.state.databases().into_iter();
        for database in databases.filter(|&oid| catalog::database_horizon(oid).is_none()) {
            let heaps = store.state.all_newest(database, |entry| entry.key());
            heaps.into_iter().for_each(|(_, key)| store.state.remove_all(key));
        }
    }
}

/// Spares the `keep` that were vacuumed last.
fn forget_dropped_heaps(log: &Log, keep: usize) {
    let mut heaps = log.all_newest(Oid::INVALID, |entry| entry.run_id());
    let is_heap = |oid: Oid| oid.to_u32() > CHARTER.oid.to_u32();
    heaps.retain(|&(heap, _)| is_heap(heap) && Class::find(heap).is_none());
    heaps.sort_by_key(|(_, run_id)| Reverse(*run_id));
    heaps.iter().skip(keep).for_each(|(heap, _)| log.remove_all(Key::here(*heap)));
}

/// Every heap keeps as many of its newest rows as there is room for, so a busy one pushes out its
/// own. Rows from before 0.3.0, which have no role, neither count nor go.
pub fn limit_history(store: &Store, run_id: i64, added: u64) {
    // The processes of a job would give their counts the same key, so one counts at a time.
    if added == 0 || store.history.bytes() < MOST_BYTES || !store.history.claim(false) {
        return;
    }
    let before = store.state.newest(BYTES_WRITTEN, |entry| entry.json::<u64>("state")).flatten();
    let written = Some(before.unwrap_or(0) + added).filter(|&bytes| bytes < BYTES_PER_SWEEP);
    store.state.append(run_id, 1, &[(BYTES_WRITTEN, json!({ "state": written.unwrap_or(0) }))]);
    if written.is_some() {
        return;
    }
    let mut rows: Vec<(u32, Reverse<i64>, u64, Key, i64)> = Vec::new();
    store.history.each(|entry| {
        let newer = rows.last().filter(|row| row.3 == entry.key()).map_or(0, |row| row.0 + 1);
        let bytes = entry.has("role_oid").then(|| entry.bytes() + ROW_OVERHEAD);
        rows.extend(
            bytes.map(|it| (newer, Reverse(entry.run_id()), it, entry.key(), entry.number())),
        );
    });
    rows.sort_unstable_by_key(|row| (row.0, row.1));
    let (mut total, mut newest_to_go) = (0, HashMap::new());
    for (_, _, bytes, key, number) in rows {
        total += bytes;
        if total > MOST_BYTES {
            newest_to_go.entry(key).or_insert(number);
        }
    }
    for (key, number) in newest_to_go {
        store.history.remove_where(key, |entry| entry.number() <= number && entry.has("role_oid"));
    }
}
