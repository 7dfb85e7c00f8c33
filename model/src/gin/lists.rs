//! Takes dead TIDs out of a leaf's compressed lists. It only plans: the page stays as it is.
//!
//! A list is its first TID, a count of bytes, and then the gaps between TIDs in base 128.

use super::page::{GinPage, SPECIAL_AT};
use super::tid::{OFFSET_BITS, Tid, block_at};
use crate::Block;
use crate::layout::dead_set::DeadSet;
use crate::layout::page::{
    Bytes, HEADER_SIZE, ITEM_SIZE, Item, Malformed, PAGE_SIZE, UPPER_AT, u16_at,
};

pub const LIST_HEADER: usize = 8;
const MOST_GAP_BYTES: u32 = 7;

/// An entry's header has a count of TIDs where others have an offset. This one leads to a tree.
const HAS_TREE: u16 = 0xffff;
const IS_COMPRESSED: u32 = 1 << 31;
const ENTRY_HEADER: usize = 8;
const SIZE_MASK: u16 = crate::layout::btree_entries::SIZE_MASK as _;

/// What a WAL record can say of a list.
pub const DROP_LIST: u8 = 1;
pub const REPLACE_LIST: u8 = 3;

const OVERRUN: Malformed = Malformed("a list of TIDs is longer than its place");

/// Appends the list of these TIDs, of which there is at least one.
pub(super) fn encode(tids: &[Tid], out: &mut Vec<u8>) {
    let (start, block) = (out.len(), tids[0].block());
    let header = [(block >> 16) as u16, block as u16, tids[0].offset(), 0];
    out.extend_from_slice(header.map(u16::to_ne_bytes).as_flattened());
    for pair in tids.windows(2) {
        let mut gap = pair[1].0 - pair[0].0;
        while gap >= 0x80 {
            out.push(gap as u8 | 0x80);
            gap >>= 7;
        }
        out.push(gap as u8);
    }
    let length = out.len() - start - LIST_HEADER;
    put_u16(out, start + LIST_HEADER - 2, length as u16);
    out.resize(out.len() + length % 2, 0);
}

fn put_u16(bytes: &mut [u8], at: usize, value: u16) {
    bytes[at..at + 2].copy_from_slice(&value.to_ne_bytes());
}

/// Its memory is reused from leaf to leaf.
pub struct Sieve<'a> {
    dead: DeadSet<'a>,
    kept: Vec<Tid>,
    content: Vec<u8>,
    record: Vec<u8>,
    page: Box<Bytes>,
    run: u32,
    pub removed: u64,
    /// The most dead TIDs that lay side by side.
    pub longest_run: u32,
}

/// What a posting leaf becomes.
pub struct Thinned<'s> {
    pub lists: &'s [u8],
    /// The data of its WAL record. `None` if the leaf has more lists than a record can number.
    pub record: Option<&'s [u8]>,
}

impl<'a> Sieve<'a> {
    pub fn new(dead: DeadSet<'a>) -> Self {
        let (kept, content, record, run, removed, longest_run) = Default::default();
        let page = Box::new([0; PAGE_SIZE]);
        Self { dead, kept, content, record, page, run, removed, longest_run }
    }

    /// Keeps the live TIDs of the first list in `bytes`. Returns its size, and if any TID was dead.
    fn sift(&mut self, bytes: &[u8]) -> Result<(usize, bool), Malformed> {
        let (header, rest) = bytes.split_at_checked(LIST_HEADER).ok_or(OVERRUN)?;
        let length = usize::from(u16_at(header, LIST_HEADER - 2));
        let mut gaps = rest.get(..length.next_multiple_of(2)).ok_or(OVERRUN)?[..length].iter();
        let (mut tid, before) = (Tid::at(header, 0), self.removed);
        let mut page = (tid.block(), self.dead.page(tid.block()));
        self.kept.clear();
        loop {
            if tid.block() != page.0 {
                page = (tid.block(), self.dead.page(tid.block()));
            }
            if page.1.contains(tid.offset()) {
                (self.removed, self.run) = (self.removed + 1, self.run.saturating_add(1));
                self.longest_run = self.longest_run.max(self.run);
            } else {
                self.run = 0;
                self.kept.push(tid);
            }
            let Some(&first) = gaps.next() else { break };
            let (mut byte, mut shift) = (first, 7);
            tid.0 += u64::from(first & 0x7f);
            while byte >= 0x80 {
                byte = *gaps.next().filter(|_| shift < 7 * MOST_GAP_BYTES).ok_or(OVERRUN)?;
                tid.0 += u64::from(byte & 0x7f) << shift;
                shift += 7;
            }
        }
        if tid.0 >> (Block::BITS + OFFSET_BITS) != 0 {
            return Err(Malformed("a list leads beyond the last TID"));
        }
        Ok((LIST_HEADER + length.next_multiple_of(2), self.removed > before))
    }

