//! Reap: frees the dead set's line pointers, now that no index points to them. It first prunes the
//! pages that Scan has left to it.
//!
//! Stands in for `lazy_vacuum_heap_rel` and `lazy_vacuum_heap_page`.

use super::free_space::FreeSpace;
use super::update_map::update_map;
use crate::engine::team::participant::Participant;
use crate::engine::team::run::Leader;
use crate::engine::team::step::Step;
use crate::engine::team::totals::StepCounts;
use crate::pg::heap::prune::{Pruner, Surveyed};
use crate::pg::heap::reapable::Reapable;
use crate::pg::heap::visibility_map::MapPin;
use crate::pg::process::throttle::{Awaiting, nap};
use crate::pg::process::watch::Stop;
use crate::pg::runtime::error::{Error, Place};
use crate::pg::runtime::inject;
use crate::pg::storage::buffer::Writable;
use crate::pg::storage::reader::Reader;
use model::layout::dead_set::DeadSet;
use model::team::ranges::Span;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

/// A page that stays unpruned has lost its index entries, so the next run's search falls short. It is
/// worth outwaiting a process that is only writing the page out, but not a cursor.
const PIN_TRIES: u32 = 5;
const PIN_RETRY: Duration = Duration::from_millis(2);

pub fn lead(leader: &mut Leader, proof: Reapable) -> Result<(), Stop> {
    let (shared, (stubs, pages)) = (leader.me.shared, leader.round());
    let (reaped, unpruned) = (leader.totals.reaped, leader.totals.unpruned);
    leader.recruit(pages);
    shared.control.reap_claims.reset(shared.ranges(), leader.lanes());
    let prunes = leader.totals.scan_counts.postponed_horizon.is_some();
    let unfinished = leader.run(Step::Reap { proof, prunes }, |me, dead, counts| {
        reap_ranges(me, dead, (proof, prunes), counts)
    });
    let (freed, passed) = (leader.totals.reaped - reaped, leader.totals.unpruned - unpruned);
    if freed + if prunes { passed } else { 0 } == stubs {
        // Reap has counted the IDs that stay on every one of those pages.
        leader.totals.scan_counts.postponed_horizon = None;
        return Ok(());
    }
    // A stub that stays is harmless: the next run finds it again.
    let totals = &mut *leader.totals;
    totals.done_to = unfinished.map_or(totals.done_to, |block| block.min(totals.scanned_to));
    if leader.me.is_halted() {
        return Err(leader.watch.stop().unwrap_or(Stop::Deadline));
    }
    Error::internal(format!("{freed} line pointers were freed instead of {stubs}")).raise()
}

/// With `prunes`, Scan has left pages unpruned.
pub fn reap_ranges(
    me: &Participant,
    dead: DeadSet,
    (proof, prunes): (Reapable, bool),
    step_counts: &mut StepCounts,
) {
    let (heap, params, control) = (me.heap, me.shared.params, me.shared.control);
    let (mut pruner, mut map) = (Pruner::new(heap, params.cutoffs), MapPin::new(heap));
    let (mut free_space, mut blocks) = (FreeSpace::new(heap), Vec::new());
    while step_counts.unfinished.is_none()
        && let Some(range) = control.reap_claims.claim(me.number)
    {
        let with_stubs =
            |span: &Span| (span.group..span.group + span.groups).flat_map(|it| dead.blocks(it));
        blocks.clear();
        blocks.extend(me.shared.range(range).iter().flat_map(with_stubs));
        if blocks.is_empty() {
            continue;
        }
        me.check_failsafe();
        let later = me.shared.ranges_after(range).flat_map(with_stubs);
        for mut pin in Reader::before(heap, &me.ring, &blocks, later) {
            me.pause();
            let block = pin.block();
            inject::point("reap_page", block);
            if me.is_halted() {
                step_counts.unfinished = Some(block);
                break;
            }
            let _place = Place(|| format!("While reaping block {block} of {}.", heap.name()));
            map.pin(block);
            let pruned = (0..if prunes { PIN_TRIES } else { 0 }).find_map(|tries| {
                if tries > 0 {
                    inject::point("reap_pinned", block);
                    nap(PIN_RETRY, Awaiting::BufferPin);
                }
                let mut page = pruner.survey(pin.try_cleanup()?);
                let pruned = page.prune_and_freeze();
                step_counts.scan_counts.removed += u64::from(pruned.removed);
                step_counts.scan_counts.frozen += u64::from(pruned.frozen);
                Some(free(me, page, &map, (dead, proof), step_counts))
            });
            let bytes = pruned.unwrap_or_else(|| {
                free(me, pruner.survey(pin.exclusive()), &map, (dead, proof), step_counts)
            });
            free_space.record(block, bytes);
            step_counts.effort.pages += 1;
            control.gauges.reaped.fetch_add(1, Relaxed);
        }
    }
    free_space.publish();
}

/// Returns the page's free space.
fn free(
    me: &Participant,
    mut page: Surveyed<impl Writable>,
    map: &MapPin,
    (dead, proof): (DeadSet, Reapable),
    step_counts: &mut StepCounts,
) -> usize {
    let (freed, unpruned) = page.reap(dead, proof);
    step_counts.reaped += freed as u64;
    step_counts.unpruned += unpruned as u64;
    step_counts.scan_counts.include(page.survey().found.horizon);
    step_counts.scan_counts.include(page.survey().found.dead_horizon);
    update_map(me.heap, &mut page, map, me.shared.params.hints);
    page.locked().free_space()
}
