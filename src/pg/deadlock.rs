//! Makes sure that we, and not the application, are the victim of a deadlock that we are part of.
//!
//! The server looks for a cycle once in each wait, after `deadlock_timeout`, and cancels whoever
//! finds one. If we wait for the lock of a `CREATE INDEX CONCURRENTLY` and it later waits for our
//! snapshot, our look is over and its own finds the cycle. So a timer has `ProcSleep` look again
//! whenever the waits have changed, long before the other process does.

use super::throttle::{Awaiting, nap};
use super::{ffi, processes};
use once_cell::sync::Lazy;
use pgrx::pg_sys::{self, LockTagType, TimestampTz};
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::time::Duration;

/// How often the timer looks at the waits.
#[derive(Clone, Copy)]
pub enum Pace {
    /// Around code that does little but wait.
    Brisk = 10,
    /// Around throttled work, whose sleeps each tick cuts short.
    Gentle = 200,
}

const FIRST_TICK_US: TimestampTz = 2_000;
/// Another process's look that is due within this time could come before our first.
const TOO_SOON: Duration = Duration::from_millis(30);

static TIMER: Lazy<ffi::TimeoutId::Type> = Lazy::new(|| {
    // SAFETY: the handler is safe to run in a signal.
    unsafe { ffi::guarded(|| ffi::RegisterTimeout(ffi::TimeoutId::USER_TIMEOUT, Some(on_timer))) }
});
/// A digest of the waits as they were at the last look.
static LOOKED_AT: AtomicI64 = AtomicI64::new(0);

/// Runs `body`. A wait of its that is part of a deadlock ends in the server's error 40P01.
pub fn as_victim<R>(pace: Pace, body: impl FnOnce() -> R) -> R {
    struct Disarm(ffi::TimeoutId::Type);
    impl Drop for Disarm {
        fn drop(&mut self) {
            // SAFETY: the timer is registered, so this cannot fail.
            unsafe { ffi::disable_timeout(self.0, false) }
        }
    }
    let timer = *TIMER;
    // SAFETY: the timer is registered.
    unsafe {
        let first = pg_sys::GetCurrentTimestamp() + FIRST_TICK_US;
        ffi::guarded(|| ffi::enable_timeout_every(timer, first, pace as i32));
    }
    let _disarm = Disarm(timer);
    body()
}

/// Call it before queueing for a lock: a process that waits for us may be about to look.
pub(super) fn let_others_look_first() {
    // SAFETY: reads the clock and a setting.
    let due = unsafe { pg_sys::GetCurrentTimestamp() - i64::from(pg_sys::DeadlockTimeout) * 1000 };
    let is_imminent = |wait: &Wait| wait.since.abs_diff(due) < TOO_SOON.as_micros() as u64;
    if waits().any(|wait| wait.may_be_for_us && is_imminent(&wait)) {
        nap(TOO_SOON * 2, Awaiting::Neighbour);
    }
}

struct Wait {
    is_ours: bool,
    may_be_for_us: bool,
    since: TimestampTz,
}

/// Takes no lock, as a signal handler may not. A torn reading is put right at the next tick.
fn waits() -> impl Iterator<Item = Wait> {
    // SAFETY: the array of processes stays mapped, and each field is one aligned word.
    processes::entries().filter_map(|process| unsafe {
        let tag = processes::awaited_lock(process)?;
        let since = (&raw const (*process).waitStart.value).read_volatile().cast_signed();
        let (is_ours, our_xid) = (process == pg_sys::MyProc, u32::from((*pg_sys::MyProc).xid));
        // Waits for rows are common, and a needless look would cancel an autovacuum early.
        let may_be_for_us = match u32::from(tag.locktag_type) {
            LockTagType::LOCKTAG_TRANSACTION => our_xid != 0,
            LockTagType::LOCKTAG_TUPLE | LockTagType::LOCKTAG_RELATION_EXTEND => false,
            _ => true,
        };
        (since != 0).then_some(Wait { is_ours, may_be_for_us: may_be_for_us && !is_ours, since })
    })
}

unsafe extern "C-unwind" fn on_timer() {
    let (mut we_wait, mut they_wait, mut digest) = (false, false, 0i64);
    for wait in waits() {
        we_wait |= wait.is_ours;
        they_wait |= wait.may_be_for_us;
        digest = digest.rotate_left(7) ^ wait.since;
    }
    if we_wait && they_wait && LOOKED_AT.swap(digest, Relaxed) != digest {
        // SAFETY: this is the handler of the server's own timer.
        unsafe { ffi::CheckDeadLockAlert() }
    }
}
