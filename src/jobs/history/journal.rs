//! Writes `history` and the saved state, in batches. A failure costs them and nothing else.

use super::bounds;
use crate::engine::report::Report;
use crate::pg::Oid;
use crate::pg::catalog::{Class, Target, extension, security};
use crate::pg::runtime::error::Error;
use crate::pg::runtime::memory::in_scratch_memory;
use crate::pg::runtime::termination::OnTermination;
use crate::pg::runtime::transaction::Transactions;
use crate::pg::sql::store::log::Key;
use crate::pg::sql::store::{self, Store};
use model::outcome::Outcome;
use model::policy::memory::Memory;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use std::rc::{Rc, Weak};
use std::time::{Duration, Instant};

const ROWS_PER_HEAP: i64 = 100;
/// Each batch costs a transaction. A cancel or a crash loses at most this much work's record.
const BATCH_TIME: Duration = Duration::from_secs(1);

/// What a job's worker has recorded, for the store of the database in which the job was called.
#[derive(Default, Deserialize, Serialize)]
pub struct Records {
    pub rows: Vec<(Oid, Value)>,
    pub states: Vec<(Oid, Memory)>,
}

/// A heap's name and its parent's.
pub type Names = (String, Option<String>);

fn name(oid: Oid) -> Option<String> {
    in_scratch_memory(|| Class::find(oid).map(|class| class.name))
}

/// `None` if it has been dropped.
pub fn names(target: Target) -> Option<Names> {
    Some((name(target.oid)?, target.parent.and_then(name)))
}

/// The columns of `history_rows`.
pub fn row(target: Target, (relation, parent): Names, mut report: Report) -> Value {
    report.abridge();
    // As a tree, the details would cost more than the vacuum of a small table.
    let details = report.details.take().map(|details| serde_json::to_string(&details));
    let mut row = serde_json::to_value(&report).expect("a report is plain data");
    row["details"] = details.transpose().expect("details are plain data").into();
    (row["relation"], row["parent"]) = (relation.into(), parent.into());
    row["indexes_vacuumed"] =
        report.indexes_vacuumed.iter().filter_map(|&index| name(index.into())).collect();
    row["right_on"] = target.right_on.to_u32().into();
    row["started_at"] = report.started_at.unwrap_or_else(store::clock).into();
    if let Some(Error { message, detail, .. }) = report.error {
        row["error"] =
            detail.map_or(message.clone(), |detail| format!("{message}\n{detail}")).into();
    }
    row
}

/// What one call has to record. Use it inside `Transactions::enter`, and outside `each`.
pub struct Journal {
    pub transactions: Transactions,
    /// In a worker whose job was called in another database: what that has not been sent yet.
    pub exports: Option<Records>,
    /// The column `strategy`, where the reports have no word for it.
    pub strategy: Option<&'static str>,
    /// It writes nothing, and takes no `run_id`.
    pub is_dry: bool,
    run_id: Option<i64>,
    role: Oid,
    rows: Vec<(Key, Value)>,
    states: Vec<(Key, Value)>,
    written_at: Instant,
    has_warned: bool,
    last_words: Weak<OnTermination>,
}

impl Journal {
    pub fn new(transactions: Transactions) -> Self {
        extension::warn_if_update_is_due();
        Self::joining(transactions, None)
    }

    /// For one of several processes of a call. `run_id` is what `begin` gave in this database.
    pub fn joining(transactions: Transactions, run_id: Option<i64>) -> Self {
        let (role, written_at, has_warned) = (security::current_role().0, Instant::now(), false);
        let (exports, strategy, rows, states, last_words) = Default::default();
        Self {
            transactions,
            exports,
            strategy,
            is_dry: false,
            run_id,
            role,
            rows,
            states,
            written_at,
            has_warned,
            last_words,
        }
    }

    /// Takes the call's `run_id` now, and not with its first rows. It is `least` if that is new here.
    pub fn begin(&mut self, least: i64) -> Option<i64> {
        self.run_id.or_else(|| self.commit(least, |_, _| {}))
    }

    /// `write` gets the call's `run_id`.
    pub fn write_with(&mut self, write: impl FnOnce(&Store, i64)) -> Option<i64> {
        self.commit(0, write)
    }

