//! What `verbose` prints before and after the work on one heap.

use crate::engine::options::Options;
use crate::engine::report::Report;
use crate::pg::heap::Heap;
use crate::pg::runtime::error::info;

pub fn starting(heap: &Heap, options: &Options) {
    if options.verbose {
        info(format!("vacuum_ext: vacuuming {}", heap.name()));
    }
}

pub fn finished(heap: &Heap, options: &Options, report: &Report) {
    if !options.verbose {
        return;
    }
    let Report { usage, .. } = report;
    let lines = [
        format!(
            "vacuum_ext: {} took {} ms; workers: {}",
            heap.name(),
            report.elapsed_ms,
            report.workers
        ),
        format!(
            "pages: {} in all, {} scanned, {} skipped as visible, {} skipped as frozen",
            report.pages,
            report.pages_scanned,
            report.pages_skipped_visible,
            report.pages_skipped_frozen
        ),
        format!(
            "tuples: {} removed, {} frozen, {} live, {} dead but not yet removable",
            report.tuples_removed,
            report.tuples_frozen,
            report.tuples_live,
            report.tuples_recently_dead
        ),
        format!(
            "indexes: {} vacuumed; rounds: {}; LP_DEAD stubs left: {}",
            report.indexes_vacuumed.len(),
            report.index_rounds,
            report.lp_dead_left
        ),
        format!(
            "buffers: {} hits, {} reads, {} dirtied; {} bytes of WAL; {} ms of delay",
            usage.buffer_hits,
            usage.buffer_reads,
            usage.buffer_dirtied,
            usage.wal_bytes,
            report.delay_ms
        ),
        report.reason.clone(),
    ];
    info(lines.join("\n"));
}

pub fn truncated(heap: &Heap, options: &Options, report: &Report) {
    if options.verbose && report.pages_truncated > 0 {
        info(format!("vacuum_ext: truncated {} by {} pages", heap.name(), report.pages_truncated));
    }
    if options.verbose && report.is_untruncated {
        info(format!("vacuum_ext: {} is in use, so it is not truncated", heap.name()));
    }
}
