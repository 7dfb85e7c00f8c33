//! One process at work. The leader and the workers do each step with the same code.

use super::monitor::Monitor;
use super::shared_state::SharedState;
use super::totals::StepCounts;
use crate::pg::heap::VacuumHeap;
use crate::pg::index::Index;
use crate::pg::process::throttle::{Throttle, commons};
use crate::pg::process::usage::Usage;
use crate::pg::stats::{aging, autovacuum};
use crate::pg::storage::buffer::{Pinned, Ring, Source};
use crate::pg::storage::reader;
use model::policy::throttle::{Mode, Sharing};
use std::cell::Cell;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

pub struct Participant<'a> {
    /// 0 is the leader.
    pub number: usize,
    pub shared: SharedState<'a>,
    pub heap: &'a VacuumHeap,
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
        shared: SharedState<'a>,
        (heap, indexes): (&'a VacuumHeap, Vec<&'a Index>),
        monitor: Option<&'a Monitor<'a>>,
    ) -> Self {
        let (ring, throttle) =
            (Ring::new(shared.params.ring_kb), Throttle::start(shared.params.rate));
        Self { number, shared, heap, indexes, ring, throttle, monitor, delay_ms: Cell::default() }
    }

    /// Runs `work`, and posts its counts for the leader to collect.
    pub fn account<R>(&self, work: impl FnOnce(&mut StepCounts) -> R) -> R {
        let (started, usage, mut step_counts) =
            (Instant::now(), Usage::now(), StepCounts::default());
        self.shared.control.working.fetch_add(1, Relaxed);
        let result = work(&mut step_counts);
        self.shared.params.wal_limits.charge();
        self.shared.control.working.fetch_sub(1, Relaxed);
        step_counts.effort.usage = usage.elapsed();
        step_counts.effort.busy_ms = started.elapsed().as_secs_f64() * 1e3;
        step_counts.effort.delay_ms = self.delay_ms.take();
        self.shared.step_counts[self.number].set(step_counts);
        result
    }

    /// Waits for other participants, and leaves them its share of the throttle meanwhile.
    pub fn idle_until(&self, mut ready: impl FnMut() -> bool) {
        self.shared.control.working.fetch_sub(1, Relaxed);
        self.wait_until(&mut ready);
        self.shared.control.working.fetch_add(1, Relaxed);
    }

    pub fn wait_until(&self, mut ready: impl FnMut() -> bool) {
        self.shared.control.signal.wait_for(|| {
            self.monitor.inspect(|monitor| monitor.tick(true));
            ready().then_some(())
        });
    }

    fn working(&self) -> u32 {
        self.shared.control.working.load(Relaxed).max(1)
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
        if self.shared.control.failsafe.load(Relaxed) {
            self.throttle.lift();
            self.ring.abandon();
        } else if self.shared.params.sharing == Sharing::Launcher {
            self.throttle.change(commons::get().rate.get());
        }
        if self.throttle.is_on() {
            let here = match self.shared.params.cost_mode {
                Mode::Shared => self.working(),
                Mode::Divided => self.shared.participants(),
            };
            let is_alone = self.shared.params.sharing == Sharing::Alone;
            self.throttle.share(here * if is_alone { 1 } else { commons::get().jobs() });
        }
    }

    /// Between two pages, with no buffer lock held: serves interrupts and keeps to the throttle.
    pub fn pause(&self) {
        self.follow();
        self.count_delay(self.throttle.pause());
        if self.shared.params.wal_limits.are_due() {
            self.keep_to_wal_limits();
        }
        self.monitor.inspect(|monitor| monitor.tick(true));
    }

    /// These sleeps stay out of `Gauges::delay_micros`: the budget must expect them of the later
    /// steps too, and knows no price for them but the pace so far.
    fn keep_to_wal_limits(&self) {
        let (control, started) = (self.shared.control, Instant::now());
        let slept_ms = self.shared.params.wal_limits.pause(|hold| {
            control.hold.set(Some(hold));
            if started.elapsed() >= autovacuum::naptime() {
                self.monitor.inspect(|monitor| monitor.watch.yield_to_autovacuum());
            }
            self.monitor.inspect(|monitor| monitor.tick(true));
            // An index goes on after a halt, until the leader's error ends it.
            let stops = self.is_halted() && !control.step.get().0.is_in_indexes();
            !stops && !self.check_failsafe()
        });
        control.hold.set(None);
        self.delay_ms.set(self.delay_ms.get() + slept_ms / f64::from(self.working()));
    }

    /// For server code that is about to read all of the index.
    pub fn warm(&self, index: &Index) {
        reader::warm(index, |pages| {
            self.throttle.charge_reads(pages);
            self.pause();
        });
    }

    /// Runs server code that keeps to the throttle by itself. It cannot pause for the limits on
    /// WAL, so those are kept before it, and its WAL is paid for afterwards.
    pub fn metered<R>(&self, body: impl FnOnce() -> R) -> R {
        if self.shared.params.wal_limits.are_on() {
            self.keep_to_wal_limits();
        }
        self.follow();
        let (result, slept_ms) = self.throttle.meter(body);
        self.count_delay(slept_ms);
        result
    }

    fn count_delay(&self, slept_ms: f64) {
        if slept_ms > 0.0 {
            let added_ms = slept_ms / f64::from(self.working());
            self.delay_ms.set(self.delay_ms.get() + added_ms);
            self.shared.control.gauges.delay_micros.fetch_add((added_ms * 1e3) as u64, Relaxed);
        }
    }

    /// Releases a page that a later step will change again. While the allowance lasts it stays
    /// in shared buffers, which saves a write and a read.
    pub fn keep<A>(&self, relation: &impl Source<Access = A>, pin: Pinned<A>) {
        let take = |left: u32| left.checked_sub(1);
        if self.shared.control.may_keep.fetch_update(Relaxed, Relaxed, take).is_ok() {
            pin.release_for_later(relation);
        }
    }

    pub fn is_halted(&self) -> bool {
        self.shared.control.halt.load(Relaxed)
    }

    /// Looks whether wraparound has come near, and tells everybody if it has.
    pub fn check_failsafe(&self) -> bool {
        let flag = &self.shared.control.failsafe;
        if !flag.load(Relaxed) && aging::failsafe_is_due(&self.shared.params.cutoffs) {
            flag.store(true, Relaxed);
        }
        self.follow();
        flag.load(Relaxed)
    }
}
