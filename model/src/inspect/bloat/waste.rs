//! When a relation's excess size is worth the work of giving it back.

use crate::Block;

/// A relation is wasteful if it has this much more than it needs, by both measures.
#[derive(Clone, Copy)]
pub struct Bar {
    percent: u64,
    pages: Block,
}

impl Bar {
    /// For advice. Less is soon used again, and a sample can be off by a few percent.
    pub const REMEDY: Bar = Bar { percent: 10, pages: 8 };
    /// For an index of a table that somebody has asked to shrink.
    pub const REBUILD: Bar = Bar { percent: 5, pages: 1 };
    /// For the heap of such a table. The last holes are the dearest to fill, and inserts need some.
    pub const MOVE: Bar = Bar { percent: 3, pages: 1 };

    pub fn is_passed(self, pages: Block, needed: Block) -> bool {
        let excess = pages.saturating_sub(needed);
        excess >= self.pages && u64::from(excess) * 100 > u64::from(needed) * self.percent
    }
}
