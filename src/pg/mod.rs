//! The safe layer over the server. All `unsafe` code lives below this module.
//!
//! A server ERROR unwinds through Rust as a panic. Nothing is released while it does: the server
//! may have reset its lock counters by then, and the abort that follows releases everything.
//!
//! Each folder uses only those after it: `sql`, `stats`, `index`, `heap`, `storage`, `process`,
//! `catalog`, `compat`, `runtime`.

#![allow(unsafe_code)]

pub mod catalog;
mod compat;
pub mod heap;
pub mod index;
pub mod process;
pub mod runtime;
pub mod sql;
pub mod stats;
pub mod storage;
#[cfg(feature = "pg_test")]
mod tests;

pub use pgrx::pg_sys::Oid;

/// Acts on a pending cancel, timeout or worker message. Call it with no buffer lock held.
#[inline]
pub fn check_for_interrupts() {
    pgrx::check_for_interrupts!();
}

/// Runs `change`, which alters a page and logs it. A failure halfway must take the server down:
/// anything else would let a half-changed page reach the disk.
fn critical<R>(change: impl FnOnce() -> R) -> R {
    struct AbortOnUnwind;
    impl Drop for AbortOnUnwind {
        fn drop(&mut self) {
            std::process::abort();
        }
    }
    let guard = AbortOnUnwind;
    // SAFETY: the counter belongs to this single-threaded process.
    unsafe { pgrx::pg_sys::CritSectionCount += 1 };
    let result = change();
    // SAFETY: as above.
    unsafe { pgrx::pg_sys::CritSectionCount -= 1 };
    std::mem::forget(guard);
    result
}
