//! One B-tree, scanned by several participants. `README.md` argues why no entry is missed.
//!
//! The participant that took the index owns the pass: it starts the cycle, shares out the
//! blocks, and alone revisits split pages and deletes empty ones.

use super::board::{IndexSlot, LeafCounts, Split, Task};
use super::ledger::Tally;
use super::participant::Participant;
use crate::model::Block;
use crate::model::btree_page::{BtreePage, Deletions, Kind};
use crate::model::dead_set::DeadSet;
use crate::model::map::bits;
use crate::model::past::Spread;
use crate::pg::btree::{Btree, Scratch};
use crate::pg::buffer::{Cleanup, Locked, Pinned};
use crate::pg::error::{Error, Place};
use crate::pg::index::{Index, Pass, Stats};
use crate::pg::{Reader, inject};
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
    tally: &mut Tally,
) -> Stats {
    let tree = Btree::new(me.heap, index);
    // Every split from here on is stamped. The length is read afterwards, so a page that was
    // split off without a stamp lies within it.
    let cycle = tree.start_cycle();
    let end = tree.length().min(slot.pages);
    split.pass.set((cycle.id, end));
    split.counts.set(LeafCounts::default());
    split.claims.reset(end.div_ceil(range_blocks(end)), 1);
    split.gate.open();
    slot.task.set(Task::Taken);
    me.shared.board.signal.wake_all();

    let mut sweep = Sweep::new(me, tree, split, dead);
    sweep.claimed_ranges(tally);
    split.gate.close();
    me.idle_until(|| split.gate.inside() == 0);
    let visited = split.counts.get().pages;
    if visited != end.saturating_sub(FIRST_BLOCK) {
        Error::internal(format!("{visited} of the index's {end} blocks were read")).raise();
    }

    inject::point("btree_finish", 0);
    let length = sweep.catch_up(end);
    sweep.post(tally);
    let (counts, earlier) = (split.counts.get(), pass.stats.unwrap_or_default());
    slot.note_run(counts.longest_run);
    let mut stats = Stats {
        num_pages: length,
        num_index_tuples: counts.live as f64,
        tuples_removed: earlier.tuples_removed + counts.removed as f64,
        pages_deleted: counts.deleted_pages,
        pages_free: counts.free_pages,
        ..earlier
    };
    tree.delete_pages(pass, &mut stats, |delete| {
        while let batch = sweep.empty.take(LONGEST_RANGE as usize * 4)
            && !batch.is_empty()
        {
            for pin in Reader::new(index, &me.ring, &batch) {
                me.pause();
                delete(pin);
            }
        }
    });
    stats
}

/// Joins every B-tree that somebody else is scanning. All indexes have been taken by now.
pub fn help(me: &Participant, dead: DeadSet, tally: &mut Tally) {
    for (slot, index) in me.shared.indexes.iter().zip(&me.indexes) {
        let Some(split) = &slot.split else { continue };
        me.idle_until(|| slot.task.get() != Task::Opening);
        if split.gate.enter(0).is_some() {
            Sweep::new(me, Btree::new(me.heap, index), split, dead).claimed_ranges(tally);
            split.gate.leave();
            me.shared.board.signal.wake_all();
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
    found: Box<Deletions>,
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
            found: Box::default(),
            scratch: Scratch::default(),
            counts: LeafCounts::default(),
        }
    }

    fn claimed_ranges(&mut self, tally: &mut Tally) {
        let end = self.split.pass.get().1;
        while let Some(range) = self.split.claims.claim(0) {
            let start = range * range_blocks(end);
            self.range(start.max(FIRST_BLOCK)..start.saturating_add(range_blocks(end)).min(end));
        }
        self.post(tally);
    }

    fn post(&mut self, tally: &mut Tally) {
        let mine = std::mem::take(&mut self.counts);
        tally.effort.pages += u64::from(mine.pages);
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
                for block in batch.into_iter().filter(|_| !inject::is_on("bug_no_revisit")) {
                    self.me.pause();
                    self.page(Pinned::read(self.tree.index, block, &self.me.ring), true);
                }
            }
            let length = self.tree.length();
            if length <= end {
                return length;
            }
            let start = end.max(FIRST_BLOCK);
            end = length.min(start.saturating_add(LONGEST_RANGE));
            self.range(start..end);
        }
    }

    fn range(&mut self, blocks: Range<Block>) {
        let blocks: Vec<Block> = blocks.collect();
        self.me.check_failsafe();
        for pin in Reader::new(self.tree.index, &self.me.ring, &blocks) {
            self.me.pause();
            inject::point("btree_page", pin.block());
            self.page(pin, false);
        }
        self.counts.pages += blocks.len() as u32;
        self.me.shared.board.gauges.index_pages.fetch_add(blocks.len() as u64, Relaxed);
    }

    /// On a revisit, a page without our stamp has been cleaned since it got its entries.
    fn page(&mut self, mut pin: Pinned, is_revisit: bool) {
        let (block, tree, cycle) = (pin.block(), self.tree, self.cycle);
        let _place = Place(|| format!("While vacuuming block {block} of {}.", tree.index.name()));
        let is_due = |page: BtreePage| {
            page.kind() == Kind::Leaf && (!is_revisit || page.was_split_in(cycle))
        };
        let at_once = pin.try_cleanup().map(|mut page| {
            let view = tree.view(&page);
            let kind = view.kind();
            if is_due(view) {
                self.leaf(&mut page);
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
                self.leaf(&mut pin.cleanup());
            }
            kind
        });
        match kind {
            _ if is_revisit => {}
            Kind::Leaf if self.found.live_tids == 0 => self.me.keep(tree.index, pin),
            Kind::Leaf | Kind::Internal => {}
            Kind::HalfDead => self.empty.add(block),
            Kind::Deleted(safe_xid) if !tree.is_reusable(safe_xid) => {
                self.counts.deleted_pages += 1
            }
            Kind::Deleted(_) | Kind::Zero => {
                // The free space map is only a hint: an insert checks the page under its lock.
                tree.offer_for_reuse(block);
                self.counts.deleted_pages += 1;
                self.counts.free_pages += 1;
            }
        }
    }

    /// Every leaf is cleanup-locked, even with nothing to delete. That waits for a scan which
    /// has read the leaf, and would otherwise follow its TIDs after Reap has freed them.
    fn leaf(&mut self, page: &mut Locked<Cleanup>) {
        let view = BtreePage(page.page());
        let is_stamped = view.was_split_in(self.cycle);
        view.split_off(self.cycle).into_iter().for_each(|sibling| self.revisit.add(sibling));
        self.found.find(view, self.dead).unwrap_or_else(|why| page.malformed(self.tree.index, why));
        self.counts.live += u64::from(self.found.live_tids);
        self.counts.removed += u64::from(self.found.dead_tids);
        if self.found.dead_tids >= Spread::RUN && self.counts.longest_run < Spread::RUN {
            self.counts.longest_run = self.found.longest_run();
        }
        if self.found.dead_tids > 0 {
            self.tree.delete(page, &self.found, &mut self.scratch);
        } else if is_stamped {
            self.tree.clear_split_stamp(page);
        }
        if self.found.live_tids == 0 {
            self.empty.add(page.block());
        }
    }
}
