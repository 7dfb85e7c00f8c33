//! `preview`: the job's survey and its order, one database after the other, with no work done.

use super::leader::Assignment;
use super::ledger::Ledger;
use super::pool::{Loss, Pool};
use super::task::{Context, Orders, Prospect, Reply, Task};
use super::{summary, worker};
use crate::inspect::selection::databases::Database;
use crate::jobs::history::journal::Journal;
use crate::pg::process::server::Server;
use crate::pg::process::usage::Usage;
use crate::pg::runtime::transaction::attempt;
use crate::pg::sql::store::Store;
use crate::pg::sql::store::log::{Entry, Key};
use crate::pg::{Oid, check_for_interrupts};
use model::inspect::forecast::Load;
use model::schedule::scheduler::{Action, Event};
use model::schedule::state::Claim;
use serde::Serialize;
use std::time::{Duration, Instant};

/// The columns of `vacuum_ext.forecast`.
#[derive(Default, Serialize)]
pub struct Row {
    database: String,
    relation: Option<String>,
    action: String,
    removable_bytes: Option<u64>,
    pages_to_read: Option<u64>,
    wal_bytes: Option<u64>,
    duration: Option<String>,
    blocked_by: Option<String>,
    reason: String,
}

struct Preview {
    ledger: Ledger,
    pool: Pool,
    context: Context,
    /// One for each of the ledger's tables.
    found: Vec<(Claim, Option<Prospect>)>,
    /// How much longer it may wait in vain for worker slots.
    patience: Duration,
}

/// The databases that it could not look at come last.
pub fn rows(assignment: Assignment) -> Vec<Row> {
    let real = assignment.orders(true);
    // The budget is the job's, and not ours.
    let mut orders = real;
    orders.request.options.deadline = None;
    let Assignment { selection, databases, jobs, .. } = assignment;
    summary::warn_of_arguments(databases.complaints, &selection);
    let mut journal = Journal::new(orders.transactions());
    journal.is_dry = true;
    let mut preview = Preview {
        ledger: Ledger::new(&real, selection, &databases.list, jobs, None),
        pool: Pool::new(databases.list, orders, 1),
        context: Context { orders, journal, reply: Reply::default() },
        found: Vec::new(),
        patience: orders.budget().lock_timeout,
    };
    // A worker that is dropped by an error keeps its shared memory until the connection ends.
    let unseen = match attempt(|| preview.look_at_all()) {
        Ok(unseen) => unseen,
        Err(error) => {
            _ = attempt(|| preview.pool.recall());
            drop(preview);
            error.raise()
        }
    };
    preview.pool.retire_idle(Duration::ZERO);
    summary::warn_of_unmatched(&preview.ledger);
    preview.in_order(&real, jobs).into_iter().chain(unseen).collect()
}

impl Preview {
    /// Returns a row for each database that it cannot look at.
    fn look_at_all(&mut self) -> Vec<Row> {
        let unseen = (0..self.pool.databases.len()).filter_map(|at| {
            let reason = format!("It cannot be looked at, because {}.", self.look_at(at).err()?);
            let (database, action) = (self.pool.databases[at].name.clone(), "unknown".into());
            Some(Row { database, action, reason, ..Row::default() })
        });
        unseen.collect()
    }

    /// `Err` is a clause.
    fn look_at(&mut self, database: usize) -> Result<(), String> {
        let Event::Selected { batches, parents } =
            self.survey(Action::Select { database }, database)?
        else {
            return Ok(());
        };
        let first = self.found.len();
        self.found.extend(parents.into_iter().map(|claim| (claim, None)));
        for batch in 0..batches {
            if let Event::Surveyed { found, .. } =
                self.survey(Action::Survey { database, batch }, database)?
            {
                self.found.extend(found.into_iter().map(|claim| (claim, None)));
            }
        }
        for table in first..self.found.len() {
            let task = self.ledger.dry_turn(database, table);
            self.found[table].1 =
                self.perform(Action::Select { database }, database, task)?.prospect;
        }
        Ok(())
    }

    fn survey(&mut self, action: Action, at: usize) -> Result<Event, String> {
        let task = self.ledger.task(action, &self.pool.databases[at], Duration::ZERO);
        let reply = self.perform(action, at, task)?;
        Ok(self.ledger.take_reply(action, &mut self.pool.databases[at], reply))
    }

