//! The horizon that the pages which were read stand for.

use crate::engine::plan::Plan;
use crate::engine::team::totals::RunTotals;
use model::layout::xid::Horizon;

/// The oldest IDs in the blocks before `scanned_to`, if every unfrozen one of them was read. It leaves
/// out the postponed pages that Reap did not reach, all of which lie at or after `done_to`.
pub fn of_done(plan: &Plan, totals: &RunTotals) -> Option<Horizon> {
    let mut horizon = plan.cutoffs.oldest;
    if plan.options.first_block > 0 {
        horizon.merge(plan.options.evidence?);
    } else if !totals.has_looked_again {
        horizon.include(plan.settled.xid);
    }
    totals.scan_counts.horizon.inspect(|&found| horizon.merge(found));
    totals.scan_counts.roaming.inspect(|&member| horizon.include(member));
    (plan.reads.skipped_visible == 0).then_some(horizon)
}

/// The same with those pages.
pub fn of_scanned(plan: &Plan, totals: &RunTotals) -> Option<Horizon> {
    let mut horizon = of_done(plan, totals)?;
    totals.scan_counts.postponed_horizon.inspect(|&found| horizon.merge(found));
    Some(horizon)
}