    /// Keeps what `change` makes of a heap's state.
    pub fn changing<R>(
        &mut self,
        heap: Oid,
        memory: &mut Memory,
        change: impl FnOnce(&mut Memory) -> R,
    ) -> R {
        let before = memory.clone();
        let result = change(memory);
        if *memory != before && !(memory.is_empty() && before.is_empty()) {
            memory.touch(store::clock());
            self.states.push((Key::here(heap), json!({ "state": memory })));
            if let Some(exports) = &mut self.exports {
                exports.states.push((heap, memory.exported(store::origin())));
            }
        }
        result
    }

    pub fn add(&mut self, target: Target, report: &Report) {
        let Some(names) = names(target) else { return };
        let row = row(target, names, report.clone());
        self.exports.iter_mut().for_each(|exports| exports.rows.push((target.oid, row.clone())));
        self.import(None, Records { rows: vec![(target.oid, row)], states: Vec::new() });
    }

    /// `database` has an OID and a name, unless it is this one.
    pub fn import(&mut self, database: Option<(Oid, &str)>, records: Records) {
        let key = |oid| Key { database: database.map_or(Oid::INVALID, |it| it.0), oid };
        for (heap, mut row) in records.rows {
            row["role_oid"] = self.role.to_u32().into();
            database.inspect(|(_, name)| row["database"] = (*name).into());
            self.strategy.inspect(|&strategy| row["strategy"] = strategy.into());
            self.rows.push((key(heap), row));
        }
        let states = records.states.into_iter();
        self.states.extend(states.map(|(heap, memory)| (key(heap), json!({ "state": memory }))));
        self.write_if_due();
    }

    pub fn has_states(&self) -> bool {
        !self.states.is_empty()
    }

    pub fn write_if_due(&mut self) {
        // In the caller's transaction, the XID that a write takes would outlast the other heaps.
        if self.transactions != Transactions::Callers && self.written_at.elapsed() >= BATCH_TIME {
            self.write();
        }
    }

    /// While the result lives, a termination is recorded as the failure of these runs. An earlier
    /// result that still lives speaks for them instead.
    pub fn if_terminated(&mut self, runs: Vec<(Target, Report)>) -> Rc<OnTermination> {
        let (run_id, strategy) = (self.run_id, self.strategy);
        let record = move || {
            let mut journal =
                Journal { strategy, ..Journal::joining(Transactions::Statement, run_id) };
            for (target, report) in runs {
                let error = Some(Error::terminated());
                journal.add(target, &Report { outcome: Outcome::Failed, error, ..report });
            }
            journal.write();
        };
        let guard = self.last_words.upgrade().unwrap_or_else(|| OnTermination::new(record).into());
        self.last_words = Rc::downgrade(&guard);
        guard
    }

    pub fn write(&mut self) {
        let (rows, states) = (std::mem::take(&mut self.rows), std::mem::take(&mut self.states));
        if !rows.is_empty() || !states.is_empty() {
            self.commit(0, |store, run_id| {
                let added = store.history.append(run_id, ROWS_PER_HEAP, &rows);
                store.state.append(run_id, 1, &states);
                bounds::limit_history(store, run_id, added);
            });
        }
    }

    fn commit(&mut self, least: i64, write: impl FnOnce(&Store, i64)) -> Option<i64> {
        if self.is_dry {
            return None;
        }
        let write = |store: &Store| {
            let run_id = self.run_id.unwrap_or_else(|| {
                let numbers = store.next_run_id(least);
                bounds::forget_dropped(store, numbers);
                numbers.1
            });
            write(store, run_id);
            run_id
        };
        let written = self.transactions.each(|| {
            // Until a lazy commit is on disk, no vacuum marks the rows of the 31 XIDs around it.
            if self.transactions != Transactions::Callers {
                store::commit_locally();
            }
            Store::write(write)
        });
        match written {
            Ok(run_id) => self.run_id = run_id,
            Err(_) if std::mem::replace(&mut self.has_warned, true) => {}
            Err(error) => {
                let message = format!("the vacuum is not recorded in history: {}", error.message);
                Error { message, ..error }.warn();
            }
        }
        self.written_at = Instant::now();
        self.run_id
    }
}
