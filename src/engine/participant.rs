//! One process at work. The leader and the workers do each step with the same code.

use super::board::{Shared, Step};
use super::ledger::Tally;
use super::monitor::Monitor;
use super::{indexes, reap, scan};
use crate::model::dead_set::DeadSet;
use crate::model::throttle::Mode;
use crate::pg::buffer::{Pinned, Ring};
use crate::pg::heap::{self, Heap};
use crate::pg::index::Index;
use crate::pg::relation::Relation;
use crate::pg::throttle::Throttle;
use crate::pg::usage::Usage;
use std::cell::Cell;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

pub struct Participant<'a> {
    /// 0 is the leader.
    pub number: usize,
    pub shared: Shared<'a>,
    pub heap: &'a Heap,
    pub indexes: Vec<&'a Index>,
    pub ring: Ring,
    throttle: Throttle,
    monitor: Option<&'a Monitor<'a>>,
    /// In the current step.
    delay_ms: Cell<f64>,
}

impl<'a> Participant<'a> {
    pub fn new(
        number: usize,
        shared: Shared<'a>,
        (heap, indexes): (&'a Heap, Vec<&'a Index>),
        monitor: Option<&'a Monitor<'a>>,
    ) -> Self {
        let (ring, throttle) = (Ring::new(shared.job.ring_kb), Throttle::start(shared.job.rate));
        Self { number, shared, heap, indexes, ring, throttle, monitor, delay_ms: Cell::default() }
    }

    /// Does all of `step` that nobody else has claimed.
    pub fn perform(&self, step: Step, dead: DeadSet) {
        self.account(|tally| match step {
            Step::Scan => scan::scan_ranges(self, dead, tally),
            Step::Indexes => indexes::delete(self, dead, tally),
            Step::Reap => reap::reap_ranges(self, dead, tally),
            Step::Cleanup { heap_rows, is_estimate } => {
                indexes::clean_up(self, heap_rows, is_estimate);
            }
        });
    }

    /// Runs `work`, and posts its tally for the leader to collect.
    pub fn account<R>(&self, work: impl FnOnce(&mut Tally) -> R) -> R {
        let (started, usage, mut tally) = (Instant::now(), Usage::now(), Tally::default());
        self.shared.board.working.fetch_add(1, Relaxed);
        let result = work(&mut tally);
        self.shared.board.working.fetch_sub(1, Relaxed);
        tally.effort.usage = usage.elapsed();
        tally.effort.busy_ms = started.elapsed().as_secs_f64() * 1e3;
        tally.effort.delay_ms = self.delay_ms.take();
        self.shared.tallies[self.number].set(tally);
        result
    }

    /// Waits for other participants, and leaves them its share of the throttle meanwhile.
    pub fn idle_until(&self, mut ready: impl FnMut() -> bool) {
        self.shared.board.working.fetch_sub(1, Relaxed);
        self.wait_until(&mut ready);
        self.shared.board.working.fetch_add(1, Relaxed);
    }

    pub fn wait_until(&self, mut ready: impl FnMut() -> bool) {
        self.shared.board.signal.wait_for(|| {
            self.monitor.inspect(|monitor| monitor.tick(true));
            ready().then_some(())
        });
    }

    fn working(&self) -> u32 {
        self.shared.board.working.load(Relaxed).max(1)
    }

    /// Keeps up with the others. It never sleeps, so a buffer lock may be held.
    pub fn poll(&self) {
        self.follow();
        self.monitor.inspect(|monitor| monitor.tick(false));
    }

    /// Before and after a call into an access method, from which the leader may not be heard again
    /// for a long time.
    pub fn show_index(&self, at: Option<usize>) {
        self.monitor.inspect(|monitor| monitor.show_index(at));
    }

    fn follow(&self) {
        if self.shared.board.failsafe.load(Relaxed) {
            self.throttle.lift();
            self.ring.abandon();
        }
        if self.throttle.is_on() {
            self.throttle.share(match self.shared.job.cost_mode {
                Mode::Shared => self.working(),
                Mode::Divided => self.shared.participants(),
            });
        }
    }

    /// Between two pages, with no buffer lock held: serves interrupts and keeps to the throttle.
    pub fn pause(&self) {
        self.follow();
        self.count_delay(self.throttle.pause());
        self.monitor.inspect(|monitor| monitor.tick(true));
    }

    /// Runs server code that keeps to the throttle by itself.
    pub fn metered<R>(&self, body: impl FnOnce() -> R) -> R {
        self.follow();
        let (result, slept_ms) = self.throttle.meter(body);
        self.count_delay(slept_ms);
        result
    }

    fn count_delay(&self, slept_ms: f64) {
        if slept_ms > 0.0 {
            let added_ms = slept_ms / f64::from(self.working());
            self.delay_ms.set(self.delay_ms.get() + added_ms);
            self.shared.board.gauges.delay_micros.fetch_add((added_ms * 1e3) as u64, Relaxed);
        }
    }

    /// Releases a page that a later step will change again. While the allowance lasts it stays
    /// in shared buffers, which saves a write and a read.
    pub fn keep(&self, relation: &Relation, pin: Pinned) {
        let take = |left: u32| left.checked_sub(1);
        if self.shared.board.may_keep.fetch_update(Relaxed, Relaxed, take).is_ok() {
            pin.release_for_later(relation);
        }
    }

    pub fn is_halted(&self) -> bool {
        self.shared.board.halt.load(Relaxed)
    }

    /// Looks whether wraparound has come near, and tells everybody if it has.
    pub fn check_failsafe(&self) -> bool {
        let flag = &self.shared.board.failsafe;
        if !flag.load(Relaxed) && heap::failsafe_is_due(&self.shared.job.cutoffs) {
            flag.store(true, Relaxed);
        }
        self.follow();
        flag.load(Relaxed)
    }
}
