//! The leader's look at the clock between pages: it shows progress, and calls a halt in time.

use super::shared_state::{IndexSlot, SharedState, Task};
use super::step::{STEP_NAMES, Step};
use crate::engine::plan::Plan;
use crate::pg::index::Index;
use crate::pg::process::throttle::commons;
use crate::pg::process::usage::Usage;
use crate::pg::process::watch::{self, Watch};
use crate::pg::runtime::error;
use crate::pg::stats::progress::{Phase, Progress};
use model::layout::page::PAGE_SIZE;
use model::policy::budget::{Backlog, Pace};
use model::statistics::Amounts;
use std::cell::Cell;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

const TICK: Duration = Duration::from_millis(2);
/// `verbose` speaks after this long, and then at intervals that double up to the longest.
const FIRST_MESSAGE: Duration = Duration::from_secs(1);
const LONGEST_SILENCE: Duration = Duration::from_secs(30);
/// Eager freezing leaves three times as much of the budget as it takes.
const LEFT_PER_FREEZING: f64 = 3.0;
/// The pace of fewer pages than this is mostly that of the run's start.
const FEWEST_FOR_PACE: u64 = 256;

pub struct Monitor<'a> {
    plan: &'a Plan<'a>,
    shared: SharedState<'a>,
    progress: &'a Progress,
    /// See `RunTotals`.
    round_ms: &'a Cell<f64>,
    pub watch: &'a Watch,
    step: Cell<Step>,
    step_began: Cell<Instant>,
    /// The index that the leader itself is at.
    own_index: Cell<Option<usize>>,
    amounts: Cell<Amounts>,
    /// Index and Reap pages of the rounds that have ended.
    earlier_pages: Cell<u64>,
    /// The pages that those rounds have scanned.
    scanned_before: Cell<u64>,
    next_tick: Cell<Instant>,
    next_message: Cell<Instant>,
}

impl<'a> Monitor<'a> {
    pub fn new(
        plan: &'a Plan,
        shared: SharedState<'a>,
        (progress, round_ms): (&'a Progress, &'a Cell<f64>),
        watch: &'a Watch,
        dead_set_limit: usize,
    ) -> Self {
        let (pages, dead_set_limit) = (plan.pages.into(), dead_set_limit as u64);
        Self {
            plan,
            shared,
            progress,
            round_ms,
            watch,
            step: Cell::default(),
            step_began: Cell::new(plan.started),
            own_index: Cell::default(),
            amounts: Cell::new(Amounts { pages, dead_set_limit, ..Amounts::default() }),
            earlier_pages: Cell::default(),
            scanned_before: Cell::default(),
            next_tick: Cell::new(plan.started),
            next_message: Cell::new(plan.started + FIRST_MESSAGE),
        }
    }

    pub fn begin(&self, step: Step, index_rounds: u32, dead_set_bytes: usize) {
        self.step.set(step);
        self.step_began.set(Instant::now());
        let (index_rounds, dead_set_bytes) = (index_rounds.into(), dead_set_bytes as u64);
        self.amounts.set(Amounts { index_rounds, dead_set_bytes, ..self.amounts.get() });
        self.progress.phase(match step {
            Step::Scan | Step::Freeze { .. } => Phase::Scan,
            Step::Indexes => Phase::Indexes,
            Step::Reap { .. } => Phase::Reap,
            Step::Cleanup { .. } => Phase::Cleanup,
        });
        self.shared.control.halt.store(false, Relaxed);
        self.next_tick.set(self.plan.started);
        self.tick(true);
    }

    pub fn show_index(&self, at: Option<usize>) {
        self.own_index.set(at);
        self.look(Instant::now(), true);
    }

    pub fn end_round(&self) {
        let gauges = &self.shared.control.gauges;
        let pages = gauges.index_pages.swap(0, Relaxed) + gauges.reaped.swap(0, Relaxed);
        self.earlier_pages.set(self.earlier_pages.get() + pages);
        gauges.stubs.store(0, Relaxed);
        gauges.stub_pages.store(0, Relaxed);
        gauges.postponed_pages.store(0, Relaxed);
        self.scanned_before.set(gauges.scanned.load(Relaxed));
        let amounts = self.amounts.get();
        self.amounts.set(Amounts { pages_vacuumed: amounts.pages_scanned, ..amounts });
    }

    /// A message can block on the client, so `may_speak` is false under a buffer lock.
    #[inline]
    pub fn tick(&self, may_speak: bool) {
        let now = Instant::now();
        if now >= self.next_tick.get() {
            self.next_tick.set(now + TICK);
            self.look(now, may_speak);
        }
    }

