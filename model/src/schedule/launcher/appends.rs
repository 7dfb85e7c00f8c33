//! When to freeze a heap's new rows: soon, since the next checkpoint makes that cost a page image.

use crate::policy::fresh::Visit;
use serde::{Deserialize, Serialize};
use std::time::Duration;

/// So many rows pay for a visit at once. A tenth of them do after half a naptime.
const MANY_ROWS: u64 = 1000;
/// A heap is mostly appended to if it gets this many rows for each that is updated or deleted.
const INSERTS_PER_CHANGE: u64 = 20;
const SHORTEST_REST: Duration = Duration::from_secs(2);
/// Visits take at most one part in this many of the time.
const PARTS_PER_VISIT: u32 = 4;
const NAPTIMES_AFTER_A_VAIN_VISIT: u32 = 10;

/// Rows, since the statistics were reset.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize)]
pub struct Written {
    pub inserted: u64,
    pub altered: u64,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Appends {
    /// The rows up to here need no visit.
    seen: Written,
    /// When the last turn began. A visit may miss the rows that come later.
    offered: Written,
    visited_at: Duration,
    rests_until: Duration,
    /// That of the last visit. Until it moves, another would find nothing more.
    pub horizon: u32,
}

impl Appends {
    pub fn after(seen: Written) -> Self {
        Self { seen, ..Self::default() }
    }

    /// `None` unless they are mostly inserts.
    fn new_rows(&self, written: Written) -> Option<u64> {
        let inserted = written.inserted.checked_sub(self.seen.inserted)?;
        let altered = written.altered.checked_sub(self.seen.altered)?;
        (altered * INSERTS_PER_CHANGE <= inserted).then_some(inserted)
    }

    /// One purge must not count against the rows that come after it.
    pub fn observe(&mut self, written: Written) {
        if self.new_rows(written).is_none() {
            self.seen = written;
        }
    }

    pub fn is_due(&self, (now, naptime): (Duration, Duration), written: Written) -> bool {
        let least = if now >= self.visited_at + naptime / 2 { MANY_ROWS / 10 } else { MANY_ROWS };
        now >= self.rests_until && self.new_rows(written).is_some_and(|rows| rows >= least)
    }

    pub fn begin_turn(&mut self, written: Written) {
        self.offered = written;
    }

    pub fn note(&mut self, (now, naptime): (Duration, Duration), (visit, took): (Visit, Duration)) {
        let rest = match visit.is_in_vain() {
            true => naptime * NAPTIMES_AFTER_A_VAIN_VISIT,
            false => (took * (PARTS_PER_VISIT - 1)).min(naptime),
        };
        let seen = if visit.has_left_some() { self.seen } else { self.offered };
        let rests_until = now + rest.max(SHORTEST_REST);
        *self = Self { seen, visited_at: now, rests_until, horizon: visit.horizon, ..*self };
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    const NAPTIME: Duration = Duration::from_secs(60);

    /// The seconds of an hour at which it visits, given the rows written in each.
    fn visits(each_second: impl Fn(u64) -> (u64, u64), visit: Visit) -> Vec<u64> {
        let (mut appends, mut written) = (Appends::default(), Written::default());
        let visits = (0..3600).filter(|&second| {
            let (time, (inserted, altered)) =
                ((Duration::from_secs(second), NAPTIME), each_second(second));
            written.inserted += inserted;
            written.altered += altered;
            appends.observe(written);
            let is_due = appends.is_due(time, written);
            if is_due {
                appends.begin_turn(written);
                appends.note(time, (visit, Duration::ZERO));
            }
            is_due
        });
        visits.collect()
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_log_is_visited_often_even_after_a_purge_and_a_queue_never(
            rate in 4u64..100_000, purge_at in 0u64..3600,
        ) {
            let log = visits(|at| (rate, u64::from(at == purge_at) << 30), Visit::default());
            prop_assert!(log.windows(2).all(|pair| (2..=60).contains(&(pair[1] - pair[0]))));
            prop_assert!(log[0] <= 60 && log[log.len() - 1] >= 3540);
            prop_assert!(log.len() as u64 <= rate * 3600 / 100);
            prop_assert_eq!(visits(|_| (rate, rate / 4), Visit::default()), [0; 0]);
        }
    }

    #[test]
    fn a_table_whose_new_pages_change_again_is_left_alone_for_long() {
        let visit = Visit { changed: 40, frozen: 10, ..Visit::default() };
        assert_eq!(visits(|_| (5000, 100), visit).len(), 6);
    }
}
