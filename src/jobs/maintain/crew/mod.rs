//! Has a queue of tasks done, some at a time: by workers, which it starts and ends, or by the leader.

mod hand;
pub mod site;

use super::OWN;
use super::databases::{self, Database};
use super::job::Job;
use super::task::{Greeting, Orders, Reply, Task};
use crate::pg::process::background::leader::{self, Heard, Worker};
use crate::pg::process::background::worker::{database_is_free, gave_way};
use crate::pg::process::server::Server;
use crate::pg::process::throttle::commons;
use crate::pg::runtime::error::{Code, Error};
use crate::pg::runtime::transaction::attempt;
use crate::pg::runtime::{inject, settings};
use crate::pg::sql::views;
use crate::pg::{Oid, catalog, check_for_interrupts};
use hand::Hand;
use serde::Deserialize;
use site::{Item, Loss, Site};
use std::collections::{HashSet, VecDeque};
use std::time::{Duration, Instant};

const POLL: Duration = Duration::from_millis(100);
/// An idle worker's slot may be of use to a parallel vacuum.
const LONGEST_IDLE: Duration = Duration::from_millis(200);
/// With nothing else to do and no budget, a job waits at least this long for a slot or a database.
const LEAST_PATIENCE: Duration = Duration::from_secs(1);
/// With a budget it waits this long, since a burst of parallel queries can take every slot.
const LONG_PATIENCE: Duration = Duration::from_secs(60);
/// But for no more than this part of the time that is left, which the other databases need.
const PATIENCE_FRACTION: u32 = 4;
/// For each task. A template that is copied all the time must not keep a job from ending.
const MOST_EVICTIONS: u32 = 3;
/// A recalled worker is terminated after two seconds, and only a stuck one takes longer.
const LONGEST_RECALL: Duration = Duration::from_secs(5);
/// A dismissed worker has only a second's rows of history to write.
const LONGEST_EXIT: Duration = Duration::from_secs(10);

pub type Finished = (Item, Result<Reply, Loss>);

pub struct Crew {
    pub sites: Vec<Site>,
    pub queue: VecDeque<Item>,
    /// The leader's own part.
    pub job: Job,
    /// The leader's temporary tables.
    pub temporary: HashSet<Oid>,
    jobs: usize,
    hands: Vec<Hand>,
    job_id: Option<i64>,
    greeting: Option<Greeting>,
}

impl Crew {
    pub fn new(databases: Vec<Database>, job: Job, jobs: u32, job_id: Option<i64>) -> Self {
        Self {
            sites: databases.into_iter().map(|database| Site::new(database, job_id)).collect(),
            queue: VecDeque::new(),
            job,
            temporary: HashSet::new(),
            jobs: jobs as usize,
            hands: Vec::new(),
            job_id,
            greeting: None,
        }
    }

    /// The next task to end. `None` when the queue is empty and nobody is at work.
    pub fn next(&mut self) -> Option<Finished> {
        loop {
            check_for_interrupts();
            self.unpark();
            if let Some(finished) = self.hand_out() {
                return Some(finished);
            }
            let hands = self.hands.len();
            if let Some(finished) = self.listen() {
                return Some(finished);
            }
            if self.hands.len() < hands {
                continue;
            }
            if self.is_idle() && self.sites.iter().all(|site| site.parked() == 0) {
                return None;
            }
            self.retire_idle(LONGEST_IDLE);
            wait();
        }
    }

    fn busy(&self) -> usize {
        self.hands.iter().filter(|hand| !hand.items.is_empty()).count()
    }

    fn is_idle(&self) -> bool {
        self.busy() == 0 && self.queue.is_empty()
    }

