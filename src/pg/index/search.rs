//! A bulk delete that reads only part of a B-tree. Which part is up to the caller: the receipt
//! rests on a count of what was deleted, and on a wait for the scans that may still hold it.

use super::Stats;
use super::btree::{Btree, Scratch};
use crate::pg::check_for_interrupts;
use crate::pg::heap::reapable::Receipt;
use crate::pg::storage::buffer::{Cleanup, Locked, Pinned, Ring, pinned_blocks};
use model::Block;
use model::layout::btree_page::Kind;
use model::layout::dead_set::DeadSet;
use model::layout::dead_set::tally::Tally;
use model::search::Leaf;
use pgrx::pg_sys;

pub struct Search<'a> {
    tree: Btree<'a>,
    tally: Tally<'a>,
    scratch: Scratch,
    pub removed: u64,
    /// The most dead entries that lay side by side.
    pub longest_run: u32,
}

/// No entry for the dead set is left, and no scan holds a copy of one.
pub struct Searched<'a>(Btree<'a>, DeadSet<'a>);

impl<'a> Search<'a> {
    /// `None` if there is no memory for the count.
    pub fn new(tree: Btree<'a>, dead: DeadSet<'a>) -> Option<Self> {
        assert!(!tree.index.is_temp(), "its pins would not be among the shared buffers");
        let (tally, scratch) = (Tally::new(dead)?, Scratch::default());
        Some(Self { tree, tally, scratch, removed: 0, longest_run: 0 })
    }

    pub fn missing(&self) -> u64 {
        self.tally.missing()
    }

    pub fn prefetch(&self, block: Block) {
        let (index, fork) = (self.tree.index.raw(), pg_sys::ForkNumber::MAIN_FORKNUM);
        // SAFETY: the index is open.
        unsafe { pg_sys::PrefetchBuffer(index, fork, block) };
    }

    /// Deletes a leaf's dead entries, and describes it as it was. `None` if it had no entry.
    pub fn clean(&mut self, page: Locked<Cleanup>) -> Option<Leaf> {
        let (tree, tally) = (self.tree, &mut self.tally);
        let view = tree.view(&page);
        // Any other page's items are not entries, and must not be counted.
        assert_eq!(view.kind(), Kind::Leaf);
        let (mut lowest, mut highest) = (Block::MAX, 0);
        let ticked = view.each_tid(|block, offset| {
            tally.tick(block, offset);
            (lowest, highest) = (lowest.min(block), highest.max(block));
        });
        let ends = ticked.and_then(|()| view.ends());
        let (first, last) = ends.unwrap_or_else(|why| page.malformed(tree.index, why))?;
        let mut leaf = tree.search(page, tally.set(), &mut self.scratch);
        let (dead_tids, live_tids) = (leaf.found().dead_tids, leaf.found().live_tids);
        if dead_tids > 0 {
            self.longest_run = self.longest_run.max(leaf.found().longest_run());
            self.removed += u64::from(dead_tids);
            leaf.delete();
        }
        Some(Leaf { first, last, span: highest - lowest, dead_tids, live_tids })
    }

    /// `None` unless every item has lost its entry.
    ///
    /// A scan copies a leaf's TIDs, and keeps the leaf pinned while it needs them to stay what they
    /// are. A split may since have moved those entries to the leaves that we cleaned. So this waits
    /// for every pinned leaf, as a full pass would.
    pub fn finish(self, ring: &Ring) -> Option<Searched<'a>> {
        let tree = self.tree;
        if self.tally.missing() > 0 {
            return None;
        }
        let (pinned, length) = (pinned_blocks(tree.index), tree.index.length());
        for block in pinned.into_iter().filter(|block| (1..length).contains(block)) {
            check_for_interrupts();
            let mut pin = Pinned::read(&tree, block, ring);
            if tree.view(&pin.share()).kind() != Kind::Internal {
                drop(pin.cleanup());
            }
        }
        Some(Searched(tree, self.tally.set()))
    }
}

impl Searched<'_> {
    pub fn receipt(self, stats: &Stats) -> Receipt {
        self.0.index.note_deleted_pages(stats);
        Receipt::new(self.0.index.oid(), self.1)
    }
}
