//! The one way to a heap's pages, for every caller: lock it, check it, become its owner, run the
//! engine, and keep what that has learnt.
//!
//! Stands in for `vacuum_rel`.

use super::autovacuum;
use super::history::journal::Journal;
use super::request::Request;
use crate::engine::options::Options;
use crate::engine::report::Report;
use crate::engine::{fresh, leader, verbose};
use crate::inspect::blockers::{self, Purpose};
use crate::pg::Oid;
use crate::pg::catalog::security::{self, SearchPath};
use crate::pg::catalog::{self, Class, Kind, Target};
use crate::pg::heap::{Heap, VacuumHeap};
use crate::pg::index::Index;
use crate::pg::process::lock::{self, Lock, Wait};
use crate::pg::process::server::Server;
use crate::pg::process::watch::{Stop, Watch};
use crate::pg::runtime::error::{Code, Error};
use crate::pg::runtime::transaction::{Transactions, attempt};
use crate::pg::sql::{other_method, store};
use crate::pg::stats::progress::Progress;
use crate::pg::stats::{self, aging};
use crate::pg::storage::buffer::Ring;
use crate::pg::storage::relation::{Relation, Unavailable};
use model::outcome::Outcome;
use model::policy::fresh::Visit;
use model::policy::memory::{Memory, WideHorizon};
use std::time::{Duration, Instant};

pub const TOO_LATE: &str = "The time budget ran out before its turn.";

/// Vacuums one heap, in a transaction of its own if the journal's call gives it one. A refusal comes
/// back as `Err`, and has changed nothing. A procedure commits, so it gets an error back in the
/// report, to record. In the caller's transaction the truncation is left there, for `truncate`.
pub fn vacuum(
    target: Target,
    request: &Request,
    journal: &mut Journal,
    memory: &mut Memory,
) -> Result<Report, Error> {
    let (transactions, started) = (journal.transactions, Instant::now());
    let run = |memory: &mut Memory| lock_and_vacuum(target, request, transactions, memory);
    let mut report = match transactions {
        // With no memory of earlier runs, the engine spares the indexes only when core would.
        Transactions::Statement => transactions.each_vacuum(|| run(memory)),
        Transactions::Callers => {
            journal.changing(target.oid, memory, |it| transactions.each(|| run(it)))
        }
        Transactions::Procedure => {
            let (relation, reason) = (target.oid.to_u32(), "It did not come to its end.".into());
            let began =
                Report { relation, started_at: Some(store::clock()), reason, ..Report::default() };
            let _last_words = journal.if_terminated(vec![(target, began.clone())]);
            let run = |memory: &mut Memory| transactions.each_vacuum(|| attempt(|| run(memory)));
            journal.changing(target.oid, memory, run).unwrap_or_else(|error| {
                Ok(Report {
                    elapsed_ms: started.elapsed().as_millis() as u64,
                    ..began.failed(error)
                })
            })
        }
    }?;
    name_holder(target, &mut report, transactions);
    Ok(Report { parent: target.parent.map(Oid::to_u32), ..report })
}

fn lock_and_vacuum(
    target: Target,
    request: &Request,
    transactions: Transactions,
    memory: &mut Memory,
) -> Result<Report, Error> {
    let owns_transaction = transactions != Transactions::Callers;
    let mut options = Options { owns_transaction, ..request.options };
    let first_block = memory.next_block().filter(|_| request.is_job).unwrap_or(options.first_block);
    let untouched =
        |outcome, why: &str| Ok(Report::untouched(target.oid, outcome, first_block, why.into()));
    if request.time_left() == Some(Duration::ZERO) {
        return untouched(Outcome::OutOfTime, TOO_LATE);
    }
    if request.is_job && !claim(target.oid) {
        return untouched(Outcome::Locked, "Another maintain job is at work on it.");
    }
    // DDL on a parent locks the partitions one by one, and must not wait for us at each.
    if let Some(parent) = target.parent.filter(|_| options.yield_to_locks)
        && let Err(Unavailable::Locked) =
            open_visibly(target, parent, Lock::Index, || request.wait())
    {
        return untouched(Outcome::Locked, "Another process has locked its parent.");
    }
    let mut why = "Another process holds a conflicting lock.";
    let wait = || {
        autovacuum::make_way(target, request, Some(memory)).unwrap_or_else(|| {
            why = "An autovacuum is at work on it, and is left alone.";
            Wait::No
        })
    };
    let Some(relation) = open(target, wait)? else { return untouched(Outcome::Locked, why) };
    // The server's `VACUUM` leaves a table's own ages to autovacuum.
    if transactions != Transactions::Statement {
        options.own_ages = aging::own_ages(target);
    }
    if request.is_job && relation.class.kind == Kind::OtherStorage {
        return Ok(hand_to_core(&relation, &options));
    }
    let heap = VacuumHeap::new(relation)?;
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
            return untouched(
                stop.outcome(),
                &format!("One of its indexes is locked, and {stop}."),
            );
        }
    };
    let (file, frozen) =
        (store::file(heap.filenode()), store::widen_horizon(heap.frozen_horizon()));
    let window =
        Some(memory.check_against(file, frozen, || heap.pages())).filter(|_| request.is_job);
    if let Some(pass) = window {
        (options.first_block, options.resumes) = (pass.next_block, true);
        // One unfrozen page that is skipped would void what the earlier windows proved.
        (options.evidence, options.scan_unfrozen) =
            (pass.evidence.map(WideHorizon::narrow), pass.evidence.is_some());
        (options.was_stalled, options.has_left_stubs) = (pass.stalled, pass.has_left_stubs);
        options.autovacuum_rule = (pass.stalled || pass.has_left_stubs)
            .then(|| stats::autovacuum::rule(target))
            .flatten();
    }
    verbose::starting(&heap, &options);
    let (past, started_at) = (memory.past(file), Some(store::clock()));
    memory.begin();
    let run = || leader::vacuum(&heap, indexes, &options, &past);
    let is_as_core = options.path_as_in_core || transactions == Transactions::Statement;
    let path = if is_as_core { SearchPath::AsInCore } else { SearchPath::Catalog };
    let mut report = security::as_owner_of(&heap.class, path, run);
    if window.is_some() && options.first_block > 0 {
        report.has_resumed = true;
        report.remark(&format!("it went on from block {}", options.first_block));
    }
    if let Some(block) =
        report.learned.take().and_then(|run| memory.learn(run, window, store::clock()))
    {
        report.next_block = memory.next_block();
        report.remark(&format!(
            "so that freezing gets through the table, the stubs before block {block} are left for \
             a longer window"
        ));
    }
    verbose::finished(&heap, &options, &report);
    // In the caller's transaction the lock goes at once: there may be thousands of heaps.
    if owns_transaction {
        truncate_open(&heap, &options, &mut report);
        heap.keep_lock();
    }
    Ok(Report { started_at, ..report })
}

