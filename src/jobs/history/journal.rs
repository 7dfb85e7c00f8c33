//! Writes `history` and the saved state, in batches. A failure costs them and nothing else.

use super::state::State;
use super::waits;
use crate::engine::report::Report;
use crate::pg::Oid;
use crate::pg::catalog::{Class, Target, extension};
use crate::pg::runtime::error::Error;
use crate::pg::runtime::memory::in_scratch_memory;
use crate::pg::runtime::termination::OnTermination;
use crate::pg::runtime::transaction::Transactions;
use crate::pg::sql::store::{self, Log, Store};
use serde_json::{Value, json};
use std::time::{Duration, Instant};

const ROWS_PER_HEAP: i64 = 100;
/// The history of this many dropped heaps stays.
const DROPPED_HEAPS: usize = 1000;
/// Finding them looks at every heap, so only one run in this many does it.
const RUNS_PER_SWEEP: i64 = 128;
/// Each batch costs a transaction. A cancel or a crash loses at most this much work's record.
const BATCH_TIME: Duration = Duration::from_secs(1);
const TERMINATED: &str = "its process was terminated";

/// What one call has to record. Use it inside `Transactions::enter`, and outside `each`.
pub struct Journal {
    transactions: Transactions,
    run_id: Option<i64>,
    rows: Vec<(Oid, Value)>,
    states: Vec<(Oid, Value)>,
    written_at: Instant,
    has_warned: bool,
    has_checked_version: bool,
}

impl Journal {
    pub fn new(transactions: Transactions) -> Self {
        let mut journal = Self::joining(transactions, None);
        journal.check_version();
        journal
    }

    /// For one of several processes of a call. `run_id` is what `begin` gave in this database.
    pub fn joining(transactions: Transactions, run_id: Option<i64>) -> Self {
        let (rows, states, written_at) = (Vec::new(), Vec::new(), Instant::now());
        let (has_warned, has_checked_version) = (false, false);
        Self { transactions, run_id, rows, states, written_at, has_warned, has_checked_version }
    }

    /// Takes the call's `run_id` now, and not with its first rows.
    pub fn begin(&mut self) -> Option<i64> {
        self.run_id.or_else(|| {
            self.check_version();
            self.write_durably(|_, _| {})
        })
    }

    /// Only the process that begins a call's work in a database does this, so a call warns once.
    fn check_version(&mut self) {
        if !std::mem::replace(&mut self.has_checked_version, true) {
            extension::warn_if_update_is_due();
        }
    }

    /// `write` gets the call's `run_id`. A lazy commit would not survive a crash, and would keep a
    /// vacuum from setting hints for the transactions just before it.
    pub fn write_durably(&mut self, write: impl FnOnce(&Store, i64)) -> Option<i64> {
        let written = self.transactions.each(|| {
            store::commit_locally();
            Store::write(|store| {
                let run_id = self.number(store);
                write(store, run_id);
                run_id
            })
        });
        self.note(written);
        self.run_id
    }

    fn number(&self, store: &Store) -> i64 {
        self.run_id.unwrap_or_else(|| {
            let run_id = store.next_run_id();
            if run_id % RUNS_PER_SWEEP == 0 {
                forget_dropped(&store.history, DROPPED_HEAPS);
                forget_dropped(&store.state, 0);
            }
            run_id
        })
    }

    pub fn keep(&mut self, heap: Oid, state: State) {
        self.states.extend(state.changes().map(|state| (heap, state)));
    }

    pub fn add(&mut self, target: Target, report: &Report) {
        self.add_as(target, report, |_| {});
    }

    /// `amend` may set columns that a report has no words for.
    pub fn add_as(&mut self, target: Target, report: &Report, amend: impl FnOnce(&mut Value)) {
        let name = |oid: u32| Class::find(oid.into()).map(|class| class.name);
        // As a tree, the details would cost more than the vacuum of a small table.
        let mut report = report.clone();
        let details = report.details.take().map(|details| serde_json::to_string(&details));
        let mut row = serde_json::to_value(&report).expect("a report is plain data");
        row["details"] = details.transpose().expect("details are plain data").into();
        in_scratch_memory(|| {
            row["relation"] = json!(name(report.relation));
            row["parent"] = json!(target.parent.map(Oid::to_u32).and_then(name));
            row["indexes_vacuumed"] =
                report.indexes_vacuumed.iter().filter_map(|&index| name(index)).collect();
        });
        row["right_on"] = json!(target.right_on.to_u32());
        row["started_at"] = json!(report.started_at.unwrap_or_else(store::clock));
        amend(&mut row);
        if !row["relation"].is_null() {
            self.rows.push((target.oid, row));
        }
        // In the caller's transaction, the XID that a write takes would outlast the other heaps.
        if self.transactions != Transactions::Callers && self.written_at.elapsed() >= BATCH_TIME {
            self.write();
        }
    }

    /// `report` has what is known of the work before the error.
    pub fn add_failure(&mut self, target: Target, report: Report, error: &Error) {
        let text = [Some(&*error.message), error.detail.as_deref()].into_iter().flatten();
        let reason = "An error ended the work on it.".into();
        let report = Report { relation: target.oid.to_u32(), reason, ..report };
        self.add_as(target, &report, |row| {
            row["outcome"] = "failed".into();
            row["error"] = Vec::from_iter(text).join("\n").into();
        });
    }

    /// While the result lives, a termination is recorded as the failure of these runs.
    pub fn if_terminated(
        &self,
        strategy: Option<&'static str>,
        runs: Vec<(Target, Report)>,
    ) -> OnTermination {
        let run_id = self.run_id;
        OnTermination::new(move || {
            let mut journal = Journal::joining(Transactions::Statement, run_id);
            for (target, report) in runs {
                journal.add_as(target, &report, |row| {
                    (row["outcome"], row["error"]) = ("failed".into(), TERMINATED.into());
                    row["strategy"] = strategy.into();
                });
            }
            journal.write();
        })
    }

    pub fn write(&mut self) {
        let (rows, states) = (std::mem::take(&mut self.rows), std::mem::take(&mut self.states));
        if rows.is_empty() && states.is_empty() {
            return;
        }
        let append = |store: &Store| {
            let run_id = self.number(store);
            let (history, saved) = (&store.history, &store.state);
            rows.iter().for_each(|(heap, row)| history.append(*heap, run_id, row, ROWS_PER_HEAP));
            for (heap, state) in &states {
                saved.append(*heap, run_id, &json!({ "state": state }), 1);
            }
            run_id
        };
        let written = self.transactions.each(|| {
            if self.transactions != Transactions::Callers {
                store::commit_lazily();
            }
            Store::write(append)
        });
        self.note(written);
    }

    fn note(&mut self, written: Result<Option<i64>, Error>) {
        match written {
            Ok(run_id) => self.run_id = run_id,
            Err(_) if self.has_warned => {}
            Err(error) => {
                self.has_warned = true;
                let message = format!("the vacuum is not recorded in history: {}", error.message);
                Error { message, ..error }.warn();
            }
        }
        self.written_at = Instant::now();
    }
}

/// Spares the `keep` dropped heaps that were vacuumed last.
fn forget_dropped(log: &Log, keep: usize) {
    let mut heaps = log.all_newest(|entry| entry.run_id());
    heaps.retain(|(heap, _)| *heap != waits::KEY && Class::find(*heap).is_none());
    heaps.sort_by_key(|(_, run_id)| std::cmp::Reverse(*run_id));
    heaps.iter().skip(keep).for_each(|(heap, _)| log.remove_all(*heap));
}
