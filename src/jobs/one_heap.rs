//! The one way to a heap's pages: lock it, check it, become its owner, run the engine.
//!
//! Stands in for `vacuum_rel`.

use super::history::state::State;
use super::request::Request;
use super::verbose;
use crate::engine::leader;
use crate::engine::options::Options;
use crate::engine::report::{Outcome, Report};
use crate::inspect::blockers::{self, Purpose};
use crate::pg::Oid;
use crate::pg::catalog::security::{self, SearchPath};
use crate::pg::catalog::{self, Class, Target};
use crate::pg::heap::{Heap, VacuumHeap};
use crate::pg::index::Index;
use crate::pg::process::lock::{Lock, Wait};
use crate::pg::process::watch::{Stop, Watch};
use crate::pg::runtime::error::{Code, Error};
use crate::pg::runtime::transaction::{Transactions, attempt};
use crate::pg::sql::store;
use crate::pg::stats::aging;
use crate::pg::stats::progress::Progress;
use crate::pg::storage::relation::{Relation, Unavailable};
use std::time::{Duration, Instant};

pub const TOO_LATE: &str = "The time budget ran out before its turn.";

/// Vacuums one heap, in a transaction of its own if `transactions` gives it one. A refusal comes
/// back as `Err`, and has changed nothing. In the caller's transaction the truncation is left in
/// the report, for `truncate`. `state` is brought up to date.
pub fn vacuum(
    target: Target,
    request: &Request,
    transactions: Transactions,
    state: &mut State,
) -> Result<Report, Error> {
    transactions.each_vacuum(|| vacuum_here(target, request, transactions, state))
}

/// The same, for a caller that is inside `each_vacuum` already.
pub fn vacuum_here(
    target: Target,
    request: &Request,
    transactions: Transactions,
    state: &mut State,
) -> Result<Report, Error> {
    let owns_transaction = transactions != Transactions::Callers;
    let mut options = Options { owns_transaction, ..request.options };
    let parent = target.parent.map(Oid::to_u32);
    let untouched = |outcome: Outcome, reason: &str| {
        let first_block = request.options.first_block;
        Ok(Report { parent, ..Report::untouched(target.oid, outcome, first_block, reason.into()) })
    };
    if request.time_left() == Some(Duration::ZERO) {
        return untouched(Outcome::OutOfTime, TOO_LATE);
    }
    // DDL on a parent locks the partitions one by one, and must not wait for us at each.
    if let Some(parent) = target.parent.filter(|_| options.yield_to_locks)
        && let Err(Unavailable::Locked) = open_visibly(target, parent, Lock::Index, request.wait())
    {
        return untouched(Outcome::Locked, "Another process has locked its parent.");
    }
    let Some(heap) = open(target, request.wait())? else {
        return untouched(Outcome::Locked, "Another process holds a conflicting lock.");
    };
    // A worker would wait for our own pin for ever, unseen by the deadlock detector.
    if heap.is_in_use() {
        Error::new(
            Code::ERRCODE_OBJECT_IN_USE,
            format!("cannot vacuum {} while a query of this connection is reading it", heap.name()),
            "Close the cursors on it, and do not select from it in the same statement.",
        )
        .raise();
    }
    let indexes = match open_indexes(&heap, &options) {
        Ok(Some(indexes)) => indexes,
        Ok(None) => return untouched(Outcome::Locked, "One of its indexes is locked."),
        Err(stop) => {
            return untouched(stop.into(), &format!("One of its indexes is locked, and {stop}."));
        }
    };
    // The server's `VACUUM` leaves a table's own ages to autovacuum.
    if transactions != Transactions::Statement {
        options.own_ages = aging::own_ages(target);
    }
    state.check_against(&heap);
    let window = target.resumes.then(|| state.open_window(&heap, &mut options));
    verbose::starting(&heap, &options);
    let (past, started_at) = (state.past(&heap), Some(store::clock()));
    state.begin();
    let run = || leader::vacuum(&heap, indexes, &options, &past);
    let is_as_core = options.path_as_in_core || transactions == Transactions::Statement;
    let path = if is_as_core { SearchPath::AsInCore } else { SearchPath::Catalog };
    let mut report = security::as_owner_of(&heap.class, path, run);
    state.learn(&mut report, window);
    verbose::finished(&heap, &options, &report);
    // In the caller's transaction the lock goes at once: there may be thousands of heaps.
    if owns_transaction {
        truncate_open(&heap, &options, &mut report);
        heap.keep_lock();
    }
    Ok(Report { parent, started_at, ..report })
}

