//! Free space: keeping new rows out of the pages that are being emptied, and finding it elsewhere.

use crate::pg::check_for_interrupts;
use crate::pg::heap::{Heap, VacuumHeap, visibility_map};
use crate::pg::process::lock::Lock;
use crate::pg::storage::buffer::{Pinned, Ring};
use model::Block;
use model::layout::page::{HEADER_SIZE, ITEM_SIZE, PAGE_SIZE};
use pgrx::pg_sys;

/// The free space map counts in these units, and rounds down.
const UNIT: usize = PAGE_SIZE / 256;

/// The end of a heap, whose free space is missing from the map until `reveal`.
#[derive(Clone, Default)]
pub struct Hidden {
    end: Block,
    /// What the map said, from the last block backwards.
    units: Vec<u8>,
}

impl Hidden {
    pub fn at(end: Block) -> Self {
        Self { end, units: Vec::new() }
    }

    /// The first hidden block.
    pub fn floor(&self) -> Block {
        self.end - self.units.len() as Block
    }

    pub fn lower(&mut self, heap: &VacuumHeap, floor: Block) {
        let (blocks, pages) = (floor..self.floor(), heap.pages());
        // Should the server go down, only a vacuum that reads these pages can find their space.
        visibility_map::forget(heap, blocks.start..blocks.end.min(pages));
        for block in blocks.clone().rev() {
            check_for_interrupts();
            self.units.push((heap.recorded_free_space(block) / UNIT) as u8);
            if block < pages {
                heap.record_free_space(block, 0);
            }
        }
        heap.publish_free_space(blocks);
        // SAFETY: the relation is open. At our commit, each backend forgets the block that it
        // last inserted into.
        unsafe { pg_sys::CacheInvalidateRelcache(heap.raw()) };
    }

    /// Gives the blocks before `floor` back. The lock that inserts take is enough for that.
    pub fn reveal(&mut self, heap: &Heap, floor: Block) {
        assert_ne!(heap.lock(), Lock::Inspect);
        // The map must not name a block that has been truncated meanwhile.
        let (start, pages) = (self.floor(), heap.pages());
        // SAFETY: the relation is open, and we hold no lock on a page.
        unsafe {
            for block in start..floor.min(self.end) {
                let bytes = usize::from(self.units.pop().unwrap_or(0)) * UNIT;
                if block < pages && bytes > heap.recorded_free_space(block) {
                    pg_sys::RecordPageWithFreeSpace(heap.raw(), block, bytes);
                }
            }
            pg_sys::FreeSpaceMapVacuumRange(heap.raw(), start, self.floor());
        }
    }
}

/// What the page really has free.
pub fn on_page<Access>(pin: &mut Pinned<Access>) -> usize {
    let page = pin.share();
    if page.page().is_new() { PAGE_SIZE - HEADER_SIZE - ITEM_SIZE } else { page.free_space() }
}

/// The page's free space if that is at least `bytes`. It reads the page only if the map allows for
/// as much, and corrects the map if it has promised too much.
pub fn at_least(heap: &VacuumHeap, block: Block, bytes: usize) -> Option<usize> {
    if heap.recorded_free_space(block) + UNIT <= bytes {
        return None;
    }
    let free = on_page(&mut Pinned::read(heap, block, &Ring::new(0)));
    if free < bytes {
        heap.record_free_space(block, free);
    }
    (free >= bytes).then_some(free)
}

/// Prunes the page as a reader would, and lets inserts have the space.
pub fn recycle(heap: &VacuumHeap, block: Block) {
    let mut pin = Pinned::read(heap, block, &Ring::new(0));
    let buffer = pin.share().buffer();
    // SAFETY: the buffer is pinned, and no longer locked.
    unsafe { pg_sys::heap_page_prune_opt(heap.raw(), buffer) };
    heap.record_free_space(block, on_page(&mut pin));
    heap.publish_free_space(block..block + 1);
}

/// Makes this backend's next tuple in the heap try `block` first.
pub(super) fn aim_at(heap: &VacuumHeap, block: Block) {
    let files = || heap.read(|entry| entry.rd_smgr);
    if files().is_null() {
        heap.pages();
    }
    // SAFETY: asking for the size has opened the files, and nothing since has closed them.
    unsafe { (*files()).smgr_targblock = block };
}
