//! Choose: hands the scan's counts to the strategy, and remembers what the next run needs.
//!
//! Stands in for the bypass in `lazy_vacuum`.

use super::scan::Scanned;
use crate::engine::plan::Plan;
use crate::engine::team::run::Leader;
use crate::engine::team::totals::{RunTotals, ScanCounts};
use crate::pg::index::Index;
use model::policy::past::{IndexNow, LastRun, Spread};
use model::policy::strategy::{self, Decision, Facts};

pub(in crate::engine) fn lead(leader: &mut Leader, scanned: Scanned) -> Decision {
    let failsafe = leader.check_failsafe();
    let partial = scanned != Scanned::Everything || leader.totals.index_rounds > 0;
    let decision = decide(leader.plan, &leader.totals.scan_counts, (failsafe, partial));
    leader.totals.decision.insert(decision).clone()
}

/// The decision for a scan that found `scan_counts`, or is expected to.
pub fn decide(
    plan: &Plan,
    scan_counts: &ScanCounts,
    (failsafe, partial): (bool, bool),
) -> Decision {
    let indexes: Vec<IndexNow> = plan.indexes.iter().map(|(_, size)| *size).collect();
    strategy::choose(&Facts {
        requested: plan.options.strategy,
        index_cleanup: plan.index_cleanup,
        failsafe,
        partial: partial || !plan.covers_table(),
        pages: plan.pages,
        stubs: scan_counts.stubs,
        stub_pages: scan_counts.stub_pages,
        stub_only_pages: scan_counts.stub_only_pages,
        fullest_page: scan_counts.fullest_page,
        // With no tuple to measure it takes catalog lookups, and an empty heap has no use for it.
        capacity: match scan_counts.pages {
            0 => 0,
            _ => plan.heap.lp_dead_capacity(scan_counts.tuple_bytes, scan_counts.tuples),
        },
        live_rows: live_rows(plan, scan_counts) as u64,
        deletes: plan.heap.deletes(),
        reads: Index::reads(plan.indexes.iter().map(|(index, _)| index)),
        indexes: &indexes,
        last_run: plan.past.last_run.as_ref(),
        has_waited_enough: plan.past.has_waited_enough(),
    })
}

/// The table's rows, as `reltuples` will say. Negative if nobody knows.
pub(in crate::engine) fn live_rows(plan: &Plan, scan_counts: &ScanCounts) -> f64 {
    plan.heap.estimate_rows(plan.pages, scan_counts.pages, scan_counts.live)
}

/// What a run that has seen the whole table leaves for the next.
pub(in crate::engine) fn remember(plan: &Plan, totals: &RunTotals, live_rows: u64) -> LastRun {
    let (stubs_left, before) = (totals.stubs_left(), plan.past.last_run.as_ref());
    let reads = Index::reads(plan.indexes.iter().map(|(index, _)| index));
    let unfetched_for = before.map_or(0, |before| {
        let unfetched = |reads| before.unfetched(reads, totals.scan_counts.stubs, live_rows);
        before.unfetched_for_next(reads.and_then(unfetched))
    });
    let (live_rows, deletes, reads) = match before {
        Some(before) if stubs_left > 0 => (before.live_rows, before.deletes, before.reads),
        _ => (live_rows, plan.heap.deletes(), reads.unwrap_or_default()),
    };
    let mut next =
        LastRun { stubs_left, live_rows, deletes, reads, unfetched_for, ..LastRun::default() };
    let nothing = LastRun::default();
    for ((_, now), result) in plan.indexes.iter().zip(&totals.indexes) {
        let stats = result.stats.filter(|_| result.bulk_deletes > 0);
        let spread = stats.and_then(|stats| {
            Spread::of(stats.tuples_removed as u64, result.longest_run, stats.pages_newly_deleted)
        });
        let is_clean = stubs_left == 0 || result.bulk_deletes > 0;
        before.unwrap_or(&nothing).carry(*now, is_clean, spread, &mut next);
    }
    next
}
