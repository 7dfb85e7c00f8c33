//! What Scan does to one page.
//!
//! Stands in for `lazy_scan_new_or_empty`, `lazy_scan_prune` and `lazy_scan_noprune`.

use super::free_space::FreeSpace;
use super::update_map::update_map;
use crate::engine::options::Hints;
use crate::engine::team::participant::Participant;
use crate::engine::team::totals::{ScanCounts, StepCounts};
use crate::pg::heap::prune::Pruner;
use crate::pg::heap::visibility_map::MapPin;
use crate::pg::runtime::error::Place;
use crate::pg::storage::buffer::{Cleanup, Locked, Pinned, ReadWrite, Shared};
use model::Block;
use model::layout::dead_set::{DeadSet, Writer};
use model::layout::page::{HEADER_SIZE, PAGE_SIZE};
use std::sync::atomic::Ordering::Relaxed;

pub struct Scanner<'a> {
    me: &'a Participant<'a>,
    pruner: Pruner<'a>,
    map: MapPin<'a>,
    free_space: FreeSpace<'a>,
    /// `None` when no index will ask for the stubs.
    writer: Option<Writer<'a>>,
    scan_counts: ScanCounts,
    postpones_after: Option<u64>,
    /// Whether the last page was left for Reap to prune.
    is_postponed: bool,
}

impl<'a> Scanner<'a> {
    pub fn new(me: &'a Participant) -> Self {
        Self {
            me,
            pruner: Pruner::new(me.heap, me.shared.params.cutoffs),
            map: MapPin::new(me.heap),
            free_space: FreeSpace::new(me.heap),
            writer: None,
            scan_counts: ScanCounts::default(),
            postpones_after: me.shared.control.postpones_after.get(),
            is_postponed: false,
        }
    }

    /// Makes room for the stubs of `pages` more pages. False if the dead set is full.
    pub fn reserve(&mut self, dead: DeadSet<'a>, pages: u32) -> bool {
        self.writer.take().into_iter().for_each(Writer::finish);
        if self.me.check_failsafe() || !self.me.shared.params.collects {
            return true;
        }
        self.writer = dead.writer(pages);
        self.writer.is_some()
    }

    pub fn finish(mut self, step_counts: &mut StepCounts) {
        self.writer.take().into_iter().for_each(Writer::finish);
        self.free_space.publish();
        step_counts.effort.pages = (self.scan_counts.pages + self.scan_counts.eager_pages).into();
        step_counts.scan_counts = self.scan_counts;
    }

    /// False if somebody else has the page pinned, and it has what `waits_for` names. Nothing is
    /// counted then.
    pub fn page(&mut self, pin: &mut Pinned<ReadWrite>, waits_for: Work) -> bool {
        let is_done = self.visit(pin, waits_for);
        if is_done {
            self.count(pin.block());
        }
        is_done
    }

    /// For a page that the plan skips, and whose rows are counted with the skipped ones. True if it
    /// is all-frozen afterwards.
    pub fn freeze(&mut self, pin: &mut Pinned<ReadWrite>) -> bool {
        self.scan_counts.eager_pages += 1;
        self.visit(pin, Work::Freezing) && self.pruner.last_survey().all_frozen()
    }

    fn visit(&mut self, pin: &mut Pinned<ReadWrite>, waits_for: Work) -> bool {
        self.is_postponed = false;
        let (block, heap) = (pin.block(), self.me.heap);
        let _place = Place(|| format!("While scanning block {block} of {}.", heap.name()));
        self.map.pin(block);
        let space = pin.try_cleanup().map(|page| Some(self.clean(page)));
        let Some(space) = space.unwrap_or_else(|| self.observe(pin.share(), waits_for)) else {
            return false;
        };
        match space {
            // Somebody may be about to use the page, and has then recorded it already.
            Space::Unused if heap.recorded_free_space(block) > 0 => {}
            Space::Unused => self.free_space.record(block, PAGE_SIZE - HEADER_SIZE),
            Space::Free(_) if self.has_collected() && self.me.shared.params.reap_is_certain => {}
            Space::Free(bytes) => self.free_space.record(block, bytes),
        }
        true
    }

    /// Whether the last page has stubs in the dead set.
    pub fn has_collected(&self) -> bool {
        self.is_postponed || (self.writer.is_some() && !self.pruner.last_survey().stubs.is_empty())
    }