    fn perform(&mut self, action: Action, at: usize, task: Task) -> Result<Reply, String> {
        check_for_interrupts();
        if self.pool.databases[at].is_here {
            return Ok(worker::perform(&mut self.context, task));
        }
        let started = Instant::now();
        while let Err(loss) = self.pool.staff(at, None) {
            if !matches!(loss, Loss::NoSlot) || started.elapsed() >= self.patience {
                self.patience = self.patience.saturating_sub(started.elapsed());
                return Err(loss.clause());
            }
            self.pool.wait(self.patience);
        }
        self.pool.give((at, None), action, &task);
        loop {
            self.pool.records.clear();
            match self.pool.listen().pop() {
                Some((_, result)) => return result.map_err(|loss| loss.clause()),
                None => self.pool.wait(Duration::MAX),
            }
        }
    }

    fn in_order(self, orders: &Orders, jobs: u32) -> Vec<Row> {
        let Self { ledger: Ledger { scheduler, dues, .. }, pool, mut found, .. } = self;
        let order = scheduler.line_up(found.iter().map(|(claim, _)| *claim).collect());
        let (mut spent_ms, budget) = (0.0, orders.budget().time);
        let row = |table: usize| {
            let (claim, prospect) = &mut found[table];
            let Prospect { action, removable_bytes, vacuum, analysis, mut blocked_by, mut reason } =
                prospect.take()?;
            let (database, due) = (&pool.databases[claim.database], &dues[table]);
            let earlier = last_run(database, due.target.oid);
            let ms_among =
                |jobs| vacuum.map(|it| duration_ms([it, analysis], orders, earlier, jobs));
            let ms = ms_among(1);
            spent_ms += ms_among(jobs).unwrap_or(0.0);
            let ends_ms = ms.unwrap_or(0.0).max(spent_ms);
            if budget.is_some_and(|budget| ends_ms > budget.as_secs_f64() * 1e3) {
                blocked_by.get_or_insert("time_budget".into());
                reason += " The time budget ends before it is done.";
            }
            Some(Row {
                database: database.name.clone(),
                relation: Some(due.names.0.clone()),
                action,
                removable_bytes,
                pages_to_read: vacuum.map(|it| (it.pages + analysis.pages).round() as u64),
                wal_bytes: vacuum.map(|it| (it.wal_bytes + analysis.wal_bytes).round() as u64),
                duration: ms.map(|ms| format!("{:.3} seconds", ms / 1e3)),
                blocked_by,
                reason,
            })
        };
        order.into_iter().filter_map(row).collect()
    }
}

/// The load of the heap's last whole run, and the milliseconds for which that did not sleep.
fn last_run(database: &Database, oid: Oid) -> Option<(Load, f64)> {
    let key = Key { database: if database.is_here { Oid::INVALID } else { database.oid }, oid };
    let read = |entry: &Entry| {
        let number = |name| entry.bigint(name).map(|number| number as f64);
        (entry.text("outcome")? == "done" && entry.text("strategy")? != "shrink").then_some(())?;
        let (hits, reads) = (number("buffer_hits")?, number("buffer_reads")?);
        let (dirtied, wal_bytes) = (number("buffer_dirtied")?, number("wal_bytes")?);
        let worked_ms = (number("elapsed_ms")? - number("delay_ms")?).max(0.0);
        Some((Load { hits, reads, dirtied, wal_bytes, ..Load::default() }, worked_ms))
    };
    Store::read_history(|history| history.find(key, read)).ok()??
}

/// What it adds to the time of so many jobs, which work side by side and share the throttle.
fn duration_ms(steps: [Load; 2], orders: &Orders, last_run: Option<(Load, f64)>, jobs: u32) -> f64 {
    let options = &orders.request.options;
    let other_ms = steps.iter().map(|load| load.other_ms).sum();
    let slowness = last_run.map_or(1.0, |(load, ms)| Load { other_ms, ..load }.slowness(ms));
    let ms = |load: Load| {
        let (buffer_hits, buffer_reads) = (load.hits as u64, load.reads as u64);
        let usage =
            Usage { buffer_hits, buffer_reads, buffer_dirtied: load.dirtied as u64, wal_bytes: 0 };
        let work_ms = load.work_ms() * slowness / f64::from(jobs);
        let throttled_ms = work_ms + options.rate(&Server::now()).ms_for(usage.cost());
        throttled_ms.max(options.wal_limits.ms_for(load.wal_bytes as usize))
    };
    steps.into_iter().map(ms).sum()
}
