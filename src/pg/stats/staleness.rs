//! What the server knows of a table's changes since it was analyzed, and when it would analyze it.

use crate::pg::heap::Heap;
use crate::pg::runtime::{ffi, settings};
use crate::pg::{Oid, catalog, compat};
use model::layout::xid::Xid;
use model::policy::staleness::Rule;
use pgrx::pg_sys;

/// `ANALYZE` passes over TOAST tables and `pg_statistic`.
pub fn can_be_analyzed(heap: &Heap) -> bool {
    !heap.class.is_toast && heap.oid() != pg_sys::StatisticRelationId
}

/// The rows changed since the last `ANALYZE`, and whether the count reaches back that far.
pub fn counted_changes(heap: &Heap) -> (u64, bool) {
    let (changes, analyses) = compat::changes_and_analyses(&heap.counters());
    (changes, analyses > 0)
}

/// When it was last analyzed, by the server's clock.
pub fn analyzed_at(heap: &Heap) -> i64 {
    compat::analyzed_at(&heap.counters())
}

/// The rows that an `ANALYZE` samples, unless a column has a target of its own.
pub fn sample_rows() -> f64 {
    300.0 * settings::number(c"default_statistics_target")
}

/// Autovacuum's thresholds, with the table's own in their place.
pub fn rule(heap: Option<&Heap>) -> Rule {
    let own = heap.and_then(Heap::options).map(|options| options.autovacuum);
    let [rows, share] =
        [own.map(|own| own.analyze_threshold.into()), own.map(|own| own.analyze_scale_factor)]
            .map(|limit: Option<f64>| limit.filter(|&limit| limit >= 0.0));
    Rule {
        rows: rows.unwrap_or_else(|| settings::number(c"autovacuum_analyze_threshold")),
        share: share.unwrap_or_else(|| settings::number(c"autovacuum_analyze_scale_factor")),
        is_tables_own: rows.or(share).is_some(),
    }
}

/// The transaction that last wrote the table's statistics, or those of its whole family.
pub fn analyzed_by(table: Oid, with_children: bool) -> Option<Xid> {
    let (index, now) = (ffi::StatisticRelidAttnumInhIndexId.into(), next_xid());
    let mut writers = Vec::new();
    // SAFETY: that is the catalog's row. Freezing leaves its raw `xmin` in place.
    catalog::scan(pg_sys::StatisticRelationId, Some((index, table)), |row| unsafe {
        let form: &pg_sys::FormData_pg_statistic = &*pg_sys::heap_tuple_get_struct(row);
        let xmin = Xid((*(*row).t_data).t_choice.t_heap.t_xmin.into());
        writers.extend((form.stainherit == with_children).then_some(xmin));
    });
    writers.into_iter().min_by_key(|xid| now.0.wrapping_sub(xid.0))
}

pub fn next_xid() -> Xid {
    // SAFETY: reads the shared counter under its lock.
    Xid(unsafe { pg_sys::ReadNextFullTransactionId() }.value as u32)
}
