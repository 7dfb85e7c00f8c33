//! Whether the planner's statistics for a table are out of date, by autovacuum's own rule.

use super::heap::Heap;
use super::{compat, settings};
use pgrx::pg_sys;

/// `dead_rows` stands in for the count of changes if the server has lost that.
pub fn needs_analyze(heap: &Heap, dead_rows: u64) -> bool {
    if heap.class.is_toast || heap.oid() == pg_sys::StatisticRelationId {
        return false;
    }
    let rows = heap.recorded_size().rows;
    if rows < 0.0 && heap.pages() > 0 {
        return true;
    }
    // SAFETY: the entry, if there is one, lives until the transaction ends.
    let entry = unsafe {
        pg_sys::pgstat_fetch_stat_tabentry_ext(heap.class.is_shared, heap.oid()).as_ref()
    };
    let (changes, analyses) = entry.map_or((0, 0), compat::changes_and_analyses);
    let changes = if analyses == 0 { changes.max(dead_rows) } else { changes };

    let own = heap.options().map(|options| options.autovacuum);
    let limit = |own: Option<f64>, setting| {
        own.filter(|&own| own >= 0.0).unwrap_or_else(|| settings::number(setting))
    };
    let base = limit(own.map(|own| own.analyze_threshold.into()), c"autovacuum_analyze_threshold");
    let scale = limit(own.map(|own| own.analyze_scale_factor), c"autovacuum_analyze_scale_factor");
    changes as f64 > base + scale * rows.max(0.0)
}
