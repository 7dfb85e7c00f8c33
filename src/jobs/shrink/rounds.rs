//! Shrinks one heap in rounds: empty some pages at its end, vacuum, truncate.
//!
//! Nothing is remembered between calls. The heap's own pages say how far the last one came.

use super::account::Halt;
use super::batch::{self, Batches};
use super::horizon::Outlasted;
use super::step::{Cut, Space, Step};
use super::work::{TRANSACTIONS, Work, patience};
use super::{horizon, rows, truncate, values};
use crate::engine::options::Options;
use crate::engine::report::Outcome;
use crate::inspect::bloat::heap::{HeapSize, measure, survey_pages};
use crate::jobs::history::journal::Journal;
use crate::jobs::history::state::States;
use crate::jobs::messages::name_of;
use crate::jobs::one_heap;
use crate::jobs::request::Request;
use crate::pg::Oid;
use crate::pg::catalog::Target;
use crate::pg::heap::Heap;
use crate::pg::heap::moving::room::{self, Hidden};
use crate::pg::heap::moving::seal;
use crate::pg::process::lock::{Lock, Wait};
use crate::pg::process::watch::Stop;
use crate::pg::runtime::error::{Code, Error};
use crate::pg::runtime::inject;
use crate::pg::runtime::transaction::attempt;
use crate::pg::storage::buffer::Ring;
use crate::pg::storage::reader::Reader;
use crate::pg::storage::relation::{Relation, Unavailable};
use model::Block;
use model::holes::Holes;
use model::inspect::bloat::entries::Tid;
use model::inspect::bloat::waste::Bar;
use model::inspect::sample::Sampling;
use model::policy::strategy::{IndexCleanup, Strategy};
use std::time::{Duration, Instant};

pub const SAMPLING: Sampling = Sampling { pages: Some(3000), seed: None };
/// Each round reads every index, so there are few.
const ROUNDS: Block = 5;
const STEP_PAGES: (Block, Block) = (128, 1 << 23);
/// Rounds that gain too little, as when new rows land in the pages that were emptied.
const MOST_SETBACKS: u32 = 4;
/// The part of the time that is left which may go into moving rows.
const MOVING_SHARE: f64 = 0.6;
const PAGES_PER_TURN: Block = 512;
const REVEAL_WAIT: Duration = Duration::from_secs(1);

/// How a step has ended.
struct Emptied {
    /// The heap's size before it.
    pages: Block,
    reached: Block,
    taken: Option<Tid>,
    cut: Option<Cut>,
}

/// `has_warned` is whether the caller has heard that the table's rows change their order.
pub fn shrink(
    work: &mut Work,
    journal: &mut Journal,
    outlasted: &mut Outlasted,
    has_warned: &mut bool,
) -> Result<(), Halt> {
    let size = work.turn(|open| measure(open.heap, SAMPLING))?;
    if !Bar::MOVE.is_passed(size.pages, size.packed) {
        return Ok(());
    }
    batch::check(work)?;
    let step_pages =
        ((size.pages - size.packed).div_ceil(ROUNDS)).clamp(STEP_PAGES.0, STEP_PAGES.1);
    let (mut last, mut holes) = (None::<Emptied>, Holes::default());
    let (mut setbacks, mut smallest, mut has_surveyed) = (0, Block::MAX, false);
    loop {
        // Also before the first step: under an old snapshot, moving rows would only add versions.
        let horizon = horizon::wait(work, outlasted);
        let given_back = vacuum(work, journal).and_then(|()| truncate::truncate(work));
        match horizon.and(given_back) {
            Err(Halt::HeldBack(why)) => return Err(held_back(work, last.as_ref(), Some(why))),
            other => other?,
        }
        let size = work.turn(|open| measure(open.heap, SAMPLING))?;
        let name = || name_of(work.target().oid);
        work.say(|| {
            format!("{} has {} pages, and needs about {}", name(), size.pages, size.packed)
        });
        if !Bar::MOVE.is_passed(size.pages, size.packed) {
            return Ok(());
        }
        let is_near = !Bar::REMEDY.is_passed(size.pages, size.packed);
        let is_setback = |last: &Emptied| {
            size.pages >= smallest || size.pages > last.reached.midpoint(last.pages)
        };
        match last.as_ref().map(|last| (last.cut, is_setback(last))) {
            Some((Some(Cut::Late), _)) => return Err(Halt::Stopped(Stop::Deadline)),
            Some((Some(Cut::NoRoom(_)), _)) if !has_surveyed => {
                (has_surveyed, holes) = (true, Holes::default());
                record_free_space(work)?;
            }
            Some((_, true)) if is_near => return Ok(()),
            Some((Some(Cut::NoRoom(bytes)), true)) => {
                return Err(Halt::Unable(format!(
                    "no earlier page has room for its last row, of {bytes} bytes"
                )));
            }
            Some((Some(Cut::Unmovable(why)), true)) => return Err(Halt::Unable(why.to_string())),
            Some((_, true)) if setbacks == MOST_SETBACKS => {
                return Err(held_back(work, last.as_ref(), None));
            }
            None if !*has_warned => {
                *has_warned = true;
                work.turn(|open| rows::warn_of_order(open.table))?;
            }
            Some((_, true)) => (setbacks, holes) = (setbacks + 1, Holes::default()),
            _ => {}
        }
        smallest = smallest.min(size.pages);
        let floor = goal(&size, setbacks).max(size.pages.saturating_sub(step_pages));
        last = Some(empty(work, floor, size.pages, &mut holes)?);
    }
}

