//! An index, and the two calls into its access method.

mod brin;
pub mod btree;
pub mod gin;
mod gist;
pub mod inspected;
pub mod parallel_safety;
pub mod pending;
pub mod rebuild;
pub mod search;

use super::heap::VacuumHeap;
use super::heap::reapable::Receipt;
use super::process::lock::{Lock, Wait};
use super::runtime::memory::Arena;
use super::runtime::{error, ffi, settings};
use super::storage::buffer::Ring;
use super::storage::relation::{Relation, Unavailable};
use super::{Oid, catalog, compat};
use brin::Gaps;
use model::Block;
use model::layout::dead_set::DeadSet;
use model::layout::offsets::Offset;
use model::policy::past::IndexReads;
use pgrx::pg_sys;
use std::cell::{Cell, OnceCell};
use std::ffi::c_void;
use std::ops::Deref;

pub type Stats = pg_sys::IndexBulkDeleteResult;

pub struct Index {
    relation: Relation,
    /// A method that is not parallel may keep more than the common fields behind this pointer.
    own_stats: Cell<*mut Stats>,
    /// Where such a method allocates.
    own_memory: OnceCell<Arena>,
}

impl Deref for Index {
    type Target = Relation;

    fn deref(&self) -> &Relation {
        &self.relation
    }
}

#[derive(Clone, Copy)]
pub enum Backlog {
    /// The pages of GIN's pending list, which every query reads.
    Pending(u64),
    /// The heap pages of which BRIN knows nothing.
    Unsummarized(u64),
    /// It has enough of them to be worth the scan that makes them reusable.
    DeletedPages,
}

/// What one call into an access method needs.
#[derive(Clone, Copy)]
pub struct Pass<'a> {
    pub heap: &'a VacuumHeap,
    pub ring: &'a Ring,
    pub work_mem_kb: u32,
    /// From this run's earlier passes.
    pub stats: Option<Stats>,
}

impl Index {
    /// Every index that inserts maintain, invalid ones included: each may point to a stub.
    /// `None` if one of them is locked, as `ALTER INDEX` does without locking the table.
    pub fn open_all(table: &Relation, lock: Lock, wait: Wait) -> Option<Vec<Index>> {
        let opened = Self::oids(table).into_iter().map(|oid| Relation::open(oid, lock, wait));
        // An inspection's lock on the table is so weak that an index can be dropped meanwhile.
        let existing = opened.filter(|index| !matches!(index, Err(Unavailable::Dropped)));
        let all: Option<Vec<_>> = existing.map(|index| index.ok().map(Self::new)).collect();
        Some(all?.into_iter().filter(Self::is_ready).collect())
    }

    pub fn oids(table: &Relation) -> Vec<Oid> {
        // SAFETY: the table is open.
        unsafe { catalog::index_oids(table.raw()) }
    }

    fn is_ready(&self) -> bool {
        // SAFETY: an open index has its `pg_index` row.
        unsafe { (*self.read(|entry| entry.rd_index)).indisready }
    }

    pub fn open(oid: Oid) -> Index {
        let relation = Relation::open(oid, Lock::Index, Wait::Yes);
        Self::new(relation.unwrap_or_else(|_| catalog::dropped(oid).raise()))
    }

    fn new(relation: Relation) -> Index {
        assert_eq!(relation.form().relkind as u8, pg_sys::RELKIND_INDEX);
        Index { relation, own_stats: Cell::default(), own_memory: OnceCell::new() }
    }

    pub(in crate::pg) fn method(&self) -> &pg_sys::IndexAmRoutine {
        // SAFETY: an open index has its method's table.
        unsafe { &*self.read(|entry| entry.rd_indam) }
    }

    fn allows(&self, option: u32) -> bool {
        u32::from(self.method().amparallelvacuumoptions) & option != 0
    }

    /// Under the extension lock, so that a page being added is either absent or locked.
    /// Otherwise it could be taken for an abandoned zero page, and offered for reuse.
    pub fn length(&self) -> Block {
        let (index, mode) = (self.raw(), pg_sys::ExclusiveLock as pg_sys::LOCKMODE);
        // SAFETY: the index is open, and no other lock is taken meanwhile.
        unsafe {
            pg_sys::LockRelationForExtension(index, mode);
            let pages = self.pages();
            pg_sys::UnlockRelationForExtension(index, mode);
            pages
        }
    }

    /// The free space map is only a hint: an insert checks the page under its lock.
    pub fn offer_for_reuse(&self, block: Block) {
        // SAFETY: the index is open.
        unsafe { pg_sys::RecordFreeIndexPage(self.raw(), block) }
    }

    pub fn is_btree(&self) -> bool {
        self.form().relam == pg_sys::BTREE_AM_OID
    }

    /// The default for any other kind of index.
    pub fn btree_fillfactor(&self) -> u32 {
        let options = self.read(|entry| entry.rd_options).cast::<ffi::BTOptions>();
        // SAFETY: these are a B-tree's options, or null.
        let options = if self.is_btree() { unsafe { options.as_ref() } } else { None };
        options.map_or(90, |set| set.fillfactor as u32)
    }

