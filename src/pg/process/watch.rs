//! Watches, from a timer, for the deadline, for backends that wait for our locks, and for a pin
//! that we wait for too long.
//!
//! An index access method can be left only by an error. Inside `Watch::interruptible` the timer
//! therefore cancels the statement, and `Watch::caused` tells that error from a user's cancel.
//! Both set the same flag, so the signal of a user's cancel is noted on its way to the server.

use super::deadlock::Pace;
use super::lock::Lock;
use super::throttle::Awaiting;
use super::{lock_tag, proc_array};
use crate::pg::catalog::Class;
use crate::pg::runtime::error::{Code, Error};
use crate::pg::runtime::{ffi, inject, transaction};
use crate::pg::{Oid, check_for_interrupts};
use model::outcome::Outcome;
use once_cell::sync::Lazy;
use pgrx::pg_sys;
use std::ffi::c_int;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicPtr, AtomicU32, Ordering::SeqCst};
use std::time::{Duration, Instant};

/// Soon enough for a backend that waits, and seldom enough to leave the throttle's sleeps whole.
const PERIOD_MS: i32 = 200;
/// A tick that finds no wait for a pin makes up for this many that did. A wait on the heap is a
/// series of tries, and a tick may fall between two.
const TICKS_FORGIVEN: u32 = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    Deadline,
    /// Holds the process that waits.
    Waiter(i32),
    Pin,
}

impl Stop {
    pub fn outcome(self) -> Outcome {
        match self {
            Stop::Deadline => Outcome::OutOfTime,
            Stop::Waiter(_) => Outcome::Yielded,
            Stop::Pin => Outcome::Locked,
        }
    }
}

impl std::fmt::Display for Stop {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Stop::Deadline => write!(out, "the time budget ran out"),
            Stop::Waiter(pid) => write!(out, "process {pid} waited for a lock"),
            Stop::Pin => write!(out, "a page stayed pinned for longer than lock_timeout"),
        }
    }
}

/// What the timer's handler shares with the code that it interrupts.
struct State {
    deadline: Option<Instant>,
    /// Each relation with the weakest lock that conflicts with ours.
    locks: Vec<(u32, pg_sys::LOCKMODE)>,
    database: u32,
    yields: AtomicBool,
    yields_to_snapshots: AtomicBool,
    yields_to_autovacuum: AtomicBool,
    waiter: AtomicI32,
    /// For about how many ticks one of our processes has been waiting for a pin, and for how many
    /// they may.
    pin_ticks: AtomicU32,
    most_pin_ticks: AtomicU32,
    interruptible: AtomicBool,
    /// By the timer.
    cancelled: AtomicBool,
    /// By a user or by a timeout of the statement, which both send `SIGINT`.
    signalled: AtomicBool,
    /// The server's own handling of that signal.
    on_signal: libc::sigaction,
}

static IS_TAKEN: AtomicBool = AtomicBool::new(false);
static WATCHED: AtomicPtr<State> = AtomicPtr::new(std::ptr::null_mut());
static TIMER: Lazy<ffi::TimeoutId::Type> = Lazy::new(|| {
    // SAFETY: the handler is safe to run in a signal.
    unsafe { ffi::guarded(|| ffi::RegisterTimeout(ffi::TimeoutId::USER_TIMEOUT, Some(on_timer))) }
});

pub fn has_passed(deadline: Instant) -> bool {
    Instant::now() >= deadline || inject::is_late()
}

impl State {
    fn may_yield(&self) -> bool {
        self.yields.load(SeqCst) || self.yields_to_snapshots.load(SeqCst)
    }

    fn stop(&self) -> Option<Stop> {
        let waiter = self.waiter.load(SeqCst);
        // The failsafe may come too late to take a cancel back.
        if waiter != 0 && (self.may_yield() || self.cancelled.load(SeqCst)) {
            return Some(Stop::Waiter(waiter));
        }
        if self.is_tired_of_pin() {
            return Some(Stop::Pin);
        }
        self.deadline.is_some_and(has_passed).then_some(Stop::Deadline)
    }

    fn is_tired_of_pin(&self) -> bool {
        self.pin_ticks.load(SeqCst) > self.most_pin_ticks.load(SeqCst)
    }

    /// An access method waits for a pin with no limit, and shows that only as its wait event.
    fn count_pin_wait(&self) {
        // SAFETY: the array of processes stays mapped, and each field is one aligned word.
        let waits = proc_array::entries().any(|process| unsafe {
            let leader = (&raw const (*process).lockGroupLeader).read_volatile();
            let event = (&raw const (*process).wait_event_info).read_volatile();
            [process, leader].contains(&{ pg_sys::MyProc })
                && event & 0xff00_0000 == Awaiting::BufferPin as u32
        });
        let ticks = self.pin_ticks.load(SeqCst);
        if !self.is_tired_of_pin() {
            let ticks = if waits { ticks + 1 } else { ticks.saturating_sub(TICKS_FORGIVEN) };
            self.pin_ticks.store(ticks, SeqCst);
        }
    }

