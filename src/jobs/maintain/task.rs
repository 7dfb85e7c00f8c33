//! What the leader of a job asks of whoever works in a database, and what comes back.

use super::selection::{Selected, Selection};
use crate::inspect::advice::{Advice, age_clause};
use crate::jobs::request::Request;
use crate::pg::Oid;
use crate::pg::catalog::Target;
use crate::pg::process::lock::Wait;
use crate::pg::process::pointer_free::pointer_free;
use crate::pg::runtime::error::Error;
use crate::pg::runtime::settings;
use model::policy::aging::Age;
use serde::{Deserialize, Serialize};
use std::time::{Duration, Instant};

/// The same for every process of a job.
#[derive(Clone, Copy)]
pub struct Orders {
    pub request: Request,
    /// The argument `and_analyze`. `None` means where it is due.
    pub analyzes: Option<bool>,
    pub started: Instant,
    /// The next transaction ID at that time.
    pub first_xid: u32,
}
pointer_free!(Orders { request, analyzes, started, first_xid });

impl Orders {
    pub fn is_late(&self) -> bool {
        self.request.time_left() == Some(Duration::ZERO)
    }

    /// `lock_timeout`, for a wait that must end even if that sets no limit.
    pub fn lock_patience(&self) -> Duration {
        const DEFAULT: Duration = Duration::from_secs(5);
        match self.request.options.lock_wait {
            Wait::AtMost(time) => time,
            Wait::No | Wait::Yes => settings::lock_timeout().unwrap_or(DEFAULT),
        }
    }
}

/// A worker's first message.
#[derive(Clone, Default, Deserialize, Serialize)]
pub struct Greeting {
    pub query: String,
    /// What the caller has set for its connection.
    pub settings: Vec<(String, String)>,
    /// The job's `run_id`, and that of its rows in the history of the worker's database.
    pub job_id: Option<i64>,
    pub run_id: Option<i64>,
}

#[derive(Deserialize, Serialize)]
pub enum Task {
    Select(Selection),
    Survey(Vec<Target>),
    Turn(Box<Due>),
    /// `ANALYZE` a table with partitions or children, if that is due.
    Parent(Oid),
    /// Bring `datfrozenxid` up to date.
    Close,
}

impl Task {
    /// The table that it locks.
    pub fn table(&self) -> Option<Oid> {
        match self {
            Task::Turn(due) => Some(due.target.oid),
            Task::Parent(table) => Some(*table),
            Task::Select(_) | Task::Survey(_) | Task::Close => None,
        }
    }

    /// What comes of it after the deadline. `None` if it has something to write even then.
    pub fn reply_when_late(&self) -> Option<Reply> {
        let unseen = match self {
            Task::Select(_) => 0,
            Task::Survey(heaps) => heaps.len(),
            Task::Parent(_) => 1,
            Task::Turn(_) | Task::Close => return None,
        };
        Some(Reply { unseen, ..Reply::default() })
    }

    pub fn is_light(&self) -> bool {
        matches!(self, Task::Turn(due) if due.is_light())
    }
}

/// A heap that may need something.
#[derive(Clone, Deserialize, Serialize)]
pub struct Due {
    pub target: Target,
    pub name: String,
    pub advice: Advice,
    pub turn: Turn,
    /// The turn may take one of this many parts of the time that is left.
    pub parts: u32,
    /// How many of its turns a lock has ended.
    pub setbacks: u32,
    /// How often it had been vacuumed or analyzed before it was judged.
    pub visits: u64,
}

impl Due {
    /// Its first turn takes about as long as a look at it, or as a message to the leader and back.
    pub fn is_light(&self) -> bool {
        const MOST_BYTES: u64 = 256 * 1024;
        let is_small = self.advice.work.as_ref().is_some_and(|work| work.bytes <= MOST_BYTES);
        is_small && self.turn == Turn::First
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize, Serialize)]
pub enum Turn {
    First,
    /// An old transaction kept the first from doing anything, and may have ended since.
    AfterBlocked,
    /// The last has left work: the blocks of earlier windows, or rows that a standby held.
    AfterVacuum,
    /// The last did not get a lock, or gave one up.
    AfterLock,
    /// The last stopped before the job's time was over.
    AfterStop,
}

#[derive(Default, Deserialize, Serialize)]
pub struct Reply {
    pub selected: Option<Selected>,
    /// What a survey has found, or the table of a turn that is to have another.
    pub due: Vec<Due>,
    /// How many of the task's tables the time was too short to look at.
    pub unseen: usize,
    /// `None` if the task's table needed nothing, or there is nothing new to say of it.
    pub fate: Option<Fate>,
    pub failure: Option<Error>,
    pub wal_bytes: u64,
    pub run_id: Option<i64>,
    /// The worker exits for this reason.
    pub ended_by: Option<Error>,
}

#[derive(Clone, Deserialize, Serialize)]
pub enum Fate {
    Done,
    Left(Left),
}

#[derive(Clone, Deserialize, Serialize)]
pub struct Left {
    pub name: String,
    pub reason: String,
    pub had_turn: bool,
    pub overdue: Option<Overdue>,
    /// What to do about it, if it failed.
    pub hint: Option<String>,
}

/// Old enough for an aggressive run, and it stays so.
#[derive(Clone, Deserialize, Serialize)]
pub struct Overdue {
    /// Of its forced age.
    pub share: f64,
    pub clause: String,
}

impl Overdue {
    /// `age` is the table's now, and `advice` is what its turn began with.
    pub fn new(advice: &Advice, age: &Age, is_done: bool) -> Option<Self> {
        (advice.age.is_held || (advice.age.can_advance && !is_done)).then(|| {
            let (ids, kind) =
                if age.is_by_multixacts { (age.mxids, "multixact ") } else { (age.xids, "") };
            let holder = advice.blocked_by.as_ref().map(|who| format!("; in the way: {who}"));
            let clause = format!(
                "its {kind}age of {ids} is {}{}",
                age_clause(age),
                holder.unwrap_or_default()
            );
            Self { share: age.share, clause }
        })
    }
}