    fn look(&self, now: Instant, may_speak: bool) {
        if self.shared.control.failsafe.load(Relaxed) {
            self.watch.never_yield();
        }
        if self.watch.stop().is_some() || self.step_is_late(now) {
            self.shared.control.halt.store(true, Relaxed);
            // In an index, workers go on, and must keep to the throttle.
            if self.shared.params.rate.is_on() && !self.step.get().is_in_indexes() {
                watch::wake_workers();
            }
        }
        if self.step.get() == Step::Scan {
            self.shared.control.has_room_to_postpone.store(self.has_room_to_postpone(now), Relaxed);
        }
        if self.step.get() == Step::Indexes {
            self.round_ms.set(self.expected_round_ms(now));
        }
        let amounts = self.measure(now);
        self.amounts.set(amounts);
        self.progress.amounts(&amounts);
        self.progress.hold(self.shared.control.hold.get());
        if may_speak && self.plan.options.verbose && now >= self.next_message.get() {
            self.next_message.set(now + (now - self.plan.started).min(LONGEST_SILENCE));
            let left =
                amounts.remaining_ms.map(|ms| format!(", about {} s left", ms.div_ceil(1000)));
            let index = self.index().map(|index| format!(" ({})", index.name()));
            error::info(format!(
                "vacuum_ext: {}: {}{}, {}% done{}",
                self.plan.heap.name(),
                STEP_NAMES[self.step.get().number()],
                index.unwrap_or_default(),
                amounts.permille / 10,
                left.unwrap_or_default()
            ));
        }
    }

    /// The leader's own index or else the largest that a worker has.
    fn index(&self) -> Option<&Index> {
        let is_taken = |slot: &IndexSlot| matches!(slot.task.get(), Task::Opening | Task::Taken);
        let at = self.own_index.get().or_else(|| self.shared.indexes.iter().position(is_taken))?;
        Some(&self.plan.indexes[at].0)
    }

    /// Only a B-tree's bulk delete takes a time that follows from its pages. HNSW rebuilds parts of
    /// its graph, GIN moves its pending list, and a cleanup of BRIN may read the whole heap.
    fn can_foresee(&self, backlog: Backlog) -> bool {
        let in_indexes = self.step.get() == Step::Indexes;
        let mut pending = (self.plan.indexes.iter().zip(self.shared.indexes))
            .filter(|(_, slot)| !in_indexes || !matches!(slot.task.get(), Task::Skip | Task::Done));
        match self.step.get() {
            Step::Cleanup { .. } | Step::Freeze { .. } => false,
            Step::Reap { .. } => true,
            _ => backlog.stubs == 0 || pending.all(|((index, _), _)| index.is_btree()),
        }
    }

    fn backlog(&self) -> Backlog {
        let gauges = &self.shared.control.gauges;
        if !self.shared.params.collects || self.shared.control.failsafe.load(Relaxed) {
            return Backlog::default();
        }
        let stub_pages = gauges.stub_pages.load(Relaxed);
        Backlog {
            stubs: gauges.stubs.load(Relaxed),
            stub_pages,
            postponed_pages: gauges.postponed_pages.load(Relaxed),
            indexes: self.shared.indexes.len() as u64,
            index_pages: self.plan.index_pages_to_read(stub_pages),
        }
    }

    fn pages_done(&self) -> u64 {
        let gauges = &self.shared.control.gauges;
        let counts = [&gauges.scanned, &gauges.index_pages, &gauges.reaped];
        self.earlier_pages.get() + counts.iter().map(|count| count.load(Relaxed)).sum::<u64>()
    }

    fn pace(&self, now: Instant) -> Pace {
        let slept_ms = self.shared.control.gauges.delay_micros.load(Relaxed) as f64 / 1e3;
        let jobs = f64::from(commons::get().jobs());
        let charge = |usage: Usage| self.shared.params.rate.ms_for(usage.cost()) * jobs;
        Pace {
            work: (ms(self.plan.started, now) - slept_ms).max(0.0)
                / self.pages_done().max(1) as f64,
            read: charge(Usage { buffer_reads: 1, buffer_hits: 1, ..Usage::default() }),
            dirty: charge(Usage { buffer_dirtied: 1, ..Usage::default() }),
            image: match self.plan.server.writes_page_images && self.plan.heap.needs_wal() {
                true => self.shared.params.wal_limits.ms_for(PAGE_SIZE) * jobs,
                false => 0.0,
            },
        }
    }

