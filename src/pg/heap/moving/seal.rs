//! Makes a page look full, so that `heap_update` cannot keep a row on it.
//!
//! `PageGetHeapFreeSpace` is 0 once a page has all the line pointers that it may have, and does not
//! say that some are free. Pruning undoes both, so a seal lasts only while the page is pinned.

use crate::pg::critical;
use crate::pg::heap::VacuumHeap;
use crate::pg::storage::buffer::{Pinned, ReadWrite};
use model::layout::offsets::MAX_HEAP_ITEMS;
use model::layout::page::{HEADER_SIZE, ITEM_SIZE, ItemState};
use pgrx::pg_sys;

const HAS_FREE_LINES: u16 = pg_sys::PD_HAS_FREE_LINES as u16;

/// No tuple moves or goes, so a standby can replay this as a page image, with no conflict.
pub(super) fn seal(heap: &VacuumHeap, pin: &mut Pinned<ReadWrite>) {
    let mut page = pin.exclusive();
    let header = page.header_mut();
    let (lower, upper) = (usize::from(header.pd_lower), usize::from(header.pd_upper));
    let end = (HEADER_SIZE + MAX_HEAP_ITEMS * ITEM_SIZE).min(upper - upper % ITEM_SIZE).max(lower);
    critical(|| {
        // An unused line pointer is all zeros.
        page.bytes_mut()[lower..end].fill(0);
        page.header_mut().pd_lower = end as u16;
        page.header_mut().pd_flags &= !HAS_FREE_LINES;
        page.dirty();
        if heap.needs_wal() {
            // SAFETY: locked exclusively and dirty, in a critical section. It sets the page's LSN.
            unsafe { pg_sys::log_newpage_buffer(page.buffer(), true) };
        }
    });
}

/// For a page whose rows have stayed after all, and which nobody would prune. The flag is a hint.
pub fn unseal(pin: &mut Pinned<ReadWrite>) {
    let mut page = pin.exclusive();
    if page.page().item_count() == MAX_HEAP_ITEMS
        && !page.page().has_flag(HAS_FREE_LINES)
        && page.page().items().any(|(_, item)| item.state() == ItemState::Unused)
    {
        page.header_mut().pd_flags |= HAS_FREE_LINES;
        page.dirty_for_hints();
    }
}
