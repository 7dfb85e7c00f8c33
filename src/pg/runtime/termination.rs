//! Work that must be done even if the backend is terminated, which unwinds no frame.

use super::error;
use once_cell::sync::OnceCell;
use pgrx::pg_sys;
use std::cell::RefCell;
use std::ffi::c_int;

thread_local! {
    static PENDING: RefCell<Vec<Box<dyn FnOnce()>>> = const { RefCell::new(Vec::new()) };
}

/// Holds its place among the pending work.
pub struct OnTermination(usize);

impl OnTermination {
    /// While this lives, an exit runs `work`, the newest first. It begins as the body of
    /// `Transactions::Statement.enter` does. No interrupt is served, so it must wait for nothing.
    pub fn new(work: impl FnOnce() + 'static) -> Self {
        static REGISTERED: OnceCell<()> = OnceCell::new();
        // SAFETY: the callback stays for the life of the process, as the library does.
        REGISTERED.get_or_init(|| unsafe { pg_sys::before_shmem_exit(Some(on_exit), 0.into()) });
        PENDING.with_borrow_mut(|pending| {
            pending.push(Box::new(work));
            Self(pending.len() - 1)
        })
    }
}

impl Drop for OnTermination {
    fn drop(&mut self) {
        PENDING.with_borrow_mut(|pending| pending.truncate(self.0));
    }
}

unsafe extern "C-unwind" fn on_exit(_code: c_int, _: pg_sys::Datum) {
    // SAFETY: this frame owns nothing. The abort is the one that the server is about to do itself.
    unsafe {
        error::entry(|| {
            for work in PENDING.take().into_iter().rev() {
                pg_sys::AbortOutOfAnyTransaction();
                pg_sys::StartTransactionCommand();
                work();
                pg_sys::CommitTransactionCommand();
            }
        })
    }
}
