//! What the scheduler knows of each table and each database. It is nowhere else.

use super::outcome::{Hold, Need};
use serde::{Deserialize, Serialize};
use std::time::Duration;

/// A table that a look has found to need something.
#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
pub struct Claim {
    /// Its index among the job's.
    pub database: usize,
    pub oid: u32,
    /// It is a catalog that every database has.
    pub is_shared: bool,
    /// It stands for the statistics of a table together with its partitions or children.
    pub is_parent: bool,
    /// See `worth::urgency`.
    pub urgency: f64,
    pub xid_age: u32,
    pub is_past_forced_age: bool,
    pub pages_to_scan: u32,
    /// Its first turn takes about as long as a message to a worker and back.
    pub is_light: bool,
    /// It has nothing but rows that are held back.
    pub hold: Option<Hold>,
    /// The jobs in a row in which it was due and had no turn.
    pub waited: u32,
}

impl Claim {
    /// Past its forced age, old enough for an aggressive run, or neither.
    pub(super) fn class(&self) -> usize {
        usize::from(!self.is_past_forced_age) + usize::from(self.urgency < 1.0)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum State {
    /// It waits for the end of the survey, which gives it its place.
    Found,
    Queued,
    Running,
    /// For what is in its way to go.
    Waiting,
    Ended,
}

#[derive(Clone, Copy, Debug)]
pub struct Table {
    pub claim: Claim,
    pub need: Need,
    /// A turn has vacuumed it to its end, or found that somebody else had.
    pub was_vacuumed: bool,
    /// `history` has a row that says why it is left.
    pub is_told: bool,
    pub(super) state: State,
    /// Its next turn may take one of this many parts of the time that is left.
    pub(super) parts: u32,
    pub(super) turns: u32,
    /// Since when something has been in its way.
    pub(super) obstructed: Option<Duration>,
    /// The turns that a lock or a pin has ended.
    pub(super) setbacks: u32,
    pub(super) evictions: u32,
}

impl Table {
    pub(super) fn new(claim: Claim) -> Self {
        Self {
            claim,
            need: claim.hold.map_or(Need::Turn, Need::Horizon),
            was_vacuumed: false,
            is_told: false,
            state: State::Found,
            parts: 1,
            turns: 0,
            obstructed: None,
            setbacks: 0,
            evictions: 0,
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Access {
    #[default]
    Open,
    /// No worker could start there, last at a time before `retry_at`.
    Delayed {
        since: Duration,
        retry_at: Duration,
    },
    /// It has been dropped, or allows no more connections.
    Gone,
    Unreachable,
}

#[derive(Clone, Debug, Default)]
pub struct Database {
    pub access: Access,
    /// Some of its work could not be done there, for no fault of a table.
    pub is_left: bool,
    /// How many batches of its heaps are still to be looked at. `None` until they are listed.
    pub unseen: Option<u32>,
    /// Some of them have been.
    pub(super) has_survey: bool,
    /// Its place in the survey.
    pub(super) place: u64,
    /// Its `datfrozenxid` may be behind its tables.
    pub(super) owes_close: bool,
    /// Its heaps that are found, queued or running, in each of `Claim::class`.
    pub(super) open: [u32; 3],
    pub(super) evictions: u32,
}

impl Database {
    pub fn is_seen(&self) -> bool {
        self.unseen == Some(0) || self.access == Access::Gone
    }
}

/// What is known of a database before the job has been there.
#[derive(Clone, Copy, Debug, Default)]
pub struct Outline {
    /// It has a table that is old enough for an aggressive run.
    pub is_old: bool,
    /// Its `datfrozenxid` is to be brought up to date even if no table is due.
    pub owes_close: bool,
    /// The jobs in a row that have not got through it.
    pub waited: u32,
}
