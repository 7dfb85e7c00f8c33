//! A job's background workers: it starts them, gives them tasks, hears from them, and ends them.

use super::task::{Greeting, Orders, Reply, Task};
use crate::inspect::selection::databases::{self, Database};
use crate::jobs::history::journal::Records;
use crate::pg::process::background::leader::{self, Heard, Post, Worker};
use crate::pg::process::background::worker::{database_is_free, gave_way};
use crate::pg::process::server::Server;
use crate::pg::runtime::error::{Code, Error};
use crate::pg::runtime::transaction::attempt;
use crate::pg::sql::views;
use model::schedule::budget::Budget;
use model::schedule::scheduler::Action;
use std::collections::VecDeque;
use std::time::{Duration, Instant};

const POLL: Duration = Duration::from_millis(100);
/// A recalled worker is terminated after two seconds, and only a stuck one takes longer.
const LONGEST_RECALL: Duration = Duration::from_secs(5);
/// A dismissed worker has only a second's rows of history to write.
const LONGEST_EXIT: Duration = Duration::from_secs(10);

/// Why a task was not done.
pub enum Loss {
    NoSlot,
    /// The database is being copied, moved, renamed or dropped.
    Refused,
    Evicted,
    /// The database has been dropped, or allows no more connections.
    Gone,
    /// No worker can work there, for this reason.
    Unreachable(String),
    /// With whether the worker could still record that.
    Failed(Error, bool),
    /// It had been sent ahead to a worker that has gone.
    Unbegun,
}

impl Loss {
    pub fn clause(&self) -> String {
        match self {
            Self::NoSlot | Self::Unbegun => "no slot of max_worker_processes is free".into(),
            Self::Refused | Self::Evicted => gave_way().message,
            Self::Gone => "it has been dropped, or allows no more connections".into(),
            Self::Unreachable(why) => why.clone(),
            Self::Failed(error, _) => format!("its worker has failed: {}", error.message),
        }
    }
}

struct Member {
    worker: Worker,
    database: usize,
    /// The one that it is at, and perhaps one that it has been sent ahead.
    actions: VecDeque<Action>,
    /// When it began the task that it is at, or ended its last.
    since: Instant,
}

pub struct Pool {
    pub databases: Vec<Database>,
    /// What has come from each database for the job's store.
    pub records: Vec<(usize, Records)>,
    members: Vec<Member>,
    orders: Orders,
    budget: Budget,
    jobs: usize,
    greeting: Option<Greeting>,
}

impl Pool {
    pub fn new(databases: Vec<Database>, mut orders: Orders, jobs: u32) -> Self {
        // Each database may have a throttle of its own, and the job has one.
        let options = &mut orders.request.options;
        let rate = options.rate(&Server::now());
        (options.cost_delay_ms, options.cost_limit) = (Some(rate.delay_ms), Some(rate.limit));
        let (records, members, greeting) = Default::default();
        Self {
            databases,
            records,
            members,
            budget: orders.budget(),
            orders,
            jobs: jobs as usize,
            greeting,
        }
    }

    pub fn busy(&self) -> u32 {
        self.members.iter().filter(|member| !member.actions.is_empty()).count() as u32
    }

    /// Makes sure of an idle worker in that database. `job_id` is the job's `run_id`.
    pub fn staff(&mut self, at: usize, job_id: Option<i64>) -> Result<(), Loss> {
        if self.members.iter().any(|it| it.database == at && it.actions.is_empty()) {
            return Ok(());
        }
        self.look_at(at)?;
        let Database { oid, encoding, run_id, is_here, .. } = self.databases[at];
        let mut worker = loop {
            let started = (self.members.len() < self.jobs)
                .then(|| Worker::start(Post::for_caller(oid, encoding), self.orders));
            if let Some(worker) = started.flatten() {
                break worker;
            }
            self.retire(
                self.members.iter().position(|it| it.actions.is_empty()).ok_or(Loss::NoSlot)?,
            );
        };
        let greeting = self.greeting.get_or_insert_with(|| {
            let found = self.orders.transactions().each(|| attempt(views::of_connection));
            let (query, settings) = found.unwrap_or_else(|error| error.raise());
            Greeting { query, settings, job_id, ..Greeting::default() }
        });
        worker.send(&Greeting { run_id, is_elsewhere: !is_here, ..greeting.clone() });
        self.members.push(Member {
            worker,
            database: at,
            actions: VecDeque::new(),
            since: Instant::now(),
        });
        Ok(())
    }

    /// To the worker that is at `behind` alone, or with `None` to an idle one in that database.
    pub fn give(
        &mut self,
        (database, behind): (usize, Option<Action>),
        action: Action,
        task: &Task,
    ) {
        let is_it =
            |it: &&mut Member| it.database == database && it.actions.back().copied() == behind;
        let member = self.members.iter_mut().find(is_it).expect("it has just been seen");
        if behind.is_none() {
            member.since = Instant::now();
        }
        member.worker.send(task);
        member.actions.push_back(action);
    }

    /// The actions whose workers have nothing to do afterwards.
    pub fn lasts(&self) -> Vec<Action> {
        self.members.iter().filter(|it| it.actions.len() == 1).map(|it| it.actions[0]).collect()
    }

    /// Whether a worker could connect now. It also follows a rename.
    fn look_at(&mut self, at: usize) -> Result<(), Loss> {
        let database = &mut self.databases[at];
        if !database_is_free(database.oid) {
            return Err(Loss::Refused);
        }
        if !database.is_here {
            let found = self
                .orders
                .transactions()
                .each(|| attempt(|| databases::open_to_role(Some(database.oid))));
            database.name =
                found.unwrap_or_else(|error| error.raise()).pop().ok_or(Loss::Gone)?.name;
        }
        Ok(())
    }

