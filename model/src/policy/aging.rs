//! How old a table is, and the cutoffs that a run would get.
//!
//! A run asks the server. An inspection cannot: the server's routine warns, moves the
//! "snapshot too old" threshold, and on a standby takes every table for overdue.

use crate::layout::xid::{Cutoffs, Horizon, Mxid, Xid};
use serde::{Deserialize, Serialize};

/// The share of the forced age by which a run is aggressive, whatever the settings say.
const TABLE_AGE_SHARE: f64 = 0.95;

/// The server's defaults make a run aggressive at this share of the forced age, and freeze the
/// rows that are older than the second. A table's own forced age gets the same proportions.
const DEFAULT_TABLE_AGE_SHARE: f64 = 0.75;
const DEFAULT_MIN_AGE_SHARE: f64 = 0.25;

/// A table's own `autovacuum_freeze_*_age`, or their twins for multixacts.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct OwnLimits {
    pub min_age: Option<u32>,
    pub table_age: Option<u32>,
    pub max_age: Option<u32>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct OwnAges {
    pub xids: OwnLimits,
    pub mxids: OwnLimits,
}

/// One of the two counters. All ages count back from `next`.
#[derive(Clone, Copy, Debug)]
pub struct Counter {
    pub next: u32,
    /// The oldest ID that may still be running.
    pub oldest: u32,
    pub freeze_min_age: u32,
    pub freeze_table_age: u32,
    /// Where autovacuum is forced. For multixacts, the server lowers it as members run out.
    pub freeze_max_age: u32,
}

impl Counter {
    fn age(&self, id: u32) -> u32 {
        self.next.wrapping_sub(id).cast_signed().max(0) as u32
    }

    /// As in autovacuum, a table can lower its forced age and cannot raise it.
    pub fn with(self, own: OwnLimits) -> Self {
        let max_age = own.max_age.filter(|&age| age < self.freeze_max_age);
        let scaled = |setting: u32, share: f64| {
            max_age.map_or(setting, |age| setting.min((f64::from(age) * share) as u32))
        };
        Self {
            freeze_min_age: (own.min_age)
                .unwrap_or(scaled(self.freeze_min_age, DEFAULT_MIN_AGE_SHARE)),
            freeze_table_age: (own.table_age)
                .unwrap_or(scaled(self.freeze_table_age, DEFAULT_TABLE_AGE_SHARE)),
            freeze_max_age: max_age.unwrap_or(self.freeze_max_age),
            ..self
        }
    }

    /// The age from which a row is frozen.
    pub fn min_age(&self) -> u32 {
        self.freeze_min_age.min(self.freeze_max_age / 2)
    }

    /// The age from which a run is aggressive.
    pub fn table_age(&self) -> u32 {
        self.freeze_table_age.min((f64::from(self.freeze_max_age) * TABLE_AGE_SHARE) as u32)
    }

    fn is_old(&self, id: u32) -> bool {
        self.age(id) >= self.table_age()
    }

    /// Whether a running transaction would leave a table old even after a run. A table age that
    /// is below the minimum age is always reached, so it proves nothing.
    fn keeps_old(&self, id: u32, counts_from_oldest: bool) -> bool {
        let after = self.age(self.freeze_limit(counts_from_oldest)).min(self.age(id));
        let usual = (f64::from(self.freeze_max_age) * DEFAULT_TABLE_AGE_SHARE) as u32;
        let old = if self.table_age() > self.min_age() { self.table_age() } else { usual };
        after >= old && after > self.min_age()
    }

