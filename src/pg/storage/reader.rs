//! Reads a list of blocks, with the read-ahead that the server has.

use super::buffer::{Pinned, Ring, Source};
use crate::pg::compat::ReadAhead;
use model::Block;
use std::marker::PhantomData;
use std::slice::Iter;

/// Pins the given blocks one after the other.
pub struct Reader<'a, Access> {
    ahead: ReadAhead<'a>,
    blocks: Iter<'a, Block>,
    access: PhantomData<Access>,
}

impl<'a, Access> Reader<'a, Access> {
    pub fn new(
        source: &'a impl Source<Access = Access>,
        ring: &'a Ring,
        blocks: &'a [Block],
    ) -> Self {
        // SAFETY: the relation and the ring are borrowed for as long as the reader lives.
        let ahead = unsafe { ReadAhead::new(source.relation().raw(), ring.raw(), blocks) };
        Self { ahead, blocks: blocks.iter(), access: PhantomData }
    }
}

impl<Access> Iterator for Reader<'_, Access> {
    type Item = Pinned<Access>;

    fn next(&mut self) -> Option<Self::Item> {
        let block = *self.blocks.next()?;
        // SAFETY: there is one pinned buffer for each block, in order.
        Some(unsafe { Pinned::adopt(self.ahead.pin_next(), block) })
    }
}