    /// Returns early with a task that the leader has done itself, or that nobody can do.
    fn hand_out(&mut self) -> Option<Finished> {
        commons::get().set_jobs(self.busy() as u32);
        while self.busy() < self.jobs
            && let Some(at) = self.queue.iter().position(|item| !self.clashes(item))
        {
            let item = self.queue.remove(at).expect("it has just been found");
            if self.is_for_leader(&item) {
                return Some(self.perform(item));
            }
            let site = &mut self.sites[item.site];
            if let Some(loss) = &site.closed {
                return Some((item, Err(loss.clone())));
            }
            // A worker would connect only to say that it is too late.
            if self.job.is_late()
                && let Some(reply) = item.task.reply_when_late()
            {
                return Some((item, Ok(reply)));
            }
            inject::point("job_hand_out", site.parked() as u32);
            if site.is_delayed() {
                site.park(item);
                continue;
            }
            match self.hand_for(item.site) {
                Ok(at) => {
                    self.sites[item.site].end_delay();
                    commons::get().set_jobs(self.busy() as u32 + 1);
                    self.hands[at].give(item);
                }
                Err(Obstacle::NoSlot) if self.busy() > 0 => {
                    self.queue.push_front(item);
                    break;
                }
                Err(Obstacle::Gone) => self.close(item, Loss::Gone),
                Err(_) if self.sites[item.site].is_here => return Some(self.perform(item)),
                Err(obstacle) => self.park(item, obstacle),
            }
        }
        self.send_ahead();
        None
    }

    /// Keeps a worker from waiting for us after each small table. The last few go to whoever is free.
    fn send_ahead(&mut self) {
        while self.queue.len() > 2 * self.jobs
            && let Some(next) = self.queue.front()
            && next.task.is_light()
            && !(self.clashes(next) || self.is_for_leader(next))
            && let Some(hand) = self.hands.iter_mut().find(|hand| {
                hand.site == next.site && hand.items.len() == 1 && hand.items[0].task.is_light()
            })
        {
            hand.give(self.queue.pop_front().expect("it has just been seen"));
        }
    }

    /// Every database vacuums the shared catalogs, and two of us would take turns to yield.
    fn clashes(&self, item: &Item) -> bool {
        let Some(table) = item.task.table() else { return false };
        self.hands.iter().flat_map(|hand| &hand.items).any(|other| {
            other.task.table() == Some(table)
                && (other.site == item.site || catalog::is_built_in(table))
        })
    }

    fn is_for_leader(&self, item: &Item) -> bool {
        let site = &self.sites[item.site];
        let needs_this_connection = match &item.task {
            Task::Select(_) | Task::Close => true,
            Task::Survey(heaps) => heaps.iter().any(|heap| self.temporary.contains(&heap.oid)),
            task => task.table().is_some_and(|table| self.temporary.contains(&table)),
        };
        site.is_here && (self.jobs == 1 || site.closed.is_some() || needs_this_connection)
    }

    fn perform(&mut self, item: Item) -> Finished {
        if self.jobs == 1 {
            self.retire_idle(Duration::ZERO);
        }
        commons::get().set_jobs(self.busy() as u32 + 1);
        let reply = self.job.perform(&item.task);
        (item, Ok(reply))
    }

    /// An idle worker in that database, or a new one.
    fn hand_for(&mut self, site: usize) -> Result<usize, Obstacle> {
        if let Some(at) = self.hands.iter().position(|h| h.site == site && h.items.is_empty()) {
            return Ok(at);
        }
        self.look_at(site)?;
        let (orders, greeting) = (self.workers_orders(), self.greeting(site));
        let Database { oid, encoding, .. } = self.sites[site].database;
        let mut worker = loop {
            let started =
                (self.hands.len() < self.jobs).then(|| Worker::start(oid, encoding, orders));
            if let Some(worker) = started.flatten() {
                break worker;
            }
            let idle = self.hands.iter().position(|hand| hand.items.is_empty());
            self.retire(idle.ok_or(Obstacle::NoSlot)?);
        };
        worker.send(&greeting);
        self.hands.push(Hand::new(worker, site));
        Ok(self.hands.len() - 1)
    }

    /// Whether a worker could connect now. It also follows a rename.
    fn look_at(&mut self, site: usize) -> Result<(), Obstacle> {
        let Site { database, is_here, .. } = &mut self.sites[site];
        if !database_is_free(database.oid) {
            return Err(Obstacle::Locked);
        }
        if !*is_here {
            let found = OWN.each(|| attempt(|| databases::open_to_role(Some(database.oid))));
            *database = found.unwrap_or_else(|error| error.raise()).pop().ok_or(Obstacle::Gone)?;
        }
        Ok(())
    }

