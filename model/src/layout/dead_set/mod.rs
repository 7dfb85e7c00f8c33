//! The LP_DEAD items of one round, as a bitmap in one array of words that processes share.
//!
//! ```text
//! header | directory: a word per region | nodes and records, appended as items are found
//! node:    a word per group of the region, leading to its record
//! record:  pages present | words per page | a bitmap of offsets for each page present
//! ```
//!
//! Links are indexes into the array, and 0 means none, so the array can be copied to a larger
//! one. A group has one writer, and the gate between the steps orders the scan's writes before the
//! lookups, so most accesses are relaxed. A node is the exception: one writer zeroes it and others
//! read it during the same scan, so its link is released and acquired.

pub mod tally;

use super::offsets::{MAX_HEAP_ITEMS, Offset, Offsets};
use super::visibility_map::{GROUP_BLOCKS, bits};
use crate::Block;
use std::ops::Range;
use std::sync::atomic::{AtomicU32, Ordering::*};

pub const REGION_GROUPS: u32 = 1024;
const REGION_BLOCKS: u32 = REGION_GROUPS * GROUP_BLOCKS;
const PAGE_WORDS: usize = MAX_HEAP_ITEMS / 32 + 1;
const RECORD_HEADER: usize = 2;

const USED: usize = 0;
/// Words in use plus the words that reservations still hold.
const PROMISED: usize = 1;
const FIRST_REGION: usize = 2;
const REGIONS: usize = 3;
/// How often the words have been made an empty set.
const GENERATION: usize = 4;
const DIRECTORY: usize = 5;

/// The blocks that a set can hold.
#[derive(Clone, Copy, Debug)]
pub struct Extent {
    first_region: u32,
    regions: u32,
}

impl Extent {
    pub fn new(first: Block, last: Block) -> Self {
        let first_region = first / REGION_BLOCKS;
        Self { first_region, regions: last / REGION_BLOCKS - first_region + 1 }
    }

    pub fn empty_words(self) -> usize {
        DIRECTORY + self.regions as usize
    }
}

/// The most words that `pages` pages of one region can take.
pub fn worst_case(pages: u32) -> usize {
    REGION_GROUPS as usize + pages as usize * (PAGE_WORDS + RECORD_HEADER)
}

/// The sizes, in words, that a set grows through. Two neighbours exist at once while the set is
/// copied, so together they fit the budget. The first holds `minimum` even if the budget does not.
pub fn sizes(budget: usize, minimum: usize) -> Vec<usize> {
    const GROWTH: usize = 4;
    let budget = budget.min(u32::MAX as usize);
    let largest = budget / (GROWTH + 1) * GROWTH;
    let mut sizes: Vec<usize> = std::iter::successors(Some(largest), |size| Some(size / GROWTH))
        .take_while(|&size| size >= minimum.max(1))
        .collect();
    sizes.reverse();
    if sizes.len() < 2 { vec![budget.max(minimum)] } else { sizes }
}

#[derive(Clone, Copy)]
pub struct DeadSet<'a> {
    words: &'a [AtomicU32],
    directory: &'a [AtomicU32],
    first_region: u32,
}

impl<'a> DeadSet<'a> {
    /// Makes `words` an empty set.
    pub fn create(words: &'a [AtomicU32], extent: Extent) -> Self {
        let (used, generation) = (extent.empty_words(), words[GENERATION].load(Relaxed));
        words[..used].iter().for_each(|word| word.store(0, Relaxed));
        words[GENERATION].store(generation.wrapping_add(1), Relaxed);
        words[USED].store(used as u32, Relaxed);
        words[PROMISED].store(used as u32, Relaxed);
        words[FIRST_REGION].store(extent.first_region, Relaxed);
        words[REGIONS].store(extent.regions, Relaxed);
        Self::open(words)
    }

    pub fn open(words: &'a [AtomicU32]) -> Self {
        let directory = &words[DIRECTORY..][..words[REGIONS].load(Relaxed) as usize];
        Self { words, directory, first_region: words[FIRST_REGION].load(Relaxed) }
    }

    pub fn copy_to(self, larger: &[AtomicU32]) {
        let used = self.load(USED) as usize;
        (self.words[..used].iter().zip(&larger[..used]))
            .for_each(|(from, to)| to.store(from.load(Relaxed), Relaxed));
    }

    /// Changes when items are added and when the set is emptied, but not when it is copied.
    pub fn version(self) -> u64 {
        u64::from(self.load(GENERATION)) << 32 | u64::from(self.load(USED))
    }

    pub fn bytes_used(self) -> usize {
        self.load(USED) as usize * 4
    }

    #[inline(always)]
    fn load(self, index: usize) -> u32 {
        self.words[index].load(Relaxed)
    }

    #[inline(always)]
    fn record(self, group: u32) -> Option<usize> {
        let region = (group / REGION_GROUPS).wrapping_sub(self.first_region);
        let node = self.directory.get(region as usize)?.load(Acquire);
        if node == 0 {
            return None;
        }
        let record = self.load((node + group % REGION_GROUPS) as usize);
        (record != 0).then_some(record as usize)
    }

    /// Where the bitmap of a page's dead offsets is among the words.
    #[inline(always)]
    fn bitmap(self, block: Block) -> Range<usize> {
        let Some(record) = self.record(block / GROUP_BLOCKS) else { return 0..0 };
        let (present, bit) = (self.load(record), 1 << (block % GROUP_BLOCKS));
        if present & bit == 0 {
            return 0..0;
        }
        let stride = self.load(record + 1) as usize;
        let start = record + RECORD_HEADER + (present & (bit - 1)).count_ones() as usize * stride;
        start..start + stride
    }

