//! One job in a world: the scheduler's actions, as workers would carry them out there.

use super::world::{FORCED_AGE, HOUR, OLD_AGE, Pass, Trouble, World};
use crate::outcome::Outcome;
use crate::schedule::autovacuum::Rival;
use crate::schedule::budget::Budget;
use crate::schedule::outcome::{Hold, Need, Turned, Vacuumed};
use crate::schedule::scheduler::{Action, Event, Next, Scheduler, Turn};
use crate::schedule::state::{Claim, Outline};
use crate::schedule::waits::{Service, Waits};
use std::time::Duration;

/// Less garbage than this makes no run due.
pub const WORTHWHILE: f64 = HOUR;
const HEAPS_PER_BATCH: usize = 2;

/// What became of a job.
#[derive(Debug, Default)]
pub struct Night {
    pub is_done: bool,
    pub has_crashed: bool,
    /// The tables whose indexes it has left to autovacuum.
    pub handed_over: Vec<usize>,
    /// From its start.
    pub took: f64,
    /// The tables that have had a turn.
    pub served: Vec<usize>,
    /// The longest time for which a worker had nothing to do, though it could have vacuumed a table.
    pub longest_idle: f64,
    pub autovacuums_cancelled: u32,
}

struct Job<'a> {
    world: &'a mut World,
    waits: &'a Waits,
    started: f64,
    scheduler: Scheduler,
    /// The heaps of each database that have not been looked at, in batches.
    batches: Vec<Vec<Vec<usize>>>,
    /// When each action ends, and how.
    running: Vec<(f64, Action, Event)>,
    night: Night,
}

fn key(world: &World, table: usize) -> (u32, u32) {
    (world.tables[table].database as u32, table as u32 + 1)
}

/// Whether the table has garbage or age from before `time` that is worth a run.
pub fn has_work(world: &World, table: usize, time: f64) -> bool {
    let table = &world.tables[table];
    table.garbage(time) >= WORTHWHILE || time - table.frozen_to >= OLD_AGE
}

pub fn run(world: &mut World, waits: &mut Waits) -> Night {
    let seconds = Duration::from_secs_f64;
    let lock_timeout = seconds(world.lock_timeout);
    let budget = Budget { time: world.window.map(seconds), lock_timeout, feedback: Duration::ZERO };
    let outline = |database: usize| {
        let mut tables = world.tables.iter().filter(|table| table.database == database);
        let is_old = tables.any(|table| world.now - table.frozen_to >= OLD_AGE);
        Outline { is_old, owes_close: is_old, waited: waits.of((database as u32, 0)).jobs }
    };
    let outlines = Vec::from_iter((0..world.databases).map(outline));
    let mut job = Job {
        started: world.now,
        scheduler: Scheduler::new(budget, world.jobs, &outlines),
        batches: vec![Vec::new(); world.databases],
        running: Vec::new(),
        night: Night::default(),
        world,
        waits,
    };
    job.run();
    let (services, night) = (job.services(), job.night);
    if !night.has_crashed {
        waits.update(0, services);
    }
    night
}

