//! Choose: hands the scan's counts to the strategy, and remembers what the next run needs.
//!
//! Stands in for the bypass in `lazy_vacuum`.

use super::scan::Scanned;
use crate::engine::plan::Plan;
use crate::engine::team::run::Leader;
use crate::engine::team::shared_state::Approach;
use crate::engine::team::totals::{RunTotals, ScanCounts};
use crate::pg::index::Index;
use crate::pg::runtime::inject;
use model::policy::past::{IndexNow, LastRun, Spread};
use model::policy::search::{self, Prospect, Record, Tries};
use model::policy::strategy::{self, Decision, Facts, Strategy};

pub(in crate::engine) fn lead(leader: &mut Leader, scanned: Scanned) -> Decision {
    let failsafe = leader.check_failsafe();
    let partial = scanned != Scanned::Everything || leader.totals.index_rounds > 0;
    let decision = decide(leader.plan, &leader.totals.scan_counts, (failsafe, partial));
    leader.totals.decision.insert(decision).clone()
}

/// Says from when on this round's scan may leave pruning to Reap. That commits the run to Reap, so
/// it must be what the strategy would choose anyway.
pub(in crate::engine) fn lead_postponement(leader: &Leader) {
    let (plan, is_forced) = (leader.plan, inject::is_on("postpone_all"));
    let after = || {
        // Stubs on this few pages are bypassed only if they are all that the table has.
        let is_certain = leader.me.shared.params.reap_is_certain;
        let is_partial = leader.totals.index_rounds > 0 || !plan.covers_table();
        let fewest = strategy::fewest_stub_pages(plan.pages);
        let stubs = plan.heap.dead_rows().max(fewest);
        let guess = ScanCounts { stubs, stub_pages: fewest, ..ScanCounts::default() };
        let reaps = decide(plan, &guess, (false, is_partial)).strategy == Strategy::Complete;
        reaps.then_some(if is_certain || is_partial || is_forced { 0 } else { fewest })
    };
    let is_due = plan.may_postpone() && (plan.would_write_twice() || is_forced);
    let after = is_due.then(after).flatten();
    plan.unreaped.as_ref().filter(|_| after.is_some()).inspect(|hint| hint.set());
    leader.me.shared.control.postpones_after.set(after);
}

/// Says which B-trees are to be searched for this round's stubs.
pub(in crate::engine) fn lead_approaches(leader: &Leader) {
    let (plan, room) = (leader.plan, leader.monitor.room_for_full_pass());
    let is_forced = inject::is_on("search_all");
    let are_few = search::are_few_enough(leader.round().1, plan.pages) || is_forced;
    for ((_, index), slot) in plan.indexes.iter().zip(leader.me.shared.indexes) {
        slot.approach.set(match index.search {
            Prospect::Never => Approach::FullPass,
            _ if !are_few => Approach::FullPass,
            search if !search.affords_full_pass(room) => Approach::SearchAnyway,
            Prospect::LastResort if !is_forced => Approach::FullPass,
            _ => Approach::Search,
        });
    }
}

/// What `explain` says of the B-trees that a run would search.
pub fn search_clause(plan: &Plan, scan_counts: &ScanCounts, decision: &Decision) -> Option<String> {
    let (stub_pages, chosen) = (scan_counts.stub_pages, plan.indexes.iter().zip(&decision.indexes));
    let is_tried = |search| matches!(search, Prospect::Untried | Prospect::Good);
    let tried = chosen.filter(|&((_, now), &is_chosen)| is_chosen && is_tried(now.search));
    let names: Vec<_> = tried.map(|((index, _), _)| index.name()).collect();
    let (to_read, all) = (plan.index_pages_to_read(stub_pages), plan.index_pages());
    let gain = (to_read < all).then(|| format!(", and read about {to_read} of {all} index pages"));
    (stub_pages > 0 && search::are_few_enough(stub_pages, plan.pages) && !names.is_empty())
        .then(|| format!("it would search {}{}", names.join(", "), gain.unwrap_or_default()))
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
        costly_buffers: indexes.iter().filter_map(|index| plan.past.cost_of(index.filenode)).sum(),
        has_waited_enough: plan.has_waited_enough(),
        has_postponed: scan_counts.postponed_pages > 0,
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

/// What any run leaves for the next, of the B-trees that have ever been searched.
pub(in crate::engine) fn remember_searches(plan: &Plan, totals: &RunTotals) -> Vec<Record> {
    let records = plan.indexes.iter().zip(&totals.indexes).map(|((_, now), result)| {
        let record = plan.past.searches_of(now.filenode).after(Tries {
            successes: result.searches,
            failures: result.failed_searches,
            full_passes: result.bulk_deletes - result.searches,
        });
        // Entries have gone whose stubs stay, so the next window must keep time for a full pass.
        Record { has_succeeded: record.has_succeeded && !totals.stopped_in_indexes, ..record }
    });
    records.filter(|record| record.has_succeeded || record.failures > 0).collect()
}

/// The same of the other indexes. A cleanup reads most kinds whole even with nothing to delete, so
/// only what a bulk delete touches besides can be saved.
pub(in crate::engine) fn remember_costs(plan: &Plan, totals: &RunTotals) -> Vec<(u32, u64)> {
    let others =
        plan.indexes.iter().zip(&totals.indexes).filter(|((index, _), _)| !index.is_btree());
    let costs = others.filter_map(|((_, now), result)| match result.bulk_deletes {
        0 => Some((now.filenode, plan.past.cost_of(now.filenode)?)),
        _ => Some((now.filenode, result.extra_buffers)),
    });
    costs.collect()
}
