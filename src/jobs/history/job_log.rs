//! Writes `job_history`: a row when a job begins, which another replaces when it ends.

use super::journal::Journal;
use super::state;
use crate::pg::Oid;
use crate::pg::catalog::security;
use crate::pg::sql::store::log::Key;
use crate::pg::sql::store::{self, Running, Store};
use model::schedule::waits::{self, Service};
use serde::Serialize;
use serde_json::{Value, json};

const JOBS_PER_ROLE: i64 = 100;

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Ending {
    Done,
    Incomplete,
    Failed,
}

#[derive(Clone, Copy, Default, Serialize)]
pub struct Counts {
    pub tables_due: u64,
    pub tables_done: u64,
    pub tables_left: u64,
    pub wal_bytes: u64,
}

#[derive(Serialize)]
pub struct InDatabase {
    pub database: String,
    #[serde(flatten)]
    pub counts: Counts,
    pub reason: Option<String>,
}

/// The columns that are known at the end.
#[derive(Serialize)]
pub struct Summary {
    pub outcome: Ending,
    pub reason: Option<String>,
    #[serde(flatten)]
    counts: Counts,
    databases: Vec<InDatabase>,
}

impl Summary {
    pub fn new(outcome: Ending, reason: Option<String>, databases: Vec<InDatabase>) -> Self {
        let sum = |of: fn(&Counts) -> u64| databases.iter().map(|each| of(&each.counts)).sum();
        let counts = Counts {
            tables_due: sum(|counts| counts.tables_due),
            tables_done: sum(|counts| counts.tables_done),
            tables_left: sum(|counts| counts.tables_left),
            wal_bytes: sum(|counts| counts.wal_bytes),
        };
        Self { outcome, reason, counts, databases }
    }
}

pub struct JobLog {
    role: (Oid, String),
    started_at: i64,
    run_id: Option<i64>,
    _running: Option<Running>,
}

impl JobLog {
    pub fn begin(journal: &mut Journal) -> Self {
        let (role, started_at) = (security::current_role(), store::clock());
        let mut log = Self { role, started_at, run_id: None, _running: None };
        let mut running = None;
        log.run_id = journal.write_durably(|store, run_id| {
            log.put(store, run_id, json!({ "outcome": "running" }));
            running = Some(Running::new(run_id));
        });
        Self { _running: running, ..log }
    }

    pub fn run_id(&self) -> Option<i64> {
        self.run_id
    }

    /// `dropped` are heaps of other databases, whose state can go.
    pub fn end(
        &self,
        journal: &mut Journal,
        summary: &Summary,
        (services, dropped): (impl Iterator<Item = (waits::Key, Service)>, &[Key]),
    ) {
        let mut row = serde_json::to_value(summary).expect("a summary is plain data");
        row["finished_at"] = store::clock().into();
        journal.write_durably(|store, run_id| {
            self.put(store, run_id, row);
            dropped.iter().for_each(|&heap| store.state.remove_all(heap));
            let before = state::waits_in(&store.state);
            let mut waits = before.clone();
            waits.update(run_id, services);
            if waits != before {
                store.state.append(run_id, 1, &[(state::WAITS, json!({ "state": waits }))]);
            }
        });
    }

    fn put(&self, store: &Store, run_id: i64, mut row: Value) {
        let (jobs, (role, name)) = (store.jobs(), &self.role);
        (row["role"], row["started_at"]) = (json!(name), json!(self.started_at));
        jobs.remove_where(Key::here(*role), |entry| entry.run_id() == run_id);
        jobs.append(run_id, JOBS_PER_ROLE, &[(Key::here(*role), row)]);
        let roles = jobs.all_newest(Oid::INVALID, |entry| entry.key()).into_iter();
        roles
            .filter(|(role, _)| !security::role_exists(*role))
            .for_each(|(_, key)| jobs.remove_all(key));
    }
}
