//! Finish: `pg_class` and the statistics. The workers have gone.

use super::ledger::Ledger;
use super::plan::Plan;
use super::{Report, Truncation, choose};
use crate::model::map::Counts;
use crate::model::xid::Horizon;
use crate::pg::heap::{Size, Statistics};
use crate::pg::progress::{Phase, Progress};
use crate::pg::{inject, map};

/// As for a B-tree in core: deleted pages are worth a scan once they are this part of an index.
const RECYCLE_FRACTION: u32 = 20;

pub fn finish(plan: &Plan, ledger: Ledger, progress: &Progress) -> Report {
    let (heap, census) = (plan.heap, &ledger.census);
    progress.phase(Phase::Finish);
    let reached_end = ledger.scanned_to == plan.pages;
    // Not just where this run has recorded space: one that was cut short, and WAL replay, leave the
    // upper levels of the map behind the bottom one.
    heap.publish_free_space(if reached_end { 0..plan.pages } else { 0..ledger.scanned_to });
    if ledger.stopped_in_indexes {
        plan.indexes.iter().for_each(|(index, _)| index.mend(heap));
    }
    inject::point("relstats", 0);
    write_index_statistics(plan, &ledger);

    let saw_table = reached_end && plan.blocks.start == 0;
    let ends_pass = saw_table || (reached_end && plan.options.resumes);
    let may_truncate =
        reached_end && !plan.blocks.is_empty() && !ledger.failsafe && ledger.stop.is_none();
    let keep = census.occupied_end.max(if ends_pass { 0 } else { plan.blocks.start });
    let truncation = may_truncate.then(|| Truncation::consider(plan, keep)).flatten();

    // `relpages` and `reltuples` change together or not at all: the planner goes by their ratio.
    let counts_rows = ends_pass || truncation.is_some();
    let unread = plan.unread.as_ref().filter(|_| counts_rows).map(|unread| unread.count(plan));
    let size = match unread {
        Some(unread) => Size { pages: plan.pages, rows: (census.live + unread.live) as f64 },
        None if counts_rows => Size { pages: plan.pages, rows: choose::live_rows(plan, census) },
        None => heap.recorded_size(),
    };
    let evidence = evidence(plan, &ledger);
    let unchanged = plan.covers_table() && plan.reads.to_scan == 0;
    let statistics = Statistics {
        size,
        map: if unchanged { plan.reads.map } else { map::count(heap, 0..plan.pages) },
        has_index: plan.options.owns_transaction.then_some(!plan.indexes.is_empty()),
        horizon: match inject::is_on("bug_partial_frozenxid") {
            true => census.horizon,
            false => evidence.filter(|_| reached_end),
        },
    };
    let advanced = statistics.write(heap, plan.options.lock_wait);
    // Reporting resets the counts that bring autovacuum, which the rest of the table still needs.
    if ends_pass {
        let dead = census.recently_dead + census.missed + ledger.stubs_left();
        let dead = dead + unread.unwrap_or_default().dead;
        heap.report_vacuum(size.rows as u64, dead, plan.started.elapsed());
    }
    Report {
        evidence,
        truncation,
        ends_pass,
        memory: saw_table.then(|| choose::remember(plan, &ledger, size.rows as u64)),
        index_pages_to_recycle: pages_to_recycle(plan, &ledger),
        ..Report::new(plan, &ledger, advanced)
    }
}

fn pages_to_recycle(plan: &Plan, ledger: &Ledger) -> u32 {
    let others = plan.indexes.iter().zip(&ledger.indexes).filter(|(of, _)| !of.0.is_btree());
    let waiting = others.filter_map(|((_, size), result)| {
        let pages = result.stats?.pages_deleted.checked_sub(result.stats?.pages_free)?;
        (pages > size.pages / RECYCLE_FRACTION).then_some(pages)
    });
    waiting.fold(0, u32::saturating_add)
}

/// The oldest IDs in the blocks before `scanned_to`, if every unfrozen one of them was read.
fn evidence(plan: &Plan, ledger: &Ledger) -> Option<Horizon> {
    let mut horizon = plan.cutoffs.oldest;
    if plan.options.first_block > 0 {
        horizon.merge(plan.options.evidence?);
    }
    ledger.census.horizon.into_iter().for_each(|found| horizon.merge(found));
    (plan.reads.skipped_visible == 0).then_some(horizon)
}

fn write_index_statistics(plan: &Plan, ledger: &Ledger) {
    // Without the cleanup, an access method's figures are not final.
    if !ledger.cleaned_up {
        return;
    }
    for ((index, _), result) in plan.indexes.iter().zip(&ledger.indexes) {
        if let Some(stats) = result.stats.filter(|stats| !stats.estimated_count) {
            let size = Size { pages: stats.num_pages, rows: stats.num_index_tuples };
            Statistics { size, map: Counts::default(), has_index: None, horizon: None }
                .write(index, plan.options.lock_wait);
        }
    }
}
