//! An open, locked relation: what heaps and indexes have in common.

use super::catalog::Class;
use super::deadlock::{self, Pace};
use super::error::{self, Code, Error};
use super::transaction::{Permit, Transactions};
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

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Wait {
    No,
    AtMost(Duration),
    /// As long as the server's own `lock_timeout` allows.
    #[default]
    Yes,
}

impl Lock {
    pub(super) fn weakest_conflict(self) -> pg_sys::LOCKMODE {
        (match self {
            Lock::Inspect => pg_sys::AccessExclusiveLock,
            Lock::Index => pg_sys::ShareLock,
            Lock::Vacuum => pg_sys::ShareUpdateExclusiveLock,
        }) as pg_sys::LOCKMODE
    }

    /// Takes the lock until the transaction ends. False if it is not to be had.
    pub fn take(self, oid: Oid, wait: Wait) -> bool {
        let mode = self as pg_sys::LOCKMODE;
        // SAFETY: locks by value.
        if unsafe { pg_sys::ConditionalLockRelationOid(oid, mode) } {
            return true;
        }
        // A subtransaction's locks pass to the transaction, from which we could not release this
        // one. So it is taken in the name of the resource owner that is current now.
        // SAFETY: a variable of this process.
        let owner = unsafe { pg_sys::CurrentResourceOwner };
        let queue = || {
            deadlock::let_others_look_first();
            // SAFETY: locks by value. A subtransaction's end restores the owner.
            deadlock::as_victim(Pace::Brisk, || unsafe {
                pg_sys::CurrentResourceOwner = owner;
                pg_sys::LockRelationOid(oid, mode);
            });
        };
        let result = match wait {
            Wait::No | Wait::AtMost(Duration::ZERO) => return false,
            Wait::Yes => error::catch(queue),
            Wait::AtMost(time) => transaction::attempt(|| settings::with_lock_timeout(time, queue)),
        };
        let Err(error) = result else { return true };
        // The caller's snapshot is what the other process waits for, and only an error ends it.
        let is_callers = Permit::current_run() == Some(Transactions::Callers);
        match error.code {
            Code::ERRCODE_T_R_DEADLOCK_DETECTED if is_callers => gave_way(error).raise(),
            _ if error.is_about_a_lock() && wait != Wait::Yes => false,
            _ => error.raise(),
        }
    }
}

fn gave_way(deadlock: Error) -> Error {
    let error = Error::new(
        Code::ERRCODE_LOCK_NOT_AVAILABLE,
        "vacuum_ext.vacuum gave up a lock whose holder waits for this statement",
        "Use CALL vacuum_ext.run, which can wait for CREATE INDEX CONCURRENTLY without holding it up.",
    );
    Error { detail: deadlock.detail, ..error }
}

impl Wait {
    /// Runs server code that may wait for a row of a catalog, as for an uncommitted `GRANT`.
    /// A wait that outlasts this one, or is part of a deadlock, is an error.
    pub fn bound<R>(self, pace: Pace, body: impl FnOnce() -> R) -> R {
        /// The server takes some locks for an instant, and those must not fail.
        const LEAST: Duration = Duration::from_millis(100);
        let body = || deadlock::as_victim(pace, body);
        match self {
            // As core's `SKIP_LOCKED`, not to wait is about relations alone.
            Wait::Yes | Wait::No => body(),
            Wait::AtMost(time) => settings::with_lock_timeout(time.max(LEAST), body),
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
        if !lock.take(oid, wait) {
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

    /// Its cumulative statistics, which are all zero after a crash or a reset.
    pub(super) fn counters(&self) -> pg_sys::PgStat_StatTabEntry {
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
            // SAFETY: opened once by `open`, with this lock.
            unsafe { pg_sys::relation_close(self.raw, self.release.get()) }
        }
    }
}
