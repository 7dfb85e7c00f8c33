//! Chooses a heap's wasteful indexes, and has them rebuilt.

pub mod leftovers;
mod replace;

use super::account::Halt;
use super::queue::{BRIEFLY, Queue};
use super::work::{TRANSACTIONS, Work};
use crate::inspect::bloat::{heap, index};
use crate::pg::catalog::Class;
use crate::pg::heap::Heap;
use crate::pg::index::inspected::Inspected;
use crate::pg::process::lock::{Excluding, Holders, Wait};
use crate::pg::process::watch::Stop;
use crate::pg::runtime::error::{Code, Error};
use crate::pg::runtime::inject;
use crate::pg::stats::progress::Phase;
use model::inspect::bloat::waste::Bar;
use model::inspect::sample::Sampling;
use std::cell::LazyCell;
use std::time::Duration;

const DROP_WAIT: Wait = Wait::AtMost(Duration::from_secs(2));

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
    Inspected::of(heap).filter(|index| index::can_rebuild_concurrently(index, heap))
}

fn reindex(work: &mut Work, (heap, index): (&Class, &Class)) -> Result<(), Halt> {
    inject::point("shrink_rebuild", 0);
    // Only a rollback lets go of the locks, so a halt leaves as an error too.
    let mut halt = None;
    let result = TRANSACTIONS.recover(|| {
        if let Err(halted) = replace::replace(work, heap, index) {
            if let Halt::Stopped(Stop::Waiter(_)) = halted {
                leftovers::drop_before_waiter(work);
            }
            halt = Some(halted);
            Error::internal("the rebuild was halted").raise();
        }
    });
    work.watch = None;
    work.forgive_cost();
    let Err(error) = result else { return Ok(()) };
    if TRANSACTIONS.each(|| leftovers::may_exist(heap.oid))
        && let Err(Halt::HeldBack(why) | Halt::Locked(why)) = leftovers::drop_all(work, DROP_WAIT)
    {
        let message =
            format!("the stopped rebuild may have left an invalid index on {}", heap.name);
        let hint =
            "The next vacuum_ext.shrink of the table drops it, and so does a job with reindex.";
        Error::new(Code::ERRCODE_WARNING, message, hint)
            .detail(format!("It is there because {why}."))
            .warn();
    }
    match halt {
        Some(halt) => Err(halt),
        None if error.is_about_a_lock() => {
            Err(Halt::Locked(format!("the rebuild failed: {}", error.message)))
        }
        None => error.raise(),
    }
}
