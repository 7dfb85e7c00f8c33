//! One B-tree, scanned by several participants. `README.md` argues why no entry is missed.
//!
//! The participant that took the index owns the pass: it starts the cycle, shares out the
//! blocks, and alone revisits split pages and deletes empty ones.
//!
//! Stands in for `btbulkdelete`, `btvacuumscan` and `btvacuumpage`.

use crate::engine::team::participant::Participant;
use crate::engine::team::shared_state::{IndexSlot, LeafCounts, Split, Task};
use crate::engine::team::totals::StepCounts;
use crate::pg::heap::reapable::Receipt;
use crate::pg::index::btree::{Btree, Scratch};
use crate::pg::index::{Index, Pass, Stats};
use crate::pg::runtime::error::{Error, Place};
use crate::pg::runtime::inject;
use crate::pg::storage::buffer::{Cleanup, Locked, Pinned, ReadWrite};
use crate::pg::storage::reader::Reader;
use model::Block;
use model::layout::btree_page::{BtreePage, Kind};
use model::layout::dead_set::DeadSet;
use model::layout::visibility_map::bits;
use model::policy::past::Spread;
use std::ops::Range;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

/// 2 MB: long enough for read-ahead, and short enough that nobody waits long for the last one.
const LONGEST_RANGE: Block = 256;
/// Block 0 is the metapage.
const FIRST_BLOCK: Block = 1;

/// Even a small index is cut into enough ranges for several participants.
fn range_blocks(end: Block) -> Block {
    (end / 32).clamp(8, LONGEST_RANGE)
}

pub fn own(
    me: &Participant,
    (index, slot, split): (&Index, &IndexSlot, &Split),
    dead: DeadSet,
    pass: Pass,
    step_counts: &mut StepCounts,
) -> (Option<Stats>, Receipt) {
    let tree = Btree::new(me.heap, index);
    // Every split from here on carries our cycle ID. The length is read afterwards, so a page that
    // was split off without the ID lies within it.
    let cycle = tree.start_cycle();
    let end = tree.index.length().min(slot.pages);
    split.pass.set((cycle.id, end));
    split.counts.set(LeafCounts::default());
    split.claims.reset(end.div_ceil(range_blocks(end)), 1);
    split.gate.open();
    slot.task.set(Task::Taken);
    me.shared.control.signal.wake_all();

    let mut sweep = Sweep::new(me, tree, split, dead);
    sweep.claimed_ranges(step_counts);
    split.gate.close();
    me.idle_until(|| split.gate.inside() == 0);
    let visited = split.counts.get().pages;
    if visited != end.saturating_sub(FIRST_BLOCK) {
        Error::internal(format!("{visited} of the index's {end} blocks were read")).raise();
    }

    inject::point("btree_finish", 0);
    let length = sweep.catch_up(end);
    sweep.post(step_counts);
    let (counts, earlier) = (split.counts.get(), pass.stats.unwrap_or_default());
    slot.note_run(counts.longest_run);
    slot.result.update(|result| result.pages_read += u64::from(counts.pages));
    let mut stats = Stats {
        num_pages: length,
        num_index_tuples: counts.live as f64,
        tuples_removed: earlier.tuples_removed + counts.removed as f64,
        pages_deleted: counts.deleted_pages,
        pages_free: counts.free_pages,
        estimated_count: false,
        ..earlier
    };
    tree.delete_pages(pass, (&mut stats, split.is_searchable), |delete| {
        while let batch = sweep.empty.take(LONGEST_RANGE as usize * 4)
            && !batch.is_empty()
        {
            for pin in Reader::new(&tree, &me.ring, &batch) {
                me.pause();
                delete(pin);
            }
        }
    });
    (Some(stats), cycle.finish(dead, &stats))
}

/// Joins every B-tree that somebody else is scanning. All indexes have been taken by now.
pub fn help(me: &Participant, dead: DeadSet, step_counts: &mut StepCounts) {
    for (slot, index) in me.shared.indexes.iter().zip(&me.indexes) {
        let Some(split) = &slot.split else { continue };
        me.idle_until(|| slot.task.get() != Task::Opening);
        if split.gate.enter(0).is_some() {
            Sweep::new(me, Btree::new(me.heap, index), split, dead).claimed_ranges(step_counts);
            split.gate.leave();
            me.shared.control.signal.wake_all();
        }
    }
}

/// A set of blocks: a shared bitmap, and a private list for what only the owner meets.
struct Marks<'a> {
    bitmap: &'a [AtomicU32],
    /// No bit is set in the words before this one. Only the owner takes blocks.
    cursor: usize,
    beyond: Vec<Block>,
}

impl Marks<'_> {
    fn add(&mut self, block: Block) {
        match self.bitmap.get(block as usize / 32) {
            Some(word) => {
                word.fetch_or(1 << (block % 32), Relaxed);
                self.cursor = self.cursor.min(block as usize / 32);
            }
            None => self.beyond.push(block),
        }
    }

    /// Removes about `limit` blocks, and returns none only when the set is empty.
    fn take(&mut self, limit: usize) -> Vec<Block> {
        let mut blocks = Vec::new();
        while let Some(word) = self.bitmap.get(self.cursor).filter(|_| blocks.len() < limit) {
            blocks.extend(bits(word.swap(0, Relaxed)).map(|bit| self.cursor as u32 * 32 + bit));
            self.cursor += 1;
        }
        if blocks.is_empty() { std::mem::take(&mut self.beyond) } else { blocks }
    }
}

