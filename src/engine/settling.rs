//! Finds the newest horizon from before which no XID can come to a page any more.
//!
//! Core has no such step. `heap_update` copies a running multixact to the new version of a row, with
//! the members that have finished, so an old XID can land on a page that a vacuum has left behind.

use super::options::Options;
use crate::pg::heap::Heap;
use crate::pg::process::throttle::{Awaiting, nap};
use crate::pg::sql::store::widen;
use crate::pg::stats::aging;
use model::layout::xid::{Cutoffs, Xid};
use model::policy::settling::{Mark, Settling};
use std::time::{Duration, Instant};

/// A short wait can spare a large table a second pass over several windows.
const PATIENCE_PER_PAGE: Duration = Duration::from_micros(2);
const MOST_PATIENCE: Duration = Duration::from_secs(1);
const BUDGET_FRACTION: u32 = 20;
const POLL: Duration = Duration::from_millis(2);

#[derive(Clone, Copy, Debug)]
pub struct Settled {
    pub xid: Xid,
    /// For the next run.
    pub settling: Settling,
}

impl Settled {
    pub fn nothing(cutoffs: &Cutoffs) -> Self {
        Self { xid: cutoffs.table.xid, settling: Settling::default() }
    }

    /// Call it after the cutoffs are taken, and before the size and the map are read.
    pub fn find(heap: &Heap, cutoffs: &Cutoffs, options: &Options, before: Settling) -> Self {
        let (started, mut open) = (Instant::now(), aging::open_multixacts());
        let mark = Mark { xid: widen(cutoffs.oldest.xid), next_mxid: open.next.0 };
        if let Some(deadline) = options.deadline
            && options.resumes
            && options.first_block == 0
            && !open.settles(mark)
        {
            let share = deadline.saturating_duration_since(started) / BUDGET_FRACTION;
            let patience = (PATIENCE_PER_PAGE * heap.pages()).min(MOST_PATIENCE).min(share);
            while !open.settles(mark) && started.elapsed() + POLL <= patience {
                nap(POLL, Awaiting::Neighbour);
                open = aging::open_multixacts();
            }
        }
        let settling = before.after(mark, open);
        let xid = settling.settled.unwrap_or(0).max(widen(cutoffs.table.xid)).min(mark.xid);
        Self { xid: Xid(xid as u32), settling }
    }
}
