//! A relation whose pages are heap pages, and what a vacuum does to it as a whole.

use super::deadlock::Pace;
use super::error::Error;
use super::relation::{Relation, Wait};
use super::{aging, catalog, compat, lock_tag};
use crate::model::Block;
use crate::model::aging::{Clock, OwnAges};
use crate::model::heap_page::TUPLE_HEADER_SIZE;
use crate::model::map::Counts;
use crate::model::strategy::{self, IndexCleanup};
use crate::model::xid::{Cutoffs, Horizon};
use pgrx::pg_sys::{self, StdRdOptIndexCleanup::*};
use std::ops::{Deref, Range};
use std::time::Duration;

pub struct Heap(Relation);

impl Deref for Heap {
    type Target = Relation;

    fn deref(&self) -> &Relation {
        &self.0
    }
}

/// A relation's size as `pg_class` stores it. Rows are -1 until they have been counted.
#[derive(Clone, Copy, Debug)]
pub struct Size {
    pub pages: Block,
    pub rows: f64,
}

impl Heap {
    pub fn new(relation: Relation) -> Result<Self, Error> {
        relation.class.check_is_heap()?;
        Ok(Self(relation))
    }

    pub(super) fn options(&self) -> Option<pg_sys::StdRdOptions> {
        // SAFETY: a heap's options, if it has any, are this struct.
        unsafe {
            self.read(|entry| entry.rd_options).cast::<pg_sys::StdRdOptions>().as_ref().copied()
        }
    }

    /// TOAST tables take only some options, and the others are left at zero.
    fn fillfactor(&self) -> u32 {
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

    /// The limits that `VACUUM` would use with these ages, and whether it would be aggressive.
    pub fn cutoffs(&self, freeze: bool, own: OwnAges) -> (Cutoffs, bool) {
        let ages = if freeze {
            [0; 4]
        } else if own == OwnAges::default() {
            [-1; 4]
        } else {
            let Clock { xids, mxids, .. } = aging::clock(Some(self), own);
            [xids.min_age(), xids.table_age(), mxids.min_age(), mxids.table_age()].map(|a| a as i32)
        };
        compat::cutoffs(self, ages)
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

    /// Rows deleted since the statistics were reset.
    pub fn deletes(&self) -> u64 {
        self.counters().tuples_deleted as u64
    }

    /// Hold no lock on a heap page: this locks a page of the free space map.
    pub fn record_free_space(&self, block: Block, bytes: usize) {
        // SAFETY: the relation is open.
        unsafe { pg_sys::RecordPageWithFreeSpace(self.raw(), block, bytes) }
    }

    pub fn recorded_free_space(&self, block: Block) -> usize {
        // SAFETY: the relation is open.
        unsafe { pg_sys::GetRecordedFreeSpace(self.raw(), block) }
    }

    /// Brings the upper levels of the free space map up to date, so that inserts find the space.
    pub fn publish_free_space(&self, blocks: Range<Block>) {
        // SAFETY: the relation is open.
        unsafe { pg_sys::FreeSpaceMapVacuumRange(self.raw(), blocks.start, blocks.end) }
    }

    /// Tells the statistics system, and with it autovacuum, that the table was vacuumed.
    pub fn report_vacuum(&self, live: u64, dead: u64, elapsed: Duration) {
        compat::report_vacuum(self, live as i64, dead as i64, elapsed);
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
}

const EXCLUSIVE: pg_sys::LOCKMODE = pg_sys::AccessExclusiveLock as _;

pub struct Exclusive<'h>(&'h Heap);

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
            // SAFETY: taken by `try_exclusive`.
            unsafe { pg_sys::UnlockRelation(self.0.raw(), EXCLUSIVE) }
        }
    }
}

/// A new `pg_class` row. It is written in place, so a rollback does not undo it.
pub struct Statistics {
    pub size: Size,
    pub map: Counts,
    /// `None` leaves the flags alone, as one must in a transaction that others share.
    pub has_index: Option<bool>,
    /// `None` leaves `relfrozenxid` and `relminmxid` alone.
    pub horizon: Option<Horizon>,
}

impl Statistics {
    /// Returns whether `relfrozenxid` moved. Not for parallel mode.
    pub fn write(&self, relation: &Relation, wait: Wait) -> bool {
        let facts = || {
            let form = relation.form();
            (form.relpages, form.reltuples, form.relallvisible, catalog::frozen_horizon(&form))
        };
        let before = facts();
        let advanced = wait.bound(Pace::Brisk, || compat::write_statistics(relation, self));
        // SAFETY: before 15.16 and its contemporaries, our own cache sees the row only after this.
        unsafe { pg_sys::CommandCounterIncrement() };
        if self.has_index.is_none() && facts() != before {
            announce(relation);
        }
        advanced
    }
}

/// Makes every backend drop its copies of the relation's `pg_class` row now.
///
/// Before 15.16 and its contemporaries, an in-place update says so only at the commit, and never
/// after a rollback. In the caller's transaction our lock goes before that. The next holder could
/// then write its stale copy back, and put `relfrozenxid` behind `datfrozenxid`.
fn announce(relation: &Relation) {
    use pg_sys::SysCacheIdentifier::{RELNAMENSP, RELOID};
    use pg_sys::{
        Datum, SharedInvalCatcacheMsg, SharedInvalRelcacheMsg, SharedInvalidationMessage,
    };
    let (form, none) = (relation.form(), Datum::from(0));
    // SAFETY: each cache gets the keys that it is declared with. A needless message is harmless.
    unsafe {
        let row = |cache: u32, [first, second]: [Datum; 2]| SharedInvalidationMessage {
            cc: SharedInvalCatcacheMsg {
                id: cache as i8,
                dbId: pg_sys::MyDatabaseId,
                hashValue: pg_sys::GetSysCacheHashValue(cache as i32, first, second, none, none),
            },
        };
        let entry = SharedInvalRelcacheMsg {
            id: pg_sys::SHAREDINVALRELCACHE_ID as i8,
            dbId: relation.read(|entry| entry.rd_lockInfo.lockRelId.dbId),
            relId: relation.oid(),
        };
        let messages = [
            row(RELOID, [relation.oid().into(), none]),
            row(RELNAMENSP, [form.relname.data.as_ptr().into(), form.relnamespace.into()]),
            SharedInvalidationMessage { rc: entry },
        ];
        pg_sys::SendSharedInvalidMessages(messages.as_ptr(), messages.len() as i32);
    }
}

/// Whether the table is so near wraparound that nothing but freezing matters.
pub fn failsafe_is_due(cutoffs: &Cutoffs) -> bool {
    compat::failsafe_is_due(cutoffs)
}

/// Advances `datfrozenxid`, which lets the server cut its commit log.
pub fn update_database_horizon(wait: Wait) {
    // SAFETY: the server takes this lock and leaves it to the commit. Other vacuums wait for it,
    // and it guards only the function's own work, so it goes at once.
    wait.bound(Pace::Brisk, || unsafe {
        pg_sys::vac_update_datfrozenxid();
        pg_sys::LockRelease(&lock_tag::database_horizon(), pg_sys::ExclusiveLock as _, false);
    });
}
