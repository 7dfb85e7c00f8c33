//! What a run leaves for the next one on the same heap, and when that can still be believed.
//! Its fields are stored by name.

use super::past::{LastRun, Past};
use super::search::Record;
use super::settling::Settling;
use crate::Block;
use crate::inspect::bloat::waste::Stuck;
use crate::layout::xid::{Horizon, Mxid, Xid};
use crate::outcome::Outcome;
use serde::{Deserialize, Serialize};

/// Changes when a field changes its meaning. Fields may be added without that: unknown ones are
/// passed over, and state of another format is as good as none.
const FORMAT: u32 = 1;

/// Without any, a run is complete and begins at block 0, which is always safe.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Memory {
    format: u32,
    file: File,
    #[serde(flatten)]
    past: Past,
    pass: Option<Pass>,
    /// The rows of the table and its descendants when a job last analyzed them, or first saw them.
    #[serde(default)]
    family_rows: Option<u64>,
    /// The partition at which a `shrink` of the table ran out of time.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    next_to_shrink: Option<u32>,
    /// When it last changed, in microseconds by the server's clock.
    #[serde(default)]
    changed_at: i64,
    /// In a copy that another database keeps: when the files of the heap's database were made.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    origin: Option<i64>,
}

/// The bytes that it describes. A rewrite, `TRUNCATE` or `pg_upgrade` makes them others.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct File {
    pub cluster: u64,
    pub filenode: u32,
}

/// A horizon that a wraparound cannot make look recent.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct WideHorizon {
    pub xid: u64,
    pub mxid: u32,
}

impl WideHorizon {
    pub fn narrow(self) -> Horizon {
        Horizon { xid: Xid(self.xid as u32), mxid: Mxid(self.mxid) }
    }
}

/// One walk through a heap, which may take several windows of time.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Pass {
    /// The table's `relfrozenxid` and `relminmxid`. When they move, a pass has been completed.
    began_under: WideHorizon,
    pub next_block: Block,
    /// No block before `next_block` holds an older ID, or can get one. What 0.1.0 and 0.2.0 stored
    /// as `evidence` did not allow for copies of multixacts, and is passed over.
    #[serde(rename = "settled_evidence")]
    pub evidence: Option<WideHorizon>,
    /// The last window was too short for the indexes.
    pub stalled: bool,
    /// A window has gone on without its index pass.
    #[serde(default)]
    pub has_left_stubs: bool,
}

/// What a run has found out.
#[derive(Clone, Debug, Default)]
pub struct Learned {
    pub outcome: Outcome,
    pub pages: Block,
    /// Every block before this one is done. `None` if all are.
    pub next_block: Option<Block>,
    /// The scan got this far, which is past `next_block` if its round was cut short.
    pub scanned_to: Block,
    /// Some pages between those two were postponed, and have not been pruned.
    pub has_unpruned: bool,
    /// No other page before `scanned_to` holds an older ID.
    pub evidence: Option<WideHorizon>,
    /// It scanned the table's last page, and it or earlier windows all before that.
    pub ends_pass: bool,
    pub stubs_left: u64,
    /// `None` unless it saw the whole table. This and the rest are as in `Past`.
    pub last_run: Option<LastRun>,
    pub index_pages_to_recycle: u32,
    pub searches: Vec<Record>,
    pub settling: Settling,
    pub index_costs: Vec<(u32, u64)>,
}

impl Memory {
    pub fn is_readable(&self) -> bool {
        self.format == FORMAT
    }

    pub fn is_empty(&self) -> bool {
        let Self { format, file, changed_at, origin, .. } = *self;
        *self == Self { format, file, changed_at, origin, ..Self::default() }
    }

    pub fn touch(&mut self, now: i64) {
        self.changed_at = now;
    }

    pub fn is_newer_than(&self, other: &Self) -> bool {
        self.changed_at > other.changed_at
    }

    pub fn exported(&self, origin: i64) -> Self {
        Self { origin: Some(origin), ..self.clone() }
    }

    /// A database that is made anew from its template, with its old OID, has the old files and
    /// horizons and none of the freezing. So the evidence holds only for the very same files.
    pub fn imported(mut self, origin: i64) -> Self {
        if self.origin.take() != Some(origin) {
            self.pass.iter_mut().for_each(|pass| pass.evidence = None);
        }
        self
    }

