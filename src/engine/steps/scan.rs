//! Scan: prune, freeze, set map bits, and put the stubs into the dead set.
//!
//! Stands in for `lazy_scan_heap`, `lazy_scan_new_or_empty`, `lazy_scan_prune` and
//! `lazy_scan_noprune`.

use super::free_space::FreeSpace;
use super::update_map::update_map;
use crate::engine::team::participant::Participant;
use crate::engine::team::run::Leader;
use crate::engine::team::step::Step;
use crate::engine::team::totals::{ScanCounts, StepCounts};
use crate::pg::heap::prune::Pruner;
use crate::pg::heap::visibility_map::MapPin;
use crate::pg::process::throttle::{Awaiting, nap};
use crate::pg::process::watch::Stop;
use crate::pg::runtime::error::{Code, Error, Place};
use crate::pg::runtime::inject;
use crate::pg::storage::buffer::{Cleanup, Locked, Pinned, ReadWrite, Shared};
use crate::pg::storage::reader::Reader;
use model::Block;
use model::layout::dead_set::{DeadSet, Writer};
use model::layout::page::{HEADER_SIZE, PAGE_SIZE};
use model::layout::visibility_map::GROUP_BLOCKS;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

/// How often a pinned page is tried, and after how many tries the user hears of it.
const PIN_RETRY: Duration = Duration::from_millis(10);
const PIN_PATIENCE: u32 = 100;

/// Why a round's scan ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scanned {
    Everything,
    UntilFull,
    /// The rest of the time budget is kept for Indexes and Reap.
    UntilLate,
}

pub fn lead(leader: &mut Leader) -> Scanned {
    let shared = leader.me.shared;
    if leader.totals.steps[Step::Scan.number()].participants.is_empty() {
        leader.recruit(leader.plan.reads.to_scan.into());
        shared.control.scan_claims.reset(shared.ranges(), leader.lanes());
    }
    let scanned = loop {
        let mut unfinished = leader.run(Step::Scan, scan_ranges);
        let unclaimed = shared.control.scan_claims.first_unclaimed();
        unfinished = unfinished.or(unclaimed.and_then(|n| shared.range(n)[0].blocks().next()));
        if !shared.control.deferred.get().blocks().is_empty() {
            let (started, waits) = (Instant::now(), unfinished.is_none());
            leader.me.account(|step_counts| {
                scan_deferred(&leader.me, leader.dead.set(), waits, step_counts)
            });
            leader.collect(Step::Scan, started);
        }
        let deferred = shared.control.deferred.get().lowest();
        let next = unfinished.into_iter().chain(deferred).min();
        leader.totals.scanned_to = next.unwrap_or(leader.plan.blocks.end);
        leader.totals.pinned_block = deferred;
        match next {
            None => break Scanned::Everything,
            Some(_) if leader.me.is_halted() => break Scanned::UntilLate,
            Some(_) if !leader.dead.grow() => break Scanned::UntilFull,
            Some(_) => {}
        }
    };
    inject::point("scan_done", leader.totals.index_rounds + 1);
    let (found, planned) = (leader.totals.scan_counts.pages, leader.plan.reads.to_scan);
    if scanned == Scanned::Everything && found != planned {
        Error::internal(format!("the scan read {found} pages instead of {planned}")).raise();
    }
    if scanned == Scanned::UntilLate {
        leader.totals.stop = Some(leader.watch.stop().unwrap_or(Stop::Deadline));
    }
    scanned
}

pub fn scan_ranges(me: &Participant, dead: DeadSet, step_counts: &mut StepCounts) {
    let (control, mut scanner, mut blocks) = (me.shared.control, Scanner::new(me), Vec::new());
    // Room is reserved before a range is claimed, so a claimed range can always be finished.
    while !me.is_halted() && scanner.reserve(dead, me.shared.params.range_pages) {
        let Some(range) = control.scan_claims.claim(me.number) else { break };
        blocks.clear();
        blocks.extend(me.shared.range(range).iter().flat_map(|span| span.blocks()));
        for mut pin in Reader::new(me.heap, &me.ring, &blocks) {
            me.pause();
            let block = pin.block();
            inject::point("scan_page", block);
            let handled = !me.is_halted()
                && (scanner.page(&mut pin)
                    || control.deferred.update(|deferred| deferred.push(block))
                    || scanner.insist(&mut pin));
            if !handled {
                step_counts.unfinished = Some(block);
                break;
            }
            if scanner.has_collected() {
                me.keep(me.heap, pin);
            }
        }
    }
    scanner.finish(step_counts);
}

/// The leader comes back to the pages that were pinned: once, or until they are done if it
/// `waits`. It tries them in turn, so that one that stays pinned holds up no other.
fn scan_deferred(me: &Participant, dead: DeadSet, waits: bool, step_counts: &mut StepCounts) {
    let (deferred, mut scanner) = (&me.shared.control.deferred, Scanner::new(me));
    let (mut awaited, mut tries) = (None, 0);
    'tries: loop {
        for &block in deferred.get().blocks() {
            // The page's group may be in the set already, and is then written anew.
            if !scanner.reserve(dead, GROUP_BLOCKS) {
                break 'tries;
            }
            if scanner.page(&mut Pinned::read(me.heap, block, &me.ring)) {
                deferred.update(|deferred| deferred.remove(block));
            }
        }
        let Some(block) = deferred.get().lowest().filter(|_| waits) else { break };
        tries = if awaited.replace(block) == Some(block) { tries + 1 } else { 1 };
        if !wait_to_retry(me, block, tries) {
            break;
        }
    }
    scanner.finish(step_counts);
}