    /// `None` if no TID is dead. Lists only shrink: a sum of gaps needs no more bytes than its parts.
    pub fn posting_leaf(&mut self, leaf: GinPage) -> Result<Option<Thinned<'_>>, Malformed> {
        let (mut rest, mut number, mut changes, mut is_numbered) = (leaf.lists()?, 0, 0, true);
        self.content.clear();
        self.record.clear();
        self.record.extend([0; 2]);
        while !rest.is_empty() {
            let ((size, has_dead), start) = (self.sift(rest)?, self.content.len());
            if !has_dead {
                self.content.extend_from_slice(&rest[..size]);
            } else if self.kept.is_empty() {
                self.record.extend([number as u8, DROP_LIST]);
            } else {
                encode(&self.kept, &mut self.content);
                self.record.extend([number as u8, REPLACE_LIST]);
                self.record.extend_from_slice(&self.content[start..]);
            }
            is_numbered &= !has_dead || number <= u16::from(u8::MAX);
            (rest, number, changes) = (&rest[size..], number + 1, changes + u16::from(has_dead));
        }
        put_u16(&mut self.record, 0, changes);
        let record = is_numbered.then_some(&self.record[..]);
        Ok((changes > 0).then_some(Thinned { lists: &self.content, record }))
    }

    /// The whole new page, or `None` if no TID is dead. An entry with no TID stays, as it may be the
    /// page's bound. The roots of the leaf's posting trees are added to `roots`.
    pub fn entry_leaf(
        &mut self,
        GinPage(leaf): GinPage,
        roots: &mut Vec<Block>,
    ) -> Result<Option<&Bytes>, Malformed> {
        let (lower, before) = (HEADER_SIZE + leaf.item_count() * ITEM_SIZE, self.removed);
        let mut upper = SPECIAL_AT;
        for (offset, item) in leaf.items() {
            let entry = (leaf.0.get(item.position()..item.position() + item.length()))
                .filter(|entry| entry.len() >= ENTRY_HEADER)
                .ok_or(Malformed("a line pointer leads outside the page"))?;
            let is_changed = match u16_at(entry, 4) {
                0 => false,
                HAS_TREE => {
                    roots.push(block_at(entry, 0));
                    false
                }
                _ => self.thin_entry(entry)?,
            };
            let entry = if is_changed { &self.content[..] } else { entry };
            upper = (upper.checked_sub(entry.len().next_multiple_of(8)))
                .filter(|&upper| upper >= lower)
                .ok_or(Malformed("its entries overlap"))?;
            self.page[upper..][..entry.len()].copy_from_slice(entry);
            let at = HEADER_SIZE + usize::from(offset - 1) * ITEM_SIZE;
            self.page[at..][..ITEM_SIZE].copy_from_slice(&Item::normal(upper, entry.len()));
        }
        if self.removed == before {
            return Ok(None);
        }
        self.page[..HEADER_SIZE].copy_from_slice(&leaf.0[..HEADER_SIZE]);
        self.page[lower..upper].fill(0);
        self.page[SPECIAL_AT..].copy_from_slice(&leaf.0[SPECIAL_AT..]);
        put_u16(&mut self.page[..], UPPER_AT, upper as u16);
        Ok(Some(&self.page))
    }

    /// If any TID is dead, `content` becomes the new entry. Its key is copied, and never decoded.
    fn thin_entry(&mut self, entry: &[u8]) -> Result<bool, Malformed> {
        let (key, list) = (block_at(entry, 0).checked_sub(IS_COMPRESSED))
            .and_then(|list_at| entry.split_at_checked(list_at as usize))
            .filter(|(key, _)| key.len() >= ENTRY_HEADER)
            .ok_or(Malformed("an entry has no compressed list"))?;
        if !self.sift(list)?.1 {
            return Ok(false);
        }
        self.content.clear();
        self.content.extend_from_slice(key);
        if !self.kept.is_empty() {
            encode(&self.kept, &mut self.content);
        }
        let size = self.content.len().next_multiple_of(8);
        self.content.resize(size, 0);
        put_u16(&mut self.content, 4, self.kept.len() as u16);
        put_u16(&mut self.content, 6, u16_at(key, 6) & !SIZE_MASK | size as u16);
        Ok(true)
    }
}
