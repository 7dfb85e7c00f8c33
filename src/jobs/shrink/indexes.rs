//! Rebuilds a heap's wasteful indexes, and drops what a stopped rebuild has left.

use super::account::Halt;
use super::horizon;
use super::queue::{self, Queue};
use super::truncate::{exclusively, refused};
use super::work::{TRANSACTIONS, Work, patience};
use crate::inspect::bloat::{heap, index};
use crate::jobs::messages::name_of;
use crate::pg::Oid;
use crate::pg::catalog::replication::Incoming;
use crate::pg::catalog::{Class, security};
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
use model::inspect::sample::Sampling;
use model::layout::xid::Xid;
use serde::Deserialize;
use std::cell::LazyCell;
use std::time::{Duration, Instant};

const DROP_WAIT: Wait = Wait::AtMost(Duration::from_secs(2));
pub const BRIEFLY: Queue = Queue::new(Excluding::Everybody, Duration::from_secs(2));
/// A whole build is at stake.
const TO_SWAP: Queue = Queue::new(Excluding::Writers, Duration::from_secs(60));

/// `choose` gives indexes, each with the pages that it needs. With `patience`, the transactions that
/// are open now must end within that time first.
pub fn rebuild(
    work: &mut Work,
    choose: impl FnOnce(&Heap) -> Vec<(u32, Class)>,
    patience: Option<Duration>,
) -> Result<(), Halt> {
    let (mut indexes, heap, table) =
        work.turn(|open| (choose(open.heap), open.heap.class.clone(), open.table.class.clone()))?;
    if let Some(patience) = patience.filter(|_| !indexes.is_empty()) {
        // A rebuild would wait for that transaction without end, if it is one of this server's.
        let open = TRANSACTIONS.each(|| Holders::of(&table, Excluding::Everybody).and_snapshots());
        if !(Queue { patience, ..BRIEFLY }).outlast(work, open)? {
            let why = "its indexes are not rebuilt while an old transaction is open";
            return Err(Halt::HeldBack(why.into()));
        }
    }
    // The smallest go first, and make room for the others.
    indexes.sort_by_key(|&(needed, _)| needed);
    for (_, index) in indexes {
        (work.account.phase, work.account.permille) = (Phase::Rebuild, None);
        work.backdrop(Phase::Rebuild).show();
        work.say(|| format!("rebuilding {}", index.name));
        reindex(work, (&heap, &index))?;
    }
    Ok(())
}

/// Those that pass the `bar`. `has_moved` is whether rows of the table have moved, for its own sake
/// or for that of its TOAST table.
pub fn wasteful(
    heap: &Heap,
    (bar, sampling): (Bar, Sampling),
    has_moved: bool,
) -> Vec<(u32, Class)> {
    let size = LazyCell::new(|| heap::measure(heap, sampling));
    let judge = |index: Inspected| {
        if has_moved && index.is_brin() && index.is_valid() {
            return Some((index.pages(), index.class.clone()));
        }
        bar.is_passed(index.pages(), 0).then_some(())?;
        let needed = index::needed(&index, (heap, &size), 1.0, sampling)?.rebuilt;
        bar.is_passed(index.pages(), needed).then(|| (needed, index.class.clone()))
    };
    rebuildable(heap).filter_map(judge).collect()
}

pub fn rebuildable(heap: &Heap) -> impl Iterator<Item = Inspected> {
    of(heap).filter(|index| index::can_rebuild_concurrently(index, heap))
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
    if work.request.is_job {
        watch.yield_to_autovacuum();
    }
    // Only a rollback lets go of the locks, so a halt leaves as an error too.
    let mut halt = None;
    let result = TRANSACTIONS.recover(|| {
        if let Err(halted) = watch.interruptible(|| replace(work, index)) {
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
        let hint =
            "The next vacuum_ext.shrink of the table drops it, and so does a job with reindex.";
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
fn replace(work: &mut Work, index: &Class) -> Result<(), Halt> {
    fn step<R>(body: impl FnOnce() -> R) -> R {
        attempt(|| Wait::Yes.bound(Pace::Gentle, body)).unwrap_or_else(|error| error.raise())
    }
    let (path, is_job, started) = (work.order.search_path(), work.request.is_job, Instant::now());
    let begun = work.turn(|open| {
        // It may have been dropped since it was measured, or be on its way out.
        let index = Inspected::open(index.oid, Wait::Yes).ok().filter(Inspected::is_valid)?;
        Some(step(|| Rebuild::begin(open.table, open.heap, &index, path)))
    })?;
    let Some(rebuild) = begun else { return Ok(()) };
    let backdrop = work.backdrop(Phase::Rebuild);
    let show = |phase| backdrop.show_rebuild(rebuild.new, rebuild.method, phase);
    let wait = |phase, body: &dyn Fn()| {
        show(phase);
        // A job has other work, and waits for no longer than it would take to begin anew.
        let patience = patience(TO_SWAP.patience).max(started.elapsed());
        if is_job { Wait::AtMost(patience) } else { Wait::Yes }.bound(Pace::Gentle, body);
    };
    let scan = |phase, body: &mut dyn FnMut()| {
        show(phase);
        let body = || step(|| security::as_owner_of(&rebuild.heap, path, body));
        match rebuild.is_plain {
            true => TRANSACTIONS.each_index_build(body),
            false => TRANSACTIONS.each(body),
        }
    };
    wait(BuildPhase::AwaitWriters, &|| rebuild.await_holders(Excluding::Writers));
    scan(BuildPhase::Build, &mut || rebuild.build());
    wait(BuildPhase::AwaitWritersAgain, &|| rebuild.await_holders(Excluding::Writers));
    let (mut oldest, mut next) = (0, 0);
    scan(BuildPhase::Complete, &mut || (oldest, next) = rebuild.complete());
    wait(BuildPhase::AwaitSnapshots, &|| rebuild.await_snapshots(oldest));
    horizon::leave_standbys_behind(
        work,
        Xid(next),
        patience(TO_SWAP.patience).max(started.elapsed()),
    )?;
    inject::point("shrink_swap", 0);
    swap(work, &rebuild)?;
    work.account.rebuilt.push(index.name.clone());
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
    let turn = |work: &mut Work, wait| {
        let dropped = work.turn_within(turn_wait, |open| {
            let heaps = [Some(open.heap), work.is_toast().then_some(open.table)];
            heaps.into_iter().flatten().all(|heap| {
                leftovers(heap).into_iter().all(|index| {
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

pub fn leftovers(heap: &Heap) -> Vec<Oid> {
    #[derive(Deserialize)]
    struct Leftover {
        index: u32,
    }
    // Only an invalid index can be one, and most tables have none.
    if of(heap).all(|index| index.is_valid()) {
        return Vec::new();
    }
    let select = || views::select(include_str!("leftovers.sql"), &[heap.oid().to_u32()]);
    let found: Vec<Leftover> = attempt(select).unwrap_or_else(|error| error.raise());
    found.into_iter().map(|leftover| leftover.index.into()).collect()
}
