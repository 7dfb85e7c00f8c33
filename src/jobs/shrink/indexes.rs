//! Rebuilds a heap's wasteful indexes, and drops what a stopped rebuild has left.

use super::account::Halt;
use super::queue::{self, Queue};
use super::rounds::SAMPLING;
use super::truncate::{exclusively, refused};
use super::work::{TRANSACTIONS, Work};
use crate::inspect::bloat::{heap, index};
use crate::jobs::messages::name_of;
use crate::pg::Oid;
use crate::pg::catalog::Class;
use crate::pg::catalog::replication::Incoming;
use crate::pg::heap::Heap;
use crate::pg::heap::moving::transaction::flush_commits;
use crate::pg::index::Index;
use crate::pg::index::inspected::Inspected;
use crate::pg::index::rebuild::{Rebuild, drop_index};
use crate::pg::process::deadlock::Pace;
use crate::pg::process::lock::{Excluding, Holders, Lock, Wait};
use crate::pg::process::watch::Watch;
use crate::pg::runtime::error::{Code, Error};
use crate::pg::runtime::inject;
use crate::pg::runtime::transaction::attempt;
use crate::pg::sql::{store, views};
use crate::pg::stats::progress::{BuildPhase, Phase};
use model::inspect::bloat::waste::Bar;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use std::time::Duration;

const DROP_WAIT: Wait = Wait::AtMost(Duration::from_secs(2));
const BRIEFLY: Queue = Queue::new(Excluding::Everybody, Duration::from_secs(2));
/// A whole build is at stake.
const TO_SWAP: Queue = Queue::new(Excluding::Writers, Duration::from_secs(60));

/// `has_moved` is whether rows of the table have moved, for its own sake or for that of its TOAST
/// table, and `was_held` whether some transaction has held the work on one of the two back.
pub fn rebuild(work: &mut Work, has_moved: bool, was_held: bool) -> Result<(), Halt> {
    let (mut indexes, heap, table) = work.turn(|open| {
        (wasteful(open.heap, has_moved), open.heap.class.clone(), open.table.class.clone())
    })?;
    if was_held && !indexes.is_empty() {
        // A rebuild would wait for that transaction without end, if it is one of this server's.
        let open = TRANSACTIONS.each(|| Holders::of(&table, Excluding::Everybody).and_snapshots());
        if !BRIEFLY.outlast(work, open)? {
            let why = "its indexes are not rebuilt while an old transaction is open";
            return Err(Halt::HeldBack(why.into()));
        }
    }
    indexes.sort_by_key(|&(needed, _)| needed);
    for (_, index) in indexes {
        (work.account.phase, work.account.permille) = (Phase::Rebuild, None);
        work.backdrop(Phase::Rebuild).show();
        work.say(|| format!("rebuilding {}", index.name));
        reindex(work, (&heap, &index))?;
    }
    Ok(())
}

/// Each with the pages that it needs. The smallest go first, and make room for the others.
fn wasteful(heap: &Heap, has_moved: bool) -> Vec<(u32, Class)> {
    let size = heap::measure(heap, SAMPLING);
    let judge = |index: Inspected| {
        if has_moved && index.is_brin() && index.is_valid() {
            return Some((index.pages(), index.class.clone()));
        }
        let needed = index::needed(&index, (heap, &size), 1.0, SAMPLING)?.rebuilt;
        Bar::REBUILD.is_passed(index.pages(), needed).then(|| (needed, index.class.clone()))
    };
    of(heap)
        .filter(|index| index::can_rebuild_concurrently(index, heap))
        .filter_map(judge)
        .collect()
}

fn of(heap: &Heap) -> impl Iterator<Item = Inspected> {
    Index::oids(heap).into_iter().filter_map(|oid| Inspected::open(oid, Wait::No).ok())
}

fn reindex(work: &mut Work, (heap, index): (&Class, &Class)) -> Result<(), Halt> {
    let (options, table) = (&work.request.options, work.target().right_on);
    let held = [table, index.oid].map(|oid| (oid, Lock::Vacuum));
    inject::point("shrink_rebuild", 0);
    let watch = Watch::start(options.deadline, options.yield_to_locks, heap, held);
    watch.yield_to_snapshots();
    // Only a rollback lets go of the locks, so a halt leaves as an error too.
    let mut halt = None;
    let result = TRANSACTIONS.recover(|| {
        if let Err(halted) = watch.interruptible(|| replace(work, index.oid)) {
            halt = Some(halted);
            Error::internal("the rebuild was halted").raise();
        }
    });
    let stop = watch.stop().filter(|_| result.as_ref().is_err_and(|error| watch.caused(error)));
    drop(watch);
    work.forgive_cost();
    let Err(error) = result else { return Ok(()) };
    if let Err(Halt::HeldBack(why) | Halt::Locked(why)) = drop_leftovers(work, DROP_WAIT) {
        let message =
            format!("the stopped rebuild may have left an invalid index on {}", heap.name);
        let hint = "The next vacuum_ext.shrink of the table drops it.";
        Error::new(Code::ERRCODE_WARNING, message, hint)
            .detail(format!("It is there because {why}."))
            .warn();
    }
    match halt.or(stop.map(Halt::Stopped)) {
        Some(halt) => Err(halt),
        None if error.is_about_a_lock() => {
            Err(Halt::Locked(format!("the rebuild failed: {}", error.message)))
        }
        None => error.raise(),
    }
}

