//! Finish: `pg_class` and the statistics. The workers have gone.

use super::ledger::Ledger;
use super::plan::Plan;
use super::{Report, Truncation, choose};
use crate::model::map::Counts;
use crate::model::strategy::Memory;
use crate::model::xid::Horizon;
use crate::pg::heap::{Size, Statistics};
use crate::pg::progress::{Phase, Progress};
use crate::pg::{inject, map};

pub fn finish(plan: &Plan, ledger: Ledger, progress: &Progress, memory: Option<&Memory>) -> Report {
    let (heap, census) = (plan.heap, &ledger.census);
    progress.phase(Phase::Finish);
    inject::point("relstats", 0);
    write_index_statistics(plan, &ledger);

    let reached_end = ledger.scanned_to == plan.pages;
    let saw_table = reached_end && plan.blocks.start == 0;
    let evidence = evidence(plan, &ledger);
    // A part of the table says nothing of the density of the rest.
    let size = match saw_table {
        true => Size { pages: plan.pages, rows: choose::live_rows(plan, census) },
        false => heap.recorded_size(),
    };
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
    let mut report = Report::new(plan, &ledger, statistics.write(heap));
    report.evidence = evidence;
    // Reporting resets the counts that bring autovacuum, which the rest of the table still needs.
    if saw_table || (reached_end && plan.options.resumes) {
        let dead = census.recently_dead + census.missed + ledger.stubs_left();
        heap.report_vacuum(choose::live_rows(plan, census) as u64, dead, plan.started.elapsed());
    }
    if saw_table {
        report.memory = Some(choose::remember(plan, &ledger, memory));
    }
    if reached_end && !plan.blocks.is_empty() && !ledger.failsafe && ledger.stop.is_none() {
        report.truncation = Truncation::consider(plan, census.occupied_end.max(plan.blocks.start));
    }
    report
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
                .write(index);
        }
    }
}
