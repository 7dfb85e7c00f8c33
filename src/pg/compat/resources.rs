//! The buffer ring and the cost-based delay.

use crate::model::throttle::Rate;
use pgrx::pg_sys::{self, BufferAccessStrategyType::*};

#[cfg(not(feature = "pg15"))]
pub fn ring(kilobytes: u32) -> pg_sys::BufferAccessStrategy {
    // SAFETY: allocates in the current memory context.
    unsafe { pg_sys::GetAccessStrategyWithSize(BAS_VACUUM, kilobytes as i32) }
}

/// 15 has rings of 256 kB and 16 MB. 2 MB is as many times the one as it is a part of the other.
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
