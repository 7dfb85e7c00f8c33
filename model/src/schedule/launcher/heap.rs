//! When one heap is due: before autovacuum would come, and sooner where that has been cheap.

use super::appends::{Appends, Written};
use crate::layout::xid::Xid;
use crate::policy::fresh::Visit;
use crate::schedule::outcome::Need;
use serde::{Deserialize, Serialize};
use std::time::Duration;

/// We come at this share of autovacuum's thresholds. Each earlier run is that much more work.
const AHEAD: f64 = 0.95;
const AHEAD_OF_AGE: f64 = 0.9;
/// Or when dead rows will have passed theirs after this many more readings of the counts.
const READINGS_AHEAD: u64 = 2;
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
/// Between two looks at the waste in a heap's indexes, each of which reads a sample.
const NAPTIMES_PER_INDEX_LOOK: u32 = 60;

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
    pub autoanalyses: u64,
    pub written: Written,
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
    /// It is no catalog, and autovacuum is not turned off for it.
    pub is_ordinary: bool,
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
    /// No transaction in the cluster needs the rows that an earlier XID has deleted.
    pub horizon: u32,
    pub may_freeze_new_rows: bool,
    pub may_reindex: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub enum Vacuum {
    No,
    /// If its pages say so, as for a job.
    IfDue,
    /// Only a run resets the count that would bring autovacuum.
    Owed,
}

/// What is to be done about the waste in a heap's indexes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub enum Reindex {
    No,
    Look,
    Now,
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
    /// Stubs count as dead rows, so a run that left more would only bring the next.
    pub most_stubs: Option<u64>,
    /// First freeze its new rows, unless the horizon is still this XID.
    pub freezes_new_rows: Option<u32>,
    pub reindex: Reindex,
}

impl Summons {
    const NOTHING: Self = Self {
        vacuum: Vacuum::No,
        analyzes: Some(false),
        truncates: false,
        freezes: false,
        most_stubs: None,
        freezes_new_rows: None,
        reindex: Reindex::No,
    };

    /// Whether it needs no more than a visit to the new rows.
    pub fn is_only_a_visit(&self) -> bool {
        (self.vacuum, self.analyzes, self.reindex) == (Vacuum::No, Some(false), Reindex::No)
    }
}

/// What came of a turn.
#[derive(Clone, Copy, Debug)]
pub struct Ended {
    pub need: Need,
    pub rows_removed: u64,
    pub pages_read: u64,
    pub visit: Option<(Visit, Duration)>,
}

impl Ended {
    pub fn idle(need: Need) -> Self {
        Self { need, rows_removed: 0, pages_read: 0, visit: None }
    }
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
    /// It rests no longer once the horizon has come to this XID.
    awaited: Option<u32>,
    /// By how many the dead rows have grown at each of the last two readings.
    growth: [u64; 2],
    setbacks: u32,
    last: Option<LastVacuum>,
    /// Each `ANALYZE` makes every connection plan its queries anew, and holds the horizon.
    analyzes_from: Duration,
    truncated_at: Option<Duration>,
    pub(super) appends: Appends,
    /// `Look` from `indexes_at` on, once a vacuum has shown that the table changes.
    reindex: Reindex,
    pub(super) indexes_at: Duration,
}

fn share(count: u64, limit: Option<f64>) -> f64 {
    limit.map_or(0.0, |limit| count as f64 / limit.max(1.0))
}

impl Heap {
    pub fn new(limits: Limits, counts: Counts) -> Self {
        let (look_at, rests_until, setbacks, last, analyzes_from, truncated_at) =
            Default::default();
        let need = Need::Nothing;
        Self {
            limits,
            counts,
            need,
            look_at,
            rests_until,
            awaited: None,
            growth: [0; 2],
            setbacks,
            last,
            analyzes_from,
            truncated_at,
            appends: Appends::default(),
            reindex: Reindex::Look,
            indexes_at: Duration::ZERO,
        }
    }

