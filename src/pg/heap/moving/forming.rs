//! The tuple that a move writes, for a row that is older than a change to its table's columns.

use crate::pg::heap::VacuumHeap;
use crate::pg::heap::columns::Columns;
use model::inspect::bloat::entries::Tid;
use pgrx::pg_sys::{self, HeapTuple};

/// `TOAST_TUPLE_THRESHOLD` and `MaxHeapTupleSize`.
pub(super) const TOAST_THRESHOLD: u32 = 2032;
const LONGEST_TUPLE: u32 = 8160;

/// What an update of a row would do that a move must not.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unmovable {
    /// Bring a TOASTed value into the row, where it may not even fit.
    PlainValue,
    /// Write out a default that takes no space so far, and that would need TOAST or not fit.
    WideDefault,
    /// Send a subscriber the row at this place, which breaks a constraint.
    Invalid(Tid),
    /// Bring many TOASTed values into their rows, and so make the table larger.
    ComesInline,
}

impl std::fmt::Display for Unmovable {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        out.write_str(match self {
            Self::Invalid((block, offset)) => {
                return write!(
                    out,
                    "the row at ({block},{offset}) breaks a constraint, such as one that is NOT VALID, \
                     so a subscriber would refuse its move: mend or delete that row"
                );
            }
            Self::ComesInline => {
                "its values come into their rows when they are stored anew, as under STORAGE MAIN, \
                 which is left to VACUUM FULL"
            }
            Self::PlainValue => {
                "a value at its end cannot be stored anew while its column has STORAGE PLAIN"
            }
            Self::WideDefault => {
                "to move the next row would write out the wide default of a column that was added later"
            }
        })
    }
}

/// For a row that may be older than an `ADD COLUMN` or `DROP COLUMN`. It stays as it is, if it
/// would otherwise grow and nothing needs that.
///
/// # Safety
/// `old` is a copy of a row of this heap.
pub(super) unsafe fn next_version(
    heap: &VacuumHeap,
    columns: &mut Columns,
    old: HeapTuple,
) -> Result<HeapTuple, Unmovable> {
    // SAFETY: the caller's promise.
    unsafe {
        let has_toasted = columns.take_apart(old).toasted().next().is_some();
        let new = put_together(columns);
        // An output plugin might take an absent column for NULL.
        let is_decoded = heap.can_be_decoded();
        // `heap_update` hands such a row to TOAST, which may fill in the defaults by it
        let is_toasted = has_toasted || (*old).t_len > TOAST_THRESHOLD;
        if (*new).t_len > (*old).t_len && !is_decoded && !is_toasted {
            return Ok(old);
        }
        check_defaults(old, new).map(|()| new)
    }
}

/// As an `UPDATE` would: without the dropped columns, and with the added ones.
///
/// # Safety
/// The tuple that was last taken apart is still there.
pub(super) unsafe fn put_together(columns: &mut Columns) -> HeapTuple {
    columns.clear_dropped();
    let (datums, nulls) = (columns.datums.as_mut_ptr(), columns.nulls.as_mut_ptr());
    // SAFETY: the caller's promise.
    unsafe { pg_sys::heap_form_tuple(columns.shape(), datums, nulls) }
}

/// # Safety
/// Both are tuples, and `new` is `old` with the columns that the table has now.
pub(super) unsafe fn check_defaults(old: HeapTuple, new: HeapTuple) -> Result<(), Unmovable> {
    // SAFETY: the caller's promise.
    let (old, new) = unsafe { ((*old).t_len, (*new).t_len) };
    let is_wide = new > LONGEST_TUPLE.min(old + TOAST_THRESHOLD);
    if is_wide { Err(Unmovable::WideDefault) } else { Ok(()) }
}
