//! Gets a lock that keeps the application out, from a table that is never idle.
//!
//! Whoever comes meanwhile queues behind us. So the first wait is short, a later one is as long as
//! the transactions in the way were seen to take, and none begins while one of those is still open.

use super::account::Halt;
use super::work::{TRANSACTIONS, Work, patience};
use crate::pg::Oid;
use crate::pg::catalog::Class;
use crate::pg::heap::VacuumHeap;
use crate::pg::heap::moving::transaction::waiting_at_most;
use crate::pg::process::lock::{Excluding, Holders};
use crate::pg::process::throttle::{Awaiting, nap};
use crate::pg::stats::progress::Phase;
use std::time::{Duration, Instant};

const FIRST_WAIT: Duration = Duration::from_millis(50);
/// Kept back from `lock_timeout`, for the work under the lock.
const HOLD: Duration = Duration::from_millis(150);
const TRIES: u32 = 8;
/// A longer wait for one transaction may take only this part of the time that is left.
const BUDGET_FRACTION: u32 = 4;
const LEAST_PATIENCE: Duration = Duration::from_secs(1);
const POLL: Duration = Duration::from_millis(5);

pub const BRIEFLY: Queue = Queue::new(Excluding::Everybody, Duration::from_secs(2));

#[derive(Clone, Copy)]
pub struct Queue {
    pub excluding: Excluding,
    /// How long a transaction that is in the way is waited for, outside the queue.
    pub patience: Duration,
    /// The work is due even when the time is up.
    pub ignores_budget: bool,
}

impl Queue {
    pub const fn new(excluding: Excluding, patience: Duration) -> Self {
        Self { excluding, patience, ignores_budget: false }
    }

    /// Calls `turn` until it gives something. It is told how long it may queue for a lock on `table`.
    pub fn persist<R>(
        self,
        work: &mut Work,
        table: Oid,
        mut turn: impl FnMut(&mut Work, Duration) -> Result<Option<R>, Halt>,
    ) -> Result<Option<R>, Halt> {
        let order = work.order;
        let next = &order.waits[usize::from(self.excluding == Excluding::Everybody)];
        let longest = order.lock_timeout - HOLD.min(order.lock_timeout / 2);
        let holders = || {
            let find = || Class::find(table).map(|class| Holders::of(&class, self.excluding));
            TRANSACTIONS.each(find).unwrap_or_default()
        };
        for _ in 0..TRIES {
            let (started, wait) = (Instant::now(), next.get().max(FIRST_WAIT).min(longest));
            let left = work.request.time_left().filter(|_| !self.ignores_budget);
            if let Some(result) = turn(work, wait.min(left.unwrap_or(wait)))? {
                return Ok(Some(result));
            }
            if !self.outlast(work, holders())? {
                break;
            }
            next.set((wait * 2).max(started.elapsed().mul_f64(1.5)));
            // The application gets at least as long as it has lost.
            let rest = Instant::now() + patience(wait);
            self.until(work, || Instant::now() >= rest)?;
        }
        Ok(None)
    }

    /// False if one of them is still open when the patience is at an end.
    pub fn outlast(self, work: &Work, mut holders: Holders) -> Result<bool, Halt> {
        let mut stubborn = work.order.stubborn.borrow_mut();
        // Another partition has waited for it already.
        if !stubborn.have_ended() && holders.include_any(&stubborn) {
            return Ok(false);
        }
        let share =
            work.request.time_left().map(|left| (left / BUDGET_FRACTION).max(LEAST_PATIENCE));
        let gives_up = Instant::now() + patience(self.patience).min(share.unwrap_or(Duration::MAX));
        self.until(work, || holders.have_ended() || Instant::now() >= gives_up)?;
        let have_ended = holders.have_ended();
        stubborn.add(holders);
        Ok(have_ended)
    }

    fn until(self, work: &Work, mut is_over: impl FnMut() -> bool) -> Result<(), Halt> {
        work.backdrop(Phase::Wait).show();
        while !is_over() {
            if !self.ignores_budget {
                work.check_stop()?;
            }
            nap(POLL, Awaiting::Neighbour);
        }
        Ok(())
    }
}

/// Runs `body`, which queues for a lock. `None` if that, or another, is not to be had within `wait`.
pub fn within<R>(wait: Duration, body: impl FnOnce() -> R) -> Option<R> {
    match waiting_at_most(wait, body) {
        Err(error) if !error.is_about_a_lock() => error.raise(),
        result => result.ok(),
    }
}

/// Keeps writers out until the transaction ends. False if they have not left within `wait`.
pub fn fence(table: &VacuumHeap, wait: Duration) -> bool {
    within(wait, || table.fence_writers()).is_some()
}
