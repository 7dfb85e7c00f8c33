//! Reads a B-tree page and finds its dead entries. `pg::layout` checks the numbers.

use super::dead_set::{DeadPage, DeadSet};
use super::offsets::{Offset, Offsets, SLOTS};
use super::page::{HEADER_SIZE, Item, Malformed, PAGE_SIZE, Page, u16_at, u32_at};
use crate::Block;

pub const SPECIAL_SIZE: usize = 16;
pub const NEXT_AT: usize = 4;
pub const FLAGS_AT: usize = 12;
pub const CYCLE_AT: usize = 14;

pub const LEAF: u16 = 0x1;
pub const DELETED: u16 = 0x4;
pub const HALF_DEAD: u16 = 0x10;
pub const SPLIT_END: u16 = 0x20;
pub const HAS_FULL_XID: u16 = 0x100;

pub const ALT_TID: u16 = 0x2000;
pub const IS_POSTING: u16 = 0x2000;
pub const POSTING_COUNT: u16 = 0x0fff;
pub const MAX_ENTRIES: usize = 408;
pub(super) const TID_SIZE: usize = 6;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// Never initialised.
    Zero,
    /// With the 64-bit XID after which it can be reused, unless it is from before 14.
    Deleted(Option<u64>),
    HalfDead,
    Leaf,
    Internal,
}

#[derive(Clone, Copy)]
pub struct BtreePage<'a>(pub Page<'a>);

impl BtreePage<'_> {
    fn special(&self) -> &[u8] {
        &self.0.0[PAGE_SIZE - SPECIAL_SIZE..]
    }

    fn has(self, flag: u16) -> bool {
        u16_at(self.special(), FLAGS_AT) & flag != 0
    }

    pub fn right_sibling(self) -> Option<Block> {
        Some(u32_at(self.special(), NEXT_AT)).filter(|&block| block != 0)
    }

    /// All but the rightmost page start with a high key, which points to no row.
    pub(super) fn high_keys(self) -> usize {
        usize::from(self.right_sibling().is_some())
    }

    pub fn kind(self) -> Kind {
        if self.0.is_new() {
            Kind::Zero
        } else if self.has(DELETED) {
            let safe_xid = self.0.0[HEADER_SIZE..].first_chunk().map(|b| u64::from_ne_bytes(*b));
            Kind::Deleted(safe_xid.filter(|_| self.has(HAS_FULL_XID)))
        } else if self.has(HALF_DEAD) {
            Kind::HalfDead
        } else if self.has(LEAF) {
            Kind::Leaf
        } else {
            Kind::Internal
        }
    }

    pub fn is_empty(self) -> bool {
        self.0.item_count() <= self.high_keys()
    }

    /// The heap block of each TID on a leaf.
    pub fn heap_blocks(self) -> Result<Vec<Block>, Malformed> {
        let mut blocks = Vec::new();
        for (_, item) in self.0.items().skip(self.high_keys()) {
            let head: &[u8; 8] = self.0.head(item)?;
            match u16_at(head, TID_SIZE) & ALT_TID {
                0 => blocks.push(block_of(head)),
                _ => {
                    blocks.extend(posting_list(self.0, item, head)?.iter().map(|tid| block_of(tid)))
                }
            }
        }
        Ok(blocks)
    }

    pub fn was_split_in(self, cycle: u16) -> bool {
        u16_at(self.special(), CYCLE_AT) == cycle
    }

    /// The page to which a split during `cycle` may have moved some of this page's entries.
    pub fn split_off(self, cycle: u16) -> Option<Block> {
        self.right_sibling().filter(|_| self.was_split_in(cycle) && !self.has(SPLIT_END))
    }
}

/// A posting list that loses some of its TIDs: `Deletions::positions[start..start + count]`.
pub struct Thinned {
    pub offset: Offset,
    pub start: usize,
    pub count: usize,
}

/// What to delete from one leaf. Made once and reused.
#[derive(Default)]
pub struct Deletions {
    /// Entries all of whose TIDs are dead.
    pub whole: Offsets,
    pub thinned: Vec<Thinned>,
    pub positions: Vec<u16>,
    pub dead_tids: u32,
    pub live_tids: u32,
    /// The leaf's posting lists: each one's offset and length, and all their TIDs' answers.
    lists: Vec<(Offset, usize)>,
    answers: Vec<bool>,
}

/// Looks TIDs up. Neighbouring entries often point to one heap page, which is then found once.
struct Lookup<'a> {
    dead: DeadSet<'a>,
    block: Block,
    page: DeadPage<'a>,
}

impl Lookup<'_> {
    #[inline(always)]
    fn is_dead(&mut self, tid: &[u8]) -> bool {
        let block = block_of(tid);
        if block != self.block {
            (self.block, self.page) = (block, self.dead.page(block));
        }
        self.page.contains(u16_at(tid, 4))
    }
}

/// A TID stores the high half of its block number first.
#[inline(always)]
pub(crate) fn block_of(tid: &[u8]) -> Block {
    u32_at(tid, 0).rotate_left(16)
}

