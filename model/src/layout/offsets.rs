//! A list of line pointer numbers that never allocates.

use std::ops::Deref;

/// A line pointer's number on its page, from 1.
pub type Offset = u16;

/// The most line pointers that a heap page can have.
pub const MAX_HEAP_ITEMS: usize = 291;

/// Above the item count of any page, and a power of two so that indexing needs no check.
pub const SLOTS: usize = 512;

#[derive(Clone)]
pub struct Offsets {
    len: usize,
    items: [Offset; SLOTS],
}

impl Default for Offsets {
    fn default() -> Self {
        Self { len: 0, items: [0; SLOTS] }
    }
}

impl Offsets {
    pub fn clear(&mut self) {
        self.len = 0;
    }

    pub fn push(&mut self, offset: Offset) {
        self.items[self.len] = offset;
        self.len += 1;
    }

    pub fn retain(&mut self, mut keeps: impl FnMut(Offset) -> bool) {
        let mut len = 0;
        for at in 0..self.len {
            let offset = self.items[at];
            self.items[len] = offset;
            len += usize::from(keeps(offset));
        }
        self.len = len;
    }

    /// Replaces the list with the offsets of the items that are `wanted`, without branching:
    /// which tuples of a page are dead is unpredictable. Work the answers out beforehand, since
    /// each one decides where the next store goes and so holds up the loads that follow.
    #[inline(always)]
    pub fn select(&mut self, first: Offset, wanted: impl Iterator<Item = bool>) {
        let mut len = 0;
        for (at, wanted) in wanted.enumerate().take(SLOTS) {
            self.items[len % SLOTS] = first + at as Offset;
            len += usize::from(wanted);
        }
        self.len = len;
    }
}

impl Deref for Offsets {
    type Target = [Offset];

    fn deref(&self) -> &[Offset] {
        &self.items[..self.len]
    }
}
