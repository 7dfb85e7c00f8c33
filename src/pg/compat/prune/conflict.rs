//! A WAL record that raises a snapshot conflict on a standby, and does nothing else.

use crate::pg::runtime::ffi;
use pgrx::pg_sys;

/// A B-tree writes this before it reuses a page. Replay looks at the horizon and the database, and
/// touches no page.
///
/// # Safety
/// The heap is open.
pub unsafe fn log_conflict(heap: pg_sys::Relation, newest_deleter: u64) {
    let (block, horizon) = (0, pg_sys::FullTransactionId { value: newest_deleter });
    // SAFETY: the caller's promise. The record is only read, up to the end of its last field.
    unsafe {
        #[cfg(feature = "pg15")]
        let (record, length) = (
            ffi::xl_btree_reuse_page {
                node: (*heap).rd_node,
                block,
                latestRemovedFullXid: horizon,
            },
            size_of::<ffi::xl_btree_reuse_page>(),
        );
        #[cfg(not(feature = "pg15"))]
        let (record, length) = (
            ffi::xl_btree_reuse_page {
                locator: (*heap).rd_locator,
                block,
                snapshotConflictHorizon: horizon,
                isCatalogRel: is_read_by_decoding(heap),
            },
            std::mem::offset_of!(ffi::xl_btree_reuse_page, isCatalogRel) + 1,
        );
        pg_sys::XLogBeginInsert();
        pg_sys::XLogRegisterData(std::ptr::from_ref(&record) as _, length as _);
        pg_sys::XLogInsert(pg_sys::RmgrIds::RM_BTREE_ID as u8, ffi::XLOG_BTREE_REUSE_PAGE as u8);
    }
}

/// Whether a record's horizon also concerns the logical slots of a standby.
///
/// # Safety
/// The heap is open.
#[cfg(not(feature = "pg15"))]
pub(super) unsafe fn is_read_by_decoding(heap: pg_sys::Relation) -> bool {
    // SAFETY: reads a setting and the open relation.
    unsafe {
        let options = (*heap).rd_options.cast::<pg_sys::StdRdOptions>().as_ref();
        pg_sys::wal_level >= pg_sys::WalLevel::WAL_LEVEL_LOGICAL as i32
            && (pg_sys::IsCatalogRelation(heap) || options.is_some_and(|o| o.user_catalog_table))
    }
}
