//! Records free space, and makes it findable only where some was recorded.
//!
//! Stands in for `lazy_scan_heap`'s calls of `FreeSpaceMapVacuumRange`.

use crate::pg::heap::VacuumHeap;
use crate::pg::heap::free_space::SpacePin;
use model::Block;
use std::ops::Range;

/// About what one page of the free space map covers. A smaller gap saves nothing.
const GAP: Block = 4096;
/// 8 GB: on a large table, inserts should not wait for the end of the step.
const LONGEST_RUN: usize = 1 << 20;

pub struct FreeSpace<'a> {
    heap: &'a VacuumHeap,
    pin: SpacePin<'a>,
    unpublished: Option<Range<Block>>,
}

impl<'a> FreeSpace<'a> {
    pub fn new(heap: &'a VacuumHeap) -> Self {
        Self { heap, pin: SpacePin::new(heap), unpublished: None }
    }

    /// Call it with no lock on the heap page.
    pub fn record(&mut self, block: Block, bytes: usize) {
        self.pin.record(block, bytes);
        let continues = |run: &Range<Block>| {
            (run.start..run.end.saturating_add(GAP)).contains(&block) && run.len() < LONGEST_RUN
        };
        match &mut self.unpublished {
            Some(run) if continues(run) => run.end = run.end.max(block + 1),
            _ => {
                self.publish();
                self.unpublished = Some(block..block + 1);
            }
        }
    }

    pub fn publish(&mut self) {
        self.unpublished.take().into_iter().for_each(|run| self.heap.publish_free_space(run));
    }
}
