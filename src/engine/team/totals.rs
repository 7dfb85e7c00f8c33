//! The leader's record of a run. It is private memory, so it survives a stop inside an index.

use super::step::{STEP_NAMES, Step};
use crate::pg::heap::reapable::Receipt;
use crate::pg::index::Stats;
use crate::pg::process::pointer_free::pointer_free;
use crate::pg::process::usage::Usage;
use crate::pg::process::watch::Stop;
use model::Block;
use model::layout::xid::{Horizon, Xid};
use model::policy::strategy::Decision;
use serde::{Serialize, Serializer};

/// What some work cost.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Effort {
    pub pages: u64,
    #[serde(flatten)]
    pub usage: Usage,
    /// Time at work, sleeps included, summed over participants.
    #[serde(serialize_with = "tenths")]
    pub busy_ms: f64,
    /// The wall-clock time that sleeping added: sleeps at the same time count once.
    #[serde(serialize_with = "tenths")]
    pub delay_ms: f64,
}
pointer_free!(Effort { pages, usage, busy_ms, delay_ms });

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
pub struct ScanCounts {
    pub pages: u32,
    pub removed: u64,
    pub frozen: u64,
    /// Stubs, old and new, that were freed at once because the table has no index.
    pub freed: u64,
    pub live: u64,
    pub recently_dead: u64,
    /// Dead, but on a page that could not be pruned.
    pub missed: u64,
    pub stubs: u64,
    pub stub_pages: u64,
    pub stub_only_pages: u64,
    pub fullest_page: u32,
    /// Before pruning, for the width of a row.
    pub tuples: u64,
    pub tuple_bytes: u64,
    /// Just past the last page on which a tuple stays.
    pub occupied_end: Block,
    pub horizon: Option<Horizon>,
    /// The oldest member of a multixact that may be on any page by now.
    pub roaming: Option<Xid>,
    /// See `Findings`.
    pub has_roamed: bool,
    /// Pages that were left for Reap to prune. Their dead tuples count as stubs.
    pub postponed_pages: u64,
    /// The IDs on those pages, until Reap has seen what stays of them.
    pub postponed_horizon: Option<Horizon>,
    /// The newest deleter of their dead tuples, until the standbys have been told.
    pub postponed_deleter: Xid,
    /// All-visible pages that were read only to be frozen. They are not among `pages`.
    pub eager_pages: u32,
}
pointer_free!(ScanCounts {
    pages,
    removed,
    frozen,
    freed,
    live,
    recently_dead,
    missed,
    stubs,
    stub_pages,
    stub_only_pages,
    fullest_page,
    tuples,
    tuple_bytes,
    occupied_end,
    horizon,
    roaming,
    has_roamed,
    postponed_pages,
    postponed_horizon,
    postponed_deleter,
    eager_pages
});

impl ScanCounts {
    pub fn include(&mut self, horizon: Horizon) {
        self.horizon.get_or_insert(horizon).merge(horizon);
    }

    pub fn hold(&mut self, roaming: Option<Xid>) {
        self.roaming = self.roaming.into_iter().chain(roaming).reduce(Xid::older);
    }

    pub fn include_postponed(&mut self, horizon: Horizon) {
        self.postponed_horizon.get_or_insert(horizon).merge(horizon);
    }

    pub fn add(&mut self, other: &ScanCounts) {
        self.pages += other.pages;
        self.removed += other.removed;
        self.frozen += other.frozen;
        self.freed += other.freed;
        self.live += other.live;
        self.recently_dead += other.recently_dead;
        self.missed += other.missed;
        self.stubs += other.stubs;
        self.stub_pages += other.stub_pages;
        self.stub_only_pages += other.stub_only_pages;
        self.fullest_page = self.fullest_page.max(other.fullest_page);
        self.tuples += other.tuples;
        self.tuple_bytes += other.tuple_bytes;
        self.occupied_end = self.occupied_end.max(other.occupied_end);
        other.horizon.into_iter().for_each(|horizon| self.include(horizon));
        self.hold(other.roaming);
        self.has_roamed |= other.has_roamed;
        self.postponed_pages += other.postponed_pages;
        self.postponed_deleter = self.postponed_deleter.newer(other.postponed_deleter);
        other.postponed_horizon.into_iter().for_each(|horizon| self.include_postponed(horizon));
        self.eager_pages += other.eager_pages;
    }
}