    /// Each database may have a throttle of its own, and the job has one.
    fn workers_orders(&self) -> Orders {
        let mut orders = self.job.orders;
        let options = &mut orders.request.options;
        let rate = options.rate(&Server::now());
        (options.cost_delay_ms, options.cost_limit) = (Some(rate.delay_ms), Some(rate.limit));
        orders
    }

    fn greeting(&mut self, site: usize) -> Greeting {
        #[derive(Deserialize)]
        struct Connection {
            query: Option<String>,
            settings: Option<Vec<(String, String)>>,
        }
        // The query runs under a search path of our own.
        const QUERY: &str = "
            SELECT left(current_query(), 1000) AS query,
                json_agg(ARRAY[name, setting]) AS settings
            FROM pg_show_all_settings()
            WHERE source IN ('client', 'session') AND context IN ('user', 'superuser')
              AND name !~ '^(client_encoding|search_path|transaction_(isolation|read_only|deferrable))$'";
        let greeting = self.greeting.get_or_insert_with(|| {
            let found = OWN.each(|| attempt(|| views::select::<Connection>(QUERY, &()).remove(0)));
            let Connection { query, settings } = found.unwrap_or_else(|error| error.raise());
            let (query, mut settings) = (query.unwrap_or_default(), settings.unwrap_or_default());
            settings
                .extend(settings::chosen_search_path().map(|path| ("search_path".into(), path)));
            Greeting { query, settings, job_id: self.job_id, run_id: None }
        });
        Greeting { run_id: self.sites[site].run_id, ..greeting.clone() }
    }

    /// The item comes up again, to be lost like the rest of its database's.
    fn close(&mut self, item: Item, loss: Loss) {
        self.sites[item.site].closed = Some(loss);
        self.queue.push_front(item);
    }

    fn park(&mut self, item: Item, obstacle: Obstacle) {
        let why = match obstacle {
            Obstacle::NoSlot => "no slot of max_worker_processes is free".into(),
            _ => gave_way().message,
        };
        let for_locks = self.job.orders.lock_patience();
        let patience = match self.job.orders.request.time_left() {
            Some(left) => for_locks.max(LONG_PATIENCE).min(left / PATIENCE_FRACTION),
            None => for_locks.max(LEAST_PATIENCE),
        };
        let site = &mut self.sites[item.site];
        site.delay(why, patience);
        site.park(item);
    }

    fn unpark(&mut self) {
        let (is_idle, is_late) = (self.is_idle(), self.job.is_late());
        for site in self.sites.iter_mut().rev() {
            site.unpark(is_idle, is_late).into_iter().rev().for_each(|i| self.queue.push_front(i));
        }
    }

    /// Returns when a task has ended, or a worker has gone, or nobody has more to say.
    fn listen(&mut self) -> Option<Finished> {
        for at in 0..self.hands.len() {
            match self.hear(at) {
                Some(Ok(reply)) => return Some((self.hands[at].finish(), Ok(reply))),
                Some(Err(error)) => {
                    let (item, has_connected) = self.relieve(at);
                    return self.explain_exit(item?, has_connected, error);
                }
                None => {
                    if let Some(why) = self.hands[at].hang(&self.job.orders) {
                        return self.abandon(at, Loss::Unreachable(why));
                    }
                }
            }
        }
        None
    }

    /// Retires a worker. Returns the task that it was at, and whether it had connected.
    fn relieve(&mut self, at: usize) -> (Option<Item>, bool) {
        let hand = &mut self.hands[at];
        let (item, has_connected) = (hand.items.pop_front(), hand.worker.has_connected());
        hand.items.drain(..).for_each(|unbegun| self.queue.push_front(unbegun));
        self.retire(at);
        (item, has_connected)
    }

    /// Ends a worker that hangs. The next one in that database would hang too.
    fn abandon(&mut self, at: usize, loss: Loss) -> Option<Finished> {
        let Hand { worker, site, .. } = &mut self.hands[at];
        self.sites[*site].closed = Some(loss.clone());
        // One that is still connecting has no timer to notice a recall.
        if worker.has_connected() {
            worker.recall()
        } else {
            worker.terminate()
        }
        match self.relieve(at) {
            (item, true) => Some((item?, Err(loss))),
            (item, false) => {
                self.close(item?, loss);
                None
            }
        }
    }

