//! The server's memory contexts.
//!
//! No type that leaves `pg` points into the context that happens to be current: each has memory of
//! its own. So scratch memory can be freed whatever safe code has kept from it.

use pgrx::pg_sys;

/// A context that lasts until it is dropped. After an error, the transaction's end frees it.
pub(in crate::pg) struct Arena(pg_sys::MemoryContext);

impl Arena {
    pub fn new() -> Self {
        // SAFETY: a variable of this process.
        Self::under(unsafe { pg_sys::TopTransactionContext })
    }

    pub(super) fn under(parent: pg_sys::MemoryContext) -> Self {
        // SAFETY: the parent is one of the server's own contexts, and the name is static.
        Self(unsafe {
            pg_sys::AllocSetContextCreateInternal(
                parent,
                c"vacuum_ext".as_ptr(),
                pg_sys::ALLOCSET_DEFAULT_MINSIZE as usize,
                pg_sys::ALLOCSET_DEFAULT_INITSIZE as usize,
                pg_sys::ALLOCSET_DEFAULT_MAXSIZE as usize,
            )
        })
    }

    /// What `body` allocates lasts as long as the arena.
    pub fn enter<R>(&self, body: impl FnOnce() -> R) -> R {
        within(self.0, body)
    }
}

impl Drop for Arena {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            // SAFETY: ours, and no longer current.
            unsafe { pg_sys::MemoryContextDelete(self.0) }
        }
    }
}

fn within<R>(context: pg_sys::MemoryContext, body: impl FnOnce() -> R) -> R {
    // SAFETY: a variable of this process. After an error, whoever catches it resets that.
    let outer = unsafe { (&raw mut pg_sys::CurrentMemoryContext).replace(context) };
    let result = body();
    // SAFETY: as above.
    unsafe { pg_sys::CurrentMemoryContext = outer };
    result
}

/// What `body` allocates lasts until it is freed by hand.
pub(in crate::pg) fn in_process_memory<R>(body: impl FnOnce() -> R) -> R {
    // SAFETY: a variable of this process.
    within(unsafe { pg_sys::TopMemoryContext }, body)
}

/// Frees whatever `body` allocates in the server's memory. After an error the abort does.
/// A pointer into that memory is not `Send`, so the result cannot hold one.
pub fn in_scratch_memory<R: Send>(body: impl FnOnce() -> R) -> R {
    // SAFETY: a variable of this process.
    Arena::under(unsafe { pg_sys::CurTransactionContext }).enter(body)
}