/// False if the run has halted. A blocking wait for the pin could not keep to a deadline.
fn wait_to_retry(me: &Participant, block: Block, tries: u32) -> bool {
    nap(PIN_RETRY, Awaiting::BufferPin);
    me.pause();
    if me.is_halted() {
        return false;
    }
    if tries == PIN_PATIENCE {
        Error::new(
            Code::ERRCODE_OBJECT_IN_USE,
            format!("waiting to freeze block {block} of {}, which is pinned", me.heap.name()),
            "Look for an open cursor or a stalled query on the table.",
        )
        .notice();
    }
    true
}

struct Scanner<'a> {
    me: &'a Participant<'a>,
    pruner: Pruner<'a>,
    map: MapPin<'a>,
    free_space: FreeSpace<'a>,
    /// `None` when no index will ask for the stubs.
    writer: Option<Writer<'a>>,
    scan_counts: ScanCounts,
}

impl<'a> Scanner<'a> {
    fn new(me: &'a Participant) -> Self {
        Self {
            me,
            pruner: Pruner::new(me.heap, me.shared.params.cutoffs),
            map: MapPin::new(me.heap),
            free_space: FreeSpace::new(me.heap),
            writer: None,
            scan_counts: ScanCounts::default(),
        }
    }

    /// Makes room for the stubs of `pages` more pages. False if the dead set is full.
    fn reserve(&mut self, dead: DeadSet<'a>, pages: u32) -> bool {
        self.writer.take().into_iter().for_each(Writer::finish);
        if self.me.check_failsafe() || !self.me.shared.params.collects {
            return true;
        }
        self.writer = dead.writer(pages);
        self.writer.is_some()
    }

    fn finish(mut self, step_counts: &mut StepCounts) {
        self.writer.take().into_iter().for_each(Writer::finish);
        self.free_space.publish();
        step_counts.effort.pages = self.scan_counts.pages.into();
        step_counts.scan_counts = self.scan_counts;
    }

    /// Tries until the page is done or the run halts.
    fn insist(&mut self, pin: &mut Pinned<ReadWrite>) -> bool {
        let mut tries = 0;
        while !self.page(pin) {
            tries += 1;
            if !wait_to_retry(self.me, pin.block(), tries) {
                return false;
            }
        }
        true
    }

    /// False if the page must be frozen and somebody else has it pinned. Nothing is counted then.
    fn page(&mut self, pin: &mut Pinned<ReadWrite>) -> bool {
        let (block, heap) = (pin.block(), self.me.heap);
        let _place = Place(|| format!("While scanning block {block} of {}.", heap.name()));
        self.map.pin(block);
        let space = pin.try_cleanup().map(|page| Some(self.clean(page)));
        let Some(space) = space.unwrap_or_else(|| self.observe(pin.share())) else { return false };
        match space {
            // Somebody may be about to use the page, and has then recorded it already.
            Space::Unused if heap.recorded_free_space(block) > 0 => {}
            Space::Unused => self.free_space.record(block, PAGE_SIZE - HEADER_SIZE),
            Space::Free(_) if self.has_collected() && self.me.shared.params.reap_is_certain => {}
            Space::Free(bytes) => self.free_space.record(block, bytes),
        }
        self.count(block);
        true
    }

    /// Whether the last page has stubs in the dead set.
    fn has_collected(&self) -> bool {
        self.writer.is_some() && !self.pruner.last_survey().stubs.is_empty()
    }

    fn clean(&mut self, page: Locked<Cleanup>) -> Space {
        let (mut page, scan_counts) = (self.pruner.survey(page), &mut self.scan_counts);
        scan_counts.tuples += u64::from(page.survey().found.tuples);
        scan_counts.tuple_bytes += page.locked().page().tuple_bytes() as u64;
        if page.locked().page().is_new() {
            return Space::Unused;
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
    fn observe(&mut self, page: Locked<Shared>) -> Option<Space> {
        let (params, surveyed) = (self.me.shared.params, self.pruner.survey(page));
        let (found, page) = (surveyed.survey().found, surveyed.locked());
        let too_old =
            [found.horizon, found.dead_horizon].map(|ids| ids.precedes(params.cutoffs.freeze));
        if params.aggressive && too_old.contains(&true) {
            return None;
        }
        Some(if page.page().is_new() { Space::Unused } else { Space::Free(page.free_space()) })
    }

    /// Counts what stays on the page that was surveyed last.
    fn count(&mut self, block: Block) {
        let (survey, scan_counts) = (self.pruner.last_survey(), &mut self.scan_counts);
        let (found, stubs) = (&survey.found, survey.stubs.len() as u32);
        let gauges = &self.me.shared.control.gauges;
        gauges.scanned.fetch_add(1, Relaxed);
        scan_counts.pages += 1;
        scan_counts.live += u64::from(found.live);
        scan_counts.recently_dead += u64::from(found.recently_dead);
        scan_counts.missed += survey.dead.len() as u64;
        scan_counts.include(found.horizon);
        scan_counts.include(found.dead_horizon);
        if found.tuples > 0 {
            scan_counts.occupied_end = scan_counts.occupied_end.max(block + 1);
        }
        if stubs > 0 {
            scan_counts.stubs += u64::from(stubs);
            scan_counts.stub_pages += 1;
            scan_counts.stub_only_pages += u64::from(found.tuples == 0);
            scan_counts.fullest_page = scan_counts.fullest_page.max(stubs);
            if let Some(writer) = &mut self.writer {
                writer.add(block, &survey.stubs);
                gauges.stubs.fetch_add(stubs.into(), Relaxed);
                gauges.stub_pages.fetch_add(1, Relaxed);
            }
        }
    }
}

enum Space {
    /// A zero page, which stays so: marking it would need WAL for nothing.
    Unused,
    Free(usize),
}
