//! Choose: hands the scan's counts to the strategy, and remembers what the next run needs.

use super::leader::Leader;
pub use super::ledger::Census;
use super::ledger::Ledger;
use super::plan::Plan;
use super::scan::Scanned;
use crate::model::past::{IndexNow, Memory, Spread};
use crate::model::strategy::{self, Decision, Facts};
use crate::pg::index::Index;

pub(super) fn lead(leader: &mut Leader, scanned: Scanned) -> Decision {
    let failsafe = leader.check_failsafe();
    let partial = scanned != Scanned::Everything || leader.ledger.index_rounds > 0;
    let decision = decide(leader.plan, &leader.ledger.census, (failsafe, partial));
    leader.ledger.decision.insert(decision).clone()
}

/// The decision for a scan that found `census`, or is expected to.
pub fn decide(plan: &Plan, census: &Census, (failsafe, partial): (bool, bool)) -> Decision {
    let indexes: Vec<IndexNow> = plan.indexes.iter().map(|(_, size)| *size).collect();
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
        reads: Index::reads(plan.indexes.iter().map(|(index, _)| index)),
        indexes: &indexes,
        memory: plan.past.memory.as_ref(),
        has_waited_enough: plan.past.has_waited_enough(),
    })
}

/// The table's rows, as `reltuples` will say. Negative if nobody knows.
pub(super) fn live_rows(plan: &Plan, census: &Census) -> f64 {
    plan.heap.estimate_rows(plan.pages, census.pages, census.live)
}

/// What a run that has seen the whole table leaves for the next.
pub(super) fn remember(plan: &Plan, ledger: &Ledger, live_rows: u64) -> Memory {
    let (stubs_left, before) = (ledger.stubs_left(), plan.past.memory.as_ref());
    let reads = Index::reads(plan.indexes.iter().map(|(index, _)| index));
    let unfetched_for = before.map_or(0, |before| {
        let unfetched = |reads| before.unfetched(reads, ledger.census.stubs, live_rows);
        before.unfetched_for_next(reads.and_then(unfetched))
    });
    let (live_rows, deletes, reads) = match before {
        Some(before) if stubs_left > 0 => (before.live_rows, before.deletes, before.reads),
        _ => (live_rows, plan.heap.deletes(), reads.unwrap_or_default()),
    };
    let mut next =
        Memory { stubs_left, live_rows, deletes, reads, unfetched_for, ..Memory::default() };
    let nothing = Memory::default();
    for ((_, now), result) in plan.indexes.iter().zip(&ledger.indexes) {
        let stats = result.stats.filter(|_| result.bulk_deletes > 0);
        let spread = stats.and_then(|stats| {
            Spread::of(stats.tuples_removed as u64, result.longest_run, stats.pages_newly_deleted)
        });
        let is_clean = stubs_left == 0 || result.bulk_deletes > 0;
        before.unwrap_or(&nothing).carry(*now, is_clean, spread, &mut next);
    }
    next
}