    /// Its entries describe ranges of blocks, and only a rebuild narrows them.
    pub fn is_brin(&self) -> bool {
        self.form().relam == pg_sys::BRIN_AM_OID
    }

    /// Whether a cleanup with nothing to delete reads little. That of GIN or GiST reads every page.
    pub fn is_cheap_to_clean_up(&self) -> bool {
        self.is_btree() || self.is_brin() || self.form().relam == pg_sys::HASH_AM_OID
    }

    /// Whether that is known to read every page.
    pub fn is_read_by_its_cleanup(&self) -> bool {
        [pg_sys::GIN_AM_OID, pg_sys::GIST_AM_OID, pg_sys::SPGIST_AM_OID]
            .contains(&self.form().relam)
    }

    pub fn is_hnsw(&self) -> bool {
        // SAFETY: a catalog lookup by a C string.
        self.form().relam == unsafe { pg_sys::get_am_oid(c"hnsw".as_ptr(), true) }
    }

    /// An index whose concurrent build has failed, or is not over, may lack entries.
    pub fn is_valid(&self) -> bool {
        // SAFETY: an open index has its `pg_index` row.
        unsafe { (*self.read(|entry| entry.rd_index)).indisvalid }
    }

    pub fn is_partial(&self) -> bool {
        self.stored_tree(pg_sys::Anum_pg_index_indpred).is_some()
    }

    /// The text of the index's expressions or of its predicate. The cached trees are simplified,
    /// which runs users' code.
    pub(in crate::pg) fn stored_tree(&self, column: u32) -> Option<pg_sys::Datum> {
        let (cache, mut is_null) = (pg_sys::SysCacheIdentifier::INDEXRELID, false);
        let row = self.read(|entry| entry.rd_indextuple);
        // SAFETY: an open index has its `pg_index` row.
        let text = unsafe { pg_sys::SysCacheGetAttr(cache as _, row, column as _, &mut is_null) };
        (!is_null).then_some(text)
    }

