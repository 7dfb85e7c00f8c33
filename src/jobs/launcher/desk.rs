//! The errands in the database that has the launcher's store, of which one runs at a time.

use super::charter::Charter;
use super::errand::{Errand, Tally};
use crate::jobs::history::job_log::Counts;
use crate::jobs::history::journal::Records;
use crate::jobs::maintain::task::Reply;
use crate::pg::Oid;
use crate::pg::process::background::launcher::Listed;
use crate::pg::process::background::leader::Post;
use model::outcome::Outcome;
use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::time::Duration;

/// The role's rights are checked at least this often.
const LONGEST_BETWEEN_LOADS: Duration = Duration::from_secs(3600);
/// While a transaction that has called `start` stays open.
const RETRIES: RangeInclusive<Duration> = Duration::from_millis(50)..=Duration::from_secs(5);
/// Each batch costs a connection and a transaction.
const BETWEEN_KEEPS: Duration = Duration::from_secs(2);
/// A full batch does not wait, since the process keeps the memory that its largest took.
const FULL_BATCH: usize = 200;
/// The hour's row in `job_history` is written anew each time.
const BETWEEN_TALLIES: Duration = Duration::from_secs(60);
/// While the store is out of reach, later rows are dropped.
const MOST_UNKEPT: usize = 10_000;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Paper {
    Load,
    Roll,
    Keep,
}

#[derive(Default)]
pub struct Desk {
    pub is_busy: bool,
    /// It has been loaded, and the rights of its role are still to be checked.
    pub unchecked: Option<Box<Charter>>,
    delayed_until: Duration,
    load_at: Duration,
    loaded_at: Duration,
    claimed_since: Option<Duration>,
    kept_at: Duration,
    /// Each with its database, and the encoding of that.
    unkept: Vec<(Oid, i32, Records)>,
    tallies: BTreeMap<u32, Tally>,
    tally_at: Duration,
}

impl Desk {
    pub fn load_now(&mut self) {
        (self.load_at, self.delayed_until, self.claimed_since) = Default::default();
    }

    /// `time` counts from the last load.
    pub fn load_within(&mut self, time: Duration) {
        self.load_at = self.load_at.min(self.loaded_at + time);
    }

    /// The charter was claimed.
    pub fn load_later(&mut self, now: Duration) {
        let waited = now - *self.claimed_since.get_or_insert(now);
        self.load_at = self.load_at.min(now + waited.clamp(*RETRIES.start(), *RETRIES.end()));
    }

    pub fn wants_load(&self, at: Duration) -> bool {
        at >= self.load_at.max(self.delayed_until) || self.unchecked.is_some()
    }

    /// Takes what `history` and `job_history` are to have of a turn.
    pub fn keep(&mut self, database: &Listed, reply: &mut Reply) {
        // The launcher holds the states itself, and must not overwrite those of a job.
        let rows = reply.records.take().map(|records| records.rows).unwrap_or_default();
        if !rows.is_empty() && self.unkept.len() < MOST_UNKEPT {
            self.unkept.push((
                database.oid,
                database.encoding,
                Records { rows, states: Vec::new() },
            ));
        }
        let outcome = reply.turned.as_ref().and_then(|(turned, _)| turned.outcome);
        let (tables_due, tables_done) =
            (outcome.is_some().into(), (outcome == Some(Outcome::Done)).into());
        let counts = Counts {
            tables_due,
            tables_done,
            tables_left: tables_due - tables_done,
            bill: reply.bill,
        };
        let has_failed = reply.failure.is_some();
        if has_failed || tables_due + reply.bill.analyzed + reply.bill.wal_bytes > 0 {
            self.add(database.oid.to_u32(), Tally { counts, has_failed });
        }
    }

    pub fn add(&mut self, database: u32, more: Tally) {
        let tally = self.tallies.entry(database).or_default();
        tally.counts += more.counts;
        tally.has_failed |= more.has_failed;
    }

    fn is_tally_due(&self, now: Duration, is_ending: bool) -> bool {
        !self.tallies.is_empty() && (is_ending || now >= self.tally_at)
    }

    /// At the end nothing is left but to keep the last rows.
    pub fn next(&self, now: Duration, is_ending: bool) -> Option<Paper> {
        let has_waited = is_ending || now >= self.kept_at + BETWEEN_KEEPS;
        let keeps = self.unkept.len() >= if has_waited { 1 } else { FULL_BATCH };
        let papers = [
            (Paper::Roll, self.unchecked.is_some() && !is_ending),
            (Paper::Load, now >= self.load_at && !is_ending),
            (Paper::Keep, keeps || self.is_tally_due(now, is_ending)),
        ];
        let paper = papers.into_iter().find_map(|(paper, is_due)| is_due.then_some(paper));
        paper.filter(|_| !self.is_busy && now >= self.delayed_until)
    }

    pub fn has_unkept(&self) -> bool {
        !(self.unkept.is_empty() && self.tallies.is_empty())
    }

    /// `home` is the post at which the checked charter's role works.
    pub fn errand(
        &mut self,
        paper: Paper,
        home: Post,
        now: Duration,
        is_ending: bool,
    ) -> (Post, Errand) {
        let post = |identity| Post::for_launcher(home.database, identity, home.task_encoding);
        self.is_busy = true;
        match (paper, self.unchecked.take()) {
            (Paper::Roll, Some(it)) => (post(Some((it.login, it.role))), Errand::Roll(it)),
            (Paper::Keep, _) => {
                let task_encoding = self.unkept.first().map_or(home.task_encoding, |it| it.1);
                let batch = self.unkept.extract_if(.., |it| it.1 == task_encoding);
                let (batch, mut tallies) =
                    (batch.map(|it| (it.0, it.2)).collect(), BTreeMap::new());
                if self.is_tally_due(now, is_ending) {
                    (tallies, self.tally_at) =
                        (std::mem::take(&mut self.tallies), now + BETWEEN_TALLIES);
                }
                self.kept_at = now;
                (Post { task_encoding, ..home }, Errand::Keep(batch, Vec::from_iter(tallies)))
            }
            _ => {
                (self.loaded_at, self.load_at) = (now, now + LONGEST_BETWEEN_LOADS);
                (post(None), Errand::Load)
            }
        }
    }

    /// The errand has not begun.
    pub fn take_back(&mut self, errand: Errand, encoding: i32) {
        match errand {
            Errand::Keep(batch, tallies) => {
                self.unkept
                    .extend(batch.into_iter().map(|(oid, records)| (oid, encoding, records)));
                tallies.into_iter().for_each(|(database, tally)| self.add(database, tally));
            }
            Errand::Roll(charter) => self.unchecked = Some(charter),
            _ => {}
        }
    }

    pub fn retry(&mut self, paper: Paper, at: Duration) {
        self.delayed_until = at;
        if paper != Paper::Keep && self.unchecked.is_none() {
            self.load_at = at;
        }
    }
}
