//! One step: the pages at a heap's end that are being emptied, and where their rows may go.

use super::batch::Batches;
use crate::jobs::shrink::account::Halt;
use crate::jobs::shrink::work::{Work, patience};
use crate::pg::heap::VacuumHeap;
use crate::pg::heap::moving::forming::Unmovable;
use crate::pg::heap::moving::room::{self, Hidden};
use crate::pg::process::throttle::Awaiting;
use model::Block;
use model::holes::{Found, Holes};
use model::inspect::bloat::entries::Tid;
use std::time::{Duration, Instant};

/// Rows that were taken are tried again this often, after ever longer rests.
pub const PASSES: u32 = 6;
const FIRST_REST: Duration = Duration::from_millis(25);
/// When the room runs out, this share of the pages still to be emptied is given up at a time.
const RETREAT: Block = 64;

/// Why a step has ended before its floor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cut {
    /// For a tuple of this length.
    NoRoom(usize),
    Unmovable(Unmovable),
    /// The rest of the time budget is kept for the vacuum.
    Late,
    /// The table has grown by a batch, and needs a vacuum first.
    Grown,
    /// No row was found for this TOASTed value, which is the last one.
    Ownerless(u32),
}

/// Why a row has no place now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unplaced {
    /// The search goes on in the next batch.
    NotYet,
    NoRoom(usize),
    /// Its page is no longer among those to be emptied.
    Spared,
}

pub struct Step<'a> {
    pub space: Space<'a>,
    pub batches: Batches,
    /// What TOASTed values have added to their rows, in all of the call's steps.
    pub bytes_brought_in: &'a mut usize,
    pub ends_at: Option<Instant>,
    /// Every page from this one on has been tried.
    pub reached: Block,
    /// A row that another transaction kept to the last.
    pub taken: Option<Tid>,
    pub cut: Option<Cut>,
}

impl Step<'_> {
    pub fn is_cut(&mut self) -> bool {
        let is_late = self.ends_at.is_some_and(|at| Instant::now() >= at);
        self.cut = self.cut.or(is_late.then_some(Cut::Late));
        self.cut.is_some()
    }

    pub fn begin_pass(&mut self, work: &Work, pass: u32) -> Result<(), Halt> {
        self.batches.forgive();
        self.taken = None;
        work.sleep(patience(FIRST_REST * ((1 << pass) - 1)), Awaiting::Neighbour)
    }
}

pub struct Space<'a> {
    pub hidden: &'a mut Hidden,
    pub holes: &'a mut Holes,
}

impl Space<'_> {
    /// The lowest page with `bytes` free, for something that is now in block `from`. If there is
    /// none before the hidden pages, the first of those are given up.
    pub fn find(
        &mut self,
        heap: &VacuumHeap,
        bytes: usize,
        from: Block,
    ) -> Result<Block, Unplaced> {
        if from < self.hidden.floor() {
            return Err(Unplaced::Spared);
        }
        let has_room = |block| room::at_least(heap, block, bytes).is_some();
        match self.holes.find(bytes, self.hidden.floor(), has_room) {
            Found::Block(block) => Ok(block),
            Found::NotYet => Err(Unplaced::NotYet),
            Found::Nothing => Err(self.retreat(heap, bytes, from)),
        }
    }

    pub fn retreat(&mut self, heap: &VacuumHeap, bytes: usize, from: Block) -> Unplaced {
        let floor = self.hidden.floor();
        if floor >= from {
            return Unplaced::NoRoom(bytes);
        }
        self.hidden.reveal(heap, floor + (from - floor).div_ceil(RETREAT));
        Unplaced::NotYet
    }
}
