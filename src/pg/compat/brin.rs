//! BRIN's range map. Until 16 its routines took a snapshot, for "snapshot too old".

use crate::pg::runtime::ffi::{self, guarded};
use model::Block;
use pgrx::pg_sys;

/// # Safety
/// The index is open, and a BRIN.
pub unsafe fn open_brin_map(
    index: pg_sys::Relation,
    pages_per_range: &mut Block,
) -> *mut ffi::BrinRevmap {
    // SAFETY: the caller's promise.
    unsafe {
        guarded(|| {
            ffi::brinRevmapInitialize(
                index,
                pages_per_range,
                #[cfg(any(feature = "pg15", feature = "pg16"))]
                std::ptr::null_mut(),
            )
        })
    }
}

/// The range's tuple, with its page share-locked in `buffer`, or null.
///
/// # Safety
/// The map is open, and `buffer` is invalid or the caller's pin.
pub unsafe fn brin_summary(
    map: *mut ffi::BrinRevmap,
    block: Block,
    buffer: &mut pg_sys::Buffer,
) -> *mut ffi::BrinTuple {
    // SAFETY: the caller's promise.
    unsafe {
        guarded(|| {
            ffi::brinGetTupleForHeapBlock(
                map,
                block,
                buffer,
                &mut 0,
                std::ptr::null_mut(),
                pg_sys::BUFFER_LOCK_SHARE as i32,
                #[cfg(any(feature = "pg15", feature = "pg16"))]
                std::ptr::null_mut(),
            )
        })
    }
}
