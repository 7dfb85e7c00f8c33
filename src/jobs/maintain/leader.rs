//! The caller's backend: it does what the scheduler says, and tells it what came of that.

use super::ledger::Ledger;
use super::pool::{Loss, Pool};
use super::summary::{self, Verdict};
use super::task::{Context, Orders, Reply};
use super::{OWN, worker};
use crate::inspect::selection::databases::Databases;
use crate::inspect::selection::tables::Selection;
use crate::jobs::history::job_log::{Identity, JobLog};
use crate::jobs::history::journal::Journal;
use crate::jobs::request::Request;
use crate::pg::check_for_interrupts;
use crate::pg::process::throttle::commons;
use crate::pg::runtime::error::Error;
use crate::pg::runtime::transaction::Permit;
use crate::pg::sql::store;
use crate::pg::stats::progress::Numbered;
use crate::pg::stats::{lookout, staleness};
use model::schedule::scheduler::{Action, Next};
use std::time::{Duration, Instant};

/// An idle worker's slot may be of use to a parallel vacuum.
const LONGEST_IDLE: Duration = Duration::from_millis(200);
/// A job that will have nothing to do for this long says why.
const LONGEST_SILENCE: Duration = Duration::from_secs(2);

/// The arguments of `maintain`.
pub struct Assignment {
    pub request: Request,
    /// `None` means where it is due.
    pub analyzes: Option<bool>,
    pub selection: Selection,
    pub databases: Databases,
    pub jobs: u32,
}

impl Assignment {
    pub(super) fn orders(&self, is_dry: bool) -> Orders {
        let Self { request, analyzes, .. } = *self;
        Orders {
            request,
            analyzes,
            started: Instant::now(),
            first_xid: staleness::next_xid().0,
            is_dry,
        }
    }
}

/// A cancel, or an error that is about no one table, is raised once the job is recorded.
pub fn run(permit: &Permit, assignment: Assignment, identity: Identity) -> Verdict {
    OWN.enter(permit, || {
        let mut leader = Leader::begin(assignment, identity);
        let _numbered = Numbered::new(leader.log.run_id());
        let ended_by = OWN.recover(|| leader.work()).err();
        // A second cancel leaves the workers to notice by themselves.
        _ = OWN.recover(|| leader.pool.recall());
        let verdict = OWN.recover(|| leader.end(ended_by.as_ref()));
        drop(leader);
        commons::get().set_jobs(1);
        ended_by.map_or(verdict, Err).unwrap_or_else(|error| error.raise())
    })
}

impl Leader {
    fn work(&mut self) {
        loop {
            check_for_interrupts();
            match self.ledger.scheduler.next(self.now()) {
                Next::Start(action) => self.start(action),
                Next::Wait(until) => self.listen(until),
                Next::End => return self.pool.retire_idle(Duration::ZERO),
            }
        }
    }

    fn start(&mut self, action: Action) {
        let at = self.ledger.scheduler.database_of(action);
        let is_here = self.pool.databases[at].is_here;
        let is_ours = is_here && (self.works_alone || self.ledger.is_for_leader(action));
        match (!is_ours).then(|| self.pool.staff(at, self.log.run_id())) {
            Some(Ok(())) => self.give((at, None), action),
            Some(Err(loss)) if !is_here || self.pool.busy() > 0 => self.take(action, Err(loss)),
            _ => {
                if self.works_alone {
                    self.pool.retire_idle(Duration::ZERO);
                }
                let task = self.ledger.task(action, &self.pool.databases[at], self.now());
                commons::get().set_jobs(self.pool.busy() + 1);
                let reply = worker::perform(&mut self.context, task);
                self.take(action, Ok(reply));
            }
        }
    }

    fn give(&mut self, worker: (usize, Option<Action>), action: Action) {
        let task = self.ledger.task(action, &self.pool.databases[worker.0], self.now());
        commons::get().set_jobs(self.pool.busy() + u32::from(worker.1.is_none()));
        self.pool.give(worker, action, &task);
    }

