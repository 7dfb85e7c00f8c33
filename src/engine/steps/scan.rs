//! Scan: prune, freeze, set map bits, and put the stubs into the dead set.
//!
//! Stands in for `lazy_scan_heap`.

use super::scanner::{Scanner, Work};
use crate::engine::team::participant::Participant;
use crate::engine::team::run::Leader;
use crate::engine::team::step::Step;
use crate::engine::team::totals::StepCounts;
use crate::pg::process::throttle::{Awaiting, nap};
use crate::pg::process::watch::Stop;
use crate::pg::runtime::error::{Code, Error};
use crate::pg::runtime::inject;
use crate::pg::storage::buffer::{Pinned, ReadWrite};
use crate::pg::storage::reader::Reader;
use model::Block;
use model::layout::dead_set::DeadSet;
use model::layout::visibility_map::GROUP_BLOCKS;
use std::time::{Duration, Instant};

/// How often a pinned page is tried, and after how many tries the user hears of it.
const PIN_RETRY: Duration = Duration::from_millis(10);
const PIN_PATIENCE: u32 = 100;

/// Why a round's scan ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scanned {
    Everything,
    UntilFull,
    /// The rest of the time budget is kept for Indexes and Reap, or a page stays pinned.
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
        leader.watch.forget_pin();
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
        let later = me.shared.ranges_after(range).flat_map(|span| span.blocks());
        for mut pin in Reader::before(me.heap, &me.ring, &blocks, later) {
            me.pause();
            let block = pin.block();
            inject::point("scan_page", block);
            let handled = !me.is_halted()
                && (scanner.page(&mut pin, Work::AlsoPruning)
                    || control.deferred.update(|deferred| deferred.push(block))
                    || insist(me, &mut scanner, &mut pin));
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
            if scanner.page(&mut Pinned::read(me.heap, block, &me.ring), Work::Freezing) {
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

/// Tries until the page is done or the run halts.
fn insist(me: &Participant, scanner: &mut Scanner, pin: &mut Pinned<ReadWrite>) -> bool {
    let mut tries = 0;
    while !scanner.page(pin, Work::Freezing) {
        tries += 1;
        if !wait_to_retry(me, pin.block(), tries) {
            return false;
        }
    }
    true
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