    fn freeze_limit(&self, counts_from_oldest: bool) -> u32 {
        let (held, least) = (self.age(self.oldest), self.min_age());
        let from_oldest = counts_from_oldest && held + least <= self.freeze_max_age;
        self.next.wrapping_sub(if from_oldest { held + least } else { held.max(least) })
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Clock {
    pub xids: Counter,
    pub mxids: Counter,
    /// 15 counts `freeze_min_age` from the oldest running ID, later versions from the next.
    pub counts_from_oldest: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Age {
    pub xids: u32,
    pub mxids: u32,
    /// The larger of the two, as a share of the age at which autovacuum is forced.
    pub share: f64,
    /// The multixacts' share is the larger.
    pub is_by_multixacts: bool,
    /// Old enough for an aggressive run.
    pub is_old: bool,
    /// Old, and a run would make it younger.
    pub can_advance: bool,
    /// Old, and a running transaction keeps a run from making it young again.
    pub is_held: bool,
}

impl Clock {
    /// The cutoffs for a table, and whether the run is aggressive.
    pub fn cutoffs(&self, table: Horizon, freeze: bool) -> (Cutoffs, bool) {
        let oldest = Horizon { xid: Xid(self.xids.oldest), mxid: Mxid(self.mxids.oldest) };
        let limit = Horizon {
            xid: Xid(self.xids.freeze_limit(self.counts_from_oldest).max(3)),
            mxid: Mxid(self.mxids.freeze_limit(self.counts_from_oldest).max(1)),
        };
        let cutoffs = Cutoffs { table, oldest, freeze: if freeze { oldest } else { limit } };
        (cutoffs, freeze || self.xids.is_old(table.xid.0) || self.mxids.is_old(table.mxid.0))
    }

    pub fn age(&self, table: Horizon) -> Age {
        let (xids, mxids) = (self.xids.age(table.xid.0), self.mxids.age(table.mxid.0));
        let share = |age: u32, of: &Counter| f64::from(age) / f64::from(of.freeze_max_age.max(1));
        let idle = |counter: Counter| Counter { oldest: counter.next, ..counter };
        let unhindered = Self { xids: idle(self.xids), mxids: idle(self.mxids), ..*self };
        let can_advance = self.can_advance(table);
        let stays_old = self.xids.keeps_old(table.xid.0, self.counts_from_oldest)
            || self.mxids.keeps_old(table.mxid.0, self.counts_from_oldest);
        Age {
            xids,
            mxids,
            share: share(xids, &self.xids).max(share(mxids, &self.mxids)),
            is_by_multixacts: share(mxids, &self.mxids) > share(xids, &self.xids),
            is_old: self.cutoffs(table, false).1,
            can_advance,
            is_held: (stays_old || !can_advance) && unhindered.can_advance(table),
        }
    }

    fn can_advance(&self, table: Horizon) -> bool {
        let limit = self.cutoffs(table, false).0.freeze;
        (self.xids.is_old(table.xid.0) && table.xid.precedes(limit.xid))
            || (self.mxids.is_old(table.mxid.0) && table.mxid.precedes(limit.mxid))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    fn counter(next: u32, held: u32) -> Counter {
        let oldest = next.wrapping_sub(held);
        Counter { next, oldest, freeze_min_age: 50, freeze_table_age: 150, freeze_max_age: 200 }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn one_run_leaves_nothing_to_advance(
            next in prop_oneof![3u32..400, any::<u32>()],
            (held, age) in (0u32..400, 0u32..400),
            counts_from_oldest: bool,
        ) {
            let clock = Clock { xids: counter(next, held), mxids: counter(9, 0), counts_from_oldest };
            let table = Horizon { xid: Xid(next.wrapping_sub(held + age)), mxid: Mxid(9) };
            prop_assume!(table.xid.is_normal() && Xid(clock.xids.oldest).is_normal());
            let (cutoffs, aggressive) = clock.cutoffs(table, false);
            prop_assert_eq!((clock.age(table).xids, aggressive), (held + age, held + age >= 150));
            prop_assert!(!cutoffs.oldest.xid.precedes(cutoffs.freeze.xid));
            let frozen = Horizon { xid: cutoffs.freeze.xid, ..table };
            prop_assert!(!clock.age(frozen).can_advance);
        }
    }

    #[test]
    fn a_run_that_gains_next_to_nothing_counts_as_held() {
        for counts_from_oldest in [false, true] {
            let age = |held| {
                let clock =
                    Clock { xids: counter(1000, held), mxids: counter(9, 0), counts_from_oldest };
                let age = clock.age(Horizon { xid: Xid(804), mxid: Mxid(9) });
                (age.can_advance, age.is_held)
            };
            assert_eq!([age(0), age(60), age(190)], [(true, false), (true, false), (true, true)]);
        }
    }

    #[test]
    fn a_tables_own_forced_age_lowers_the_other_ages_unless_it_has_those_too() {
        let ages = |own: OwnLimits| {
            let counter = counter(1000, 0).with(own);
            (counter.min_age(), counter.table_age(), counter.freeze_max_age)
        };
        let forced_at = |age| OwnLimits { max_age: Some(age), ..OwnLimits::default() };
        assert_eq!([ages(forced_at(100)), ages(forced_at(900))], [(25, 75, 100), (50, 150, 200)]);
        let all = OwnLimits { min_age: Some(70), table_age: Some(99), ..forced_at(100) };
        assert_eq!(ages(all), (50, 95, 100));
    }

    #[test]
    fn scarce_members_make_young_multixacts_old() {
        let table = Horizon { xid: Xid(990), mxid: Mxid(960) };
        let mut clock =
            Clock { xids: counter(1000, 0), mxids: counter(1000, 0), counts_from_oldest: false };
        assert_eq!((clock.age(table).share, clock.age(table).is_old), (0.2, false));
        clock.mxids.freeze_max_age = 20;
        assert_eq!((clock.age(table).share, clock.age(table).can_advance), (2.0, true));
    }
}
