//! Reap: frees the dead set's line pointers, now that no index points to them.
//!
//! Stands in for `lazy_vacuum_heap_rel` and `lazy_vacuum_heap_page`.

use super::free_space::FreeSpace;
use super::update_map::update_map;
use crate::engine::team::participant::Participant;
use crate::engine::team::run::Leader;
use crate::engine::team::step::Step;
use crate::engine::team::totals::StepCounts;
use crate::pg::heap::prune::Pruner;
use crate::pg::heap::reapable::Reapable;
use crate::pg::heap::visibility_map::MapPin;
use crate::pg::process::watch::Stop;
use crate::pg::runtime::error::{Error, Place};
use crate::pg::runtime::inject;
use crate::pg::storage::reader::Reader;
use model::layout::dead_set::DeadSet;
use std::sync::atomic::Ordering::Relaxed;

pub fn lead(leader: &mut Leader, proof: Reapable) -> Result<(), Stop> {
    let (shared, (stubs, pages), before) = (leader.me.shared, leader.round(), leader.totals.reaped);
    leader.recruit(pages);
    shared.control.reap_claims.reset(shared.ranges(), leader.lanes());
    let unfinished =
        leader.run(Step::Reap { proof }, |me, dead, counts| reap_ranges(me, dead, proof, counts));
    let freed = leader.totals.reaped - before;
    if freed == stubs {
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

pub fn reap_ranges(me: &Participant, dead: DeadSet, proof: Reapable, step_counts: &mut StepCounts) {
    let (heap, params, control) = (me.heap, me.shared.params, me.shared.control);
    let (mut pruner, mut map) = (Pruner::new(heap, params.cutoffs), MapPin::new(heap));
    let (mut free_space, mut blocks) = (FreeSpace::new(heap), Vec::new());
    while step_counts.unfinished.is_none()
        && let Some(range) = control.reap_claims.claim(me.number)
    {
        let groups = me.shared.range(range).iter().flat_map(|s| s.group..s.group + s.groups);
        blocks.clear();
        blocks.extend(groups.flat_map(|group| dead.blocks(group)));
        if blocks.is_empty() {
            continue;
        }
        me.check_failsafe();
        for mut pin in Reader::new(heap, &me.ring, &blocks) {
            me.pause();
            let block = pin.block();
            inject::point("reap_page", block);
            if me.is_halted() {
                step_counts.unfinished = Some(block);
                break;
            }
            let _place = Place(|| format!("While reaping block {block} of {}.", heap.name()));
            map.pin(block);
            let (mut page, freed) = pruner.reap(pin.exclusive(), dead, proof);
            update_map(heap, &mut page, &map, params.hints);
            let bytes = page.locked().free_space();
            drop(page);
            free_space.record(block, bytes);
            step_counts.reaped += freed as u64;
            step_counts.effort.pages += 1;
            control.gauges.reaped.fetch_add(1, Relaxed);
        }
    }
    free_space.publish();
}
