//! Reads a list of blocks, with the read-ahead that the server has, and ours on a slow disk.

use super::adviser::{self, Adviser, REQUEST_BLOCKS};
use super::buffer::{Pinned, Ring, Source};
use super::relation::Relation;
use crate::pg::compat::ReadAhead;
use model::Block;
use pgrx::pg_sys;

/// A relation is brought into the page cache if it is at most this part of `effective_cache_size`.
const CACHE_FRACTION: Block = 4;

/// Pins the given blocks one after the other.
pub struct Reader<'a, S> {
    source: &'a S,
    ring: &'a Ring,
    blocks: &'a [Block],
    read: usize,
    /// A lone block has nothing to be read ahead of, and an I/O worker would only delay it.
    stream: Option<ReadAhead<'a>>,
    adviser: Adviser<'a>,
}

impl<'a, S: Source> Reader<'a, S> {
    pub fn new(source: &'a S, ring: &'a Ring, blocks: &'a [Block]) -> Self {
        Self::before(source, ring, blocks, [])
    }

    /// Somebody is likely to read the blocks of `later` soon after these.
    pub fn before(
        source: &'a S,
        ring: &'a Ring,
        blocks: &'a [Block],
        later: impl IntoIterator<Item = Block, IntoIter: 'a>,
    ) -> Self {
        // SAFETY: the relation and the ring are borrowed for as long as the reader lives.
        let start = || unsafe { ReadAhead::new(source.relation().raw(), ring.raw(), blocks) };
        let adviser = Adviser::new(source.relation(), blocks.iter().copied().chain(later));
        // The readers of an index nest, and on 17 each stream may pin all of the local buffers.
        let relation = source.relation();
        let is_temp_index =
            relation.is_temp() && relation.form().relkind as u8 == pg_sys::RELKIND_INDEX;
        let stream = (blocks.len() > 1 && !is_temp_index).then(start);
        Self { source, ring, blocks, read: 0, stream, adviser }
    }
}

impl<S: Source> Iterator for Reader<'_, S> {
    type Item = Pinned<S::Access>;

    fn next(&mut self) -> Option<Self::Item> {
        let block = *self.blocks.get(self.read)?;
        self.adviser.keep_ahead_of(self.read);
        self.read += 1;
        Some(adviser::timed(1, || match &mut self.stream {
            // SAFETY: there is one pinned buffer for each block, in order.
            Some(stream) => unsafe { Pinned::adopt(stream.pin_next(), block) },
            None => Pinned::read(self.source, block, self.ring),
        }))
    }
}

/// Brings a relation into the page cache, for code that will read all of it one page at a time and
/// in an order of its own. `pause` hears of the pages that come from the disk.
pub fn warm(relation: &Relation, mut pause: impl FnMut(Block)) {
    // SAFETY: reads a setting.
    let (pages, cache) = (relation.pages(), unsafe { pg_sys::effective_cache_size } as Block);
    if !(4 * REQUEST_BLOCKS..=cache / CACHE_FRACTION).contains(&pages) {
        return;
    }
    let (mut adviser, mut first, mut calm_probes) = (Adviser::new(relation, 0..pages), 0, 0);
    while first < pages && !adviser.is_forbidden() {
        let advises = adviser.keep_ahead_of(first as usize);
        let is_absent = adviser.await_block((first + REQUEST_BLOCKS).min(pages) - 1);
        pause(Block::from(is_absent) * if advises { REQUEST_BLOCKS } else { 1 });
        // While the disk keeps up, ever fewer probes ask whether it still does.
        calm_probes = if advises { 0 } else { calm_probes + 1 };
        first += REQUEST_BLOCKS << (calm_probes / 4).min(6);
    }
}