    fn clean(&mut self, page: Locked<Cleanup>) -> Space {
        let control = self.me.shared.control;
        let postpones = self.writer.is_some()
            && self.postpones_after.is_some_and(|n| control.gauges.stub_pages.load(Relaxed) >= n)
            && control.has_room_to_postpone.load(Relaxed);
        let (mut page, scan_counts) = (self.pruner.survey(page), &mut self.scan_counts);
        scan_counts.has_roamed |= page.survey().found.has_roamed;
        scan_counts.tuples += u64::from(page.survey().found.tuples);
        scan_counts.tuple_bytes += page.locked().page().tuple_bytes() as u64;
        if page.locked().page().is_new() {
            return Space::Unused;
        }
        if postpones && page.may_postpone() {
            self.is_postponed = true;
            let found = page.survey().found;
            // By the time of Reap, these may have been copied to a page that nobody reads again.
            scan_counts.hold(found.roaming);
            scan_counts.postponed_deleter =
                scan_counts.postponed_deleter.newer(found.newest_deleter);
            control.gauges.postponed_pages.fetch_add(1, Relaxed);
            update_map(self.me.heap, &mut page, &self.map, Hints::WhenDirty);
            return Space::Free(page.locked().free_space());
        }
        if self.me.indexes.is_empty() {
            scan_counts.freed += u64::from(page.survey().forecast(page.locked().page()).stubs);
        }
        let pruned = page.prune_and_freeze();
        scan_counts.removed += u64::from(pruned.removed);
        scan_counts.frozen += u64::from(pruned.frozen);
        update_map(self.me.heap, &mut page, &self.map, self.me.shared.params.hints);
        Space::Free(page.locked().free_space())
    }

    /// Without the cleanup lock the page can only be counted, and its stubs collected.
    fn observe(&mut self, page: Locked<Shared>, waits_for: Work) -> Option<Space> {
        let (params, surveyed) = (self.me.shared.params, self.pruner.survey(page));
        let (found, page) = (surveyed.survey().found, surveyed.locked());
        // These can leave the page while we wait for it.
        self.scan_counts.hold(found.roaming);
        self.scan_counts.has_roamed |= found.has_roamed;
        let too_old =
            [found.horizon, found.dead_horizon].map(|ids| ids.precedes(params.cutoffs.freeze));
        let is_prunable = waits_for == Work::AlsoPruning && !surveyed.survey().dead.is_empty();
        if is_prunable || (params.aggressive && too_old.contains(&true)) {
            return None;
        }
        Some(if page.page().is_new() { Space::Unused } else { Space::Free(page.free_space()) })
    }

    /// Counts what stays on the page that was surveyed last.
    fn count(&mut self, block: Block) {
        let (survey, scan_counts) = (self.pruner.last_survey(), &mut self.scan_counts);
        let postponed: &[_] = if self.is_postponed { &survey.dead } else { &[] };
        let (found, stubs) = (&survey.found, (survey.stubs.len() + postponed.len()) as u32);
        let tuples = found.tuples - postponed.len() as u32;
        let gauges = &self.me.shared.control.gauges;
        gauges.scanned.fetch_add(1, Relaxed);
        scan_counts.pages += 1;
        scan_counts.live += u64::from(found.live);
        scan_counts.recently_dead += u64::from(found.recently_dead);
        scan_counts.missed += (survey.dead.len() - postponed.len()) as u64;
        scan_counts.postponed_pages += u64::from(self.is_postponed);
        for ids in [found.horizon, found.dead_horizon] {
            match self.is_postponed {
                true => scan_counts.include_postponed(ids),
                false => scan_counts.include(ids),
            }
        }
        if tuples > 0 {
            scan_counts.occupied_end = scan_counts.occupied_end.max(block + 1);
        }
        if stubs > 0 {
            scan_counts.stubs += u64::from(stubs);
            scan_counts.stub_pages += 1;
            scan_counts.stub_only_pages += u64::from(tuples == 0);
            scan_counts.fullest_page = scan_counts.fullest_page.max(stubs);
            if let Some(writer) = &mut self.writer {
                writer.add(block, &survey.stubs);
                writer.add(block, postponed);
                gauges.stubs.fetch_add(stubs.into(), Relaxed);
                gauges.stub_pages.fetch_add(1, Relaxed);
            }
        }
    }
}

/// What makes a pinned page worth another try.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Work {
    /// That which an aggressive run must do.
    Freezing,
    /// Once for each page. The pin may be that of our own worker, which is writing the page out.
    AlsoPruning,
}

enum Space {
    /// A zero page, which stays so: marking it would need WAL for nothing.
    Unused,
    Free(usize),
}
