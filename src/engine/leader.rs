//! The calling backend: it sets up the team, opens each step, and works in it too.

use super::board::{Job, Shared, Step};
use super::dead_store::{DeadStore, out_of_memory};
use super::indexes;
use super::ledger::{Ledger, Tally};
use super::monitor::Monitor;
use super::participant::Participant;
use super::plan::Plan;
use crate::model::Block;
use crate::pg::error::{Code, Error};
use crate::pg::parallel::Team;
use crate::pg::progress::Progress;
use crate::pg::relation::Lock;
use crate::pg::watch::{Stop, Watch};
use crate::pg::{inject, transaction};
use std::sync::atomic::Ordering::SeqCst;
use std::time::Instant;

pub struct Leader<'a> {
    pub plan: &'a Plan<'a>,
    pub me: Participant<'a>,
    pub monitor: &'a Monitor<'a>,
    pub watch: &'a Watch,
    pub dead: DeadStore,
    pub ledger: &'a mut Ledger,
    team: &'a Team,
    launched: bool,
}

/// Runs `steps` with a team, and returns when every worker has gone.
pub fn lead(
    plan: &Plan,
    steps: impl FnOnce(&mut Leader) -> Result<(), Stop>,
) -> (Ledger, Progress) {
    let progress = Progress::start(plan.heap);
    let indexes = plan.indexes.iter().map(|(index, _)| (index.oid(), Lock::Index));
    let options = &plan.options;
    let watch = Watch::start(options.deadline, options.yield_to_locks, plan.heap, indexes);
    let mut ledger = Ledger {
        indexes: vec![Default::default(); plan.indexes.len()],
        scanned_to: plan.blocks.start,
        done_to: plan.blocks.start,
        ..Ledger::default()
    };
    inject::point("planned", 0);
    let run = || {
        with_team(plan, plan.workers(), (&progress, &watch), &mut ledger, steps);
        if std::mem::take(&mut ledger.cleanup_postponed) {
            with_team(plan, 0, (&progress, &watch), &mut ledger, indexes::lead_cleanup);
        }
    };
    if !watch.can_stop() {
        run();
    } else if let Err(error) = transaction::attempt(run) {
        // The abort has ended the workers and thrown the dead set away.
        if !watch.caused(&error) {
            error.raise();
        }
        ledger.stop = watch.stop();
        ledger.stopped_in_indexes = true;
    }
    (ledger, progress)
}

fn with_team(
    plan: &Plan,
    workers: u32,
    (progress, watch): (&Progress, &Watch),
    ledger: &mut Ledger,
    steps: impl FnOnce(&mut Leader) -> Result<(), Stop>,
) {
    let (team, dead) = assemble(plan, workers)
        .or_else(|| {
            (workers > 0).then(|| out_of_memory("vacuum_ext runs without workers").notice())?;
            assemble(plan, 0)
        })
        .unwrap_or_else(|| {
            let message = "there is no memory for the dead set";
            Error::new(Code::ERRCODE_OUT_OF_MEMORY, message, "Lower maintenance_work_mem.").raise()
        });
    let shared = Shared::open(team.area());
    // A second team goes on from where the first ended.
    shared.board.started.store(ledger.workers, SeqCst);
    shared.board.gauges.scanned.store(ledger.census.pages.into(), SeqCst);
    shared.indexes.iter().zip(&ledger.indexes).for_each(|(slot, &result)| slot.result.set(result));
    let monitor = Monitor::new(plan, shared, progress, watch, dead.limit_bytes);
    let relations = (plan.heap, plan.indexes.iter().map(|(index, _)| index).collect());
    let me = Participant::new(0, shared, relations, Some(&monitor));
    let mut leader =
        Leader { plan, me, monitor: &monitor, watch, dead, ledger, team: &team, launched: false };
    leader.check_failsafe();
    if let Err(stop) = steps(&mut leader) {
        leader.ledger.stop = Some(stop);
    }
    shared.board.dismissed.store(true, SeqCst);
    shared.board.signal.wake_all();
    team.join();
    leader.ledger.workers = shared.board.started.load(SeqCst);
}

fn assemble(plan: &Plan, workers: u32) -> Option<(Team, DeadStore)> {
    let dead = DeadStore::new(plan, workers + 1)?;
    let ranges = plan.reads.cut(dead.range_pages);
    let job = Job::new(plan, workers + 1, dead.range_pages);
    let layout = Shared::layout(plan, job, &ranges, workers + 1);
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
            self.me.shared.board.launched.store(self.team.launch(), SeqCst);
        }
    }

    pub fn is_in_parallel_mode(&self) -> bool {
        self.me.shared.tallies.len() > 1
    }

    /// A run that may stop takes its ranges in order, so that what is done is a prefix.
    pub fn lanes(&self) -> usize {
        if self.watch.can_stop() { 1 } else { self.me.shared.participants() as usize }
    }

    /// Runs one step with whoever turns up, and returns when all have left it.
    /// The result is the first block that was claimed and left undone.
    pub fn run(&mut self, step: Step) -> Option<Block> {
        let (board, started) = (self.me.shared.board, Instant::now());
        self.monitor.begin(step, self.ledger.index_rounds, self.dead.set().bytes_used());
        board.step.set((step, self.dead.handle()));
        board.gate.open();
        board.signal.wake_all();
        self.me.perform(step, self.dead.set());
        board.gate.close();
        self.me.wait_until(|| board.gate.inside() == 0);
        self.collect(step, started)
    }

    /// Moves the participants' tallies into the ledger.
    pub fn collect(&mut self, step: Step, started: Instant) -> Option<Block> {
        let shared = self.me.shared;
        let mut unfinished = Vec::new();
        for (number, posted) in shared.tallies.iter().enumerate().take(shared.participants() as _) {
            let tally: Tally = posted.update(std::mem::take);
            self.ledger.enter(step, number, &tally);
            unfinished.extend(tally.unfinished);
        }
        self.ledger.steps[step.number()].elapsed_ms += started.elapsed().as_secs_f64() * 1e3;
        self.ledger.workers = shared.board.started.load(SeqCst);
        self.ledger.dead_set_bytes = self.ledger.dead_set_bytes.max(self.dead.set().bytes_used());
        unfinished.into_iter().min()
    }

    /// Says so the first time that the failsafe is found to be on.
    pub fn check_failsafe(&mut self) -> bool {
        if self.me.check_failsafe() && !std::mem::replace(&mut self.ledger.failsafe, true) {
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
        self.ledger.failsafe
    }

    /// The deadline has come, or somebody waits for the table.
    pub fn check_stop(&self) -> Result<(), Stop> {
        self.watch.stop().map_or(Ok(()), Err)
    }

    /// The stubs that this round has found, and the pages that they are on.
    pub fn round(&self) -> (u64, u64) {
        let gauges = &self.me.shared.board.gauges;
        (gauges.stubs.load(SeqCst), gauges.stub_pages.load(SeqCst))
    }

    /// The dead set has been dealt with, or was not wanted.
    pub fn end_round(&mut self) {
        self.dead.clear();
        self.monitor.end_round();
        self.ledger.done_to = self.ledger.scanned_to;
    }
}
