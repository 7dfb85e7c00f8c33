//! What earlier runs on a heap have left for the next one to go by. Its fields are stored by name.

use super::search::{self, Prospect, Record};
use super::settling::Settling;
use crate::inspect::bloat::waste::Stuck;
use serde::{Deserialize, Serialize};

/// Work is put off for a week at most. Half a day less lets a nightly job that is early do it.
pub const LONGEST_WAIT_MICROS: i64 = (7 * 24 - 12) * 3_600_000_000;
/// A pass that costs this many buffers for each stub, as the mending of a graph does, is dear.
const DEAR_BUFFERS_PER_STUB: u64 = 1000;
const WEEKS_FOR_A_DEAR_PASS: i64 = 4;
/// An index that is found to have grown this much is not drifting, and gets no tolerance.
const LEAP_SHARE: f64 = 0.03;
/// A query that was seen once is expected again for this many runs. It may be a weekly report. And
/// once stubs stay, an index-only scan fetches its rows, and can no longer be told from another.
const QUERY_EXPECTED_FOR: u32 = 32;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Past {
    #[serde(rename = "memory")]
    pub last_run: Option<LastRun>,
    /// Since when runs have left stubs, or jobs have passed the table over, by the server's clock.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub put_off_since: Option<i64>,
    /// By the file of each index that is no B-tree: the buffers that its last bulk delete touched
    /// besides reading it once.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub index_costs: Vec<(u32, u64)>,
    /// The buffers that a job's last `ANALYZE` touched, if they were many.
    #[serde(default)]
    pub analysis_buffers: u64,
    /// A run has begun since the last one that did all of the table and its indexes.
    #[serde(default)]
    pub is_unfinished: bool,
    /// Deleted index pages that only another cleanup makes reusable. A B-tree counts its own.
    #[serde(default)]
    pub index_pages_to_recycle: u32,
    /// Of the B-trees that have been searched.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub searches: Vec<Record>,
    #[serde(default, skip_serializing_if = "Settling::is_unknown")]
    pub settling: Settling,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stuck: Option<Stuck>,
}

pub fn is_dear(buffers: u64, stubs: u64) -> bool {
    buffers > stubs * DEAR_BUFFERS_PER_STUB
}

impl Past {
    pub fn has_waited_enough(&self, now: i64) -> bool {
        let buffers = self.index_costs.iter().map(|(_, cost)| cost).sum();
        let stubs = self.last_run.as_ref().map_or(0, |last_run| last_run.stubs_left);
        let weeks = if stubs > 0 && is_dear(buffers, stubs) { WEEKS_FOR_A_DEAR_PASS } else { 1 };
        // A clock that has been set back must not put the work off for longer.
        self.put_off_since.is_some_and(|since| (now - since).abs() >= weeks * LONGEST_WAIT_MICROS)
    }

    pub fn cost_of(&self, filenode: u32) -> Option<u64> {
        self.index_costs.iter().find(|(file, _)| *file == filenode).map(|(_, cost)| *cost)
    }

    pub fn searches_of(&self, filenode: u32) -> Record {
        let known = self.searches.iter().find(|record| record.filenode == filenode);
        known.copied().unwrap_or(Record { filenode, ..Record::default() })
    }
}

/// What the last run that saw the whole table found, for the next one to compare with.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct LastRun {
    pub stubs_left: u64,
    /// The table's live rows, and its statistics' counts, when the stubs were last reaped.
    pub live_rows: u64,
    pub deletes: u64,
    #[serde(default)]
    pub reads: IndexReads,
    pub indexes: Vec<IndexThen>,
    /// The files of the indexes that have grown in a leap, and not stood still since.
    #[serde(default)]
    pub growing: Vec<u32>,
    /// For how many more runs to assume that queries read index entries without fetching rows.
    #[serde(default)]
    pub unfetched_for: u32,
}

/// `idx_tup_read` and `idx_tup_fetch`, summed over a table's indexes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct IndexReads {
    pub entries: u64,
    pub rows: u64,
}

/// How the dead entries lay in an index.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Spread {
    /// Among live ones, as when updates leave the index's columns alone.
    Scattered,
    /// Side by side, as in a queue. A scan that starts there must step over them all.
    InRuns,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct IndexThen {
    /// The index's file, so that a rebuilt index is a new one.
    pub filenode: u32,
    /// Its size after its last bulk delete.
    pub pages: u32,
    /// `None` until a bulk delete has had enough entries to tell.
    #[serde(default)]
    pub spread: Option<Spread>,
}

