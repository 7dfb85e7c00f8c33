//! This process's part of the cost-based delay.
//!
//! Index access methods sleep in the server's `vacuum_delay_point`, which has no hook. So every
//! process sleeps there, at its share of the rate, and the server's shared balance is not used.

pub mod commons;
pub mod wal;

use super::usage::Usage;
use crate::pg::{check_for_interrupts, compat};
use model::policy::throttle::Rate;
use pgrx::pg_sys;
use std::cell::Cell;
use std::time::{Duration, Instant};

pub struct Throttle {
    whole: Cell<Rate>,
    sharers: Cell<u32>,
    /// What the server's variables held before.
    saved: Rate,
}

impl Throttle {
    /// On 15 this writes the settings themselves, so start it after workers have copied them.
    pub fn start(rate: Rate) -> Self {
        // SAFETY: variables of this process.
        unsafe {
            pg_sys::VacuumCostActive = rate.is_on();
            pg_sys::VacuumCostBalance = 0;
            pg_sys::VacuumSharedCostBalance = std::ptr::null_mut();
            pg_sys::VacuumActiveNWorkers = std::ptr::null_mut();
        }
        Self { whole: Cell::new(rate), sharers: Cell::new(1), saved: compat::swap_rate(rate) }
    }

    pub fn is_on(&self) -> bool {
        self.whole.get().is_on()
    }

    pub fn lift(&self) {
        self.whole.set(Rate { delay_ms: 0.0, ..self.whole.get() });
        // SAFETY: variables of this process.
        unsafe { (pg_sys::VacuumCostActive, pg_sys::VacuumCostBalance) = (false, 0) };
    }

    /// Goes by another whole rate from now on.
    pub fn change(&self, rate: Rate) {
        if self.whole.replace(rate) != rate {
            // SAFETY: a variable of this process.
            unsafe { pg_sys::VacuumCostActive = rate.is_on() };
            compat::swap_rate(self.rate());
        }
    }

    /// Takes one part in `sharers` of the rate from now on. It never sleeps.
    pub fn share(&self, sharers: u32) {
        if self.is_on() && self.sharers.replace(sharers) != sharers {
            compat::swap_rate(self.rate());
        }
    }

    fn rate(&self) -> Rate {
        self.whole.get().share(self.sharers.get())
    }

    /// `None` unless this process is throttled.
    pub fn reads_per_sleep() -> Option<usize> {
        // SAFETY: variables of this process.
        let cost = unsafe { pg_sys::VacuumCostActive.then_some(pg_sys::VacuumCostPageMiss) }?;
        (compat::cost_limit() as usize).checked_div(cost as usize)
    }

    /// For pages that the server does not see being read.
    pub fn charge_reads(&self, pages: u32) {
        // SAFETY: variables of this process.
        unsafe {
            pg_sys::VacuumCostBalance +=
                i32::from(self.is_on()) * pages as i32 * pg_sys::VacuumCostPageMiss
        };
    }

    fn balance() -> f64 {
        // SAFETY: a variable of this process.
        f64::from(unsafe { pg_sys::VacuumCostBalance })
    }

    /// Serves interrupts, and sleeps if that is due. Returns the milliseconds slept.
    /// Call it with no buffer lock held.
    #[inline]
    pub fn pause(&self) -> f64 {
        check_for_interrupts();
        if !self.is_on() || Self::balance() < f64::from(self.rate().limit) {
            return 0.0;
        }
        let (rate, started) = (self.rate(), Instant::now());
        let due = rate.ms_for(Self::balance()).min(4.0 * rate.delay_ms);
        compat::delay_point();
        let slept = started.elapsed().as_secs_f64() * 1e3;
        // A signal cuts the sleep short, and the server then forgives the rest. We do not.
        // SAFETY: a variable of this process.
        unsafe { pg_sys::VacuumCostBalance = ((due - slept).max(0.0) / rate.ms_for(1.0)) as i32 };
        slept
    }

    /// Runs code that sleeps by itself. Nothing reports those sleeps, so the milliseconds that
    /// are returned follow from the cost that it paid off.
    pub fn meter<R>(&self, body: impl FnOnce() -> R) -> (R, f64) {
        let (usage, balance, started) = (Usage::now(), Self::balance(), Instant::now());
        let result = body();
        let paid = (usage.elapsed().cost() + balance - Self::balance()).max(0.0);
        (result, self.rate().ms_for(paid).min(started.elapsed().as_secs_f64() * 1e3))
    }
}

impl Drop for Throttle {
    /// After an error too, or the connection's next statements would be throttled.
    fn drop(&mut self) {
        self.lift();
        compat::swap_rate(self.saved);
    }
}

/// What `pg_stat_activity` shows during a nap.
#[derive(Clone, Copy)]
#[repr(u32)]
pub enum Awaiting {
    /// The class of its own that this wait has in every version.
    BufferPin = 0x0400_0000,
    /// Another process or a standby, which needs a moment.
    Neighbour = pg_sys::PG_WAIT_EXTENSION,
    Throttle = pg_sys::WaitEventTimeout::WAIT_EVENT_VACUUM_DELAY,
    TruncationLock = pg_sys::WaitEventTimeout::WAIT_EVENT_VACUUM_TRUNCATE,
}

/// Sleeps, and serves interrupts. It may return early.
pub fn nap(time: Duration, event: Awaiting) {
    let events = pg_sys::WL_LATCH_SET | pg_sys::WL_TIMEOUT | pg_sys::WL_EXIT_ON_PM_DEATH;
    // SAFETY: waits on this process's own latch.
    unsafe {
        pg_sys::WaitLatch(pg_sys::MyLatch, events as i32, time.as_millis() as _, event as u32);
        pg_sys::ResetLatch(pg_sys::MyLatch);
    }
    check_for_interrupts();
}
