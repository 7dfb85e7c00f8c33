//! The keys and links of a B-tree page, as far as they guide a search.

use super::btree_page::{ALT_TID, BtreePage, TID_SIZE, block_of, posting_list};
use super::offsets::Offset;
use super::page::{Item, Malformed, u16_at};
use crate::Block;

pub const SIZE_MASK: u16 = 0x1fff;
pub const HAS_NULLS: u16 = 0x8000;
pub const PIVOT_HAS_TID: u16 = 0x1000;
pub const KEY_BYTES: usize = 40;

/// A key's first bytes as they are stored, padded with zeroes. They tell only what keys share.
pub type Key = [u8; KEY_BYTES];

pub fn shared_bytes(a: &Key, b: &Key) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}

/// A leaf's first or last entry.
#[derive(Clone, Copy, Debug)]
pub struct End {
    pub key: Key,
    pub block: Block,
}

#[derive(Clone, Copy, Debug)]
pub struct Child {
    pub block: Block,
    /// A page's first child has no key of its own.
    pub low: Option<Key>,
}

impl<'a> BtreePage<'a> {
    fn entries(self) -> impl Iterator<Item = Item> + 'a {
        self.0.items().skip(self.high_keys()).map(|(_, item)| item)
    }

    /// `end` is where the key ends within the entry.
    fn key(self, item: Item, head: &[u8; 8], end: usize) -> Key {
        let start = if u16_at(head, TID_SIZE) & HAS_NULLS == 0 { 8 } else { 16 };
        let bytes = self.0.0.get(item.position() + start..item.position() + end).unwrap_or(&[]);
        std::array::from_fn(|at| bytes.get(at).copied().unwrap_or(0))
    }

    /// Of an internal page.
    pub fn children(self) -> Result<Vec<Child>, Malformed> {
        let child = |(at, item): (usize, Item)| {
            let head: &[u8; 8] = self.0.head(item)?;
            let size = usize::from(u16_at(head, TID_SIZE) & SIZE_MASK);
            let tid_bytes = if u16_at(head, 4) & PIVOT_HAS_TID == 0 { 0 } else { 8 };
            let low = (at > 0).then(|| self.key(item, head, size.saturating_sub(tid_bytes)));
            Ok(Child { block: block_of(head), low })
        };
        self.entries().enumerate().map(child).collect()
    }

    /// A leaf entry's TIDs, and where its key ends.
    #[inline(always)]
    fn tids(self, item: Item) -> Result<(&'a [[u8; TID_SIZE]], usize), Malformed> {
        let head: &[u8; 8] = self.0.head(item)?;
        Ok(match u16_at(head, TID_SIZE) {
            info if info & ALT_TID == 0 => (head.as_chunks().0, usize::from(info & SIZE_MASK)),
            _ => (posting_list(self.0, item, head)?, block_of(head) as usize),
        })
    }

    /// Calls `each` with every heap TID of a leaf, in order.
    pub fn each_tid(self, mut each: impl FnMut(Block, Offset)) -> Result<(), Malformed> {
        for item in self.entries() {
            self.tids(item)?.0.iter().for_each(|tid| each(block_of(tid), u16_at(tid, 4)));
        }
        Ok(())
    }

    /// Of a leaf. `None` if it is empty.
    pub fn ends(self) -> Result<Option<(End, End)>, Malformed> {
        let end = |item: Item, is_last: bool| {
            let (tids, key_end) = self.tids(item)?;
            let tid = &tids[if is_last { tids.len() - 1 } else { 0 }];
            Ok(End { key: self.key(item, self.0.head(item)?, key_end), block: block_of(tid) })
        };
        let last = self.0.item(self.0.item_count() as Offset);
        let Some((first, last)) = self.entries().next().zip(last) else {
            return Ok(None);
        };
        Ok(Some((end(first, false)?, end(last, true)?)))
    }
}
