//! Places at which a test can pause, fail or kill a participant. A release build has none.

#[cfg(feature = "pg_test")]
mod active;
#[cfg(feature = "pg_test")]
pub use active::*;

#[cfg(not(feature = "pg_test"))]
mod absent {
    pub fn define() {}

    #[inline(always)]
    pub fn point(_name: &str, _argument: u32) {}

    #[inline(always)]
    pub fn is_on(_switch: &str) -> bool {
        false
    }

    pub fn start_clock(_on_timer: unsafe extern "C-unwind" fn()) {}

    #[inline(always)]
    pub fn is_late() -> bool {
        false
    }

    pub fn pretended_version() -> Option<u32> {
        None
    }
}
#[cfg(not(feature = "pg_test"))]
pub use absent::*;