/// The launcher's visit to a heap's new rows, with the milliseconds that it slept. `None` if the
/// heap is not to be had at once. Call it inside `each_vacuum`.
pub fn freeze_new_rows(target: Target, options: &Options, horizon: u32) -> Option<(Visit, f64)> {
    let relation = claim(target.oid).then(|| open(target, || Wait::No))?.ok()??;
    let heap = VacuumHeap::new(relation).ok()?;
    heap.keep_lock();
    Some(fresh::freeze(&heap, options, horizon))
}

fn hand_to_core(table: &Relation, options: &Options) -> Report {
    let (server, started_at) = (Server::now(), Some(store::clock()));
    let (clock, ring) =
        (aging::clock(None, options.own_ages), Ring::new(options.ring_share_kb(&server, 1)));
    let vacuum = || other_method::vacuum(table, clock, options.rate(&server), &ring);
    let watch = Watch::start(options.deadline, options.yield_to_locks, &table.class, []);
    let stop =
        watch.attempt(|| security::as_owner_of(&table.class, SearchPath::Catalog, vacuum)).err();
    table.keep_lock();
    let outcome = stop.map_or(Outcome::Done, Stop::outcome);
    let reason = "It is not stored as a heap, so its access method had the work.".into();
    Report { relation: table.oid().to_u32(), outcome, reason, started_at, ..Report::default() }
}

/// A job that waited for another's lock would make it yield. A dropped heap is anybody's.
pub fn claim(table: Oid) -> bool {
    Class::find(table).is_none_or(|class| lock::claim(&class, false))
}

/// `None` if the lock is not to be had.
fn open(target: Target, wait: impl FnOnce() -> Wait) -> Result<Option<Relation>, Error> {
    // Also before the lock, so that nobody can queue for a table that is not theirs.
    let check_right = || {
        let class = Class::find(target.right_on).ok_or_else(|| catalog::dropped(target.oid))?;
        security::check_may_vacuum(&class)
    };
    check_right()?;
    match open_visibly(target, target.oid, Lock::Vacuum, wait) {
        Ok(relation) => check_right().map(|()| Some(relation)),
        Err(Unavailable::Dropped) => Err(catalog::dropped(target.oid)),
        Err(Unavailable::Locked) => Ok(None),
    }
}

/// While it waits, the heap has a row in `progress`.
fn open_visibly(
    heap: Target,
    oid: Oid,
    lock: Lock,
    wait: impl FnOnce() -> Wait,
) -> Result<Relation, Unavailable> {
    Relation::open(oid, lock, Wait::No).or_else(|why| {
        let Unavailable::Locked = why else { return Err(why) };
        let _shown = Progress::start(heap.oid);
        Relation::open(oid, lock, wait())
    })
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

/// Does the truncation that `vacuum` left. In the caller's transaction this comes last: if the
/// server lists its locks for the standbys meanwhile, they hold this one until that transaction ends.
pub fn truncate(target: Target, options: &Options, report: &mut Report) {
    match open(target, || Wait::No).and_then(|open| open.map(VacuumHeap::new).transpose()) {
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
    let any_holder = || lock_holder(target.oid, Purpose::Truncation, transactions);
    let holder = match report.outcome {
        // No view shows a pin, but whoever has one has a lock too.
        _ if report.pin.is_some() => {
            any_holder().map(|holder| format!("{holder}, and may have the pin"))
        }
        Outcome::Locked => [target.oid]
            .into_iter()
            .chain(target.parent)
            .find_map(|table| lock_holder(table, Purpose::Vacuum, transactions)),
        _ if report.is_untruncated => any_holder(),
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
