//! One transaction's worth of moves. It is short, since a writer of a moved row waits for its end.

use crate::inspect::bloat::movability::Movability;
use crate::jobs::shrink::account::Halt;
use crate::jobs::shrink::queue::{self, Queue};
use crate::jobs::shrink::work::{Open, Work};
use crate::pg::catalog::replication::Incoming;
use crate::pg::catalog::security::{self, SearchPath};
use crate::pg::heap::VacuumHeap;
use crate::pg::heap::moving::mover::Mover;
use crate::pg::heap::moving::{seal, transaction};
use crate::pg::index::pending::PendingLists;
use crate::pg::process::lock::Excluding;
use crate::pg::process::throttle::Awaiting;
use crate::pg::runtime::error::{Code, Error};
use crate::pg::runtime::inject;
use crate::pg::runtime::transaction::attempt;
use crate::pg::sql::store;
use crate::pg::storage::buffer::{Pinned, Ring};
use model::Block;
use model::inspect::bloat::entries::Tid;
use std::collections::HashSet;
use std::time::{Duration, Instant};

const LONGEST: Duration = Duration::from_millis(20);
/// Each rollback leaves a batch of dead rows, so a step gives up after this many.
const MOST_ROLLBACKS: u32 = 20;
const REST_AFTER_ROLLBACK: Duration = Duration::from_millis(50);
const QUEUE: Queue = Queue::new(Excluding::Writers, Duration::from_secs(20));

pub struct Batch<'a> {
    ends_at: Instant,
    is_pause_due: &'a dyn Fn() -> bool,
    pending: &'a PendingLists,
    suspects: &'a HashSet<Tid>,
    trail: &'a mut Trail,
}

/// What is needed after a rollback too.
#[derive(Default)]
struct Trail {
    blocks: Vec<Block>,
    row: Option<Tid>,
    /// When it began to keep the writers out, if it did.
    fenced_at: Option<Instant>,
    moved: u64,
}

impl Batch<'_> {
    /// It moves a row or finishes a page at least, so that the next batch begins further on.
    pub fn is_over(&self) -> bool {
        (self.trail.moved > 0 || self.trail.blocks.len() > 1)
            && (Instant::now() >= self.ends_at
                || (self.is_pause_due)()
                || self.pending.is_any_long())
    }

    /// Whether a writer may be waiting for it.
    pub fn has_moved(&self) -> bool {
        self.trail.moved > 0
    }

    /// Call it before each row. False if that row has cost an earlier batch its work.
    pub fn admits(&mut self, row: Tid) -> bool {
        if self.trail.blocks.last() != Some(&row.0) {
            self.trail.blocks.push(row.0);
        }
        self.trail.row = Some(row);
        !self.suspects.contains(&row)
    }

    pub fn count_move(&mut self) {
        self.trail.moved += 1;
    }
}

/// The batches of one step.
#[derive(Default)]
pub struct Batches {
    suspects: HashSet<Tid>,
    rollbacks: u32,
}

impl Batches {
    /// A new pass tries every row again.
    pub fn forgive(&mut self) {
        self.suspects.clear();
    }

