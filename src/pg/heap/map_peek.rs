//! One page's bits in the visibility map, read without ever extending the map.

use super::Heap;
use super::visibility_map::Bits;
use crate::pg::storage::buffer::Pinned;
use model::Block;
use pgrx::pg_sys;

const NO_BUFFER: pg_sys::Buffer = pg_sys::InvalidBuffer as _;

pub struct MapPeek<'h> {
    heap: &'h Heap,
    buffer: pg_sys::Buffer,
}

impl<'h> MapPeek<'h> {
    pub fn new(heap: &'h Heap) -> Self {
        Self { heap, buffer: NO_BUFFER }
    }

    /// It may read the map's page, so ask once before asking under the heap page's lock.
    pub fn bits(&mut self, block: Block) -> Bits {
        // SAFETY: `buffer` is invalid or our own pin, which this swaps.
        let bits =
            unsafe { pg_sys::visibilitymap_get_status(self.heap.raw(), block, &mut self.buffer) };
        Bits { visible: bits & 1 != 0, frozen: bits & 2 != 0 }
    }
}

impl Drop for MapPeek<'_> {
    fn drop(&mut self) {
        if self.buffer != NO_BUFFER {
            // SAFETY: our own pin. Its block number is not used.
            drop(unsafe { Pinned::from_raw(self.buffer, 0) });
        }
    }
}
