//! `start`, `stop`, `resume` and the view, in the caller's connection.
//!
//! The first three claim the store's state until their transaction ends. The launcher reads its
//! charter only while that is free, so it sees neither an uncommitted one nor an outdated one.

use super::charter::Charter;
use crate::pg::Oid;
use crate::pg::catalog::{self, security};
use crate::pg::process::background::launcher;
use crate::pg::process::background::seat::{Occupant, Seat, Status};
use crate::pg::process::throttle::{Awaiting, nap};
use crate::pg::runtime::error::{Code, Error};
use crate::pg::runtime::text::sentence;
use crate::pg::runtime::transaction::{attempt, is_standby};
use crate::pg::sql::store::log::Log;
use crate::pg::sql::store::{self, Store};
use serde::Serialize;
use std::time::{Duration, Instant};

/// For a launcher to take its seat, or to end its runs.
const PATIENCE: Duration = Duration::from_secs(10);
const LEAVING: Duration = Duration::from_secs(2);
const POLL: Duration = Duration::from_millis(10);

pub fn start(charter: &Charter) {
    let (seat, caller) = (Seat::get(), Caller::now());
    // One that has just been stopped may not have seen that yet.
    wait_until(LEAVING, || seat.occupant().as_ref().is_none_or(is_here));
    store::change("vacuum_ext.start()", |store| {
        caller.claim(&store.state);
        refuse_if_elsewhere(seat);
        charter.write(&store.state);
    });
    seat.call();
    launch(seat);
}

/// The runs end now. The launcher ends once it has read that this is committed.
pub fn stop() {
    let (seat, caller) = (Seat::get(), Caller::now());
    let was_started = store::change("vacuum_ext.stop()", |store| {
        // Whoever has nothing to stop does not get the claim.
        let started = caller.charter(&store.state).and_then(|_| caller.claim(&store.state));
        started.map(|it| Charter { is_stopped: true, ..it }.write(&store.state)).is_some()
    });
    if !was_started {
        refuse_if_elsewhere(seat);
    } else if let Some(Occupant { pid, .. }) = seat.occupant().filter(is_here) {
        seat.ask_to_halt(pid);
        wait_until(PATIENCE, || !seat.is_asked_to_halt() || seat.occupant().is_none());
    }
}

pub fn resume() {
    let seat = Seat::get();
    let charter = store::change("vacuum_ext.resume()", |store| {
        store.state.claim(true);
        Charter::read(&store.state)
    });
    match charter {
        Some(charter) if charter.is_stopped => {}
        Some(_) => launch(seat),
        None => Error::new(
            Code::ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
            "the launcher has never been started in this database",
            "Run SELECT vacuum_ext.start(). A dump does not have its arguments.",
        )
        .raise(),
    }
}

/// The store is written with its owner's rights, so this is taken before.
struct Caller {
    role: Oid,
    is_superuser: bool,
}

impl Caller {
    fn now() -> Self {
        Self { role: security::current_role().0, is_superuser: security::is_superuser() }
    }

    /// `None` if it is stopped. It is refused to all but its role and superusers.
    fn charter(&self, state: &Log) -> Option<Charter> {
        let charter = Charter::read(state).filter(|charter| !charter.is_stopped)?;
        if charter.role != self.role && !self.is_superuser {
            Error::new(
                Code::ERRCODE_INSUFFICIENT_PRIVILEGE,
                "permission denied: another role has started the launcher",
                "Only that role or a superuser may change or stop it. See vacuum_ext.launcher.",
            )
            .raise();
        }
        Some(charter)
    }

    fn claim(&self, state: &Log) -> Option<Charter> {
        state.claim(true);
        self.charter(state)
    }
}

fn is_here(occupant: &Occupant) -> bool {
    occupant.home == catalog::this_database().0
}

fn elsewhere(occupant: Occupant) -> String {
    format!(
        "it was started in database {}",
        catalog::database_name(occupant.home).unwrap_or_default()
    )
}

fn refuse_if_elsewhere(seat: &Seat) {
    if let Some(occupant) = seat.occupant().filter(|it| !is_here(it)) {
        let message = format!("the cluster has one launcher, and {}", elsewhere(occupant));
        Error::new(Code::ERRCODE_OBJECT_IN_USE, message, "Change or stop it there.").raise();
    }
}

fn launch(seat: &Seat) {
    let is_running = || seat.occupant().is_some();
    let register = || launcher::register(catalog::this_database().0);
    let is_there = is_running() || (register() && wait_until(PATIENCE, is_running));
    if !is_there {
        Error::new(
            Code::ERRCODE_CONFIGURATION_LIMIT_EXCEEDED,
            "the launcher could not be started",
            "It needs a free slot of max_worker_processes. If there is one, see the server's log.",
        )
        .raise();
    }
    refuse_if_elsewhere(seat);
}

fn wait_until(patience: Duration, holds: impl Fn() -> bool) -> bool {
    let started = Instant::now();
    while !holds() && started.elapsed() < patience {
        nap(POLL, Awaiting::Neighbour);
    }
    holds()
}

/// The row of `vacuum_ext.launcher`.
#[derive(Serialize)]
pub struct Row {
    state: &'static str,
    pid: Option<i32>,
    since: Option<i64>,
    /// For `health()`.
    unhindered_at: Option<i64>,
    #[serde(flatten)]
    charter: Option<Charter>,
    #[serde(flatten)]
    status: Option<Status>,
    reason: Option<String>,
}

pub fn row() -> Row {
    let charter = Store::read_state(Charter::read).unwrap_or_else(|error| error.raise()).flatten();
    let seat = (!is_standby()).then(|| attempt(Seat::get).ok()).flatten();
    let is_stopped = charter.as_ref().is_some_and(|charter| charter.is_stopped);
    let occupant = seat.and_then(Seat::occupant).filter(|it| !(is_stopped && is_here(it)));
    let (state, why) = match (occupant, &charter) {
        (Some(it), _) => ("running", (!is_here(&it)).then(|| elsewhere(it))),
        (None, None) => ("stopped", Some("it has never been started in this database".into())),
        (None, Some(_)) if is_stopped => ("stopped", None),
        (None, Some(_)) if is_standby() => ("stopped", Some("this server is a standby".into())),
        (None, Some(_)) => ("missing", Some("it waits for vacuum_ext.resume()".into())),
    };
    let status = seat.filter(|_| occupant.is_some()).map(Seat::status);
    Row {
        state,
        pid: occupant.map(|it| it.pid),
        since: occupant.map(|it| it.since),
        unhindered_at: occupant.map(|it| it.unhindered_at),
        charter: charter.filter(|_| occupant.as_ref().is_none_or(is_here)),
        reason: why.map(|why| sentence(&why)).or(status.clone().and_then(|it| it.reason)),
        status,
    }
}
