//! Adds rows to one of our own relations, whatever indexes it has been given.

use crate::pg::catalog::security;
use crate::pg::compat;
use crate::pg::runtime::error::{Code, Error};
use crate::pg::storage::relation::Relation;
use pgrx::pg_sys::{self, EState, ResultRelInfo, TupleTableSlot};

/// The server's way for catalogs would not do: it knows no expression and no predicate.
pub struct Inserter<'a>(&'a Relation, (*mut ResultRelInfo, *mut EState, *mut TupleTableSlot));

impl Inserter<'_> {
    /// # Safety
    /// `table` is locked for writing, as are its indexes.
    pub unsafe fn with(table: &Relation, body: impl FnOnce(&Inserter)) {
        // Only the owner can have made an index, and its expressions get nobody else's rights.
        // SAFETY: the caller's promise. After an error the abort closes what is opened here.
        security::as_role(table.class.owner, || unsafe {
            let target = pg_sys::palloc0(size_of::<ResultRelInfo>()).cast();
            pg_sys::InitResultRelInfo(target, table.raw(), 0, std::ptr::null_mut(), 0);
            pg_sys::ExecOpenIndices(target, false);
            let shape = table.read(|entry| entry.rd_att);
            let slot = pg_sys::MakeSingleTupleTableSlot(shape, &raw const pg_sys::TTSOpsHeapTuple);
            let estate = pg_sys::CreateExecutorState();
            body(&Inserter(table, (target, estate, slot)));
            pg_sys::ExecCloseIndices(target);
            pg_sys::ExecDropSingleTupleTableSlot(slot);
            pg_sys::FreeExecutorState(estate);
        });
    }

    /// # Safety
    /// `row` has the shape of the table.
    pub unsafe fn insert(&self, row: pg_sys::HeapTuple) {
        // SAFETY: the caller's promise, and `with` has opened the rest.
        if !unsafe { compat::insert_row(self.1, row) } {
            let message =
                format!("a unique index that was added to {} refuses a row", self.0.name());
            Error::new(Code::ERRCODE_UNIQUE_VIOLATION, message, "Drop that index.").raise();
        }
    }
}
