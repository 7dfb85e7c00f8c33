//! Plan: the cutoffs, the blocks to read, and the number of workers. It changes nothing.
//!
//! Stands in for the start of `heap_vacuum_rel`, for `heap_vac_scan_next_block` and for
//! `parallel_vacuum_compute_workers`.

use super::options::Options;
use super::settling::Settled;
use crate::pg::heap::{Heap, visibility_map};
use crate::pg::index::Index;
use crate::pg::index::parallel_safety::{self, Safety};
use crate::pg::process::lock::{Lock, Wait};
use crate::pg::process::server::{self, Server};
use crate::pg::runtime::error::{Code, Error};
use crate::pg::runtime::inject;
use crate::pg::runtime::settings::{POSTPONE_PRUNING, SEARCH_BTREES, SPLIT_BTREES};
use crate::pg::sql::store;
use crate::pg::stats::aging;
use crate::pg::stats::repaired::Repaired;
use crate::pg::stats::unreaped::Unreaped;
use model::Block;
use model::layout::visibility_map::Doubts;
use model::layout::xid::Cutoffs;
use model::policy::eager::Allowance;
use model::policy::past::{IndexNow, Past};
use model::policy::search::{self, Prospect};
use model::policy::strategy::IndexCleanup;
use model::team::ranges::{self, Planner, Skipping};
use std::ops::Range;
use std::time::Instant;

/// A worker's start and exit take about as long as two `min_parallel_table_scan_size` of pages.
const FIRST_WORKER_FACTOR: u64 = 2;
/// A throttle that sleeps this long for a page of typical cost leaves workers nothing to gain.
const THROTTLE_BOUND_MS: f64 = 0.05;
const TYPICAL_PAGE_COST: f64 = 22.0;
/// A second write of fewer pages than this is not worth a change of method.
const FEWEST_TO_POSTPONE: u64 = 1024;

pub struct Plan<'h> {
    pub heap: &'h Heap,
    pub options: Options,
    pub past: &'h Past,
    pub server: Server,
    pub started: Instant,
    /// The deadline or a timeout, whichever comes first.
    pub ends_at: Option<Instant>,
    /// Largest first, each with its size now.
    pub indexes: Vec<(Index, IndexNow)>,
    pub index_cleanup: IndexCleanup,
    pub cutoffs: Cutoffs,
    pub settled: Settled,
    pub aggressive: bool,
    /// The table's size. Pages that are added later get no ID from before `settled`.
    pub pages: Block,
    pub blocks: Range<Block>,
    pub reads: ranges::Reads,
    pub unreaped: Option<Unreaped>,
    pub repaired: Option<Repaired>,
    /// The blocks whose free space may be known only to the bottom of its map.
    pub doubtful_space: Vec<Range<Block>>,
}

impl<'h> Plan<'h> {
    pub(in crate::engine) fn new(
        heap: &'h Heap,
        indexes: Vec<Index>,
        options: &Options,
        past: &'h Past,
    ) -> Self {
        let cutoffs = || {
            let (cutoffs, aggressive) = aging::cutoffs(heap, options.freeze, options.own_ages);
            (cutoffs, aggressive, Settled::find(heap, &cutoffs, options, past.settling))
        };
        let plan = Self::with(heap, (options, past), indexes, cutoffs);
        let relations = plan.indexes.iter().map(|(index, _)| &**index).chain([&**heap]);
        if let Some(new) = relations.into_iter().find(|relation| relation.is_uncommitted()) {
            let message = format!("{} was created or rewritten in this transaction", new.name());
            Error::new(Code::ERRCODE_ACTIVE_SQL_TRANSACTION, message, "Commit first.").raise();
        }
        plan.repaired.iter().for_each(Repaired::forget);
        Self { unreaped: Unreaped::of(heap), ..plan }
    }

    /// The plan that a run would make, on a standby too. `None` if an index is locked.
    pub fn preview(heap: &'h Heap, options: &Options, past: &'h Past) -> Option<Self> {
        let cutoffs = || {
            let clock = aging::clock(Some(heap), options.own_ages);
            let (cutoffs, aggressive) = clock.cutoffs(heap.frozen_horizon(), options.freeze);
            (cutoffs, aggressive, Settled::nothing(&cutoffs))
        };
        let indexes = Index::open_all(heap, Lock::Inspect, Wait::No)?;
        Some(Self::with(heap, (options, past), indexes, cutoffs))
    }

