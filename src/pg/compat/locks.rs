//! The locks that this process holds.

use crate::pg::runtime::ffi;
use pgrx::pg_sys::{self, LOCKTAG, LockTagType, VirtualTransactionId};

/// Whether we hold the lock, in any mode. A signal handler may call it.
///
/// # Safety
/// The process is not in the middle of changing its table of locks.
pub unsafe fn holds_lock(tag: &LOCKTAG) -> bool {
    // SAFETY: the caller's promise. The look-up only reads, and cannot fail.
    unsafe {
        // The lock on our own virtual transaction is not in that table.
        if u32::from(tag.locktag_type) == LockTagType::LOCKTAG_VIRTUALTRANSACTION {
            #[cfg(any(feature = "pg15", feature = "pg16"))]
            return tag.locktag_field1.cast_signed() == (*pg_sys::MyProc).backendId;
            #[cfg(any(feature = "pg17", feature = "pg18"))]
            return tag.locktag_field1.cast_signed() == (*pg_sys::MyProc).vxid.procNumber;
        }
        (pg_sys::AccessShareLock..=pg_sys::AccessExclusiveLock).any(|mode| {
            ffi::LockHeldByMe(
                tag,
                mode as pg_sys::LOCKMODE,
                #[cfg(any(feature = "pg17", feature = "pg18"))]
                false,
            )
        })
    }
}

pub fn is_same_transaction(a: VirtualTransactionId, b: VirtualTransactionId) -> bool {
    #[cfg(any(feature = "pg15", feature = "pg16"))]
    let is_same_process = a.backendId == b.backendId;
    #[cfg(any(feature = "pg17", feature = "pg18"))]
    let is_same_process = a.procNumber == b.procNumber;
    is_same_process && a.localTransactionId == b.localTransactionId
}

/// # Safety
/// `process` is an entry of the process array. Without a lock the answer may be stale.
pub unsafe fn transaction_of(process: *mut pg_sys::PGPROC) -> VirtualTransactionId {
    // SAFETY: the caller's promise. Each field is one aligned word.
    unsafe {
        #[cfg(any(feature = "pg15", feature = "pg16"))]
        return VirtualTransactionId {
            backendId: (&raw const (*process).backendId).read_volatile(),
            localTransactionId: (&raw const (*process).lxid).read_volatile(),
        };
        #[cfg(any(feature = "pg17", feature = "pg18"))]
        return VirtualTransactionId {
            procNumber: (&raw const (*process).vxid.procNumber).read_volatile(),
            localTransactionId: (&raw const (*process).vxid.lxid).read_volatile(),
        };
    }
}