    /// Its share of the forced age, once it is time to freeze it.
    pub fn age(&self, moment: &Moment) -> Option<f64> {
        let shares = self.limits.ages?.into_iter().zip(moment.ids).filter_map(|(limit, id)| {
            let age = f64::from(id.0.wrapping_sub(limit.frozen).cast_signed());
            let forced = f64::from(limit.forced_at.min(id.1).max(1));
            (age >= f64::from(limit.aggressive_at).clamp(forced * AHEAD_OF_AGE, forced))
                .then_some(age / forced)
        });
        shares.reduce(f64::max)
    }

    /// How far it is toward autovacuum's nearest threshold for a vacuum.
    pub fn fullness(&self) -> f64 {
        let Self { counts, limits, .. } = self;
        share(counts.dead, limits.dead).max(share(counts.inserted, limits.inserted))
    }

    fn is_full(&self) -> bool {
        let coming = self.growth[0].min(self.growth[1]) * READINGS_AHEAD;
        self.fullness() > AHEAD || share(self.counts.dead + coming, self.limits.dead) > 1.0
    }

    /// Returns whether somebody has vacuumed or analyzed it since the last reading.
    pub fn observe(&mut self, moment: &Moment, counts: Counts) -> bool {
        let before = std::mem::replace(&mut self.counts, counts);
        self.growth = [self.growth[1], counts.dead.saturating_sub(before.dead)];
        // A table that goes stale within a naptime gets autovacuum's `ANALYZE` whatever we do.
        if counts.autoanalyses > before.autoanalyses {
            self.analyzes_from = moment.now + moment.naptime * 3 / 2;
        }
        self.appends.observe(counts.written);
        counts.visits != before.visits
    }

    fn staleness(&self) -> f64 {
        share(self.counts.changed, self.limits.changed)
    }

