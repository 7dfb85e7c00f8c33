//! Every change that a vacuum makes to the tuples and line pointers of a heap page.
//!
//! Stands in for `heap_page_prune_and_freeze` on pages with no HOT chain to mend, and for
//! `lazy_vacuum_heap_page`.

use super::VacuumHeap;
use super::reapable::Reapable;
use super::xact_log::XactLog;
use crate::pg::compat;
use crate::pg::compat::prune::{self as server, Pruned, RawPage};
use crate::pg::critical;
use crate::pg::runtime::error::Error;
use crate::pg::storage::buffer::{Cleanup, Locked, Writable};
use model::layout::dead_set::DeadSet;
use model::layout::heap_page::{INFOMASK_AT, XMIN_FROZEN};
use model::layout::offsets::{Offset, Offsets};
use model::layout::page::{
    ItemState, PAGE_ALL_VISIBLE, PAGE_FULL, PRUNE_XID_AT, Page, u16_at, u32_at,
};
use model::layout::xid::{Cutoffs, Xid};
use model::survey::Survey;
use model::survey::findings::{Status, Transactions};
use pgrx::pg_sys;

/// One process's means to prune one heap.
pub struct Pruner<'h> {
    heap: &'h VacuumHeap,
    log: XactLog,
    freezes: Vec<server::Freeze>,
    survey: Box<Survey>,
    reaping: Box<Offsets>,
    hints_are_logged: bool,
}

/// A locked page with its survey, which each change keeps up to date. It is the only way to change
/// a heap page, so a survey cannot outlast its lock or be applied to another page.
pub struct Surveyed<'p, 'h, Mode> {
    page: Locked<'p, Mode>,
    pruner: &'p mut Pruner<'h>,
}

impl<'h> Pruner<'h> {
    pub fn new(heap: &'h VacuumHeap, cutoffs: Cutoffs) -> Self {
        let limit = if compat::FREEZES_WHOLE_PAGES { cutoffs.oldest } else { cutoffs.freeze };
        Self {
            heap,
            log: XactLog::new(heap),
            freezes: Vec::new(),
            reaping: Box::default(),
            survey: Survey::new(cutoffs, limit.xid),
            // SAFETY: both are fixed when the server starts.
            hints_are_logged: unsafe { pg_sys::DataChecksumsEnabled() || pg_sys::wal_log_hints },
        }
    }

    pub fn survey<'p, Mode>(&'p mut self, page: Locked<'p, Mode>) -> Surveyed<'p, 'h, Mode> {
        let mut surveyed = Surveyed { page, pruner: self };
        surveyed.look();
        surveyed
    }

    /// What was on the last page when its lock went, for counting.
    pub fn last_survey(&self) -> &Survey {
        &self.survey
    }
}

impl<'p, Mode> Surveyed<'p, '_, Mode> {
    pub fn locked(&self) -> &Locked<'p, Mode> {
        &self.page
    }

    pub fn survey(&self) -> &Survey {
        &self.pruner.survey
    }

    fn look(&mut self) {
        let Pruner { heap, log, survey, .. } = self.pruner;
        log.survey(heap, &self.page, survey);
    }
}

impl Surveyed<'_, '_, Cleanup> {
    /// Prunes and freezes the page as `VACUUM` would. In a table with no index, nothing can point to
    /// a stub, so those are freed too. A page that needs nothing is untouched, hint bits included.
    pub fn prune_and_freeze(&mut self) -> Pruned {
        let (heap, free_at_once) = (self.pruner.heap, self.pruner.heap.indexes.is_empty());
        let pruned = self.prune(free_at_once && server::PRUNING_FREES_STUBS);
        if free_at_once && !self.survey().stubs.is_empty() {
            free_stubs(heap, &mut self.page, &self.pruner.survey.stubs);
            self.look();
        }
        pruned
    }

    /// Whether the page's dead tuples may lose their index entries before they are pruned. Each must
    /// be the whole of its chain, or the entry may lead to a live version.
    pub fn may_postpone(&self) -> bool {
        let found = &self.survey().found;
        !self.survey().dead.is_empty()
            && !found.mends_chains
            && !found.odd
            && !self.page.page().has_flag(PAGE_ALL_VISIBLE)
    }

