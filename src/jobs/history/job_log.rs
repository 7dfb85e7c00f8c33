//! Writes `job_history`: a row when a job begins, which another replaces when it ends. The launcher
//! has one for each hour, which grows.

use super::bill::Bill;
use super::journal::Journal;
use super::state;
use crate::pg::Oid;
use crate::pg::catalog::security;
use crate::pg::process::lock::Kept;
use crate::pg::runtime::error::{self, Error};
use crate::pg::sql::store::log::{Entry, Key};
use crate::pg::sql::store::{self, Store};
use model::schedule::waits::{self, Service};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use std::collections::HashSet;
use std::ops::AddAssign;

/// Of each role and name, besides the last of each job that `health()` follows.
const ROWS_KEPT: u32 = 100;
pub const LAUNCHER: &str = "launcher";
const HOUR_MICROS: i64 = 3_600_000_000;

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Ending {
    Done,
    Incomplete,
    Failed,
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize, Serialize)]
pub struct Counts {
    pub tables_due: u64,
    pub tables_done: u64,
    pub tables_left: u64,
    #[serde(flatten)]
    pub bill: Bill,
}

impl AddAssign for Counts {
    fn add_assign(&mut self, other: Self) {
        self.tables_due += other.tables_due;
        self.tables_done += other.tables_done;
        self.tables_left += other.tables_left;
        self.bill += other.bill;
    }
}

#[derive(Deserialize, Serialize)]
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
        let mut counts = Counts::default();
        databases.iter().for_each(|each| counts += each.counts);
        Self { outcome, reason, counts, databases }
    }

    fn row(&self) -> Value {
        let mut row = serde_json::to_value(self).expect("a summary is plain data");
        row["finished_at"] = store::clock().into();
        row
    }
}

/// What tells a job from others. Its fields are columns of `job_history`.
#[derive(Clone, Default, Serialize)]
pub struct Identity {
    pub name: Option<String>,
    /// An interval.
    pub every: Option<String>,
    pub patterns: Option<Patterns>,
    /// A call that does the job again.
    pub command: Option<String>,
}

/// In one spelling and order.
#[derive(Clone, PartialEq, Eq, Hash, Deserialize, Serialize)]
pub struct Patterns {
    pub databases: Option<Vec<String>>,
    pub tables: Vec<String>,
    pub exclude: Vec<String>,
}

pub struct JobLog {
    role: (Oid, String),
    identity: Identity,
    started_at: i64,
    run_id: Option<i64>,
    _running: Option<Kept>,
}

impl JobLog {
    pub fn begin(journal: &mut Journal, identity: Identity) -> Self {
        let (role, started_at) = (security::current_role(), store::clock());
        let mut log = Self { role, identity, started_at, run_id: None, _running: None };
        let mut running = None;
        log.run_id = journal.write_with(|store, run_id| {
            log.put(store, run_id, json!({ "outcome": "running" }));
            running = Kept::running(run_id);
        });
        Self { _running: running, ..log }
    }

    /// For a call that never began.
    pub fn refuse(journal: &mut Journal, identity: Identity, error: &Error) {
        let (role, started_at) = (security::current_role(), store::clock());
        let log = Self { role, identity, started_at, run_id: None, _running: None };
        let reason = Some(format!("It was refused: {}.", error.message));
        let row = Summary::new(Ending::Failed, reason, Vec::new()).row();
        journal.write_with(|store, run_id| log.put(store, run_id, row));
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
        error::log(self.line(summary));
        journal.write_with(|store, run_id| {
            self.put(store, run_id, summary.row());
            dropped.iter().for_each(|&heap| store.state.remove_all(heap));
            let before = state::waits_in(&store.state);
            let mut waits = before.clone();
            waits.update(run_id, services);
            if waits != before {
                store.state.append(run_id, 1, &[(state::WAITS, json!({ "state": waits }))]);
            }
        });
    }

