//! Whether a subscriber would take a row. It checks constraints that the row may never have met.

use crate::pg::catalog;
use crate::pg::heap::VacuumHeap;
use crate::pg::runtime::error::Code;
use crate::pg::runtime::transaction::attempt;
use pgrx::pg_sys::{self, EState, HeapTuple, Oid, ResultRelInfo, TupleTableSlot};

pub(super) struct Validity {
    has_constraints: bool,
    /// Each column whose type may hold a domain, with that type and its modifier.
    composed: Vec<(usize, Oid, i32)>,
}

impl Validity {
    pub(super) fn of(heap: &VacuumHeap) -> Self {
        // SAFETY: an open relation has its descriptor. The look-ups are by value.
        unsafe {
            let shape = heap.read(|entry| entry.rd_att);
            let has_constraints = (*shape).constr.as_ref().is_some_and(|constraints| {
                constraints.num_check > 0 || crate::pg::compat::NOT_NULL_CAN_BE_INVALID
            });
            let is_composed = |kind: Oid| {
                let plain = [pg_sys::TYPTYPE_BASE, pg_sys::TYPTYPE_ENUM];
                let inner =
                    Some(pg_sys::get_element_type(kind)).filter(|&e| e != pg_sys::InvalidOid);
                !catalog::is_built_in(kind)
                    && !plain.contains(&(pg_sys::get_typtype(inner.unwrap_or(kind)) as u8))
            };
            let shape = pgrx::PgTupleDesc::from_pg_unchecked(shape);
            let composed = (shape.iter().enumerate())
                .filter(|(_, column)| !column.attisdropped && is_composed(column.atttypid))
                .map(|(at, column)| (at, column.atttypid, column.atttypmod));
            Self { has_constraints, composed: composed.collect() }
        }
    }

    /// # Safety
    /// The executor is open on the heap, and `row` is a copy of one of its rows.
    pub(super) unsafe fn holds_for(
        &self,
        (target, estate, slot): (*mut ResultRelInfo, *mut EState, *mut TupleTableSlot),
        row: HeapTuple,
    ) -> bool {
        if !self.has_constraints && self.composed.is_empty() {
            return true;
        }
        // SAFETY: the caller's promise. The slot has a value for each column once it is filled.
        let checked = attempt(|| unsafe {
            pg_sys::ExecStoreHeapTuple(row, slot, false);
            if self.has_constraints {
                pg_sys::ExecConstraints(target, slot, estate);
            }
            pg_sys::slot_getallattrs(slot);
            for &(at, kind, modifier) in &self.composed {
                let value = (!*(*slot).tts_isnull.add(at)).then(|| *(*slot).tts_values.add(at));
                send_and_receive(value, kind, modifier);
            }
        });
        // SAFETY: the slot is the caller's.
        unsafe { pg_sys::ExecClearTuple(slot) };
        match checked {
            Err(error) if error.code == Code::ERRCODE_QUERY_CANCELED || error.is_about_a_lock() => {
                error.raise()
            }
            checked => checked.is_ok(),
        }
    }
}

/// A value travels as text, and its type's input function checks every domain in it.
///
/// # Safety
/// The value is of that type.
unsafe fn send_and_receive(value: Option<pg_sys::Datum>, kind: Oid, modifier: i32) {
    let (mut output, mut input, mut parameter) = Default::default();
    // SAFETY: the caller's promise. An input function takes null for NULL.
    unsafe {
        pg_sys::getTypeOutputInfo(kind, &mut output, &mut false);
        pg_sys::getTypeInputInfo(kind, &mut input, &mut parameter);
        let text = value.map(|value| pg_sys::OidOutputFunctionCall(output, value));
        pg_sys::OidInputFunctionCall(input, text.unwrap_or_default(), parameter, modifier);
    }
}
