//! A relation whose pages are heap pages, and what a vacuum does to it as a whole.

pub mod columns;
pub mod free_space;
pub mod map_peek;
pub mod moving;
pub mod prune;
pub mod reapable;
pub mod remote;
pub mod visibility_map;
pub mod xact_log;

use super::compat::prune::log_conflict;
use super::process::lock::Lock;
use super::runtime::error::Error;
use super::runtime::settings::EAGER_FAILURE_RATE;
use super::runtime::text;
use super::storage::buffer::{ReadOnly, ReadWrite, Source};
use super::storage::relation::Relation;
use super::{Oid, catalog, compat};
use model::Block;
use model::layout::heap_page::TUPLE_HEADER_SIZE;
use model::layout::xid::Horizon;
use model::policy::strategy::{self, IndexCleanup};
use model::statistics::Size;
use pgrx::pg_sys::{self, StdRdOptIndexCleanup::*};
use std::ops::{Deref, Range};
use std::time::Duration;

pub struct Heap(Relation);

/// A table's replica identity.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Identity {
    Key,
    WholeRow,
    Nothing,
    /// A row filter or a column list does not fit it, so every update fails.
    Unfit,
}

impl Deref for Heap {
    type Target = Relation;

    fn deref(&self) -> &Relation {
        &self.0
    }
}

impl Heap {
    pub fn new(relation: Relation) -> Result<Self, Error> {
        relation.class.check_is_heap()?;
        Ok(Self(relation))
    }

    pub(in crate::pg) fn options(&self) -> Option<pg_sys::StdRdOptions> {
        // SAFETY: a heap's options, if it has any, are this struct.
        unsafe {
            self.read(|entry| entry.rd_options).cast::<pg_sys::StdRdOptions>().as_ref().copied()
        }
    }

    /// TOAST tables take only some options, and the others are left at zero.
    pub fn fillfactor(&self) -> u32 {
        self.options()
            .filter(|_| !self.class.is_toast)
            .map_or(100, |options| options.fillfactor as u32)
    }

    #[allow(non_upper_case_globals)]
    pub fn index_cleanup(&self) -> IndexCleanup {
        match self.options().map(|options| options.vacuum_index_cleanup) {
            Some(STDRD_OPTION_VACUUM_INDEX_CLEANUP_ON) => IndexCleanup::On,
            Some(STDRD_OPTION_VACUUM_INDEX_CLEANUP_OFF) => IndexCleanup::Off,
            _ => IndexCleanup::Auto,
        }
    }

    pub fn may_truncate(&self, asked: Option<bool>) -> bool {
        compat::may_truncate(asked, self.options())
    }

    pub fn eager_failure_rate(&self) -> f64 {
        let (own, servers) = compat::eager_failure_rates(self.options());
        own.or(Some(EAGER_FAILURE_RATE.get()).filter(|&rate| rate >= 0.0)).unwrap_or(servers)
    }

    pub fn recorded_size(&self) -> Size {
        let form = self.form();
        Size { pages: form.relpages as Block, rows: f64::from(form.reltuples) }
    }

    /// `relfrozenxid` and `relminmxid`.
    pub fn frozen_horizon(&self) -> Horizon {
        catalog::frozen_horizon(&self.form())
    }

    /// `relallvisible`.
    pub fn recorded_visible(&self) -> Block {
        self.form().relallvisible as Block
    }

    /// The new `reltuples`, taking the pages that were not read to be as dense as before.
    pub fn estimate_rows(&self, pages: Block, scanned: Block, live: u64) -> f64 {
        // SAFETY: arithmetic on the open relation's statistics.
        unsafe { pg_sys::vac_estimate_reltuples(self.raw(), pages, scanned, live as f64) }
    }

