//! From 17 on, one routine and one WAL record prune and freeze a page.

use super::page::{Pruned, RawPage};
use crate::pg::compat::freezing::{raw, raw_cutoffs};
use crate::pg::critical;
use crate::pg::runtime::inject;
use model::layout::offsets::{Offset, Offsets};
use model::layout::xid::Xid;
use model::survey::Survey;
use pgrx::pg_sys::{self, PruneReason::*};
use std::ptr::null_mut;

pub type Freeze = pg_sys::HeapTupleFreeze;

/// Whether pruning a table without indexes frees its line pointers too.
pub const PRUNING_FREES_STUBS: bool = true;

pub fn plain_freeze(offset: Offset, t_infomask: u16, t_infomask2: u16) -> Freeze {
    Freeze { offset, t_infomask, t_infomask2, ..Freeze::default() }
}

/// The server only reads these arrays.
fn array(offsets: &[Offset]) -> (*mut Offset, i32) {
    (offsets.as_ptr().cast_mut(), offsets.len() as i32)
}

/// Prunes a page that has no HOT chain to mend and no xmax to freeze.
///
/// # Safety
/// The survey and the freeze plans were made under the cleanup lock that the caller holds.
pub unsafe fn prune_plain(
    page: RawPage,
    survey: &Survey,
    freezes: &mut [Freeze],
    free_at_once: bool,
) {
    let mut freed = Offsets::default();
    if free_at_once {
        survey.dead.iter().chain(survey.stubs.iter()).for_each(|&offset| freed.push(offset));
    }
    let (dead, dead_count) = array(if free_at_once { &[] } else { &survey.dead });
    let (unused, unused_count) = array(&freed);
    let (freezes, freeze_count) = (freezes.as_mut_ptr(), freezes.len() as i32);
    let newest_frozen = if freeze_count > 0 { survey.found.newest_xmin } else { Xid::INVALID };
    let horizon = survey.found.newest_deleter.newer(newest_frozen).0.into();
    // Freezing moves no tuple, so its replay must not wait for a standby's pins.
    let (buffer, moves_tuples) = (page.buffer, dead_count + unused_count > 0);
    // SAFETY: we hold the cleanup lock under which the survey listed these offsets.
    critical(|| unsafe {
        if moves_tuples {
            pg_sys::heap_page_prune_execute(
                buffer,
                false,
                null_mut(),
                0,
                dead,
                dead_count,
                unused,
                unused_count,
            );
        }
        pg_sys::heap_freeze_prepared_tuples(buffer, freezes, freeze_count);
        pg_sys::MarkBufferDirty(page.buffer);
        if page.needs_wal {
            pg_sys::log_heap_prune_and_freeze(
                page.heap,
                buffer,
                horizon,
                moves_tuples,
                PRUNE_VACUUM_SCAN,
                freezes,
                freeze_count,
                null_mut(),
                0,
                dead,
                dead_count,
                unused,
                unused_count,
            );
        }
    });
}

/// Leaves the page to the server's routines. It always succeeds on these versions.
///
/// # Safety
/// The caller holds the cleanup lock, and `look` surveys this page.
pub unsafe fn prune_any(
    page: RawPage,
    survey: &mut Survey,
    _look: impl FnMut(&mut Survey),
    free_at_once: bool,
) -> Option<Pruned> {
    let free = if free_at_once { pg_sys::HEAP_PAGE_PRUNE_MARK_UNUSED_NOW } else { 0 };
    let mut result = pg_sys::PruneFreezeResult::default();
    // The survey that follows takes the horizon from the page itself.
    let (mut xid, mut mxid) = raw(survey.cutoffs.oldest);
    // SAFETY: we hold the cleanup lock. The test of visibility is this process's own, and the
    // leader's cutoffs, which the routine tries first, are the same for all.
    unsafe {
        pg_sys::heap_page_prune_and_freeze(
            page.heap,
            page.buffer,
            pg_sys::GlobalVisTestFor(page.heap),
            (pg_sys::HEAP_PAGE_PRUNE_FREEZE | free) as i32,
            &mut raw_cutoffs(&survey.cutoffs),
            &mut result,
            PRUNE_VACUUM_SCAN,
            &mut 0,
            &mut xid,
            &mut mxid,
        );
    }
    inject::point("pruned", page.block);
    Some(Pruned { removed: result.ndeleted as u32, frozen: result.nfrozen as u32 })
}

/// # Safety
/// Call it in the critical section that freed `stubs` and dirtied the page.
pub unsafe fn log_freed(page: RawPage, stubs: &[Offset]) {
    let ((unused, count), no_horizon) = (array(stubs), Xid::INVALID.0.into());
    // SAFETY: the caller's promise.
    unsafe {
        pg_sys::log_heap_prune_and_freeze(
            page.heap,
            page.buffer,
            no_horizon,
            false,
            PRUNE_VACUUM_CLEANUP,
            null_mut(),
            0,
            null_mut(),
            0,
            null_mut(),
            0,
            unused,
            count,
        );
    }
}