impl Job<'_> {
    fn now(&self) -> Duration {
        Duration::from_secs_f64(self.world.now - self.started)
    }

    fn deadline(&self) -> f64 {
        self.world.window.map_or(f64::MAX, |window| self.started + window)
    }

    fn run(&mut self) {
        let mut idle = 0.0;
        loop {
            let until = match self.scheduler.next(self.now()) {
                Next::Start(action) => {
                    let (time, event) = self.perform(action);
                    match event {
                        Event::NoSlot | Event::Refused => {
                            self.scheduler.handle(self.now(), action, event)
                        }
                        _ => self.running.push((self.world.now + time, action, event)),
                    }
                    continue;
                }
                // Seconds in floating point must not end a wait short.
                Next::Wait(until) => self.started + until.as_secs_f64() + 1e-6,
                Next::End => break,
            };
            let (now, first) =
                (self.world.now, self.running.iter().map(|it| it.0).reduce(f64::min));
            let until = first.unwrap_or(until).min(until);
            if let Some(crash) = self.world.meets(Trouble::Crash, now..until) {
                self.world.tables.iter_mut().for_each(|table| table.ours_until = 0.0);
                self.world.advance(crash.max(now));
                self.night.has_crashed = true;
                return;
            }
            // A free worker waits for a survey under way, which may find the most urgent table.
            let is_free = self.running.len() < self.world.jobs as usize
                && self.running.iter().all(|it| matches!(it.1, Action::Turn { .. }));
            let could_work = is_free && self.could_work();
            idle = if could_work { idle + until - now } else { 0.0 };
            self.night.longest_idle = self.night.longest_idle.max(idle);
            self.world.advance(until);
            while let Some(at) = self.running.iter().position(|it| it.0 <= until) {
                let (_, action, event) = self.running.remove(at);
                self.scheduler.handle(self.now(), action, event);
            }
        }
        (self.night.is_done, self.night.took) =
            (self.scheduler.is_done(), self.now().as_secs_f64());
    }

    /// By the world's own facts, not by what the scheduler believes.
    fn could_work(&self) -> bool {
        let world = &*self.world;
        (0..world.tables.len()).any(|table| {
            let database = world.tables[table].database;
            let in_the_way = [
                Trouble::Lock { table },
                Trouble::Pin { table },
                Trouble::Waiters { table },
                Trouble::Snapshot { database },
                Trouble::Copy { database },
                Trouble::NoSlots,
            ];
            has_work(world, table, self.started)
                && world.tables[table].autovacuum.is_none()
                && world.tables[table].ours_until <= world.now
                && !self.night.handed_over.contains(&table)
                && !in_the_way.into_iter().any(|trouble| world.has(trouble))
        })
    }

    /// How long it takes, and what comes of it.
    fn perform(&mut self, action: Action) -> (f64, Event) {
        let (database, world) = (self.scheduler.database_of(action), &*self.world);
        let (connect, look) = (world.connect, world.look);
        if world.has(Trouble::NoSlots) {
            return (0.0, Event::NoSlot);
        }
        if world.has(Trouble::Copy { database }) {
            return (0.0, Event::Refused);
        }
        if let Some(copy) = world.meets(Trouble::Copy { database }, world.now..world.now + 60.0) {
            return (copy - world.now, Event::Evicted);
        }
        match action {
            Action::Select { .. } => {
                let next = self.waits.of((database as u32, 0)).next_heap;
                let all = 0..world.tables.len();
                let mut heaps =
                    Vec::from_iter(all.filter(|&at| world.tables[at].database == database));
                let is_old = |at: usize| world.now - world.tables[at].frozen_to >= OLD_AGE;
                heaps.sort_by_key(|&at| (!is_old(at), key(world, at).1 < next));
                self.batches[database] = heaps.chunks(HEAPS_PER_BATCH).map(Vec::from).collect();
                let batches = self.batches[database].len() as u32;
                (connect, Event::Selected { batches, parents: Vec::new() })
            }
            Action::Survey { batch, .. } => {
                let heaps = std::mem::take(&mut self.batches[database][batch as usize]);
                let found = heaps.into_iter().filter_map(|table| self.claim(table)).collect();
                (look, Event::Surveyed { found, is_whole: true })
            }
            Action::Turn { table } => {
                let turn = self.scheduler.turn(table, self.now());
                let table = self.scheduler.tables[table].claim.oid as usize - 1;
                let (time, turned) = self.turn(table, turn);
                self.world.tables[table].ours_until = self.world.now + time;
                (time + 1e-3, Event::Turned(turned))
            }
            Action::Close { .. } => (1e-3, Event::Ended),
        }
    }

    fn is_due(&self, at: usize) -> bool {
        let table = &self.world.tables[at];
        table.pass.is_some() || has_work(self.world, at, self.world.horizon(table.database))
    }

    fn hold(&self, at: usize) -> Option<Hold> {
        let horizon = self.world.horizon(self.world.tables[at].database);
        (horizon < self.world.now && has_work(self.world, at, self.world.now))
            .then_some(Hold { matters: horizon < self.started, is_feedback: false })
    }

    fn claim(&self, at: usize) -> Option<Claim> {
        let (table, now) = (&self.world.tables[at], self.world.now);
        let (age, garbage) = (now - table.frozen_to, table.garbage(now) * table.scan / HOUR);
        let claim = Claim {
            database: table.database,
            oid: key(self.world, at).1,
            urgency: if age >= OLD_AGE {
                1.0 + age / FORCED_AGE
            } else {
                garbage / (garbage + HOUR)
            },
            is_past_forced_age: age >= FORCED_AGE,
            pages_to_scan: table.scan as u32,
            hold: self.hold(at).filter(|_| !self.is_due(at)),
            waited: self.waits.of(key(self.world, at)).jobs,
            ..Claim::default()
        };
        (self.is_due(at) || claim.hold.is_some()).then_some(claim)
    }

    fn turn(&mut self, at: usize, turn: Turn) -> (f64, Turned) {
        let (now, patience) = (self.world.now, self.world.lock_timeout);
        let look = |need| (0.0, Turned { outcome: None, need });
        let ended = |time, outcome| (time, Vacuumed { outcome, ..Vacuumed::default() }.turned());
        let [is_locked, is_pinned] =
            [Trouble::Lock { table: at }, Trouble::Pin { table: at }].map(|it| self.world.has(it));
        let (table, hold) = (self.world.tables[at].clone(), self.hold(at));
        if turn.need == Need::Release && (is_locked || is_pinned || table.autovacuum.is_some()) {
            return look(Need::Release);
        }
        match hold.filter(|_| !self.is_due(at)) {
            Some(hold) if turn.tells => {
                return (
                    0.0,
                    Turned { outcome: Some(Outcome::Blocked), need: Need::Horizon(hold) },
                );
            }
            Some(hold) => return look(Need::Horizon(hold)),
            None if !self.is_due(at) => return look(Need::Nothing),
            None => {}
        }
        let end = turn.until.map_or(self.deadline(), |until| self.started + until.as_secs_f64());
        if is_locked {
            return ended(patience.min(end - now), Outcome::Locked);
        }
        if let Some(run) = table.autovacuum {
            let rival = Rival { is_forced: run.is_forced, least_ms: (run.ends - now) * 1e3 };
            if !rival.is_outrun(Some((table.scan + table.indexes) * 1e3), Some((end - now) * 1e3)) {
                return ended(0.0, Outcome::Locked);
            }
            self.world.tables[at].autovacuum = None;
            self.night.autovacuums_cancelled += 1;
        }
        if is_pinned {
            return ended((table.scan + patience).min(end - now), Outcome::Locked);
        }
        if self.world.has(Trouble::Waiters { table: at }) {
            return ended(1.0, Outcome::Yielded);
        }
        self.night.served.push(at);
        let (time, vacuumed) = self.vacuum(at, end - now);
        self.night.handed_over.extend(vacuumed.has_handed_over.then_some(at));
        let can_go_on = vacuumed.can_go_on || turn.until.is_some();
        (time, Vacuumed { can_go_on, hold, ..vacuumed }.turned())
    }

    /// As the engine does: the scan leaves time for the indexes, and goes on without them if they
    /// do not fit.
    fn vacuum(&mut self, at: usize, time: f64) -> (f64, Vacuumed) {
        let (now, horizon) = (self.world.now, self.world.horizon(self.world.tables[at].database));
        let crash = self.world.meets(Trouble::Crash, now..now + time.min(FORCED_AGE));
        let table = &mut self.world.tables[at];
        let mut pass = table.pass.unwrap_or(Pass { done: 0.0, horizon, has_left_stubs: false });
        let (has_resumed, fits) = (pass.done > 0.0, table.indexes < time * 0.65);
        let whole = (1.0 - pass.done) * table.scan + table.indexes;
        let outcome = if whole <= time { Outcome::Done } else { Outcome::OutOfTime };
        let took = whole.min(time);
        if crash.is_none_or(|crash| crash > now + took) {
            let scanning = if fits { time - table.indexes } else { time * 0.35 };
            pass.done = if whole <= time { 1.0 } else { pass.done + scanning / table.scan };
            pass.has_left_stubs |= !fits && whole > time;
            table.pass = Some(pass).filter(|pass| pass.done < 1.0);
        }
        let has_handed_over = pass.done >= 1.0 && pass.has_left_stubs;
        if pass.done >= 1.0 {
            table.is_handed_over = has_handed_over;
            table.note_worst(now + took);
            table.frozen_to = table.frozen_to.max(pass.horizon);
            if !pass.has_left_stubs {
                table.cleaned_to = table.cleaned_to.max(pass.horizon);
            }
        }
        let begun = Vacuumed { has_begun: true, can_go_on: fits, ..Vacuumed::default() };
        (took, Vacuumed { outcome, has_resumed, has_handed_over, ..begun })
    }

    fn services(&self) -> Vec<((u32, u32), Service)> {
        let next_heap = |database: usize| {
            let mut heaps = self.batches[database].iter().flatten();
            heaps.next().map(|&table| key(self.world, table).1)
        };
        self.scheduler.services(|database| (database as u32, next_heap(database))).collect()
    }
}
