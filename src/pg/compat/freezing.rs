//! The cutoffs of a run, and the questions that are asked against them.

use model::layout::xid::{Cutoffs, Horizon, Mxid, Xid};
use pgrx::pg_sys::{self, TransactionId};

/// From 16 on, a page that is frozen at all loses every ID that it can.
pub const FREEZES_WHOLE_PAGES: bool = !cfg!(feature = "pg15");
/// From 16 on, the minimum freeze ages count back from the next ID instead.
pub const FREEZE_AGE_COUNTS_FROM_OLDEST: bool = cfg!(feature = "pg15");

pub(super) fn raw(horizon: Horizon) -> (TransactionId, TransactionId) {
    (horizon.xid.0.into(), horizon.mxid.0.into())
}

fn horizon(xid: TransactionId, mxid: TransactionId) -> Horizon {
    Horizon { xid: Xid(xid.into()), mxid: Mxid(mxid.into()) }
}

#[cfg(not(feature = "pg15"))]
pub(super) fn raw_cutoffs(cutoffs: &Cutoffs) -> pg_sys::VacuumCutoffs {
    let mut all = pg_sys::VacuumCutoffs::default();
    (all.relfrozenxid, all.relminmxid) = raw(cutoffs.table);
    (all.OldestXmin, all.OldestMxact) = raw(cutoffs.oldest);
    (all.FreezeLimit, all.MultiXactCutoff) = raw(cutoffs.freeze);
    all
}

/// `ages` are the minimum age and the table age, for XIDs and then for multixacts. -1 stands for
/// the setting.
///
/// # Safety
/// The heap is open.
#[cfg(feature = "pg15")]
pub unsafe fn cutoffs(heap: pg_sys::Relation, table: Horizon, ages: [i32; 4]) -> (Cutoffs, bool) {
    let mut ids = [TransactionId::INVALID; 4];
    let [oldest_xid, oldest_mxid, freeze_xid, freeze_mxid] = &mut ids;
    // SAFETY: the relation is open, and the four results are locals.
    let aggressive = unsafe {
        pg_sys::vacuum_set_xid_limits(
            heap,
            ages[0],
            ages[1],
            ages[2],
            ages[3],
            oldest_xid,
            oldest_mxid,
            freeze_xid,
            freeze_mxid,
        )
    };
    let (oldest, freeze) = (horizon(ids[0], ids[1]), horizon(ids[2], ids[3]));
    (Cutoffs { table, oldest, freeze }, aggressive)
}

/// # Safety
/// The heap is open.
#[cfg(not(feature = "pg15"))]
pub unsafe fn cutoffs(heap: pg_sys::Relation, table: Horizon, ages: [i32; 4]) -> (Cutoffs, bool) {
    let params = pg_sys::VacuumParams {
        freeze_min_age: ages[0],
        freeze_table_age: ages[1],
        multixact_freeze_min_age: ages[2],
        multixact_freeze_table_age: ages[3],
        ..Default::default()
    };
    let mut all = pg_sys::VacuumCutoffs::default();
    // SAFETY: the relation is open, and the rest are locals.
    let aggressive = unsafe { pg_sys::vacuum_get_cutoffs(heap, &params, &mut all) };
    let oldest = horizon(all.OldestXmin, all.OldestMxact);
    let freeze = horizon(all.FreezeLimit, all.MultiXactCutoff);
    (Cutoffs { table, oldest, freeze }, aggressive)
}

pub fn failsafe_is_due(cutoffs: &Cutoffs) -> bool {
    // SAFETY: compares the table's IDs with the server's counters.
    unsafe {
        #[cfg(feature = "pg15")]
        return pg_sys::vacuum_xid_failsafe_check(raw(cutoffs.table).0, raw(cutoffs.table).1);
        #[cfg(not(feature = "pg15"))]
        return pg_sys::vacuum_xid_failsafe_check(&raw_cutoffs(cutoffs));
    }
}

/// The oldest IDs of a tuple whose xmax is the multixact `mxid`, and whether it must be frozen.
///
/// # Safety
/// `tuple` is on a locked page.
pub unsafe fn multixact_age(
    tuple: pg_sys::HeapTupleHeader,
    mxid: u32,
    cutoffs: &Cutoffs,
) -> (Horizon, bool) {
    let (mut xid, mut multi) = raw(cutoffs.oldest);
    // SAFETY: the caller's promise; the tuple is only read.
    let too_old = unsafe {
        #[cfg(feature = "pg15")]
        {
            let (xid_limit, multi_limit) = raw(cutoffs.freeze);
            pg_sys::heap_tuple_would_freeze(tuple, xid_limit, multi_limit, &mut xid, &mut multi)
        }
        #[cfg(not(feature = "pg15"))]
        pg_sys::heap_tuple_should_freeze(tuple, &raw_cutoffs(cutoffs), &mut xid, &mut multi)
    };
    // From 16 on, a multixact is replaced as soon as none of its members can be running.
    let ended = FREEZES_WHOLE_PAGES && Mxid(mxid).precedes(cutoffs.oldest.mxid);
    (horizon(xid, multi), too_old || ended)
}
