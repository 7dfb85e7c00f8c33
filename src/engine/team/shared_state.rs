//! What the participants share, as `PVShared` and `PVIndStats` are in core's vacuumparallel.c.

use super::step::Step;
use super::totals::{IndexResult, StepCounts};
use crate::engine::options::Hints;
use crate::engine::plan::Plan;
use crate::pg::Oid;
use crate::pg::index::gin::Census;
use crate::pg::process::parallel::{Area, Layout};
use crate::pg::process::pointer_free::pointer_free;
use crate::pg::process::shared::{Handle, SharedCell, Signal};
use crate::pg::process::throttle::commons;
use crate::pg::process::throttle::wal::{Hold, WalLimits};
use crate::pg::runtime::settings::{SPLIT_BTREES, SPLIT_GINS};
use model::Block;
use model::layout::visibility_map::GROUP_BLOCKS;
use model::layout::xid::Cutoffs;
use model::policy::search::Prospect;
use model::policy::strategy::{self, IndexCleanup, Strategy};
use model::policy::throttle::{Mode, Rate, Sharing};
use model::team::blocks::Dealer;
use model::team::claims::Claims;
use model::team::gate::Gate;
use model::team::ranges::{Ranges, Span};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::Relaxed};

/// The smallest `maintenance_work_mem` that every version's access methods expect.
const LEAST_INDEX_MEMORY_KB: u32 = 1024;

/// Fixed by the leader before any worker starts.
#[derive(Clone, Copy)]
pub struct Params {
    pub heap: Oid,
    pub cutoffs: Cutoffs,
    pub aggressive: bool,
    pub hints: Hints,
    pub rate: Rate,
    pub cost_mode: Mode,
    pub sharing: Sharing,
    pub wal_limits: WalLimits,
    pub commons: Option<Handle>,
    pub ring_kb: u32,
    pub index_memory_kb: u32,
    /// The most pages in one range.
    pub range_pages: u32,
    /// Whether some index may need the dead set.
    pub collects: bool,
    /// If Reap is sure to follow, it records a page's free space, and Scan need not.
    pub reap_is_certain: bool,
}
pointer_free!(Params {
    heap,
    cutoffs,
    aggressive,
    hints,
    rate,
    cost_mode,
    sharing,
    wal_limits,
    commons,
    ring_kb,
    index_memory_kb,
    range_pages,
    collects,
    reap_is_certain
});

impl Params {
    pub fn new(plan: &Plan, participants: u32, range_pages: u32) -> Self {
        let Plan { options, server, .. } = plan;
        let hungry = plan.indexes.iter().filter(|(index, _)| index.uses_work_mem()).count() as u32;
        let work_mem_kb = options.work_mem_kb.unwrap_or(server.work_mem_kb);
        let forced = options.strategy.is_none() && plan.index_cleanup == IndexCleanup::On;
        Self {
            heap: plan.heap.oid(),
            cutoffs: plan.cutoffs,
            aggressive: plan.aggressive,
            hints: options.hints,
            rate: options.rate(server),
            cost_mode: options.cost_mode,
            sharing: options.sharing,
            wal_limits: options.wal_limits,
            commons: commons::handle(),
            ring_kb: options.ring_share_kb(server, participants),
            index_memory_kb: (work_mem_kb / hungry.clamp(1, participants))
                .max(LEAST_INDEX_MEMORY_KB),
            range_pages,
            collects: Self::collects(plan),
            reap_is_certain: forced || options.strategy == Some(Strategy::Complete),
        }
    }

    pub fn collects(plan: &Plan) -> bool {
        let skips = strategy::skips_indexes(plan.options.strategy, plan.index_cleanup);
        !plan.indexes.is_empty() && !skips
    }
}

/// Pages that an aggressive scan could not lock, and comes back to.
#[derive(Clone, Copy, Default)]
pub struct Deferred {
    blocks: [Block; 32],
    count: usize,
}
pointer_free!(Deferred { blocks, count });

impl Deferred {
    /// False if there is no room.
    pub fn push(&mut self, block: Block) -> bool {
        let Some(slot) = self.blocks.get_mut(self.count) else { return false };
        *slot = block;
        self.count += 1;
        true
    }

    pub fn remove(&mut self, block: Block) {
        if let Some(at) = self.blocks().iter().position(|&known| known == block) {
            self.count -= 1;
            self.blocks.swap(at, self.count);
        }
    }

    pub fn blocks(&self) -> &[Block] {
        &self.blocks[..self.count]
    }