    pub fn past(&self, file: File) -> Past {
        if self.file == file { self.past.clone() } else { Past::default() }
    }

    /// A job has passed the heap over, though it may have work.
    pub fn put_off(&mut self, file: File, now: i64) {
        self.follow(file);
        self.past.put_off_since.get_or_insert(now);
    }

    pub fn note_analysis(&mut self, file: File, buffers: u64) {
        self.follow(file);
        self.past.analysis_buffers = buffers;
    }

    pub fn family_rows(&self) -> Option<u64> {
        self.family_rows
    }

    pub fn note_family_rows(&mut self, rows: u64) {
        (self.format, self.family_rows) = (FORMAT, Some(rows));
    }

    pub fn next_to_shrink(&self) -> Option<u32> {
        self.next_to_shrink
    }

    pub fn note_next_to_shrink(&mut self, partition: Option<u32>) {
        (self.format, self.next_to_shrink) = (FORMAT, partition);
    }

    pub fn note_stuck(&mut self, file: File, stuck: Option<Stuck>) {
        self.follow(file);
        self.past.stuck = stuck;
    }

    /// Until `learn` hears otherwise, the run that begins now has not finished.
    pub fn begin(&mut self) {
        self.past.is_unfinished = true;
    }

    fn follow(&mut self, file: File) {
        if self.file != file {
            *self = Self { format: FORMAT, file, family_rows: self.family_rows, ..Self::default() };
        }
    }

    /// Where an unfinished pass stopped. Only under the lock can one tell if that still holds.
    pub fn next_block(&self) -> Option<Block> {
        self.pass.map(|pass| pass.next_block)
    }

    /// Forgets what no longer holds of a heap, and returns the pass to go on with or to begin.
    /// The vacuum's lock keeps the rest true.
    pub fn check_against(
        &mut self,
        file: File,
        frozen: WideHorizon,
        pages: impl Fn() -> Block,
    ) -> Pass {
        self.follow(file);
        self.pass.take_if(|pass| pass.began_under != frozen || pass.next_block >= pages());
        self.pass.unwrap_or(Pass {
            began_under: frozen,
            next_block: 0,
            evidence: None,
            stalled: false,
            has_left_stubs: false,
        })
    }

    /// `window` is the pass that the run went on with, if it did. Returns the block to which the
    /// pass moves on although the stubs before it stay.
    pub fn learn(&mut self, run: Learned, window: Option<Pass>, now: i64) -> Option<Block> {
        let (past, is_done) = (&mut self.past, run.outcome == Outcome::Done);
        (past.searches, past.index_costs) = (run.searches, run.index_costs);
        // Only a heap that takes several runs has a use for it.
        if !is_done || window.is_some_and(|pass| pass.next_block > 0) {
            past.settling = run.settling;
        }
        if run.ends_pass && is_done {
            past.is_unfinished = false;
            // Stubs that outlast even the run that was owed are there by the user's wish.
            let puts_off = run.stubs_left > 0 && !past.has_waited_enough(now);
            past.put_off_since = puts_off.then(|| past.put_off_since.unwrap_or(now));
            past.index_pages_to_recycle = run.index_pages_to_recycle;
        }
        if let Some(last_run) = run.last_run {
            // Without an index there is no strategy to choose.
            past.last_run = Some(last_run).filter(|last_run| !last_run.indexes.is_empty());
            self.pass.take_if(|_| is_done);
        }
        let pass = window?;
        self.pass = None;
        let done_to = run.next_block?;
        let stalled = run.outcome == Outcome::OutOfTime
            && done_to == pass.next_block
            && run.scanned_to > done_to;
        // A window that ends before its index pass leaves its blocks to be done again. The first
        // time, that may only mean that the table's turn came late. If it happens twice running, no
        // window is long enough, and the same blocks would be scanned for ever while the rest ages.
        let moves_on = stalled && pass.stalled && !run.has_unpruned;
        let next_block = if moves_on { run.scanned_to } else { done_to };
        let has_left_stubs = pass.has_left_stubs || moves_on;
        self.pass = (!moves_on || next_block < run.pages).then_some(Pass {
            next_block,
            evidence: run.evidence,
            stalled,
            has_left_stubs,
            ..pass
        });
        moves_on.then_some(next_block)
    }
}
