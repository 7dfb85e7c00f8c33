//! Waits until no snapshot needs the row versions that are dead by now.

use super::account::Halt;
use super::work::{TRANSACTIONS, Work, patience};
use crate::inspect::advice::Holder;
use crate::inspect::blockers::{self, Blocker};
use crate::pg::catalog::Class;
use crate::pg::heap::Heap;
use crate::pg::heap::moving::transaction::flush_commits;
use crate::pg::process::lock::{Lock, Wait};
use crate::pg::process::throttle::Awaiting;
use crate::pg::runtime::transaction::attempt;
use crate::pg::runtime::{inject, settings};
use crate::pg::sql::store::widen;
use crate::pg::stats::aging;
use crate::pg::storage::relation::Relation;
use model::layout::xid::Xid;
use model::policy::aging::OwnAges;
use std::time::{Duration, Instant};

const POLL: Duration = Duration::from_millis(10);
const LONGEST_POLL: Duration = Duration::from_secs(1);
/// A long time budget buys more patience.
const BUDGET_FRACTION: u32 = 4;

/// The horizon at which an earlier wait was given up. While it stays there, later
/// partitions do not wait for it again.
#[derive(Default)]
pub struct Outlasted(Option<Xid>);

pub fn wait(work: &Work, outlasted: &mut Outlasted) -> Result<(), Halt> {
    flush_commits();
    // A standby needs one interval to report at all.
    let usual = patience(settings::feedback_interval() * 2);
    let longest = usual.max(work.request.time_left().unwrap_or_default() / BUDGET_FRACTION);
    let (started, table, mut goal) = (Instant::now(), work.target().right_on, None);
    loop {
        // In such a transaction our own snapshot does not count.
        let xids = TRANSACTIONS.each_vacuum(|| {
            let heap = Heap::new(Relation::open(table, Lock::Inspect, Wait::No).ok()?).ok()?;
            Some(aging::clock(Some(&heap), OwnAges::default()).xids)
        });
        // The vacuum that follows deals with a table that is locked or gone.
        let Some(xids) = xids else { return Ok(()) };
        let oldest = Xid(xids.oldest);
        if !oldest.precedes(*goal.get_or_insert(Xid(xids.next))) {
            return Ok(());
        }
        let rest = (started.elapsed() / 10).clamp(POLL, LONGEST_POLL);
        let is_late = work.request.time_left().is_some_and(|left| left <= rest);
        if outlasted.0.is_some_and(|stuck| !stuck.precedes(oldest))
            || started.elapsed() >= longest
            || (is_late && started.elapsed() > LONGEST_POLL)
        {
            outlasted.0 = Some(oldest);
            let find = || {
                blockers::of_horizon(&blockers::of_cleanup(), &Class::find(table)?, oldest).cloned()
            };
            let blocker = TRANSACTIONS.each(|| attempt(find)).unwrap_or_else(|error| error.raise());
            return Err(Halt::HeldBack(
                Holder { blocker, xid: oldest.0 }.clause(" with an old snapshot"),
            ));
        }
        inject::point("shrink_horizon", 0);
        work.sleep(rest, Awaiting::Neighbour)?;
    }
}

/// A new index lacks the rows that were deleted before `next`, and the server's wait for older
/// snapshots leaves out a standby's. Those with feedback get time to end, and any other a conflict.
pub fn leave_standbys_behind(work: &Work, next: Xid, longest: Duration) -> Result<(), Halt> {
    /// Replay misses a snapshot that is imported while it waits, until the next record.
    const RECORDS: u64 = 8;
    let started = Instant::now();
    let find = || {
        let is_older = |it: &Blocker| it.is_feedback() && it.holds_rows_before(next);
        blockers::of_cleanup().into_iter().find(is_older)
    };
    while let Some(standby) = TRANSACTIONS.each(|| attempt(find)).unwrap_or_else(|it| it.raise()) {
        if started.elapsed() >= longest.max(settings::feedback_interval() * 2) {
            let why =
                format!("an index was not replaced, as {} has an old snapshot", standby.name());
            return Err(Halt::HeldBack(why));
        }
        work.sleep((started.elapsed() / 10).clamp(POLL, LONGEST_POLL), Awaiting::Neighbour)?;
    }
    let newest = (1..).map(|back| Xid(next.0.wrapping_sub(back))).find(|it| it.is_normal());
    let newest = widen(newest.expect("only three XIDs are special"));
    work.turn_within(Wait::No, |open| open.heap.announce_removal(newest, RECORDS))
}
