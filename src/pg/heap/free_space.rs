//! Reads the free space map, without ever extending or changing it.

use super::Heap;
use crate::pg::check_for_interrupts;
use crate::pg::runtime::ffi;
use crate::pg::storage::buffer::{Pinned, Ring};
use model::Block;
use model::layout::page::{HEADER_SIZE, PAGE_SIZE};
use pgrx::pg_sys::{self, ForkNumber::FSM_FORKNUM, ReadBufferMode::RBM_ZERO_ON_ERROR};
use std::mem::offset_of;

/// The leaves of the binary tree that fills a page of the map: `SlotsPerFSMPage`.
const SLOTS: Block =
    (PAGE_SIZE - HEADER_SIZE - offset_of!(ffi::FSMPageData, fp_nodes) - (PAGE_SIZE / 2 - 1)) as _;

/// Whether the map knows of free space that its upper levels hide from inserts. A vacuum that was
/// cut short leaves it so, and so does WAL replay, which writes only the bottom level.
pub fn hides_space(heap: &Heap, ring: &Ring) -> bool {
    let bottom_pages = heap.pages().div_ceil(SLOTS);
    // SAFETY: asking for the size has just opened the relation's files.
    let length = unsafe {
        if bottom_pages == 0 || !pg_sys::smgrexists(heap.read(|entry| entry.rd_smgr), FSM_FORKNUM) {
            return false;
        }
        pg_sys::RelationGetNumberOfBlocksInFork(heap.raw(), FSM_FORKNUM)
    };
    // SAFETY: the block exists, and the pin is handed over. The map is not logged, so a page may
    // be torn, and then counts as empty.
    let read = |block: Block| unsafe {
        let (heap, ring) = (heap.raw(), ring.raw());
        (block < length).then(|| {
            let buffer =
                pg_sys::ReadBufferExtended(heap, FSM_FORKNUM, block, RBM_ZERO_ON_ERROR, ring);
            Pinned::from_raw(buffer, block)
        })
    };
    // SAFETY: both pages are pinned. The server reads these bytes without a lock too.
    let is_hidden = |child: &Pinned, parent: &Pinned, slot: Block| unsafe {
        let shown = ffi::fsm_get_avail(parent.address().cast(), slot as i32);
        ffi::fsm_get_max_avail(child.address().cast()) > shown
    };
    // The file holds the tree depth first: the root, a middle page, its children, the next one.
    let Some(root) = read(0) else { return false };
    (0..bottom_pages.div_ceil(SLOTS)).any(|number| {
        let first = 1 + number * (SLOTS + 1);
        let Some(middle) = read(first) else { return false };
        is_hidden(&middle, &root, number)
            || (0..SLOTS.min(bottom_pages - number * SLOTS)).any(|slot| {
                check_for_interrupts();
                read(first + 1 + slot).is_some_and(|bottom| is_hidden(&bottom, &middle, slot))
            })
    })
}
