//! The figures that a run hands to the server.

use crate::Block;
use crate::layout::visibility_map::Counts;
use crate::layout::xid::Horizon;

/// A relation's size as `pg_class` stores it. Rows are -1 until they have been counted.
#[derive(Clone, Copy, Debug)]
pub struct Size {
    pub pages: Block,
    pub rows: f64,
}

/// A new `pg_class` row. It is written in place, so a rollback does not undo it.
pub struct Statistics {
    pub size: Size,
    pub map: Counts,
    /// `None` leaves the flags alone, as one must in a transaction that others share.
    pub has_index: Option<bool>,
    /// `None` leaves `relfrozenxid` and `relminmxid` alone.
    pub horizon: Option<Horizon>,
}

/// For all participants together. Not every version has a column for each.
#[derive(Clone, Copy, Debug, Default)]
pub struct Amounts {
    pub pages: u64,
    pub pages_scanned: u64,
    pub pages_vacuumed: u64,
    pub index_rounds: u64,
    pub indexes: u64,
    pub indexes_done: u64,
    /// The OID of an index that is being vacuumed now, or 0.
    pub index: u32,
    pub dead_items: u64,
    pub dead_set_bytes: u64,
    pub dead_set_limit: u64,
    pub workers: u64,
    pub permille: u64,
    pub remaining_ms: Option<u64>,
}
