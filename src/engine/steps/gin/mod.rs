//! One GIN index, vacuumed by several participants. `README.md` argues why no TID is missed.
//!
//! The participant that took the index owns the pass. It merges the pending list and lists the entry
//! leaves. Everybody cleans those, and then the posting trees. In the end the owner takes the census.
//!
//! Stands in for `ginbulkdelete` and `ginvacuumcleanup`.

mod census;
mod entries;
mod postings;
mod walker;

use crate::engine::team::participant::Participant;
use crate::engine::team::shared_state::{GinCounts, IndexSlot, SplitGin, Task};
use crate::engine::team::totals::StepCounts;
use crate::pg::heap::reapable::Receipt;
use crate::pg::index::{Backlog, Index, Pass, Stats};
use crate::pg::runtime::error::Error;
use crate::pg::runtime::inject;
use model::layout::dead_set::DeadSet;
use std::sync::atomic::Ordering::Relaxed;
use walker::Walker;

/// A page of the pending list has keys for about so many leaves, which its merge reads one by one.
const LEAVES_PER_PENDING_PAGE: u64 = 128;

pub fn own(
    me: &Participant,
    (index, slot, split): (&Index, &IndexSlot, &SplitGin),
    dead: DeadSet,
    pass: Pass,
    step_counts: &mut StepCounts,
) -> (Option<Stats>, Receipt) {
    let mut walker = Walker::new(me, (index, slot, split), dead);
    if let Some(Backlog::Pending(pages)) = index.backlog(0)
        && pages * LEAVES_PER_PENDING_PAGE >= slot.pages.into()
    {
        me.warm(index);
    }
    let merged = me.metered(|| walker.gin.merge_pending(pass, dead));
    split.counts.set(GinCounts::default());
    split.leaves.reset(walker.leaves);
    split.roots.reset(walker.roots);
    walker.counted.clear();
    entries::begin(&mut walker);
    split.gate.open();
    slot.task.set(Task::Taken);
    me.shared.control.signal.wake_all();

    take_part(&mut walker);
    split.gate.close();
    me.idle_until(|| split.gate.inside() == 0);
    if !split.roots.is_done() {
        Error::internal("a posting tree was left undone").raise();
    }

    inject::point("gin_census", 0);
    let (num_pages, pages_free) = census::of_the_rest(&mut walker);
    walker.post(step_counts);
    let (counts, earlier) = (split.counts.get(), pass.stats.unwrap_or_default());
    walker.gin.record(counts.census, num_pages);
    let unread = u64::from(slot.pages).saturating_sub(counts.pages);
    me.shared.control.gauges.index_pages.fetch_add(unread, Relaxed);
    slot.result.update(|result| {
        (result.pages_read, result.gin_passes) =
            (result.pages_read + counts.pages, result.gin_passes + 1);
    });
    let stats = Stats {
        num_pages,
        tuples_removed: earlier.tuples_removed + counts.removed as f64,
        pages_newly_deleted: earlier.pages_newly_deleted + counts.deleted_pages,
        pages_deleted: earlier.pages_deleted + counts.deleted_pages + merged.freed_pages,
        pages_free,
        estimated_count: true,
        ..earlier
    };
    (Some(stats), merged.finish())
}

/// Joins every pass that somebody else owns. All indexes have been taken by now.
pub fn help(me: &Participant, dead: DeadSet, step_counts: &mut StepCounts) {
    for (slot, index) in me.shared.indexes.iter().zip(&me.indexes) {
        let Some(split) = &slot.gin else { continue };
        me.idle_until(|| slot.task.get() != Task::Opening);
        if split.gate.enter(0).is_some() {
            let mut walker = Walker::new(me, (index, slot, split), dead);
            take_part(&mut walker);
            walker.post(step_counts);
            split.gate.leave();
            me.shared.control.signal.wake_all();
        }
    }
}

fn take_part(walker: &mut Walker) {
    let (me, split) = (walker.me, walker.split);
    while let Some(hand) = split.leaves.deal(walker.leaves, me.shared.participants()) {
        me.check_failsafe();
        entries::clean(walker, &hand);
        split.leaves.finish(&hand);
    }
    me.shared.control.signal.wake_all();
    // Only then are all the roots known.
    me.idle_until(|| split.leaves.is_done());
    while let Some(hand) = split.roots.deal(walker.roots, me.shared.participants()) {
        me.check_failsafe();
        postings::clean(walker, &hand);
        split.roots.finish(&hand);
    }
}
