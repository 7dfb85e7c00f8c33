//! What the leader of a job asks of whoever works in a database, and what comes back.

use crate::inspect::changes::Changes;
use crate::inspect::selection::tables::{Selected, Selection};
use crate::jobs::history::bill::Bill;
use crate::jobs::history::journal::{Journal, Names, Records};
use crate::jobs::request::Request;
use crate::pg::Oid;
use crate::pg::catalog::Target;
use crate::pg::process::lock::Wait;
use crate::pg::process::pointer_free::pointer_free;
use crate::pg::runtime::error::Error;
use crate::pg::runtime::settings;
use crate::pg::runtime::transaction::Transactions;
use crate::pg::sql::store;
use model::Block;
use model::inspect::forecast::Load;
use model::policy::aging::Age;
use model::policy::memory::Memory;
use model::policy::staleness::Staleness;
use model::schedule::budget::Budget;
use model::schedule::launcher::heap::{Summons, Vacuum};
use model::schedule::outcome::{Hold, Turned};
use model::schedule::scheduler::Turn;
use model::schedule::state::Claim;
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
    /// It is a preview, and changes nothing.
    pub is_dry: bool,
}
pointer_free!(Orders { request, analyzes, started, first_xid, is_dry });

impl Orders {
    /// Those of the leader, which for a preview is in a function.
    pub fn transactions(&self) -> Transactions {
        if self.is_dry { Transactions::Callers } else { Transactions::Procedure }
    }

    pub fn is_late(&self) -> bool {
        self.request.time_left() == Some(Duration::ZERO)
    }

    pub fn budget(&self) -> Budget {
        Budget {
            time: self.request.options.deadline.map(|deadline| deadline - self.started),
            // Some waits must end even if the argument sets no limit.
            lock_timeout: match self.request.options.lock_wait {
                Wait::AtMost(time) => time,
                Wait::No | Wait::Yes => settings::lock_timeout().unwrap_or(Duration::from_secs(5)),
            },
            feedback: settings::feedback_interval() + Duration::from_secs(1),
        }
    }
}

/// What a process needs to do tasks in the database that it is connected to.
pub struct Context {
    pub orders: Orders,
    pub journal: Journal,
    /// To the task at hand. A cancel leaves here what there is of it.
    pub reply: Reply,
}

impl Context {
    pub fn hand_on(&mut self, heap: Oid, memory: &Memory) {
        self.reply.memories.push((heap, memory.exported(store::origin())));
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
    pub is_elsewhere: bool,
}

#[derive(Deserialize, Serialize)]
pub enum Task {
    /// `known` are the heaps that the job's store has a state for.
    Select {
        selection: Selection,
        job_id: Option<i64>,
        next_heap: u32,
        known: Vec<Oid>,
    },
    /// Each with that state.
    Survey(Vec<(Target, Option<Memory>)>),
    Turn(Box<Due>, Turn, Option<Box<Memory>>),
    Close,
}

/// A table that may need something, with all that its turns hand on to the next.
#[derive(Clone, Default, Deserialize, Serialize)]
pub struct Due {
    pub target: Target,
    pub names: Names,
    pub is_parent: bool,
    pub finding: Finding,
    /// The launcher's, which goes by the server's counts and overrules the finding.
    pub summons: Option<Summons>,
    /// It is a parent, or the heap of one. The turns of the two share one state.
    pub has_twin: bool,
    /// The page whose pin has stopped its last turn.
    pub pin: Option<(Oid, Block)>,
    /// Why it is left, if it is, and what to do about a failure.
    pub reason: String,
    pub hint: Option<String>,
    /// Its age, if it is old enough for an aggressive run and stays so.
    pub overdue: Option<Age>,
}

impl Due {
    /// `asked` is the argument `and_analyze`. With no count of its changes, a table that needed a
    /// vacuum may need anything.
    pub fn wants_analysis(&self, asked: Option<bool>, was_vacuumed: bool) -> bool {
        let changes = self.finding.changes;
        let is_in_doubt = asked == Some(true) || !changes.are_counted;
        asked != Some(false)
            && (changes.staleness != Staleness::Fresh || (was_vacuumed && is_in_doubt))
    }

    /// A vacuum that would be held back is not owed, since it would reset no count.
    pub fn obey_summons(&mut self) {
        let (Some(summons), finding) = (self.summons, &mut self.finding) else { return };
        finding.is_due = match summons.vacuum {
            Vacuum::No => false,
            Vacuum::IfDue => finding.is_due,
            Vacuum::Owed => finding.is_due || finding.hold.is_none(),
        };
        if let Some(analyzes) = summons.analyzes {
            let staleness = if analyzes { Staleness::Stale } else { Staleness::Fresh };
            finding.changes = Changes { staleness, are_counted: true };
        }
    }
}

/// What is kept of a heap's advice.
#[derive(Clone, Default, Deserialize, Serialize)]
pub struct Finding {
    pub is_due: bool,
    /// Otherwise it is due only because its pages could not be read.
    pub was_seen: bool,
    pub changes: Changes,
    pub age: Age,
    /// With the horizon that is held, and a clause that names the holder and the remedy.
    pub hold: Option<(Hold, u32, String)>,
    pub blocked_by: Option<String>,
    /// What a vacuum would have after its scan, and whether it would go on to the indexes.
    pub stubs: u64,
    pub passes_indexes: bool,
    /// How often it had been vacuumed or analyzed before it was judged.
    pub visits: u64,
}

/// What a table's turn would be.
#[derive(Default, Deserialize, Serialize)]
pub struct Prospect {
    pub action: String,
    pub removable_bytes: Option<u64>,
    /// `None` if its pages cannot be read.
    pub vacuum: Option<Load>,
    pub analysis: Load,
    pub blocked_by: Option<String>,
    pub reason: String,
}

#[derive(Default, Deserialize, Serialize)]
pub struct Reply {
    /// With the `run_id` in that database, and the known heaps that have been dropped.
    pub selected: Option<(Selected, Option<i64>, Vec<Oid>)>,
    pub found: Vec<(Claim, Due)>,
    /// What the next task on each of these heaps is to be given.
    pub memories: Vec<(Oid, Memory)>,
    /// How many of a survey's heaps the time was too short to look at.
    pub unseen: usize,
    /// The table comes back if there is more to it than that it is done.
    pub turned: Option<(Turned, Option<Box<Due>>)>,
    /// From a dry turn, if the real one would find work or wait.
    pub prospect: Option<Prospect>,
    pub failure: Option<Error>,
    pub bill: Bill,
    /// By its vacuum alone.
    pub rows_removed: u64,
    pub pages_read: u64,
    pub records: Option<Records>,
    /// The worker exits for this reason.
    pub ended_by: Option<Error>,
}
