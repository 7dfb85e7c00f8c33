//! When one heap is due: before autovacuum would come, and sooner where that has been cheap.

use crate::schedule::outcome::Need;
use serde::{Deserialize, Serialize};
use std::time::Duration;

/// We come at this share of autovacuum's thresholds, and of its forced age.
const AHEAD: f64 = 0.9;
/// Fewer rows than this are worth no hurry.
const MANY_ROWS: u64 = 1000;
/// A run that removes so many rows for each page that it reads is worth making early.
const DENSE_ROWS_PER_PAGE: u64 = 16;
/// Runs that come sooner than autovacuum could take at most one part in this many of the time.
const PARTS_PER_EARLY_RUN: u32 = 10;

const SHORTEST_REST: Duration = Duration::from_secs(1);
const REST_AFTER_FEW_ROWS: Duration = Duration::from_secs(5);
/// To see whether a lock or a snapshot is still there costs no page.
const LONGEST_RECHECK: Duration = Duration::from_secs(8);

pub(super) const SHORT_RUN: Duration = Duration::from_secs(1);
const SHORT_PAGES: u32 = 1024;
const SHORT_ROWS: u64 = 200_000;

/// From the cumulative statistics.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize)]
pub struct Counts {
    pub dead: u64,
    /// Since the last vacuum.
    pub inserted: u64,
    /// Since the last `ANALYZE`.
    pub changed: u64,
    /// Vacuums and analyses, by anybody.
    pub visits: u64,
}

/// Where autovacuum would come. A threshold is `None` if it never would for that count.
#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
pub struct Limits {
    pub dead: Option<f64>,
    pub inserted: Option<f64>,
    pub changed: Option<f64>,
    /// For transactions, and for multixacts.
    pub ages: Option<[AgeLimit; 2]>,
    pub pages: u32,
    /// Its `vacuum_index_cleanup` is off.
    pub spares_indexes: bool,
}

#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub struct AgeLimit {
    pub frozen: u32,
    /// An earlier run would not read the pages that keep it old.
    pub aggressive_at: u32,
    pub forced_at: u32,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Moment {
    pub now: Duration,
    pub naptime: Duration,
    /// Each counter's next ID, and its forced age. That of multixacts sinks as members run out.
    pub ids: [(u32, u32); 2],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub enum Vacuum {
    No,
    /// If its pages say so, as for a job.
    IfDue,
    /// Only a run resets the count that would bring autovacuum.
    Owed,
    /// The stubs that earlier runs have left are much of that count.
    WithIndexes,
}

/// What a turn is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct Summons {
    pub vacuum: Vacuum,
    /// `None` means if its pages say so.
    pub analyzes: Option<bool>,
    /// The exclusive lock of a truncation can cancel a standby's queries.
    pub truncates: bool,
    /// It is old.
    pub freezes: bool,
}

/// What came of a turn.
#[derive(Clone, Copy, Debug)]
pub struct Ended {
    pub need: Need,
    pub rows_removed: u64,
    pub pages_read: u64,
}

#[derive(Clone, Copy, Debug)]
struct LastVacuum {
    took: Duration,
    ended: Duration,
    is_dense: bool,
    dead_left: u64,
}

#[derive(Clone, Debug)]
pub struct Heap {
    pub limits: Limits,
    pub counts: Counts,
    pub need: Need,
    /// From then on its pages are to be looked at, because the counts may not tell all.
    pub look_at: Option<Duration>,
    pub rests_until: Duration,
    setbacks: u32,
    last: Option<LastVacuum>,
    analyzed_at: Option<Duration>,
    truncated_at: Option<Duration>,
}

fn share(count: u64, limit: Option<f64>) -> f64 {
    limit.map_or(0.0, |limit| count as f64 / limit.max(1.0))
}

impl Heap {
    pub fn new(limits: Limits, counts: Counts) -> Self {
        let (look_at, rests_until, setbacks, last, analyzed_at, truncated_at) = Default::default();
        let need = Need::Nothing;
        Self {
            limits,
            counts,
            need,
            look_at,
            rests_until,
            setbacks,
            last,
            analyzed_at,
            truncated_at,
        }
    }

    /// Its share of the forced age, once it is time to freeze it.
    pub fn age(&self, moment: &Moment) -> Option<f64> {
        let shares = self.limits.ages?.into_iter().zip(moment.ids).filter_map(|(limit, id)| {
            let age = f64::from(id.0.wrapping_sub(limit.frozen).cast_signed());
            let forced = f64::from(limit.forced_at.min(id.1).max(1));
            (age >= f64::from(limit.aggressive_at).clamp(forced * AHEAD, forced))
                .then_some(age / forced)
        });
        shares.reduce(f64::max)
    }