    pub fn is_due(&self, moment: &Moment) -> bool {
        self.is_full() || self.staleness() > AHEAD || self.age(moment).is_some()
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
            let is_slight = new_rows < MANY_ROWS / 2 && !self.is_obstructed();
            let rest = if last.is_dense { last.took } else { last.took * PARTS_PER_EARLY_RUN };
            let rest = if is_slight { rest.max(REST_AFTER_FEW_ROWS) } else { rest };
            // Inserts alone are in no hurry. From 18 on, a frozen table's threshold is 1,000 of them.
            let is_appended =
                share(counts.dead, limits.dead) < share(counts.inserted, limits.inserted).min(0.5);
            now >= last.ended + if is_appended { naptime / 2 } else { rest.min(naptime / 2) }
        });
        let is_early = last.is_some_and(|last| {
            last.is_dense
                && counts.dead >= left + MANY_ROWS
                && now >= last.ended + last.took * PARTS_PER_EARLY_RUN
        });
        let (looks, age) = (self.look_at.is_some_and(|at| now >= at), self.age(moment));
        let (freezes, is_overdue) = (age.is_some(), age.is_some_and(|age| age >= 1.0));
        let vacuum = match self.is_full() && is_rested {
            true => Vacuum::Owed,
            false if freezes || looks || (is_early && limits.dead.is_some()) => Vacuum::IfDue,
            false => Vacuum::No,
        };
        let analyzes = self.staleness() > AHEAD && now >= self.analyzes_from;
        // Near wraparound it would only delay the next table's freezing.
        let analyzes = analyzes && !is_overdue;
        let is_uncounted = looks && counts.visits == 0 && !is_overdue;
        let summons = Summons {
            vacuum,
            analyzes: Some(analyzes).filter(|_| analyzes || !is_uncounted),
            truncates: is_past(self.truncated_at, naptime),
            freezes,
            most_stubs: match limits
                .dead
                .filter(|_| vacuum == Vacuum::Owed && !limits.spares_indexes)
            {
                // A sample can miss those that the last run has left.
                Some(most) if left as f64 > most / 2.0 => Some(0),
                most => most.map(|most| most as u64 / 2),
            },
            ..Summons::NOTHING
        };
        let is_released = self.awaited.is_some_and(|xid| !Xid(moment.horizon).precedes(Xid(xid)));
        let is_due = (now >= self.rests_until || is_released) && (vacuum != Vacuum::No || analyzes);
        let summons = Summons {
            freezes_new_rows: self.has_new_rows(moment).then_some(self.appends.horizon),
            reindex: if is_due || age.is_some() { Reindex::No } else { self.reindex(moment) },
            ..if is_due { summons } else { Summons::NOTHING }
        };
        (summons != Summons::NOTHING).then_some(summons)
    }

    fn has_new_rows(&self, moment: &Moment) -> bool {
        (moment.may_freeze_new_rows && self.limits.is_ordinary && self.limits.inserted.is_some())
            && self.appends.is_due((moment.now, moment.naptime), self.counts.written)
    }

    fn reindex(&self, moment: &Moment) -> Reindex {
        let is_time = moment.may_reindex && moment.now >= self.indexes_at;
        if is_time && self.limits.is_ordinary { self.reindex } else { Reindex::No }
    }

    /// `after` are its limits and counts from after the turn.
    pub fn note(
        &mut self,
        moment: &Moment,
        (summons, took): (Summons, Duration),
        (ended, after): (Ended, (Limits, Counts)),
    ) {
        let Moment { now, naptime, .. } = *moment;
        if summons.freezes_new_rows.is_some() {
            // A visit that has met an error would meet it again.
            let failed = (Visit { is_unfit: true, ..Visit::default() }, took);
            self.appends.note((now, naptime), ended.visit.unwrap_or(failed));
        }
        (self.limits, self.counts) = after;
        match (summons.reindex, ended.need) {
            (Reindex::No, _) if summons.is_only_a_visit() => {}
            (Reindex::No, _) => self.note_turn(moment, (summons, took), ended),
            (Reindex::Look, Need::Rebuild) => self.reindex = Reindex::Now,
            (_, need) => {
                // What has kept a rebuild from its end may have gone by the next look.
                self.reindex = if need.is_left() { Reindex::Look } else { Reindex::No };
                self.indexes_at = now + naptime * NAPTIMES_PER_INDEX_LOOK;
            }
        }
    }

    fn note_turn(&mut self, moment: &Moment, (summons, took): (Summons, Duration), ended: Ended) {
        let (Moment { now, naptime, .. }, Ended { need, rows_removed, pages_read, .. }) =
            (*moment, ended);
        if rows_removed > 0 && self.reindex == Reindex::No {
            self.reindex = Reindex::Look;
        }
        let is_through = need != Need::Release;
        if summons.vacuum != Vacuum::No && is_through {
            self.truncated_at = if summons.truncates { Some(now) } else { self.truncated_at };
            // No count would bring us back to an empty tail, nor to uncounted rows that were held.
            let is_owed =
                self.look_at.is_some() && matches!(need, Need::Horizon(hold) if hold.matters);
            self.look_at = (!summons.truncates || is_owed).then_some(now + naptime);
        }
        if pages_read > 0 && is_through {
            let is_dense = rows_removed >= pages_read * DENSE_ROWS_PER_PAGE;
            self.last =
                Some(LastVacuum { took, ended: now, is_dense, dead_left: self.counts.dead });
        }
        if summons.analyzes == Some(true) && is_through {
            self.analyzes_from = now + naptime / 2;
        }
        let is_as_full = self.fullness() > AHEAD && rows_removed < self.counts.dead.max(1);
        let is_setback = !is_through
            || self.age(moment).is_some()
            || (is_as_full && (summons.vacuum != Vacuum::No || self.is_obstructed()));
        (self.need, self.setbacks) = (need, if is_setback { self.setbacks + 1 } else { 0 });
        let (next, is_held) = (moment.ids[0].0, matches!(need, Need::Horizon(_)));
        self.awaited = (is_held && moment.horizon != next).then_some(next);
        self.growth = [0; 2];
        let longest = match need {
            Need::Release | Need::Horizon(_) => LONGEST_RECHECK.min(naptime),
            _ => naptime,
        };
        let backoff = SHORTEST_REST * 2u32.pow(self.setbacks.saturating_sub(1).min(16));
        self.rests_until = now + if need == Need::NextJob { naptime } else { backoff.min(longest) };
    }
}