struct Sweep<'a> {
    me: &'a Participant<'a>,
    tree: Btree<'a>,
    split: &'a Split,
    dead: DeadSet<'a>,
    cycle: u16,
    /// Right siblings that a split may have given dead entries. A helper drops those beyond the
    /// bitmap: they are beyond the shared blocks too, where the owner reads everything afterwards.
    revisit: Marks<'a>,
    /// Leaves to take out of the tree.
    empty: Marks<'a>,
    scratch: Scratch,
    counts: LeafCounts,
}

impl<'a> Sweep<'a> {
    fn new(me: &'a Participant, tree: Btree<'a>, split: &'a Split, dead: DeadSet<'a>) -> Self {
        let (start, words) = split.marks;
        let marks = |at: usize| Marks {
            bitmap: &me.shared.marks[at..][..words],
            cursor: 0,
            beyond: Vec::new(),
        };
        Self {
            me,
            tree,
            split,
            dead,
            cycle: split.pass.get().0,
            revisit: marks(start),
            empty: marks(start + words),
            scratch: Scratch::default(),
            counts: LeafCounts::default(),
        }
    }

    fn claimed_ranges(&mut self, step_counts: &mut StepCounts) {
        let end = self.split.pass.get().1;
        while let Some(range) = self.split.claims.claim(0) {
            let start = range * range_blocks(end);
            self.range(start.max(FIRST_BLOCK)..start.saturating_add(range_blocks(end)).min(end));
        }
        self.post(step_counts);
    }

    fn post(&mut self, step_counts: &mut StepCounts) {
        let mine = std::mem::take(&mut self.counts);
        step_counts.effort.pages += u64::from(mine.pages);
        self.split.counts.update(|all| {
            all.pages += mine.pages;
            all.live += mine.live;
            all.removed += mine.removed;
            all.deleted_pages += mine.deleted_pages;
            all.free_pages += mine.free_pages;
            all.longest_run = all.longest_run.max(mine.longest_run);
        });
    }

    /// Follows the splits and the growth of the index until there are none. Returns its length.
    fn catch_up(&mut self, mut end: Block) -> Block {
        loop {
            while let batch = self.revisit.take(LONGEST_RANGE as usize)
                && !batch.is_empty()
            {
                for block in batch {
                    self.me.pause();
                    self.page(Pinned::read(&self.tree, block, &self.me.ring), true);
                }
            }
            let length = self.tree.index.length();
            if length <= end {
                return length;
            }
            let start = end.max(FIRST_BLOCK);
            end = length.min(start.saturating_add(LONGEST_RANGE));
            self.range(start..end);
        }
    }

    fn range(&mut self, blocks: Range<Block>) {
        let (later, blocks) = (blocks.end..self.split.pass.get().1, Vec::from_iter(blocks));
        self.me.check_failsafe();
        let tree = self.tree;
        for pin in Reader::before(&tree, &self.me.ring, &blocks, later) {
            self.me.pause();
            inject::point("btree_page", pin.block());
            self.page(pin, false);
        }
        self.counts.pages += blocks.len() as u32;
        self.me.shared.control.gauges.index_pages.fetch_add(blocks.len() as u64, Relaxed);
    }

    /// On a revisit, a page without our cycle ID has been cleaned since it got its entries.
    fn page(&mut self, mut pin: Pinned<ReadWrite>, is_revisit: bool) {
        let (block, tree, cycle) = (pin.block(), self.tree, self.cycle);
        let _place = Place(|| format!("While vacuuming block {block} of {}.", tree.index.name()));
        let is_due = |page: BtreePage| {
            page.kind() == Kind::Leaf && (!is_revisit || page.was_split_in(cycle))
        };
        let mut is_emptied = false;
        let at_once = pin.try_cleanup().map(|page| {
            let view = tree.view(&page);
            let kind = view.kind();
            if is_due(view) {
                is_emptied = self.leaf(page);
            }
            kind
        });
        // Only a leaf is worth waiting for: the root is pinned nearly always.
        let kind = at_once.unwrap_or_else(|| {
            let page = pin.share();
            let view = tree.view(&page);
            let (kind, due) = (view.kind(), is_due(view));
            drop(page);
            if due {
                is_emptied = self.leaf(pin.cleanup());
            }
            kind
        });
        match kind {
            _ if is_revisit => {}
            Kind::Leaf if is_emptied => self.me.keep(&tree, pin),
            Kind::Leaf | Kind::Internal => {}
            Kind::HalfDead => self.empty.add(block),
            Kind::Deleted(safe_xid) if !tree.is_reusable(safe_xid) => {
                if self.split.is_searchable {
                    tree.remind_of(block);
                }
                self.counts.deleted_pages += 1;
            }
            Kind::Deleted(_) | Kind::Zero => {
                tree.index.offer_for_reuse(block);
                self.counts.deleted_pages += 1;
                self.counts.free_pages += 1;
            }
        }
    }

    /// Every leaf is cleanup-locked, even with nothing to delete. That waits for a scan which
    /// has read the leaf, and would otherwise follow its TIDs after Reap has freed them.
    /// True if no entry is left.
    fn leaf(&mut self, page: Locked<Cleanup>) -> bool {
        let block = page.block();
        let leaf = self.tree.search(page, self.dead, &mut self.scratch);
        leaf.view().split_off(self.cycle).into_iter().for_each(|sibling| self.revisit.add(sibling));
        let (found, is_emptied) = (leaf.found(), leaf.found().live_tids == 0);
        self.counts.live += u64::from(found.live_tids);
        self.counts.removed += u64::from(found.dead_tids);
        if found.dead_tids >= Spread::RUN && self.counts.longest_run < Spread::RUN {
            self.counts.longest_run = found.longest_run();
        }
        leaf.clean(self.cycle);
        if is_emptied {
            self.empty.add(block);
        }
        is_emptied
    }
}
