//! The changes to a GIN index that our pass is made of. Their WAL records are the server's own.

mod unlink;

use super::{Index, Pass, Stats};
use crate::pg::critical;
use crate::pg::heap::VacuumHeap;
use crate::pg::heap::reapable::Receipt;
use crate::pg::runtime::ffi::{self, guarded};
use crate::pg::runtime::memory::in_scratch_memory;
use crate::pg::storage::buffer::{Exclusive, Locked, ReadWrite, Source};
use crate::pg::storage::relation::Relation;
use model::Block;
use model::gin::lists::Sieve;
use model::gin::page::{CONTENT_AT, GinPage, Kind};
use model::gin::tid::Tid;
use model::layout::dead_set::DeadSet;
use model::layout::page::Malformed;
use pgrx::pg_sys;

const STANDARD: u8 = pg_sys::REGBUF_STANDARD as u8;
const AS_IMAGE: u8 = STANDARD | pg_sys::REGBUF_FORCE_IMAGE as u8;

#[derive(Clone, Copy)]
pub struct Gin<'a> {
    pub index: &'a Index,
}

// SAFETY: `new` demands the vacuum's lock on its table.
unsafe impl Source for Gin<'_> {
    type Access = ReadWrite;

    fn relation(&self) -> &Relation {
        self.index
    }
}

/// What the planner is told.
#[derive(Clone, Copy, Default)]
pub struct Census {
    pub entry_pages: u32,
    pub posting_pages: u32,
    pub entries: u64,
}

/// The pending list has no TID of this dead set any more.
pub struct Merged {
    receipt: Receipt,
    pub freed_pages: u32,
}

impl Merged {
    /// Call it once every leaf that can hold a dead TID has been cleaned.
    pub fn finish(self) -> Receipt {
        self.receipt
    }
}

impl<'a> Gin<'a> {
    pub fn new(heap: &'a VacuumHeap, index: &'a Index) -> Self {
        assert!(index.form().relam == pg_sys::GIN_AM_OID && heap.has_index(index.oid()));
        Self { index }
    }

    /// Waits for a merge that is under way. Rows that are added meanwhile may stay on the list.
    pub fn merge_pending(self, pass: Pass, dead: DeadSet) -> Merged {
        let (index, mut stats) = (self.index.raw(), Stats::default());
        let (whole_list, fill_map, waits) = (false, true, true);
        // SAFETY: the index is open, and the first routine fills the state that the second reads.
        let merge = || unsafe {
            let state = pg_sys::palloc0(size_of::<ffi::GinState>()).cast();
            guarded(|| ffi::initGinState(state, index));
            guarded(|| ffi::ginInsertCleanup(state, whole_list, fill_map, waits, &mut stats));
        };
        self.index.call(Pass { stats: None, ..pass }, |none| {
            in_scratch_memory(merge);
            none
        });
        Merged { receipt: Receipt::new(self.index.oid(), dead), freed_pages: stats.pages_deleted }
    }

    /// Raises an error if a link has led to a page of another kind.
    pub fn view<'p, Mode>(self, page: &'p Locked<Mode>, kinds: &[Kind]) -> GinPage<'p> {
        let view = GinPage(page.page());
        if !kinds.contains(&view.kind()) {
            page.malformed(self.index, Malformed("it is not the kind of page that links lead to"));
        }
        view
    }

    /// The children of a parent in the tree of keys.
    pub fn entry_children<Mode>(self, page: &Locked<Mode>) -> Vec<Block> {
        let children = self.view(page, &[Kind::EntryParent]).entry_children();
        children.unwrap_or_else(|why| page.malformed(self.index, why))
    }

    pub fn downlinks<Mode>(self, page: &Locked<Mode>) -> Vec<(Block, Tid)> {
        let downlinks = self.view(page, &[Kind::PostingParent]).downlinks();
        downlinks.unwrap_or_else(|why| page.malformed(self.index, why))
    }

    /// Returns the roots of its posting trees. A list can become a tree as soon as the lock is gone.
    pub fn clean_entry_leaf(self, page: &mut Locked<Exclusive>, sieve: &mut Sieve) -> Vec<Block> {
        let mut roots = Vec::new();
        let planned = sieve.entry_leaf(self.view(page, &[Kind::EntryLeaf]), &mut roots);
        if let Some(bytes) = planned.unwrap_or_else(|why| page.malformed(self.index, why)) {
            critical(|| {
                *page.bytes_mut() = *bytes;
                self.log(page, ffi::XLOG_GIN_VACUUM_PAGE, None);
            });
        }
        roots
    }

    /// True if no TID is left.
    pub fn clean_posting_leaf(self, page: &mut Locked<Exclusive>, sieve: &mut Sieve) -> bool {
        let planned = sieve.posting_leaf(self.view(page, &[Kind::PostingLeaf]));
        if let Some(leaf) = planned.unwrap_or_else(|why| page.malformed(self.index, why)) {
            critical(|| {
                page.bytes_mut()[CONTENT_AT..][..leaf.lists.len()].copy_from_slice(leaf.lists);
                page.header_mut().pd_lower = (CONTENT_AT + leaf.lists.len()) as u16;
                self.log(page, ffi::XLOG_GIN_VACUUM_DATA_LEAF_PAGE, leaf.record);
            });
        }
        GinPage(page.page()).is_empty()
    }

    /// Without `changes`, the record is the page's image.
    fn log(self, page: &mut Locked<Exclusive>, kind: u32, changes: Option<&[u8]>) {
        page.dirty();
        if self.index.needs_wal() {
            // SAFETY: in the caller's critical section. The data is only read, and outlives the insert.
            page.set_lsn(unsafe {
                pg_sys::XLogBeginInsert();
                pg_sys::XLogRegisterBuffer(
                    0,
                    page.buffer(),
                    changes.map_or(AS_IMAGE, |_| STANDARD),
                );
                if let Some(changes) = changes {
                    pg_sys::XLogRegisterBufData(0, changes.as_ptr() as _, changes.len() as _);
                }
                pg_sys::XLogInsert(pg_sys::RmgrIds::RM_GIN_ID as u8, kind as u8)
            });
        }
    }

    /// Whether it is in no tree, and no scan can still be on its way to it.
    pub fn is_reusable<Mode>(self, page: &Locked<Mode>) -> bool {
        // SAFETY: only reads the locked page.
        unsafe { guarded(|| ffi::GinPageIsRecyclable(page.raw_page())) }
    }

    /// Also lets inserts find the pages that have been offered for reuse.
    pub fn record(self, census: Census, pages: Block) {
        let stats = pg_sys::GinStatsData {
            nTotalPages: pages,
            nEntryPages: census.entry_pages,
            nDataPages: census.posting_pages,
            nEntries: census.entries as i64,
            ..Default::default()
        };
        // SAFETY: the index is open. The first routine locks and logs the metapage itself.
        unsafe {
            pg_sys::ginUpdateStats(self.index.raw(), &stats, false);
            pg_sys::IndexFreeSpaceMapVacuum(self.index.raw());
        }
    }
}
