//! One step from its start to its end: hide the free space of some pages, empty them, show it again.

use super::batch::Batches;
use super::step::{Cut, Space, Step};
use super::{rows, values};
use crate::jobs::messages::name_of;
use crate::jobs::shrink::account::Halt;
use crate::jobs::shrink::work::{TRANSACTIONS, Work, patience};
use crate::pg::Oid;
use crate::pg::heap::Heap;
use crate::pg::heap::moving::room::Hidden;
use crate::pg::process::lock::{Lock, Wait};
use crate::pg::runtime::error::{Code, Error};
use crate::pg::runtime::inject;
use crate::pg::runtime::termination::OnTermination;
use crate::pg::runtime::transaction::Transactions;
use crate::pg::storage::relation::{Relation, Unavailable};
use model::Block;
use model::holes::Holes;
use model::inspect::bloat::entries::Tid;
use std::time::{Duration, Instant};

/// The part of the time that is left which may go into moving rows.
const MOVING_SHARE: f64 = 0.6;
const REVEAL_WAIT: Duration = Duration::from_secs(1);

/// What one step of a heap leaves for the next.
#[derive(Default)]
pub struct Emptying {
    pub holes: Holes,
    bytes_brought_in: usize,
}

/// How a step has ended.
pub struct Emptied {
    /// The heap's size before it.
    pub pages: Block,
    pub reached: Block,
    pub taken: Option<Tid>,
    pub cut: Option<Cut>,
}

impl Emptying {
    pub fn step(&mut self, work: &mut Work, floor: Block, pages: Block) -> Result<Emptied, Halt> {
        let (heap, mut hidden) = (work.target().oid, Hidden::at(pages));
        let emptied = TRANSACTIONS.recover(|| {
            work.turn(|open| hidden.lower(open.heap, floor))?;
            let all = hidden.clone();
            let _reveals = OnTermination::new(move || {
                Transactions::Statement.each(|| reveal(heap, all, pages, Wait::No));
            });
            inject::point("shrink_step", 0);
            let left = work.request.time_left();
            let mut step = Step {
                space: Space { hidden: &mut hidden, holes: &mut self.holes },
                batches: Batches::default(),
                bytes_brought_in: &mut self.bytes_brought_in,
                ends_at: left.map(|left| Instant::now() + left.mul_f64(MOVING_SHARE)),
                reached: pages,
                taken: None,
                cut: None,
            };
            let empty = if work.is_toast() { values::empty } else { rows::empty };
            empty(work, &mut step)?;
            Ok(Emptied { pages, reached: step.reached, taken: step.taken, cut: step.cut })
        });
        // After a cancel too, so that inserts need not wait for the next vacuum.
        TRANSACTIONS.each(|| reveal(heap, hidden, pages, Wait::AtMost(patience(REVEAL_WAIT))));
        inject::point("shrink_emptied", 0);
        emptied.unwrap_or_else(|error| error.raise())
    }
}

fn reveal(heap: Oid, mut hidden: Hidden, pages: Block, wait: Wait) {
    match Relation::open(heap, Lock::Index, wait) {
        Ok(relation) => _ = Heap::new(relation).map(|heap| hidden.reveal(&heap, pages)),
        Err(Unavailable::Locked) if hidden.floor() < pages => {
            let (count, name) = (pages - hidden.floor(), name_of(heap));
            Error::new(
                Code::ERRCODE_WARNING,
                format!("inserts may not find the free space in the last {count} pages of {name}"),
                "Any vacuum of the table mends that.",
            )
            .detail("It was hidden while rows moved, and now another process has locked the table.")
            .warn();
        }
        Err(_) => {}
    }
}
