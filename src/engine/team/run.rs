//! The leader's machinery: it sets up the team, opens each step, and works in it too.

use super::dead_store::{DeadStore, out_of_memory};
use super::monitor::Monitor;
use super::participant::Participant;
use super::shared_state::{Params, SharedState};
use super::step::Step;
use super::totals::{RunTotals, StepCounts};
use crate::engine::plan::Plan;
use crate::pg::heap::VacuumHeap;
use crate::pg::process::lock::{Lock, Wait};
use crate::pg::process::parallel::Team;
use crate::pg::process::watch::{Stop, Watch};
use crate::pg::runtime::error::{Code, Error};
use crate::pg::runtime::{inject, transaction};
use crate::pg::stats::progress::Progress;
use crate::pg::storage::buffer::awaited_block;
use model::Block;
use model::layout::dead_set::DeadSet;
use std::cell::Cell;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Instant;

pub struct Leader<'a> {
    pub plan: &'a Plan<'a>,
    pub me: Participant<'a>,
    pub monitor: &'a Monitor<'a>,
    pub watch: &'a Watch,
    pub dead: DeadStore,
    pub totals: &'a mut RunTotals,
    team: &'a Team,
    launched: bool,
}

/// What outlives a team: a run may need a second one, and may be stopped inside an index.
pub struct Run<'a> {
    heap: &'a VacuumHeap,
    plan: &'a Plan<'a>,
    progress: &'a Progress,
    watch: &'a Watch,
    round_ms: &'a Cell<f64>,
    pub totals: &'a mut RunTotals,
}

impl Run<'_> {
    /// Runs `body` under the deadline and the watch for waiters, either of which may cut it short.
    pub fn lead(
        heap: &VacuumHeap,
        plan: &Plan,
        body: impl FnOnce(&mut Run),
    ) -> (RunTotals, Progress) {
        let progress = Progress::start(heap.oid());
        let indexes = plan.indexes.iter().map(|(index, _)| (index.oid(), Lock::Index));
        let options = &plan.options;
        let watch = Watch::start(options.deadline, options.yield_to_locks, &heap.class, indexes);
        if let Wait::AtMost(patience) = options.lock_wait {
            watch.mind_pins(patience);
        }
        let mut totals = RunTotals {
            indexes: vec![Default::default(); plan.indexes.len()],
            scanned_to: plan.blocks.start,
            done_to: plan.blocks.start,
            ..RunTotals::default()
        };
        inject::point("planned", 0);
        let (round_ms, leaf) = (&Cell::default(), Cell::default());
        let run = || {
            let _spotter = PinSpotter { plan, watch: &watch, leaf: &leaf };
            let (progress, watch) = (&progress, &watch);
            body(&mut Run { heap, plan, progress, watch, round_ms, totals: &mut totals })
        };
        if !watch.can_stop() {
            run();
        } else if let Err(error) = transaction::attempt(run) {
            // The abort has ended the workers and thrown the dead set away.
            if !watch.caused(&error) {
                error.raise();
            }
            totals.stop = watch.stop();
            (totals.stopped_in_indexes, totals.pinned_leaf) = (true, leaf.get());
            totals.round_ms = round_ms.get().max(plan.started.elapsed().as_secs_f64() * 1e3);
        }
        totals.slow_standby = progress.slow_standby();
        (totals, progress)
    }

    /// Runs `steps` with a team, and returns when every worker has gone.
    pub fn with_team(&mut self, workers: u32, steps: impl FnOnce(&mut Leader) -> Result<(), Stop>) {
        let Self { heap, plan, progress, watch, round_ms, .. } = *self;
        let totals = &mut *self.totals;
        let (team, dead) = assemble(plan, workers)
            .or_else(|| {
                (workers > 0).then(|| out_of_memory("vacuum_ext runs without workers").notice())?;
                assemble(plan, 0)
            })
            .unwrap_or_else(|| {
                let message = "there is no memory for the dead set";
                Error::new(Code::ERRCODE_OUT_OF_MEMORY, message, "Lower maintenance_work_mem.")
                    .raise()
            });
        let shared = SharedState::open(team.area());
        // A second team goes on from where the first ended.
        shared.control.started.store(totals.workers, SeqCst);
        shared.control.gauges.scanned.store(totals.scan_counts.pages.into(), SeqCst);
        for (slot, &result) in shared.indexes.iter().zip(&totals.indexes) {
            slot.result.set(result);
        }
        let monitor = Monitor::new(plan, shared, (progress, round_ms), watch, dead.limit_bytes);
        let relations = (heap, plan.indexes.iter().map(|(index, _)| index).collect());
        let me = Participant::new(0, shared, relations, Some(&monitor));
        let mut leader = Leader {
            plan,
            me,
            monitor: &monitor,
            watch,
            dead,
            totals,
            team: &team,
            launched: false,
        };
        leader.check_failsafe();
        if let Err(stop) = steps(&mut leader) {
            leader.totals.stop = Some(stop);
        }
        shared.control.dismissed.store(true, SeqCst);
        shared.control.signal.wake_all();
        team.join();
        leader.totals.workers = shared.control.started.load(SeqCst);
    }
}

