//! Builds a twin of an index beside the application, and puts it in the index's place.
//!
//! A stop ends only the step's subtransaction, so the caller still has the rebuild's locks.

use crate::jobs::messages::name_of;
use crate::jobs::shrink::account::Halt;
use crate::jobs::shrink::horizon;
use crate::jobs::shrink::queue::{self, Queue};
use crate::jobs::shrink::work::{Open, TRANSACTIONS, Work, patience};
use crate::pg::Oid;
use crate::pg::catalog::replication::Incoming;
use crate::pg::catalog::{Class, security};
use crate::pg::heap::moving::transaction::flush_commits;
use crate::pg::index::Index;
use crate::pg::index::inspected::Inspected;
use crate::pg::index::rebuild::Rebuild;
use crate::pg::process::deadlock::Pace;
use crate::pg::process::lock::{Excluding, Lock, Wait};
use crate::pg::process::watch::Watch;
use crate::pg::runtime::inject;
use crate::pg::sql::store;
use crate::pg::stats::progress::{BuildPhase, Phase};
use model::layout::xid::Xid;
use std::rc::Rc;
use std::time::{Duration, Instant};

/// A whole build is at stake.
const TO_SWAP: Queue = Queue::new(Excluding::Writers, Duration::from_secs(60));

pub fn replace(work: &mut Work, heap: &Class, index: &Class) -> Result<(), Halt> {
    let (path, is_job, started) = (work.order.search_path(), work.request.is_job, Instant::now());
    work.pause()?;
    let Some(rebuild) = begin(work, index.oid)? else { return Ok(()) };
    let watch = Rc::new(watch(work, heap, &[index.oid, rebuild.new]));
    work.watch = Some(Rc::clone(&watch));
    let backdrop = work.backdrop(Phase::Rebuild);
    let show = |phase| backdrop.show_rebuild(rebuild.new, rebuild.method, phase);
    // A job has other work, and waits for no longer than it would take to begin anew.
    let longest = || patience(TO_SWAP.patience).max(started.elapsed());
    let wait = |phase, body: &dyn Fn()| {
        show(phase);
        let wait = if is_job { Wait::AtMost(longest()) } else { Wait::Yes };
        watch.attempt(|| wait.bound(Pace::Gentle, body)).map_err(Halt::Stopped)
    };
    let scan = |phase, body: &mut dyn FnMut()| {
        show(phase);
        let body = || step(&watch, || security::as_owner_of(heap, path, body));
        match rebuild.is_plain {
            true => TRANSACTIONS.each_index_build(body),
            false => TRANSACTIONS.each(body),
        }
    };
    wait(BuildPhase::AwaitWriters, &|| rebuild.await_holders(Excluding::Writers))?;
    scan(BuildPhase::Build, &mut || rebuild.build())?;
    wait(BuildPhase::AwaitWritersAgain, &|| rebuild.await_holders(Excluding::Writers))?;
    let (mut oldest, mut next) = (0, 0);
    scan(BuildPhase::Complete, &mut || (oldest, next) = rebuild.complete())?;
    wait(BuildPhase::AwaitSnapshots, &|| rebuild.await_snapshots(oldest))?;
    horizon::leave_standbys_behind(work, Xid(next), longest())?;
    inject::point("shrink_swap", 0);
    fenced(work, rebuild.is_unique, || rebuild.swap())?;
    work.account.rebuilt.push(index.name.clone());
    wait(BuildPhase::AwaitReaders, &|| rebuild.await_holders(Excluding::Everybody))?;
    inject::point("shrink_retire", 0);
    fenced(work, false, || rebuild.retire_old())?;
    inject::point("shrink_retired", 0);
    wait(BuildPhase::AwaitReadersAgain, &|| rebuild.await_holders(Excluding::Everybody))?;
    TRANSACTIONS.each(|| step(&watch, || rebuild.finish()))
}

fn watch(work: &Work, heap: &Class, indexes: &[Oid]) -> Watch {
    let (options, table) = (&work.request.options, work.target().right_on);
    let held = indexes.iter().chain([&table]).map(|&oid| (oid, Lock::Vacuum));
    let watch = Watch::start(options.deadline, options.yield_to_locks, heap, held);
    watch.yield_to_snapshots();
    if work.request.is_job {
        watch.yield_to_autovacuum();
    }
    watch
}

fn step<R>(watch: &Watch, body: impl FnOnce() -> R) -> Result<R, Halt> {
    // No stop could end the wait for a synchronous standby.
    store::commit_locally();
    watch.attempt(|| Wait::Yes.bound(Pace::Gentle, body)).map_err(Halt::Stopped)
}

/// `None` if the index has been dropped since it was measured, or is on its way out.
fn begin(work: &Work, old: Oid) -> Result<Option<Rebuild>, Halt> {
    let add_twin = |open: Open| {
        let index = Inspected::open(old, Wait::Yes).ok().filter(Inspected::is_valid)?;
        Some(Rebuild::begin(open.table, open.heap, &index, work.order.search_path()))
    };
    work.turn_within(work.request.wait(), |open| {
        let begun = step(&watch(work, &open.heap.class, &[old]), || add_twin(open))?;
        if let Some(rebuild) = begun.as_ref().filter(|it| could_mislead_apply(open, old, it.new)) {
            rebuild.retract();
            let why = "replication could use an unfinished index of it, as it has no primary key";
            return Err(Halt::HeldBack(why.into()));
        }
        Ok(begun)
    })?
}

/// Without a key, an apply worker takes the live index with the lowest OID, finished or not. That
/// could be the twin once OIDs have wrapped, or somebody's invalid index once the old one is gone.
fn could_mislead_apply(open: Open, old: Oid, new: Oid) -> bool {
    let is_valid = |oid| Inspected::open(oid, Wait::No).is_ok_and(|index| index.is_valid());
    let others_are_valid =
        || Index::oids(open.heap).into_iter().all(|it| it == new || is_valid(it));
    is_applied(open)
        && !Inspected::of(open.heap).any(|index| index.is_key_for_apply())
        && (new.to_u32() < old.to_u32() || !others_are_valid())
}

fn is_applied(open: Open) -> bool {
    !open.heap.class.is_toast && Incoming::of(&open.table.class).is_possible()
}

/// No writer may be halfway through a row when the index that guards it, or finds it, changes.
fn fenced(work: &mut Work, guards_rows: bool, change: impl Fn()) -> Result<(), Halt> {
    let turn = |work: &mut Work, wait| {
        work.turn_within(Wait::No, |open| {
            store::commit_lazily();
            let is_applied = is_applied(open);
            queue::within(wait, || {
                if guards_rows || is_applied {
                    open.heap.fence_writers();
                }
                change();
            })
        })
    };
    let target = work.target();
    let changed = TO_SWAP.persist(work, target.oid, turn)?;
    flush_commits();
    changed.ok_or_else(|| {
        let name = name_of(target.right_on);
        Halt::HeldBack(format!(
            "a rebuild was not finished, as the writers of {name} stayed for longer than lock_timeout"
        ))
    })
}
