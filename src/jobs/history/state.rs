//! What a run leaves for the next one on the same heap, and when that can still be believed.

use crate::engine::options::Options;
use crate::engine::report::{Outcome, Report};
use crate::pg::Oid;
use crate::pg::heap::Heap;
use crate::pg::sql::store::{self, Entry, Log, Store};
use model::Block;
use model::inspect::bloat::waste::Stuck;
use model::layout::xid::{Horizon, Mxid, Xid};
use model::policy::past::Past;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use std::collections::HashMap;

/// Changes when a field changes its meaning. Fields may be added without that: unknown ones are
/// passed over, and state of another format is as good as none.
const FORMAT: u32 = 1;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
struct Saved {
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
}

/// The bytes that the state describes. A rewrite, `TRUNCATE` or `pg_upgrade` makes them others.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
struct File {
    cluster: u64,
    filenode: u32,
}

impl File {
    fn of(filenode: u32) -> Self {
        Self { cluster: store::cluster_id(), filenode }
    }
}

/// A horizon that a wraparound cannot make look recent.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
struct WideHorizon {
    xid: u64,
    mxid: u32,
}

impl WideHorizon {
    fn new(horizon: Horizon) -> Self {
        Self { xid: store::widen(horizon.xid), mxid: horizon.mxid.0 }
    }

    fn narrow(self) -> Horizon {
        Horizon { xid: Xid(self.xid as u32), mxid: Mxid(self.mxid) }
    }
}

/// One walk through a heap, which may take several windows of time.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Pass {
    /// The table's `relfrozenxid` and `relminmxid`. When they move, a pass has been completed.
    began_under: WideHorizon,
    next_block: Block,
    /// No block before `next_block` holds an older ID, or can get one. What 0.1.0 and 0.2.0 stored
    /// as `evidence` did not allow for copies of multixacts, and is passed over.
    #[serde(rename = "settled_evidence")]
    evidence: Option<WideHorizon>,
    /// The last window was too short for the indexes.
    stalled: bool,
}

/// One heap's state. Without any, a run is complete and begins at block 0, which is always safe.
#[derive(Clone, Debug, Default)]
pub struct State {
    stored: Saved,
    now: Saved,
}

impl State {
    fn read(entry: &Entry) -> Self {
        let json = entry.json("state");
        let saved = serde_json::from_value::<Saved>(json).ok();
        let stored = saved.filter(|saved| saved.format == FORMAT).unwrap_or_default();
        Self { now: stored.clone(), stored }
    }

    /// What to store, unless that is what is stored.
    pub(super) fn changes(&self) -> Option<Value> {
        let Self { stored, now } = self;
        let is_empty = |saved: &Saved| {
            *saved == Saved { format: saved.format, file: saved.file, ..Saved::default() }
        };
        (now != stored && !(is_empty(now) && is_empty(stored)))
            .then(|| serde_json::to_value(now).expect("state is plain data"))
    }

    pub fn past(&self, heap: &Heap) -> Past {
        let is_current = self.now.file == File::of(heap.filenode());
        if is_current { self.now.past.clone() } else { Past::default() }
    }

    /// A job has passed the heap over, though it may have work.
    pub fn put_off(&mut self, filenode: u32) {
        self.follow(filenode);
        self.now.past.put_off += 1;
    }

    pub fn family_rows(&self) -> Option<u64> {
        self.now.family_rows
    }

    pub fn note_family_rows(&mut self, rows: u64) {
        (self.now.format, self.now.family_rows) = (FORMAT, Some(rows));
    }

    pub fn next_to_shrink(&self) -> Option<Oid> {
        self.now.next_to_shrink.map(Oid::from)
    }

    pub fn note_next_to_shrink(&mut self, partition: Option<Oid>) {
        (self.now.format, self.now.next_to_shrink) = (FORMAT, partition.map(Oid::to_u32));
    }

    pub fn note_stuck(&mut self, filenode: u32, stuck: Option<Stuck>) {
        self.follow(filenode);
        self.now.past.stuck = stuck;
    }

    /// Until `learn` hears otherwise, the run that begins now has not finished.
    pub fn begin(&mut self) {
        self.now.past.is_unfinished = true;
    }

    fn follow(&mut self, filenode: u32) {
        let file = File::of(filenode);
        if self.now.file != file {
            self.now = Saved {
                format: FORMAT,
                file,
                family_rows: self.now.family_rows,
                ..Saved::default()
            };
        }
    }

    /// Where an unfinished pass stopped. Only under the lock can one tell if that still holds.
    pub fn next_block(&self) -> Option<Block> {
        self.now.pass.map(|pass| pass.next_block)
    }