/// One participant's part in one step.
#[derive(Clone, Copy, Debug, Default)]
pub struct StepCounts {
    pub effort: Effort,
    pub scan_counts: ScanCounts,
    pub reaped: u64,
    /// Dead tuples that a pin kept Reap from pruning.
    pub unpruned: u64,
    /// The first block of a claimed range that was left undone.
    pub unfinished: Option<Block>,
}
pointer_free!(StepCounts { effort, scan_counts, reaped, unpruned, unfinished });

/// One index's results so far.
#[derive(Clone, Copy, Debug, Default)]
pub struct IndexResult {
    pub stats: Option<Stats>,
    pub bulk_deletes: u32,
    /// The bulk deletes that needed no full pass, and those that did after a search.
    pub searches: u32,
    pub failed_searches: u32,
    /// Our passes over a GIN index. Each has done the cleanup's work too.
    pub gin_passes: u32,
    pub pages_read: u64,
    /// Those that the access method touched besides, in its last bulk delete.
    pub extra_buffers: u64,
    /// The most dead entries that lay side by side.
    pub longest_run: u32,
    /// From the last bulk delete.
    pub receipt: Option<Receipt>,
    pub elapsed_ms: f64,
}
pointer_free!(IndexResult {
    stats,
    bulk_deletes,
    searches,
    failed_searches,
    gin_passes,
    pages_read,
    extra_buffers,
    longest_run,
    receipt,
    elapsed_ms
});

/// All rounds of one step.
#[derive(Clone, Debug, Default)]
pub struct StepRecord {
    pub elapsed_ms: f64,
    pub participants: Vec<Effort>,
}

#[derive(Debug, Default)]
pub struct RunTotals {
    pub scan_counts: ScanCounts,
    pub steps: [StepRecord; STEP_NAMES.len()],
    /// The WAL sender of the last standby that the run paused for.
    pub slow_standby: Option<u32>,
    /// In the order of `Plan::indexes`.
    pub indexes: Vec<IndexResult>,
    pub decision: Option<Decision>,
    pub index_rounds: u32,
    pub reaped: u64,
    pub unpruned: u64,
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
    /// For the copies of multixacts that were open at the start.
    pub has_looked_again: bool,
    pub stop: Option<Stop>,
    pub stopped_in_indexes: bool,
    /// A page that somebody else's pin kept from being frozen.
    pub pinned_block: Option<Block>,
    /// The index, and its page, at whose pin the run was stopped.
    pub pinned_leaf: Option<(usize, Block)>,
    /// What it would have taken to end the round in whose index pass it was stopped.
    pub round_ms: f64,
}

impl RunTotals {
    pub fn enter(&mut self, step: Step, participant: usize, step_counts: &StepCounts) {
        let participants = &mut self.steps[step.number()].participants;
        participants.resize(participants.len().max(participant + 1), Effort::default());
        participants[participant].add(&step_counts.effort);
        self.scan_counts.add(&step_counts.scan_counts);
        self.reaped += step_counts.reaped;
        self.unpruned += step_counts.unpruned;
    }

    /// The time was too short for the first index pass.
    pub fn is_stalled(&self) -> bool {
        self.stop == Some(Stop::Deadline)
            && self.stopped_in_indexes
            && self.index_rounds == 0
            && self.pinned_leaf.is_none()
    }

    pub fn stubs_left(&self) -> u64 {
        self.scan_counts.stubs - self.reaped
    }
}

pub(in crate::engine) fn tenths<S: Serializer>(ms: &f64, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_f64((ms * 10.0).round() / 10.0)
}
