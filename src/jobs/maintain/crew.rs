//! Has a queue of tasks done, some at a time: by workers, which it starts and ends, or by the leader.

use super::OWN;
use super::databases::{self, Database};
use super::job::Job;
use super::task::{Greeting, Orders, Reply, Task};
use crate::pg::process::background::leader::{self, Heard, Worker};
use crate::pg::process::background::worker::{database_is_free, gave_way};
use crate::pg::process::lock::Wait;
use crate::pg::process::server::Server;
use crate::pg::process::throttle::commons;
use crate::pg::runtime::error::{Code, Error};
use crate::pg::runtime::transaction::attempt;
use crate::pg::sql::views;
use crate::pg::{Oid, catalog, check_for_interrupts};
use serde::Deserialize;
use std::collections::{HashSet, VecDeque};
use std::time::{Duration, Instant};

const POLL: Duration = Duration::from_millis(100);
/// An idle worker's slot may be of use to a parallel vacuum.
const LONGEST_IDLE: Duration = Duration::from_millis(200);
/// With nothing else to do, a job waits this long for a slot, and at least as long for a database.
const LEAST_PATIENCE: Duration = Duration::from_secs(1);
const DEFAULT_PATIENCE: Duration = Duration::from_secs(5);
/// A template that is copied all the time would get a worker after each copy.
const MOST_EVICTIONS: u32 = 3;
/// A recalled worker is terminated after two seconds, and only a stuck one takes longer.
const LONGEST_RECALL: Duration = Duration::from_secs(5);

pub struct Item {
    /// Its database's index.
    pub site: usize,
    pub task: Task,
}

/// Why a task was not done.
#[derive(Clone)]
pub enum Loss {
    /// The database has been dropped, or allows no more connections.
    Gone,
    /// No worker could work there, for this reason.
    Unreachable(String),
    Failed(Error),
}

pub type Finished = (Item, Result<Reply, Loss>);

pub struct Site {
    pub database: Database,
    pub is_here: bool,
    /// Of the rows in its own history.
    pub run_id: Option<i64>,
    closed: Option<Loss>,
    parked: Option<Parked>,
    evictions: u32,
}

/// Tasks that wait for their database or for a slot.
struct Parked {
    items: Vec<Item>,
    why: String,
    retry_at: Instant,
    give_up_at: Instant,
}