    /// Takes no lock, as a signal handler may not. A torn reading costs one needless or one
    /// late stop, and nothing else.
    fn find_waiter(&self) -> Option<i32> {
        // SAFETY: the array of processes stays mapped, and each field is one aligned word.
        proc_array::entries().find_map(|process| unsafe {
            // A rebuild queues for its own table.
            let tag = proc_array::awaited_lock(process).filter(|_| process != pg_sys::MyProc)?;
            let mode = (&raw const (*process).waitLockMode).read_volatile();
            let flags = (&raw const (*process).statusFlags).read_volatile();
            let is_ours = u32::from(tag.locktag_type) == pg_sys::LockTagType::LOCKTAG_RELATION
                && tag.locktag_field1 == self.database
                && self
                    .locks
                    .iter()
                    .any(|&(oid, least)| oid == tag.locktag_field2 && mode >= least);
            let is_autovacuum = u32::from(flags) & pg_sys::PROC_IS_AUTOVACUUM != 0;
            // As `WaitForOlderSnapshots` counts them.
            let has_snapshot = (&raw const (*process).xmin).read_volatile()
                != pg_sys::InvalidTransactionId
                && u32::from(flags) & pg_sys::PROC_IN_VACUUM == 0;
            let counts = (!is_autovacuum || self.yields_to_autovacuum.load(SeqCst))
                && (has_snapshot || self.yields.load(SeqCst));
            (is_ours && counts).then(|| (&raw const (*process).pid).read_volatile())
        })
    }
}

/// Cuts short the throttle's sleep in each of our workers. Such a sleep can last seconds.
pub fn wake_workers() {
    // SAFETY: a process's entry can always be read. The signal carries no message, and a server
    // process that gets it by mistake only sets its latch.
    unsafe {
        for process in proc_array::entries().filter(|&process| process != pg_sys::MyProc) {
            let pid = (&raw const (*process).pid).read_volatile();
            if pid > 0 && (&raw const (*process).lockGroupLeader).read_volatile() == pg_sys::MyProc
            {
                libc::kill(pid, libc::SIGUSR1);
            }
        }
    }
}

/// Returns the handling of `SIGINT` that was in force, and puts `new` in its place.
fn swap_signal_action(new: Option<&libc::sigaction>) -> libc::sigaction {
    // SAFETY: zeros are a valid action, and the call fails only for a bad signal number.
    unsafe {
        let mut old = std::mem::zeroed();
        libc::sigaction(libc::SIGINT, new.map_or(std::ptr::null(), std::ptr::from_ref), &mut old);
        old
    }
}

unsafe extern "C" fn on_signal(signal: c_int) {
    // SAFETY: this handler is in force only while there is a state. The server's handlers take
    // just the number, and `start` has checked that there is one.
    unsafe {
        let state = &*WATCHED.load(SeqCst);
        // A lock's timeout sends it too, but raises another error, after which the work may go on.
        if !ffi::get_timeout_indicator(ffi::TimeoutId::LOCK_TIMEOUT, false) {
            state.signalled.store(true, SeqCst);
        }
        std::mem::transmute::<usize, extern "C" fn(c_int)>(state.on_signal.sa_sigaction)(signal);
    }
}

unsafe extern "C-unwind" fn on_timer() {
    // SAFETY: the pointer is cleared before its state is freed, by the code that we interrupt.
    let Some(state) = (unsafe { WATCHED.load(SeqCst).as_ref() }) else { return };
    if let Some(pid) = state.may_yield().then(|| state.find_waiter()).flatten() {
        state.waiter.store(pid, SeqCst);
    }
    state.count_pin_wait();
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
}

impl Watch {
    /// With `yields`, a backend that waits for `heap`, or for one of the other relations that we
    /// hold locks on, stops the run.
    pub fn start(
        deadline: Option<Instant>,
        yields: bool,
        heap: &Class,
        others: impl IntoIterator<Item = (Oid, Lock)>,
    ) -> Self {
        // The timer, the signal's handler and their state exist once in a process.
        if IS_TAKEN.swap(true, SeqCst) {
            Error::internal("a watch was started inside another").raise();
        }
        let held = others.into_iter().chain([(heap.oid, Lock::Vacuum)]);
        let state = std::rc::Rc::new(State {
            deadline,
            locks: held.map(|(oid, lock)| (oid.to_u32(), lock.weakest_conflict())).collect(),
            database: lock_tag::relation(heap).locktag_field1,
            yields: AtomicBool::new(yields),
            yields_to_snapshots: AtomicBool::new(false),
            yields_to_autovacuum: AtomicBool::new(false),
            waiter: AtomicI32::new(0),
            pin_ticks: AtomicU32::new(0),
            most_pin_ticks: AtomicU32::new(u32::MAX),
            interruptible: AtomicBool::new(false),
            cancelled: AtomicBool::new(false),
            signalled: AtomicBool::new(false),
            on_signal: swap_signal_action(None),
        });
        let watch = Self { state };
        if watch.can_stop() {
            watch.arm(PERIOD_MS);
        }
        watch
    }

