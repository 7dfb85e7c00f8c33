//! Locks on relations, and how long to wait for them.

use super::deadlock::{self, Pace};
use super::pointer_free::PointerFree;
use super::{lock_tag, proc_array};
use crate::pg::catalog::Class;
use crate::pg::runtime::error::{self, Code, Error};
use crate::pg::runtime::settings;
use crate::pg::runtime::transaction::{self, Permit, Transactions};
use crate::pg::{Oid, compat};
use pgrx::pg_sys;
use std::time::Duration;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum Lock {
    Inspect = pg_sys::AccessShareLock,
    Index = pg_sys::RowExclusiveLock,
    Vacuum = pg_sys::ShareUpdateExclusiveLock,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Wait {
    No,
    AtMost(Duration),
    /// As long as the server's own `lock_timeout` allows.
    #[default]
    Yes,
}

// SAFETY: a tag and a length of time.
unsafe impl PointerFree for Wait {}

impl Lock {
    pub(in crate::pg) fn weakest_conflict(self) -> pg_sys::LOCKMODE {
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

/// Marks a relation as being looked after until the transaction ends. False if somebody else has,
/// and it is not to `wait`. It is not a lock on the relation, so asking makes no run yield.
pub fn claim(class: &Class, wait: bool) -> bool {
    let (tag, mode) = (lock_tag::claim_on(class), pg_sys::ExclusiveLock as _);
    // SAFETY: locks by value.
    let result = unsafe { pg_sys::LockAcquire(&tag, mode, false, !wait) };
    result != pg_sys::LockAcquireResult::LOCKACQUIRE_NOT_AVAIL
}

/// One of our own locks, which lasts through commits and rollbacks for as long as this lives.
pub struct Kept(pg_sys::LOCKTAG, pg_sys::LOCKMODE);

impl Kept {
    /// `job_history` shows the job as running meanwhile.
    pub fn running(run_id: i64) -> Option<Self> {
        Self::take(lock_tag::job(run_id), pg_sys::AccessShareLock as _)
    }

    /// As `claim`, without a wait.
    pub fn claim(class: &Class) -> Option<Self> {
        Self::take(lock_tag::claim_on(class), pg_sys::ExclusiveLock as _)
    }

    /// The cluster's one turn to rebuild an index.
    pub fn rebuild() -> Option<Self> {
        Self::take(lock_tag::rebuild(), pg_sys::ExclusiveLock as _)
    }

    fn take(tag: pg_sys::LOCKTAG, mode: pg_sys::LOCKMODE) -> Option<Self> {
        let (for_session, no_wait) = (true, true);
        // SAFETY: locks by value.
        let result = unsafe { pg_sys::LockAcquire(&tag, mode, for_session, no_wait) };
        (result != pg_sys::LockAcquireResult::LOCKACQUIRE_NOT_AVAIL).then(|| Self(tag, mode))
    }
}

impl Drop for Kept {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            // SAFETY: unlocks by value.
            unsafe { pg_sys::LockRelease(&self.0, self.1, true) };
        }
    }
}

/// Whether another transaction holds a lock for which a vacuum of the table would wait.
pub fn would_block_vacuum(class: &Class) -> bool {
    !Holders::against(class, Lock::Vacuum as _).0.is_empty()
}

/// The autovacuum worker that has the table, and whether it runs against wraparound.
pub fn autovacuum_at(class: &Class) -> Option<(i32, bool)> {
    let holders = Holders::against(class, Lock::Vacuum as _);
    // SAFETY: the array of processes stays mapped, and each field is one aligned word.
    proc_array::entries().filter(|_| !holders.0.is_empty()).find_map(|process| unsafe {
        let flags = u32::from((&raw const (*process).statusFlags).read_volatile());
        let is_it = flags & pg_sys::PROC_IS_AUTOVACUUM != 0
            && holders.include_any(&Holders(vec![compat::transaction_of(process)]));
        let pid = (&raw const (*process).pid).read_volatile();
        is_it.then_some((pid, flags & pg_sys::PROC_VACUUM_FOR_WRAPAROUND != 0))
    })
}

/// Whom a lock that `shrink` queues for keeps out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum Excluding {
    Writers = pg_sys::ShareLock,
    Everybody = pg_sys::AccessExclusiveLock,
}

/// Some transactions that were open at one moment.
#[derive(Default)]
pub struct Holders(Vec<pg_sys::VirtualTransactionId>);

impl Holders {
    /// Those that hold a lock on the table which is in the way.
    pub fn of(table: &Class, excluding: Excluding) -> Self {
        Self::against(table, excluding as _)
    }

    fn against(table: &Class, mode: pg_sys::LOCKMODE) -> Self {
        let mut count = 0;
        // SAFETY: looks a lock up by value, and returns `count` entries.
        unsafe {
            let found = pg_sys::GetLockConflicts(&lock_tag::relation(table), mode, &mut count);
            Self(std::slice::from_raw_parts(found, count as usize).to_vec())
        }
    }

    /// Adds those of this database whose snapshots an index build would wait for.
    pub fn and_snapshots(mut self) -> Self {
        let ignored = pg_sys::PROC_IS_AUTOVACUUM | pg_sys::PROC_IN_VACUUM | pg_sys::PROC_IN_SAFE_IC;
        let (any, mut count) = (pg_sys::InvalidTransactionId, 0);
        // SAFETY: reads the process array under its lock, and returns `count` entries.
        unsafe {
            let found = pg_sys::GetCurrentVirtualXIDs(any, true, false, ignored as i32, &mut count);
            self.0.extend(std::slice::from_raw_parts(found, count as usize));
        }
        self
    }

    pub fn add(&mut self, others: Self) {
        self.0.extend(others.0);
    }

    pub fn include_any(&self, others: &Self) -> bool {
        self.0
            .iter()
            .any(|&one| others.0.iter().any(|&other| compat::is_same_transaction(one, other)))
    }

    pub fn have_ended(&mut self) -> bool {
        // SAFETY: asks by value, and does not wait.
        self.0.retain(|&transaction| !unsafe { pg_sys::VirtualXactLock(transaction, false) });
        self.0.is_empty()
    }
}
