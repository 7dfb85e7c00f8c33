//! Empties the end of a TOAST table, by storing the values there anew through their rows.

use super::batch::Batch;
use super::step::{Cut, PASSES, Space, Step, Unplaced};
use crate::inspect::bloat::heap::survey_pages;
use crate::jobs::shrink::account::Halt;
use crate::jobs::shrink::work::{Open, Work};
use crate::pg::check_for_interrupts;
use crate::pg::heap::VacuumHeap;
use crate::pg::heap::columns::{Columns, Row, Toasted};
use crate::pg::heap::moving::forming::Unmovable;
use crate::pg::heap::moving::mover::{Mover, Stayed};
use crate::pg::heap::moving::room;
use crate::pg::process::server::Server;
use crate::pg::runtime::inject;
use crate::pg::storage::buffer::{Pinned, Ring};
use model::Block;
use model::inspect::bloat::entries::Tid;
use model::inspect::bloat::heap::live_rows;
use model::layout::page::PAGE_SIZE;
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
/// No vacuum takes back what values add to their rows, so the whole call may add only this much.
const MOST_BROUGHT_IN: usize = 32 * PAGE_SIZE;
/// A row that was updated since a batch began gets this many new batches, each with it first.
const FRESH_TRIES: u32 = 8;
/// A search of more pages than this waits for a batch that has locked no row yet.
const MOST_LOOKS: Block = 8192;

/// The values to move, each with the last block that has one of its chunks.
type Values = HashMap<u32, Block>;

/// A row that has some of those values.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Owner {
    /// The last block with a chunk of any of them, and whose that is.
    last: Block,
    value: u32,
    /// Where the row was when it was seen.
    row: Tid,
}

#[derive(Default)]
struct Done {
    rows: usize,
    /// The next row needs a newer snapshot.
    is_stale: bool,
    taken: Option<Tid>,
    /// Pages of the table with versions that are dead once this batch has committed.
    left_behind: Vec<Block>,
    growth: Block,
    bytes_brought_in: usize,
    cut: Option<Cut>,
}

/// What the new versions of the rows have cost the table in this step.
#[derive(Default)]
struct Wake {
    growth: Block,
    /// `left_behind` of the last two batches, since a snapshot may still need that of the last.
    behind: [Vec<Block>; 2],
}

pub fn empty(work: &mut Work, step: &mut Step) -> Result<(), Halt> {
    let (end, mut floor, mut wake) = (step.reached, 0, Wake::default());
    for pass in 0..PASSES {
        step.begin_pass(work, pass)?;
        let values;
        (values, floor) = values_in(work, floor.max(step.space.hidden.floor())..end)?;
        // A chunk does not say whose it is, so this reads the whole table.
        let (mut owners, mut next) = (Vec::new(), (!values.is_empty()).then_some(0));
        let mut unclaimed = values.iter().map(|(&value, &block)| (block, value)).max();
        while let Some(start) = next {
            let known = owners.len();
            next = find_owners(work, &values, start, &mut owners)?;
            let found = &owners[known..];
            unclaimed.take_if(|last| found.iter().any(|owner| (owner.last, owner.value) == *last));
            if let Some((_, value)) = unclaimed.filter(|_| next.is_none()) {
                step.cut = Some(Cut::Ownerless(value));
                return Ok(());
            }
            // The first pass goes from the end, so that a stop leaves something to truncate. The
            // others are for rows that are in use, and take each before it can leave its page.
            if next.is_none() || (pass > 0 && !owners.is_empty()) {
                owners.sort_unstable_by(|a, b| b.cmp(a));
                inject::point("shrink_owners", 0);
                let left = move_all(work, step, (&owners, &values), &mut wake)?;
                if step.cut.is_some() {
                    step.reached = step.reached.min(left.map_or(floor, |block| block + 1));
                    return Ok(());
                }
                owners.clear();
            }
        }
        step.reached = floor.max(step.space.hidden.floor());
        if step.taken.is_none() {
            break;
        }
    }
    Ok(())
}