    /// From the tuples that were seen on its pages or, with none, from its columns.
    pub fn lp_dead_capacity(&self, tuple_bytes: u64, tuples: u64) -> u32 {
        let row_bytes = tuple_bytes.checked_div(tuples).unwrap_or_else(|| {
            // SAFETY: the relation is open. Null asks for no cache of the widths.
            let data = unsafe { pg_sys::get_rel_data_width(self.raw(), std::ptr::null_mut()) };
            data as u64 + TUPLE_HEADER_SIZE as u64
        });
        strategy::lp_dead_capacity(row_bytes as u32, self.fillfactor())
    }

    pub fn is_user_catalog(&self) -> bool {
        self.options().is_some_and(|options| options.user_catalog_table)
    }

    /// Whether its changes are logged for logical decoding.
    pub fn can_be_decoded(&self) -> bool {
        // SAFETY: reads a setting.
        self.needs_wal() && unsafe { pg_sys::wal_level } >= pg_sys::WalLevel::WAL_LEVEL_LOGICAL as _
    }

    /// `None` unless a publication sends its updates. Otherwise, how it tells which row is meant.
    pub fn published_identity(&self) -> Option<Identity> {
        let mut publications = pg_sys::PublicationDesc::default();
        // SAFETY: the relation is open, and the result is a local.
        let index = unsafe {
            pg_sys::RelationBuildPublicationDesc(self.raw(), &mut publications);
            pg_sys::RelationGetReplicaIndex(self.raw())
        };
        publications.pubactions.pubupdate.then_some(match self.form().relreplident as u8 {
            _ if !compat::allows_updates(&publications) => Identity::Unfit,
            pg_sys::REPLICA_IDENTITY_FULL => Identity::WholeRow,
            _ if index == pg_sys::InvalidOid => Identity::Nothing,
            _ => Identity::Key,
        })
    }

    /// A column that was told to keep its values in the row, though its type can be TOASTed.
    pub fn column_made_plain(&self) -> Option<String> {
        // SAFETY: an open relation has its descriptor. A name is a C string.
        unsafe {
            let shape = pgrx::PgTupleDesc::from_pg_unchecked(self.read(|entry| entry.rd_att));
            let is_plain = |storage| storage as u8 == pg_sys::TYPSTORAGE_PLAIN;
            let mut columns = shape.iter().filter(|c| !c.attisdropped && is_plain(c.attstorage));
            let column = columns.find(|c| !is_plain(pg_sys::get_typstorage(c.atttypid)))?;
            Some(text::from_server(pg_sys::quote_identifier(column.attname.data.as_ptr())))
        }
    }

    /// Rows deleted since the statistics were reset.
    pub fn deletes(&self) -> u64 {
        self.counters().tuples_deleted as u64
    }

    /// `n_dead_tup`.
    pub fn dead_rows(&self) -> u64 {
        compat::dead_rows(&self.counters())
    }

    /// `vacuum_count`. A crash or a promotion resets it.
    pub fn vacuums(&self) -> u64 {
        self.counters().vacuum_count as u64
    }

    pub fn recorded_free_space(&self, block: Block) -> usize {
        // SAFETY: the relation is open.
        unsafe { pg_sys::GetRecordedFreeSpace(self.raw(), block) }
    }
}

// SAFETY: its pages can only be read.
unsafe impl Source for Heap {
    type Access = ReadOnly;

    fn relation(&self) -> &Relation {
        self
    }
}

/// A heap that is locked for a vacuum. Nothing can be written through any other.
pub struct VacuumHeap {
    heap: Heap,
    /// Those that inserts maintain, and that may so point to a stub. The lock keeps the list still.
    indexes: Vec<Oid>,
}

impl Deref for VacuumHeap {
    type Target = Heap;

    fn deref(&self) -> &Heap {
        &self.heap
    }
}

// SAFETY: `new` has checked the lock.
unsafe impl Source for VacuumHeap {
    type Access = ReadWrite;

    fn relation(&self) -> &Relation {
        self
    }
}