    fn listen(&mut self, until: Duration) {
        let may_send_ahead = !self.ledger.has_temporary_tables();
        for last in self.pool.lasts().into_iter().filter(|_| may_send_ahead) {
            if let Some(action) = self.ledger.scheduler.ahead(last) {
                self.give((self.ledger.scheduler.database_of(last), Some(last)), action);
            }
        }
        commons::get().set_jobs(self.pool.busy());
        let ended = self.pool.listen();
        if ended.is_empty() {
            let time = until.saturating_sub(self.now());
            self.pool.retire_idle(LONGEST_IDLE);
            if self.pool.busy() == 0 {
                self.context.journal.write();
                if time >= LONGEST_SILENCE && !std::mem::replace(&mut self.has_said_why, true) {
                    summary::tell_of_wait(&self.ledger, &self.pool.databases);
                }
            }
            self.pool.wait(time.saturating_add(Duration::from_millis(1)));
        }
        ended.into_iter().for_each(|(action, result)| self.take(action, result));
        self.keep_records();
    }

    fn take(&mut self, action: Action, result: Result<Reply, Loss>) {
        let at = self.ledger.scheduler.database_of(action);
        let database = &mut self.pool.databases[at];
        let event = match result {
            Ok(reply) => self.ledger.take_reply(action, database, reply),
            Err(mut loss) => {
                if matches!(loss, Loss::Unreachable(_))
                    && database.is_here
                    && !self.context.orders.is_late()
                {
                    (self.works_alone, loss) = (true, Loss::Unbegun);
                }
                let (event, records) = self.ledger.take_loss(action, database, loss);
                self.pool.records.push((at, records));
                event
            }
        };
        self.ledger.scheduler.handle(self.now(), action, event);
        if let Action::Select { .. } = action {
            self.troubles.extend(summary::warn_of_patterns(&self.ledger));
        }
    }

    fn keep_records(&mut self) {
        for (at, records) in std::mem::take(&mut self.pool.records) {
            let database = Some(&self.pool.databases[at]).filter(|it| !it.is_here);
            self.context.journal.import(database.map(|it| (it.oid, &*it.name)), records);
        }
        self.context.journal.write_if_due();
    }

    fn now(&self) -> Duration {
        self.context.orders.started.elapsed()
    }

    fn begin(assignment: Assignment, identity: Identity) -> Self {
        let orders = assignment.orders(false);
        let Assignment { selection, mut databases, jobs, .. } = assignment;
        let mut journal = Journal::new(OWN);
        let log = JobLog::begin(&mut journal, identity);
        lookout::take_reading(store::clock());
        databases.list.iter_mut().filter(|it| it.is_here).for_each(|it| it.run_id = log.run_id());
        Self {
            troubles: summary::warn_of_arguments(databases.complaints, &selection),
            ledger: Ledger::new(&orders, selection, &databases.list, jobs, log.run_id()),
            pool: Pool::new(databases.list, orders, jobs),
            context: Context { orders, journal, reply: Reply::default() },
            log,
            works_alone: jobs == 1,
            has_said_why: false,
        }
    }

    fn end(&mut self, ended_by: Option<&Error>) -> Verdict {
        if ended_by.is_none() {
            self.pool.records.extend(self.ledger.untold().into_iter().enumerate());
        }
        self.keep_records();
        self.context.journal.write();
        let (ledger, databases) = (&self.ledger, &self.pool.databases);
        let verdict = summary::verdict(ledger, databases, &self.troubles, ended_by);
        let services =
            ledger.scheduler.services(|at| (databases[at].oid.to_u32(), ledger.next_heap(at)));
        self.log.end(&mut self.context.journal, &verdict.summary, (services, &ledger.dropped));
        if ended_by.is_none() {
            summary::tell(ledger, databases);
        }
        verdict
    }
}

struct Leader {
    ledger: Ledger,
    pool: Pool,
    /// For the tasks that it does itself, and for the job's store.
    context: Context,
    log: JobLog,
    /// Why the job is incomplete, other than by a table or a database.
    troubles: Vec<String>,
    /// No worker does the tasks of its own database.
    works_alone: bool,
    has_said_why: bool,
}
