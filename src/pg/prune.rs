//! Every change that a vacuum makes to the tuples and line pointers of a heap page.

use super::buffer::{Cleanup, Locked, Writable};
use super::compat::{self, prune as server};
use super::error::Error;
use super::heap::Heap;
use super::xact_log::XactLog;
use super::{critical, inject};
use crate::model::heap_page::{INFOMASK_AT, Tuple, XMIN_FROZEN};
use crate::model::offsets::Offset;
use crate::model::page::{ItemState, PAGE_FULL, PRUNE_XID_AT, Page, u16_at, u32_at};
use crate::model::survey::{Status, Survey, Transactions};
use crate::model::xid::{Cutoffs, Xid};
use pgrx::pg_sys;

/// Tuples that one call removed and froze.
#[derive(Clone, Copy, Debug, Default)]
pub struct Pruned {
    pub removed: u32,
    pub frozen: u32,
}

/// A page without HOT chains to mend or an xmax to freeze, worked out in full beforehand.
pub(super) struct PlainPrune<'a> {
    pub survey: &'a Survey,
    pub freezes: &'a mut [server::Freeze],
    /// Standby snapshots conflict unless they see this transaction's deletes.
    pub newest_deleter: Xid,
}

/// One process's means to prune one heap. `survey` describes the page that it last saw.
pub struct Pruner<'h> {
    pub(super) heap: &'h Heap,
    pub(super) cutoffs: Cutoffs,
    /// The table has no index, so nothing can point to a stub.
    pub(super) free_at_once: bool,
    pub(super) log: XactLog,
    pub(super) freezes: Vec<server::Freeze>,
    pub survey: Box<Survey>,
    hints_are_logged: bool,
}

impl<'h> Pruner<'h> {
    pub fn new(heap: &'h Heap, cutoffs: Cutoffs, has_indexes: bool) -> Self {
        let limit = if compat::FREEZES_WHOLE_PAGES { cutoffs.oldest } else { cutoffs.freeze };
        Self {
            heap,
            cutoffs,
            free_at_once: !has_indexes,
            log: XactLog::new(heap),
            freezes: Vec::new(),
            survey: Survey::new(cutoffs, limit.xid),
            // SAFETY: both are fixed when the server starts.
            hints_are_logged: unsafe { pg_sys::DataChecksumsEnabled() || pg_sys::wal_log_hints },
        }
    }

    pub fn look<Mode>(&mut self, page: &Locked<Mode>) -> &Survey {
        self.log.survey(self.heap, page, &mut self.survey);
        &self.survey
    }

    /// Prunes and freezes the surveyed page as `VACUUM` would, and keeps the survey up to
    /// date. A page that needs neither is left untouched, hint bits included.
    pub fn prune_and_freeze(&mut self, page: &mut Locked<Cleanup>) -> Pruned {
        let found = self.survey.found;
        let frees_stubs = self.free_at_once && server::PRUNING_FREES_STUBS;
        let prunes = self.survey.needs_pruning() || (frees_stubs && !self.survey.stubs.is_empty());
        let freezes = found.must_freeze || self.freezing_is_free(page, prunes);
        if !prunes && !freezes && !found.odd {
            return Pruned::default();
        }
        let is_plain = !(found.odd || found.mends_chains || (freezes && found.has_xmax));
        self.freezes.clear();
        if is_plain && (!freezes || self.plan_freezes(page.page())) {
            return self.prune_plain(page, freezes, frees_stubs);
        }
        // With the hints in place the prune record carries the only image. With nothing to
        // prune, the server decides about freezing by whether its own hints caused one.
        if prunes {
            self.set_hints(page);
        }
        let pruned = server::prune_any(self, page);
        self.look(page);
        pruned
    }

    fn prune_plain(&mut self, page: &mut Locked<Cleanup>, freezes: bool, frees: bool) -> Pruned {
        self.set_hints(page);
        self.set_prune_hint(page);
        let (survey, silent) = (&self.survey, inject::is_on("bug_no_conflict"));
        let pruned =
            Pruned { removed: survey.dead.len() as u32, frozen: self.freezes.len() as u32 };
        let newest_deleter = if silent { Xid::INVALID } else { survey.found.newest_deleter };
        let plan = PlainPrune { survey, freezes: &mut self.freezes, newest_deleter };
        server::prune_plain(self.heap, page, plan, frees);
        self.survey.follow_plain_prune(freezes, frees);
        if cfg!(debug_assertions)
            && !(self.survey.found.has_invisible || self.survey.found.has_xmax)
        {
            // With no transaction still open on the page, a second look must agree.
            let followed = (self.survey.found, self.survey.stubs.len());
            let seen = self.look(page);
            assert_eq!(followed, (seen.found, seen.stubs.len()));
        }
        pruned
    }

    /// From 16 on, `VACUUM` freezes a page early if that makes it all-frozen and it gets a page
    /// image anyway. Doing less would let `relfrozenxid` fall behind.
    fn freezing_is_free(&self, page: &Locked<Cleanup>, prunes: bool) -> bool {
        let (survey, found) = (&self.survey, &self.survey.found);
        let hints = found.unhinted > 0 || self.has_stale_prune_hint(page.page());
        compat::FREEZES_WHOLE_PAGES
            && !found.has_invisible
            && (!survey.freezable.is_empty() || found.has_xmax)
            && (prunes || (hints && self.hints_are_logged))
            && self.heap.needs_wal()
            && gets_image(page)
    }

