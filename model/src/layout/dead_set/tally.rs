//! Ticks off the items of a dead set. A B-tree has at most one entry for an item, so once each
//! item has lost an entry, none is left.

use super::{DeadSet, REGION_GROUPS};
use crate::Block;
use crate::layout::offsets::Offset;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

pub struct Tally<'a> {
    set: DeadSet<'a>,
    /// The set's bitmaps, in the same places, less the items that are ticked.
    left: Vec<u32>,
    missing: u64,
    /// The last block that was asked for, and where its bitmap is.
    last: (Block, Range<usize>),
}

impl<'a> Tally<'a> {
    /// The set must not change while the tally lasts. `None` if there is no memory for it.
    pub fn new(set: DeadSet<'a>) -> Option<Self> {
        let (words, mut left) = (&set.words[..set.bytes_used() / 4], Vec::new());
        left.try_reserve_exact(words.len()).ok()?;
        left.extend(words.iter().map(|word| word.load(Relaxed)));
        let bitmaps = set.all_blocks().flat_map(|block| &left[set.bitmap(block)]);
        let missing = bitmaps.map(|word| u64::from(word.count_ones())).sum();
        Some(Self { set, left, missing, last: (0, set.bitmap(0)) })
    }

    pub fn set(&self) -> DeadSet<'a> {
        self.set
    }

    /// Any TID may be given. One that is not in the set, or is ticked already, counts for nothing.
    #[inline(always)]
    pub fn tick(&mut self, block: Block, offset: Offset) {
        if block != self.last.0 {
            self.last = (block, self.set.bitmap(block));
        }
        if let Some(word) = self.left[self.last.1.clone()].get_mut(usize::from(offset / 32)) {
            self.missing -= u64::from(*word >> (offset % 32) & 1);
            *word &= !(1 << (offset % 32));
        }
    }

    pub fn missing(&self) -> u64 {
        self.missing
    }
}

impl DeadSet<'_> {
    fn all_blocks(self) -> impl Iterator<Item = Block> {
        let regions = (self.first_region..).zip(self.directory);
        let used = regions.filter(|(_, node)| node.load(Relaxed) != 0).map(|(region, _)| region);
        used.flat_map(|region| region * REGION_GROUPS..(region + 1) * REGION_GROUPS)
            .flat_map(move |group| self.blocks(group))
    }

    /// The stretches of blocks that have dead items, in order.
    pub fn stretches(self) -> Vec<Range<Block>> {
        let mut stretches: Vec<Range<Block>> = Vec::new();
        for block in self.all_blocks() {
            match stretches.last_mut() {
                Some(last) if last.end == block => last.end += 1,
                _ => stretches.push(block..block + 1),
            }
        }
        stretches
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::layout::dead_set::Extent;
    use crate::layout::visibility_map::GROUP_BLOCKS;
    use proptest::prelude::*;
    use std::collections::BTreeSet;
    use std::sync::atomic::AtomicU32;

    fn tids() -> impl Strategy<Value = (Block, Offset)> {
        (prop_oneof![0u32..70, 99_990u32..100_000], prop_oneof![1u16..4, 289u16..292])
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn each_item_counts_once_and_no_other_does(
            items in prop::collection::btree_set(tids(), 0..200),
            ticked in prop::collection::vec(tids(), 0..900),
        ) {
            let memory: Vec<_> = (0..60_000).map(|_| AtomicU32::new(0)).collect();
            let set = DeadSet::create(&memory, Extent::new(0, 100_000));
            for &(block, offset) in &items {
                let mut writer = set.writer(GROUP_BLOCKS).unwrap();
                writer.add(block, &[offset]);
                writer.finish();
            }
            let mut tally = Tally::new(set).unwrap();
            ticked.iter().for_each(|&(block, offset)| tally.tick(block, offset));
            let missing = items.iter().filter(|item| !ticked.contains(item)).count();
            prop_assert_eq!(tally.missing(), missing as u64);
            let blocks: BTreeSet<_> = items.iter().map(|item| item.0).collect();
            prop_assert!(set.stretches().into_iter().flatten().eq(blocks));
        }
    }
}
