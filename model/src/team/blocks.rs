//! A set of blocks that processes share, and a way to deal them out in their order on disk.

use crate::Block;
use crate::layout::visibility_map::bits;
use std::sync::atomic::{AtomicU32, Ordering::*};

/// Long enough for read-ahead, and short enough that nobody waits long for the last one.
const LARGEST_HAND: u32 = 256;

#[derive(Clone, Copy)]
pub struct BlockSet<'a>(pub &'a [AtomicU32]);

impl<'a> BlockSet<'a> {
    pub fn clear(self) {
        self.0.iter().for_each(|word| word.store(0, Relaxed));
    }

    /// Whether it is new to the set. `None` if the set has no room for so high a block.
    pub fn insert(self, block: Block) -> Option<bool> {
        let bit = 1 << (block % 32);
        Some(self.0.get(block as usize / 32)?.fetch_or(bit, Relaxed) & bit == 0)
    }

    pub fn contains(self, block: Block) -> bool {
        let word = self.0.get(block as usize / 32);
        word.is_some_and(|word| word.load(Relaxed) >> (block % 32) & 1 == 1)
    }

    pub fn from(self, first: Block) -> impl Iterator<Item = Block> + 'a {
        let words = self.0.iter().enumerate().skip(first as usize / 32);
        words
            .flat_map(|(at, word)| bits(word.load(Relaxed)).map(move |bit| at as Block * 32 + bit))
            .filter(move |&block| block >= first)
    }
}

/// Nobody adds a block once the dealing has begun.
#[derive(Default)]
pub struct Dealer {
    next: AtomicU32,
    undone: AtomicU32,
}

impl Dealer {
    pub fn reset(&self, set: BlockSet) {
        set.clear();
        self.next.store(0, Relaxed);
        self.undone.store(0, Relaxed);
    }

    /// False if the set has no room for it.
    pub fn add(&self, set: BlockSet, block: Block) -> bool {
        let is_new = set.insert(block);
        self.undone.fetch_add(u32::from(is_new == Some(true)), Relaxed);
        is_new.is_some()
    }

    /// Hands shrink toward the end, so that a few large tasks are spread among the participants.
    pub fn deal(&self, set: BlockSet, participants: u32) -> Option<Vec<Block>> {
        loop {
            let size = (self.undone.load(Relaxed) / (4 * participants - 3)).clamp(1, LARGEST_HAND);
            let first = self.next.load(Relaxed);
            let hand = Vec::from_iter(set.from(first).take(size as usize));
            if self.next.compare_exchange(first, hand.last()? + 1, Relaxed, Relaxed).is_ok() {
                return Some(hand);
            }
        }
    }

    pub fn finish(&self, hand: &[Block]) {
        self.undone.fetch_sub(hand.len() as u32, SeqCst);
    }

    /// Whoever hears yes sees all that the participants wrote before they finished.
    pub fn is_done(&self) -> bool {
        self.undone.load(SeqCst) == 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use std::collections::BTreeSet;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn every_block_that_fits_is_dealt_once(
            blocks in prop::collection::vec(0u32..700, 0..600),
            participants in 1u32..9,
        ) {
            let words: Vec<_> = (0..20).map(|_| AtomicU32::new(u32::MAX)).collect();
            let (set, dealer, mut dealt) = (BlockSet(&words), Dealer::default(), Vec::new());
            dealer.reset(set);
            for &block in &blocks {
                prop_assert_eq!((dealer.add(set, block), set.contains(block)), (block < 640, block < 640));
            }
            while let Some(hand) = dealer.deal(set, participants) {
                prop_assert!(!dealer.is_done());
                dealer.finish(&hand);
                dealt.extend(hand);
            }
            prop_assert!(dealer.is_done());
            prop_assert!(dealt.iter().eq(BTreeSet::from_iter(blocks).range(..640)));
        }
    }
}
