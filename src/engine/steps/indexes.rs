//! Indexes: one participant takes each index, largest first. The rest help with large B-trees,
//! and with GIN.
//!
//! Stands in for `lazy_vacuum_all_indexes`, `lazy_cleanup_all_indexes` and
//! `parallel_vacuum_process_all_indexes`.

use super::btree::{search, sweep};
use super::{choose, gin};
use crate::engine::team::participant::Participant;
use crate::engine::team::run::Leader;
use crate::engine::team::shared_state::{IndexSlot, Task};
use crate::engine::team::step::Step;
use crate::engine::team::totals::StepCounts;
use crate::pg::heap::reapable::{Reapable, Receipt};
use crate::pg::index::parallel_safety::{self, Safety};
use crate::pg::index::{Index, Pass, Stats};
use crate::pg::process::usage::Usage;
use crate::pg::process::watch::Stop;
use crate::pg::runtime::error::{Error, Place};
use crate::pg::runtime::inject;
use crate::pg::sql::store::widen;
use model::layout::dead_set::DeadSet;
use model::policy::strategy::{Decision, Strategy};
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

/// An access method's callback keeps up with the other participants about once a page.
const ENTRIES_PER_POLL: u32 = 256;
/// No snapshot is handed on this many times within one wait of replay.
const MOST_ANNOUNCEMENTS: u64 = 1024;

/// Returns what Reap needs, if no index points to this round's stubs any more.
pub fn lead_deletion(leader: &mut Leader, decision: &Decision) -> Result<Option<Reapable>, Stop> {
    if leader.round().0 == 0 || !decision.indexes.contains(&true) {
        return Ok(None);
    }
    announce_postponed(leader);
    choose::lead_approaches(leader);
    lead(leader, Step::Indexes, delete, |at, index| {
        decision.indexes[at].then(|| index.worker_may_delete() && is_portable(index))
    })?;
    leader.totals.index_rounds += 1;
    inject::point("indexes_done", leader.totals.index_rounds);
    let receipts = Vec::from_iter(leader.totals.indexes.iter().filter_map(|result| result.receipt));
    let proof = Reapable::prove(leader.me.heap, leader.dead.set(), &receipts);
    Ok(proof.filter(|_| decision.strategy == Strategy::Complete && !leader.check_failsafe()))
}

/// The record that removes an index entry raises no conflict on a standby. Replay lists the sessions
/// in conflict once for each record, and misses one that imports a snapshot while it waits. So there
/// is a record for each page, as in core.
fn announce_postponed(leader: &mut Leader) {
    let deleter = std::mem::take(&mut leader.totals.scan_counts.postponed_deleter);
    let pages = leader.me.shared.control.gauges.postponed_pages.load(Relaxed);
    if deleter.is_normal() {
        leader.me.heap.announce_removal(widen(deleter), pages.min(MOST_ANNOUNCEMENTS));
    }
}

pub fn lead_cleanup(leader: &mut Leader) -> Result<(), Stop> {
    let wanted = leader.totals.decision.as_ref().is_some_and(|decision| decision.cleanup);
    if !wanted || leader.plan.indexes.is_empty() || leader.check_failsafe() {
        return Ok(());
    }
    let is_safe = |index: &&Index| parallel_safety::has_safe_expressions(index);
    if leader.is_in_parallel_mode() && !leader.me.indexes.iter().all(is_safe) {
        leader.totals.cleanup_postponed = true;
        return Ok(());
    }
    let (plan, scan_counts) = (leader.plan, &leader.totals.scan_counts);
    let heap_rows = choose::live_rows(plan, scan_counts).max(0.0)
        + (scan_counts.recently_dead + scan_counts.missed) as f64;
    let is_estimate = scan_counts.pages < plan.pages;
    let step = Step::Cleanup { heap_rows, is_estimate };
    let results = leader.totals.indexes.clone();
    lead(
        leader,
        step,
        |me, _, _| clean_up(me, heap_rows, is_estimate),
        |at, index| {
            Some(index.worker_may_clean_up(results[at].bulk_deletes > 0) && is_portable(index))
        },
    )?;
    leader.totals.cleaned_up = !leader.check_failsafe();
    Ok(())
}

fn is_portable(index: &Index) -> bool {
    parallel_safety::of_support_functions(index) == Safety::Anywhere
}

/// `assign` says whether a worker may take an index, or `None` to skip it.
fn lead(
    leader: &mut Leader,
    step: Step,
    own_part: impl FnOnce(&Participant, DeadSet, &mut StepCounts),
    assign: impl Fn(usize, &Index) -> Option<bool>,
) -> Result<(), Stop> {
    leader.check_stop()?;
    let (slots, mut pages) = (leader.me.shared.indexes, 0);
    for (at, (slot, index)) in slots.iter().zip(&leader.me.indexes).enumerate() {
        let anyone = assign(at, index);
        pages += u64::from(anyone == Some(true)) * u64::from(slot.pages);
        slot.task.set(
            anyone.map_or(Task::Skip, |any| if any { Task::ForAnyone } else { Task::ForLeader }),
        );
    }
    // A cleanup seldom reads its index, and one process does all of an index that is not split.
    if step == Step::Indexes && (slots.len() > 1 || slots[0].takes_helpers()) {
        leader.recruit(pages);
    }
    let watch = leader.watch;
    watch.interruptible(|| leader.run(step, own_part));
    leader.totals.indexes = slots.iter().map(|slot| slot.result.get()).collect();
    let undone = slots.iter().any(|slot| !matches!(slot.task.get(), Task::Skip | Task::Done));
    if undone && !leader.check_failsafe() {
        Error::internal("an index was left undone").raise();
    }
    Ok(())
}

