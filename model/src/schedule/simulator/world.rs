//! A cluster: tables that collect dead rows and grow old, an autovacuum, and what gets in the way.
//!
//! Times are in seconds. Rows die and age at a steady rate, so a table's garbage and its age are the
//! times since the horizons of its last cleaning and its last freezing.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::ops::Range;

pub const HOUR: f64 = 3600.0;
pub const DAY: f64 = 24.0 * HOUR;
pub const FORCED_AGE: f64 = 8.0 * DAY;
pub const OLD_AGE: f64 = 0.75 * FORCED_AGE;
/// Autovacuum looks for work this often.
pub const NAP: f64 = 300.0;

pub struct Dice(u64, u64);

impl Dice {
    pub fn new(seed: u64) -> Self {
        Self(seed, 0)
    }

    pub fn below(&mut self, sides: usize) -> usize {
        self.1 += 1;
        BuildHasherDefault::<DefaultHasher>::new().hash_one((self.0, self.1)) as usize % sides
    }

    /// Every order of magnitude is as likely.
    pub fn between(&mut self, least: f64, most: f64) -> f64 {
        least * (most / least).powf(self.below(1000) as f64 / 1000.0)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Autovacuum {
    pub began: f64,
    pub ends: f64,
    pub horizon: f64,
    pub is_forced: bool,
}

/// A pass of ours that has taken several turns.
#[derive(Clone, Copy, Debug)]
pub struct Pass {
    /// The share of the heap that is behind it.
    pub done: f64,
    pub horizon: f64,
    pub has_left_stubs: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Table {
    pub database: usize,
    /// What our scan of the heap takes, and one pass over the indexes.
    pub scan: f64,
    pub indexes: f64,
    /// Autovacuum comes for the garbage of this long a time. With `None`, no row dies.
    pub threshold: Option<f64>,
    pub cleaned_to: f64,
    pub frozen_to: f64,
    pub autovacuum: Option<Autovacuum>,
    pub pass: Option<Pass>,
    /// The job has called for autovacuum.
    pub is_handed_over: bool,
    /// A turn of the job has its lock until then.
    pub ours_until: f64,
    pub worst_garbage: f64,
    pub worst_age: f64,
}

impl Table {
    pub fn garbage(&self, now: f64) -> f64 {
        self.threshold.map_or(0.0, |_| now - self.cleaned_to)
    }

    pub fn note_worst(&mut self, now: f64) {
        self.worst_garbage = self.worst_garbage.max(self.garbage(now));
        self.worst_age = self.worst_age.max(now - self.frozen_to);
    }
}

/// Tables and databases go by their index.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Trouble {
    Lock {
        table: usize,
    },
    /// Of a leaf of its index. Autovacuum waits for it.
    Pin {
        table: usize,
    },
    /// The application's DDL comes all the time, and a job yields to it.
    Waiters {
        table: usize,
    },
    Snapshot {
        database: usize,
    },
    /// It is being copied, and evicts our workers.
    Copy {
        database: usize,
    },
    NoSlots,
    /// It ends the job and every autovacuum.
    Crash,
}

#[derive(Clone, Debug, Default)]
pub struct World {
    pub now: f64,
    pub databases: usize,
    pub tables: Vec<Table>,
    pub troubles: Vec<(Range<f64>, Trouble)>,
    /// How many times as long as we do autovacuum takes. With `None`, it is off.
    pub slowness: Option<f64>,
    /// What a worker's start takes, and a look at a batch of heaps.
    pub connect: f64,
    pub look: f64,
    pub lock_timeout: f64,
    pub window: Option<f64>,
    pub jobs: u32,
}

impl World {
    pub fn random(seed: u64, days: u32) -> Self {
        let dice = &mut Dice::new(seed);
        let (window, databases) = (dice.between(0.25, 4.0) * HOUR, 1 + dice.below(6));
        // In some, no window is long enough to look at every table.
        let look = window * if dice.below(4) == 0 { dice.between(0.02, 0.2) } else { 1e-4 };
        let tables = Vec::from_iter((0..databases + dice.below(20)).map(|at| {
            let work = window * dice.between(1e-4, if at % 5 == 0 { 5.0 } else { 0.1 });
            Table {
                database: at % databases,
                scan: work * dice.between(0.1, 1.0),
                indexes: work * dice.between(0.01, 1.0),
                threshold: (dice.below(5) > 0).then(|| dice.between(0.5, 20.0) * DAY),
                cleaned_to: -dice.between(1.0, 12.0) * HOUR,
                frozen_to: -dice.between(0.5, 7.9) * DAY,
                ..Table::default()
            }
        }));
        let troubles = Vec::from_iter((0..dice.below(days as usize)).map(|_| {
            let (table, database) = (dice.below(tables.len()), dice.below(databases));
            let trouble = [
                Trouble::Lock { table },
                Trouble::Pin { table },
                Trouble::Waiters { table },
                Trouble::Snapshot { database },
                Trouble::Copy { database },
                Trouble::NoSlots,
                Trouble::Crash,
            ][dice.below(7)];
            let night = dice.below(days as usize) as f64 * DAY;
            let start = night + window * [-1.5, -0.01, 0.001, 0.3][dice.below(4)];
            let length =
                if trouble == Trouble::Crash { NAP } else { window * dice.between(0.01, 3.0) };
            (start..start + length, trouble)
        }));
        Self {
            now: 0.0,
            databases,
            tables,
            troubles,
            slowness: Some(dice.between(1.0, 8.0)),
            connect: look,
            look,
            lock_timeout: 5.0,
            window: (dice.below(8) > 0).then_some(window),
            jobs: 1 + dice.below(3) as u32,
        }
    }

    /// One night that a test can stage on a real server: each table has dead rows or none, the work
    /// takes next to no time, and each trouble ends in the window's first quarter or after its end.
    pub fn stageable(seed: u64) -> Self {
        const WINDOW: f64 = 8.0;
        let dice = &mut Dice::new(seed);
        let (databases, window) = (2, (dice.below(4) > 0).then_some(WINDOW));
        let tables = Vec::from_iter((0..6).map(|at| Table {
            database: at % databases,
            scan: 0.02,
            indexes: 0.01,
            threshold: (dice.below(5) > 0).then_some(DAY),
            cleaned_to: -2.0 * HOUR,
            ..Table::default()
        }));
        let troubles = Vec::from_iter((0..3).map(|at| {
            let table = at * 2 + dice.below(2);
            let (start, trouble) = [
                (-1.0, Trouble::Lock { table }),
                (-1.0, Trouble::Pin { table }),
                (-2.0 * HOUR, Trouble::Snapshot { database: table % databases }),
            ][dice.below(3)];
            let is_brief = window.is_some() && dice.below(3) > 0;
            (start..if is_brief { WINDOW / 4.0 } else { DAY }, trouble)
        }));
        let (connect, look, lock_timeout, jobs) = (0.02, 0.02, 0.3, 1 + dice.below(2) as u32);
        Self {
            databases,
            tables,
            troubles,
            connect,
            look,
            lock_timeout,
            window,
            jobs,
            ..Self::default()
        }
    }

    /// When the trouble begins or began, if it is there at some moment of `during`.
    pub fn meets(&self, trouble: Trouble, during: Range<f64>) -> Option<f64> {
        let found = self.troubles.iter().filter(|(lasts, kind)| {
            *kind == trouble && lasts.start <= during.end && during.start < lasts.end
        });
        found.map(|(lasts, _)| lasts.start).reduce(f64::min)
    }

    pub fn has(&self, trouble: Trouble) -> bool {
        self.meets(trouble, self.now..self.now).is_some()
    }

    /// Rows that died before this can be removed.
    pub fn horizon(&self, database: usize) -> f64 {
        self.meets(Trouble::Snapshot { database }, self.now..self.now).unwrap_or(self.now)
    }

    pub fn advance(&mut self, to: f64) {
        while let nap = ((self.now / NAP).floor() + 1.0) * NAP
            && nap <= to
        {
            self.now = nap;
            (0..self.tables.len()).for_each(|table| self.autovacuum(table));
        }
        self.now = to;
    }

    fn autovacuum(&mut self, at: usize) {
        let (now, table) = (self.now, &self.tables[at]);
        let is_forced = now - table.frozen_to >= FORCED_AGE;
        let is_dirty = table.threshold.is_some_and(|limit| table.garbage(now) >= limit);
        let is_due = is_forced || is_dirty || table.is_handed_over;
        let running = match (table.autovacuum, self.slowness) {
            (None, _) if !is_due => return,
            _ if self.has(Trouble::Crash) => None,
            (Some(run), _) if now >= run.ends && !self.has(Trouble::Pin { table: at }) => {
                let table = &mut self.tables[at];
                table.note_worst(now);
                (table.cleaned_to, table.is_handed_over) =
                    (table.cleaned_to.max(run.horizon), false);
                if run.began - table.frozen_to >= OLD_AGE {
                    (table.frozen_to, table.pass) = (run.horizon, None);
                }
                None
            }
            (None, Some(slowness))
                if now >= table.ours_until && !self.has(Trouble::Lock { table: at }) =>
            {
                let ends = now + (table.scan + table.indexes) * slowness;
                Some(Autovacuum {
                    began: now,
                    ends,
                    horizon: self.horizon(table.database),
                    is_forced,
                })
            }
            (running, _) => running,
        };
        self.tables[at].autovacuum = running;
    }
}
