//! Finds the lowest page with room for a row, without looking at the same full pages again.

use crate::Block;
use crate::layout::offsets::MAX_HEAP_ITEMS;
use crate::layout::page::{HEADER_SIZE, ITEM_SIZE, PAGE_SIZE};

/// Sizes within a quarter of each other share a position.
const CLASSES_PER_DOUBLING: usize = 4;
const CLASSES: usize = (PAGE_SIZE.ilog2() as usize + 1) * CLASSES_PER_DOUBLING;
/// The caller holds row locks meanwhile.
const MOST_LOOKS: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Found {
    Block(Block),
    /// Ask again.
    NotYet,
    Nothing,
}

/// For each class of sizes, the first page that may have room. A wide row that fits nowhere then
/// leaves the small holes to the narrow ones.
pub struct Holes([Block; CLASSES]);

impl Default for Holes {
    fn default() -> Self {
        Self([0; CLASSES])
    }
}

impl Holes {
    /// The first page before `end` that `has_room` for `bytes`.
    pub fn find(
        &mut self,
        bytes: usize,
        end: Block,
        mut has_room: impl FnMut(Block) -> bool,
    ) -> Found {
        let bytes = bytes.clamp(CLASSES_PER_DOUBLING, PAGE_SIZE);
        let doubling = bytes.ilog2() as usize;
        let part = (bytes * CLASSES_PER_DOUBLING) >> doubling;
        let next = &mut self.0[(doubling - 1) * CLASSES_PER_DOUBLING + part];
        for _ in 0..MOST_LOOKS {
            if *next >= end {
                return Found::Nothing;
            } else if has_room(*next) {
                return Found::Block(*next);
            }
            *next += 1;
        }
        Found::NotYet
    }
}

/// The free space that `RelationGetBufferForTuple` wants to see on a page for such a tuple.
pub fn space_wanted(length: usize, fillfactor: u32) -> usize {
    /// A page with this much counts as empty, whatever the fillfactor.
    const NEARLY_EMPTY: usize = PAGE_SIZE - HEADER_SIZE - 8 - MAX_HEAP_ITEMS / 8 * ITEM_SIZE;
    let (length, reserve) =
        (length.next_multiple_of(8), PAGE_SIZE * (100 - fillfactor as usize) / 100);
    (length + reserve).min(NEARLY_EMPTY).max(length)
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn no_page_with_a_quarter_more_room_is_passed_over(
            mut free in prop::collection::vec(prop_oneof![8 => Just(0), 1 => 0usize..8164], 0..700),
            rows in prop::collection::vec(prop_oneof![24usize..200, 24usize..8161], 0..200),
        ) {
            let (mut holes, end) = (Holes::default(), free.len() as Block);
            for bytes in rows {
                let find = || holes.find(bytes, end, |block| free[block as usize] >= bytes);
                let passed = match std::iter::repeat_with(find).find(|found| *found != Found::NotYet) {
                    Some(Found::Block(block)) => {
                        free[block as usize] -= bytes;
                        block
                    }
                    _ => end,
                };
                prop_assert!(free[..passed as usize].iter().all(|&room| room <= bytes + bytes / 4));
            }
        }
    }
}
