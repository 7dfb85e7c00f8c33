//! Checks and writes a heap's free space map.

use super::{Heap, VacuumHeap};
use crate::pg::check_for_interrupts;
use crate::pg::runtime::ffi;
use crate::pg::storage::buffer::{Pinned, ReadWrite, Ring};
use crate::pg::storage::space_map::{self, SLOTS, SpaceMap};
use model::Block;
use model::layout::page::{HEADER_SIZE, PAGE_SIZE};
use pgrx::pg_sys;
use std::ops::Range;

/// The map counts in units of this many bytes,
const UNIT: usize = PAGE_SIZE / 256;
/// and keeps its highest value for room that takes any row: `MaxFSMRequestSize`.
const LARGEST_ROW: usize = PAGE_SIZE - HEADER_SIZE - 8;

/// Whether the map knows of free space in these blocks that its upper levels hide from inserts. A
/// vacuum that was cut short leaves it so, and so does WAL replay, which writes only the bottom level.
pub fn hides_space(heap: &Heap, ring: &Ring, blocks: &[Range<Block>]) -> bool {
    let map = SpaceMap::open(heap, ring);
    let Some(root) = map.root() else { return false };
    let mut middle = None;
    let mut bottoms =
        blocks.iter().flat_map(|blocks| blocks.start / SLOTS..blocks.end.div_ceil(SLOTS));
    bottoms.any(|bottom| {
        check_for_interrupts();
        let (number, slot) = (bottom / SLOTS, bottom % SLOTS);
        middle.take_if(|(pinned, _)| *pinned != number);
        let (_, Some(middle)) = middle.get_or_insert_with(|| (number, map.middle(number))) else {
            return false;
        };
        middle.largest() > root.value(number)
            || map.bottom(bottom).is_some_and(|bottom| bottom.largest() > middle.value(slot))
    })
}

/// Keeps a page of the map pinned, which the server would look up again for each heap page.
pub struct SpacePin<'a> {
    heap: &'a VacuumHeap,
    number: Option<u32>,
    pin: Option<Pinned<ReadWrite>>,
}

impl<'a> SpacePin<'a> {
    pub fn new(heap: &'a VacuumHeap) -> Self {
        Self { heap, number: None, pin: None }
    }

    /// Hold no lock on a heap page: this locks a page of the map.
    pub fn record(&mut self, block: Block, bytes: usize) {
        let number = block / SLOTS;
        // The first block goes through the server, which extends the map.
        if self.number.replace(number) != Some(number) {
            self.pin = None;
        } else if self.pin.is_none() {
            self.pin = space_map::pin_bottom(self.heap, number);
        }
        // A page that the server has only initialized is not dirty, and may have been evicted.
        let page = self.pin.as_mut().map(Pinned::exclusive).filter(|page| !page.page().is_new());
        let Some(page) = page else { return self.heap.record_free_space(block, bytes) };
        let value = if bytes >= LARGEST_ROW { 255 } else { (bytes / UNIT).min(254) as u8 };
        // SAFETY: the page is locked, and the slot lies on it. Its layout is not the standard one.
        unsafe {
            if ffi::fsm_set_avail(page.raw_page(), (block % SLOTS) as i32, value) {
                pg_sys::MarkBufferDirtyHint(page.buffer(), false);
            }
        }
    }
}
