//! The leader's record of a run. It is private memory, so it survives a stop inside an index.

use super::board::{IndexResult, Step};
use crate::model::Block;
use crate::model::strategy::Decision;
use crate::model::xid::Horizon;
use crate::pg::usage::Usage;
use crate::pg::watch::Stop;
use serde::Serialize;

/// What some work cost.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Effort {
    pub pages: u64,
    #[serde(flatten)]
    pub usage: Usage,
    /// Time at work, sleeps included, summed over participants.
    #[serde(serialize_with = "super::report::tenths")]
    pub busy_ms: f64,
    /// The wall-clock time that sleeping added: sleeps at the same time count once.
    #[serde(serialize_with = "super::report::tenths")]
    pub delay_ms: f64,
}

impl Effort {
    pub fn add(&mut self, other: &Effort) {
        self.pages += other.pages;
        self.usage = self.usage.plus(other.usage);
        self.busy_ms += other.busy_ms;
        self.delay_ms += other.delay_ms;
    }
}

/// What the scan found.
#[derive(Clone, Copy, Debug, Default)]
pub struct Census {
    pub pages: u32,
    pub removed: u64,
    pub frozen: u64,
    pub live: u64,
    pub recently_dead: u64,
    /// Dead, but on a page that could not be pruned.
    pub missed: u64,
    pub stubs: u64,
    pub stub_pages: u64,
    pub hollow_pages: u64,
    pub fullest_page: u32,
    /// Before pruning, for the width of a row.
    pub tuples: u64,
    pub tuple_bytes: u64,
    /// Just past the last page on which a tuple stays.
    pub occupied_end: Block,
    pub horizon: Option<Horizon>,
}

impl Census {
    pub fn include(&mut self, horizon: Horizon) {
        self.horizon.get_or_insert(horizon).merge(horizon);
    }

    pub fn add(&mut self, other: &Census) {
        self.pages += other.pages;
        self.removed += other.removed;
        self.frozen += other.frozen;
        self.live += other.live;
        self.recently_dead += other.recently_dead;
        self.missed += other.missed;
        self.stubs += other.stubs;
        self.stub_pages += other.stub_pages;
        self.hollow_pages += other.hollow_pages;
        self.fullest_page = self.fullest_page.max(other.fullest_page);
        self.tuples += other.tuples;
        self.tuple_bytes += other.tuple_bytes;
        self.occupied_end = self.occupied_end.max(other.occupied_end);
        other.horizon.into_iter().for_each(|horizon| self.include(horizon));
    }
}

/// One participant's part in one step.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tally {
    pub effort: Effort,
    pub census: Census,
    pub reaped: u64,
    /// The first block of a claimed range that was left undone.
    pub unfinished: Option<Block>,
}

/// All rounds of one step.
#[derive(Clone, Debug, Default)]
pub struct StepRecord {
    pub elapsed_ms: f64,
    pub participants: Vec<Effort>,
}

pub const STEP_NAMES: [&str; 4] = ["scan", "indexes", "reap", "cleanup"];

impl Step {
    /// Its place in `STEP_NAMES` and `Ledger::steps`.
    pub fn number(self) -> usize {
        match self {
            Step::Scan => 0,
            Step::Indexes => 1,
            Step::Reap => 2,
            Step::Cleanup { .. } => 3,
        }
    }
}

#[derive(Debug, Default)]
pub struct Ledger {
    pub census: Census,
    pub steps: [StepRecord; 4],
    /// In the order of `Plan::indexes`.
    pub indexes: Vec<IndexResult>,
    pub decision: Option<Decision>,
    pub index_rounds: u32,
    pub reaped: u64,
    pub workers: u32,
    pub failsafe: bool,
    /// Until the workers have gone.
    pub cleanup_postponed: bool,
    pub cleaned_up: bool,
    pub dead_set_bytes: usize,
    /// Every planned block before this one has been scanned,
    pub scanned_to: Block,
    /// and before this one, its round has ended too.
    pub done_to: Block,
    pub stop: Option<Stop>,
    pub stopped_in_indexes: bool,
    /// A page that somebody else's pin kept from being frozen.
    pub pinned_block: Option<Block>,
}

impl Ledger {
    pub fn enter(&mut self, step: Step, participant: usize, tally: &Tally) {
        let participants = &mut self.steps[step.number()].participants;
        participants.resize(participants.len().max(participant + 1), Effort::default());
        participants[participant].add(&tally.effort);
        self.census.add(&tally.census);
        self.reaped += tally.reaped;
    }

    pub fn stubs_left(&self) -> u64 {
        self.census.stubs - self.reaped
    }
}
