//! `ANALYZE` of one relation, within a run's limits of time and of waiting.

use super::autovacuum;
use super::request::Request;
use crate::pg::Oid;
use crate::pg::catalog::{Class, Target, security};
use crate::pg::index::Index;
use crate::pg::process::lock::{Lock, Wait};
use crate::pg::process::server::Server;
use crate::pg::process::throttle::{Awaiting, commons, nap};
use crate::pg::process::watch::{Stop, Watch};
use crate::pg::runtime::error::{Code, Error};
use crate::pg::runtime::memory::in_scratch_memory;
use crate::pg::runtime::settings;
use crate::pg::runtime::transaction::{self, Transactions};
use crate::pg::sql::analyze;
use crate::pg::storage::buffer::Ring;
use crate::pg::storage::relation::{Relation, Unavailable};
use model::schedule::outcome::Need;
use std::time::{Duration, Instant};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Undone {
    /// The lock of this relation was not to be had.
    Locked(Oid),
    Stopped(Stop),
    /// Wraparound is so near that the server hands out no more.
    NoXid,
}

impl Undone {
    pub fn need(self) -> Need {
        match self {
            Undone::Locked(_) | Undone::Stopped(Stop::Waiter(_) | Stop::Pin) => Need::Release,
            Undone::Stopped(Stop::Deadline) | Undone::NoXid => Need::NextJob,
        }
    }
}

impl std::fmt::Display for Undone {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Undone::Locked(_) => write!(out, "another process holds a conflicting lock"),
            Undone::Stopped(stop) => stop.fmt(out),
            Undone::NoXid => write!(out, "the server refuses new transaction IDs"),
        }
    }
}

/// For `and_analyze` of `vacuum` and `run`, which have no other way to say what is left undone.
pub fn analyze(table: &Class, request: &Request, transactions: Transactions) {
    if let Err(why) = transactions.each(|| analyze_here(table.oid, request)) {
        let message = format!("vacuum_ext did not finish analyzing {}", table.name);
        Error::new(Code::ERRCODE_WARNING, message, "Run ANALYZE on it later.")
            .detail(format!("It stopped because {why}."))
            .notice();
    }
}

/// An `ANALYZE` keeps the share of the rate that it begins with, and holds the horizon until it ends.
/// The launcher begins its turns together, and most are over in a moment.
pub fn let_short_runs_pass(table: Oid) {
    const MANY_ROWS: f64 = 100_000.0;
    let is_large =
        || in_scratch_memory(|| Class::find(table)).is_some_and(|it| it.rows >= MANY_ROWS);
    let until = Instant::now() + Duration::from_millis(100);
    while commons::get().jobs() > 1 && Instant::now() < until && is_large() {
        nap(Duration::from_millis(10), Awaiting::Neighbour);
    }
}

/// Call it inside `each`. A table that is gone, or is not the caller's, needs nothing.
pub fn analyze_here(oid: Oid, request: &Request) -> Result<(), Undone> {
    if !Class::find(oid).is_some_and(|class| security::may_vacuum(&class)) {
        return Ok(());
    }
    if request.time_left() == Some(Duration::ZERO) {
        return Err(Undone::Stopped(Stop::Deadline));
    }
    // Unlike a vacuum, `ANALYZE` waits with a snapshot that counts. To give way to a concurrent
    // index build is then an outcome, and no error.
    let bounded = |wait| match wait {
        Wait::Yes if settings::lock_timeout().is_none() => Wait::AtMost(Duration::MAX),
        wait => wait,
    };
    let wait = || bounded(request.wait());
    let first =
        autovacuum::make_way(Target::table(oid, None), request, None).map_or(Wait::No, bounded);
    let table = match Relation::open(oid, Lock::Vacuum, first) {
        Ok(table) => table,
        Err(Unavailable::Dropped) => return Ok(()),
        Err(Unavailable::Locked) => return Err(Undone::Locked(oid)),
    };
    let (options, server) = (&request.options, Server::now());
    let others = [Index::oids(&table), table.class.descendants()].concat();
    let run = || {
        if let Some(&locked) = others.iter().find(|&&other| !Lock::Inspect.take(other, wait())) {
            return Err(Undone::Locked(locked));
        }
        let ring = Ring::new(options.ring_share_kb(&server, 1));
        let rate = options.rate(&server).share(commons::get().jobs()).as_settings();
        let analyze = || analyze::run(oid, options.verbose, options.lock_wait, rate, &ring);
        // Before 17, a database's owner could choose the functions that its expressions call.
        if request.is_job {
            security::with_safe_path(analyze)
        } else {
            analyze()
        }
        Ok(())
    };
    // A stop needs a subtransaction, and `ANALYZE` would give that an XID.
    if !transaction::may_write_in_subtransaction() {
        return run();
    }
    let held = others.iter().map(|&other| (other, Lock::Inspect));
    let watch = Watch::start(options.deadline, options.yield_to_locks, &table.class, held);
    watch.attempt(run).map_err(Undone::Stopped)?
}
