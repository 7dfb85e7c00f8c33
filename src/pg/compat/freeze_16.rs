//! 16 freezes a page whole or not at all, and leaves that decision to its caller.

use super::{no_freeze, tuples};
use crate::model::page::Page;
use crate::model::survey::Survey;
use crate::model::xid::Xid;
use crate::pg::buffer::{Cleanup, Locked};
use crate::pg::compat::freezing::{raw, raw_cutoffs};
use crate::pg::ffi;
use crate::pg::heap::Heap;
use crate::pg::prune::Pruner;
use pgrx::pg_sys;

pub type Freeze = pg_sys::HeapTupleFreeze;

pub fn prune_record(heap: &Heap, horizon: Xid, ndead: u16) -> (ffi::xl_heap_prune, usize) {
    // A standby's logical slots conflict with the pruning of a table that decoding reads.
    // SAFETY: reads a setting and the open relation.
    let is_decoded = unsafe {
        pg_sys::wal_level >= pg_sys::WalLevel::WAL_LEVEL_LOGICAL as i32
            && (pg_sys::IsCatalogRelation(heap.raw())
                || heap.options().is_some_and(|options| options.user_catalog_table))
    };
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

/// Fills `pruner.freezes`, and returns the horizon for `execute`.
pub fn prepare(pruner: &mut Pruner, page: Page, had_image: bool) -> Xid {
    let (cutoffs, (xid, mxid)) = (raw_cutoffs(&pruner.cutoffs), raw(pruner.cutoffs.oldest));
    // The survey that follows takes the horizon from the page itself.
    let mut whole = pg_sys::HeapPageFreeze {
        freeze_required: false,
        FreezePageRelfrozenXid: xid,
        FreezePageRelminMxid: mxid,
        NoFreezePageRelfrozenXid: xid,
        NoFreezePageRelminMxid: mxid,
    };
    let mut ends_frozen = !pruner.survey.found.has_invisible;
    for (offset, tuple) in tuples(page) {
        let (mut plan, mut totally) = (no_freeze(), false);
        // SAFETY: the tuple is on a locked page. This may create a multixact, so it must run
        // outside a critical section, and does.
        if unsafe {
            pg_sys::heap_prepare_freeze_tuple(tuple, &cutoffs, &mut whole, &mut plan, &mut totally)
        } {
            pruner.freezes.push(Freeze { offset, ..plan });
        }
        ends_frozen &= totally;
    }
    if !(whole.freeze_required || (ends_frozen && had_image)) {
        pruner.freezes.clear();
    }
    // Any ID before the horizon may go. The normal IDs wrap around from 3.
    let last_ended = Some(Xid(pruner.cutoffs.oldest.xid.0 - 1)).filter(|xid| xid.is_normal());
    if ends_frozen { pruner.survey.found.newest_xmin } else { last_ended.unwrap_or(Xid(u32::MAX)) }
}

pub fn execute(heap: &Heap, page: &mut Locked<Cleanup>, plans: &mut [Freeze], horizon: Xid) {
    let (first, count) = (plans.as_mut_ptr(), plans.len() as i32);
    // SAFETY: the plans were made under the lock that we still hold. The routine has its own
    // critical section.
    unsafe {
        pg_sys::heap_freeze_execute_prepared(
            heap.raw(),
            page.buffer(),
            horizon.0.into(),
            first,
            count,
        );
    }
}
