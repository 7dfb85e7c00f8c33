//! Reads the server's counters and freeze settings, with no side effect and on a standby too.

use super::heap::Heap;
use super::{compat, settings};
use crate::model::aging::{Clock, Counter};
use pgrx::pg_sys;

pub fn is_standby() -> bool {
    // SAFETY: reads shared state.
    unsafe { pg_sys::RecoveryInProgress() }
}

/// With no heap, the horizon is the most cautious one: that of the shared catalogs.
pub fn clock(heap: Option<&Heap>) -> Clock {
    let heap = heap.map_or(std::ptr::null_mut(), |heap| heap.raw());
    // SAFETY: the relation is open or null, and the rest read counters and settings. Each oldest
    // ID is read before its counter, so it is not ahead of it.
    unsafe {
        let xids = Counter {
            oldest: pg_sys::GetOldestNonRemovableTransactionId(heap).into(),
            next: pg_sys::ReadNextFullTransactionId().value as u32,
            freeze_min_age: pg_sys::vacuum_freeze_min_age as u32,
            freeze_table_age: pg_sys::vacuum_freeze_table_age as u32,
            freeze_max_age: settings::number(c"autovacuum_freeze_max_age") as u32,
        };
        let mxids = Counter {
            oldest: pg_sys::GetOldestMultiXactId().into(),
            next: pg_sys::ReadNextMultiXactId().into(),
            freeze_min_age: pg_sys::vacuum_multixact_freeze_min_age as u32,
            freeze_table_age: pg_sys::vacuum_multixact_freeze_table_age as u32,
            // A standby does not track its members, and would answer that they have run out.
            freeze_max_age: match is_standby() {
                true => settings::number(c"autovacuum_multixact_freeze_max_age") as u32,
                false => pg_sys::MultiXactMemberFreezeThreshold() as u32,
            },
        };
        Clock { xids, mxids, counts_from_oldest: compat::FREEZE_AGE_COUNTS_FROM_OLDEST }
    }
}
