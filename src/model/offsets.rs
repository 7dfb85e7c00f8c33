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
        self.push_if(true, offset);
    }

    /// Does not branch: which tuples of a page are dead is unpredictable.
    #[inline(always)]
    pub fn push_if(&mut self, wanted: bool, offset: Offset) {
        debug_assert!(self.len < SLOTS);
        self.items[self.len % SLOTS] = offset;
        self.len += usize::from(wanted);
    }
}

impl Deref for Offsets {
    type Target = [Offset];

    fn deref(&self) -> &[Offset] {
        &self.items[..self.len]
    }
}
