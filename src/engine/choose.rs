//! Choose: hands the scan's counts to the strategy, and remembers what the next run needs.

use super::leader::Leader;
pub use super::ledger::Census;
use super::ledger::Ledger;
use super::plan::Plan;
use super::scan::Scanned;
use crate::model::strategy::{self, Decision, Facts, IndexMemory, Memory};

pub(super) fn lead(leader: &mut Leader, memory: Option<&Memory>, scanned: Scanned) -> Decision {
    let failsafe = leader.check_failsafe();
    let partial = scanned != Scanned::Everything || leader.ledger.index_rounds > 0;
    let decision = decide(leader.plan, &leader.ledger.census, memory, (failsafe, partial));
    leader.ledger.decision.insert(decision).clone()
}

/// The decision for a scan that found `census`, or is expected to.
pub fn decide(
    plan: &Plan,
    census: &Census,
    memory: Option<&Memory>,
    (failsafe, partial): (bool, bool),
) -> Decision {
    let indexes: Vec<IndexMemory> = plan.indexes.iter().map(|(_, size)| *size).collect();
    strategy::choose(&Facts {
        requested: plan.options.strategy,
        index_cleanup: plan.index_cleanup,
        failsafe,
        partial: partial || !plan.covers_table(),
        pages: plan.pages,
        stubs: census.stubs,
        stub_pages: census.stub_pages,
        hollow_pages: census.hollow_pages,
        fullest_page: census.fullest_page,
        // With no tuple to measure it takes catalog lookups, and an empty heap has no use for it.
        capacity: match census.pages {
            0 => 0,
            _ => plan.heap.lp_dead_capacity(census.tuple_bytes, census.tuples),
        },
        live_rows: live_rows(plan, census) as u64,
        deletes: plan.heap.deletes(),
        indexes: &indexes,
        memory,
    })
}

/// The table's rows, as `reltuples` will say. Negative if nobody knows.
pub(super) fn live_rows(plan: &Plan, census: &Census) -> f64 {
    plan.heap.estimate_rows(plan.pages, census.pages, census.live)
}

/// What a run that has seen the whole table leaves for the next.
pub(super) fn remember(plan: &Plan, ledger: &Ledger, before: Option<&Memory>) -> Memory {
    let is_clean = ledger.stubs_left() == 0;
    let (live_rows, deletes) = match before {
        Some(before) if !is_clean => (before.live_rows, before.deletes),
        _ => (live_rows(plan, &ledger.census) as u64, plan.heap.deletes()),
    };
    let (stubs_left, nothing) = (ledger.stubs_left(), Memory::default());
    let mut next = Memory { stubs_left, live_rows, deletes, ..Memory::default() };
    for ((_, now), result) in plan.indexes.iter().zip(&ledger.indexes) {
        before.unwrap_or(&nothing).carry(*now, is_clean || result.bulk_deletes > 0, &mut next);
    }
    next
}
