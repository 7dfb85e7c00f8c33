//! On 15 and 16, pruning and freezing are two steps with a WAL record each.

#[cfg(feature = "pg15")]
use super::freeze_15 as freeze;
#[cfg(feature = "pg16")]
use super::freeze_16 as freeze;
use super::page::{Pruned, RawPage};
use crate::pg::critical;
use crate::pg::runtime::{ffi, inject};
use model::layout::offsets::Offset;
use model::survey::Survey;
use pgrx::pg_sys;
use std::ptr::null_mut;

pub use freeze::Freeze;

/// Whether pruning a table without indexes frees its line pointers too.
pub const PRUNING_FREES_STUBS: bool = false;

pub fn plain_freeze(offset: Offset, t_infomask: u16, t_infomask2: u16) -> Freeze {
    Freeze { offset, t_infomask, t_infomask2, ..freeze::empty_plan() }
}

/// Prunes a page that has no HOT chain to mend and no xmax to freeze.
///
/// # Safety
/// The survey and the freeze plans were made under the cleanup lock that the caller holds.
pub unsafe fn prune_plain(
    page: RawPage,
    survey: &Survey,
    freezes: &mut [Freeze],
    _free_at_once: bool,
) {
    let dead = &survey.dead;
    if !dead.is_empty() {
        // SAFETY: the heap is open.
        let (record, length) = unsafe {
            freeze::prune_record(page.heap, survey.found.newest_deleter, dead.len() as u16)
        };
        let (offsets, count) = (dead.as_ptr().cast_mut(), dead.len() as i32);
        // SAFETY: we hold the cleanup lock under which the survey listed these offsets.
        critical(|| unsafe {
            let (buffer, none) = (page.buffer, null_mut());
            pg_sys::heap_page_prune_execute(buffer, none, 0, offsets, count, none, 0);
            pg_sys::MarkBufferDirty(page.buffer);
            if page.needs_wal {
                log(page, ffi::XLOG_HEAP2_PRUNE, (&record, length), dead);
            }
        });
    }
    if !freezes.is_empty() {
        // SAFETY: the caller's promise.
        unsafe { freeze::execute(page, freezes, freeze::plain_horizon(survey)) };
    }
}

/// Leaves the page to the server's routines. `None` if they leave a dead tuple, which is corrupt.
///
/// # Safety
/// The caller holds the cleanup lock, and `look` surveys this page.
pub unsafe fn prune_any(
    page: RawPage,
    survey: &mut Survey,
    mut look: impl FnMut(&mut Survey),
    _free_at_once: bool,
) -> Option<Pruned> {
    // SAFETY: reads a counter of this process.
    let images = || unsafe { pg_sys::pgWalUsage.wal_fpi };
    let (images_before, mut removed) = (images(), 0);
    // An inserter can abort just after pruning has passed its tuple, which must not be frozen.
    for attempt in 0.. {
        // SAFETY: we hold the cleanup lock. The test of visibility is this process's own, and
        // the leader's horizon, which the routine tries first, is the same for all.
        let now = unsafe {
            pg_sys::heap_page_prune(
                page.heap,
                page.buffer,
                survey.cutoffs.oldest.xid.0.into(),
                pg_sys::GlobalVisTestFor(page.heap),
                pg_sys::TransactionId::INVALID,
                0,
                &mut 0,
                null_mut(),
            )
        };
        removed += now as u32;
        inject::point("pruned", page.block);
        look(survey);
        if survey.dead.is_empty() {
            break;
        }
        if attempt > 0 && now == 0 {
            return None;
        }
    }
    // SAFETY: the plans are made and carried out under the caller's lock.
    unsafe {
        let (mut freezes, horizon) = freeze::prepare(page, survey, images() != images_before);
        if !freezes.is_empty() {
            freeze::execute(page, &mut freezes, horizon);
        }
        Some(Pruned { removed, frozen: freezes.len() as u32 })
    }
}

/// # Safety
/// Call it in the critical section that freed `stubs` and dirtied the page.
pub unsafe fn log_freed(page: RawPage, stubs: &[Offset]) {
    let record = ffi::xl_heap_vacuum { nunused: stubs.len() as u16 };
    // SAFETY: the caller's promise.
    unsafe { log(page, ffi::XLOG_HEAP2_VACUUM, (&record, size_of_val(&record)), stubs) }
}

/// Writes one of the server's heap records: `length` bytes of header, and a list of offsets.
unsafe fn log<Header>(
    page: RawPage,
    kind: u32,
    (header, length): (&Header, usize),
    offsets: &[Offset],
) {
    // SAFETY: in the caller's critical section. The data is only read, and outlives the insert.
    unsafe {
        pg_sys::XLogBeginInsert();
        pg_sys::XLogRegisterData(std::ptr::from_ref(header) as _, length as _);
        pg_sys::XLogRegisterBuffer(0, page.buffer, pg_sys::REGBUF_STANDARD as u8);
        pg_sys::XLogRegisterBufData(0, offsets.as_ptr() as _, size_of_val(offsets) as _);
        page.set_lsn(pg_sys::XLogInsert(pg_sys::RmgrIds::RM_HEAP2_ID as u8, kind as u8));
    }
}