    /// How far it is toward autovacuum's nearest threshold for a vacuum.
    pub fn fullness(&self) -> f64 {
        let Self { counts, limits, .. } = self;
        share(counts.dead, limits.dead).max(share(counts.inserted, limits.inserted))
    }

    fn staleness(&self) -> f64 {
        share(self.counts.changed, self.limits.changed)
    }

    pub fn is_due(&self, moment: &Moment) -> bool {
        self.fullness().max(self.staleness()) > AHEAD || self.age(moment).is_some()
    }

    pub fn is_obstructed(&self) -> bool {
        self.setbacks > 0
    }

    pub fn is_short(&self, moment: &Moment) -> bool {
        let is_small = self.limits.pages <= SHORT_PAGES;
        let was_quick = self.last.map_or(is_small, |last| last.took <= SHORT_RUN);
        let rows = self.counts.dead + self.counts.inserted;
        rows <= SHORT_ROWS && was_quick && (is_small || self.age(moment).is_none())
    }

    /// `None` if it needs no turn now.
    pub fn summons(&self, moment: &Moment) -> Option<Summons> {
        let (Moment { now, naptime, .. }, Self { counts, limits, last, .. }) = (*moment, self);
        let is_past = |at: Option<Duration>, time| at.is_none_or(|at| now >= at + time);
        let left = last.map_or(0, |last| last.dead_left);
        let new_rows = counts.dead.saturating_sub(left).max(counts.inserted);
        let is_rested = last.is_none_or(|last| {
            let is_slight = new_rows < MANY_ROWS && !self.is_obstructed();
            let rest = if last.is_dense { last.took } else { last.took * PARTS_PER_EARLY_RUN };
            let rest = if is_slight { rest.max(REST_AFTER_FEW_ROWS) } else { rest };
            now >= last.ended + rest.min(naptime / 2)
        });
        let is_early = last.is_some_and(|last| {
            last.is_dense
                && counts.dead >= left + MANY_ROWS
                && now >= last.ended + last.took * PARTS_PER_EARLY_RUN
        });
        let (looks, age) = (self.look_at.is_some_and(|at| now >= at), self.age(moment));
        let (freezes, is_overdue) = (age.is_some(), age.is_some_and(|age| age >= 1.0));
        let vacuum = match self.fullness() > AHEAD && is_rested {
            true if share(left, limits.dead) > 0.5 && !limits.spares_indexes => Vacuum::WithIndexes,
            true => Vacuum::Owed,
            false if freezes || looks || (is_early && limits.dead.is_some()) => Vacuum::IfDue,
            false => Vacuum::No,
        };
        // Each makes every connection plan its queries anew.
        let analyzes = self.staleness() > AHEAD && is_past(self.analyzed_at, naptime / 2);
        // Near wraparound it would only delay the next table's freezing.
        let analyzes = analyzes && !is_overdue;
        let is_uncounted = looks && counts.visits == 0 && !is_overdue;
        let summons = Summons {
            vacuum,
            analyzes: Some(analyzes).filter(|_| analyzes || !is_uncounted),
            truncates: is_past(self.truncated_at, naptime),
            freezes,
        };
        (now >= self.rests_until && (vacuum != Vacuum::No || analyzes)).then_some(summons)
    }

    /// Its limits and counts are those from after the turn.
    pub fn note(&mut self, moment: &Moment, (summons, took): (Summons, Duration), ended: Ended) {
        let (Moment { now, naptime, .. }, Ended { need, rows_removed, pages_read }) =
            (*moment, ended);
        let is_through = need != Need::Release;
        if summons.vacuum != Vacuum::No && is_through {
            self.truncated_at = if summons.truncates { Some(now) } else { self.truncated_at };
            // No count would bring us back to an empty tail that this turn has left.
            self.look_at = (!summons.truncates).then_some(now + naptime);
        }
        if pages_read > 0 && is_through {
            let is_dense = rows_removed >= pages_read * DENSE_ROWS_PER_PAGE;
            self.last =
                Some(LastVacuum { took, ended: now, is_dense, dead_left: self.counts.dead });
        }
        if summons.analyzes == Some(true) && is_through {
            self.analyzed_at = Some(now);
        }
        let is_as_full = self.fullness() > AHEAD && rows_removed < self.counts.dead.max(1);
        let is_setback = !is_through
            || self.age(moment).is_some()
            || (is_as_full && (summons.vacuum != Vacuum::No || self.is_obstructed()));
        (self.need, self.setbacks) = (need, if is_setback { self.setbacks + 1 } else { 0 });
        let longest = match need {
            Need::Release | Need::Horizon(_) => LONGEST_RECHECK.min(naptime),
            _ => naptime,
        };
        let backoff = SHORTEST_REST * 2u32.pow(self.setbacks.saturating_sub(1).min(16));
        self.rests_until = now + if need == Need::NextJob { naptime } else { backoff.min(longest) };
    }
}