    fn with(
        heap: &'h Heap,
        (options, past): (&Options, &'h Past),
        indexes: Vec<Index>,
        cutoffs: impl FnOnce() -> (Cutoffs, bool, Settled),
    ) -> Self {
        let (started, server) = (Instant::now(), Server::now());
        let sized = |index: Index| {
            let is_plain_btree = index.is_btree() && !index.is_partial();
            let (filenode, pages) = (index.filenode(), index.pages());
            let search = match is_plain_btree && is_searchable(&index, pages, &server) {
                true => past.searches_of(filenode).prospect(heap.vacuums()),
                false => Prospect::Never,
            };
            let fillfactor = index.btree_fillfactor();
            (index, IndexNow { filenode, pages, is_plain_btree, fillfactor, search })
        };
        let mut indexes: Vec<_> = indexes.into_iter().map(sized).collect();
        indexes.sort_by_key(|(_, size)| std::cmp::Reverse(size.pages));

        // The cutoffs come first, then the size, then the map: whatever changes after each
        // reading is no older than what has settled.
        let (cutoffs, aggressive, settled) = cutoffs();
        inject::point("cutoffs", 0);
        let pages = heap.pages();
        let end = options.last_block.map_or(pages, |last| last.saturating_add(1).min(pages));
        let blocks = options.first_block.min(end)..end;
        let skipping = match (options.disable_page_skipping, aggressive || options.scan_unfrozen) {
            (true, _) => Skipping::Nothing,
            (_, true) => Skipping::Frozen,
            _ => Skipping::Visible,
        };
        let mut planner = Planner::new(skipping, pages);
        let (repaired, mut doubts) = (Repaired::of(heap, pages), Doubts::default());
        let trusts = blocks == (0..pages) && skipping == Skipping::Visible;
        let repaired_at = repaired.as_ref().and_then(Repaired::at).filter(|_| trusts);
        visibility_map::read_dated(heap, blocks.clone(), |stretch, lsn| {
            planner.add(stretch);
            repaired_at.inspect(|&repaired_at| doubts.add(stretch, lsn > repaired_at));
        });
        let doubtful_space = match repaired_at {
            Some(_) => doubts.up_to(pages),
            None => Vec::from_iter(std::iter::once(0..pages)),
        };

        Self {
            heap,
            options: *options,
            past,
            server,
            started,
            ends_at: [options.deadline, options.times_out_at, server::times_out_at()]
                .into_iter()
                .flatten()
                .min(),
            indexes,
            index_cleanup: options.index_cleanup.unwrap_or_else(|| heap.index_cleanup()),
            cutoffs,
            settled,
            aggressive: aggressive || options.disable_page_skipping,
            pages,
            blocks,
            reads: planner.finish(),
            unreaped: None,
            repaired,
            doubtful_space,
        }
    }

    pub fn has_waited_enough(&self) -> bool {
        self.past.has_waited_enough(store::clock())
    }

    pub fn covers_table(&self) -> bool {
        self.blocks == (0..self.pages)
    }

    /// An index whose functions must not run in parallel mode.
    pub fn serial_index(&self) -> Option<&Index> {
        let mut indexes = self.indexes.iter().map(|(index, _)| index);
        indexes.find(|index| parallel_safety::of_support_functions(index) == Safety::WithoutWorkers)
    }

    pub fn index_pages(&self) -> u64 {
        self.indexes.iter().map(|(_, size)| u64::from(size.pages)).sum()
    }

    /// What one bulk delete of each index is expected to read.
    pub fn index_pages_to_read(&self, stub_pages: u64) -> u64 {
        self.indexes.iter().map(|(_, index)| index.pages_to_read(stub_pages, self.pages)).sum()
    }

    /// Whether Scan may leave pages unpruned. Reap may never come, and those pages then keep their
    /// dead tuples and old IDs: so not if the run must freeze, or must make up for such a loss.
    pub fn may_postpone(&self) -> bool {
        POSTPONE_PRUNING.get()
            && !self.indexes.is_empty()
            && !self.aggressive
            && !self.past.is_unfinished
            && !self.server.snapshots_can_expire
            && self.unreaped.as_ref().map_or(self.ends_at.is_none(), |hint| !hint.is_set())
    }

    /// Whether a page that Scan dirties may be evicted, or meet a checkpoint, before Reap.
    pub fn would_write_twice(&self) -> bool {
        let between_checkpoints = self.server.max_wal_kb / 8 / 4;
        let lasting = u64::from(self.options.pages_to_keep(&self.server)).min(between_checkpoints);
        u64::from(self.reads.to_scan) > lasting.max(FEWEST_TO_POSTPONE)
    }

    pub fn eager_freezing(&self) -> Allowance {
        let rate = self.heap.eager_failure_rate();
        Allowance::new(rate, self.pages, self.reads.skipped_visible, &self.cutoffs)
    }

    /// How many workers a step over `pages` pages should have: one more for each doubling.
    pub fn workers_for(&self, pages: u64) -> u32 {
        let server = &self.server;
        let from_work = || {
            let first = (u64::from(server.min_parallel_table_pages) * FIRST_WORKER_FACTOR).max(1);

            let doublings = (pages / first).checked_ilog2()?;
            let cores = std::thread::available_parallelism().map_or(1, |cores| cores.get() as u32);
            let bound = self.options.rate(server).ms_for(TYPICAL_PAGE_COST) > THROTTLE_BOUND_MS;
            (!bound).then(|| (doublings + 1).min(server.max_workers).min(cores.max(2) - 1))
        };
        // A temporary table's pages are in this process's own buffers.
        let slots = if self.heap.is_temp() { 0 } else { server.worker_slots };
        let most = self.options.most_workers.map_or(slots, |most| most.min(slots));
        let workers = self.options.workers.or_else(from_work).unwrap_or(0).min(most);
        if workers > 0 && self.serial_index().is_some() { 0 } else { workers }
    }

    /// For the largest step that the run may come to.
    pub fn workers(&self) -> u32 {
        let indexes = if self.reads.to_scan > 0 { self.index_pages() } else { 0 };
        let heap = self.reads.to_scan.max(self.eager_freezing().successes);
        self.workers_for(u64::from(heap).max(indexes))
    }
}

fn is_searchable(btree: &Index, pages: Block, server: &Server) -> bool {
    let is_large = search::is_large_enough(pages, server.shared_buffers_kb / 8);
    (is_large || inject::is_on("search_all"))
        && SEARCH_BTREES.get()
        && SPLIT_BTREES.get()
        && btree.is_valid()
        && !btree.is_temp()
}
