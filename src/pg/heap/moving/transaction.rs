//! The transaction in which rows move, and how little it lets others wait.

use crate::pg::process::deadlock::{self, Pace};
use crate::pg::runtime::error::Error;
use crate::pg::runtime::{settings, transaction};
use pgrx::pg_sys;
use std::time::Duration;

/// Whoever queues behind us waits this long, and then for as long as we hold the lock.
const LONGEST_WAIT: Duration = Duration::from_millis(50);

/// Call it before the transaction's first snapshot.
///
/// A predicate lock on a tuple does not follow an update. The server's proof that this is enough
/// needs the updater to be serializable too.
pub fn make_serializable() {
    // SAFETY: variables of this process, which the next transaction sets afresh.
    unsafe {
        assert!(!pg_sys::FirstSnapshotSet, "the transaction has its snapshot");
        pg_sys::XactIsoLevel = pg_sys::XACT_SERIALIZABLE as i32;
    }
}

/// Runs `body` in a subtransaction in which every wait for a lock fails soon: long before the
/// application could be found in a deadlock with us, and be made its victim.
pub fn without_waiting<R>(body: impl FnOnce() -> R) -> Result<R, Error> {
    // SAFETY: reads a setting, which is positive.
    let deadlock_timeout = Duration::from_millis(unsafe { pg_sys::DeadlockTimeout } as u64);
    waiting_at_most(LONGEST_WAIT.min(deadlock_timeout / 4), body)
}

/// The same for a wait that may be longer. We are the victim of any deadlock.
pub fn waiting_at_most<R>(time: Duration, body: impl FnOnce() -> R) -> Result<R, Error> {
    let body = || deadlock::as_victim(Pace::Brisk, body);
    transaction::attempt(|| settings::with_lock_timeout(time, body))
}

/// Until a lazy commit is on disk, its rows get no hints and no standby hears of it.
pub fn flush_commits() {
    // SAFETY: the end of this process's last commit record, or zero.
    unsafe { pg_sys::XLogFlush(pg_sys::XactLastCommitEnd) }
}
