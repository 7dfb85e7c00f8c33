//! Reads a list of blocks, with the read-ahead that the server has.

use super::buffer::{Pinned, Ring, Source};
use crate::pg::compat::ReadAhead;
use model::Block;
use std::slice::Iter;

/// Pins the given blocks one after the other.
pub struct Reader<'a, Access> {
    /// A lone block has nothing to be read ahead of, and an I/O worker would only delay it.
    lone: Option<Pinned<Access>>,
    ahead: Option<ReadAhead<'a>>,
    blocks: Iter<'a, Block>,
}

impl<'a, Access> Reader<'a, Access> {
    pub fn new(
        source: &'a impl Source<Access = Access>,
        ring: &'a Ring,
        blocks: &'a [Block],
    ) -> Self {
        let lone = (blocks.len() == 1).then(|| Pinned::read(source, blocks[0], ring));
        // SAFETY: the relation and the ring are borrowed for as long as the reader lives.
        let start = || unsafe { ReadAhead::new(source.relation().raw(), ring.raw(), blocks) };
        Self { lone, ahead: (blocks.len() > 1).then(start), blocks: blocks.iter() }
    }
}

impl<Access> Iterator for Reader<'_, Access> {
    type Item = Pinned<Access>;

    fn next(&mut self) -> Option<Self::Item> {
        let Some(ahead) = &mut self.ahead else { return self.lone.take() };
        let block = *self.blocks.next()?;
        // SAFETY: there is one pinned buffer for each block, in order.
        Some(unsafe { Pinned::adopt(ahead.pin_next(), block) })
    }
}
