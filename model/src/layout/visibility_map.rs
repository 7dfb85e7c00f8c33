//! The visibility map, a word at a time.

use super::page::{HEADER_SIZE, PAGE_SIZE};
use crate::Block;
use std::ops::Range;

/// One word of the map covers a group of this many blocks.
pub const GROUP_BLOCKS: u32 = 32;
pub const WORDS_PER_PAGE: usize = (PAGE_SIZE - HEADER_SIZE) / 8;
pub const BLOCKS_PER_PAGE: u32 = WORDS_PER_PAGE as u32 * GROUP_BLOCKS;

/// Consecutive groups with the same bits. Bit `n` of a mask is block `n` of each group.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stretch {
    pub group: u32,
    pub groups: u32,
    /// The blocks that lie inside the range being read. The other masks are within it.
    pub present: u32,
    pub visible: u32,
    /// Frozen counts only together with visible.
    pub frozen: u32,
}

/// Where a vacuum may have recorded free space, and have stopped before it made that findable. It has
/// either left such a page without its bit, or has set the bit and so changed that page of this map.
#[derive(Default)]
pub struct Doubts(Vec<Range<u32>>);

impl Doubts {
    /// `is_changed` is about the stretch's page of the map. Stretches come in order.
    pub fn add(&mut self, stretch: Stretch, is_changed: bool) {
        if is_changed || stretch.visible != stretch.present {
            let page = stretch.group / WORDS_PER_PAGE as u32;
            match self.0.last_mut().filter(|pages| pages.end >= page) {
                Some(pages) => pages.end = page + 1,
                None => self.0.push(page..page + 1),
            }
        }
    }

    pub fn up_to(self, end: Block) -> Vec<Range<Block>> {
        let block = |page: u32| page.saturating_mul(BLOCKS_PER_PAGE).min(end);
        self.0.into_iter().map(|pages| block(pages.start)..block(pages.end)).collect()
    }
}

/// Cuts `words`, which start at `first_group`, into stretches over the blocks `start..end`.
pub fn stretches(
    words: &[u64],
    first_group: u32,
    (start, end): (Block, Block),
    each: &mut impl FnMut(Stretch),
) {
    if start >= end {
        return;
    }
    let (first, last) = (start / GROUP_BLOCKS, (end - 1) / GROUP_BLOCKS);
    let stop = (last + 1).min(first_group + words.len() as u32);
    let mut group = first.max(first_group);
    while group < stop {
        let rest = &words[(group - first_group) as usize..(stop.min(last) - first_group) as usize];
        let word = words[(group - first_group) as usize];
        let groups = if group == first || group == last { 1 } else { repeats(rest) };
        let mut present = u32::MAX;
        if group == first {
            present &= u32::MAX << (start % GROUP_BLOCKS);
        }
        if group == last {
            present &= u32::MAX >> (GROUP_BLOCKS - 1 - (end - 1) % GROUP_BLOCKS);
        }
        let visible = even_bits(word) & present;
        each(Stretch { group, groups, present, visible, frozen: even_bits(word >> 1) & visible });
        group += groups;
    }
}

/// How many words equal the first. Whole blocks are compared without branching, so that a
/// frozen table goes by at memory speed.
fn repeats(words: &[u64]) -> u32 {
    const AT_ONCE: usize = 16;
    let first = words[0];
    if words.get(1) != Some(&first) {
        return 1;
    }
    let same = |block: &&[u64; AT_ONCE]| block.iter().fold(0, |d, word| d | word ^ first) == 0;
    let coarse = words.as_chunks().0.iter().take_while(same).count() * AT_ONCE;
    (coarse + words[coarse..].iter().take_while(|&&word| word == first).count()) as u32
}

/// Packs bits 0, 2, 4, ... of a word.
fn even_bits(word: u64) -> u32 {
    let mut bits = word & 0x5555_5555_5555_5555;
    bits = (bits | bits >> 1) & 0x3333_3333_3333_3333;
    bits = (bits | bits >> 2) & 0x0f0f_0f0f_0f0f_0f0f;
    bits = (bits | bits >> 4) & 0x00ff_00ff_00ff_00ff;
    bits = (bits | bits >> 8) & 0x0000_ffff_0000_ffff;
    (bits | bits >> 16) as u32
}

/// The positions of a mask's set bits, lowest first.
pub fn bits(mut mask: u32) -> impl Iterator<Item = u32> {
    std::iter::from_fn(move || {
        let bit = (mask != 0).then(|| mask.trailing_zeros())?;
        mask &= mask - 1;
        Some(bit)
    })
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    pub pages: u32,
    /// Includes the frozen pages.
    pub visible: u32,
    pub frozen: u32,
}

impl Counts {
    pub fn add(&mut self, stretch: Stretch) {
        self.pages += stretch.present.count_ones() * stretch.groups;
        self.visible += stretch.visible.count_ones() * stretch.groups;
        self.frozen += stretch.frozen.count_ones() * stretch.groups;
    }
}

#[cfg(test)]
pub mod tests {
    use super::*;
    use proptest::prelude::*;

    /// Two bits for each block, in runs of every length.
    pub fn map_bits() -> impl Strategy<Value = Vec<u8>> {
        let run = (0u8..4, prop_oneof![1usize..4, 28usize..36, 1usize..900]);
        prop::collection::vec(run, 0..12)
            .prop_map(|runs| runs.into_iter().flat_map(|(bits, n)| vec![bits; n]).collect())
    }

    /// Reads `start..end` of a map whose pages hold 40 words each.
    pub fn read(map: &[u8], range: (Block, Block), mut each: impl FnMut(Stretch)) {
        let pack = |group: &[u8]| group.iter().rev().fold(0, |w, &bits| w << 2 | u64::from(bits));
        let words: Vec<u64> = map.chunks(32).map(pack).collect();
        for (page, words) in (0..).zip(words.chunks(40)) {
            stretches(words, page * 40, range, &mut each);
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn stretches_spell_out_the_map(map in map_bits(), a in 0u32..3000, b in 0u32..6000) {
            let (start, end) = (a, b.min(map.len() as u32));
            let mut seen = Vec::new();
            read(&map, (start, end), |s| {
                for group in s.group..s.group + s.groups {
                    let state = |bit| (s.visible >> bit & 1 == 1, s.frozen >> bit & 1 == 1);
                    seen.extend(bits(s.present).map(|bit| (group * 32 + bit, state(bit))));
                }
            });
            let state = |block: u32| (map[block as usize] & 1 == 1, map[block as usize] == 3);
            prop_assert_eq!(seen, (start..end).map(|b| (b, state(b))).collect::<Vec<_>>());
        }
    }
}
