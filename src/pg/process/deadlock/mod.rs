//! Makes sure that we, and not the application, are the victim of a deadlock that we are part of.
//!
//! The server looks for a cycle once in each wait, after `deadlock_timeout`, and cancels whoever
//! finds one. If we wait for the lock of a `CREATE INDEX CONCURRENTLY` and it later waits for our
//! snapshot, our look is over and its own finds the cycle. So a timer has `ProcSleep` look again
//! whenever the waits have changed, long before the other process does.
//!
//! Server code can also begin a wait of ours just before the other process looks. So the timer
//! ticks as fast as it can while such a look is near.

mod wait_log;
mod waits;

use super::throttle::{Awaiting, nap};
use crate::pg::compat;
use crate::pg::runtime::ffi;
use once_cell::sync::Lazy;
use pgrx::pg_sys::{self, TimestampTz};
use std::sync::atomic::{AtomicI32, AtomicI64, Ordering::Relaxed};
use std::time::Duration;
use waits::{Wait, waits};

/// How often the timer looks at the waits.
#[derive(Clone, Copy)]
pub enum Pace {
    /// Around code that does little but wait.
    Brisk = 10,
    /// Around throttled work, whose sleeps each tick cuts short.
    Gentle = 200,
}

impl Pace {
    /// Short enough to see every wait of another process well before its look.
    pub(super) fn period_ms(self) -> i32 {
        // SAFETY: reads a setting.
        (unsafe { pg_sys::DeadlockTimeout } / 4).clamp(FASTEST_MS, self as i32)
    }
}

const FASTEST_MS: i32 = 1;
const FIRST_TICK_US: TimestampTz = 2_000;
/// Another process's look that is due within this time could come before our first.
const TOO_SOON: Duration = Duration::from_millis(30);

static TIMER: Lazy<ffi::TimeoutId::Type> = Lazy::new(|| {
    // SAFETY: the handler is safe to run in a signal.
    unsafe { ffi::guarded(|| ffi::RegisterTimeout(ffi::TimeoutId::USER_TIMEOUT, Some(on_timer))) }
});
/// Digests of the waits at the last two looks. Each state of them gets two, because `ProcSleep`
/// forgets a request that comes while it ends a look.
static LOOKED_AT: [AtomicI64; 2] = [const { AtomicI64::new(0) }; 2];
/// The timer's period while no look is near.
static PERIOD_MS: AtomicI32 = AtomicI32::new(FASTEST_MS);

/// Runs `body`. A wait of its that is part of a deadlock ends in the server's error 40P01.
pub fn as_victim<R>(pace: Pace, body: impl FnOnce() -> R) -> R {
    struct Disarm(ffi::TimeoutId::Type);
    impl Drop for Disarm {
        fn drop(&mut self) {
            // SAFETY: the timer is registered, so this cannot fail.
            unsafe { ffi::disable_timeout(self.0, false) };
        }
    }
    let timer = *TIMER;
    let (_filter, _disarm) = (wait_log::Filter::install(), Disarm(timer));
    PERIOD_MS.store(pace.period_ms(), Relaxed);
    // SAFETY: the timer is registered.
    unsafe {
        let first = pg_sys::GetCurrentTimestamp() + FIRST_TICK_US;
        ffi::guarded(|| ffi::enable_timeout_every(timer, first, pace.period_ms()));
    }
    body()
}

/// Call it before queueing for a lock: a process that waits for us may be about to look.
pub(in crate::pg) fn let_others_look_first() {
    let is_imminent = |wait: &Wait| wait.overdue_us().unsigned_abs() < TOO_SOON.as_micros() as u64;
    // SAFETY: this is not a signal handler.
    if waits().any(|wait| is_imminent(&wait) && unsafe { compat::holds_lock(&wait.lock) }) {
        nap(TOO_SOON * 2, Awaiting::Neighbour);
    }
}

/// Fast ticks cut the throttle's sleeps short, and busy servers always have waits for rows. So
/// those count only if somebody waits for a table of this database too.
fn next_period_ms() -> i32 {
    let period = PERIOD_MS.load(Relaxed);
    let near = -2000 * i64::from(period)..TOO_SOON.as_micros() as i64;
    let others = || waits().filter(|wait| !wait.is_ours);
    // SAFETY: a variable of this process.
    let database = unsafe { pg_sys::MyDatabaseId }.to_u32();
    let is_for_table = |wait: Wait| {
        u32::from(wait.lock.locktag_type) == pg_sys::LockTagType::LOCKTAG_RELATION
            && wait.lock.locktag_field1 == database
    };
    let is_urgent =
        others().any(is_for_table) && others().any(|wait| near.contains(&wait.overdue_us()));
    if is_urgent { FASTEST_MS } else { period }
}

unsafe extern "C-unwind" fn on_timer() {
    look_if_due();
    // The period counts from the end of our work, or a slow tick would leave no time for the look.
    let period = next_period_ms();
    // SAFETY: the server calls us only while no other code is changing its timers, and it has
    // taken this one off its list. Afterwards it adds the period to the time that we give here.
    unsafe { ffi::enable_timeout_every(*TIMER, ffi::GetCurrentTimestamp(), period) };
}

fn look_if_due() {
    if !waits().any(|wait| wait.is_ours) {
        return;
    }
    // A look cancels an autovacuum that is in our way, so take one only if a cycle is possible.
    // SAFETY: we are asleep in `ProcSleep`, which leaves the table of locks alone.
    let is_for_us = |wait: Wait| !wait.is_ours && unsafe { compat::holds_lock(&wait.lock) };
    let digest = waits().fold(0i64, |digest, wait| digest.rotate_left(7) ^ wait.since);
    let [last, earlier] = &LOOKED_AT;
    let is_new = || {
        let previous = last.swap(digest, Relaxed);
        [earlier.swap(previous, Relaxed), previous] != [digest; 2]
    };
    if waits().any(is_for_us) && is_new() {
        // SAFETY: the handler of the server's own timer.
        unsafe { ffi::CheckDeadLockAlert() };
    }
}