    pub fn lowest(&self) -> Option<Block> {
        self.blocks().iter().copied().min()
    }
}

/// Counts that the leader reads while a step runs. The report is made from `StepCounts`.
#[derive(Default)]
pub struct Gauges {
    pub scanned: AtomicU64,
    /// In this round.
    pub stubs: AtomicU64,
    pub stub_pages: AtomicU64,
    pub postponed_pages: AtomicU64,
    pub index_pages: AtomicU64,
    pub reaped: AtomicU64,
    pub delay_micros: AtomicU64,
}
pointer_free!(Gauges {
    scanned,
    stubs,
    stub_pages,
    postponed_pages,
    index_pages,
    reaped,
    delay_micros
});

/// Opens and closes the steps, and hands out their work.
#[derive(Default)]
pub struct Control {
    pub gate: Gate,
    pub signal: Signal,
    /// What to do behind the gate, and where the dead set is.
    pub step: SharedCell<(Step, Handle)>,
    pub dismissed: AtomicBool,
    /// Scan and Reap end at the next page.
    pub halt: AtomicBool,
    pub failsafe: AtomicBool,
    pub launched: AtomicU32,
    pub started: AtomicU32,
    /// Participants that are doing work now, and so share the throttle.
    pub working: AtomicU32,
    /// What some participant pauses for.
    pub hold: SharedCell<Option<Hold>>,
    /// How many more pages may stay in shared buffers for a later step.
    pub may_keep: AtomicU32,
    /// Once this round has stubs on so many pages, Scan leaves pruning to Reap.
    pub postpones_after: SharedCell<Option<u64>>,
    /// It does so only while Reap is expected to end in time.
    pub has_room_to_postpone: AtomicBool,
    /// Eager freezing's next region, and how many more pages it may freeze.
    pub next_region: AtomicU32,
    pub may_freeze: AtomicU32,
    pub scan_claims: Claims,
    pub reap_claims: Claims,
    pub deferred: SharedCell<Deferred>,
    pub gauges: Gauges,
}
pointer_free!(Control {
    gate,
    signal,
    step,
    dismissed,
    halt,
    failsafe,
    launched,
    started,
    working,
    hold,
    may_keep,
    postpones_after,
    has_room_to_postpone,
    next_region,
    may_freeze,
    scan_claims,
    reap_claims,
    deferred,
    gauges
});

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Task {
    #[default]
    Skip,
    ForAnyone,
    ForLeader,
    /// Taken, and about to be opened to helpers.
    Opening,
    Taken,
    Done,
}
pointer_free!(Task: Skip | ForAnyone | ForLeader | Opening | Taken | Done);

/// How this round's entries are to be found in a B-tree.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Approach {
    #[default]
    FullPass,
    /// Unless the index turns out to need a full pass for its deleted pages.
    Search,
    /// There is no time for a full pass.
    SearchAnyway,
}
pointer_free!(Approach: FullPass | Search | SearchAnyway);

/// What the participants have counted in one pass over a B-tree.
#[derive(Clone, Copy, Default)]
pub struct LeafCounts {
    pub pages: u32,
    pub live: u64,
    pub removed: u64,
    pub deleted_pages: u32,
    pub free_pages: u32,
    pub longest_run: u32,
}
pointer_free!(LeafCounts { pages, live, removed, deleted_pages, free_pages, longest_run });

/// A B-tree that is scanned by ranges.
#[derive(Default)]
pub struct Split {
    pub gate: Gate,
    pub claims: Claims,
    /// The cycle ID, and where the blocks that are shared out end.
    pub pass: SharedCell<(u16, Block)>,
    pub counts: SharedCell<LeafCounts>,
    /// Where its two bitmaps start among the marks, and the words in each.
    pub marks: (usize, usize),
    /// A later run may only search it, and must then be able to find its deleted pages.
    pub is_searchable: bool,
}
pointer_free!(Split { gate, claims, pass, counts, marks, is_searchable });

/// What the participants have counted in one pass over a GIN index.
#[derive(Clone, Copy, Default)]
pub struct GinCounts {
    pub pages: u64,
    pub removed: u64,
    pub deleted_pages: u32,
    pub census: Census,
}
pointer_free!(GinCounts { pages, removed, deleted_pages, census });
pointer_free!(Census { entry_pages, posting_pages, entries });

