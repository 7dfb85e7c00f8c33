//! Reap: frees the dead set's line pointers, now that no index points to them.

use super::board::Step;
use super::free_space::FreeSpace;
use super::leader::Leader;
use super::ledger::Tally;
use super::participant::Participant;
use super::settle::settle;
use crate::model::dead_set::DeadSet;
use crate::model::offsets::Offsets;
use crate::pg::error::{Error, Place};
use crate::pg::map::MapPin;
use crate::pg::prune::Pruner;
use crate::pg::watch::Stop;
use crate::pg::{Reader, inject};
use std::sync::atomic::Ordering::Relaxed;

pub fn lead(leader: &mut Leader) -> Result<(), Stop> {
    let (shared, (stubs, pages), before) = (leader.me.shared, leader.round(), leader.ledger.reaped);
    leader.recruit(pages);
    shared.board.reap_claims.reset(shared.ranges(), leader.lanes());
    let unfinished = leader.run(Step::Reap);
    let freed = leader.ledger.reaped - before;
    if freed == stubs {
        return Ok(());
    }
    // A stub that stays is harmless: the next run finds it again.
    let ledger = &mut *leader.ledger;
    ledger.done_to = unfinished.map_or(ledger.done_to, |block| block.min(ledger.scanned_to));
    if leader.me.is_halted() {
        return Err(leader.watch.stop().unwrap_or(Stop::Deadline));
    }
    Error::internal(format!("{freed} line pointers were freed instead of {stubs}")).raise()
}

pub fn reap_ranges(me: &Participant, dead: DeadSet, tally: &mut Tally) {
    let (heap, job, board) = (me.heap, me.shared.job, me.shared.board);
    let (mut pruner, mut map) = (Pruner::new(heap, job.cutoffs, true), MapPin::new(heap));
    let (mut free_space, mut blocks, mut stubs) =
        (FreeSpace::new(heap), Vec::new(), Offsets::default());
    while tally.unfinished.is_none()
        && let Some(range) = board.reap_claims.claim(me.number)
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
                tally.unfinished = Some(block);
                break;
            }
            let _place = Place(|| format!("While reaping block {block} of {}.", heap.name()));
            // Only the recorded ones: stubs that have appeared since still have index entries.
            dead.page(block).list(&mut stubs);
            map.pin(block);
            let mut page = pin.exclusive();
            pruner.free_stubs(&mut page, &stubs);
            pruner.look(&page);
            settle(heap, &mut page, &pruner, &map, job.hints);
            let bytes = page.free_space();
            drop(page);
            free_space.record(block, bytes);
            tally.reaped += stubs.len() as u64;
            tally.effort.pages += 1;
            board.gauges.reaped.fetch_add(1, Relaxed);
        }
    }
    free_space.publish();
}
