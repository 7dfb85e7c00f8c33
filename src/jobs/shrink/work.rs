//! The short transactions in which a shrink does everything, and the pauses between them.
//!
//! No lock outlasts a turn. So whatever one turn has learnt, the next must check again.

use super::account::{Account, Halt};
use crate::inspect::blockers::Purpose;
use crate::jobs::heap::lock_holder;
use crate::jobs::request::Request;
use crate::pg::catalog::security::SearchPath;
use crate::pg::catalog::{Class, Target};
use crate::pg::heap::VacuumHeap;
use crate::pg::heap::moving::{refusals, transaction};
use crate::pg::process::lock::{Holders, Lock, Wait};
use crate::pg::process::server::Server;
use crate::pg::process::throttle::{Awaiting, nap};
use crate::pg::process::usage::Usage;
use crate::pg::process::watch::{Stop, Watch, has_passed};
use crate::pg::runtime::error::{Error, info};
use crate::pg::runtime::transaction::Transactions;
use crate::pg::runtime::{inject, settings};
use crate::pg::sql::store;
use crate::pg::stats::progress::{Backdrop, Phase, Progress};
use crate::pg::storage::relation::Relation;
use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::{Duration, Instant};

pub const TRANSACTIONS: Transactions = Transactions::Procedure;
/// A pause for the cost-based delay is about this long.
const PAUSE_MS: f64 = 50.0;

/// The heaps of one turn. `heap` is `table` itself, or its TOAST table.
#[derive(Clone, Copy)]
pub struct Open<'a> {
    pub table: &'a VacuumHeap,
    pub heap: &'a VacuumHeap,
}

/// What the caller asks for.
pub struct Order {
    pub(super) request: Request,
    pub(super) reindex: bool,
    pub(super) keep_order: bool,
    pub(super) lock_timeout: Duration,
    /// How long to queue next: for keeping the writers out, and everybody. All heaps learn together.
    pub(super) waits: [Cell<Duration>; 2],
    /// The transactions that have outlasted our patience.
    pub(super) stubborn: RefCell<Holders>,
}

impl Order {
    pub fn new(request: Request, reindex: bool, keep_order: bool, lock_timeout: Duration) -> Self {
        Self {
            request,
            reindex,
            keep_order,
            lock_timeout,
            waits: Default::default(),
            stubborn: RefCell::default(),
        }
    }

    /// A job has the settings of each database, whose owner must not choose an index's functions.
    pub fn search_path(&self) -> SearchPath {
        if self.request.is_job { SearchPath::Catalog } else { SearchPath::AsInCore }
    }
}

/// The work on one heap.
pub struct Work<'a> {
    pub order: &'a Order,
    pub request: &'a Request,
    pub account: &'a mut Account,
    /// During a rebuild, whose pauses hold locks.
    pub watch: Option<Rc<Watch>>,
    /// The cost-based delay has been paid up to here.
    paid: Usage,
}

impl<'a> Work<'a> {
    /// Runs `body`, and books its time and its reads and writes to `account`.
    pub fn on<R>(order: &Order, account: &mut Account, body: impl FnOnce(&mut Work) -> R) -> R {
        let (started, usage) = (Instant::now(), Usage::now());
        account.report.started_at.get_or_insert_with(store::clock);
        let request = &order.request;
        let result = body(&mut Work { order, request, account, watch: None, paid: usage });
        account.report.elapsed_ms += started.elapsed().as_millis() as u64;
        account.report.usage = account.report.usage.plus(usage.elapsed());
        result
    }

    /// What `progress` shows of it.
    pub fn backdrop(&self, phase: Phase) -> Backdrop {
        let (account, heap) = (&self.account, self.target().oid);
        let started_at = account.report.started_at.unwrap_or_default();
        Backdrop { heap, phase, started_at, permille: account.permille }
    }

    pub fn target(&self) -> Target {
        self.account.target
    }

    pub fn is_toast(&self) -> bool {
        self.target().oid != self.target().right_on
    }

    pub fn say(&self, line: impl FnOnce() -> String) {
        if self.request.options.verbose {
            info(format!("vacuum_ext: {}", line()));
        }
    }

    /// Keeps to the throttles and the budget, and then runs `body` under the vacuum's lock.
    pub fn turn<R: Send>(&mut self, body: impl FnOnce(Open) -> R) -> Result<R, Halt> {
        self.pause()?;
        self.turn_within(self.request.wait(), body)
    }

