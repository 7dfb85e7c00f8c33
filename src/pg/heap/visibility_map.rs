//! Reads and sets the visibility map.

use super::prune::Surveyed;
use super::{Heap, VacuumHeap};
use crate::pg::storage::buffer::{Locked, Pinned, Writable};
use crate::pg::{check_for_interrupts, critical};
use model::Block;
use model::layout::page::HEADER_SIZE;
use model::layout::visibility_map::{BLOCKS_PER_PAGE, Counts, Stretch, WORDS_PER_PAGE, stretches};
use pgrx::pg_sys;
use std::ops::Range;

/// Calls `each` for the stretches that cover `blocks`, in order, with no pin held.
/// It takes no lock, as the server's readers take none: a bit may change at any time anyway.
pub fn read(heap: &Heap, blocks: Range<Block>, mut each: impl FnMut(Stretch)) {
    read_dated(heap, blocks, |stretch, _| each(stretch));
}

/// The same, with the LSN of each stretch's page of the map, which any bit that is set advances.
pub fn read_dated(heap: &Heap, blocks: Range<Block>, mut each: impl FnMut(Stretch, u64)) {
    if blocks.is_empty() {
        return;
    }
    // A worker may have extended the map, and this process may not have heard of it yet.
    // SAFETY: an unknown size is looked up again on the next read.
    if let Some(files) = unsafe { heap.read(|entry| entry.rd_smgr).as_mut() } {
        let fork = pg_sys::ForkNumber::VISIBILITYMAP_FORKNUM as usize;
        files.smgr_cached_nblocks[fork] = pg_sys::InvalidBlockNumber;
    }
    let mut words = [0u64; WORDS_PER_PAGE];
    for page in blocks.start / BLOCKS_PER_PAGE..=(blocks.end - 1) / BLOCKS_PER_PAGE {
        check_for_interrupts();
        let (mut buffer, mut lsn) = (pg_sys::InvalidBuffer as pg_sys::Buffer, 0);
        // SAFETY: this pins the map's page if there is one, and never extends the map.
        // The words follow the header, and fill the page.
        unsafe {
            pg_sys::visibilitymap_get_status(heap.raw(), page * BLOCKS_PER_PAGE, &mut buffer);
            if buffer == pg_sys::InvalidBuffer as pg_sys::Buffer {
                words.fill(0);
            } else {
                let pin = Pinned::from_raw(buffer, page);
                let source = pin.address().cast::<u8>().add(HEADER_SIZE).cast();
                std::ptr::copy_nonoverlapping(source, words.as_mut_ptr(), WORDS_PER_PAGE);
                lsn = pin.lsn();
            }
        }
        stretches(&words, page * WORDS_PER_PAGE as u32, (blocks.start, blocks.end), &mut |it| {
            each(it, lsn)
        });
    }
}

pub fn count(heap: &Heap, blocks: Range<Block>) -> Counts {
    let mut counts = Counts::default();
    read(heap, blocks, |stretch| counts.add(stretch));
    counts
}

