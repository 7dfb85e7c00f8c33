//! 16 freezes a page whole or not at all, and leaves that decision to its caller.

use super::page::RawPage;
use crate::pg::compat::freezing::{raw, raw_cutoffs};
use crate::pg::runtime::ffi;
use model::layout::xid::Xid;
use model::survey::Survey;
use pgrx::pg_sys;

pub type Freeze = pg_sys::HeapTupleFreeze;

pub fn empty_plan() -> Freeze {
    // SAFETY: the struct holds only integers.
    unsafe { std::mem::zeroed() }
}

/// # Safety
/// The heap is open.
pub unsafe fn prune_record(
    heap: pg_sys::Relation,
    horizon: Xid,
    ndead: u16,
) -> (ffi::xl_heap_prune, usize) {
    // A standby's logical slots conflict with the pruning of a table that decoding reads.
    // SAFETY: the heap is open.
    let is_decoded = unsafe { super::conflict::is_read_by_decoding(heap) };
    let record = ffi::xl_heap_prune {
        snapshotConflictHorizon: horizon.0.into(),
        nredirected: 0,
        ndead,
        isCatalogRel: is_decoded,
    };
    (record, std::mem::offset_of!(ffi::xl_heap_prune, isCatalogRel) + size_of::<bool>())
}

pub fn plain_horizon(survey: &Survey) -> Xid {
    survey.found.newest_xmin
}

/// Returns the plans and the horizon for `execute`.
///
/// # Safety
/// The survey was made under the cleanup lock that the caller holds.
pub unsafe fn prepare(page: RawPage, survey: &Survey, had_image: bool) -> (Vec<Freeze>, Xid) {
    let (cutoffs, (xid, mxid)) = (raw_cutoffs(&survey.cutoffs), raw(survey.cutoffs.oldest));
    // The survey that follows takes the horizon from the page itself.
    let mut whole = pg_sys::HeapPageFreeze {
        freeze_required: false,
        FreezePageRelfrozenXid: xid,
        FreezePageRelminMxid: mxid,
        NoFreezePageRelfrozenXid: xid,
        NoFreezePageRelminMxid: mxid,
    };
    let mut ends_frozen = !survey.found.has_invisible;
    let mut freezes = Vec::new();
    // SAFETY: the caller's promise.
    for (offset, tuple) in unsafe { page.tuples() } {
        let (mut plan, mut totally) = (empty_plan(), false);
        // SAFETY: the tuple is on a locked page. This may create a multixact, so it must run
        // outside a critical section, and does.
        if unsafe {
            pg_sys::heap_prepare_freeze_tuple(tuple, &cutoffs, &mut whole, &mut plan, &mut totally)
        } {
            freezes.push(Freeze { offset, ..plan });
        }
        ends_frozen &= totally;
    }
    if !(whole.freeze_required || (ends_frozen && had_image)) {
        freezes.clear();
    }
    // Any ID before the horizon may go. The normal IDs wrap around from 3.
    let last_ended = Some(Xid(survey.cutoffs.oldest.xid.0 - 1)).filter(|xid| xid.is_normal());
    let last_ended = last_ended.unwrap_or(Xid(u32::MAX));
    (freezes, if ends_frozen { survey.found.newest_xmin } else { last_ended })
}

/// # Safety
/// The plans were made under the cleanup lock that the caller holds.
pub unsafe fn execute(page: RawPage, plans: &mut [Freeze], horizon: Xid) {
    let (first, count) = (plans.as_mut_ptr(), plans.len() as i32);
    // SAFETY: the plans were made under the lock that we still hold. The routine has its own
    // critical section.
    unsafe {
        pg_sys::heap_freeze_execute_prepared(
            page.heap,
            page.buffer,
            horizon.0.into(),
            first,
            count,
        );
    }
}
