//! 15 freezes tuple by tuple, and only what is older than the freeze limit.

use super::{no_freeze, set_lsn, tuples};
use crate::model::page::Page;
use crate::model::survey::Survey;
use crate::model::xid::Xid;
use crate::pg::buffer::{Cleanup, Locked};
use crate::pg::compat::freezing::raw;
use crate::pg::heap::Heap;
use crate::pg::prune::{Pruner, surveyed_tuple};
use crate::pg::{critical, ffi};

pub type Freeze = ffi::xl_heap_freeze_tuple;

pub fn prune_record(_heap: &Heap, horizon: Xid, ndead: u16) -> (ffi::xl_heap_prune, usize) {
    let record = ffi::xl_heap_prune { latestRemovedXid: horizon.0.into(), nredirected: 0, ndead };
    (record, size_of::<ffi::xl_heap_prune>())
}

/// The record carries the limit itself, and replay conflicts with the ID before it.
pub fn plain_horizon(survey: &Survey) -> Xid {
    survey.cutoffs.freeze.xid
}

/// Fills `pruner.freezes`, and returns the horizon for `execute`.
pub fn prepare(pruner: &mut Pruner, page: Page, _had_image: bool) -> Xid {
    let ((table_xid, table_mxid), (xid, mxid)) =
        (raw(pruner.cutoffs.table), raw(pruner.cutoffs.freeze));
    // The survey that follows takes the horizon from the page itself.
    let (mut new_xid, mut new_mxid) = raw(pruner.cutoffs.oldest);
    for (offset, tuple) in tuples(page) {
        let mut plan = no_freeze();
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
            pruner.freezes.push(Freeze { offset, ..plan });
        }
    }
    pruner.cutoffs.freeze.xid
}

pub fn execute(heap: &Heap, page: &mut Locked<Cleanup>, plans: &mut [Freeze], horizon: Xid) {
    // SAFETY: the plans were made under the lock that we still hold. An error in a critical
    // section is a PANIC and never jumps, so the calls need no guard.
    critical(|| unsafe {
        for plan in plans.iter_mut() {
            let at = surveyed_tuple(page.page(), plan.offset).0.as_ptr().addr();
            ffi::heap_execute_freeze_tuple(page.raw_page().with_addr(at).cast(), plan);
        }
        page.dirty();
        if heap.needs_wal() {
            let (first, count) = (plans.as_mut_ptr(), plans.len() as i32);
            let end =
                ffi::log_heap_freeze(heap.raw(), page.buffer(), horizon.0.into(), first, count);
            set_lsn(page, end);
        }
    });
}
