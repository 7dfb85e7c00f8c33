//! The order in which a job takes its tables, and how it shares a budget among those that waited.

use super::state::Claim;
use std::cmp::Reverse;

/// After this many jobs without a turn, a table goes before the more urgent ones.
const PROMOTED_AFTER: u32 = 2;
/// After this many it is sure of a turn, if only of a part of the budget.
const SURE_AFTER: u32 = 3;
/// While a table is past its forced age, those that go before it get this part of the budget.
const PARTS_UNDER_DANGER: u32 = 4;
/// Less urgent work takes about as long as a connection to its database does, so it is done a
/// database at a time. This is the urgency of some 50 pages of dead rows.
const SLIGHT: f64 = 0.05;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place {
    /// Its index among the claims.
    pub claim: usize,
    /// Its first turn may take one of this many parts of the time that is left.
    pub parts: u32,
    /// It goes first for having waited.
    pub is_promoted: bool,
}

/// `jobs` tables are done at a time.
pub fn order(claims: &[Claim], jobs: u32) -> Vec<Place> {
    let (mut promoted, mut rest): (Vec<_>, Vec<_>) =
        (0..claims.len()).partition(|&at| claims[at].waited >= PROMOTED_AFTER);
    // The smallest first, so that what they leave of their parts goes to the larger.
    promoted.sort_by_key(|&at| (claims[at].waited < SURE_AFTER, claims[at].pages_to_scan));
    rest.sort_by_key(|&at| {
        let Claim { database, urgency, xid_age, .. } = claims[at];
        // Urgency is never negative, so its bits sort as it does.
        ((urgency < SLIGHT).then_some(database), Reverse((urgency.to_bits(), xid_age)), database)
    });
    let is_in_danger = rest.iter().any(|&at| claims[at].is_past_forced_age);
    let sure = promoted.iter().filter(|&&at| claims[at].waited >= SURE_AFTER).count();
    let sharers = if is_in_danger { promoted.len() } else { sure } as u32;
    let kept = if is_in_danger { sharers * (PARTS_UNDER_DANGER - 1) } else { 0 };
    let first = promoted.iter().zip(0..).map(|(&claim, before): (_, u32)| {
        let parts = sharers.saturating_sub(before).div_ceil(jobs) + kept.div_ceil(jobs);
        Place { claim, parts: parts.max(1), is_promoted: true }
    });
    let place = |&claim: &usize| Place { claim, parts: 1, is_promoted: false };
    first.chain(rest.iter().map(place)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    /// Each with the budgets that it needs, and its urgency.
    fn tables() -> impl Strategy<Value = Vec<(f64, f64)>> {
        prop::collection::vec((prop_oneof![0.001..0.1, 0.5..9.0], 0.0..3.0), 1..20)
    }

    fn claim(&(work, urgency): &(f64, f64)) -> Claim {
        let (pages_to_scan, is_past_forced_age) = ((work * 1e6) as u32, urgency >= 2.0);
        let database = pages_to_scan as usize % 3;
        Claim { database, urgency, pages_to_scan, is_past_forced_age, ..Claim::default() }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn no_table_waits_more_than_three_jobs_and_danger_keeps_most_of_each(tables in tables()) {
            let mut claims: Vec<_> = tables.iter().map(claim).collect();
            for _job in 0..30 {
                let (mut left, mut had_danger) = (1.0, false);
                for Place { claim, parts, .. } in order(&claims, 1) {
                    let it = &mut claims[claim];
                    if it.is_past_forced_age && it.waited < PROMOTED_AFTER && !had_danger {
                        prop_assert!(left > 0.749, "{left}");
                        had_danger = true;
                    }
                    it.waited = if left > 0.0 { 0 } else { it.waited + 1 };
                    prop_assert!(it.waited <= 3);
                    left -= tables[claim].0.min(left / f64::from(parts));
                }
            }
        }

        #[test]
        fn age_comes_first_across_databases(tables in tables(), jobs in 1u32..5) {
            let claims: Vec<_> = tables.iter().map(claim).collect();
            let mut old: Vec<f64> = tables.iter().map(|t| t.1).filter(|&u| u >= 1.0).collect();
            old.sort_by(|a, b| b.total_cmp(a));
            let got: Vec<f64> = order(&claims, jobs).iter().map(|p| claims[p.claim].urgency).collect();
            prop_assert_eq!(got.len(), tables.len());
            prop_assert_eq!(&got[..old.len()], old);
        }
    }
}
