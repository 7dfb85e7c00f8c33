//! Adds a row to one of our own relations, whatever indexes it has been given.

use crate::pg::catalog::security;
use crate::pg::compat;
use crate::pg::runtime::error::{Code, Error};
use crate::pg::storage::relation::Relation;
use pgrx::pg_sys;

/// The server's way for catalogs would not do: it knows no expression and no predicate.
///
/// # Safety
/// `row` has the shape of `table`, which is locked for writing, as are its indexes.
pub(super) unsafe fn row(table: &Relation, row: pg_sys::HeapTuple) {
    // Only the owner can have made an index, and its expressions get nobody else's rights.
    // SAFETY: the caller's promise. After an error the abort closes what is opened here.
    let is_unique = security::as_role(table.class.owner, || unsafe {
        let target = pg_sys::palloc0(size_of::<pg_sys::ResultRelInfo>()).cast();
        pg_sys::InitResultRelInfo(target, table.raw(), 0, std::ptr::null_mut(), 0);
        pg_sys::ExecOpenIndices(target, false);
        let shape = table.read(|entry| entry.rd_att);
        let slot = pg_sys::MakeSingleTupleTableSlot(shape, &raw const pg_sys::TTSOpsHeapTuple);
        let estate = pg_sys::CreateExecutorState();
        let is_unique = compat::insert_row((target, estate, slot), row);
        pg_sys::ExecCloseIndices(target);
        pg_sys::ExecDropSingleTupleTableSlot(slot);
        pg_sys::FreeExecutorState(estate);
        is_unique
    });
    if !is_unique {
        let message = format!("a unique index that was added to {} refuses a row", table.name());
        Error::new(Code::ERRCODE_UNIQUE_VIOLATION, message, "Drop that index.").raise();
    }
}