    /// The tasks that have ended, if any have. It does not wait.
    pub fn listen(&mut self) -> Vec<(Action, Result<Reply, Loss>)> {
        for at in 0..self.members.len() {
            let error = match self.hear(at) {
                Some(Ok(Reply { ended_by: Some(error), .. })) => Ok((error, true)),
                Some(Ok(reply)) => {
                    let member = &mut self.members[at];
                    member.since = Instant::now();
                    return vec![(
                        member.actions.pop_front().expect("a reply is to a task"),
                        Ok(reply),
                    )];
                }
                Some(Err(error)) => Ok((error.unwrap_or_else(unexplained_exit), false)),
                None => match self.hang(&self.members[at]) {
                    Some(why) => Err(why),
                    None => continue,
                },
            };
            let Member { worker, database, actions, .. } = &mut self.members[at];
            let (database, mut actions, has_connected) =
                (*database, std::mem::take(actions), worker.has_connected());
            // One that is still connecting has no timer to notice a recall.
            match error {
                Err(_) if has_connected => worker.recall(),
                Err(_) => worker.terminate(),
                Ok(_) => {}
            }
            self.retire(at);
            let loss = match (error, self.look_at(database)) {
                (Err(why), _) => Loss::Unreachable(why),
                (_, Err(Loss::Gone)) => Loss::Gone,
                (Ok((error, _)), free) if error.code == gave_way().code || free.is_err() => {
                    Loss::Evicted
                }
                (Ok((error, _)), _) if !has_connected => Loss::Unreachable(error.message),
                (Ok((error, is_recorded)), _) => Loss::Failed(error, is_recorded),
            };
            let first = actions.pop_front().map(|action| (action, Err(loss)));
            return first
                .into_iter()
                .chain(actions.into_iter().map(|it| (it, Err(Loss::Unbegun))))
                .collect();
        }
        Vec::new()
    }

    /// Why the job should wait for it no longer. Ask only when it has nothing more to say.
    fn hang(&self, Member { worker, actions, since, .. }: &Member) -> Option<String> {
        let (is_turn, patience) =
            (matches!(actions.front()?, Action::Turn { .. }), self.budget.time_to_connect());
        if since.elapsed() >= patience && !worker.has_connected() {
            return Some(format!("its worker did not connect in {} s", patience.as_secs()));
        }
        // No table has its turn while a database is being looked at.
        if since.elapsed() >= patience && !is_turn && worker.waits_for_a_relation() {
            return Some("another process keeps one of its catalogs locked".into());
        }
        let (deadline, overrun) =
            self.orders.request.options.deadline.zip(self.budget.overrun())?;
        (deadline.max(*since).elapsed() >= overrun).then(|| {
            format!("its worker was still busy {} s after time_budget ran out", overrun.as_secs())
        })
    }

    /// Passes notices on to the client. `Err` is the worker's exit.
    fn hear(&mut self, at: usize) -> Option<Result<Reply, Option<Error>>> {
        let Member { worker, database, .. } = &mut self.members[at];
        loop {
            match worker.hear::<Reply>()? {
                Heard::Notice(level, notice) => {
                    self.databases[*database].attribute(notice).say(level)
                }
                Heard::Reply(mut reply) => {
                    self.records.extend(reply.records.take().map(|records| (*database, records)));
                    return Some(Ok(reply));
                }
                Heard::Exit(error) => return Some(Err(error)),
            }
        }
    }

    /// Whether the worker has gone, and its slot is free, within `patience`.
    fn awaits_exit(&mut self, at: usize, patience: Duration) -> bool {
        let started = Instant::now();
        loop {
            match self.hear(at) {
                Some(Err(_)) => return true,
                Some(Ok(_)) => {}
                None if started.elapsed() >= patience => return false,
                None => self.wait(POLL),
            }
        }
    }

    fn retire(&mut self, at: usize) {
        self.members[at].worker.dismiss();
        if !self.awaits_exit(at, LONGEST_EXIT) {
            let message = "a worker did not exit when it was told to, and is terminated";
            let hint = "Its work is kept, but its last rows of history may be missing.";
            let warning = Error::new(Code::ERRCODE_WARNING, message, hint);
            self.databases[self.members[at].database].attribute(warning).warn();
        }
        self.members.remove(at);
    }

    pub fn retire_idle(&mut self, idle_for: Duration) {
        let is_due = |it: &Member| it.actions.is_empty() && it.since.elapsed() >= idle_for;
        self.members.iter_mut().filter(|it| is_due(it)).for_each(|it| it.worker.dismiss());
        while let Some(at) = self.members.iter().position(|it| it.worker.is_dismissed()) {
            self.retire(at);
        }
    }

    /// Cancels every task, and waits for the workers to go.
    pub fn recall(&mut self) {
        let started = Instant::now();
        self.members.iter_mut().for_each(|member| member.worker.recall());
        while !self.members.is_empty()
            && self.awaits_exit(0, LONGEST_RECALL.saturating_sub(started.elapsed()))
        {
            self.members.remove(0);
        }
    }

    /// Sleeps briefly, and in a new transaction, which `transaction_timeout` therefore never ends.
    pub fn wait(&self, most: Duration) {
        self.orders.transactions().commit();
        leader::wait(most.min(POLL));
    }
}

fn unexplained_exit() -> Error {
    let hint = "The server's log may say why.";
    Error::new(Code::ERRCODE_CONNECTION_FAILURE, "a worker exited without a word", hint)
}