impl Deletions {
    /// All lookups come first, and nothing waits for their answers, so their cache misses overlap.
    pub fn find(&mut self, leaf: BtreePage, dead: DeadSet) -> Result<(), Malformed> {
        let page = leaf.0;
        if page.item_count() > MAX_ENTRIES {
            return Err(Malformed("it has too many line pointers"));
        }
        self.lists.clear();
        self.answers.clear();
        let mut lookup = Lookup { dead, block: 0, page: dead.page(0) };
        let mut gone = [false; SLOTS];
        for (offset, item) in page.items().skip(leaf.high_keys()) {
            let head: &[u8; 8] = page.head(item)?;
            if u16_at(head, TID_SIZE) & ALT_TID == 0 {
                gone[usize::from(offset) % SLOTS] = lookup.is_dead(head);
            } else {
                let tids = posting_list(page, item, head)?;
                self.lists.push((offset, tids.len()));
                self.answers.extend(tids.iter().map(|tid| lookup.is_dead(tid)));
            }
        }

        let gone = &mut gone[..=page.item_count()];
        let count = |answers: &[bool]| answers.iter().map(|&dead| u32::from(dead)).sum::<u32>();
        let singles = page.item_count().saturating_sub(leaf.high_keys()) - self.lists.len();
        self.dead_tids = count(gone) + count(&self.answers);
        self.live_tids = (singles + self.answers.len()) as u32 - self.dead_tids;
        self.whole.clear();
        self.thinned.clear();
        if self.dead_tids > 0 {
            self.sort_lists(gone);
            self.whole.select(0, gone.iter().copied());
        }
        Ok(())
    }

    /// The most entries side by side that die whole.
    pub fn longest_run(&self) -> u32 {
        self.whole.chunk_by(|a, b| a + 1 == *b).map(<[_]>::len).max().unwrap_or(0) as u32
    }

    /// Marks the posting lists that die whole as `gone`, and describes those that are thinned.
    fn sort_lists(&mut self, gone: &mut [bool]) {
        self.positions.resize(self.answers.len(), 0);
        let (mut answers, mut start) = (&self.answers[..], 0);
        for &(offset, length) in &self.lists {
            let mut count = 0;
            for (position, &dead) in (0..).zip(answers.split_off(..length).unwrap_or_default()) {
                self.positions[start + count] = position;
                count += usize::from(dead);
            }
            gone[usize::from(offset)] = count == length;
            if (1..length).contains(&count) {
                self.thinned.push(Thinned { offset, start, count });
                start += count;
            }
        }
    }
}

/// The entry's own TID holds the position and the length of its list.
pub(crate) fn posting_list<'a>(
    page: Page<'a>,
    item: Item,
    head: &[u8],
) -> Result<&'a [[u8; TID_SIZE]], Malformed> {
    let (position, length) = (block_of(head) as usize, u16_at(head, 4));
    (page.0.get(item.position() + position..))
        .and_then(|rest| rest.as_chunks().0.get(..usize::from(length & POSTING_COUNT)))
        .filter(|tids| length & IS_POSTING != 0 && !tids.is_empty())
        .ok_or(Malformed("a leaf entry is neither a TID nor a posting list"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::layout::dead_set::Extent;
    use crate::layout::page::Builder;
    use proptest::prelude::*;
    use std::sync::atomic::AtomicU32;

    fn entry(tids: &[(u16, u16)]) -> Vec<u8> {
        let words: Vec<u16> = match tids {
            [(block, offset)] => vec![0, *block, *offset, 8],
            _ => [0, 8, IS_POSTING | tids.len() as u16, ALT_TID]
                .into_iter()
                .chain(tids.iter().flat_map(|&(block, offset)| [0, block, offset]))
                .collect(),
        };
        words.into_iter().flat_map(u16::to_ne_bytes).collect()
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn it_deletes_the_dead_tids_and_never_the_high_key(
            entries in prop::collection::vec(prop::collection::vec((0u16..3, 1u16..4), 1..5), 1..90),
            rightmost: bool,
        ) {
            let memory: Vec<_> = (0..4000).map(|_| AtomicU32::new(0)).collect();
            let set = DeadSet::create(&memory, Extent::new(0, 9));
            let mut writer = set.writer(2).unwrap();
            (0..2).for_each(|block| writer.add(block, &[1, 3]));
            writer.finish();
            let mut special = [0; SPECIAL_SIZE];
            special[NEXT_AT] = u8::from(!rightmost);
            let mut page = Builder::new(&special);
            entries.iter().for_each(|tids| page.tuple(&entry(tids)));

            let mut found = Deletions::default();
            found.find(BtreePage(Page(&page.bytes)), set).unwrap();
            for (offset, tids) in (1..).zip(&entries) {
                let is_dead = |(b, o): (u16, u16)| b < 2 && o != 2 && (rightmost || offset > 1);
                let dead: Vec<u16> =
                    (0..).zip(tids).filter(|(_, t)| is_dead(**t)).map(|t| t.0).collect();
                let thinned = found.thinned.iter().find(|thinned| thinned.offset == offset);
                let positions = thinned.map_or(&[][..], |t| &found.positions[t.start..][..t.count]);
                let whole = dead.len() == tids.len();
                prop_assert_eq!(found.whole.contains(&offset), whole);
                prop_assert_eq!(positions, if whole { &[][..] } else { &dead[..] });
            }
        }
    }
}
