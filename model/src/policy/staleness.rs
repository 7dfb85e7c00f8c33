//! When a table's statistics are too old for the planner.

use crate::layout::heap_page::Tuple;
use crate::layout::page::{ItemState, Page};
use crate::layout::xid::Xid;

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
    pub fn judge(self, changes: f64, rows: f64) -> Staleness {
        let share = self.share * rows.max(0.0);
        if changes > self.rows + share {
            Staleness::Stale
        } else if changes > self.rows.min(share) && !self.is_tables_own {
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
            prop_assert!(usual.judge(changes, rows) <= usual.judge(changes + more, rows));
            prop_assert_eq!(usual.judge(0.0, rows), Staleness::Fresh);
            prop_assert_ne!(usual.judge(51.0 + changes, rows), Staleness::Fresh);
            let is_due = changes > 50.0 + 0.1 * rows.max(0.0);
            prop_assert_eq!(own.judge(changes, rows) != Staleness::Fresh, is_due);
        }
    }
}