/// A GIN index whose entry leaves are dealt out, and then its posting trees.
#[derive(Default)]
pub struct SplitGin {
    pub gate: Gate,
    pub leaves: Dealer,
    pub roots: Dealer,
    pub counts: SharedCell<GinCounts>,
    /// Where its three bitmaps start among the marks, and the words in each.
    pub marks: (usize, usize),
}
pointer_free!(SplitGin { gate, leaves, roots, counts, marks });

pub struct IndexSlot {
    pub oid: Oid,
    pub pages: Block,
    pub task: SharedCell<Task>,
    pub approach: SharedCell<Approach>,
    pub result: SharedCell<IndexResult>,
    pub split: Option<Split>,
    pub gin: Option<SplitGin>,
}
pointer_free!(IndexSlot { oid, pages, task, approach, result, split, gin });

impl IndexSlot {
    pub fn takes_helpers(&self) -> bool {
        self.split.is_some() || self.gin.is_some()
    }

    pub fn note_run(&self, entries: u32) {
        self.result.update(|result| result.longest_run = result.longest_run.max(entries));
    }
}

#[derive(Clone, Copy)]
pub struct SharedState<'a> {
    pub params: &'a Params,
    pub control: &'a Control,
    /// What each participant did in the current step. The leader's is first.
    pub step_counts: &'a [SharedCell<StepCounts>],
    pub indexes: &'a [IndexSlot],
    pub marks: &'a [AtomicU32],
    spans: &'a [Span],
    bounds: &'a [u32],
}

impl<'a> SharedState<'a> {
    pub fn layout<'p>(
        plan: &Plan,
        params: Params,
        ranges: &'p Ranges,
        participants: u32,
    ) -> Layout<'p> {
        let mut mark_words = 0;
        let mut slots = (plan.indexes.iter())
            .map(|(index, size)| {
                let is_searchable = size.search != Prospect::Never;
                let large = is_searchable || size.pages >= plan.server.min_parallel_index_pages;
                let mut bitmaps = |count: usize| {
                    let marks = (mark_words, size.pages.div_ceil(32) as usize);
                    mark_words += count * marks.1;
                    marks
                };
                let split = (large && index.is_btree() && SPLIT_BTREES.get()).then(|| Split {
                    marks: bitmaps(2),
                    is_searchable,
                    ..Split::default()
                });
                let gin = (params.collects && SPLIT_GINS.get() && index.is_modern_gin())
                    .then(|| SplitGin { marks: bitmaps(3), ..SplitGin::default() });
                let (oid, (task, approach, result)) = (index.oid(), Default::default());
                IndexSlot { oid, pages: size.pages, task, approach, result, split, gin }
            })
            .collect::<Vec<_>>()
            .into_iter();
        let mut layout = Layout::default();
        layout.add(1, move |_| params);
        let may_keep = plan.options.pages_to_keep(&plan.server);
        layout.add(1, move |_| Control { may_keep: may_keep.into(), ..Control::default() });
        layout.add(participants as usize, |_| SharedCell::<StepCounts>::default());
        layout.add(slots.len(), move |_| slots.next().expect("a slot for each index"));
        layout.add(mark_words, |_| AtomicU32::default());
        layout.add(ranges.spans.len(), |at| ranges.spans[at]);
        layout.add(ranges.bounds.len(), |at| ranges.bounds[at]);
        layout
    }

    pub fn open(area: Area<'a>) -> Self {
        Self {
            params: &area.get()[0],
            control: &area.get()[0],
            step_counts: area.get(),
            indexes: area.get(),
            marks: area.get(),
            spans: area.get(),
            bounds: area.get(),
        }
    }

    pub fn ranges(&self) -> u32 {
        self.bounds.len() as u32 - 1
    }

    pub fn range(&self, number: u32) -> &'a [Span] {
        let (start, end) = (self.bounds[number as usize], self.bounds[number as usize + 1]);
        &self.spans[start as usize..end as usize]
    }

    /// Those that are likely to be claimed next, as far as anybody reads ahead.
    pub fn ranges_after(self, number: u32) -> impl Iterator<Item = &'a Span> {
        const MOST: usize = 64;
        (number + 1..self.ranges()).take(MOST).flat_map(move |later| self.range(later))
    }

    /// Whether Scan reads the block.
    pub fn is_planned(&self, block: Block) -> bool {
        let group = block / GROUP_BLOCKS;
        let span = self.spans.get(self.spans.partition_point(|s| s.group + s.groups <= group));
        span.is_some_and(|span| span.group <= group && span.mask >> (block % GROUP_BLOCKS) & 1 == 1)
    }

    pub fn participants(&self) -> u32 {
        1 + self.control.launched.load(Relaxed)
    }
}
