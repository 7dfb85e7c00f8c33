//! Finds and drops the spare index of a rebuild that was stopped.

use crate::jobs::messages::name_of;
use crate::jobs::shrink::account::Halt;
use crate::jobs::shrink::queue::{BRIEFLY, Queue};
use crate::jobs::shrink::truncate::{exclusively, refused};
use crate::jobs::shrink::work::Work;
use crate::pg::heap::Heap;
use crate::pg::heap::moving::transaction::flush_commits;
use crate::pg::index::rebuild::drop_index;
use crate::pg::process::lock::Wait;
use crate::pg::runtime::transaction::attempt;
use crate::pg::sql::views;
use crate::pg::{Oid, catalog};
use serde::Deserialize;
use std::time::Duration;

/// The waiter has waited for a tick of the watch already.
const AHEAD_OF_WAITER: Duration = Duration::from_millis(250);

/// A rebuild holds the vacuum's lock throughout, so under that lock none is at work. The time
/// budget does not count: every insert would go on paying for the index.
pub fn drop_all(work: &mut Work, turn_wait: Wait) -> Result<(), Halt> {
    let turn = |work: &mut Work, wait| Ok(try_drop(work, turn_wait, wait)?.then_some(()));
    let table = work.target().right_on;
    let dropped = Queue { ignores_budget: true, ..BRIEFLY }.persist(work, table, turn)?;
    dropped.ok_or_else(|| refused(work, "to drop the invalid index of a stopped rebuild"))
}

/// Call it with the rebuild's locks still held, which puts us ahead of whoever waits for them.
/// That statement might build the spare index anew, or make it part of a partitioned one.
pub fn drop_before_waiter(work: &Work) {
    _ = try_drop(work, Wait::No, AHEAD_OF_WAITER.min(work.order.lock_timeout));
}

/// False if the exclusive lock is not to be had within `wait`.
fn try_drop(work: &Work, turn_wait: Wait, wait: Duration) -> Result<bool, Halt> {
    let are_dropped = work.turn_within(turn_wait, |open| {
        let heaps = [Some(open.heap), work.is_toast().then_some(open.table)];
        heaps.into_iter().flatten().all(|heap| {
            of(heap).into_iter().all(|index| {
                let name = name_of(index);
                let dropped = exclusively(heap, wait, |lock| drop_index(&lock, index));
                dropped
                    .inspect(|()| work.say(|| format!("dropped the spare index {name}")))
                    .is_some()
            })
        })
    })?;
    flush_commits();
    Ok(are_dropped)
}

/// It takes no lock on the heap, and spares most tables the query.
pub fn may_exist(heap: Oid) -> bool {
    let is_spare = |name: &str| name.contains("_ccnew") || name.contains("_ccold");
    catalog::every_index(heap).iter().any(|index| is_spare(&index.name))
}

pub fn of(heap: &Heap) -> Vec<Oid> {
    #[derive(Deserialize)]
    struct Leftover {
        index: u32,
    }
    if !may_exist(heap.oid()) {
        return Vec::new();
    }
    let select = || views::select(include_str!("leftovers.sql"), &[heap.oid().to_u32()]);
    let found: Vec<Leftover> = attempt(select).unwrap_or_else(|error| error.raise());
    found.into_iter().map(|leftover| leftover.index.into()).collect()
}
