//! When a relation's excess size is worth the work of giving it back.

use crate::Block;
use serde::{Deserialize, Serialize};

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
    /// For an index that a job rebuilds by itself: over half of it, and a megabyte.
    pub const UNATTENDED: Bar = Bar { percent: 100, pages: 128 };
    /// For the heap of a table that is shrunk. The last holes are the dearest to fill, and inserts need some.
    pub const MOVE: Bar = Bar { percent: 3, pages: 1 };

    pub fn is_passed(self, pages: Block, needed: Block) -> bool {
        let excess = pages.saturating_sub(needed);
        excess >= self.pages && u64::from(excess) * 100 > u64::from(needed) * self.percent
    }
}

/// A vacuum of an HNSW index searches anew for every row that has a dead one among its 32 neighbours,
/// page by page. From 2% on that is half of them, and a build in memory does all in less time.
pub fn is_graph_cheaper_to_build(dead_share: f64, pages: Block, memory_kb: u32) -> bool {
    dead_share >= 0.02 && pages >= Bar::UNATTENDED.pages && pages <= memory_kb / 8
}

/// What a shrink has found that moving rows does not gain. It is stored by name.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stuck {
    /// Something at the end of a heap of this size cannot be moved.
    Immovable { pages: Block },
    /// The application fills so many pages with dead rows between two vacuums. `at` is in
    /// microseconds, by the server's clock.
    Busy { churned_pages: Block, at: i64 },
}

impl Stuck {
    /// Whether that is still news of such a heap. A busy table may fall quiet.
    pub fn holds(self, pages: Block, packed: Block, now: i64) -> bool {
        const DAY: i64 = 86_400_000_000;
        match self {
            Self::Immovable { pages: then } => pages.abs_diff(then) <= then / 4,
            Self::Busy { churned_pages, at } => {
                pages.saturating_sub(packed) / 2 <= churned_pages && now - at < DAY
            }
        }
    }
}