    /// What scans have read from these indexes. `None` if the server does not count it.
    pub fn reads<'a>(indexes: impl Iterator<Item = &'a Index>) -> Option<IndexReads> {
        let mut reads = IndexReads::default();
        for counters in indexes.map(|index| index.counters()) {
            reads.entries += counters.tuples_returned as u64;
            reads.rows += counters.tuples_fetched as u64;
        }
        // SAFETY: reads a setting.
        unsafe { pg_sys::pgstat_track_counts }.then_some(reads)
    }

    fn gin_meta(&self) -> Option<pg_sys::GinStatsData> {
        (self.form().relam == pg_sys::GIN_AM_OID).then(|| {
            let mut meta = pg_sys::GinStatsData::default();
            // SAFETY: an open GIN index. The routine locks the metapage itself.
            unsafe { pg_sys::ginGetStats(self.raw(), &mut meta) };
            meta
        })
    }

    /// One that `pg_upgrade` has brought from before 9.4 may have lists that are not compressed.
    pub fn is_modern_gin(&self) -> bool {
        self.gin_meta().is_some_and(|meta| meta.ginVersion == ffi::GIN_CURRENT_VERSION as i32)
    }

    /// What a cleanup has to do even with no dead entry, as far as the index itself tells.
    pub fn backlog(&self, heap_pages: Block) -> Option<Backlog> {
        // SAFETY: the index is open, and each routine only reads a metapage of its own method.
        let backlog = unsafe {
            match self.form().relam {
                pg_sys::GIN_AM_OID => Backlog::Pending(self.gin_meta()?.nPendingPages.into()),
                pg_sys::BRIN_AM_OID => Backlog::Unsummarized(Gaps::find(self, heap_pages).pages),
                pg_sys::BTREE_AM_OID => {
                    let is_due = ffi::guarded(|| ffi::_bt_vacuum_needs_cleanup(self.raw()));
                    return is_due.then_some(Backlog::DeletedPages);
                }
                pg_sys::GIST_AM_OID => {
                    return gist::hides_deleted_pages(self).then_some(Backlog::DeletedPages);
                }
                _ => return None,
            }
        };
        Some(backlog).filter(|b| !matches!(b, Backlog::Pending(0) | Backlog::Unsummarized(0)))
    }

    /// Tells a B-tree at once of the pages that a bulk delete has left for a later vacuum to make
    /// reusable. Its cleanup does that too, but a run may stop before then.
    fn note_deleted_pages(&self, stats: &Stats) {
        let pages = stats.pages_deleted.saturating_sub(stats.pages_free);
        if self.is_btree() {
            // SAFETY: the index is open. The routine locks and logs the metapage itself.
            unsafe { ffi::guarded(|| ffi::_bt_set_cleanup_info(self.raw(), pages)) };
        }
    }

    /// Undoes the harm of a cleanup that was cut short, whoever ran it. Only BRIN's does any: the
    /// server's other methods just leave work undone.
    pub fn mend(&self, heap: &VacuumHeap) {
        if self.is_brin() {
            brin::remove_placeholders(self, heap.pages());
        }
    }

    pub fn uses_work_mem(&self) -> bool {
        self.method().amusemaintenanceworkmem
    }

    pub fn worker_may_delete(&self) -> bool {
        self.allows(pg_sys::VACUUM_OPTION_PARALLEL_BULKDEL)
    }

    pub fn worker_may_clean_up(&self, after_bulk_delete: bool) -> bool {
        self.allows(pg_sys::VACUUM_OPTION_PARALLEL_CLEANUP)
            || (!after_bulk_delete && self.allows(pg_sys::VACUUM_OPTION_PARALLEL_COND_CLEANUP))
    }

    pub(in crate::pg) fn info(&self, pass: Pass) -> pg_sys::IndexVacuumInfo {
        let common = compat::index_vacuum_info(pass.heap.raw(), pass.heap.recorded_size().rows);
        pg_sys::IndexVacuumInfo { index: self.raw(), strategy: pass.ring.raw(), ..common }
    }

    /// Removes the entries that point into `dead`. For each entry, `on_entry` hears whether it goes.
    /// That may be under a buffer lock, so it must not sleep.
    pub fn bulk_delete(
        &self,
        pass: Pass,
        dead: DeadSet,
        mut on_entry: impl FnMut(bool),
    ) -> (Option<Stats>, Receipt) {
        let receipt = Receipt::new(self.oid(), dead);
        let stats = self.delete_where(pass, |block, offset| {
            let is_dead = dead.contains(block, offset);
            on_entry(is_dead);
            is_dead
        });
        stats.inspect(|stats| self.note_deleted_pages(stats));
        (stats, receipt)
    }

    fn delete_where<F>(&self, pass: Pass, mut is_dead: F) -> Option<Stats>
    where
        F: FnMut(Block, Offset) -> bool,
    {
        unsafe extern "C-unwind" fn ask<F: FnMut(Block, Offset) -> bool>(
            tid: pg_sys::ItemPointer,
            is_dead: *mut c_void,
        ) -> bool {
            // SAFETY: the method passes a TID and the closure that we gave it.
            unsafe {
                let (halves, offset) = ((*tid).ip_blkid, (*tid).ip_posid);
                let block = u32::from(halves.bi_hi) << 16 | u32::from(halves.bi_lo);
                error::reentry(|| (*is_dead.cast::<F>())(block, offset))
            }
        }
        let mut info = self.info(pass);
        // GIN empties its pending list only in what it takes for the first pass. A later pass
        // would miss the entries of rows that were inserted and have died since.
        let earlier = pass.stats.filter(|_| self.form().relam == pg_sys::GIN_AM_OID);
        let pass = Pass { stats: pass.stats.filter(|_| earlier.is_none()), ..pass };
        // SAFETY: the index is open, and the closure outlives the call.
        let mut stats = self.call(pass, |stats| unsafe {
            pg_sys::index_bulk_delete(&mut info, stats, Some(ask::<F>), (&raw mut is_dead).cast())
        })?;
        if let Some(earlier) = earlier {
            stats.tuples_removed += earlier.tuples_removed;
            stats.pages_newly_deleted += earlier.pages_newly_deleted;
            stats.pages_deleted += earlier.pages_deleted;
        }
        Some(stats)
    }

    pub fn clean_up(&self, pass: Pass, heap_rows: f64, is_estimate: bool) -> Option<Stats> {
        self.mend(pass.heap);
        let mut info = self.info(pass);
        (info.num_heap_tuples, info.estimated_count) = (heap_rows, is_estimate);
        // SAFETY: the index is open.
        self.call(pass, |stats| unsafe { pg_sys::index_vacuum_cleanup(&mut info, stats) })
    }

    fn call(&self, pass: Pass, method: impl FnOnce(*mut Stats) -> *mut Stats) -> Option<Stats> {
        struct Restore(i32);
        impl Drop for Restore {
            fn drop(&mut self) {
                // SAFETY: a variable of this process.
                unsafe { pg_sys::maintenance_work_mem = self.0 };
            }
        }
        let is_parallel = self.method().amparallelvacuumoptions != 0;
        // SAFETY: the method gets null or allocated statistics, as it expects, and returns either.
        unsafe {
            let setting = &raw mut pg_sys::maintenance_work_mem;
            let _restore = Restore(setting.replace(pass.work_mem_kb as i32));
            if is_parallel {
                self.own_stats.set(pass.stats.map_or(std::ptr::null_mut(), |stats| {
                    let copy = pg_sys::palloc(size_of::<Stats>()).cast::<Stats>();
                    copy.write(stats);
                    copy
                }));
            }
            // A setting that an expression changes must not upset the throttle or the next index.
            let call = || settings::undoing(|| method(self.own_stats.get()));
            self.own_stats.set(match is_parallel {
                true => call(),
                false => self.own_memory.get_or_init(Arena::new).enter(call),
            });
            self.own_stats.get().as_ref().copied()
        }
    }
}