/// Clears the bits of `blocks`, durably, so that the next vacuum reads those pages. They keep
/// `PD_ALL_VISIBLE`, as pages may after a crash.
pub fn forget(heap: &VacuumHeap, blocks: Range<Block>) {
    let (mut map, mut start) = (MapPin::new(heap), blocks.start);
    while start < blocks.end {
        let end = (start - start % BLOCKS_PER_PAGE).saturating_add(BLOCKS_PER_PAGE).min(blocks.end);
        if count(heap, start..end).visible > 0 {
            map.pin(start);
            // SAFETY: the map's page is pinned, and then locked. Each block has two bits after the
            // header. A standby must lose them too, and before anybody can find ours clear: a row
            // lock tells it to clear a bit only if it was set here.
            let logged_to = unsafe {
                pg_sys::LockBuffer(map.buffer, pg_sys::BUFFER_LOCK_EXCLUSIVE as i32);
                let bytes = pg_sys::BufferGetPage(map.buffer).cast::<u8>().add(HEADER_SIZE);
                let logged_to = critical(|| {
                    for at in (start..end).map(|block| (block % BLOCKS_PER_PAGE) as usize) {
                        *bytes.add(at / 4) &= !(0b11 << (at % 4 * 2));
                    }
                    pg_sys::MarkBufferDirty(map.buffer);
                    heap.needs_wal().then(|| pg_sys::log_newpage_buffer(map.buffer, false))
                });
                pg_sys::LockBuffer(map.buffer, pg_sys::BUFFER_LOCK_UNLOCK as i32);
                logged_to
            };
            // SAFETY: the end of a record.
            logged_to.inspect(|&end| unsafe { pg_sys::XLogFlush(end) });
        }
        start = end;
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Bits {
    pub visible: bool,
    pub frozen: bool,
}

/// A pin on the map page of the heap block at hand.
pub struct MapPin<'h> {
    heap: &'h VacuumHeap,
    buffer: pg_sys::Buffer,
    page: Option<Block>,
}

impl<'h> MapPin<'h> {
    pub fn new(heap: &'h VacuumHeap) -> Self {
        Self { heap, buffer: pg_sys::InvalidBuffer as _, page: None }
    }

    /// Call it before locking the heap page: it may read or extend the map.
    pub fn pin(&mut self, block: Block) {
        if self.page != Some(block / BLOCKS_PER_PAGE) {
            // SAFETY: `buffer` is invalid or our own pin, which this swaps.
            unsafe { pg_sys::visibilitymap_pin(self.heap.raw(), block, &mut self.buffer) };
            self.page = Some(block / BLOCKS_PER_PAGE);
        }
    }

    fn pinned_for(&self, block: Block) -> pg_sys::Buffer {
        assert_eq!(self.page, Some(block / BLOCKS_PER_PAGE), "the map page is not pinned");
        self.buffer
    }

    /// The page's bits, which cannot be cleared while it is locked.
    pub fn bits<Mode>(&self, page: &Locked<Mode>) -> Bits {
        let mut buffer = self.pinned_for(page.block());
        // SAFETY: the right map page is pinned, so the call keeps it.
        let bits =
            unsafe { pg_sys::visibilitymap_get_status(self.heap.raw(), page.block(), &mut buffer) };
        Bits { visible: bits & 1 != 0, frozen: bits & 2 != 0 }
    }

    /// Marks the page all-visible, and all-frozen if it is. Its bits must be due to change, or no
    /// WAL would cover the dirtied page.
    pub fn set(&self, page: &mut Surveyed<impl Writable>) {
        assert!(page.survey().all_visible());
        // Standby snapshots that cannot see the newest inserter conflict.
        let (frozen, newest_xmin) = (page.survey().all_frozen(), page.survey().found.newest_xmin);
        page.set_hints();
        let page = page.locked_mut();
        let (heap, map, block) = (self.heap.raw(), self.pinned_for(page.block()), page.block());
        let bits = pg_sys::VISIBILITYMAP_ALL_VISIBLE
            | if frozen { pg_sys::VISIBILITYMAP_ALL_FROZEN } else { 0 };
        // An empty page may never have been logged, and replay must find it to mark it.
        let lsn = page.header_mut().pd_lsn;
        let unlogged = page.page().item_count() == 0 && (lsn.xlogid, lsn.xrecoff) == (0, 0);
        // SAFETY: the heap page is locked exclusively and its map page is pinned.
        critical(|| unsafe {
            page.dirty();
            if unlogged && self.heap.needs_wal() {
                pg_sys::log_newpage_buffer(page.buffer(), true);
            }
            page.header_mut().pd_flags |= pg_sys::PD_ALL_VISIBLE as u16;
            let horizon = newest_xmin.0.into();
            pg_sys::visibilitymap_set(heap, block, page.buffer(), 0, map, horizon, bits as u8);
        });
    }

    /// Clears bits that should never have been set, and `PD_ALL_VISIBLE` with them. It writes no
    /// WAL record, and neither does `lazy_scan_prune` when it repairs the same corruption.
    pub fn clear(&self, page: &mut Surveyed<impl Writable>) {
        let page = page.locked_mut();
        let (map, both) = (self.pinned_for(page.block()), pg_sys::VISIBILITYMAP_VALID_BITS as u8);
        // SAFETY: the heap page is locked exclusively and its map page is pinned.
        unsafe { pg_sys::visibilitymap_clear(self.heap.raw(), page.block(), map, both) };
        if page.page().has_flag(pg_sys::PD_ALL_VISIBLE as u16) {
            page.header_mut().pd_flags &= !(pg_sys::PD_ALL_VISIBLE as u16);
            page.dirty_for_hints();
            page.dirty();
        }
    }
}

impl Drop for MapPin<'_> {
    fn drop(&mut self) {
        if let Some(page) = self.page {
            // SAFETY: our own pin.
            drop(unsafe { Pinned::from_raw(self.buffer, page) });
        }
    }
}