pub fn delete(me: &Participant, dead: DeadSet, step_counts: &mut StepCounts) {
    take_each(me, true, |at, mut pass| {
        inject::point("index", at as u32);
        let (slot, index) = (&me.shared.indexes[at], me.indexes[at]);
        let (stats, receipt) = match (&slot.split, &slot.gin) {
            (Some(split), _) => search::attempt(me, (index, slot), dead, &mut pass, step_counts)
                .unwrap_or_else(|| sweep::own(me, (index, slot, split), dead, pass, step_counts)),
            (_, Some(split)) => gin::own(me, (index, slot, split), dead, pass, step_counts),
            _ => delete_whole(me, (index, slot), dead, pass, step_counts),
        };
        slot.result.update(|result| result.receipt = Some(receipt));
        stats
    });
    gin::help(me, dead, step_counts);
    sweep::help(me, dead, step_counts);
}

fn delete_whole(
    me: &Participant,
    (index, slot): (&Index, &IndexSlot),
    dead: DeadSet,
    pass: Pass,
    step_counts: &mut StepCounts,
) -> (Option<Stats>, Receipt) {
    if !index.is_brin() {
        me.warm(index);
    }
    let (gauge, before) = (&me.shared.control.gauges.index_pages, Usage::now());
    // The method does not say how far it is, but the buffers that it touched do.
    let buffers = || {
        let used = before.elapsed();
        used.buffer_hits + used.buffer_reads
    };
    let pages_read = || buffers().min(slot.pages.into());
    let (mut entries, mut shown, mut run, mut longest_run) = (0u32, 0, 0u32, 0);
    let result = me.metered(|| {
        index.bulk_delete(pass, dead, |is_dead| {
            entries = entries.wrapping_add(1);
            if entries.is_multiple_of(ENTRIES_PER_POLL) {
                inject::point("index_entry", entries);
                let pages = pages_read();
                gauge.fetch_add(pages - std::mem::replace(&mut shown, pages), Relaxed);
                me.poll();
            }
            run = run.saturating_add(1) * u32::from(is_dead);
            longest_run = longest_run.max(run);
        })
    });
    slot.note_run(longest_run);
    gauge.fetch_add(u64::from(slot.pages) - shown, Relaxed);
    let pages = pages_read();
    step_counts.effort.pages += pages;
    slot.result.update(|result| {
        (result.pages_read, result.extra_buffers) = (result.pages_read + pages, buffers() - pages);
    });
    result
}

pub fn clean_up(me: &Participant, heap_rows: f64, is_estimate: bool) {
    take_each(me, false, |at, pass| {
        inject::point("index_cleanup", at as u32);
        if me.shared.indexes[at].result.get().gin_passes > 0 {
            // GIN has any number of entries for a row, so `pg_class` gets the table's count.
            let (num_index_tuples, estimated_count) = (heap_rows, is_estimate);
            let num_pages = me.indexes[at].pages();
            return Some(Stats { num_pages, num_index_tuples, estimated_count, ..pass.stats? });
        }
        if pass.stats.is_none() && me.indexes[at].is_read_by_its_cleanup() {
            me.warm(me.indexes[at]);
        }
        me.metered(|| me.indexes[at].clean_up(pass, heap_rows, is_estimate))
    });
}

/// Takes indexes until none is left, or the failsafe forbids another.
fn take_each(me: &Participant, deletes: bool, mut work: impl FnMut(usize, Pass) -> Option<Stats>) {
    let slots = me.shared.indexes;
    // The leader starts with what nobody else may do.
    let kinds = &[Task::ForLeader, Task::ForAnyone][usize::from(me.number != 0)..];
    for (&kind, (at, slot)) in
        kinds.iter().flat_map(|k| slots.iter().enumerate().map(move |s| (k, s)))
    {
        if slot.task.get() != kind || me.check_failsafe() {
            continue;
        }
        let taken = if deletes && slot.takes_helpers() { Task::Opening } else { Task::Taken };
        if slot.task.update(|task| (*task == kind).then(|| *task = taken)).is_none() {
            continue;
        }
        let _place = Place(|| format!("While vacuuming index {}.", me.indexes[at].name()));
        me.show_index(Some(at));
        let (started, stats) = (Instant::now(), slot.result.get().stats);
        let work_mem_kb = me.shared.params.index_memory_kb;
        let stats = work(at, Pass { heap: me.heap, ring: &me.ring, work_mem_kb, stats });
        let elapsed_ms = started.elapsed().as_secs_f64() * 1e3;
        slot.result.update(|result| {
            result.stats = stats;
            result.bulk_deletes += u32::from(deletes);
            result.elapsed_ms += elapsed_ms;
        });
        slot.task.set(Task::Done);
        // Those who came to help with a B-tree that was searched instead are still waiting.
        me.shared.control.signal.wake_all();
        me.show_index(None);
    }
}