    fn prune(&mut self, frees_stubs: bool) -> Pruned {
        let (survey, found) = (self.survey(), self.survey().found);
        let prunes = survey.needs_pruning() || (frees_stubs && !survey.stubs.is_empty());
        let freezes = found.must_freeze || self.freezing_is_free(prunes);
        if !prunes && !freezes && !found.odd {
            return Pruned::default();
        }
        let is_plain = !(found.odd || found.mends_chains || (freezes && found.has_xmax));
        self.pruner.freezes.clear();
        if is_plain && (!freezes || self.plan_freezes()) {
            return self.prune_plain(freezes, frees_stubs);
        }
        // With checksums on, a hint that the server's routine sets goes through
        // `MarkBufferDirtyHint`, which logs a page image of its own before the prune record. Setting
        // the hints here saves that record. A page with nothing to prune keeps them unset, because
        // `heap_page_prune_and_freeze` freezes early only if setting them has caused an image.
        if prunes {
            self.set_hints();
        }
        self.prune_any(frees_stubs)
    }

    fn prune_any(&mut self, frees_stubs: bool) -> Pruned {
        let (page, Pruner { heap, log, survey, .. }) = (&self.page, &mut *self.pruner);
        let look = |survey: &mut Survey| log.survey(heap, page, survey);
        // SAFETY: we hold the cleanup lock, and no reference into the page.
        let pruned = unsafe { server::prune_any(raw(heap, page), survey, look, frees_stubs) };
        let pruned = pruned.unwrap_or_else(|| {
            let (block, name) = (page.block(), heap.name());
            let message = format!("block {block} of {name} has a dead tuple outside any HOT chain");
            Error::corrupt(message).raise()
        });
        self.look();
        pruned
    }

    fn prune_plain(&mut self, freezes: bool, frees: bool) -> Pruned {
        self.set_hints();
        self.set_prune_hint();
        let Pruner { heap, survey, freezes: plans, .. } = self.pruner;
        let pruned = Pruned { removed: survey.dead.len() as u32, frozen: plans.len() as u32 };
        // SAFETY: both were made under the cleanup lock that we hold.
        unsafe { server::prune_plain(raw(heap, &self.page), survey, plans, frees) };
        survey.follow_plain_prune(freezes, frees);
        if cfg!(debug_assertions) && !(survey.found.has_invisible || survey.found.has_xmax) {
            // With no transaction still open on the page, a second look must agree.
            let followed = (survey.found, survey.stubs.len());
            self.look();
            assert_eq!(followed, (self.survey().found, self.survey().stubs.len()));
        }
        pruned
    }

    /// From 16 on, `VACUUM` freezes a page early if that makes it all-frozen and it gets a page
    /// image anyway. Doing less would let `relfrozenxid` fall behind.
    fn freezing_is_free(&self, prunes: bool) -> bool {
        let (survey, found) = (self.survey(), &self.survey().found);
        let hints = found.unhinted > 0 || self.has_stale_prune_hint();
        compat::FREEZES_WHOLE_PAGES
            && !found.has_invisible
            && (!survey.freezable.is_empty() || found.has_xmax)
            && (prunes || (hints && self.pruner.hints_are_logged))
            && self.pruner.heap.needs_wal()
            && gets_image(&self.page)
    }

    /// False if the commit log denies a hint. Freezing would make that row visible for good, so
    /// the page goes to the server's routine, which reports the corruption.
    fn plan_freezes(&mut self) -> bool {
        let Pruner { log, survey, freezes, .. } = self.pruner;
        let (page, mut confirmed) = (self.page.page(), Xid::INVALID);
        for &offset in survey.freezable.iter() {
            let tuple = server::surveyed_tuple(page, offset);
            let xact = tuple.xact_fields();
            if xact.xmin != confirmed {
                if matches!(log.status(xact.xmin), Status::Running | Status::Aborted) {
                    return false;
                }
                confirmed = xact.xmin;
            }
            let infomask = xact.infomask | survey.hint(offset) | XMIN_FROZEN;
            freezes.push(server::plain_freeze(offset, infomask, tuple.infomask2()));
        }
        true
    }
}