    /// The page's dead offsets. Any block may be asked for.
    #[inline(always)]
    pub fn page(self, block: Block) -> DeadPage<'a> {
        DeadPage(&self.words[self.bitmap(block)])
    }

    #[inline(always)]
    pub fn contains(self, block: Block, offset: Offset) -> bool {
        self.page(block).contains(offset)
    }

    /// The group's blocks that have dead items.
    pub fn blocks(self, group: u32) -> impl Iterator<Item = Block> {
        let present = self.record(group).map_or(0, |record| self.load(record));
        bits(present).map(move |bit| group * GROUP_BLOCKS + bit)
    }

    /// The first block with dead items, from this one on.
    pub fn next_block(self, from: Block) -> Option<Block> {
        let regions = (self.first_region..).zip(self.directory);
        let later = regions.skip((from / REGION_BLOCKS).saturating_sub(self.first_region) as usize);
        (later.filter(|(_, node)| node.load(Acquire) != 0))
            .flat_map(|(region, _)| {
                (region * REGION_GROUPS).max(from / GROUP_BLOCKS)..(region + 1) * REGION_GROUPS
            })
            .find_map(|group| self.blocks(group).find(|&block| block >= from))
    }

    /// Sets aside room for `pages` pages of one region. `None` means that the set is full.
    pub fn writer(self, pages: u32) -> Option<Writer<'a>> {
        let room = worst_case(pages) as u32;
        let fits = |promised: u32| {
            promised.checked_add(room).filter(|&total| total as usize <= self.words.len())
        };
        self.words[PROMISED].fetch_update(Relaxed, Relaxed, fits).ok()?;
        let bitmaps = [[0; PAGE_WORDS]; GROUP_BLOCKS as usize];
        Some(Writer { set: self, room, group: 0, present: 0, stride: 0, bitmaps })
    }
}

#[derive(Clone, Copy)]
pub struct DeadPage<'a>(&'a [AtomicU32]);

impl DeadPage<'_> {
    #[inline(always)]
    pub fn contains(self, offset: Offset) -> bool {
        let word = self.0.get(usize::from(offset / 32));
        word.is_some_and(|word| word.load(Relaxed) >> (offset % 32) & 1 == 1)
    }

    pub fn list(self, offsets: &mut Offsets) {
        offsets.clear();
        for (first, word) in (0..).step_by(32).zip(self.0) {
            bits(word.load(Relaxed)).for_each(|bit| offsets.push(first + bit as Offset));
        }
    }
}

/// Adds pages in block order. They reach the set a group at a time, and all by `finish`.
pub struct Writer<'a> {
    set: DeadSet<'a>,
    room: u32,
    group: u32,
    present: u32,
    stride: usize,
    bitmaps: [[u32; PAGE_WORDS]; GROUP_BLOCKS as usize],
}

impl Writer<'_> {
    /// Adding to a group that the set has already takes room for all of that group's pages.
    pub fn add(&mut self, block: Block, offsets: &[Offset]) {
        if self.present == 0 || block / GROUP_BLOCKS != self.group {
            self.flush();
            self.group = block / GROUP_BLOCKS;
            let mut known = Offsets::default();
            for earlier in self.set.blocks(self.group) {
                self.set.page(earlier).list(&mut known);
                self.note(earlier, &known);
            }
        }
        self.note(block, offsets);
    }

    fn note(&mut self, block: Block, offsets: &[Offset]) {
        let bitmap = &mut self.bitmaps[(block % GROUP_BLOCKS) as usize];
        for &offset in offsets {
            bitmap[usize::from(offset / 32)] |= 1 << (offset % 32);
        }
        if let Some(&highest) = offsets.iter().max() {
            self.stride = self.stride.max(usize::from(highest / 32) + 1);
            self.present |= 1 << (block % GROUP_BLOCKS);
        }
    }

    fn allocate(&mut self, words: usize) -> usize {
        self.room = self.room.checked_sub(words as u32).expect("the writer reserved enough");
        self.set.words[USED].fetch_add(words as u32, Relaxed) as usize
    }

    /// Two writers may both make a region's node. One of them is then wasted.
    fn node(&mut self) -> usize {
        let set = self.set;
        let link = &set.directory[(self.group / REGION_GROUPS - set.first_region) as usize];
        if link.load(Acquire) == 0 {
            let node = self.allocate(REGION_GROUPS as usize);
            set.words[node..][..REGION_GROUPS as usize].iter().for_each(|w| w.store(0, Relaxed));
            let _ = link.compare_exchange(0, node as u32, Release, Relaxed);
        }
        link.load(Acquire) as usize
    }

    fn flush(&mut self) {
        if self.present == 0 {
            return;
        }
        let (words, node) = (self.set.words, self.node());
        let record =
            self.allocate(RECORD_HEADER + self.present.count_ones() as usize * self.stride);
        words[record].store(self.present, Relaxed);
        words[record + 1].store(self.stride as u32, Relaxed);
        let slots = words[record + RECORD_HEADER..].chunks_exact(self.stride);
        for (bit, slot) in bits(self.present).zip(slots) {
            let bitmap = std::mem::take(&mut self.bitmaps[bit as usize]);
            slot.iter().zip(bitmap).for_each(|(word, value)| word.store(value, Relaxed));
        }
        words[node + (self.group % REGION_GROUPS) as usize].store(record as u32, Relaxed);
        (self.present, self.stride) = (0, 0);
    }

    pub fn finish(mut self) {
        self.flush();
        self.set.words[PROMISED].fetch_sub(self.room, Relaxed);
    }
}

#[cfg(test)]
mod tests;