    /// The same in a transaction that may move rows.
    pub fn moving_turn<R: Send>(&mut self, body: impl FnOnce(Open) -> R) -> Result<R, Halt> {
        self.pause()?;
        transaction::make_serializable();
        self.turn_within(self.request.wait(), body)
    }

    /// A turn that is due even when the time is up.
    pub fn turn_within<R: Send>(
        &self,
        wait: Wait,
        body: impl FnOnce(Open) -> R,
    ) -> Result<R, Halt> {
        let target = self.target();
        self.backdrop(self.account.phase).show();
        // To be a deadlock's victim is then an outcome, and no error.
        let wait = match wait {
            Wait::Yes => Wait::AtMost(settings::lock_timeout().unwrap_or(Duration::MAX)),
            wait => wait,
        };
        // The locks come before the snapshot, for which a concurrent index build would wait.
        let refused =
            [target.right_on, target.oid].into_iter().find(|&oid| !Lock::Vacuum.take(oid, wait));
        if let Some(oid) = refused {
            let holder = lock_holder(oid, Purpose::Vacuum, TRANSACTIONS);
            return Err(Halt::Locked(holder.unwrap_or("another process holds its lock".into())));
        }
        TRANSACTIONS.each(|| {
            let gone = || Halt::Unable("it was dropped or rewritten meanwhile".into());
            let open = |oid| Relation::open(oid, Lock::Vacuum, Wait::No).map_err(|_| gone());
            let table = open(target.right_on)?;
            check(&table.class).unwrap_or_else(|refusal| refusal.raise());
            let table = VacuumHeap::new(table).map_err(|_| gone())?;
            if !self.is_toast() {
                return Ok(body(Open { table: &table, heap: &table }));
            }
            let toast = table.class.toast.filter(|&toast| toast == target.oid).ok_or_else(gone)?;
            let toast = VacuumHeap::new(open(toast)?).map_err(|_| gone())?;
            Ok(body(Open { table: &table, heap: &toast }))
        })
    }

    /// For work that has kept to the cost-based delay by itself.
    pub fn forgive_cost(&mut self) {
        self.paid = Usage::now();
    }

    /// Whether the turn should end, for a pause.
    pub fn is_pause_due(&self) -> impl Fn() -> bool + use<> {
        let (rate, paid) = (self.request.options.rate(&Server::now()), Usage::now());
        let limits = self.request.options.wal_limits;
        move || limits.are_due() || (rate.is_on() && rate.ms_for(paid.elapsed().cost()) >= PAUSE_MS)
    }

    /// Sleeps, with no lock held, until the throttles are kept.
    pub fn pause(&mut self) -> Result<(), Halt> {
        let (options, started) = (&self.request.options, Instant::now());
        let owed_ms = options.rate(&Server::now()).ms_for(self.paid.elapsed().cost());
        self.forgive_cost();
        if owed_ms > 0.0 || options.wal_limits.are_on() {
            self.sleep(Duration::from_secs_f64(owed_ms / 1e3), Awaiting::Throttle)?;
            let shown = Progress::over(self.backdrop(self.account.phase));
            options.wal_limits.pause(|hold| {
                shown.hold(Some(hold));
                self.check_stop().is_ok()
            });
            self.account.report.delay_ms += started.elapsed().as_millis() as u64;
        }
        self.check_stop()
    }

    pub fn sleep(&self, time: Duration, event: Awaiting) -> Result<(), Halt> {
        let is_throttled = matches!(event, Awaiting::Throttle);
        self.backdrop(if is_throttled { self.account.phase } else { Phase::Wait }).show();
        let until = Instant::now() + time.min(self.request.time_left().unwrap_or(time));
        while let Some(left) = until.checked_duration_since(Instant::now()) {
            self.check_stop()?;
            nap(left.max(Duration::from_millis(1)), event);
        }
        self.check_stop()
    }

    pub fn check_stop(&self) -> Result<(), Halt> {
        let is_late = self.request.options.deadline.is_some_and(has_passed);
        let stop = self.watch.as_ref().and_then(|watch| watch.stop());
        stop.or(is_late.then_some(Stop::Deadline)).map_or(Ok(()), |stop| Err(Halt::Stopped(stop)))
    }
}

pub fn check(table: &Class) -> Result<(), Error> {
    refusals::check_kind(table).and_then(|()| refusals::check_right(table))
}

/// How long to wait for somebody. A test has no need to wait as long.
pub fn patience(usual: Duration) -> Duration {
    if inject::is_on("shrink_impatient") { usual / 50 } else { usual }
}