    /// Takes the rest of the table to be like this round's start, and at first to be all stubs.
    fn has_room_to_postpone(&self, now: Instant) -> bool {
        let Some(ends_at) = self.plan.ends_at else { return true };
        let (scanned, found) = (self.shared.control.gauges.scanned.load(Relaxed), self.backlog());
        let unscanned = u64::from(self.plan.reads.to_scan).saturating_sub(scanned);
        let per_page =
            |count: u64| (count + 1) as f64 / (scanned - self.scanned_before.get() + 1) as f64;
        let in_all = |count: u64| count + (unscanned as f64 * per_page(count)) as u64;
        let stub_pages = in_all(found.stub_pages);
        let index_pages = self.plan.index_pages_to_read(stub_pages);
        let expected = Backlog { stubs: in_all(found.stubs), stub_pages, index_pages, ..found };
        let (pace, done) = (self.pace(now), self.pages_done().max(1));
        let work = pace.work * done as f64 / done.max(FEWEST_FOR_PACE) as f64;
        Pace { work, ..pace }.leaves_room_to_postpone(unscanned, expected, ms(now, ends_at))
    }

    /// Whether the time that is left is needed for Indexes and Reap, or for other tables.
    fn step_is_late(&self, now: Instant) -> bool {
        let Some(deadline) = self.plan.options.deadline else { return false };
        let (budget_ms, left_ms) = (ms(self.plan.started, deadline), ms(now, deadline));
        match self.step.get() {
            Step::Scan => self.pace(now).reserve(self.backlog(), budget_ms) >= left_ms,
            Step::Freeze { .. } => ms(self.step_began.get(), now) * LEFT_PER_FREEZING >= left_ms,
            _ => false,
        }
    }

    /// In the index pass. Its own pace counts, once it has one.
    fn expected_round_ms(&self, now: Instant) -> f64 {
        let (pace, backlog, began) = (self.pace(now), self.backlog(), self.step_began.get());
        let indexes = match self.shared.control.gauges.index_pages.load(Relaxed) {
            0 => pace.index_pass(backlog),
            done => ms(began, now) * (backlog.index_pages as f64 / done as f64).max(1.0),
        };
        ms(self.plan.started, began) + indexes + pace.rest(backlog) - pace.index_pass(backlog)
    }

    /// How many times over the time that is left would do to read every index whole, and to reap.
    pub fn room_for_full_pass(&self) -> f64 {
        let Some(deadline) = self.plan.options.deadline else { return f64::INFINITY };
        let whole = Backlog { index_pages: self.plan.index_pages(), ..self.backlog() };
        let now = Instant::now();
        ms(now, deadline) / self.pace(now).rest(whole)
    }

    /// Counts every page of every step alike, and takes the rest of the table to be like the start.
    fn measure(&self, now: Instant) -> Amounts {
        let (gauges, backlog) = (&self.shared.control.gauges, self.backlog());
        let (scanned, reaped) = (gauges.scanned.load(Relaxed), gauges.reaped.load(Relaxed));
        let (before, to_scan) = (self.amounts.get(), u64::from(self.plan.reads.to_scan));
        let unscanned = to_scan.saturating_sub(scanned);
        let index_pass = if backlog.stubs > 0 { backlog.index_pages } else { 0 };
        let left = unscanned
            + unscanned * backlog.stub_pages / scanned.max(1)
            + index_pass.saturating_sub(gauges.index_pages.load(Relaxed))
            + backlog.stub_pages.saturating_sub(reaped);
        let (done, elapsed_ms) = (self.pages_done(), (now - self.plan.started).as_millis() as u64);

        // The server's view counts skipped pages as done, so scale to the table's size.
        let pages_scanned = (before.pages * scanned).checked_div(to_scan).unwrap_or(before.pages);
        let reaped_share = (pages_scanned * reaped).checked_div(backlog.stub_pages);
        let in_indexes = self.step.get().is_in_indexes();
        let tasks =
            || self.shared.indexes.iter().filter(|_| in_indexes).map(|slot| slot.task.get());
        Amounts {
            pages_scanned,
            pages_vacuumed: before.pages_vacuumed.max(reaped_share.unwrap_or(0)),
            indexes: tasks().filter(|&task| task != Task::Skip).count() as u64,
            indexes_done: tasks().filter(|&task| task == Task::Done).count() as u64,
            index: self.index().map_or(0, |index| index.oid().to_u32()),
            dead_items: backlog.stubs,
            workers: self.shared.control.started.load(Relaxed).into(),
            permille: before.permille.max(done * 1000 / (done + left).max(1)),
            remaining_ms: (elapsed_ms.saturating_mul(left).checked_div(done))
                .filter(|_| self.can_foresee(backlog)),
            ..before
        }
    }
}

fn ms(from: Instant, to: Instant) -> f64 {
    to.saturating_duration_since(from).as_secs_f64() * 1e3
}
