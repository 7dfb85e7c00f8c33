//! Waits until no snapshot needs the row versions that are dead by now.

use super::account::Halt;
use super::work::{TRANSACTIONS, Work, patience};
use crate::inspect::advice::Holder;
use crate::inspect::blockers;
use crate::pg::catalog::Class;
use crate::pg::heap::Heap;
use crate::pg::heap::moving::transaction::flush_commits;
use crate::pg::process::lock::{Lock, Wait};
use crate::pg::process::throttle::Awaiting;
use crate::pg::runtime::transaction::attempt;
use crate::pg::runtime::{inject, settings};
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