/// `None` if the lock is not to be had.
fn open(target: Target, wait: Wait) -> Result<Option<VacuumHeap>, Error> {
    // Also before the lock, so that nobody can queue for a table that is not theirs.
    let check_right = || {
        let class = Class::find(target.right_on).ok_or_else(|| catalog::dropped(target.oid))?;
        security::check_may_vacuum(&class)
    };
    check_right()?;
    let relation = match open_visibly(target, target.oid, Lock::Vacuum, wait) {
        Ok(relation) => relation,
        Err(Unavailable::Dropped) => return Err(catalog::dropped(target.oid)),
        Err(Unavailable::Locked) => return Ok(None),
    };
    check_right()?;
    VacuumHeap::new(relation).map(Some)
}

/// While it waits, the heap has a row in `progress`.
fn open_visibly(heap: Target, oid: Oid, lock: Lock, wait: Wait) -> Result<Relation, Unavailable> {
    match Relation::open(oid, lock, Wait::No) {
        Err(Unavailable::Locked) if wait != Wait::No => {
            let _shown = Progress::start(heap.oid);
            Relation::open(oid, lock, wait)
        }
        opened => opened,
    }
}

/// `ALTER INDEX` locks an index without its table. `Ok(None)` if that lock is not to be had.
fn open_indexes(heap: &Heap, options: &Options) -> Result<Option<Vec<Index>>, Stop> {
    let open = |wait| Index::open_all(heap, Lock::Index, wait);
    loop {
        if let Some(indexes) = open(Wait::No) {
            return Ok(Some(indexes));
        }
        let _shown = Progress::start(heap.oid());
        let watch = Watch::start(options.deadline, options.yield_to_locks, &heap.class, []);
        if !watch.can_stop() {
            return Ok(open(options.lock_wait));
        }
        // What is opened in the watch's subtransaction cannot outlive it.
        if !watch.attempt(|| open(options.lock_wait).is_some())? {
            return Ok(None);
        }
    }
}

/// Does the truncation that `vacuum` left. A standby holds the exclusive lock until our
/// transaction ends, so in the caller's transaction this comes last.
pub fn truncate(target: Target, options: &Options, report: &mut Report) {
    match open(target, Wait::No) {
        Ok(Some(heap)) => truncate_open(&heap, options, report),
        Ok(None) => report.refuse_truncation(),
        Err(_dropped) => {}
    }
}

fn truncate_open(heap: &VacuumHeap, options: &Options, report: &mut Report) {
    if let Some(truncation) = report.truncation.take() {
        let started = Instant::now();
        let truncated = truncation.perform(heap, options);
        report.pages_truncated = truncated.pages;
        if truncated.was_refused {
            report.refuse_truncation();
        }
        report.elapsed_ms += started.elapsed().as_millis() as u64;
        verbose::truncated(heap, options, report);
    }
}

/// Adds to the reason who was in the way. Call it outside `each`.
pub fn name_holder(target: Target, report: &mut Report, transactions: Transactions) {
    let holder = match report.outcome {
        Outcome::Locked => [target.oid]
            .into_iter()
            .chain(target.parent)
            .find_map(|table| lock_holder(table, Purpose::Vacuum, transactions)),
        _ if report.is_untruncated => lock_holder(target.oid, Purpose::Truncation, transactions),
        _ => None,
    };
    holder.inspect(|holder| report.remark(holder));
}

/// The caller may lack the right to look, which must not end its work.
pub fn lock_holder(table: Oid, purpose: Purpose, transactions: Transactions) -> Option<String> {
    match transactions.each(|| attempt(|| blockers::of_lock(table, purpose))) {
        Err(error) if error.code == Code::ERRCODE_QUERY_CANCELED => error.raise(),
        holder => holder.ok().flatten(),
    }
}
