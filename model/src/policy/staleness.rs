//! When a table's statistics are too old for the planner.

use crate::layout::heap_page::Tuple;
use crate::layout::page::{ItemState, Page};
use crate::layout::xid::Xid;

/// Changes that would put fewer rows than this into a new sample do not show in the statistics.
const TELLING_ROWS: f64 = 15.0;
/// A changed row is worth this many buffers of an `ANALYZE` that autovacuum would not make yet.
const BUFFERS_PER_CHANGE: f64 = 100.0;

/// A cheaper one is worth making for the 50 changes that autovacuum asks for at least.
pub const NOTABLE_BUFFERS: u64 = 50 * BUFFERS_PER_CHANGE as u64;

/// What an `ANALYZE` of a table sees, and what it costs.
#[derive(Clone, Copy, Debug)]
pub struct Analysis {
    pub sample_rows: f64,
    /// Of the last one. 0 if that is not known.
    pub buffers: u64,
}

impl Analysis {
    /// The fewest changes for which one is made ahead of autovacuum's rule.
    pub fn least_changes(self, rows: f64) -> f64 {
        (TELLING_ROWS * rows / self.sample_rows).max(self.buffers as f64 / BUFFERS_PER_CHANGE)
    }
}

/// `autovacuum_analyze_threshold` and `autovacuum_analyze_scale_factor`.
#[derive(Clone, Copy, Debug)]
pub struct Rule {
    pub rows: f64,
    pub share: f64,
    pub is_tables_own: bool,
}

#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    serde::Serialize,
    serde::Deserialize,
)]
pub enum Staleness {
    #[default]
    Fresh,
    /// Autovacuum would wait, but a few rows can change an estimate many times over: today's in a
    /// log, or the open ones in a queue. A nightly `VACUUM (ANALYZE)` would not wait.
    Changed,
    /// By autovacuum's rule.
    Stale,
}

impl Rule {
    /// `least` is from `Analysis::least_changes`, or 0 once the statistics have waited long enough.
    pub fn judge(self, changes: f64, rows: f64, least: f64) -> Staleness {
        let share = self.share * rows.max(0.0);
        if changes > self.rows + share {
            Staleness::Stale
        } else if changes > self.rows.min(share).max(least) && !self.is_tables_own {
            Staleness::Changed
        } else {
            Staleness::Fresh
        }
    }
}

/// The row versions on a page that were written after `since` and before `next`. With no `since`,
/// all of them. A frozen one keeps its `xmin`, which after a wraparound can look recent: that costs
/// one `ANALYZE`, since the window then starts afresh.
pub fn written_between(page: Page, since: Option<Xid>, next: Xid) -> u32 {
    let age = |xid: Xid| next.0.wrapping_sub(xid.0);
    let is_newer = |xmin: Xid| since.is_none_or(|since| xmin.is_normal() && age(xmin) < age(since));
    let normal = page.items().filter(|(_, item)| item.state() == ItemState::Normal);
    let tuples = normal.filter_map(|(_, item)| Tuple::at(page, item).ok());
    tuples.filter(|tuple| is_newer(tuple.xact_fields().xmin)).count() as u32
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn more_changes_are_never_fresher_and_a_tables_own_rule_is_kept_to(
            rows in -1.0f64..1e6, changes in 0.0f64..2e5, more in 0.0f64..1e5,
        ) {
            let usual = Rule { rows: 50.0, share: 0.1, is_tables_own: false };
            let own = Rule { is_tables_own: true, ..usual };
            prop_assert!(usual.judge(changes, rows, 0.0) <= usual.judge(changes + more, rows, 0.0));
            prop_assert_eq!(usual.judge(0.0, rows, 0.0), Staleness::Fresh);
            prop_assert_ne!(usual.judge(51.0 + changes, rows, 0.0), Staleness::Fresh);
            let is_due = changes > 50.0 + 0.1 * rows.max(0.0);
            prop_assert_eq!(own.judge(changes, rows, 0.0) != Staleness::Fresh, is_due);
            prop_assert_eq!(usual.judge(changes, rows, f64::MAX) != Staleness::Fresh, is_due);
        }

        #[test]
        fn a_days_rows_of_a_log_of_five_years_are_worth_an_analysis(per_day in 300.0f64..1e6) {
            let analysis = Analysis { sample_rows: 30_000.0, buffers: 30_000 };
            prop_assert!(analysis.least_changes(per_day * 5.0 * 365.0) <= per_day);
        }
    }
}
