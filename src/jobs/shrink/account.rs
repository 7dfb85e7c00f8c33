//! What a shrink has done to one heap, and how the caller and `history` hear of it.

use crate::engine::report::Report;
use crate::jobs::history::journal::Journal;
use crate::jobs::messages::name_of;
use crate::pg::catalog::Target;
use crate::pg::process::watch::Stop;
use crate::pg::runtime::error::{Code, Error};
use crate::pg::stats::progress::Phase;
use model::layout::page::PAGE_SIZE;
use model::outcome::Outcome;

/// Why the work on a heap has ended early, as a clause.
#[derive(Clone, Debug)]
pub enum Halt {
    Stopped(Stop),
    Locked(String),
    /// One of its vacuums ended so.
    Vacuum(Outcome, String),
    /// By a snapshot, a locked row, a pin, or the lock for truncation.
    HeldBack(String),
    /// The application fills the heap's end as fast as we empty it.
    Busy,
    /// Something at the heap's end cannot be moved.
    Stuck(String),
    /// What is left is not for us to do, now or later.
    Unable(String),
    /// Its rows must not be moved.
    Refused(Error),
}

impl Halt {
    /// Whether it would halt the work on the table's other heap too.
    pub fn is_for_table(&self) -> bool {
        !matches!(self, Halt::Busy | Halt::Stuck(_) | Halt::Unable(_))
    }

    pub fn is_late(&self) -> bool {
        matches!(self, Halt::Stopped(Stop::Deadline) | Halt::Vacuum(Outcome::OutOfTime, _))
    }

    pub fn outcome(&self) -> Outcome {
        match self {
            Halt::Stopped(stop) => stop.outcome(),
            Halt::Locked(_) => Outcome::Locked,
            Halt::Vacuum(outcome, _) => *outcome,
            Halt::HeldBack(_) | Halt::Busy | Halt::Stuck(_) | Halt::Unable(_) => Outcome::HeldBack,
            Halt::Refused(_) => Outcome::Failed,
        }
    }

    pub fn clause(&self) -> String {
        match self {
            Halt::Stopped(stop) => stop.to_string(),
            Halt::Busy => "new rows kept arriving at its end".into(),
            Halt::Refused(refusal) => refusal.message.clone(),
            Halt::Locked(why)
            | Halt::Vacuum(_, why)
            | Halt::HeldBack(why)
            | Halt::Stuck(why)
            | Halt::Unable(why) => why.clone(),
        }
    }
}

pub struct Account {
    pub target: Target,
    /// The sums of its vacuums, and of our own work in between.
    pub report: Report,
    /// Rows, or the rows whose values were stored anew.
    pub moved: u64,
    /// Of the heap and its indexes, before and after.
    pub pages: (u64, u64),
    pub rebuilt: Vec<String>,
    pub halts: Vec<Halt>,
    /// For `progress`.
    pub phase: Phase,
    pub permille: Option<u64>,
}

impl Account {
    pub fn new(target: Target) -> Self {
        let report = Report { relation: target.oid.to_u32(), ..Report::default() };
        let (halts, rebuilt, phase) = (Vec::new(), Vec::new(), Phase::Move);
        Self { target, report, moved: 0, pages: (0, 0), rebuilt, halts, phase, permille: None }
    }

    pub fn add_vacuum(&mut self, vacuum: &Report) {
        let sum = &mut self.report;
        sum.workers = sum.workers.max(vacuum.workers);
        sum.pages_scanned = sum.pages_scanned.saturating_add(vacuum.pages_scanned);
        sum.tuples_removed += vacuum.tuples_removed;
        sum.lp_dead_freed += vacuum.lp_dead_freed;
        sum.index_pages_read += vacuum.index_pages_read;
        sum.tuples_frozen += vacuum.tuples_frozen;
        sum.index_rounds += vacuum.index_rounds;
        sum.delay_ms += vacuum.delay_ms;
        sum.relfrozenxid_advanced |= vacuum.relfrozenxid_advanced;
        (sum.tuples_recently_dead, sum.lp_dead_left) =
            (vacuum.tuples_recently_dead, vacuum.lp_dead_left);
    }

    fn reason(&self) -> String {
        let halts = self.halts.iter().map(|halt| format!("; {}", halt.clause()));
        format!("It {}{}.", summary(std::slice::from_ref(self)), String::from_iter(halts))
    }

    /// Its row in `history`, should the process be terminated before it has more to tell.
    pub fn so_far(&self) -> (Target, Report) {
        let reason = "It did not come to its end, and keeps what it has gained.".into();
        (self.target, Report { reason, ..self.report.clone() })
    }

    /// `error` is what has ended the whole call.
    pub fn record(&self, journal: &mut Journal, error: Option<&Error>) {
        let halted = self.halts.first().map_or(Outcome::Done, Halt::outcome);
        let (outcome, error) = (error.map_or(halted, |_| Outcome::Failed), error.cloned());
        journal.add(
            self.target,
            &Report { outcome, error, reason: self.reason(), ..self.report.clone() },
        );
    }
}

fn summary(accounts: &[Account]) -> String {
    let sum = |part: fn(&Account) -> u64| accounts.iter().map(part).sum::<u64>();
    let (before, after) = (sum(|account| account.pages.0), sum(|account| account.pages.1));
    format!(
        "freed {} of {} (rows moved: {}, indexes rebuilt: {})",
        size(before.saturating_sub(after)),
        size(before),
        sum(|account| account.moved),
        sum(|account| account.rebuilt.len() as u64)
    )
}

fn size(pages: u64) -> String {
    let mut amount = pages * PAGE_SIZE as u64 / 1024;
    for unit in ["kB", "MB"] {
        if amount < 10 * 1024 {
            return format!("{amount} {unit}");
        }
        amount = (amount + 512) / 1024;
    }
    format!("{amount} GB")
}

/// A procedure returns no rows, so say what it has gained, and what is left.
/// The time has not sufficed for `unreached` partitions, nor for `passed` that an earlier call did.
pub fn tell(accounts: &[Account], (unreached, passed): (usize, usize)) {
    let passed = Some(passed).filter(|&n| n > 0).map(|n| {
        format!(
            ", and had no time to look again at {n} partitions that earlier calls have been through"
        )
    });
    let message = format!("vacuum_ext.shrink {}{}", summary(accounts), passed.unwrap_or_default());
    let hint = "vacuum_ext.history has a row for each heap.";
    Error::new(Code::ERRCODE_SUCCESSFUL_COMPLETION, message, hint).notice();
    // Only an error fails a job, so a partition's refusal is one too, once the others are done.
    for halt in accounts.iter().flat_map(|account| &account.halts) {
        if let Halt::Refused(refusal) = halt {
            refusal.clone().raise();
        }
    }
    let mut undone = accounts.iter().filter(|account| !account.halts.is_empty());
    let Some(first) = undone.next() else { return };
    let others = Some(undone.count() + unreached)
        .filter(|&n| n > 0)
        .map(|n| format!(", nor {n} more heaps"));
    let name = name_of(first.target.oid);
    let message = format!("vacuum_ext.shrink did not finish {name}{}", others.unwrap_or_default());
    let hint = match first.halts[0] {
        Halt::Busy => "The application needs this much room between two vacuums.",
        Halt::Stuck(_) | Halt::Unable(_) => "vacuum_ext.bloat has a remedy for what is left.",
        _ => "Call it again. It keeps what was gained, and goes on from there.",
    };
    Error::new(Code::ERRCODE_WARNING, message, hint).detail(first.reason()).warn();
}
