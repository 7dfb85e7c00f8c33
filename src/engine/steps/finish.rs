//! Finish: `pg_class` and the statistics. The workers have gone.
//!
//! Stands in for the end of `heap_vacuum_rel`, and for `update_relstats_all_indexes`.

use super::choose;
use super::horizon::evidence;
use super::truncate::Truncation;
use super::unread::Unread;
use crate::engine::options::Options;
use crate::engine::plan::Plan;
use crate::engine::team::totals::RunTotals;
use crate::pg::heap::{VacuumHeap, visibility_map};
use crate::pg::runtime::inject;
use crate::pg::stats::progress::{Phase, Progress};
use crate::pg::stats::relstats;
use model::layout::xid::Horizon;
use model::policy::past::LastRun;
use model::statistics::{Size, Statistics};

/// As for a B-tree in core: deleted pages are worth a scan once they are this part of an index.
const RECYCLE_FRACTION: u32 = 20;

/// What this step adds to the report, where the fields are explained.
pub struct Finished {
    pub relfrozenxid_advanced: bool,
    pub evidence: Option<Horizon>,
    pub truncation: Option<Truncation>,
    pub ends_pass: bool,
    pub last_run: Option<LastRun>,
    pub index_pages_to_recycle: u32,
    pub has_handed_over: bool,
}

pub fn finish(
    heap: &VacuumHeap,
    plan: &Plan,
    (totals, unread): (&RunTotals, Option<Unread>),
    progress: &Progress,
) -> Finished {
    let scan_counts = &totals.scan_counts;
    progress.phase(Phase::Finish);
    let reached_end = totals.scanned_to == plan.pages;
    // Not just where this run has recorded space: one that was cut short, and WAL replay, leave the
    // upper levels of the map behind the bottom one.
    for blocks in plan.doubtful_space.iter().filter(|blocks| blocks.start < totals.scanned_to) {
        heap.publish_free_space(blocks.start..blocks.end.min(totals.scanned_to));
    }
    plan.repaired.as_ref().filter(|_| reached_end).inspect(|repaired| repaired.set_to_now());
    if totals.stopped_in_indexes {
        plan.indexes.iter().for_each(|(index, _)| index.mend(heap));
    }
    inject::point("relstats", 0);
    write_index_statistics(heap, plan, totals);

    let saw_table = reached_end && plan.blocks.start == 0;
    let ends_pass = saw_table || (reached_end && plan.options.resumes);
    let may_truncate =
        reached_end && !plan.blocks.is_empty() && !totals.failsafe && totals.stop.is_none();
    let keep = scan_counts.occupied_end.max(if ends_pass { 0 } else { plan.blocks.start });
    let truncation = may_truncate.then(|| Truncation::consider(plan, keep)).flatten();

    // `relpages` and `reltuples` change together or not at all: the planner goes by their ratio.
    let counts_rows = ends_pass || truncation.is_some();
    let unread = unread.filter(|_| counts_rows).map(|unread| unread.count(plan));
    let size = match unread {
        Some(unread) => Size { pages: plan.pages, rows: (scan_counts.live + unread.live) as f64 },
        None if counts_rows => {
            Size { pages: plan.pages, rows: choose::live_rows(plan, scan_counts) }
        }
        None => heap.recorded_size(),
    };
    let unchanged = plan.covers_table() && plan.reads.to_scan == 0 && scan_counts.eager_pages == 0;
    let statistics = Statistics {
        size,
        map: if unchanged { plan.reads.map } else { visibility_map::count(heap, 0..plan.pages) },
        has_index: plan.options.owns_transaction.then_some(!plan.indexes.is_empty()),
        horizon: evidence::for_now(plan, totals).filter(|_| reached_end),
    };
    let relfrozenxid_advanced = relstats::write(heap, &statistics, plan.options.lock_wait);
    // Our freezing keeps away the forced autovacuum that would have done the indexes in the end.
    let Options { has_left_stubs, was_stalled, autovacuum_rule, .. } = plan.options;
    let lacks_time = has_left_stubs || (was_stalled && totals.is_stalled());
    // The server computes this in single precision.
    let threshold = |(rows, share): (f64, f64)| ((rows + share * size.rows) * 1.001) as u64 + 1;
    let hands_over = autovacuum_rule.filter(|_| ends_pass && lacks_time).map(threshold);
    // Reporting resets the counts that bring autovacuum, which the rest of the table still needs.
    if ends_pass {
        let dead = scan_counts.recently_dead + scan_counts.missed + totals.stubs_left();
        let dead = (dead + unread.unwrap_or_default().dead).max(hands_over.unwrap_or(0));
        heap.report_vacuum(size.rows as u64, dead, plan.started.elapsed());
    }
    Finished {
        relfrozenxid_advanced,
        evidence: evidence::for_later(plan, totals),
        truncation,
        ends_pass,
        last_run: saw_table.then(|| choose::remember(plan, totals, size.rows as u64)),
        index_pages_to_recycle: pages_to_recycle(plan, totals),
        has_handed_over: hands_over.is_some(),
    }
}

fn pages_to_recycle(plan: &Plan, totals: &RunTotals) -> u32 {
    let others = plan.indexes.iter().zip(&totals.indexes).filter(|(of, _)| !of.0.is_btree());
    let waiting = others.filter_map(|((_, size), result)| {
        let pages = result.stats?.pages_deleted.checked_sub(result.stats?.pages_free)?;
        (pages > size.pages / RECYCLE_FRACTION).then_some(pages)
    });
    waiting.fold(0, u32::saturating_add)
}

fn write_index_statistics(heap: &VacuumHeap, plan: &Plan, totals: &RunTotals) {
    // Without the cleanup, an access method's figures are not final.
    if !totals.cleaned_up {
        return;
    }
    for ((index, _), result) in plan.indexes.iter().zip(&totals.indexes) {
        if let Some(stats) = result.stats.filter(|stats| !stats.estimated_count) {
            let size = Size { pages: stats.num_pages, rows: stats.num_index_tuples };
            let Options { lock_wait, owns_transaction, .. } = plan.options;
            relstats::write_index(heap, index, size, lock_wait, owns_transaction);
        }
    }
}