/// Notes the index page that we wait for while a stop unwinds. The abort then ends that wait.
struct PinSpotter<'a> {
    plan: &'a Plan<'a>,
    watch: &'a Watch,
    leaf: &'a Cell<Option<(usize, Block)>>,
}

impl Drop for PinSpotter<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() && self.watch.has_seen_pin() {
            let mut indexes = self.plan.indexes.iter().enumerate();
            self.leaf.set(indexes.find_map(|(at, (index, _))| Some((at, awaited_block(index)?))));
        }
    }
}

fn assemble(plan: &Plan, workers: u32) -> Option<(Team, DeadStore)> {
    let dead = DeadStore::new(plan, workers + 1)?;
    let ranges = plan.reads.cut(dead.range_pages);
    let params = Params::new(plan, workers + 1, dead.range_pages);
    let layout = SharedState::layout(plan, params, &ranges, workers + 1);
    if workers > 0 && !layout.fits_shared_memory(workers) {
        return None;
    }
    Some((Team::new(workers, layout)?, dead))
}

impl Leader<'_> {
    /// Starts the workers before the first step that is worth it, one over `pages` pages.
    pub fn recruit(&mut self, pages: u64) {
        if !self.launched && self.plan.workers_for(pages) > 0 {
            self.launched = true;
            self.me.shared.control.launched.store(self.team.launch(), SeqCst);
        }
    }

    pub fn is_in_parallel_mode(&self) -> bool {
        self.me.shared.step_counts.len() > 1
    }

    /// A run that may stop takes its ranges in order, so that what is done is a prefix.
    pub fn lanes(&self) -> usize {
        if self.watch.can_stop() { 1 } else { self.me.shared.participants() as usize }
    }

    /// Runs one step with whoever turns up, and returns when all have left it.
    /// The result is the first block that was claimed and left undone.
    pub fn run(
        &mut self,
        step: Step,
        own_part: impl FnOnce(&Participant, DeadSet, &mut StepCounts),
    ) -> Option<Block> {
        let (control, started) = (self.me.shared.control, Instant::now());
        self.monitor.begin(step, self.totals.index_rounds, self.dead.set().bytes_used());
        control.step.set((step, self.dead.handle()));
        control.gate.open();
        control.signal.wake_all();
        self.me.account(|step_counts| own_part(&self.me, self.dead.set(), step_counts));
        control.gate.close();
        self.me.wait_until(|| control.gate.inside() == 0);
        self.collect(step, started)
    }

    /// Moves the participants' counts into the totals.
    pub fn collect(&mut self, step: Step, started: Instant) -> Option<Block> {
        let shared = self.me.shared;
        let mut unfinished = Vec::new();
        for (number, posted) in
            shared.step_counts.iter().enumerate().take(shared.participants() as _)
        {
            let step_counts: StepCounts = posted.update(std::mem::take);
            self.totals.enter(step, number, &step_counts);
            unfinished.extend(step_counts.unfinished);
        }
        self.totals.steps[step.number()].elapsed_ms += started.elapsed().as_secs_f64() * 1e3;
        self.totals.workers = shared.control.started.load(SeqCst);
        self.totals.dead_set_bytes = self.totals.dead_set_bytes.max(self.dead.set().bytes_used());
        unfinished.into_iter().min()
    }

    /// Says so the first time that the failsafe is found to be on.
    pub fn check_failsafe(&mut self) -> bool {
        if self.me.check_failsafe() && !std::mem::replace(&mut self.totals.failsafe, true) {
            self.watch.never_yield();
            let name = self.plan.heap.name();
            Error::new(
                Code::ERRCODE_WARNING,
                format!("the failsafe is on for {name}: only freezing is done, unthrottled"),
                "Vacuum the table again afterwards, to clean its indexes.",
            )
            .detail("Its relfrozenxid or relminmxid is close to wraparound.")
            .warn();
        }
        self.totals.failsafe
    }

    /// The deadline has come, or somebody waits for the table.
    pub fn check_stop(&self) -> Result<(), Stop> {
        self.watch.stop().map_or(Ok(()), Err)
    }

    /// The stubs that this round has found, and the pages that they are on.
    pub fn round(&self) -> (u64, u64) {
        let gauges = &self.me.shared.control.gauges;
        (gauges.stubs.load(SeqCst), gauges.stub_pages.load(SeqCst))
    }

    /// The dead set has been dealt with, or was not wanted.
    pub fn end_round(&mut self) {
        let scan_counts = &mut self.totals.scan_counts;
        // A later round's Reap will not visit these pages.
        scan_counts.postponed_horizon.take().into_iter().for_each(|ids| scan_counts.include(ids));
        self.plan.unreaped.as_ref().inspect(|hint| hint.clear());
        self.dead.clear();
        self.monitor.end_round();
        self.totals.done_to = self.totals.scanned_to;
    }
}
