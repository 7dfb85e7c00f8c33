//! Heap TIDs and block numbers, as GIN stores them.

use crate::Block;
use crate::layout::offsets::Offset;
use crate::layout::page::u16_at;

pub(super) const OFFSET_BITS: u32 = 11;

/// A block and an offset, as the number that the gaps count in.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Tid(pub(super) u64);

impl Tid {
    pub const MAX: Self = Self(u64::MAX);

    pub fn new(block: Block, offset: Offset) -> Self {
        Self((u64::from(block) << OFFSET_BITS) + u64::from(offset))
    }

    pub(super) fn at(bytes: &[u8], at: usize) -> Self {
        Self::new(block_at(bytes, at), u16_at(bytes, at + 4))
    }

    pub(super) fn block(self) -> Block {
        (self.0 >> OFFSET_BITS) as Block
    }

    pub(super) fn offset(self) -> Offset {
        (self.0 % (1 << OFFSET_BITS)) as Offset
    }
}

pub(super) fn block_at(bytes: &[u8], at: usize) -> Block {
    u32::from(u16_at(bytes, at)) << 16 | u32::from(u16_at(bytes, at + 2))
}