struct Hand {
    worker: Worker,
    site: usize,
    /// The one that it is at, and perhaps a light one that it has been sent ahead.
    items: VecDeque<Item>,
    idle_since: Instant,
}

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
        let site = |database: Database| {
            let is_here = database.oid == catalog::this_database().0;
            let run_id = job_id.filter(|_| is_here);
            Site { database, is_here, run_id, closed: None, parked: None, evictions: 0 }
        };
        Self {
            sites: databases.into_iter().map(site).collect(),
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
            let mut parked = self.sites.iter().filter_map(|site| site.parked.as_ref());
            if self.is_idle() && parked.all(|parked| parked.items.is_empty()) {
                return None;
            }
            self.retire_idle(LONGEST_IDLE);
            leader::wait(POLL);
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
            if let Some(parked) = site.parked.as_mut().filter(|p| Instant::now() < p.retry_at) {
                parked.items.push(item);
                continue;
            }
            match self.hand_for(item.site) {
                Ok(at) => {
                    self.sites[item.site].parked = None;
                    commons::get().set_jobs(self.busy() as u32 + 1);
                    self.hands[at].worker.send(&item.task);
                    self.hands[at].items.push_back(item);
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
            hand.worker.send(&next.task);
            hand.items.extend(self.queue.pop_front());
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
        let worker = loop {
            let started =
                (self.hands.len() < self.jobs).then(|| Worker::start(oid, encoding, orders));
            if let Some(worker) = started.flatten() {
                break worker;
            }
            let idle = self.hands.iter().position(|hand| hand.items.is_empty());
            self.retire(idle.ok_or(Obstacle::NoSlot)?);
        };
        worker.send(&greeting);
        self.hands.push(Hand { worker, site, items: VecDeque::new(), idle_since: Instant::now() });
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
        const QUERY: &str = "
            SELECT left(current_query(), 1000) AS query,
                json_agg(ARRAY[name, setting]) AS settings
            FROM pg_show_all_settings()
            WHERE source IN ('client', 'session') AND context IN ('user', 'superuser')
              AND name !~ '^(client_encoding|search_path|transaction_.*)$'";
        let greeting = self.greeting.get_or_insert_with(|| {
            let found = OWN.each(|| attempt(|| views::select::<Connection>(QUERY, &()).remove(0)));
            let Connection { query, settings } = found.unwrap_or_else(|error| error.raise());
            let (query, settings) = (query.unwrap_or_default(), settings.unwrap_or_default());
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
        let (why, patience) = match (obstacle, self.job.orders.request.options.lock_wait) {
            (Obstacle::NoSlot, _) => {
                ("no slot of max_worker_processes is free".into(), LEAST_PATIENCE)
            }
            (_, Wait::AtMost(time)) => (gave_way().message, time.max(LEAST_PATIENCE)),
            _ => (gave_way().message, DEFAULT_PATIENCE),
        };
        let (now, parked) = (Instant::now(), &mut self.sites[item.site].parked);
        let give_up_at = parked.as_ref().map_or(now + patience, |parked| parked.give_up_at);
        let mut items = parked.take().map_or(Vec::new(), |parked| parked.items);
        items.push(item);
        *parked = Some(Parked { items, why, retry_at: now + POLL, give_up_at });
    }

    /// While there is other work, waiting costs nothing.
    fn unpark(&mut self) {
        let (now, is_idle, is_late) = (Instant::now(), self.is_idle(), self.job.is_late());
        for site in self.sites.iter_mut().rev() {
            let Some(parked) = &mut site.parked else { continue };
            let gives_up = is_late || (is_idle && now >= parked.give_up_at);
            if gives_up && !parked.items.is_empty() {
                site.closed.get_or_insert(Loss::Unreachable(parked.why.clone()));
            }
            if site.closed.is_some() || now >= parked.retry_at {
                parked.items.drain(..).rev().for_each(|item| self.queue.push_front(item));
            }
            site.parked.take_if(|_| site.closed.is_some());
        }
    }

    /// Returns when a task has ended, or a worker has gone, or nobody has more to say.
    fn listen(&mut self) -> Option<Finished> {
        for at in 0..self.hands.len() {
            match self.hear(at) {
                None => {}
                Some(Ok(reply)) => {
                    let hand = &mut self.hands[at];
                    hand.idle_since = Instant::now();
                    return Some((
                        hand.items.pop_front().expect("a reply is to a task"),
                        Ok(reply),
                    ));
                }
                Some(Err(error)) => {
                    let hand = &mut self.hands[at];
                    let (item, has_connected) =
                        (hand.items.pop_front(), hand.worker.has_connected());
                    hand.items.drain(..).for_each(|unbegun| self.queue.push_front(unbegun));
                    self.retire(at);
                    return self.explain_exit(item?, has_connected, error);
                }
            }
        }
        None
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
    fn explain_exit(&mut self, item: Item, has_connected: bool, error: Error) -> Option<Finished> {
        let obstacle = self.look_at(item.site).err();
        let site = &mut self.sites[item.site];
        let was_evicted = error.code == gave_way().code || obstacle == Some(Obstacle::Locked);
        site.evictions += u32::from(was_evicted);
        if obstacle == Some(Obstacle::Gone) {
            self.close(item, Loss::Gone);
        } else if was_evicted && site.evictions <= MOST_EVICTIONS {
            self.park(item, Obstacle::Locked);
        } else if was_evicted || !has_connected {
            self.close(item, Loss::Unreachable(error.message));
        } else {
            return Some((item, Err(Loss::Failed(error))));
        }
        None
    }

    /// Waits until the worker has written its history, and its slot is free.
    fn retire(&mut self, at: usize) {
        self.hands[at].worker.dismiss();
        while !self.has_left(at) {
            leader::wait(POLL);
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
        let is_due = |hand: &Hand| hand.items.is_empty() && hand.idle_since.elapsed() >= idle_for;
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
                false => leader::wait(POLL),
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

impl Site {
    /// Says in a message which database it is about, unless that is the caller's.
    pub fn attribute(&self, error: Error) -> Error {
        match self.is_here {
            true => error,
            false => Error {
                message: format!("in database {}: {}", self.database.name, error.message),
                ..error
            },
        }
    }
}

fn unexplained_exit() -> Error {
    let hint = "The server's log may say why.";
    Error::new(Code::ERRCODE_CONNECTION_FAILURE, "a worker exited without a word", hint)
}
