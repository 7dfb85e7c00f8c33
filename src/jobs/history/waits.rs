//! For how many jobs each due table has had no turn. One row has this for the whole cluster,
//! because a database without the extension has nowhere to keep it.

use crate::pg::Oid;
use crate::pg::sql::store::Store;
use serde::{Deserialize, Serialize};
use std::collections::HashMap;

/// Its place among the states of heaps.
pub(super) const KEY: Oid = Oid::INVALID;
/// The row is written whole. The tables that were due next are the ones that count.
const MOST_TABLES: usize = 10_000;
/// A table that no job has selected for this many runs has probably been dropped.
const RUNS_TO_FORGET: i64 = 100_000;

#[derive(Clone, Copy, PartialEq, Deserialize, Serialize)]
struct Wait {
    jobs: u32,
    run_id: i64,
}

/// By database and table, as JSON wants its keys.
#[derive(Clone, Default, PartialEq, Deserialize, Serialize)]
pub struct Waits(HashMap<String, Wait>);

fn key(database: Oid, table: Oid) -> String {
    format!("{}/{}", database.to_u32(), table.to_u32())
}

impl Waits {
    /// Needs a snapshot.
    pub fn read() -> Self {
        let found = Store::read_state(|log| log.newest(KEY, |entry| entry.json("state")));
        let json = found.ok().flatten().flatten();
        json.and_then(|json| serde_json::from_value(json).ok()).unwrap_or_default()
    }

    pub fn of(&self, database: Oid, table: Oid) -> u32 {
        self.0.get(&key(database, table)).map_or(0, |wait| wait.jobs)
    }

    /// Stores what a job has found. Other jobs may have other tables, whose counts stay.
    pub fn update(store: &Store, run_id: i64, served: &[(Oid, Oid)], unserved: &[(Oid, Oid)]) {
        let json = store.state.newest(KEY, |entry| entry.json("state")).unwrap_or_default();
        let before: Self = serde_json::from_value(json).unwrap_or_default();
        let Self(mut waits) = before.clone();
        waits.retain(|_, wait| run_id - wait.run_id < RUNS_TO_FORGET);
        for &(database, table) in served.iter().filter(|_| !before.0.is_empty()) {
            waits.remove(&key(database, table));
        }
        for &(database, table) in unserved {
            let jobs = before.of(database, table) + 1;
            if jobs > 1 || waits.len() < MOST_TABLES {
                waits.insert(key(database, table), Wait { jobs, run_id });
            }
        }
        if waits != before.0 {
            store.state.append(KEY, run_id, &serde_json::json!({ "state": waits }), 1);
        }
    }
}
