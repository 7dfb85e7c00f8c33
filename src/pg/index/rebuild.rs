//! The steps of a concurrent rebuild, and dropping what a stopped one leaves.
//!
//! `REINDEX CONCURRENTLY` calls the same routines of the server's. We differ in that at any moment
//! exactly one of the two indexes is unique. `src/jobs/shrink/README.md` says why.

use super::inspected::Inspected;
use crate::pg::Oid;
use crate::pg::catalog::Class;
use crate::pg::catalog::security::{self, SearchPath};
use crate::pg::heap::{Exclusive, VacuumHeap};
use crate::pg::process::lock::{Excluding, Lock};
use crate::pg::process::lock_tag;
use pgrx::pg_sys;
use std::ffi::{CStr, c_char};

const VACUUM: pg_sys::LOCKMODE = Lock::Vacuum as _;

/// Each method needs a transaction of its own, and all but the waits a snapshot.
///
/// The vacuum's lock on the table and on both indexes lasts until `finish`, or until a rollback.
pub struct Rebuild {
    heap: Class,
    old: Oid,
    pub new: Oid,
    pub method: Oid,
    pub is_unique: bool,
    /// It has no expression and no predicate, so its build reads no other table.
    pub is_plain: bool,
    locked: Vec<pg_sys::LockRelId>,
}

impl Rebuild {
    /// Adds an empty twin of `index`, which nobody uses yet. `heap` is `table`, or its TOAST table.
    pub fn begin(
        table: &VacuumHeap,
        heap: &VacuumHeap,
        index: &Inspected,
        path: SearchPath,
    ) -> Self {
        let (old, form) = (index.oid(), index.form());
        // SAFETY: both relations are open, under locks that keep their definitions as they are.
        unsafe {
            pg_sys::LockRelationOid(old, VACUUM);
            let new = security::as_owner_of(&heap.class, path, || {
                let name = name_beside(old, c"vacuum_ext_ccnew");
                pg_sys::index_concurrently_create_copy(heap.raw(), old, form.reltablespace, name)
            });
            let database = heap.read(|entry| entry.rd_lockInfo.lockRelId.dbId);
            let lock = |relation| {
                let mut id = pg_sys::LockRelId { relId: relation, dbId: database };
                pg_sys::LockRelationIdForSession(&mut id, VACUUM);
                id
            };
            let rebuild = Self {
                locked: [table.oid(), heap.oid(), old, new].map(lock).into(),
                is_plain: pg_sys::RelationGetIndexExpressions(index.raw()).is_null()
                    && pg_sys::RelationGetIndexPredicate(index.raw()).is_null(),
                is_unique: index.is_unique(),
                heap: heap.class.clone(),
                method: form.relam,
                old,
                new,
            };
            pg_sys::CommandCounterIncrement();
            rebuild.set_unique(new, false);
            rebuild
        }
    }

    /// Undoes `begin` in its own transaction, but for the locks.
    pub fn retract(&self) {
        delete(self.new, pg_sys::PERFORM_DELETION_CONCURRENT_LOCK);
    }

    /// Waits for the transactions that may not have heard of the last step.
    pub fn await_holders(&self, of: Excluding) {
        // SAFETY: waits by value, with no snapshot that anybody could wait for in turn.
        unsafe {
            pg_sys::InvalidateCatalogSnapshot();
            pg_sys::WaitForLockers(lock_tag::relation(&self.heap), of as _, true);
        }
    }

    /// Fills the new index, and has writers maintain it. Call it as the table's owner.
    pub fn build(&self) {
        // SAFETY: we hold the locks, and every writer knows of the index.
        unsafe {
            let heap = pg_sys::table_open(self.heap.oid, VACUUM);
            let index = pg_sys::index_open(self.new, Lock::Index as _);
            let info = pg_sys::BuildIndexInfo(index);
            // Only the build takes it for unique, to find duplicates that the old one has let in.
            ((*info).ii_Concurrent, (*info).ii_Unique) = (true, self.is_unique);
            let (is_in_place, may_use_workers) = (false, true);
            pg_sys::index_build(heap, index, info, is_in_place, may_use_workers);
            pg_sys::index_close(index, pg_sys::NoLock as _);
            pg_sys::table_close(heap, pg_sys::NoLock as _);
            let ready = pg_sys::IndexStateFlagsAction::INDEX_CREATE_SET_READY;
            pg_sys::index_set_state_flags(self.new, ready);
        }
    }

