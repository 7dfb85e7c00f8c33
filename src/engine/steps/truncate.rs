//! Gives the empty pages at the end of a table back to the file system.
//!
//! Stands in for `should_attempt_truncation`, `lazy_truncate_heap` and `count_nondeletable_pages`.

use crate::engine::options::Options;
use crate::engine::plan::Plan;
use crate::pg::check_for_interrupts;
use crate::pg::heap::{Exclusive, Heap, VacuumHeap, visibility_map};
use crate::pg::process::server::Server;
use crate::pg::process::throttle::{Awaiting, nap};
use crate::pg::process::watch::Watch;
use crate::pg::runtime::inject;
use crate::pg::runtime::transaction::releasing_standbys;
use crate::pg::stats::progress::{Phase, Progress};
use crate::pg::stats::relstats;
use crate::pg::storage::buffer::{Pinned, Ring};
use crate::pg::storage::reader::Reader;
use model::Block;
use model::statistics::{Size, Statistics};
use std::time::{Duration, Instant};

/// As in core: the exclusive lock is worth it for this many pages, or this part of the table.
const WORTHWHILE_PAGES: Block = 1000;
const WORTHWHILE_FRACTION: Block = 16;
/// The lock is tried and never queued for, since every reader would queue behind us.
const LOCK_RETRY: Duration = Duration::from_millis(50);
const LOCK_PATIENCE: Duration = Duration::from_secs(5);
/// Other tables may need the rest of a time budget.
const BUDGET_FRACTION: u32 = 4;
/// Under the lock, waiters are looked for after each batch, once this long has passed.
const BATCH: Block = 32;
const LEAST_HOLD: Duration = Duration::from_millis(20);

/// A tail that looked empty. Everything is checked again under the exclusive lock, so the
/// vacuum's own lock may be released in between.
#[derive(Clone, Copy, Debug)]
pub struct Truncation {
    filenode: u32,
    pages: Block,
    /// The pages before this one are not worth looking at.
    keep: Block,
}

#[derive(Default)]
pub struct Truncated {
    pub pages: Block,
    /// The lock was not to be had in time, so some of the tail may be left.
    pub was_refused: bool,
}

impl Truncation {
    pub(in crate::engine) fn consider(plan: &Plan, keep: Block) -> Option<Self> {
        let (heap, pages) = (plan.heap, plan.pages);
        // The scan may have skipped the last page. Without a look at it, every run over a frozen
        // table would take the exclusive lock.
        (heap.may_truncate(plan.options.truncate)
            && pages - keep >= worthwhile(plan)
            && is_empty(heap, pages - 1, &Ring::new(0)))
        .then(|| Self { filenode: heap.filenode(), pages, keep })
    }

    pub fn perform(self, heap: &VacuumHeap, options: &Options) -> Truncated {
        // An index expression may have left a cursor open, whose pin would make this a PANIC.
        if heap.filenode() != self.filenode || heap.is_in_use() {
            return Truncated::default();
        }
        let progress = Progress::start(heap.oid());
        progress.phase(Phase::Truncate);
        let cut = || self.cut(heap, options);
        // The caller's transaction may go on for long.
        let truncated = if options.owns_transaction { cut() } else { releasing_standbys(cut) };
        if truncated.pages > 0 {
            // Finish has just counted the rows, and none was on the pages that have gone.
            let pages = self.pages - truncated.pages;
            let size = Size { pages, ..heap.recorded_size() };
            let map = visibility_map::count(heap, 0..pages);
            let statistics = Statistics { size, map, has_index: None, horizon: None };
            relstats::write(heap, &statistics, options.lock_wait);
        }
        truncated
    }

    fn cut(self, heap: &VacuumHeap, options: &Options) -> Truncated {
        let watch = Watch::start(options.deadline, options.yield_to_locks, &heap.class, []);
        let ring = Ring::new(options.ring_share_kb(&Server::now(), 1));
        let (mut pages, mut was_refused) = (self.pages, false);
        let left = options.deadline.map(|at| at.saturating_duration_since(Instant::now()));
        let patience = left.map_or(LOCK_PATIENCE, |left| LOCK_PATIENCE.min(left / BUDGET_FRACTION));
        inject::point("truncate", 0);
        loop {
            let Some(lock) = lock(heap, &watch, patience) else {
                was_refused = true;
                break;
            };
            // A table that has grown has rows at its end.
            if heap.pages() != pages {
                break;
            }
            let (end, gave_way) = self.occupied_end(heap, pages, (&lock, &watch), &ring);
            if end < pages {
                lock.truncate(end);
                pages = end;
            }
            if !gave_way {
                break;
            }
        }
        Truncated { pages: self.pages - pages, was_refused }
    }

    /// Walks back from `end`. Also says whether it stopped early to let somebody in.
    fn occupied_end(
        self,
        heap: &Heap,
        mut end: Block,
        (lock, watch): (&Exclusive, &Watch),
        ring: &Ring,
    ) -> (Block, bool) {
        let started = Instant::now();
        while end > self.keep {
            inject::point("truncate_batch", end);
            check_for_interrupts();
            if watch.stop().is_some() || (started.elapsed() >= LEAST_HOLD && lock.has_waiters()) {
                return (end, true);
            }
            // Each batch is read forwards, which is what storage is good at.
            let batch: Vec<Block> = (end.saturating_sub(BATCH).max(self.keep)..end).collect();
            let occupied = Reader::new(heap, ring, &batch).filter_map(|mut pin| {
                let block = pin.block();
                pin.share().page().is_occupied().then_some(block)
            });
            match occupied.last() {
                Some(block) => return (block + 1, false),
                None => end = batch[0],
            }
        }
        (end, false)
    }
}

fn worthwhile(plan: &Plan) -> Block {
    WORTHWHILE_PAGES.min(plan.pages / WORTHWHILE_FRACTION).max(plan.options.least_truncation).max(1)
}

fn is_empty(heap: &Heap, block: Block, ring: &Ring) -> bool {
    !Pinned::read(heap, block, ring).share().page().is_occupied()
}

/// How many pages a run would give back at least, if it would truncate with nothing to remove.
pub fn empty_tail(plan: &Plan, ring: &Ring) -> Option<Block> {
    let (heap, least) = (plan.heap, worthwhile(plan));
    let mut tail = (plan.pages.checked_sub(least)?..plan.pages).rev();
    (heap.may_truncate(plan.options.truncate) && tail.all(|block| is_empty(heap, block, ring)))
        .then_some(least)
}

fn lock<'h>(heap: &'h VacuumHeap, watch: &Watch, patience: Duration) -> Option<Exclusive<'h>> {
    let started = Instant::now();
    while watch.stop().is_none() && started.elapsed() < patience {
        if let Some(lock) = heap.try_exclusive() {
            return Some(lock);
        }
        nap(LOCK_RETRY, Awaiting::TruncationLock);
    }
    None
}
