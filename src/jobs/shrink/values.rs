//! Empties the end of a TOAST table, by storing the values there anew through their rows.

use super::account::Halt;
use super::batch::Batch;
use super::step::{Cut, PASSES, Space, Step, Unplaced};
use super::work::{Open, Work};
use crate::inspect::bloat::heap::survey_pages;
use crate::pg::check_for_interrupts;
use crate::pg::heap::VacuumHeap;
use crate::pg::heap::columns::{Columns, Row, Toasted};
use crate::pg::heap::moving::mover::{Mover, Stayed};
use crate::pg::heap::moving::room;
use crate::pg::process::server::Server;
use crate::pg::storage::buffer::{Pinned, Ring};
use model::Block;
use model::inspect::bloat::entries::Tid;
use model::inspect::bloat::heap::live_rows;
use std::collections::HashMap;
use std::ops::Range;

/// `TOAST_MAX_CHUNK_SIZE`, and what a chunk's tuple adds to that.
const CHUNK: usize = 1996;
const CHUNK_HEADER: usize = 36;
/// A full chunk, as the free space map must show it for the server to find the page.
const CHUNK_ROOM: usize = 2048;
/// What one value takes of `maintenance_work_mem`.
const BYTES_PER_VALUE: usize = 48;
/// A tuple is built in memory with its values, and must stay under a gigabyte.
const MOST_BYTES_AT_ONCE: usize = 256 << 20;
const PAGES_PER_TURN: Block = 512;
/// The new versions of the rows may add this much to the table before it is vacuumed.
const MOST_GROWTH: Block = 64;
const GROWTH_PER_BATCH: Block = 8;

/// The values to move, each with the last block that has one of its chunks.
type Values = HashMap<u32, Block>;

#[derive(Default)]
struct Done {
    rows: usize,
    taken: Option<Tid>,
    /// Pages of the table with versions that are dead once this batch has committed.
    left_behind: Vec<Block>,
    growth: Block,
    cut: Option<Cut>,
}

pub fn empty(work: &mut Work, step: &mut Step) -> Result<(), Halt> {
    let (end, mut growth) = (step.reached, 0);
    for pass in 0..PASSES {
        step.begin_pass(work, pass)?;
        let (values, floor) = values_in(work, step.space.hidden.floor()..end)?;
        let owners = owners(work, &values)?;
        let (mut rest, mut behind) = (&owners[..], [Vec::new(), Vec::new()]);
        while rest.first().is_some_and(|owner| owner.0 >= step.space.hidden.floor()) {
            let space = &mut step.space;
            let done = step.batches.run(work, |batch, mover, open| {
                // Twice, since a snapshot may still need those of the last batch.
                let (blocks, pages) = (behind.iter().flatten(), open.table.pages());
                blocks
                    .filter(|&&block| block < pages)
                    .for_each(|&block| room::recycle(open.table, block));
                move_owners(open, (rest, &values), (batch, mover), space)
            })?;
            let done = done.unwrap_or_default();
            (rest, growth) = (&rest[done.rows..], growth + done.growth);
            behind = [std::mem::take(&mut behind[1]), done.left_behind];
            step.reached = step.reached.min(rest.first().map_or(floor, |owner| owner.0 + 1));
            step.taken = step.taken.or(done.taken);
            step.cut = done.cut.or((growth + GROWTH_PER_BATCH > MOST_GROWTH).then_some(Cut::Grown));
            if step.is_cut() {
                return Ok(());
            }
        }
        step.reached = floor.max(step.space.hidden.floor());
        if step.taken.is_none() {
            break;
        }
    }
    Ok(())
}

/// Visits the live rows in `blocks` of the TOAST table or of its table, in one turn.
fn visit(heap: &VacuumHeap, blocks: Range<Block>, mut each: impl FnMut(Tid, Row)) {
    let (blocks, mut columns) = (blocks.start..blocks.end.min(heap.pages()), Columns::of(heap));
    survey_pages(heap, blocks.map(|block| (block, ())), |page, survey, ()| {
        for (offset, _) in live_rows(page.page(), survey) {
            each((page.block(), offset), columns.read(page, offset));
        }
    });
}

/// Also returns the block down to which the memory has lasted.
fn values_in(work: &mut Work, blocks: Range<Block>) -> Result<(Values, Block), Halt> {
    let most = Server::now().work_mem_kb as usize * 1024 / BYTES_PER_VALUE;
    let (mut values, mut end) = (Values::new(), blocks.end);
    while end > blocks.start && values.len() < most {
        let start = end.saturating_sub(PAGES_PER_TURN).max(blocks.start);
        work.turn(|open| {
            visit(open.heap, start..end, |(block, _), chunk| {
                let last = values.entry(chunk.chunk_id()).or_default();
                *last = block.max(*last);
            });
        })?;
        end = start;
    }
    Ok((values, end))
}