    /// Runs `body` and commits. `None` if it has met another transaction, and was rolled back.
    pub fn run<R: Send>(
        &mut self,
        work: &mut Work,
        body: impl FnOnce(&mut Batch, &mut Mover, Open) -> R,
    ) -> Result<Option<R>, Halt> {
        let (mut trail, mut body) = (Trail::default(), Some(body));
        let (table, keep_order) = (work.target().right_on, work.order.keep_order);
        let turn = |work: &mut Work, wait| {
            let is_pause_due = work.is_pause_due();
            let moved = work.moving_turn(|open| {
                // The rows stay locked until the commit ends, and a lost move loses nothing.
                store::commit_lazily();
                let incoming = Incoming::of(&open.table.class);
                let is_sent = permit(open.table, incoming, keep_order)?;
                let pending = &PendingLists::of(open.table);
                if pending.is_any_long() {
                    let merge = || as_owner(open.table, || pending.merge_long());
                    attempt(merge).unwrap_or_else(|error| error.raise());
                }
                // An apply worker's scan misses a row that moves behind it, and drops the change.
                if incoming.is_possible() {
                    trail.fenced_at = Some(Instant::now());
                    if !queue::fence(open.table, wait) {
                        return Ok(None);
                    }
                }
                let body = body.take().expect("only one turn gets this far");
                let run = || {
                    let (ends_at, suspects) = (Instant::now() + LONGEST, &self.suspects);
                    let (is_pause_due, trail) = (&is_pause_due, &mut trail);
                    let mut batch = Batch { ends_at, is_pause_due, pending, suspects, trail };
                    let result = body(&mut batch, &mut Mover::begin(open.table, is_sent), open);
                    if !incoming.is_possible() {
                        check_still_unsubscribed(open.table);
                    }
                    result
                };
                let result = transaction::without_waiting(|| as_owner(open.table, run));
                inject::point("shrink_batch", 0);
                Ok(Some(result.inspect_err(|_| {
                    for &block in &trail.blocks {
                        seal::unseal(&mut Pinned::read(open.table, block, &Ring::new(0)));
                    }
                })))
            });
            moved?
        };
        let result = QUEUE.persist(work, table, turn)?.ok_or_else(|| {
            let why = "it did not get the lock that keeps replication from losing a moving row";
            Halt::HeldBack(format!("{why}, as writers stayed for longer than lock_timeout"))
        })?;
        work.account.moved += if result.is_ok() { trail.moved } else { 0 };
        if let Some(fenced_at) = trail.fenced_at {
            // Or an apply worker would get one transaction in between two batches.
            work.sleep(fenced_at.elapsed(), Awaiting::Neighbour)?;
        }
        let error = match result {
            Ok(result) => return Ok(Some(result)),
            Err(error) if error.is_about_a_lock() => error,
            Err(error) if error.code == Code::ERRCODE_T_R_SERIALIZATION_FAILURE => error,
            Err(error) => error.raise(),
        };
        self.suspects.extend(trail.row);
        self.rollbacks += 1;
        if self.rollbacks == MOST_ROLLBACKS {
            let why = format!("other transactions kept getting in the way ({})", error.message);
            return Err(Halt::HeldBack(why));
        }
        work.sleep(REST_AFTER_ROLLBACK, Awaiting::Neighbour).map(|()| None)
    }
}

/// Finds what the first batch would refuse, before any time goes into waits and vacuums.
pub fn check(work: &mut Work) -> Result<(), Halt> {
    let keep_order = work.order.keep_order;
    work.turn(|open| {
        permit(open.table, Incoming::of(&open.table.class), keep_order)?;
        let begin = || as_owner(open.table, || drop(Mover::begin(open.table, false)));
        match transaction::without_waiting(begin) {
            Err(error) if error.code == Code::ERRCODE_QUERY_CANCELED => error.raise(),
            Err(error) if !error.is_about_a_lock() => Err(Halt::Refused(error)),
            _ => Ok(()),
        }
    })?
}

/// Only a scan that began before a move can miss the row, and its subscription shows by now.
fn check_still_unsubscribed(table: &VacuumHeap) {
    if Incoming::of(&table.class).is_possible() {
        let message = format!("{} has just been subscribed to", table.name());
        Error::new(Code::ERRCODE_LOCK_NOT_AVAILABLE, message, "Try again.").raise();
    }
}

/// Says whether a subscriber may get the moves.
fn permit(table: &VacuumHeap, incoming: Incoming, keep_order: bool) -> Result<bool, Halt> {
    let found = attempt(|| Movability::of(table, incoming, keep_order));
    let Movability { obstacle, is_sent } = found.unwrap_or_else(|error| error.raise());
    obstacle.map_or(Ok(is_sent), |obstacle| Err(Halt::Refused(obstacle.refusal(table.name()))))
}

fn as_owner<R>(table: &VacuumHeap, body: impl FnOnce() -> R) -> R {
    security::as_owner_of(&table.class, SearchPath::AsInCore, body)
}
