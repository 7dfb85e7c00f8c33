//! The page that each version's routines work on.

use model::layout::heap_page::Tuple;
use model::layout::offsets::Offset;
use model::layout::page::{Bytes, Page};
use pgrx::pg_sys;

/// Tuples that one call removed and froze.
#[derive(Clone, Copy, Debug, Default)]
pub struct Pruned {
    pub removed: u32,
    pub frozen: u32,
}

/// A page of an open heap. Every routine that takes one is `unsafe`, and names the lock it needs.
#[derive(Clone, Copy)]
pub struct RawPage {
    pub heap: pg_sys::Relation,
    pub buffer: pg_sys::Buffer,
    pub block: model::Block,
    #[cfg_attr(any(feature = "pg17", feature = "pg18"), expect(dead_code))]
    pub bytes: *mut Bytes,
    pub needs_wal: bool,
}

#[cfg(any(feature = "pg15", feature = "pg16"))]
impl RawPage {
    /// The tuples of a page that has been surveyed.
    ///
    /// # Safety
    /// The page stays locked, and unchanged while the iterator lives.
    pub(super) unsafe fn tuples(&self) -> impl Iterator<Item = (Offset, pg_sys::HeapTupleHeader)> {
        // SAFETY: the caller's promise.
        let page = Page(unsafe { &*self.bytes });
        let normal =
            page.items().filter(|(_, item)| item.state() == model::layout::page::ItemState::Normal);
        normal.map(move |(offset, _)| (offset, surveyed_tuple(page, offset).0.as_ptr() as _))
    }

    /// # Safety
    /// The page is locked exclusively.
    pub(super) unsafe fn set_lsn(self, lsn: pg_sys::XLogRecPtr) {
        let halves = pg_sys::PageXLogRecPtr { xlogid: (lsn >> 32) as u32, xrecoff: lsn as u32 };
        // SAFETY: the caller's promise, and buffers are aligned.
        unsafe { (*self.bytes.cast::<pg_sys::PageHeaderData>()).pd_lsn = halves };
    }
}

pub fn surveyed_tuple(page: Page, offset: Offset) -> Tuple {
    let tuple = page.item(offset).and_then(|item| Tuple::at(page, item).ok());
    tuple.expect("the survey has read this tuple")
}
