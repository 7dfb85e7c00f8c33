//! The ranges of a BRIN index that have no summary, and so are read by every query.

use crate::pg::runtime::ffi::{self, guarded};
use crate::pg::storage::buffer::Pinned;
use crate::pg::storage::relation::Relation;
use crate::pg::{check_for_interrupts, compat};
use model::Block;
use pgrx::pg_sys;

#[derive(Default)]
pub(super) struct Gaps {
    /// The heap pages in ranges that a cleanup would summarize.
    pub pages: u64,
    /// The first blocks of the ranges whose summary was begun and never finished.
    placeholders: Vec<Block>,
}

impl Gaps {
    pub fn find(index: &Relation, heap_pages: Block) -> Self {
        let (mut gaps, mut range, mut buffer) = (Self::default(), 0, pg_sys::InvalidBuffer as _);
        // SAFETY: the index is open and a BRIN. A tuple comes back on a page that is locked, and
        // is read before that lock goes. The pin that is left in `buffer` is ours to release.
        unsafe {
            let map = compat::open_brin_map(index.raw(), &mut range);
            for start in (0..heap_pages).step_by(range as usize) {
                check_for_interrupts();
                let summary = compat::brin_summary(map, start, &mut buffer).as_ref();
                let flags = summary.map(|summary| u32::from(summary.bt_info));
                if flags.is_some() {
                    pg_sys::LockBuffer(buffer, pg_sys::BUFFER_LOCK_UNLOCK as _);
                }
                let is_placeholder = flags.is_some_and(|f| f & ffi::BRIN_PLACEHOLDER_MASK != 0);
                gaps.placeholders.extend(is_placeholder.then_some(start));
                // A vacuum leaves out the last range until it is full.
                if is_placeholder || (flags.is_none() && heap_pages - start >= range) {
                    gaps.pages += u64::from(range);
                }
            }
            if buffer != pg_sys::InvalidBuffer as pg_sys::Buffer {
                drop(Pinned::from_raw(buffer, 0));
            }
            guarded(|| ffi::brinRevmapTerminate(map));
        }
        gaps
    }
}

/// Removes what an interrupted `summarize_range` has left. The server takes a placeholder for a
/// summary and never replaces it, and a scan that meets one returns every range after it too.
/// The caller holds the vacuum's lock on the table, so nobody else is summarizing.
pub(super) fn remove_placeholders(index: &Relation, heap_pages: Block) {
    for start in Gaps::find(index, heap_pages).placeholders {
        // SAFETY: the index is open. The routine logs its change, and asks to be called again if
        // the tuple has moved.
        while !unsafe { guarded(|| ffi::brinRevmapDesummarizeRange(index.raw(), start)) } {}
    }
}
