//! A database of the job, and the tasks that wait until a worker can start there.

use crate::jobs::maintain::databases::Database;
use crate::jobs::maintain::task::Task;
use crate::pg::catalog;
use crate::pg::runtime::error::Error;
use std::time::{Duration, Instant};

const RETRY: Duration = Duration::from_millis(100);

pub struct Item {
    /// Its database's index.
    pub site: usize,
    pub task: Task,
    /// How often its worker has had to leave the database to somebody else.
    pub(super) evictions: u32,
}

impl Item {
    pub fn new(site: usize, task: Task) -> Self {
        Self { site, task, evictions: 0 }
    }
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

pub struct Site {
    pub database: Database,
    pub is_here: bool,
    /// Of the rows in its own history.
    pub run_id: Option<i64>,
    /// What becomes of every further task.
    pub(super) closed: Option<Loss>,
    /// They leave only through `unpark`.
    parked: Vec<Item>,
    delay: Option<Delay>,
}

struct Delay {
    why: String,
    since: Instant,
    patience: Duration,
    retry_at: Instant,
}

impl Site {
    pub(super) fn new(database: Database, job_id: Option<i64>) -> Self {
        let is_here = database.oid == catalog::this_database().0;
        let run_id = job_id.filter(|_| is_here);
        Self { database, is_here, run_id, closed: None, parked: Vec::new(), delay: None }
    }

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

    /// No worker can start here now. The patience counts from the first such failure in a row.
    pub(super) fn delay(&mut self, why: String, patience: Duration) {
        let now = Instant::now();
        let (since, patience) =
            self.delay.as_ref().map_or((now, patience), |first| (first.since, first.patience));
        self.delay = Some(Delay { why, since, patience, retry_at: now + RETRY });
    }

    pub(super) fn end_delay(&mut self) {
        self.delay = None;
    }

    pub(super) fn is_delayed(&self) -> bool {
        self.delay.as_ref().is_some_and(|delay| Instant::now() < delay.retry_at)
    }

    pub(super) fn park(&mut self, item: Item) {
        self.parked.push(item);
    }

    pub(super) fn parked(&self) -> usize {
        self.parked.len()
    }

    /// The tasks to try again. While the job has other work, waiting costs nothing.
    pub(super) fn unpark(&mut self, is_idle: bool, is_late: bool) -> Vec<Item> {
        if let Some(delay) = self.delay.as_ref().filter(|_| !self.parked.is_empty())
            && (is_late || (is_idle && delay.since.elapsed() >= delay.patience))
        {
            self.closed.get_or_insert(Loss::Unreachable(delay.why.clone()));
        }
        match self.closed.is_none() && self.is_delayed() {
            true => Vec::new(),
            false => std::mem::take(&mut self.parked),
        }
    }
}
