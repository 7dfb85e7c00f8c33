//! 15 freezes tuple by tuple, and only what is older than the freeze limit.

use super::page::{RawPage, surveyed_tuple};
use crate::pg::compat::freezing::raw;
use crate::pg::critical;
use crate::pg::runtime::ffi;
use model::layout::page::Page;
use model::layout::xid::Xid;
use model::survey::Survey;
use pgrx::pg_sys;

pub type Freeze = ffi::xl_heap_freeze_tuple;

pub fn empty_plan() -> Freeze {
    // SAFETY: the struct holds only integers.
    unsafe { std::mem::zeroed() }
}

/// # Safety
/// The heap is open.
pub unsafe fn prune_record(
    _heap: pg_sys::Relation,
    horizon: Xid,
    ndead: u16,
) -> (ffi::xl_heap_prune, usize) {
    let record = ffi::xl_heap_prune { latestRemovedXid: horizon.0.into(), nredirected: 0, ndead };
    (record, size_of::<ffi::xl_heap_prune>())
}

/// The record carries the limit itself, and replay conflicts with the ID before it.
pub fn plain_horizon(survey: &Survey) -> Xid {
    survey.cutoffs.freeze.xid
}

/// Returns the plans and the horizon for `execute`.
///
/// # Safety
/// The survey was made under the cleanup lock that the caller holds.
pub unsafe fn prepare(page: RawPage, survey: &Survey, _had_image: bool) -> (Vec<Freeze>, Xid) {
    let ((table_xid, table_mxid), (xid, mxid)) =
        (raw(survey.cutoffs.table), raw(survey.cutoffs.freeze));
    // The survey that follows takes the horizon from the page itself.
    let (mut new_xid, mut new_mxid) = raw(survey.cutoffs.oldest);
    let mut freezes = Vec::new();
    // SAFETY: the caller's promise.
    for (offset, tuple) in unsafe { page.tuples() } {
        let mut plan = empty_plan();
        // SAFETY: the tuple is on a locked page. This may create a multixact, so it must run
        // outside a critical section, and does.
        let changes = unsafe {
            ffi::guarded(|| {
                ffi::heap_prepare_freeze_tuple(
                    tuple,
                    table_xid,
                    table_mxid,
                    xid,
                    mxid,
                    &mut plan,
                    &mut false,
                    &mut new_xid,
                    &mut new_mxid,
                )
            })
        };
        if changes {
            freezes.push(Freeze { offset, ..plan });
        }
    }
    (freezes, survey.cutoffs.freeze.xid)
}

/// # Safety
/// The plans were made under the cleanup lock that the caller holds.
pub unsafe fn execute(page: RawPage, plans: &mut [Freeze], horizon: Xid) {
    // SAFETY: the plans were made under the lock that we still hold. An error in a critical
    // section is a PANIC and never jumps, so the calls need no guard.
    critical(|| unsafe {
        for plan in plans.iter_mut() {
            let at = surveyed_tuple(Page(&*page.bytes), plan.offset).0.as_ptr().addr();
            ffi::heap_execute_freeze_tuple(page.bytes.with_addr(at).cast(), plan);
        }
        pg_sys::MarkBufferDirty(page.buffer);
        if page.needs_wal {
            let (first, count) = (plans.as_mut_ptr(), plans.len() as i32);
            let end = ffi::log_heap_freeze(page.heap, page.buffer, horizon.0.into(), first, count);
            page.set_lsn(end);
        }
    });
}
