//! The errands in the database that has the launcher's store, of which one runs at a time.

use super::charter::Charter;
use super::errand::Errand;
use crate::jobs::history::journal::Records;
use crate::pg::Oid;
use crate::pg::process::background::leader::Post;
use std::ops::RangeInclusive;
use std::time::Duration;

/// The role's rights are checked at least this often.
const LONGEST_BETWEEN_LOADS: Duration = Duration::from_secs(3600);
/// While a transaction that has called `start` stays open.
const RETRIES: RangeInclusive<Duration> = Duration::from_millis(50)..=Duration::from_secs(5);
/// Each batch costs a connection and a transaction.
const BETWEEN_KEEPS: Duration = Duration::from_secs(2);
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

    pub fn keep(&mut self, database: Oid, encoding: i32, mut records: Records) {
        // The launcher holds the states itself, and must not overwrite those of a job.
        records.states.clear();
        if !records.rows.is_empty() && self.unkept.len() < MOST_UNKEPT {
            self.unkept.push((database, encoding, records));
        }
    }

    /// At the end nothing is left but to keep the last rows.
    pub fn next(&self, now: Duration, is_ending: bool) -> Option<Paper> {
        let keeps = !self.unkept.is_empty() && (is_ending || now >= self.kept_at + BETWEEN_KEEPS);
        let papers = [
            (Paper::Roll, self.unchecked.is_some() && !is_ending),
            (Paper::Load, now >= self.load_at && !is_ending),
            (Paper::Keep, keeps),
        ];
        let paper = papers.into_iter().find_map(|(paper, is_due)| is_due.then_some(paper));
        paper.filter(|_| !self.is_busy && now >= self.delayed_until)
    }

    pub fn has_unkept(&self) -> bool {
        !self.unkept.is_empty()
    }

    /// `home` is the post at which the checked charter's role works.
    pub fn errand(&mut self, paper: Paper, home: Post, now: Duration) -> (Post, Errand) {
        let post = |identity| Post::for_launcher(home.database, identity, home.task_encoding);
        self.is_busy = true;
        match (paper, self.unchecked.take()) {
            (Paper::Roll, Some(it)) => (post(Some((it.login, it.role))), Errand::Roll(it)),
            (Paper::Keep, _) => {
                let task_encoding = self.unkept[0].1;
                let batch = self.unkept.extract_if(.., |it| it.1 == task_encoding);
                self.kept_at = now;
                (
                    Post { task_encoding, ..home },
                    Errand::Keep(batch.map(|it| (it.0, it.2)).collect()),
                )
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
            Errand::Keep(batch) => {
                self.unkept.extend(batch.into_iter().map(|(oid, records)| (oid, encoding, records)))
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