    /// False if the commit log denies a hint. Freezing would make that row visible for good, so
    /// the page goes to the server's routine, which reports the corruption.
    fn plan_freezes(&mut self, page: Page) -> bool {
        let mut confirmed = Xid::INVALID;
        for &offset in self.survey.freezable.iter() {
            let tuple = surveyed_tuple(page, offset);
            let stamp = tuple.stamp();
            if stamp.xmin != confirmed {
                if matches!(self.log.status(stamp.xmin), Status::Running | Status::Aborted) {
                    return false;
                }
                confirmed = stamp.xmin;
            }
            let infomask = stamp.infomask | self.survey.hint(offset) | XMIN_FROZEN;
            self.freezes.push(server::plain_freeze(offset, infomask, tuple.infomask2()));
        }
        true
    }

    fn has_stale_prune_hint(&self, page: Page) -> bool {
        // While dead tuples stay, the hint is what brings the next reader to prune them.
        let expected = self.survey.found.next_prunable.0;
        !self.survey.needs_pruning()
            && (page.has_flag(PAGE_FULL) || u32_at(page.0, PRUNE_XID_AT) != expected)
    }

    /// Sets the surveyed page's hints, and says whether any was missing. It does not dirty the
    /// page: a hint that is lost does no harm, and a record that follows brings its own image.
    pub fn set_hints(&self, page: &mut Locked<impl Writable>) -> bool {
        let found = &self.survey.found;
        let is_stale = self.has_stale_prune_hint(page.page());
        if found.unhinted > 0 {
            let bytes = page.bytes_mut();
            for offset in 1..=Page(bytes).item_count() as Offset {
                let hint = self.survey.hint(offset);
                if let (true, Some(item)) = (hint != 0, Page(bytes).item(offset)) {
                    let at = item.position() + INFOMASK_AT;
                    let infomask = u16_at(bytes, at) | hint;
                    bytes[at..at + 2].copy_from_slice(&infomask.to_ne_bytes());
                }
            }
        }
        if is_stale {
            self.set_prune_hint(page);
        }
        is_stale || found.unhinted > 0
    }

    fn set_prune_hint(&self, page: &mut Locked<impl Writable>) {
        let header = page.header_mut();
        header.pd_prune_xid = self.survey.found.next_prunable.0.into();
        header.pd_flags &= !PAGE_FULL;
    }

    /// Turns these stubs into unused line pointers. No index may still point to them.
    pub fn free_stubs(&self, page: &mut Locked<impl Writable>, stubs: &[Offset]) {
        let state = |offset: Offset| page.page().item(offset).map(|item| item.state());
        if let Some(offset) = stubs.iter().find(|&&at| state(at) != Some(ItemState::Dead)) {
            let (block, name) = (page.block(), self.heap.name());
            Error::corrupt(format!("item ({block},{offset}) of {name} is no longer dead")).raise();
        }
        let logs = self.heap.needs_wal() && !inject::is_on("bug_missing_wal");
        // SAFETY: the page is locked exclusively, and each offset is one of its line pointers.
        // No tuple moves, so other backends' pins do not matter.
        critical(|| unsafe {
            let pointers = page.header_mut().pd_linp.as_mut_ptr();
            for &offset in stubs {
                pointers.add(usize::from(offset) - 1).write_bytes(0, 1);
            }
            pg_sys::PageTruncateLinePointerArray(page.raw_page());
            page.dirty();
            if logs {
                server::log_freed(self.heap, page, stubs);
            }
        });
    }
}

/// Whether the page's next record will carry an image. The server answers, here and in its own
/// pruning, from a copy of its state that a process refreshes only by logging something. Left at
/// that, each participant's first page would stay unfrozen and hold `relfrozenxid` back.
fn gets_image(page: &Locked<Cleanup>) -> bool {
    let (mut redo, mut writes_images) = (0, false);
    // SAFETY: no record is being built, and the one that is added has no effect at replay.
    // The page whose LSN is read is locked.
    unsafe {
        pg_sys::GetRedoRecPtr();
        pg_sys::GetFullPageWriteInfo(&mut redo, &mut writes_images);
        if pg_sys::fullPageWrites && !writes_images {
            pg_sys::XLogBeginInsert();
            pg_sys::XLogRegisterData((&raw mut redo) as _, size_of_val(&redo) as _);
            pg_sys::XLogInsert(pg_sys::RmgrIds::RM_XLOG_ID as u8, pg_sys::XLOG_NOOP as u8);
        }
        pg_sys::XLogCheckBufferNeedsBackup(page.buffer())
    }
}

pub(super) fn surveyed_tuple(page: Page, offset: Offset) -> Tuple {
    let tuple = page.item(offset).and_then(|item| Tuple::at(page, item).ok());
    tuple.expect("the survey has read this tuple")
}
