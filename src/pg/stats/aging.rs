//! Reads the server's counters and freeze settings, with no side effect and on a standby too.

use crate::pg::catalog::Target;
use crate::pg::compat;
use crate::pg::heap::Heap;
use crate::pg::runtime::settings;
use crate::pg::runtime::transaction::is_standby;
use model::layout::xid::{Cutoffs, Mxid};
use model::policy::aging::{Clock, Counter, OwnAges, OwnLimits};
use model::policy::settling::Open;
use pgrx::pg_sys;
use std::fs::File;
use std::os::unix::fs::FileExt;

/// The heap's own freeze ages.
pub fn own_ages(target: Target) -> OwnAges {
    let Some(own) = super::autovacuum::own_options(target) else { return OwnAges::default() };
    let limits = |ages: [i32; 3]| {
        let [min_age, table_age, max_age] = ages.map(|age| u32::try_from(age).ok());
        OwnLimits { min_age, table_age, max_age }
    };
    OwnAges {
        xids: limits([own.freeze_min_age, own.freeze_table_age, own.freeze_max_age]),
        mxids: limits([
            own.multixact_freeze_min_age,
            own.multixact_freeze_table_age,
            own.multixact_freeze_max_age,
        ]),
    }
}

/// With no heap, the horizon is the most cautious one: that of the shared catalogs.
pub fn clock(heap: Option<&Heap>, own: OwnAges) -> Clock {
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
        let (xids, mxids) = (xids.with(own.xids), mxids.with(own.mxids));
        Clock { xids, mxids, counts_from_oldest: compat::FREEZE_AGE_COUNTS_FROM_OLDEST }
    }
}

/// An updater that has read a multixact's members keeps it among these until it ends.
pub fn open_multixacts() -> Open {
    // SAFETY: reads shared counters under their lock. The oldest is first, and so not ahead.
    unsafe {
        let oldest = Mxid(pg_sys::GetOldestMultiXactId().into());
        Open { oldest, next: Mxid(pg_sys::ReadNextMultiXactId().into()) }
    }
}

/// The share of the multixact members' space that is in use, if it is so high that the server has
/// lowered the forced age.
pub fn scarce_members() -> Option<f64> {
    let setting = settings::number(c"autovacuum_multixact_freeze_max_age") as i32;
    // SAFETY: reads shared counters under their lock.
    let is_scarce = !is_standby() && unsafe { pg_sys::MultiXactMemberFreezeThreshold() } < setting;
    is_scarce.then(members_used).flatten()
}

/// The share of the multixact members' space that is in use. `None` until the oldest multixact
/// has reached the disk, which the next checkpoint sees to.
pub fn members_used() -> Option<f64> {
    /// A file of `pg_multixact/offsets` has 32 pages of four-byte offsets.
    const PER_FILE: u32 = 32 * pg_sys::BLCKSZ / 4;
    let (mut next, mut end, mut oldest, mut database) = Default::default();
    // SAFETY: reads shared counters under their lock.
    unsafe {
        pg_sys::MultiXactGetCheckptMulti(false, &mut next, &mut end, &mut oldest, &mut database);
    }
    if oldest == next {
        return Some(0.0);
    }
    // No routine tells where the oldest multixact's members start, so read it where the server does.
    let (oldest, mut start) = (u32::from(oldest), [0; 4]);
    let file = File::open(format!("pg_multixact/offsets/{:04X}", oldest / PER_FILE)).ok()?;
    file.read_exact_at(&mut start, u64::from(oldest % PER_FILE) * 4).ok()?;
    // Only the cluster's first multixact can start at zero.
    let start = Some(u32::from_ne_bytes(start)).filter(|&start| start > 0 || oldest == 1)?;
    Some(f64::from(end.wrapping_sub(start)) / f64::from(u32::MAX))
}

/// The limits that `VACUUM` would use with these ages, and whether it would be aggressive.
pub fn cutoffs(heap: &Heap, freeze: bool, own: OwnAges) -> (Cutoffs, bool) {
    let ages = if freeze {
        [0; 4]
    } else if own == OwnAges::default() {
        [-1; 4]
    } else {
        let Clock { xids, mxids, .. } = clock(Some(heap), own);
        [xids.min_age(), xids.table_age(), mxids.min_age(), mxids.table_age()].map(|a| a as i32)
    };
    // SAFETY: the heap is open.
    unsafe { compat::cutoffs(heap.raw(), heap.frozen_horizon(), ages) }
}

/// Whether the table is so near wraparound that nothing but freezing matters.
pub fn failsafe_is_due(cutoffs: &Cutoffs) -> bool {
    compat::failsafe_is_due(cutoffs)
}