/// An index as a run finds it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct IndexNow {
    pub filenode: u32,
    pub pages: u32,
    /// A B-tree with no predicate. Only of those do we know what dead entries cost.
    pub is_plain_btree: bool,
    /// Of a B-tree's leaves, in percent.
    pub fillfactor: u32,
    pub search: Prospect,
}

impl IndexNow {
    /// How many of its pages a bulk delete is expected to read.
    pub fn pages_to_read(self, stub_pages: u64, heap_pages: u32) -> u64 {
        match self.search == Prospect::Good && search::are_few_enough(stub_pages, heap_pages) {
            true => search::expected_pages(self.pages, stub_pages, heap_pages),
            false => self.pages.into(),
        }
    }
}

impl LastRun {
    /// Carries an index over into `next`. `is_clean` means that it has no dead entries now, and
    /// `spread` is what this run has learnt.
    pub fn carry(&self, now: IndexNow, is_clean: bool, spread: Option<Spread>, next: &mut LastRun) {
        let (then, spread) = (self.index(now), spread.or(self.spread(now)));
        let cleaned = IndexThen { filenode: now.filenode, pages: now.pages, spread };
        next.indexes.extend(if is_clean { Some(cleaned) } else { then });
        let is_growing = match is_clean {
            true => then.is_some() && self.has_grown(now, LEAP_SHARE),
            false => self.growing.contains(&now.filenode),
        };
        next.growing.extend(is_growing.then_some(now.filenode));
    }

    /// How many index entries queries have read without fetching a row since the last Reap, if that
    /// is more than lookups explain. Those meet dead entries in proportion to their share, and only
    /// once each. `None` if the statistics have been reset.
    pub fn unfetched(&self, now: IndexReads, stubs: u64, live_rows: u64) -> Option<u64> {
        let rows = now.rows.checked_sub(self.reads.rows)?;
        let unfetched = now.entries.checked_sub(self.reads.entries)?.saturating_sub(rows);
        let expected = rows as f64 * (stubs as f64 / live_rows.max(1) as f64).min(1.0);
        Some(if unfetched as f64 > expected + f64::from(Spread::RUN) { unfetched } else { 0 })
    }

    /// The next run's `unfetched_for`, given what `unfetched` says in this one.
    pub fn unfetched_for_next(&self, unfetched: Option<u64>) -> u32 {
        match unfetched {
            Some(1..) => QUERY_EXPECTED_FOR,
            _ => self.unfetched_for.saturating_sub(1),
        }
    }

    fn index(&self, now: IndexNow) -> Option<IndexThen> {
        self.indexes.iter().find(|then| then.filenode == now.filenode).copied()
    }

    pub fn spread(&self, now: IndexNow) -> Option<Spread> {
        self.index(now)?.spread
    }

    /// An index that we know nothing of counts as grown.
    pub fn has_grown(&self, now: IndexNow, tolerance: f64) -> bool {
        let tolerance = if self.growing.contains(&now.filenode) { 0.0 } else { tolerance };
        let then = self.index(now);
        then.is_none_or(|then| f64::from(now.pages) > f64::from(then.pages) * (1.0 + tolerance))
    }
}

impl Spread {
    /// With half of all entries dead, so many in a row come by chance once in four billion.
    pub const RUN: u32 = 32;

    /// From a bulk delete that removed so many entries: an earlier run may have left it none. A leaf
    /// that it deleted may have been emptied by the B-tree itself, and tells of a run all the same.
    pub fn of(removed: u64, longest_run: u32, pages_deleted: u32) -> Option<Self> {
        if longest_run >= Self::RUN || pages_deleted > 0 {
            return Some(Self::InRuns);
        }
        (removed >= 4 * u64::from(Self::RUN)).then_some(Self::Scattered)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stubs_wait_for_a_week_and_for_four_if_their_pass_is_dear() {
        for (stubs_left, buffers, weeks) in
            [(30, 0, 1), (30, 29_000, 1), (30, 31_000, 4), (0, 31_000, 1)]
        {
            let past = Past {
                put_off_since: Some(0),
                index_costs: vec![(1, buffers)],
                last_run: Some(LastRun { stubs_left, ..LastRun::default() }),
                ..Past::default()
            };
            let end = weeks * LONGEST_WAIT_MICROS;
            assert!(!past.has_waited_enough(end - 1) && past.has_waited_enough(end));
        }
    }
}
