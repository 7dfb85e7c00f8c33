//! What the scheduler's indexes stand for. It turns an action into a task, and a reply into an event.

use super::pool::Loss;
use super::task::{Due, Orders, Reply, Task};
use crate::engine::report::Report;
use crate::inspect::selection::databases::Database;
use crate::inspect::selection::tables::{Selected, Selection};
use crate::jobs::heap::TOO_LATE;
use crate::jobs::history::bill::Bill;
use crate::jobs::history::journal::{self, Records};
use crate::jobs::history::state::{self, States};
use crate::pg::Oid;
use crate::pg::catalog::Target;
use crate::pg::runtime::error::Error;
use crate::pg::runtime::transaction::Transactions;
use crate::pg::sql::store::Store;
use crate::pg::sql::store::log::Key;
use model::outcome::Outcome;
use model::schedule::outcome::Need;
use model::schedule::scheduler::{Action, Event, Scheduler, Turn};
use model::schedule::state::{Access, Claim, Outline};
use model::schedule::waits::Waits;
use std::collections::HashSet;
use std::time::Duration;

/// Enough to make a task's message cheap, and few enough to share the survey out evenly.
const HEAPS_PER_SURVEY: usize = 32;

/// Of one database.
#[derive(Default)]
pub struct Account {
    /// Its heaps are in `batches`, from which each goes once it has been looked at.
    pub selected: Option<Selected>,
    pub heaps: usize,
    pub batches: Vec<Vec<Target>>,
    pub bill: Bill,
    /// Why a task could last not be done there.
    pub obstacle: String,
    /// Of the heaps that have a task to come: first from the job's store, then from the last task.
    states: States,
    parents: HashSet<Oid>,
}

pub struct Ledger {
    pub scheduler: Scheduler,
    pub selection: Selection,
    pub accounts: Vec<Account>,
    /// One for each of the scheduler's tables.
    pub dues: Vec<Due>,
    pub failures: Vec<Error>,
    /// Heaps that the job's store has a state for, and their databases no longer have.
    pub dropped: Vec<Key>,
    pub job_id: Option<i64>,
    /// The leader's temporary tables.
    temporary: HashSet<Oid>,
    waits: Waits,
    transactions: Transactions,
}

impl Ledger {
    pub fn new(
        orders: &Orders,
        selection: Selection,
        databases: &[Database],
        jobs: u32,
        job_id: Option<i64>,
    ) -> Self {
        let waits = orders
            .transactions()
            .each(|| Store::read_state(state::waits_in))
            .ok()
            .flatten()
            .unwrap_or_default();
        let outline = |database: &Database| {
            let (age, waited) = (database.age(), waits.of((database.oid.to_u32(), 0)).jobs);
            // Somebody else may have frozen an old database's tables, and not have got that far.
            Outline { is_old: age.is_old, owes_close: database.is_here || age.share >= 1.0, waited }
        };
        let scheduler =
            Scheduler::new(orders.budget(), jobs, &Vec::from_iter(databases.iter().map(outline)));
        let accounts = databases.iter().map(|_| Account::default()).collect();
        let (dues, failures, dropped, temporary) = Default::default();
        Self {
            scheduler,
            selection,
            accounts,
            dues,
            failures,
            dropped,
            job_id,
            temporary,
            waits,
            transactions: orders.transactions(),
        }
    }

    /// Whether no other connection to the leader's database could do it.
    pub fn is_for_leader(&self, action: Action) -> bool {
        let is_temporary = |heap: &Target| self.temporary.contains(&heap.oid);
        match action {
            Action::Select { .. } | Action::Close { .. } => true,
            Action::Survey { database, batch } => {
                self.accounts[database].batches[batch as usize].iter().any(is_temporary)
            }
            Action::Turn { table } => is_temporary(&self.dues[table].target),
        }
    }

    pub fn has_temporary_tables(&self) -> bool {
        !self.temporary.is_empty()
    }

    pub fn task(&mut self, action: Action, database: &Database, now: Duration) -> Task {
        let account = &mut self.accounts[self.scheduler.database_of(action)];
        match action {
            Action::Select { .. } => {
                if !database.is_here {
                    account.states = self.transactions.each(|| States::in_database(database.oid));
                }
                Task::Select {
                    selection: self.selection.in_database(&database.name),
                    job_id: self.job_id,
                    next_heap: self.waits.of((database.oid.to_u32(), 0)).next_heap,
                    known: account.states.0.keys().copied().collect(),
                }
            }
            Action::Survey { batch, .. } => {
                let with_state = |heap: &Target| (*heap, account.states.0.get(&heap.oid).cloned());
                Task::Survey(account.batches[batch as usize].iter().map(with_state).collect())
            }
            Action::Turn { table } => {
                let due = &self.dues[table];
                let memory = account.states.0.get(&due.target.oid).cloned().map(Box::new);
                Task::Turn(due.clone().into(), self.scheduler.turn(table, now), memory)
            }
            Action::Close { .. } => Task::Close,
        }
    }

    /// For a table that the scheduler has not been told of.
    pub fn dry_turn(&mut self, database: usize, table: usize) -> Task {
        let due = &self.dues[table];
        let memory = self.accounts[database].states.0.get(&due.target.oid).cloned().map(Box::new);
        let turn = Turn { need: Need::Turn, is_first: true, until: None, tells: false };
        Task::Turn(due.clone().into(), turn, memory)
    }

