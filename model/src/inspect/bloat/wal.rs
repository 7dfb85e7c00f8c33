//! How much WAL it takes to give space back.

use super::waste::Bar;
use crate::Block;
use crate::layout::page::PAGE_SIZE;

/// What a record adds to the tuple that it carries: for an update, and for an index entry.
const UPDATE_RECORD: f64 = 60.0;
const ENTRY_RECORD: f64 = 52.0;
/// The records that prune a page, free its line pointers and mark it.
const VACUUM_RECORDS: f64 = 250.0;
/// A rewrite is advised if moving writes this many times its WAL, and as many times what it frees,
const FAR_DEARER: f64 = 2.5;
/// and if the difference is worth a lock.
const NOTICEABLE_BYTES: f64 = 32e6;

/// A heap with its indexes.
#[derive(Clone, Debug, Default)]
pub struct Footprint {
    pub pages: Block,
    /// With its rows packed as they are, and after `VACUUM FULL`.
    pub packed: Block,
    pub rewritten: Block,
    pub rows: f64,
    /// The rows beyond `packed`, and the pages that they are on.
    pub rows_to_move: f64,
    pub pages_to_empty: f64,
    /// Pages with dead rows.
    pub dirty_pages: f64,
    /// Pages for which the next reader's hint bits cost an image.
    pub hint_images: f64,
    /// Each index's pages now, and after a rebuild.
    pub indexes: Vec<(Block, Block)>,
    /// `full_page_writes`. A page's image is taken to be written once.
    pub has_images: bool,
}

fn bytes(pages: impl Into<f64>) -> f64 {
    pages.into() * PAGE_SIZE as f64
}

impl Footprint {
    fn rebuilt_bytes(&self) -> f64 {
        self.indexes.iter().map(|&(_, rebuilt)| bytes(rebuilt)).sum()
    }

    fn index_bytes(&self) -> f64 {
        self.indexes.iter().map(|&(pages, _)| bytes(pages)).sum()
    }

    pub fn rewrite_wal(&self) -> f64 {
        bytes(self.rewritten) + self.rebuilt_bytes()
    }

    /// What any read of the whole heap by the server's own code adds.
    pub fn hint_wal(&self) -> f64 {
        bytes(self.hint_images)
    }

    /// For the indexes that `shrink` would rebuild as they are now.
    pub fn rebuild_wal(&self) -> f64 {
        let wasteful =
            self.indexes.iter().filter(|&&(now, then)| Bar::REBUILD.is_passed(now, then));
        wasteful.map(|&(_, rebuilt)| bytes(rebuilt)).sum()
    }

    /// A pruned page's image has only what stays on it.
    pub fn vacuum_wal(&self) -> f64 {
        let dirty = self.dirty_pages / f64::from(self.pages.max(1));
        let images =
            if self.has_images { dirty * (bytes(self.packed) + self.index_bytes()) } else { 0.0 };
        self.dirty_pages * VACUUM_RECORDS + images
    }

    pub fn shrink_wal(&self) -> f64 {
        let moved = self.rows_to_move / self.rows.max(1.0);
        let records = UPDATE_RECORD + ENTRY_RECORD * self.indexes.len() as f64;
        // Each entry is logged once as it is inserted, and about once more in the splits of leaves.
        let tuples = moved * (bytes(self.packed) + 2.0 * self.rebuilt_bytes());
        let seals = moved * bytes(self.packed) + self.pages_to_empty * (1200.0 + VACUUM_RECORDS);
        let images = if self.has_images {
            (1.0 - moved) * bytes(self.packed) + self.index_bytes()
        } else {
            0.0
        };
        let moves = self.rows_to_move * records + tuples + seals;
        moves + self.vacuum_wal().max(images) + self.rebuilt_bytes()
    }

    pub fn is_far_cheaper_to_rewrite(&self, rewrite_wal: f64) -> bool {
        let freed = bytes(self.pages) + self.index_bytes() - self.rewrite_wal();
        let shrink_wal = self.shrink_wal();
        shrink_wal >= FAR_DEARER * rewrite_wal.max(freed)
            && shrink_wal - rewrite_wal >= NOTICEABLE_BYTES
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_shrink_writes_more_with_each_row_and_index_and_a_rewrite_wins_only_by_far(
            packed in 1u32..1 << 20, moved in 0.0f64..0.9, index in 1u32..1 << 18, has_images: bool,
        ) {
            let rows = f64::from(packed) * 50.0;
            let heap = Footprint {
                pages: packed * 2, packed, rewritten: packed, rows, rows_to_move: rows * moved,
                indexes: vec![(index * 2, index)], has_images, ..Footprint::default()
            };
            let more_rows = Footprint { rows_to_move: rows * (moved + 0.1), ..heap.clone() };
            let more_indexes = Footprint { indexes: heap.indexes.repeat(2), ..heap.clone() };
            prop_assert!(heap.shrink_wal() < more_rows.shrink_wal().min(more_indexes.shrink_wal()));
            if heap.is_far_cheaper_to_rewrite(heap.rewrite_wal()) {
                prop_assert!(heap.shrink_wal() > 2.0 * heap.rewrite_wal());
            }
        }
    }
}