/// If the application finds no room before the pages that we empty, its rows go to the very end.
fn goal(size: &HeapSize, setbacks: u32) -> Block {
    (size.packed + size.packed / 100 * (1 + setbacks) + setbacks).min(size.pages - 1)
}

fn empty(work: &mut Work, floor: Block, pages: Block, holes: &mut Holes) -> Result<Emptied, Halt> {
    let mut hidden = Hidden::at(pages);
    let emptied = TRANSACTIONS.recover(|| {
        work.turn(|open| hidden.lower(open.heap, floor))?;
        inject::point("shrink_step", 0);
        let ends_at =
            work.request.time_left().map(|left| Instant::now() + left.mul_f64(MOVING_SHARE));
        let (space, batches) = (Space { hidden: &mut hidden, holes }, Batches::default());
        let mut step = Step { space, batches, ends_at, reached: pages, taken: None, cut: None };
        if work.is_toast() {
            values::empty(work, &mut step)
        } else {
            rows::empty(work, &mut step)
        }?;
        Ok(Emptied { pages, reached: step.reached, taken: step.taken, cut: step.cut })
    });
    // After a cancel too: no vacuum comes back to an all-visible page to record its space.
    TRANSACTIONS.each(|| reveal(work.target().oid, hidden, pages));
    inject::point("shrink_emptied", 0);
    emptied.unwrap_or_else(|error| error.raise())
}

fn reveal(heap: Oid, mut hidden: Hidden, pages: Block) {
    match Relation::open(heap, Lock::Index, Wait::AtMost(patience(REVEAL_WAIT))) {
        Ok(relation) => _ = Heap::new(relation).map(|heap| hidden.reveal(&heap, pages)),
        Err(Unavailable::Locked) if hidden.floor() < pages => {
            let (count, name) = (pages - hidden.floor(), name_of(heap));
            Error::new(
                Code::ERRCODE_WARNING,
                format!("inserts may not find the free space in the last {count} pages of {name}"),
                "Call vacuum_ext.shrink again, or VACUUM the table with DISABLE_PAGE_SKIPPING.",
            )
            .detail("It was hidden while rows moved, and now another process has locked the table.")
            .warn();
        }
        Err(_) => {}
    }
}

/// The table first: its dead versions point to the chunks, and it needs room for new ones.
fn vacuum(work: &mut Work, journal: &mut Journal) -> Result<(), Halt> {
    let options = Options {
        strategy: Some(Strategy::Complete),
        index_cleanup: Some(IndexCleanup::On),
        truncate: Some(false),
        verbose: false,
        // Moving rows changes the density of the pages that it skips.
        recounts: true,
        // BRIN summarizes the rows that have moved.
        path_as_in_core: true,
        ..work.request.options
    };
    let request = Request { options, ..*work.request };
    let table = work.is_toast().then(|| Target::table(work.target().right_on, None));
    work.pause()?;
    for target in table.into_iter().chain([work.target()]) {
        let mut state = TRANSACTIONS.each(|| States::of([target.oid])).take(target.oid);
        let run = || attempt(|| one_heap::vacuum_here(target, &request, TRANSACTIONS, &mut state));
        let result = TRANSACTIONS.each_vacuum(run);
        journal.keep(target.oid, state);
        work.forgive_cost();
        let result = result.unwrap_or_else(|error| error.raise());
        let mut report = result.map_err(|refusal| Halt::Unable(refusal.message))?;
        if target.oid == work.target().oid {
            work.account.add_vacuum(&report);
        }
        one_heap::name_holder(target, &mut report, TRANSACTIONS);
        if report.outcome != Outcome::Done {
            let why = format!("its vacuum said: {}", report.reason.trim_end_matches('.'));
            return Err(Halt::Vacuum(report.outcome, why));
        }
    }
    Ok(())
}

/// After a crash the free space map may hide room on pages that no vacuum reads again.
fn record_free_space(work: &mut Work) -> Result<(), Halt> {
    let mut start = Some(0);
    while let Some(first) = start {
        start = work.turn(|open| {
            let (heap, ring) = (open.heap, Ring::new(1024));
            let (end, pages) = (PAGES_PER_TURN.saturating_add(first), heap.pages());
            for mut pin in Reader::new(heap, &ring, &Vec::from_iter(first..end.min(pages))) {
                seal::unseal(&mut pin);
                heap.record_free_space(pin.block(), room::on_page(&mut pin));
            }
            heap.publish_free_space(first..end.min(pages));
            (end < pages).then_some(end)
        })?;
    }
    Ok(())
}

/// Adds what is in the way on the last page that is not empty.
fn held_back(work: &Work, last: Option<&Emptied>, why: Option<String>) -> Halt {
    let pinned = work.turn_within(Wait::No, |open| {
        let (last, mut pinned) =
            (truncate::occupied_end(open.heap, 0, || false).checked_sub(1), None);
        survey_pages(open.heap, last.map(|block| (block, ())).into_iter(), |_, survey, ()| {
            pinned = last.filter(|_| !survey.dead.is_empty());
        });
        pinned
    });
    let pinned =
        pinned.ok().flatten().map(|block| format!("block {block} is pinned, as by a cursor"));
    let taken = last.and_then(|last| last.taken).map(|(block, offset)| {
        format!("the row at ({block},{offset}) is locked, or keeps being updated")
    });
    let clauses = Vec::from_iter([taken, pinned, why].into_iter().flatten());
    Halt::HeldBack(if clauses.is_empty() {
        "new rows kept arriving at its end".into()
    } else {
        clauses.join("; ")
    })
}
