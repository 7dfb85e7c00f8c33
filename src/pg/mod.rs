//! The safe layer over the server. All `unsafe` code lives below this module.
//!
//! A server ERROR unwinds through Rust as a panic. Nothing is released while it does: the server
//! may have reset its lock counters by then, and the abort that follows releases everything.

#![allow(unsafe_code)]

pub mod aging;
pub mod analyze;
mod brin;
pub mod btree;
pub mod buffer;
pub mod call;
pub mod catalog;
pub mod citus;
mod compat;
pub mod deadlock;
pub mod error;
mod extension;
mod ffi;
pub mod free_space;
pub mod heap;
pub mod hook;
pub mod index;
pub mod inject;
mod layout;
mod lock_tag;
pub mod map;
pub mod map_peek;
pub mod names;
mod nested;
pub mod parallel;
pub mod parallel_safety;
pub mod processes;
pub mod progress;
pub mod prune;
pub mod relation;
pub mod security;
pub mod settings;
pub mod shared;
pub mod staleness;
pub mod statement;
pub mod store;
#[cfg(feature = "pg_test")]
mod tests;
pub mod text;
pub mod throttle;
pub mod transaction;
pub mod usage;
pub mod views;
pub mod watch;
pub mod xact_log;

pub use compat::{Reader, check_server_version};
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

/// Exports `$body: fn()` as what the server runs when it loads the library.
#[macro_export]
macro_rules! load_hook {
    ($body:path) => {
        #[allow(unsafe_code)]
        #[unsafe(no_mangle)]
        unsafe extern "C-unwind" fn _PG_init() {
            // SAFETY: the server calls this, and the frame owns nothing.
            unsafe { $crate::pg::error::entry($body) }
        }
    };
}