/// Returns the last block of the first owner that it has not come to.
fn move_all(
    work: &mut Work,
    step: &mut Step,
    (mut rest, values): (&[Owner], &Values),
    wake: &mut Wake,
) -> Result<Option<Block>, Halt> {
    let mut tries = 0;
    while rest.first().is_some_and(|owner| owner.last >= step.space.hidden.floor()) {
        let space = &mut step.space;
        let done = step.batches.run(work, |batch, mover, open| {
            let (blocks, pages) = (wake.behind.iter().flatten(), open.table.pages());
            blocks
                .filter(|&&block| block < pages)
                .for_each(|&block| room::recycle(open.table, block));
            let done = move_owners(open, (rest, values), (batch, &mut *mover), space);
            Done { bytes_brought_in: mover.bytes_brought_in, ..done }
        })?;
        let mut done = done.unwrap_or_default();
        tries = if done.rows > 0 { 0 } else { tries + u32::from(done.is_stale) };
        if tries == FRESH_TRIES {
            (tries, done.rows, done.taken) = (0, 1, Some(rest[0].row));
        }
        (rest, wake.growth) = (&rest[done.rows..], wake.growth + done.growth);
        wake.behind = [std::mem::take(&mut wake.behind[1]), done.left_behind];
        step.taken = step.taken.or(done.taken);
        let has_grown = wake.growth + GROWTH_PER_BATCH > MOST_GROWTH;
        *step.bytes_brought_in += done.bytes_brought_in;
        let comes_inline = *step.bytes_brought_in >= MOST_BROUGHT_IN;
        step.cut = (done.cut.or(comes_inline.then_some(Cut::Unmovable(Unmovable::ComesInline))))
            .or(has_grown.then_some(Cut::Grown));
        if step.is_cut() {
            break;
        }
    }
    Ok(rest.first().map(|owner| owner.last))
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

/// Adds the owners in some pages of the table from `start` on, and returns where to go on.
fn find_owners(
    work: &mut Work,
    values: &Values,
    start: Block,
    owners: &mut Vec<Owner>,
) -> Result<Option<Block>, Halt> {
    let end = PAGES_PER_TURN.saturating_add(start);
    work.turn(|open| {
        visit(open.table, start..end, |row, columns| {
            let owner = |value| Some(Owner { last: *values.get(&value)?, value, row });
            owners.extend(columns.toasted().filter_map(|value| owner(value.id)).max());
        });
        (end < open.table.pages()).then_some(end)
    })
}

fn move_owners(
    Open { table, heap: toast }: Open,
    (owners, values): (&[Owner], &Values),
    (batch, mover): (&mut Batch, &mut Mover),
    space: &mut Space,
) -> Done {
    let (mut done, pages, toast_pages) = (Done::default(), table.pages(), toast.pages());
    // Somebody may have truncated it since the last batch.
    if toast_pages < space.hidden.floor() {
        return Done { rows: owners.len(), ..done };
    }
    for &Owner { last, value, row: (block, mut offset) } in owners {
        check_for_interrupts();
        let growth = done.growth.max((mover.bytes_brought_in / PAGE_SIZE) as Block);
        if batch.is_over() || growth >= GROWTH_PER_BATCH {
            break;
        }
        let (mut is_whole, may_search_long) = (true, !batch.has_moved());
        let choose = |toasted: &mut Vec<Toasted>| {
            let (floor, mut bytes) = (space.hidden.floor(), 0);
            toasted.retain(|value| values.get(&value.id).is_some_and(|&block| block >= floor));
            toasted.retain(|value| {
                let fits = bytes == 0 || bytes + value.bytes as usize <= MOST_BYTES_AT_ONCE;
                (bytes, is_whole) = (bytes + value.bytes as usize, is_whole && fits);
                fits
            });
            place(toast, toasted, (last, may_search_long), space)
        };
        let moved = (block < pages && batch.admits((block, offset))).then(|| {
            let mut pin = Pinned::read(table, block, &Ring::new(0));
            offset = mover.owner_of(value, (&mut pin, offset)).ok_or(Stayed::Taken)?;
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
            Err(Stayed::Changed) => return Done { is_stale: true, ..done },
            Err(Stayed::Unmovable(why)) => return Done { cut: Some(Cut::Unmovable(why)), ..done },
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
    (from, may_search_long): (Block, bool),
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
    let floor = space.hidden.floor();
    let end = if may_search_long { floor } else { floor.min(first.saturating_add(MOST_LOOKS)) };
    let mut pages = (first..end).filter_map(|block| {
        check_for_interrupts();
        room::at_least(toast, block, CHUNK_ROOM)
    });
    while chunks > 1 && wanted > 0 {
        let Some(free) = pages.next() else {
            if end < floor {
                return Err(Unplaced::NotYet);
            }
            return Err(space.retreat(toast, sizes().sum(), from));
        };
        wanted = wanted.saturating_sub(1 + (free - CHUNK_ROOM) / (CHUNK + CHUNK_HEADER + 4));
    }
    // This also makes the map's search begin at its lowest pages again.
    toast.publish_free_space(first..first + 1);
    Ok(first)
}
