//! An insert or an update of one row, below the executor.

use pgrx::pg_sys::{self, EState, HeapTuple, ResultRelInfo, TupleTableSlot};
use std::ptr::null_mut;

/// Whether a `NOT NULL` constraint can be `NOT VALID`.
pub const NOT_NULL_CAN_BE_INVALID: bool = cfg!(feature = "pg18");

pub fn allows_updates(publications: &pg_sys::PublicationDesc) -> bool {
    #[cfg(feature = "pg18")]
    if !publications.gencols_valid_for_update {
        return false;
    }
    publications.rf_valid_for_update && publications.cols_valid_for_update
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Update {
    Done,
    /// Another transaction has updated or deleted the row, and nothing was written.
    Overtaken,
    /// It is written, but a deferrable constraint wants to look at it again.
    Unchecked,
}

/// Replaces the row at `place` with `new`, and adds the index entries that the server asks for.
/// It waits for whoever has locked the row.
///
/// # Safety
/// The relation and its indexes are open in `target`, and the active snapshot sees the row.
/// `slot` is for heap tuples of that relation.
pub unsafe fn update_row(
    (target, estate, slot): (*mut ResultRelInfo, *mut EState, *mut TupleTableSlot),
    mut place: pg_sys::ItemPointerData,
    new: HeapTuple,
) -> Update {
    let (mut failure, mut mode) = Default::default();
    #[cfg(not(feature = "pg15"))]
    let mut indexes = pg_sys::TU_UpdateIndexes::TU_None;
    // SAFETY: the caller's promise. The slot lets go of the tuple again.
    unsafe {
        let result = pg_sys::heap_update(
            (*target).ri_RelationDesc,
            &mut place,
            new,
            pg_sys::GetCurrentCommandId(true),
            null_mut(),
            true,
            &mut failure,
            &mut mode,
            #[cfg(not(feature = "pg15"))]
            &mut indexes,
        );
        if result != pg_sys::TM_Result::TM_Ok {
            return Update::Overtaken;
        }
        #[cfg(feature = "pg15")]
        let needs_entries = u32::from((*(*new).t_data).t_infomask2) & pg_sys::HEAP_ONLY_TUPLE == 0;
        #[cfg(not(feature = "pg15"))]
        let needs_entries = indexes != pg_sys::TU_UpdateIndexes::TU_None;
        if !needs_entries {
            return Update::Done;
        }
        pg_sys::ExecStoreHeapTuple(new, slot, false);
        // To call it an update would only be a hint to the indexes, and needs a range table.
        let (is_update, hides_duplicates) = (false, false);
        let rechecks = pg_sys::ExecInsertIndexTuples(
            target,
            slot,
            estate,
            is_update,
            hides_duplicates,
            null_mut(),
            null_mut(),
            #[cfg(not(feature = "pg15"))]
            (indexes == pg_sys::TU_UpdateIndexes::TU_Summarizing),
        );
        pg_sys::ExecClearTuple(slot);
        if rechecks.is_null() { Update::Done } else { Update::Unchecked }
    }
}

/// Adds `new` and its index entries. False if a unique index has its key, or may get it from a
/// transaction that is open, for which this does not wait. The caller must then abort.
///
/// # Safety
/// The relation and its indexes are open in `target`. `slot` is for heap tuples of that relation.
pub unsafe fn insert_row(
    (target, estate, slot): (*mut ResultRelInfo, *mut EState, *mut TupleTableSlot),
    new: HeapTuple,
) -> bool {
    let (is_update, hides_duplicates) = (false, true);
    // SAFETY: the caller's promise. The slot lets go of the tuple again.
    unsafe {
        pg_sys::simple_heap_insert((*target).ri_RelationDesc, new);
        pg_sys::ExecStoreHeapTuple(new, slot, false);
        let conflicts = pg_sys::ExecInsertIndexTuples(
            target,
            slot,
            estate,
            is_update,
            hides_duplicates,
            null_mut(),
            null_mut(),
            #[cfg(not(feature = "pg15"))]
            false,
        );
        pg_sys::ExecClearTuple(slot);
        conflicts.is_null()
    }
}
