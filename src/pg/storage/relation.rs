//! An open, locked relation: what heaps and indexes have in common.

use crate::pg::catalog::Class;
use crate::pg::process::lock::{Lock, Wait};
use crate::pg::{Oid, compat};
use model::Block;
use pgrx::pg_sys;
use std::cell::Cell;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unavailable {
    Dropped,
    Locked,
}

pub struct Relation {
    raw: pg_sys::Relation,
    lock: Lock,
    keeps_lock: Cell<bool>,
    pub class: Class,
}

impl Relation {
    pub fn open(oid: Oid, lock: Lock, wait: Wait) -> Result<Self, Unavailable> {
        let mode = lock as pg_sys::LOCKMODE;
        if !lock.take(oid, wait) {
            return Err(Unavailable::Locked);
        }
        // SAFETY: the relation is opened under the lock, which is released if it is gone.
        unsafe {
            let Some(class) = Class::find(oid) else {
                pg_sys::UnlockRelationOid(oid, mode);
                return Err(Unavailable::Dropped);
            };
            // A connection begins with a shared relation's entry as any database may have saved it,
            // and each has a `relfrozenxid` of its own.
            if class.is_shared {
                pg_sys::RelationCacheInvalidateEntry(oid);
            }
            let raw = pg_sys::relation_open(oid, pg_sys::NoLock as _);
            Ok(Self { raw, lock, keeps_lock: Cell::new(false), class })
        }
    }

    /// Leaves the lock to the end of the transaction.
    pub fn keep_lock(&self) {
        self.keeps_lock.set(true);
    }

    pub(in crate::pg) fn lock(&self) -> Lock {
        self.lock
    }

    pub(in crate::pg) fn raw(&self) -> pg_sys::Relation {
        self.raw
    }

    /// A copy of one field, since an invalidation may rebuild the cache entry in place.
    pub(in crate::pg) fn read<T>(&self, field: impl FnOnce(&pg_sys::RelationData) -> T) -> T {
        // SAFETY: the entry lives while the relation is open.
        field(unsafe { &*self.raw })
    }

    pub(in crate::pg) fn form(&self) -> pg_sys::FormData_pg_class {
        // SAFETY: an open relation has its `pg_class` row.
        unsafe { self.read(|entry| entry.rd_rel).read() }
    }

    pub fn oid(&self) -> Oid {
        self.class.oid
    }

    pub fn name(&self) -> &str {
        &self.class.name
    }

    pub fn filenode(&self) -> u32 {
        self.read(compat::filenode).to_u32()
    }

    /// Of its file's name, for hints in shared memory.
    pub(in crate::pg) fn digest(&self) -> u64 {
        let file = self.read(compat::file_of).map(Oid::to_u32);
        BuildHasherDefault::<DefaultHasher>::new().hash_one(file)
    }

    pub fn pages(&self) -> Block {
        // SAFETY: the relation is open. Only heaps and indexes, which have storage, are asked.
        unsafe {
            pg_sys::RelationGetNumberOfBlocksInFork(self.raw, pg_sys::ForkNumber::MAIN_FORKNUM)
        }
    }

    /// Its cumulative statistics, which are all zero after a crash or a reset.
    pub(in crate::pg) fn counters(&self) -> pg_sys::PgStat_StatTabEntry {
        // SAFETY: the entry, if there is one, is copied at once.
        let entry = unsafe {
            pg_sys::pgstat_fetch_stat_tabentry_ext(self.class.is_shared, self.oid()).as_ref()
        };
        entry.copied().unwrap_or_default()
    }

    pub fn is_temp(&self) -> bool {
        self.form().relpersistence as u8 == pg_sys::RELPERSISTENCE_TEMP
    }

    /// We refuse relations that are new in this transaction, the only permanent ones without WAL.
    pub fn needs_wal(&self) -> bool {
        // SAFETY: an open relation has its `pg_class` row.
        unsafe { (*(*self.raw).rd_rel).relpersistence as u8 == pg_sys::RELPERSISTENCE_PERMANENT }
    }

    /// Created or rewritten by a transaction that can still roll back.
    pub fn is_uncommitted(&self) -> bool {
        self.read(|entry| entry.rd_createSubid != 0 || compat::has_new_storage(entry))
    }

    /// Whether a cursor or an outer query of this connection has it open too.
    pub fn is_in_use(&self) -> bool {
        self.read(|entry| entry.rd_refcnt > 1 + i32::from(entry.rd_isnailed))
    }
}

impl Drop for Relation {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            let release = if self.keeps_lock.get() { pg_sys::NoLock } else { self.lock as u32 };
            // SAFETY: opened once by `open`, with this lock.
            unsafe { pg_sys::relation_close(self.raw, release as pg_sys::LOCKMODE) }
        }
    }
}
