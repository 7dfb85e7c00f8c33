//! Watches, from a timer, for the deadline and for backends that wait for our locks.
//!
//! An index access method can be left only by an error. Inside `Watch::interruptible` the timer
//! therefore cancels the statement, and `Watch::caused` tells that error from a user's cancel.

use super::error::{Code, Error};
use super::relation::Relation;
use super::{check_for_interrupts, ffi, settings};
use once_cell::sync::Lazy;
use pgrx::pg_sys;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicPtr, Ordering::SeqCst};
use std::time::Instant;

/// Soon enough for a backend that waits, and seldom enough to leave the throttle's sleeps whole.
const PERIOD_MS: i32 = 200;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    Deadline,
    /// Holds the process that waits.
    Waiter(i32),
}

/// What the timer's handler shares with the code that it interrupts.
struct State {
    deadline: Option<Instant>,
    /// Each relation with the weakest lock that conflicts with ours.
    locks: Vec<(u32, pg_sys::LOCKMODE)>,
    database: u32,
    yields: AtomicBool,
    waiter: AtomicI32,
    interruptible: AtomicBool,
    cancelled: AtomicBool,
}

static WATCHED: AtomicPtr<State> = AtomicPtr::new(std::ptr::null_mut());
static TIMER: Lazy<ffi::TimeoutId::Type> = Lazy::new(|| {
    // SAFETY: the handler is safe to run in a signal.
    unsafe { ffi::guarded(|| ffi::RegisterTimeout(ffi::TimeoutId::USER_TIMEOUT, Some(on_timer))) }
});

impl State {
    fn stop(&self) -> Option<Stop> {
        let waiter = self.waiter.load(SeqCst);
        if waiter != 0 && self.yields.load(SeqCst) {
            return Some(Stop::Waiter(waiter));
        }
        self.deadline.filter(|&deadline| Instant::now() >= deadline).map(|_| Stop::Deadline)
    }

    /// Takes no lock, as a signal handler may not. A torn reading costs one needless or one
    /// late stop, and nothing else.
    fn find_waiter(&self) -> Option<i32> {
        // SAFETY: the array of processes and the table of locks stay mapped for good, so even a
        // stale pointer into them can be read.
        unsafe {
            let all = pg_sys::ProcGlobal;
            (0..(*all).allProcCount as usize).map(|at| (*all).allProcs.add(at)).find_map(
                |process| {
                    let lock = (&raw const (*process).waitLock).read_volatile();
                    let tag =
                        (!lock.is_null()).then(|| (&raw const (*lock).tag).read_volatile())?;
                    let mode = (&raw const (*process).waitLockMode).read_volatile();
                    let flags = (&raw const (*process).statusFlags).read_volatile();
                    let is_ours = u32::from(tag.locktag_type)
                        == pg_sys::LockTagType::LOCKTAG_RELATION
                        && tag.locktag_field1 == self.database
                        && self
                            .locks
                            .iter()
                            .any(|&(oid, least)| oid == tag.locktag_field2 && mode >= least);
                    let is_autovacuum = u32::from(flags) & pg_sys::PROC_IS_AUTOVACUUM != 0;
                    (is_ours && !is_autovacuum).then(|| (&raw const (*process).pid).read_volatile())
                },
            )
        }
    }
}

unsafe extern "C-unwind" fn on_timer() {
    // SAFETY: the pointer is cleared before its state is freed, by the code that we interrupt.
    let Some(state) = (unsafe { WATCHED.load(SeqCst).as_ref() }) else { return };
    if let Some(pid) = state.yields.load(SeqCst).then(|| state.find_waiter()).flatten() {
        state.waiter.store(pid, SeqCst);
    }
    // SAFETY: these flags are made to be set by signal handlers. The server sets our latch.
    unsafe {
        let cancel = &raw mut pg_sys::QueryCancelPending;
        if state.interruptible.load(SeqCst) && state.stop().is_some() && cancel.read_volatile() == 0
        {
            state.interruptible.store(false, SeqCst);
            state.cancelled.store(true, SeqCst);
            cancel.write_volatile(1);
            (&raw mut pg_sys::InterruptPending).write_volatile(1);
        }
    }
}

pub struct Watch {
    state: std::rc::Rc<State>,
    had_statement_timeout: bool,
}

impl Watch {
    /// With `yields`, a backend that waits for `heap` or one of `indexes` stops the run.
    pub fn start<'a>(
        deadline: Option<Instant>,
        yields: bool,
        heap: &Relation,
        indexes: impl IntoIterator<Item = &'a Relation>,
    ) -> Self {
        let lock = |relation: &Relation, mode: u32| (relation.oid().to_u32(), mode as i32);
        let indexes = indexes.into_iter().map(|index| lock(index, pg_sys::ShareLock));
        let state = std::rc::Rc::new(State {
            deadline,
            locks: indexes.chain([lock(heap, pg_sys::ShareUpdateExclusiveLock)]).collect(),
            database: heap.read(|entry| entry.rd_lockInfo.lockRelId.dbId).to_u32(),
            yields: AtomicBool::new(yields),
            waiter: AtomicI32::new(0),
            interruptible: AtomicBool::new(false),
            cancelled: AtomicBool::new(false),
        });
        let watch =
            Self { state, had_statement_timeout: settings::statement_time_left().is_some() };
        if watch.can_stop() {
            let timer = *TIMER;
            WATCHED.store(std::rc::Rc::as_ptr(&watch.state).cast_mut(), SeqCst);
            // SAFETY: the timer is registered, and `drop` disables it.
            unsafe {
                let first = pg_sys::GetCurrentTimestamp() + i64::from(PERIOD_MS) * 1000;
                ffi::guarded(|| ffi::enable_timeout_every(timer, first, PERIOD_MS));
            }
        }
        watch
    }

    pub fn can_stop(&self) -> bool {
        self.state.deadline.is_some() || self.state.yields.load(SeqCst)
    }

    pub fn stop(&self) -> Option<Stop> {
        self.state.stop()
    }

    /// Under the failsafe, nothing that waits is more urgent than this run.
    pub fn never_yield(&self) {
        self.state.yields.store(false, SeqCst);
    }

    /// Runs `body`, out of which a stop raises an error. Catch it by aborting a subtransaction.
    pub fn interruptible<R>(&self, body: impl FnOnce() -> R) -> R {
        struct Disarm<'a>(&'a AtomicBool);
        impl Drop for Disarm<'_> {
            fn drop(&mut self) {
                self.0.store(false, SeqCst);
            }
        }
        self.state.interruptible.store(true, SeqCst);
        let armed = Disarm(&self.state.interruptible);
        let result = body();
        drop(armed);
        check_for_interrupts();
        result
    }

    pub fn caused(&self, error: &Error) -> bool {
        let timed_out = self.had_statement_timeout && settings::statement_time_left().is_none();
        error.code == Code::ERRCODE_QUERY_CANCELED
            && self.state.cancelled.load(SeqCst)
            && !timed_out
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        if !WATCHED.swap(std::ptr::null_mut(), SeqCst).is_null() {
            // SAFETY: the timer is registered, so this cannot fail.
            unsafe { ffi::disable_timeout(*TIMER, false) }
        }
    }
}