    /// Adds the rows that came during the build. Returns the `xmin` and `xmax` of its snapshot.
    pub fn complete(&self) -> (u32, u32) {
        // SAFETY: we hold the locks, and every writer maintains the index.
        unsafe {
            let snapshot = pg_sys::RegisterSnapshot(pg_sys::GetActiveSnapshot());
            pg_sys::validate_index(self.heap.oid, self.new, snapshot);
            let bounds = ((*snapshot).xmin.into(), (*snapshot).xmax.into());
            pg_sys::UnregisterSnapshot(snapshot);
            bounds
        }
    }

    /// An older snapshot may see rows that the new index lacks.
    pub fn await_snapshots(&self, oldest: u32) {
        // SAFETY: as in `await_holders`.
        unsafe {
            pg_sys::InvalidateCatalogSnapshot();
            pg_sys::WaitForOlderSnapshots(oldest.into(), true);
        }
    }

    /// Gives the new index the old one's name and duties. For a unique one, fence the writers first.
    pub fn swap(&self) {
        // SAFETY: we hold the locks, and the new index is complete for every snapshot.
        unsafe {
            pg_sys::index_concurrently_swap(
                self.new,
                self.old,
                name_beside(self.old, c"vacuum_ext_ccold"),
            );
            pg_sys::CacheInvalidateRelcacheByRelid(self.heap.oid);
            pg_sys::CommandCounterIncrement();
        }
        self.set_unique(self.new, true);
        self.set_unique(self.old, false);
    }

    /// Stops writers from maintaining the old index, which no query reads any more. Fence any apply worker.
    pub fn retire_old(&self) {
        // SAFETY: we hold the locks.
        unsafe { pg_sys::index_concurrently_set_dead(self.heap.oid, self.old) }
    }

    /// Drops the old index, which nobody has open any more.
    pub fn finish(&self) {
        delete(self.old, pg_sys::PERFORM_DELETION_CONCURRENT_LOCK);
        for mut id in self.locked.iter().copied() {
            // SAFETY: taken by `begin`. The deletion holds the table until the commit.
            unsafe { pg_sys::UnlockRelationIdForSession(&mut id, VACUUM) }
        }
    }

    fn set_unique(&self, index: Oid, is_unique: bool) {
        if !self.is_unique {
            return;
        }
        let (cache, lock) = (pg_sys::SysCacheIdentifier::INDEXRELID, pg_sys::RowExclusiveLock);
        // SAFETY: changes a fixed field in our own copy of the row, which our lock keeps there.
        unsafe {
            let catalog = pg_sys::table_open(pg_sys::IndexRelationId, lock as _);
            let row =
                pg_sys::SearchSysCacheCopy(cache as _, index.into(), 0.into(), 0.into(), 0.into());
            assert!(!row.is_null(), "a locked index was dropped");
            (*pg_sys::heap_tuple_get_struct::<pg_sys::FormData_pg_index>(row)).indisunique =
                is_unique;
            pg_sys::CatalogTupleUpdate(catalog, &raw mut (*row).t_self, row);
            pg_sys::table_close(catalog, lock as _);
            pg_sys::CacheInvalidateRelcacheByRelid(self.heap.oid);
            pg_sys::CommandCounterIncrement();
        }
    }
}

/// It ends as the names of `REINDEX CONCURRENTLY` do, and tells `leftovers.sql` that it is ours.
fn name_beside(index: Oid, suffix: &CStr) -> *const c_char {
    // SAFETY: catalog look-ups for an index that is locked.
    unsafe {
        let (name, schema) = (pg_sys::get_rel_name(index), pg_sys::get_rel_namespace(index));
        pg_sys::ChooseRelationName(name, std::ptr::null(), suffix.as_ptr(), schema, false)
    }
}

/// Drops an index of the locked table. The lock then stays until the transaction ends.
pub fn drop_index(_: &Exclusive, index: Oid) {
    delete(index, 0);
}

fn delete(index: Oid, flags: u32) {
    let object = pg_sys::ObjectAddress {
        classId: pg_sys::RelationRelationId,
        objectId: index,
        objectSubId: 0,
    };
    let flags = flags | pg_sys::PERFORM_DELETION_INTERNAL;
    // SAFETY: drops by value. An index that is open or needed is an ERROR.
    unsafe {
        pg_sys::performDeletion(&object, pg_sys::DropBehavior::DROP_RESTRICT, flags as i32);
        pg_sys::CommandCounterIncrement();
    }
}
