//! Cuts off a heap's empty end, also while the table is never idle.
//!
//! A vacuum only tries the exclusive lock, and on a busy table never gets it. This queues for it.

use super::account::Halt;
use super::queue::{self, Queue};
use super::work::{TRANSACTIONS, Work};
use crate::inspect::blockers::Purpose;
use crate::jobs::heap::lock_holder;
use crate::pg::check_for_interrupts;
use crate::pg::heap::moving::transaction::flush_commits;
use crate::pg::heap::{Exclusive, Heap, VacuumHeap, visibility_map};
use crate::pg::process::lock::{Excluding, Wait};
use crate::pg::runtime::inject;
use crate::pg::sql::store;
use crate::pg::stats::relstats;
use crate::pg::storage::buffer::Ring;
use crate::pg::storage::reader::Reader;
use model::Block;
use model::statistics::{Size, Statistics};
use std::time::{Duration, Instant};

const QUEUE: Queue = Queue::new(Excluding::Everybody, Duration::from_secs(8));
/// 128 MB at a time. They are read beforehand, so that under the lock they are in memory.
const MOST_PAGES: Block = 16_384;
const LONGEST_CHECK: Duration = Duration::from_millis(30);
const PAGES_PER_READ: Block = 32;

pub fn truncate(work: &mut Work) -> Result<(), Halt> {
    let (heap, catalog_wait) = (work.target().oid, work.request.options.lock_wait);
    let turn = |work: &mut Work, wait| work.turn(|open| cut(open.heap, wait, catalog_wait));
    loop {
        match QUEUE.persist(work, heap, turn)? {
            Some(0) => return Ok(()),
            Some(pages) => work.account.report.pages_truncated += pages,
            None => return Err(refused(work, "to truncate")),
        }
        flush_commits();
    }
}

/// `purpose` is what the exclusive lock was wanted for.
pub fn refused(work: &Work, purpose: &str) -> Halt {
    let holder = lock_holder(work.target().oid, Purpose::Truncation, TRANSACTIONS);
    let holder = holder.map(|holder| format!(", as {holder}")).unwrap_or_default();
    Halt::HeldBack(format!("it did not get the lock {purpose}{holder}"))
}

/// Runs `body` under the exclusive lock. `None` if that is not to be had within `wait`.
pub fn exclusively<R>(
    heap: &VacuumHeap,
    wait: Duration,
    body: impl FnOnce(Exclusive) -> R,
) -> Option<R> {
    // The commit waits for no standby. Flush it afterwards, since a standby holds the lock until then.
    store::commit_lazily();
    queue::within(wait, || body(heap.exclusive()))
}

/// How many pages have gone. `None` if the lock was refused.
fn cut(heap: &VacuumHeap, wait: Duration, catalog_wait: Wait) -> Option<Block> {
    let end = occupied_end(heap, 0, || false);
    // Dropping a page that we have pinned is a PANIC.
    if end == heap.pages() || heap.is_in_use() {
        return Some(0);
    }
    inject::point("shrink_truncate", 0);
    let (before, pages) = exclusively(heap, wait, |lock| {
        let (started, before) = (Instant::now(), heap.pages());
        let pages = occupied_end(heap, end, || started.elapsed() >= LONGEST_CHECK);
        if pages < before {
            lock.truncate(pages);
        }
        (before, pages)
    })?;
    // The vacuum has just counted the rows, and none was on the pages that have gone.
    let (size, map) =
        (Size { pages, ..heap.recorded_size() }, visibility_map::count(heap, 0..pages));
    relstats::write(heap, &Statistics { size, map, has_index: None, horizon: None }, catalog_wait);
    Some(before - pages)
}

/// The block from which on no page has a tuple or a stub, going back to `least` at most.
pub fn occupied_end(heap: &Heap, least: Block, is_late: impl Fn() -> bool) -> Block {
    let (mut end, ring) = (heap.pages(), Ring::new(0));
    let least = least.max(end.saturating_sub(MOST_PAGES));
    while end > least {
        check_for_interrupts();
        let blocks = Vec::from_iter(end.saturating_sub(PAGES_PER_READ).max(least)..end);
        let occupied = Reader::new(heap, &ring, &blocks)
            .filter_map(|mut pin| Some(pin.block()).filter(|_| pin.share().page().is_occupied()));
        if let Some(block) = occupied.last() {
            return block + 1;
        }
        end = blocks[0];
        if is_late() {
            break;
        }
    }
    end
}
