//! What a page of a GIN index is, and where it leads. Only the format of 9.4 and later is read.

use super::tid::{Tid, block_at};
use crate::Block;
use crate::layout::page::{HEADER_SIZE, LOWER_AT, Malformed, PAGE_SIZE, Page, u16_at, u32_at};

pub const ROOT: Block = 1;
pub const SPECIAL_SIZE: usize = 8;
pub const SPECIAL_AT: usize = PAGE_SIZE - SPECIAL_SIZE;
pub const RIGHT_AT: usize = 0;
pub const COUNT_AT: usize = 4;
pub const FLAGS_AT: usize = 6;
/// A posting page's content comes after its bound.
pub const CONTENT_AT: usize = HEADER_SIZE + 8;
pub const DOWNLINK_SIZE: usize = 10;

pub const DATA: u16 = 1;
pub const LEAF: u16 = 2;
pub const DELETED: u16 = 4;
pub const META: u16 = 8;
pub const LIST: u16 = 16;
pub const INCOMPLETE_SPLIT: u16 = 64;
pub const COMPRESSED: u16 = 128;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    EntryParent,
    EntryLeaf,
    PostingParent,
    PostingLeaf,
    /// It is in no tree: new, deleted, the metapage, or of the pending list.
    Other,
}

#[derive(Clone, Copy)]
pub struct GinPage<'a>(pub Page<'a>);

impl<'a> GinPage<'a> {
    pub fn has_flag(self, flags: u16) -> bool {
        u16_at(self.0.0, SPECIAL_AT + FLAGS_AT) & flags != 0
    }

    pub fn kind(self) -> Kind {
        match (self.has_flag(DATA), self.has_flag(LEAF)) {
            _ if self.0.is_new() || self.has_flag(DELETED | META | LIST) => Kind::Other,
            (false, false) => Kind::EntryParent,
            (false, true) => Kind::EntryLeaf,
            (true, false) => Kind::PostingParent,
            (true, true) => Kind::PostingLeaf,
        }
    }

    pub fn right(self) -> Option<Block> {
        Some(u32_at(self.0.0, SPECIAL_AT + RIGHT_AT)).filter(|&block| block != Block::MAX)
    }

    /// No TID on this posting page, or to its left, is higher.
    pub fn bound(self) -> Tid {
        self.right().map_or(Tid::MAX, |_| Tid::at(self.0.0, HEADER_SIZE))
    }

    pub fn entry_children(self) -> Result<Vec<Block>, Malformed> {
        if self.0.item_count() == 0 {
            return Err(Malformed("a parent has no downlink"));
        }
        self.0.items().map(|(_, item)| Ok(block_at(self.0.head::<4>(item)?, 0))).collect()
    }

    /// Each child of a posting page, with its highest TID. That of the last one means nothing.
    pub fn downlinks(self) -> Result<Vec<(Block, Tid)>, Malformed> {
        let count = usize::from(u16_at(self.0.0, SPECIAL_AT + COUNT_AT));
        let items = self.content_to(CONTENT_AT + count * DOWNLINK_SIZE)?;
        Ok(items.chunks(DOWNLINK_SIZE).map(|it| (block_at(it, 0), Tid::at(it, 4))).collect())
    }

    /// The lists of a posting leaf, one after the other.
    pub fn lists(self) -> Result<&'a [u8], Malformed> {
        if !self.has_flag(COMPRESSED) {
            return Err(Malformed("a posting leaf is not compressed"));
        }
        self.content_to(u16_at(self.0.0, LOWER_AT).into())
    }

    /// Whether it is a posting page without a TID or a child.
    pub fn is_empty(self) -> bool {
        match self.kind() {
            Kind::PostingLeaf => self.lists() == Ok(&[]),
            kind => kind == Kind::PostingParent && u16_at(self.0.0, SPECIAL_AT + COUNT_AT) == 0,
        }
    }

    fn content_to(self, end: usize) -> Result<&'a [u8], Malformed> {
        (self.0.0[..SPECIAL_AT].get(CONTENT_AT..end))
            .ok_or(Malformed("the content of a posting page does not fit on it"))
    }
}