impl<'p, Mode: Writable> Surveyed<'p, '_, Mode> {
    pub(super) fn locked_mut(&mut self) -> &mut Locked<'p, Mode> {
        &mut self.page
    }

    /// Frees the page's items that are in the set, and says how many those are and how many it
    /// passed over because they are still to be pruned. Stubs that have appeared since the scan
    /// still have index entries, and stay.
    pub fn reap(&mut self, dead: DeadSet, proof: Reapable) -> (usize, usize) {
        let Pruner { heap, survey, reaping, .. } = self.pruner;
        assert!(proof.covers(heap, dead), "the indexes were not vacuumed for these items");
        let noted = dead.page(self.page.block());
        noted.list(reaping);
        let count = reaping.len();
        if !survey.dead.is_empty() {
            reaping.retain(|offset| survey.dead.binary_search(&offset).is_err());
        }
        if !reaping.is_empty() {
            free_stubs(heap, &mut self.page, reaping);
            survey.stubs.retain(|offset| !noted.contains(offset));
        }
        (reaping.len(), count - reaping.len())
    }

    /// Sets the hints that are missing, and then has the page written.
    pub fn save_hints(&mut self) {
        if self.set_hints() {
            self.page.dirty_for_hints();
        }
    }

    /// Says whether any hint was missing. It does not dirty the page: a hint that is lost does no
    /// harm, and a record that follows brings its own image.
    pub(super) fn set_hints(&mut self) -> bool {
        let (is_stale, survey) = (self.has_stale_prune_hint(), &self.pruner.survey);
        let is_unhinted = survey.found.unhinted > 0;
        if is_unhinted {
            let bytes = self.page.bytes_mut();
            for offset in 1..=Page(bytes).item_count() as Offset {
                let hint = survey.hint(offset);
                if let (true, Some(item)) = (hint != 0, Page(bytes).item(offset)) {
                    let at = item.position() + INFOMASK_AT;
                    let infomask = u16_at(bytes, at) | hint;
                    bytes[at..at + 2].copy_from_slice(&infomask.to_ne_bytes());
                }
            }
        }
        if is_stale {
            self.set_prune_hint();
        }
        is_stale || is_unhinted
    }

    fn has_stale_prune_hint(&self) -> bool {
        // While dead tuples stay, the hint is what brings the next reader to prune them.
        let (page, expected) = (self.page.page(), self.survey().found.next_prunable.0);
        !self.survey().needs_pruning()
            && (page.has_flag(PAGE_FULL) || u32_at(page.0, PRUNE_XID_AT) != expected)
    }

    fn set_prune_hint(&mut self) {
        let header = self.page.header_mut();
        header.pd_prune_xid = self.pruner.survey.found.next_prunable.0.into();
        header.pd_flags &= !PAGE_FULL;
    }
}

fn raw(heap: &VacuumHeap, page: &Locked<impl Writable>) -> RawPage {
    let (buffer, block, bytes) = (page.buffer(), page.block(), page.raw_page().cast());
    RawPage { heap: heap.raw(), buffer, block, bytes, needs_wal: heap.needs_wal() }
}

/// Turns these stubs into unused line pointers. No index may still point to them.
fn free_stubs(heap: &VacuumHeap, page: &mut Locked<impl Writable>, stubs: &[Offset]) {
    let state = |offset: Offset| page.page().item(offset).map(|item| item.state());
    if let Some(offset) = stubs.iter().find(|&&at| state(at) != Some(ItemState::Dead)) {
        let (block, name) = (page.block(), heap.name());
        Error::corrupt(format!("item ({block},{offset}) of {name} is no longer dead")).raise();
    }
    // SAFETY: the page is locked exclusively, and each offset is one of its line pointers.
    // No tuple moves, so other backends' pins do not matter.
    critical(|| unsafe {
        let pointers = page.header_mut().pd_linp.as_mut_ptr();
        for &offset in stubs {
            pointers.add(usize::from(offset) - 1).write_bytes(0, 1);
        }
        pg_sys::PageTruncateLinePointerArray(page.raw_page());
        page.dirty();
        if heap.needs_wal() {
            server::log_freed(raw(heap, page), stubs);
        }
    });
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
