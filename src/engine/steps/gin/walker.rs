//! One participant's state in a pass over a GIN index.

use crate::engine::team::participant::Participant;
use crate::engine::team::shared_state::{GinCounts, IndexSlot, SplitGin};
use crate::engine::team::totals::StepCounts;
use crate::pg::index::Index;
use crate::pg::index::gin::Gin;
use crate::pg::runtime::error::Error;
use model::Block;
use model::gin::lists::Sieve;
use model::gin::trail::Trail;
use model::layout::dead_set::DeadSet;
use model::team::blocks::BlockSet;
use std::sync::atomic::Ordering::Relaxed;

/// The sets have no room for blocks that were added since the plan.
pub struct Walker<'a> {
    pub me: &'a Participant<'a>,
    pub gin: Gin<'a>,
    slot: &'a IndexSlot,
    pub split: &'a SplitGin,
    /// The entry leaves at which a run of right links starts.
    pub leaves: BlockSet<'a>,
    pub roots: BlockSet<'a>,
    /// The pages that are in the census already.
    pub counted: BlockSet<'a>,
    pub sieve: Sieve<'a>,
    pub trail: Trail<'a>,
    pub counts: GinCounts,
}

impl<'a> Walker<'a> {
    pub fn new(
        me: &'a Participant,
        (index, slot, split): (&'a Index, &'a IndexSlot, &'a SplitGin),
        dead: DeadSet<'a>,
    ) -> Self {
        let (start, words) = split.marks;
        let [leaves, roots, counted] =
            [0, 1, 2].map(|at| BlockSet(&me.shared.marks[start + at * words..][..words]));
        let (gin, sieve, trail) = (Gin::new(me.heap, index), Sieve::new(dead), Trail::new(dead));
        Self { me, gin, slot, split, leaves, roots, counted, sieve, trail, counts: <_>::default() }
    }

    /// Before each page, with no buffer lock held.
    pub fn arrive(&mut self) {
        self.me.pause();
        self.counts.pages += 1;
        self.me.shared.control.gauges.index_pages.fetch_add(1, Relaxed);
    }

    /// True if the caller is to put the page in the census.
    pub fn is_first_to_count(&self, block: Block) -> bool {
        self.counted.insert(block) == Some(true)
    }

    /// Call it on a way that should have ended after so many links.
    pub fn mind_circles(&self, links: u32) {
        if links > self.slot.pages && links > self.gin.index.pages() {
            self.circle();
        }
    }

    pub fn circle(&self) -> ! {
        let index = self.gin.index.name();
        Error::corrupt(format!("index {index} is corrupt: its links lead in a circle")).raise()
    }

    pub fn post(&self, step_counts: &mut StepCounts) {
        let mine = self.counts;
        step_counts.effort.pages += mine.pages;
        self.slot.note_run(self.sieve.longest_run);
        self.split.counts.update(|all| {
            all.pages += mine.pages;
            all.removed += self.sieve.removed;
            all.deleted_pages += mine.deleted_pages;
            all.census.entry_pages += mine.census.entry_pages;
            all.census.posting_pages += mine.census.posting_pages;
            all.census.entries += mine.census.entries;
        });
    }
}
