//! Empties the end of a table, from its last page backwards.

use super::batch::Batch;
use super::step::{Cut, PASSES, Space, Step, Unplaced};
use crate::jobs::shrink::account::Halt;
use crate::jobs::shrink::work::Work;
use crate::pg::check_for_interrupts;
use crate::pg::heap::VacuumHeap;
use crate::pg::heap::moving::mover::{Mover, Stayed};
use crate::pg::heap::moving::seal;
use crate::pg::storage::buffer::{Pinned, Ring};
use model::Block;
use model::holes::space_wanted;
use model::inspect::bloat::entries::Tid;

/// Bounds what a rollback leaves behind, and how far the table can grow if rows miss their places.
const PAGES_PER_BATCH: usize = 64;

/// What one batch has done.
#[derive(Default)]
struct Done {
    pages: usize,
    /// A row of each page that still has some.
    left: Vec<Tid>,
    cut: Option<Cut>,
}

pub fn empty(work: &mut Work, step: &mut Step) -> Result<(), Halt> {
    let mut blocks = Vec::from_iter((step.space.hidden.floor()..step.reached).rev());
    for pass in 0..PASSES {
        step.begin_pass(work, pass)?;
        let (mut rest, mut left) = (&blocks[..], Vec::new());
        while rest.first().is_some_and(|&block| block >= step.space.hidden.floor()) {
            let (some, space) = (&rest[..rest.len().min(PAGES_PER_BATCH)], &mut step.space);
            let done = step.batches.run(work, |batch, mover, open| {
                empty_pages(open.table, some, (batch, mover), space)
            })?;
            let done = done.unwrap_or_default();
            let finished = rest.split_off(..done.pages).unwrap_or_default();
            step.reached = finished.last().map_or(step.reached, |&block| block.min(step.reached));
            (step.taken, step.cut) = (step.taken.or(done.left.first().copied()), done.cut);
            left.extend(done.left.iter().map(|row| row.0));
            if step.is_cut() {
                return Ok(());
            }
        }
        if left.is_empty() {
            break;
        }
        blocks = left;
    }
    Ok(())
}

fn empty_pages(
    heap: &VacuumHeap,
    blocks: &[Block],
    (batch, mover): (&mut Batch, &mut Mover),
    space: &mut Space,
) -> Done {
    let (mut done, pages, fillfactor) = (Done::default(), heap.pages(), heap.fillfactor());
    // Somebody may have truncated it since the last batch.
    if pages < space.hidden.floor() {
        return Done { pages: blocks.len(), ..done };
    }
    for &block in blocks {
        if block < pages {
            let mut pin = Pinned::read(heap, block, &Ring::new(0));
            let mut left = None;
            let ended = mover.occupants(&mut pin).into_iter().try_for_each(|offset| {
                check_for_interrupts();
                if batch.is_over() {
                    return Err(None);
                }
                let place = |length| space.find(heap, space_wanted(length, fillfactor), block);
                let moved = batch
                    .admits((block, offset))
                    .then(|| mover.move_row((&mut pin, offset), place));
                match moved.unwrap_or(Err(Stayed::Taken)) {
                    Ok(landed) if landed >= pages => return Err(Some(Cut::Grown)),
                    Ok(landed) if landed < block => batch.count_move(),
                    Ok(_) | Err(Stayed::Taken | Stayed::Changed) => left = Some((block, offset)),
                    Err(Stayed::Unmovable(why)) => return Err(Some(Cut::Unmovable(why))),
                    Err(Stayed::Unplaced(Unplaced::NotYet | Unplaced::Spared)) => return Err(None),
                    Err(Stayed::Unplaced(Unplaced::NoRoom(bytes))) => {
                        return Err(Some(Cut::NoRoom(bytes)));
                    }
                }
                Ok(())
            });
            if left.is_some() {
                seal::unseal(&mut pin);
            }
            if let Err(cut) = ended {
                return Done { cut, ..done };
            }
            done.left.extend(left);
        }
        done.pages += 1;
    }
    done
}
