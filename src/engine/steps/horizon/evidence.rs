//! The horizon that the pages which were read stand for.

use crate::engine::plan::Plan;
use crate::engine::team::totals::RunTotals;
use model::layout::xid::Horizon;

/// For the next window: no block before `scanned_to` has an older ID, or can get one. It leaves out
/// the postponed pages that Reap did not reach, all of which lie at or after `done_to`.
pub fn for_later(plan: &Plan, totals: &RunTotals) -> Option<Horizon> {
    let mut horizon = found(plan, totals)?;
    if plan.options.first_block == 0 {
        horizon.include(plan.settled.xid);
    }
    Some(horizon)
}

/// For `relfrozenxid`, if the scan has reached the table's end.
pub fn for_now(plan: &Plan, totals: &RunTotals) -> Option<Horizon> {
    let mut horizon =
        if totals.has_looked_again { found(plan, totals) } else { for_later(plan, totals) }?;
    totals.scan_counts.postponed_horizon.inspect(|&found| horizon.merge(found));
    Some(horizon)
}

/// `None` unless every unfrozen block before `scanned_to` has been read.
fn found(plan: &Plan, totals: &RunTotals) -> Option<Horizon> {
    let mut horizon = plan.cutoffs.oldest;
    if plan.options.first_block > 0 {
        horizon.merge(plan.options.evidence?);
    }
    totals.scan_counts.horizon.inspect(|&found| horizon.merge(found));
    totals.scan_counts.roaming.inspect(|&member| horizon.include(member));
    (plan.reads.skipped_visible == 0).then_some(horizon)
}