    /// Forgets what no longer holds. The vacuum's lock keeps the rest true.
    pub fn check_against(&mut self, heap: &Heap) {
        self.follow(heap.filenode());
        self.now.pass.take_if(|pass| {
            pass.began_under != WideHorizon::new(heap.frozen_horizon())
                || pass.next_block >= heap.pages()
        });
    }

    /// Sets `options` to go on with the pass that was left unfinished, or begins one.
    pub fn open_window(&self, heap: &Heap, options: &mut Options) -> Pass {
        let pass = self.now.pass.unwrap_or_else(|| Pass {
            began_under: WideHorizon::new(heap.frozen_horizon()),
            next_block: 0,
            evidence: None,
            stalled: false,
        });
        options.first_block = pass.next_block;
        options.resumes = true;
        options.evidence = pass.evidence.map(WideHorizon::narrow);
        // One unfrozen page that is skipped would void what the earlier windows proved.
        options.scan_unfrozen = pass.evidence.is_some();
        pass
    }

    /// Takes in what a run found. `window` is what `open_window` gave, if it was called.
    pub fn learn(&mut self, report: &mut Report, window: Option<Pass>) {
        let past = &mut self.now.past;
        past.searches = std::mem::take(&mut report.searches);
        // Only a heap that takes several runs has a use for it.
        if report.outcome != Outcome::Done || window.is_some_and(|pass| pass.next_block > 0) {
            past.settling = report.settling;
        }
        if report.ends_pass && report.outcome == Outcome::Done {
            past.is_unfinished = false;
            // Stubs that outlast even the run that was owed are there by the user's wish.
            let puts_off = report.lp_dead_left > 0 && !past.has_waited_enough();
            past.put_off = if puts_off { past.put_off + 1 } else { 0 };
            past.index_pages_to_recycle = report.index_pages_to_recycle;
        }
        if let Some(last_run) = report.last_run.take() {
            // Without an index there is no strategy to choose.
            past.last_run = Some(last_run).filter(|last_run| !last_run.indexes.is_empty());
            self.now.pass.take_if(|_| report.outcome == Outcome::Done);
        }
        if let Some(pass) = window {
            self.now.pass = pass.after(report);
        }
    }
}

impl Pass {
    fn after(self, report: &mut Report) -> Option<Pass> {
        if self.next_block > 0 {
            report.remark(&format!("it went on from block {}", self.next_block));
        }
        let done_to = report.next_block?;
        let stalled = report.outcome == Outcome::OutOfTime
            && done_to == self.next_block
            && report.scanned_to > done_to;
        // A window that ends before its index pass leaves its blocks to be done again. The first
        // time, that may only mean that the table's turn came late. If it happens twice running, no
        // window is long enough, and the same blocks would be scanned for ever while the rest ages.
        let moves_on = stalled && self.stalled && !report.has_unpruned;
        let next_block = if moves_on { report.scanned_to } else { done_to };
        if next_block > done_to {
            report.next_block = Some(next_block).filter(|&block| block < report.pages);
            report.remark(&format!(
                "so that freezing gets through the table, the stubs before block {next_block} \
                 are left for a longer window"
            ));
        }
        let evidence = report.evidence.map(WideHorizon::new);
        report.next_block.map(|next_block| Pass { next_block, evidence, stalled, ..self })
    }
}

/// The state of several heaps. Empty where the extension is not installed, or cannot be read.
#[derive(Debug, Default)]
pub struct States(HashMap<Oid, State>);

impl States {
    /// Needs a snapshot, and not one of `each_vacuum`. It works on a standby.
    pub fn all() -> Self {
        Self::read(|log| log.all_newest(State::read))
    }

    /// As `all`.
    pub fn of(heaps: impl IntoIterator<Item = Oid>) -> Self {
        Self::read(|log| {
            let newest = |heap| Some((heap, log.newest(heap, State::read)?));
            heaps.into_iter().filter_map(newest).collect()
        })
    }

    fn read(find: impl FnOnce(&Log) -> Vec<(Oid, State)>) -> Self {
        let found = Store::read_state(find);
        Self(found.ok().flatten().unwrap_or_default().into_iter().collect())
    }

    pub fn past(&self, heap: &Heap) -> Past {
        self.get(heap.oid()).map(|state| state.past(heap)).unwrap_or_default()
    }

    pub fn get(&self, heap: Oid) -> Option<&State> {
        self.0.get(&heap)
    }

    pub fn take(&mut self, heap: Oid) -> State {
        self.0.remove(&heap).unwrap_or_default()
    }
}
