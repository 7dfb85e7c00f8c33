//! The buffer ring and the cost-based delay.

use model::policy::throttle::Rate;
use pgrx::pg_sys::{self, BufferAccessStrategyType::*};

#[cfg(not(feature = "pg15"))]
pub fn ring(kilobytes: u32) -> pg_sys::BufferAccessStrategy {
    // SAFETY: allocates in the current memory context.
    unsafe { pg_sys::GetAccessStrategyWithSize(BAS_VACUUM, kilobytes as i32) }
}

/// `GetAccessStrategy` of 15 takes no size. It offers 256 kB (`BAS_VACUUM`) and 16 MB
/// (`BAS_BULKWRITE`), so take the nearer one by ratio: their geometric mean is 2 MB.
#[cfg(feature = "pg15")]
pub fn ring(kilobytes: u32) -> pg_sys::BufferAccessStrategy {
    // SAFETY: allocates in the current memory context.
    unsafe { pg_sys::GetAccessStrategy(if kilobytes < 2048 { BAS_VACUUM } else { BAS_BULKWRITE }) }
}

/// `vacuum_buffer_usage_limit`, if somebody has set it.
pub fn configured_ring_kilobytes() -> Option<u32> {
    #[cfg(feature = "pg15")]
    return None;
    #[cfg(not(feature = "pg15"))]
    // SAFETY: reads a setting.
    return is_set(c"vacuum_buffer_usage_limit")
        .then_some(unsafe { pg_sys::VacuumBufferUsageLimit } as u32);
}

/// Whether a built-in setting has its value from anybody.
pub fn is_set(name: &std::ffi::CStr) -> bool {
    #[cfg(feature = "pg15")]
    // SAFETY: the array has that many settings, each with a name.
    let setting = unsafe {
        let count = pg_sys::GetNumConfigOptions() as usize;
        let mut all = std::slice::from_raw_parts(pg_sys::get_guc_variables(), count).iter();
        *all.find(|&&it| std::ffi::CStr::from_ptr((*it).name) == name).expect("it is built in")
    };
    #[cfg(not(feature = "pg15"))]
    // SAFETY: the setting is built in, so it is found.
    let setting =
        unsafe { pg_sys::find_option(name.as_ptr(), false, false, pg_sys::PGERROR as i32) };
    // SAFETY: a built-in setting lives as long as the process.
    unsafe { (*setting).source != pg_sys::GucSource::PGC_S_DEFAULT }
}

/// The cost after which `vacuum_delay_point` sleeps.
pub fn cost_limit() -> u32 {
    #[cfg(feature = "pg15")]
    // SAFETY: a variable of this process.
    return unsafe { pg_sys::VacuumCostLimit } as u32;
    #[cfg(not(feature = "pg15"))]
    // SAFETY: a variable of this process.
    return unsafe { pg_sys::vacuum_cost_limit } as u32;
}

/// Sets what `vacuum_delay_point` goes by, and returns what it went by before.
pub fn swap_rate(rate: Rate) -> Rate {
    #[cfg(feature = "pg15")]
    let (delay, limit) = (&raw mut pg_sys::VacuumCostDelay, &raw mut pg_sys::VacuumCostLimit);
    #[cfg(not(feature = "pg15"))]
    let (delay, limit) = (&raw mut pg_sys::vacuum_cost_delay, &raw mut pg_sys::vacuum_cost_limit);
    // SAFETY: variables of this single-threaded process.
    unsafe {
        Rate { delay_ms: delay.replace(rate.delay_ms), limit: limit.replace(rate.limit as _) as _ }
    }
}

pub fn delay_point() {
    // SAFETY: it sleeps or raises a pending interrupt's error.
    unsafe {
        pg_sys::vacuum_delay_point(
            #[cfg(feature = "pg18")]
            false,
        );
    }
}
