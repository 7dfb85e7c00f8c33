//! For how many jobs each due table has had no turn, and each database no service. It is stored by name.

use serde::{Deserialize, Serialize};
use std::collections::HashMap;

/// It is written whole. The tables that were due next are the ones that count.
const MOST_ENTRIES: usize = 10_000;
/// A table that no job has selected for this many runs has probably been dropped.
const RUNS_TO_FORGET: i64 = 100_000;

/// A table, by its database's OID and its own. With table 0, the database itself.
pub type Key = (u32, u32);

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize)]
pub struct Wait {
    pub jobs: u32,
    run_id: i64,
    /// The heap at which the last look at the database ran out of time.
    #[serde(default)]
    pub next_heap: u32,
    /// The last job has begun the database, and it has kept its place for that.
    #[serde(default)]
    is_begun: bool,
}

/// What a job has done for a table or a database.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Service {
    Served,
    Unserved,
    /// The time ran out in a database, which has been looked at up to this heap, or with 0 all over.
    UpTo(u32),
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
pub struct Waits(HashMap<String, Wait>);

/// JSON wants strings for its keys.
fn text((database, table): Key) -> String {
    format!("{database}/{table}")
}

impl Waits {
    pub fn of(&self, key: Key) -> Wait {
        if self.0.is_empty() {
            return Wait::default();
        }
        self.0.get(&text(key)).copied().unwrap_or_default()
    }

    /// Other jobs may have other tables, whose counts stay.
    pub fn update(&mut self, run_id: i64, services: impl IntoIterator<Item = (Key, Service)>) {
        self.0.retain(|_, wait| run_id - wait.run_id < RUNS_TO_FORGET);
        for (key, service) in services {
            let before = self.of(key);
            let wait = match service {
                Service::Served if self.0.is_empty() => continue,
                Service::Served => {
                    self.0.remove(&text(key));
                    continue;
                }
                Service::Unserved => Wait { jobs: before.jobs + 1, run_id, ..before },
                // Known work goes before a look that may find none, but must not take every job.
                Service::UpTo(next_heap) => {
                    let jobs = if before.is_begun { 0 } else { before.jobs + 1 };
                    Wait { jobs, run_id, next_heap, is_begun: !before.is_begun }
                }
            };
            if key.1 == 0 || before.jobs > 0 || self.0.len() < MOST_ENTRIES {
                self.0.insert(text(key), wait);
            }
        }
    }
}