/// Builds a twin of the index beside the application, and puts it in the index's place.
fn replace(work: &mut Work, index: Oid) -> Result<(), Halt> {
    fn step<R>(body: impl FnOnce() -> R) -> R {
        attempt(|| Wait::Yes.bound(Pace::Gentle, body)).unwrap_or_else(|error| error.raise())
    }
    let begun = work.turn(|open| {
        // It may have been dropped since it was measured, or be on its way out.
        let index = Inspected::open(index, Wait::Yes).ok().filter(Inspected::is_valid)?;
        Some(step(|| Rebuild::begin(open.table, open.heap, &index)))
    })?;
    let Some(rebuild) = begun else { return Ok(()) };
    let backdrop = work.backdrop(Phase::Rebuild);
    let show = |phase| backdrop.show_rebuild(rebuild.new, rebuild.method, phase);
    let wait = |phase, body: &dyn Fn()| {
        show(phase);
        Wait::Yes.bound(Pace::Gentle, body);
    };
    let scan = |phase, body: &mut dyn FnMut()| {
        show(phase);
        match rebuild.is_plain {
            true => TRANSACTIONS.each_index_build(|| step(body)),
            false => TRANSACTIONS.each(|| step(body)),
        }
    };
    wait(BuildPhase::AwaitWriters, &|| rebuild.await_holders(Excluding::Writers));
    scan(BuildPhase::Build, &mut || rebuild.build());
    wait(BuildPhase::AwaitWritersAgain, &|| rebuild.await_holders(Excluding::Writers));
    let mut oldest = 0;
    scan(BuildPhase::Complete, &mut || oldest = rebuild.complete());
    wait(BuildPhase::AwaitSnapshots, &|| rebuild.await_snapshots(oldest));
    inject::point("shrink_swap", 0);
    swap(work, &rebuild)?;
    work.account.rebuilt += 1;
    wait(BuildPhase::AwaitReaders, &|| rebuild.await_holders(Excluding::Everybody));
    TRANSACTIONS.each(|| step(|| rebuild.retire_old()));
    wait(BuildPhase::AwaitReadersAgain, &|| rebuild.await_holders(Excluding::Everybody));
    TRANSACTIONS.each(|| step(|| rebuild.finish()));
    Ok(())
}

/// No writer may be halfway through a row when the index that guards it, or finds it, changes.
fn swap(work: &mut Work, rebuild: &Rebuild) -> Result<(), Halt> {
    let (table, is_toast) = (work.target().right_on, work.is_toast());
    let turn = |work: &mut Work, wait| {
        work.turn_within(Wait::No, |open| {
            store::commit_lazily();
            let is_applied = !is_toast && Incoming::of(&open.table.class).is_possible();
            queue::within(wait, || {
                if rebuild.is_unique || is_applied {
                    open.heap.fence_writers();
                }
                rebuild.swap();
            })
        })
    };
    let heap = work.target().oid;
    let swapped = TO_SWAP.persist(work, heap, turn)?;
    flush_commits();
    swapped.ok_or_else(|| {
        let name = name_of(table);
        Halt::HeldBack(format!(
            "an index was not replaced, as the writers of {name} stayed for longer than lock_timeout"
        ))
    })
}

/// A rebuild holds the vacuum's lock throughout, so under that lock none is at work. The time
/// budget does not count: every insert would go on paying for the index.
pub fn drop_leftovers(work: &mut Work, turn_wait: Wait) -> Result<(), Halt> {
    #[derive(Deserialize)]
    struct Leftover {
        index: u32,
    }
    let turn = |work: &mut Work, wait| {
        let dropped = work.turn_within(turn_wait, |open| {
            let heaps = [Some(open.heap), work.is_toast().then_some(open.table)];
            // Only an invalid index can be one, and most tables have none.
            let mut heaps =
                heaps.into_iter().flatten().filter(|heap| of(heap).any(|i| !i.is_valid()));
            heaps.all(|heap| {
                let leftovers = select::<Leftover>(include_str!("leftovers.sql"), heap);
                leftovers.into_iter().map(|leftover| Oid::from(leftover.index)).all(|index| {
                    let name = name_of(index);
                    let dropped = exclusively(heap, wait, |lock| drop_index(&lock, index));
                    dropped
                        .inspect(|()| work.say(|| format!("dropped the invalid index {name}")))
                        .is_some()
                })
            })
        })?;
        flush_commits();
        Ok(dropped.then_some(()))
    };
    let table = work.target().right_on;
    let dropped = Queue { ignores_budget: true, ..BRIEFLY }.persist(work, table, turn)?;
    dropped.ok_or_else(|| refused(work, "to drop the invalid index of a stopped rebuild"))
}

fn select<Row: DeserializeOwned>(query: &'static str, heap: &Heap) -> Vec<Row> {
    attempt(|| views::select(query, &[heap.oid().to_u32()])).unwrap_or_else(|error| error.raise())
}