    /// Adds to the launcher's row of this hour. A `reason` says that a run has failed there.
    pub fn add_to_hour(journal: &mut Journal, work: Vec<InDatabase>) {
        let (role, now) = (security::current_role(), store::clock());
        journal.write_with(|store, new_run_id| {
            let read = |entry: &Entry| {
                let started_at = entry.time("started_at")?;
                let is_it = entry.text("name")? == LAUNCHER
                    && started_at.div_euclid(HOUR_MICROS) == now.div_euclid(HOUR_MICROS);
                is_it.then(|| Some((entry.run_id(), started_at, entry.json("databases")?)))?
            };
            let (run_id, started_at, mut all): (_, _, Vec<InDatabase>) =
                store.jobs().find(Key::here(role.0), read).unwrap_or((new_run_id, now, Vec::new()));
            for more in work {
                match all.iter_mut().find(|it| it.database == more.database) {
                    Some(sum) => {
                        sum.counts += more.counts;
                        sum.reason = more.reason.or(sum.reason.take());
                    }
                    None => all.push(more),
                }
            }
            let (outcome, reason) = match all.iter().find_map(|it| it.reason.clone()) {
                Some(reason) => (Ending::Failed, Some(reason)),
                None if all.iter().all(|it| it.counts.tables_left == 0) => (Ending::Done, None),
                None => {
                    (Ending::Incomplete, Some("Some runs were held up, as history says.".into()))
                }
            };
            let identity = Identity { name: Some(LAUNCHER.into()), ..Identity::default() };
            let log = Self { role, identity, started_at, run_id: None, _running: None };
            log.put(store, run_id, Summary::new(outcome, reason, all).row());
        });
    }

    /// For the server's log.
    fn line(&self, Summary { outcome, reason, counts, .. }: &Summary) -> String {
        let Counts { tables_due, tables_done, bill, .. } = *counts;
        let name =
            self.identity.name.as_ref().map(|name| format!(" \"{name}\"")).unwrap_or_default();
        format!(
            "vacuum_ext.maintain{name}: {} after {:.1} s, {tables_done} of {tables_due} tables vacuumed, \
             {} analyzed, {} pages read, {} dirtied, {} bytes of WAL, {:.1} s of delay{}",
            json!(outcome).as_str().unwrap_or_default(),
            (store::clock() - self.started_at) as f64 / 1e6,
            bill.analyzed,
            bill.pages_read,
            bill.pages_dirtied,
            bill.wal_bytes,
            bill.delay_ms as f64 / 1e3,
            reason.as_ref().map(|reason| format!(". {reason}")).unwrap_or_default()
        )
    }

    fn put(&self, store: &Store, run_id: i64, mut row: Value) {
        let (jobs, (role, role_name), mut kept) = (store.jobs(), &self.role, 1);
        let Identity { name, every, patterns, command } = &self.identity;
        (row["role"], row["started_at"], row["name"]) =
            (json!(role_name), json!(self.started_at), json!(name));
        (row["every"], row["patterns"], row["command"]) =
            (json!(every), json!(patterns), json!(command));
        let mut followed = HashSet::new();
        jobs.remove_where(Key::here(*role), |entry| {
            if entry.run_id() == run_id || entry.text("name") != *name {
                return entry.run_id() == run_id;
            }
            kept += 1;
            let is_followed = entry.json::<Patterns>("patterns").is_some_and(|patterns| {
                let has_every = entry.has("every");
                let matters = has_every
                    || patterns.tables == ["*"]
                    || entry.text("outcome").as_deref() != Some("done");
                followed.insert((patterns, has_every)) && matters
            });
            kept > ROWS_KEPT && !is_followed
        });
        jobs.append(run_id, i64::MAX, &[(Key::here(*role), row)]);
        let roles = jobs.all_newest(Oid::INVALID, |entry| entry.key()).into_iter();
        roles
            .filter(|(role, _)| !security::role_exists(*role))
            .for_each(|(_, key)| jobs.remove_all(key));
    }
}
