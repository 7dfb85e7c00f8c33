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
    // SAFETY: the setting is built in, so it is found.
    return unsafe {
        let name = c"vacuum_buffer_usage_limit".as_ptr();
        let setting = pg_sys::find_option(name, false, false, pg_sys::PGERROR as i32);
        ((*setting).source != pg_sys::GucSource::PGC_S_DEFAULT)
            .then_some(pg_sys::VacuumBufferUsageLimit as u32)
    };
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