impl VacuumHeap {
    pub fn new(relation: Relation) -> Result<Self, Error> {
        assert_eq!(relation.lock(), Lock::Vacuum, "a vacuum needs its lock");
        let heap = Heap::new(relation)?;
        // SAFETY: the relation is open.
        let mut indexes = unsafe { catalog::index_oids(heap.raw()) };
        indexes.retain(|&index| catalog::is_ready(index));
        Ok(Self { heap, indexes })
    }

    pub(super) fn has_index(&self, index: Oid) -> bool {
        self.indexes.contains(&index)
    }

    /// Hold no lock on a heap page: this locks a page of the free space map.
    pub fn record_free_space(&self, block: Block, bytes: usize) {
        // SAFETY: the relation is open.
        unsafe { pg_sys::RecordPageWithFreeSpace(self.raw(), block, bytes) }
    }

    /// Brings the upper levels of the free space map up to date, so that inserts find the space.
    pub fn publish_free_space(&self, blocks: Range<Block>) {
        // SAFETY: the relation is open.
        unsafe { pg_sys::FreeSpaceMapVacuumRange(self.raw(), blocks.start, blocks.end) }
    }

    /// Writes `records` WAL records, each of which ends a standby's snapshots that can still see the
    /// rows of this deleter.
    pub fn announce_removal(&self, newest_deleter: u64, records: u64) {
        // SAFETY: reads a setting.
        let has_standbys = unsafe { pg_sys::wal_level } > pg_sys::WalLevel::WAL_LEVEL_MINIMAL as _;
        if has_standbys && self.needs_wal() {
            // SAFETY: the relation is open.
            (0..records).for_each(|_| unsafe { log_conflict(self.raw(), newest_deleter) });
        }
    }

    /// Tells the statistics system, and with it autovacuum, that the table was vacuumed.
    pub fn report_vacuum(&self, live: u64, dead: u64, elapsed: Duration) {
        compat::report_vacuum(self.oid(), self.class.is_shared, live as i64, dead as i64, elapsed);
    }

    /// Takes the lock for truncation if it is free. Workers do not conflict with it, so they
    /// must be gone.
    pub fn try_exclusive(&self) -> Option<Exclusive<'_>> {
        // SAFETY: the relation is open.
        unsafe {
            assert!(!pg_sys::IsInParallelMode());
            pg_sys::ConditionalLockRelation(self.raw(), EXCLUSIVE).then(|| Exclusive(self))
        }
    }

    /// Queues for that lock, and every reader queues behind us. So set a `lock_timeout` first.
    pub fn exclusive(&self) -> Exclusive<'_> {
        // SAFETY: the relation is open.
        unsafe {
            assert!(!pg_sys::IsInParallelMode() && pg_sys::LockTimeout > 0);
            pg_sys::LockRelation(self.raw(), EXCLUSIVE);
        }
        Exclusive(self)
    }

    /// Keeps writers out until the transaction ends. They queue behind us, so set a `lock_timeout`.
    pub fn fence_writers(&self) {
        // SAFETY: the relation is open.
        unsafe {
            assert!(pg_sys::LockTimeout > 0);
            pg_sys::LockRelation(self.raw(), pg_sys::ShareLock as _);
        }
    }
}

const EXCLUSIVE: pg_sys::LOCKMODE = pg_sys::AccessExclusiveLock as _;

pub struct Exclusive<'h>(&'h VacuumHeap);

impl Exclusive<'_> {
    pub fn has_waiters(&self) -> bool {
        // SAFETY: we hold this lock.
        unsafe { pg_sys::LockHasWaitersRelation(self.0.raw(), EXCLUSIVE) }
    }

    /// Hold no pin on the heap or its maps: dropping a pinned buffer is a PANIC.
    pub fn truncate(self, pages: Block) {
        // SAFETY: the exclusive lock keeps every other backend out.
        unsafe { pg_sys::RelationTruncate(self.0.raw(), pages) }
    }
}

impl Drop for Exclusive<'_> {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            // SAFETY: taken when this was made.
            unsafe { pg_sys::UnlockRelation(self.0.raw(), EXCLUSIVE) }
        }
    }
}
