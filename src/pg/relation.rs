//! An open, locked relation: what heaps and indexes have in common.

use super::catalog::Class;
use super::error::Code;
use super::{Oid, compat, settings, transaction};
use crate::model::Block;
use pgrx::pg_sys;
use std::cell::Cell;
use std::time::Duration;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum Lock {
    Inspect = pg_sys::AccessShareLock,
    Index = pg_sys::RowExclusiveLock,
    Vacuum = pg_sys::ShareUpdateExclusiveLock,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unavailable {
    Dropped,
    Locked,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wait {
    No,
    AtMost(Duration),
    /// As long as the server's own `lock_timeout` allows.
    Yes,
}

fn acquire(oid: Oid, mode: pg_sys::LOCKMODE, wait: Wait) -> bool {
    // SAFETY: locks by value.
    let lock = || unsafe { pg_sys::LockRelationOid(oid, mode) };
    // SAFETY: as above.
    let try_lock = || unsafe { pg_sys::ConditionalLockRelationOid(oid, mode) };
    match wait {
        Wait::No => try_lock(),
        Wait::Yes => {
            lock();
            true
        }
        Wait::AtMost(time) => {
            // A subtransaction's locks pass to the transaction, from which we could not release
            // this one. So it is taken in the name of the resource owner that is current now.
            // SAFETY: variables of this process. The subtransaction's end restores the owner.
            let owner = unsafe { pg_sys::CurrentResourceOwner };
            let lock = || {
                // SAFETY: as above.
                unsafe { pg_sys::CurrentResourceOwner = owner };
                lock();
            };
            try_lock()
                || match transaction::attempt(|| settings::with_lock_timeout(time, lock)) {
                    Err(error) if error.code != Code::ERRCODE_LOCK_NOT_AVAILABLE => error.raise(),
                    result => result.is_ok(),
                }
        }
    }
}

pub struct Relation {
    raw: pg_sys::Relation,
    /// The lock to release on closing.
    release: Cell<pg_sys::LOCKMODE>,
    pub class: Class,
}

impl Relation {
    pub fn open(oid: Oid, lock: Lock, wait: Wait) -> Result<Self, Unavailable> {
        let mode = lock as pg_sys::LOCKMODE;
        if !acquire(oid, mode, wait) {
            return Err(Unavailable::Locked);
        }
        // SAFETY: the relation is opened under the lock, which is released if it is gone.
        unsafe {
            let Some(class) = Class::find(oid) else {
                pg_sys::UnlockRelationOid(oid, mode);
                return Err(Unavailable::Dropped);
            };
            let raw = pg_sys::relation_open(oid, pg_sys::NoLock as _);
            Ok(Self { raw, release: Cell::new(mode), class })
        }
    }

    /// Leaves the lock to the end of the transaction.
    pub fn keep_lock(&self) {
        self.release.set(pg_sys::NoLock as _);
    }

    pub(super) fn raw(&self) -> pg_sys::Relation {
        self.raw
    }

    /// A copy of one field, since an invalidation may rebuild the cache entry in place.
    pub(super) fn read<T>(&self, field: impl FnOnce(&pg_sys::RelationData) -> T) -> T {
        // SAFETY: the entry lives while the relation is open.
        field(unsafe { &*self.raw })
    }

    pub(super) fn form(&self) -> pg_sys::FormData_pg_class {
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

    pub fn pages(&self) -> Block {
        // SAFETY: the relation is open. Only heaps and indexes, which have storage, are asked.
        unsafe {
            pg_sys::RelationGetNumberOfBlocksInFork(self.raw, pg_sys::ForkNumber::MAIN_FORKNUM)
        }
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
            // SAFETY: opened once by `open`, with this lock.
            unsafe { pg_sys::relation_close(self.raw, self.release.get()) }
        }
    }
}