    /// Passes notices on to the client. `Err` is why the worker ends.
    fn hear(&mut self, at: usize) -> Option<Result<Reply, Error>> {
        loop {
            match self.hands[at].worker.hear::<Reply>()? {
                Heard::Notice(level, notice) => {
                    self.sites[self.hands[at].site].attribute(notice).say(level);
                }
                Heard::Reply(Reply { ended_by: Some(error), .. }) => return Some(Err(error)),
                Heard::Reply(reply) => return Some(Ok(reply)),
                Heard::Exit(error) => return Some(Err(error.unwrap_or_else(unexplained_exit))),
            }
        }
    }

    /// What becomes of the task of a worker that has gone.
    fn explain_exit(
        &mut self,
        mut item: Item,
        has_connected: bool,
        error: Error,
    ) -> Option<Finished> {
        let obstacle = self.look_at(item.site).err();
        if obstacle == Some(Obstacle::Gone) {
            self.close(item, Loss::Gone);
        } else if error.code == gave_way().code || obstacle == Some(Obstacle::Locked) {
            // Any role can evict a worker, since `DROP DATABASE` locks before it checks the right.
            // So that never costs the database's other tasks, nor a table while there is time.
            item.evictions += 1;
            let has_time = self.job.orders.request.time_left().is_some_and(|left| !left.is_zero());
            match item.task {
                _ if item.evictions <= MOST_EVICTIONS => self.park(item, Obstacle::Locked),
                Task::Turn(_) if has_time => self.queue.push_back(item),
                _ => return Some((item, Err(Loss::Unreachable(error.message)))),
            }
        } else if !has_connected {
            self.close(item, Loss::Unreachable(error.message));
        } else {
            return Some((item, Err(Loss::Failed(error))));
        }
        None
    }

    /// Waits until the worker has written its history, and its slot is free.
    fn retire(&mut self, at: usize) {
        let started = Instant::now();
        self.hands[at].worker.dismiss();
        while !self.has_left(at) {
            if started.elapsed() >= LONGEST_EXIT {
                let message = "a worker did not exit when it was told to, and is terminated";
                let hint = "Its work is kept, but its last rows of history may be missing.";
                let warning = Error::new(Code::ERRCODE_WARNING, message, hint);
                self.sites[self.hands[at].site].attribute(warning).warn();
                break;
            }
            wait();
        }
        self.hands.remove(at);
    }

    fn has_left(&mut self, at: usize) -> bool {
        let hand = &mut self.hands[at];
        while let Some(heard) = hand.worker.hear::<Reply>() {
            match heard {
                Heard::Notice(level, notice) => self.sites[hand.site].attribute(notice).say(level),
                Heard::Reply(_) => {}
                Heard::Exit(_) => return true,
            }
        }
        false
    }

    pub fn retire_idle(&mut self, idle_for: Duration) {
        let is_due = |hand: &Hand| hand.has_been_idle(idle_for);
        self.hands.iter_mut().filter(|hand| is_due(hand)).for_each(|hand| hand.worker.dismiss());
        while let Some(at) = self.hands.iter().position(is_due) {
            self.retire(at);
        }
    }

    /// Cancels every task, and waits for the workers to go.
    pub fn recall(&mut self) {
        let started = Instant::now();
        self.hands.iter_mut().for_each(|hand| hand.worker.recall());
        while !self.hands.is_empty() && started.elapsed() < LONGEST_RECALL {
            match self.has_left(0) {
                true => drop(self.hands.remove(0)),
                false => wait(),
            }
        }
    }
}

impl Drop for Crew {
    fn drop(&mut self) {
        commons::get().set_jobs(1);
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Obstacle {
    Gone,
    /// It is being copied, moved, renamed or dropped.
    Locked,
    NoSlot,
}

/// Sleeps briefly, and in a new transaction, which `transaction_timeout` therefore never ends.
pub fn wait_at_most(time: Duration) {
    OWN.commit();
    leader::wait(time.min(POLL));
}

fn wait() {
    wait_at_most(POLL);
}

fn unexplained_exit() -> Error {
    let hint = "The server's log may say why.";
    Error::new(Code::ERRCODE_CONNECTION_FAILURE, "a worker exited without a word", hint)
}
