//! The bindings that `build.rs` generates. Call those that can fail through `guarded`.

#![allow(non_camel_case_types, non_snake_case, non_upper_case_globals, dead_code)]
#![allow(clippy::all, clippy::undocumented_unsafe_blocks, unsafe_op_in_unsafe_fn)]

pub use pgrx::pg_sys::ffi::pg_guard_ffi_boundary as guarded;
use pgrx::pg_sys::*;

include!(concat!(env!("OUT_DIR"), "/server.rs"));