/// The rows that have those values, by their last block, highest first. A chunk does not say whose
/// it is, so this reads the whole table.
fn owners(work: &mut Work, values: &Values) -> Result<Vec<(Block, Tid)>, Halt> {
    let (mut owners, mut start, mut is_done) = (Vec::new(), 0, values.is_empty());
    while !is_done {
        let end = PAGES_PER_TURN.saturating_add(start);
        is_done = work.turn(|open| {
            visit(open.table, start..end, |tid, row| {
                let last = row.toasted().filter_map(|value| values.get(&value.id)).max();
                owners.extend(last.map(|&block| (block, tid)));
            });
            end >= open.table.pages()
        })?;
        start = end;
    }
    owners.sort_unstable_by(|a, b| b.cmp(a));
    Ok(owners)
}

fn move_owners(
    Open { table, heap: toast }: Open,
    (owners, values): (&[(Block, Tid)], &Values),
    (batch, mover): (&mut Batch, &mut Mover),
    space: &mut Space,
) -> Done {
    let (mut done, pages, toast_pages) = (Done::default(), table.pages(), toast.pages());
    // Somebody may have truncated it since the last batch.
    if toast_pages < space.hidden.floor() {
        return Done { rows: owners.len(), ..done };
    }
    for &(last, (block, offset)) in owners {
        check_for_interrupts();
        if batch.is_over() || done.growth >= GROWTH_PER_BATCH {
            break;
        }
        let mut is_whole = true;
        let choose = |toasted: &mut Vec<Toasted>| {
            let (floor, mut bytes) = (space.hidden.floor(), 0);
            toasted.retain(|value| values.get(&value.id).is_some_and(|&block| block >= floor));
            toasted.retain(|value| {
                let fits = bytes == 0 || bytes + value.bytes as usize <= MOST_BYTES_AT_ONCE;
                (bytes, is_whole) = (bytes + value.bytes as usize, is_whole && fits);
                fits
            });
            place(toast, toasted, last, space)
        };
        let moved = (block < pages && batch.admits((block, offset))).then(|| {
            let mut pin = Pinned::read(table, block, &Ring::new(0));
            mover.move_values((&mut pin, offset), toast, choose)
        });
        match moved.unwrap_or(Err(Stayed::Taken)) {
            Ok(landed) => {
                batch.count_move();
                done.growth = done.growth.max((landed + 1).saturating_sub(pages));
                done.left_behind.extend(Some(block).filter(|b| done.left_behind.last() != Some(b)));
                done.taken = done.taken.or((!is_whole).then_some((block, offset)));
            }
            Err(Stayed::Taken) => done.taken = done.taken.or(Some((block, offset))),
            Err(Stayed::Unplaced(Unplaced::Spared)) => {}
            Err(Stayed::Unplaced(Unplaced::NotYet)) => break,
            Err(Stayed::Unplaced(Unplaced::NoRoom(bytes))) => {
                return Done { cut: Some(Cut::NoRoom(bytes)), ..done };
            }
        }
        done.rows += 1;
    }
    done
}

/// The page for the first chunk. The server finds the others by the free space map and, if that
/// has none, extends the table. So make sure of room for them all.
fn place(
    toast: &VacuumHeap,
    values: &[Toasted],
    from: Block,
    space: &mut Space,
) -> Result<Block, Unplaced> {
    if values.is_empty() {
        return Err(Unplaced::Spared);
    }
    let sizes =
        || values.iter().map(|value| if value.is_dropped { 0 } else { value.bytes as usize });
    let (largest, chunks) =
        (sizes().max().unwrap_or(0), sizes().map(|bytes| bytes.div_ceil(CHUNK)).sum());
    let first = space.find(toast, (largest.min(CHUNK) + CHUNK_HEADER).next_multiple_of(8), from)?;
    let mut wanted: usize = chunks;
    let mut pages =
        (first..space.hidden.floor()).filter_map(|block| room::at_least(toast, block, CHUNK_ROOM));
    while chunks > 1 && wanted > 0 {
        let Some(free) = pages.next() else {
            return Err(space.retreat(toast, sizes().sum(), from));
        };
        wanted = wanted.saturating_sub(1 + (free - CHUNK_ROOM) / (CHUNK + CHUNK_HEADER + 4));
    }
    // This also makes the map's search begin at its lowest pages again.
    toast.publish_free_space(first..first + 1);
    Ok(first)
}