    /// For work that will wait for older snapshots. A backend that waits for us with one means a
    /// deadlock then, so it stops the work now, and before that backend's own look.
    pub fn yield_to_snapshots(&self) {
        self.state.yields_to_snapshots.store(true, SeqCst);
        self.arm(Pace::Gentle.period_ms());
    }

    /// For work that has stalled. Only an autovacuum against wraparound queues for a lock.
    pub fn yield_to_autovacuum(&self) {
        self.state.yields_to_autovacuum.store(true, SeqCst);
    }

    /// A wait for a pin that lasts longer than `patience` stops the work.
    pub fn mind_pins(&self, patience: Duration) {
        let was_armed = self.can_stop();
        let ticks = patience.as_millis().div_ceil(PERIOD_MS as u128).clamp(1, i32::MAX as u128);
        self.state.most_pin_ticks.store(ticks as u32, SeqCst);
        if !was_armed {
            self.arm(PERIOD_MS);
        }
    }

    pub fn has_seen_pin(&self) -> bool {
        self.state.pin_ticks.load(SeqCst) > 0
    }

    /// The work goes on without the page.
    pub fn forget_pin(&self) {
        self.state.pin_ticks.store(0, SeqCst);
    }

    fn arm(&self, period_ms: i32) {
        let (timer, servers) = (*TIMER, self.state.on_signal);
        WATCHED.store(std::rc::Rc::as_ptr(&self.state).cast_mut(), SeqCst);
        if ![libc::SIG_DFL, libc::SIG_IGN].contains(&servers.sa_sigaction) {
            let sa_sigaction = on_signal as *const () as usize;
            swap_signal_action(Some(&libc::sigaction { sa_sigaction, ..servers }));
        }
        inject::start_clock(on_timer);
        // One of the ticks comes just after the deadline.
        let left = self.state.deadline.map(|at| at.saturating_duration_since(Instant::now()));
        let first_ms =
            left.map_or(period_ms, |left| (left.as_millis() % period_ms as u128) as i32 + 2);
        // SAFETY: the timer is registered, and `drop` disables it.
        unsafe {
            let first = pg_sys::GetCurrentTimestamp() + i64::from(first_ms) * 1000;
            ffi::guarded(|| ffi::enable_timeout_every(timer, first, period_ms));
        }
    }

    pub fn can_stop(&self) -> bool {
        self.state.deadline.is_some()
            || self.state.may_yield()
            || self.state.most_pin_ticks.load(SeqCst) < u32::MAX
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

    /// Runs `body`, and undoes it if a stop comes first. Not for parallel mode.
    pub fn attempt<R>(&self, body: impl FnOnce() -> R) -> Result<R, Stop> {
        if !self.can_stop() {
            return Ok(body());
        }
        transaction::attempt(|| self.interruptible(body)).map_err(|error| {
            self.stop().filter(|_| self.caused(&error)).unwrap_or_else(|| error.raise())
        })
    }

    pub fn caused(&self, error: &Error) -> bool {
        error.code == Code::ERRCODE_QUERY_CANCELED
            && self.state.cancelled.load(SeqCst)
            && !self.state.signalled.load(SeqCst)
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        IS_TAKEN.store(false, SeqCst);
        if WATCHED.load(SeqCst) != std::rc::Rc::as_ptr(&self.state).cast_mut() {
            return;
        }
        // SAFETY: the timer is registered, so disabling cannot fail. The flag is this process's.
        unsafe {
            ffi::disable_timeout(*TIMER, false);
            // If another error came first, our cancel must not hit whatever the caller does next.
            let pending = &raw mut pg_sys::QueryCancelPending;
            if self.state.cancelled.load(SeqCst) && pending.read_volatile() != 0 {
                pending.write_volatile(0);
                if self.state.signalled.load(SeqCst) {
                    pending.write_volatile(1);
                }
            }
        }
        swap_signal_action(Some(&self.state.on_signal));
        WATCHED.store(std::ptr::null_mut(), SeqCst);
    }
}
