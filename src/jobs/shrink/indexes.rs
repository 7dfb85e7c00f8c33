//! Rebuilds a heap's wasteful indexes, and drops what a stopped rebuild has left.

use super::account::Halt;
use super::rounds::SAMPLING;
use super::truncate::{exclusively, refused};
use super::work::{Work, patience};
use crate::inspect::bloat::{heap, index};
use crate::jobs::messages::name_of;
use crate::pg::Oid;
use crate::pg::catalog::Class;
use crate::pg::heap::Heap;
use crate::pg::heap::moving::transaction::flush_commits;
use crate::pg::index::Index;
use crate::pg::index::inspected::Inspected;
use crate::pg::index::rebuild::{TopLevel, drop_index};
use crate::pg::process::deadlock::Pace;
use crate::pg::process::lock::{Lock, Wait};
use crate::pg::process::throttle::{Awaiting, nap};
use crate::pg::process::watch::Watch;
use crate::pg::runtime::error::{Code, Error};
use crate::pg::runtime::inject;
use crate::pg::runtime::transaction::attempt;
use crate::pg::sql::views;
use model::inspect::bloat::waste::Bar;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use std::time::Duration;

const DROP_WAIT: Wait = Wait::AtMost(Duration::from_secs(2));
const DROP_TRIES: u32 = 5;
const DROP_REST: Duration = Duration::from_millis(200);

/// `None` for `top_level` only finds out whether there is something to rebuild. `has_moved` is
/// whether rows of the table have moved, for its own sake or for that of its TOAST table.
pub fn rebuild(work: &mut Work, top_level: Option<TopLevel>, has_moved: bool) -> Result<(), Halt> {
    let (mut indexes, heap) =
        work.turn(|open| (wasteful(open.heap, has_moved), open.heap.class.clone()))?;
    indexes.sort_by_key(|&(needed, _)| needed);
    for (_, index) in indexes {
        let Some(top_level) = top_level else {
            let why = format!(
                "{} is not rebuilt, which needs the CALL to be a statement of its own",
                index.name
            );
            return Err(Halt::Unable(why));
        };
        // A turn checks the caller's right again.
        work.turn(|_| ())?;
        work.say(|| format!("rebuilding {}", index.name));
        reindex(work, top_level, (&heap, &index))?;
        work.account.rebuilt += 1;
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

fn reindex(
    work: &mut Work,
    top_level: TopLevel,
    (heap, index): (&Class, &Class),
) -> Result<(), Halt> {
    let (options, table) = (&work.request.options, work.target().right_on);
    let held = [table, index.oid].map(|oid| (oid, Lock::Vacuum));
    inject::point("shrink_rebuild", 0);
    let watch = Watch::start(options.deadline, options.yield_to_locks, heap, held);
    watch.yield_to_snapshots();
    let result = top_level
        .reindex((heap, index), |run| watch.interruptible(|| Wait::Yes.bound(Pace::Gentle, run)));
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
    match stop {
        Some(stop) => Err(Halt::Stopped(stop)),
        None if error.is_about_a_lock() => {
            Err(Halt::Locked(format!("the rebuild failed: {}", error.message)))
        }
        None => error.raise(),
    }
}

/// A rebuild holds the vacuum's lock throughout, so under that lock none is at work. The time
/// budget does not count: every insert would go on paying for the index.
pub fn drop_leftovers(work: &Work, wait: Wait) -> Result<(), Halt> {
    #[derive(Deserialize)]
    struct Leftover {
        index: u32,
    }
    for _ in 0..DROP_TRIES {
        let dropped = work.turn_within(wait, |open| {
            let heaps = [Some(open.heap), work.is_toast().then_some(open.table)];
            heaps.into_iter().flatten().all(|heap| {
                let leftovers = select::<Leftover>(include_str!("leftovers.sql"), heap);
                leftovers.into_iter().map(|leftover| Oid::from(leftover.index)).all(|index| {
                    let name = name_of(index);
                    let dropped = exclusively(heap, |lock| drop_index(&lock, index));
                    dropped
                        .inspect(|()| work.say(|| format!("dropped the invalid index {name}")))
                        .is_some()
                })
            })
        })?;
        flush_commits();
        if dropped {
            return Ok(());
        }
        nap(patience(DROP_REST), Awaiting::Neighbour);
    }
    Err(refused(work, "to drop the invalid index of a stopped rebuild"))
}

fn select<Row: DeserializeOwned>(query: &'static str, heap: &Heap) -> Vec<Row> {
    attempt(|| views::select(query, &[heap.oid().to_u32()])).unwrap_or_else(|error| error.raise())
}