    pub fn take_reply(&mut self, action: Action, database: &mut Database, reply: Reply) -> Event {
        let at = self.scheduler.database_of(action);
        let account = &mut self.accounts[at];
        account.bill += reply.bill;
        self.failures.extend(reply.failure.map(|failure| database.attribute(failure)));
        let found = Vec::from_iter(reply.found.into_iter().map(|(claim, mut due)| {
            account.parents.extend(due.is_parent.then_some(due.target.oid));
            due.has_twin = account.parents.contains(&due.target.oid);
            self.dues.push(due);
            Claim {
                database: at,
                waited: self.waits.of((database.oid.to_u32(), claim.oid)).jobs,
                ..claim
            }
        }));
        match (action, reply.selected, reply.turned) {
            (_, Some((mut selected, run_id, dropped)), _) => {
                let mut heaps = std::mem::take(&mut selected.heaps);
                self.dropped
                    .extend(dropped.into_iter().map(|oid| Key { database: database.oid, oid }));
                self.temporary.extend(selected.temporary.iter().filter(|_| database.is_here));
                heaps.sort_by_key(|heap| selected.temporary.contains(&heap.oid));
                account.batches = heaps.chunks(HEAPS_PER_SURVEY).map(Vec::from).collect();
                (account.heaps, account.selected, database.run_id) =
                    (heaps.len(), Some(selected), run_id);
                Event::Selected { batches: account.batches.len() as u32, parents: found }
            }
            (Action::Survey { batch, .. }, ..) => {
                let heaps = &mut account.batches[batch as usize];
                let seen = heaps.drain(..heaps.len() - reply.unseen);
                seen.for_each(|heap| _ = account.states.take(heap.oid));
                let has_turn = |oid: Oid| found.iter().any(|claim| claim.oid == oid.to_u32());
                let memories = reply.memories.into_iter();
                let wanted = |(oid, _): &(Oid, _)| has_turn(*oid) || account.parents.contains(oid);
                account.states.0.extend(memories.filter(wanted));
                Event::Surveyed { found, is_whole: reply.unseen == 0 }
            }
            (Action::Turn { table }, _, Some((turned, due))) => {
                account.states.take(self.dues[table].target.oid);
                account.states.0.extend(reply.memories);
                due.into_iter().for_each(|due| self.dues[table] = *due);
                Event::Turned(turned)
            }
            _ => Event::Ended,
        }
    }

    /// Also returns the row that a worker which was terminated could not send.
    pub fn take_loss(
        &mut self,
        action: Action,
        database: &Database,
        loss: Loss,
    ) -> (Event, Records) {
        let obstacle = &mut self.accounts[self.scheduler.database_of(action)].obstacle;
        let why = loss.clause();
        let event = match loss {
            Loss::Unbegun => return (Event::Returned, Records::default()),
            Loss::NoSlot => Event::NoSlot,
            Loss::Refused => Event::Refused,
            Loss::Evicted => Event::Evicted,
            Loss::Gone => Event::Closed(Access::Gone),
            Loss::Unreachable(_) => Event::Closed(Access::Unreachable),
            Loss::Failed(error, is_recorded) => {
                let table = if let Action::Turn { table } = action { Some(table) } else { None };
                let what = table.map(|table| format!(" on {}", self.dues[table].names.0));
                let message = format!(
                    "vacuum_ext.maintain failed{}: {}",
                    what.unwrap_or_default(),
                    error.message
                );
                let failure = database.attribute(Error { message, ..error.clone() });
                self.failures.push(failure.clone());
                failure.warn();
                let untold = table.filter(|_| !is_recorded && !database.is_here);
                return (
                    Event::Failed,
                    self.rows(untold.map(|it| (it, Report::default().failed(error)))),
                );
            }
        };
        *obstacle = why;
        (event, Records::default())
    }

    /// For each database, the rows of the tables that are left without a turn to say so.
    pub fn untold(&self) -> Vec<Records> {
        let mut reports = vec![Vec::new(); self.accounts.len()];
        for (at, (table, due)) in self.scheduler.tables.iter().zip(&self.dues).enumerate() {
            let (outcome, reason) = match table.need {
                _ if table.is_told || due.is_parent || !table.need.is_left() => continue,
                Need::Horizon(_) => (Outcome::Blocked, due.reason.clone()),
                _ if self.scheduler.databases[table.claim.database].is_left => continue,
                Need::Rebuild => (Outcome::NotReached, due.reason.clone()),
                _ => (Outcome::NotReached, TOO_LATE.into()),
            };
            let next_block = self.accounts[table.claim.database].states.next_block(due.target.oid);
            reports[table.claim.database]
                .push((at, Report { outcome, reason, next_block, ..Report::default() }));
        }
        reports.into_iter().map(|reports| self.rows(reports)).collect()
    }

    fn rows(&self, reports: impl IntoIterator<Item = (usize, Report)>) -> Records {
        let row = |(table, report): (usize, Report)| {
            let Due { target, names, .. } = &self.dues[table];
            (target.oid, journal::row(*target, names.clone(), report))
        };
        Records { rows: reports.into_iter().map(row).collect(), states: Vec::new() }
    }

    /// Where the next job's survey of a database is to begin. The old heaps come first anyway.
    pub fn next_heap(&self, database: usize) -> Option<u32> {
        let Account { selected, heaps, batches, .. } = &self.accounts[database];
        let unseen: usize = batches.iter().map(Vec::len).sum();
        let old_unseen = selected.as_ref()?.old.saturating_sub(heaps - unseen);
        batches.iter().flatten().nth(old_unseen).map(|heap| heap.oid.to_u32())
    }
}
