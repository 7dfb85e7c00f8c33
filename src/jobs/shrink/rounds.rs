//! Shrinks one heap in rounds: vacuum, truncate, and empty some more pages at its end.
//!
//! The heap's own pages say how far the last call came.

use super::account::{Account, Halt};
use super::moves::batch;
use super::moves::emptying::{Emptied, Emptying};
use super::moves::step::Cut;
use super::truncate;
use super::work::{TRANSACTIONS, Work};
use crate::engine::options::Options;
use crate::inspect::bloat::heap::{HeapSize, measure, survey_pages};
use crate::jobs::heap;
use crate::jobs::history::journal::Journal;
use crate::jobs::history::state::States;
use crate::jobs::messages::name_of;
use crate::jobs::request::Request;
use crate::pg::catalog::Target;
use crate::pg::heap::moving::forming::Unmovable;
use crate::pg::heap::moving::{room, seal};
use crate::pg::process::lock::Wait;
use crate::pg::process::watch::Stop;
use crate::pg::sql::store;
use crate::pg::storage::buffer::Ring;
use crate::pg::storage::reader::Reader;
use model::Block;
use model::holes::Holes;
use model::inspect::bloat::waste::{Bar, Stuck};
use model::inspect::sample::Sampling;
use model::outcome::Outcome;
use model::policy::strategy::{IndexCleanup, Strategy};
use std::ops::ControlFlow;
use std::time::{Duration, Instant};

pub const SAMPLING: Sampling = Sampling { pages: Some(3000), seed: None };
/// Each round reads every index, so there are few.
const ROUNDS: Block = 5;
const STEP_PAGES: (Block, Block) = (128, 1 << 23);
/// Rounds that gain too little, as when new rows land in the pages that were emptied.
const MOST_SETBACKS: u32 = 4;
const PAGES_PER_TURN: Block = 512;
/// As often as autovacuum comes at best, by default.
const BETWEEN_VACUUMS: Duration = Duration::from_secs(60);
const OWNERLESS: &str = "its last value belongs to no row, as happens when a table is rewritten \
                         behind an old snapshot, and only another VACUUM FULL removes it";

pub struct Rounds {
    first: HeapSize,
    emptying: Emptying,
    last: Option<Emptied>,
    setbacks: u32,
    smallest: Block,
    has_surveyed: bool,
    /// The value for which the step before the last found no row.
    ownerless: Option<u32>,
    /// When the last vacuum ended, with the rows that had been moved and freed by then.
    last_vacuum: Option<(Instant, u64, u64)>,
    /// What the application's dead rows take, if they have made up most of the waste in some round.
    churned_pages: Option<Block>,
}

impl Rounds {
    /// `None` if the heap is as small as we can make it.
    pub fn begin(work: &mut Work) -> Result<Option<Self>, Halt> {
        let size = work.turn(|open| measure(open.heap, SAMPLING))?;
        if !Bar::MOVE.is_passed(size.pages, size.packed) {
            return check_rest(&size).map(|()| None);
        }
        if size.needs_moves() {
            batch::check(work)?;
        }
        Ok(Some(Self {
            first: size,
            emptying: Emptying::default(),
            last: None,
            setbacks: 0,
            smallest: Block::MAX,
            has_surveyed: false,
            ownerless: None,
            last_vacuum: None,
            churned_pages: None,
        }))
    }

    pub fn pages(&self) -> Block {
        self.first.pages
    }

    /// `horizon` is how the wait for old snapshots has ended. It comes before the first step too:
    /// under an old snapshot, moving rows would only add versions.
    pub fn next(
        &mut self,
        work: &mut Work,
        journal: &mut Journal,
        horizon: Result<(), Halt>,
    ) -> Result<ControlFlow<()>, Halt> {
        let given_back = vacuum(work, journal).and_then(|()| truncate::truncate(work));
        match horizon.and(given_back) {
            Err(Halt::HeldBack(why)) => return Err(held_back(work, self.last.as_ref(), Some(why))),
            other => other?,
        }
        let size = work.turn(|open| measure(open.heap, SAMPLING))?;
        let name = || name_of(work.target().oid);
        work.say(|| {
            format!("{} has {} pages, and needs about {}", name(), size.pages, size.packed)
        });
        let (excess, gained) =
            (self.first.pages - self.first.packed, self.first.pages.saturating_sub(size.pages));
        work.account.permille = Some((u64::from(gained) * 1000 / u64::from(excess)).min(1000));
        let is_busy = self.weigh_churn(work.account, &size);
        if !Bar::MOVE.is_passed(size.pages, size.packed)
            || self.judge(work, &size, is_busy)?.is_break()
        {
            return check_rest(&size).map(ControlFlow::Break);
        }
        self.smallest = self.smallest.min(size.pages);
        let step_pages = excess.div_ceil(ROUNDS).clamp(STEP_PAGES.0, STEP_PAGES.1);
        let floor = goal(&size, self.setbacks).max(size.pages.saturating_sub(step_pages));
        self.last = Some(self.emptying.step(work, floor, size.pages)?);
        Ok(ControlFlow::Continue(()))
    }

    /// Whether the rows that the application has left dead since the last vacuum, as a queue's
    /// workers do, are most of what is still to be gained.
    fn weigh_churn(&mut self, account: &Account, size: &HeapSize) -> bool {
        // A move of values leaves any number of dead chunks.
        if account.target.oid != account.target.right_on {
            return false;
        }
        let (report, moved) = (&account.report, account.moved);
        let now = (Instant::now(), moved, report.lp_dead_freed);
        let Some((since, moved_then, freed_then)) = self.last_vacuum.replace(now) else {
            return false;
        };
        let dead = report.lp_dead_freed - freed_then + report.tuples_recently_dead;
        let rows = dead.saturating_sub(moved - moved_then) as f64;
        let pages = rows * f64::from(size.packed.max(1)) / size.rows.max(1.0);
        let is_busy =
            pages >= 1.0 && pages * 2.0 >= f64::from(size.pages.saturating_sub(size.packed));
        if is_busy {
            let rounds = BETWEEN_VACUUMS.div_duration_f64(since.elapsed()).max(1.0);
            self.churned_pages = Some((pages * rounds) as Block);
        }
        is_busy
    }

    /// What `bloat` should know of a heap whose rounds have ended so, with `pages` pages.
    pub fn stuck(&self, halt: Option<&Halt>, pages: Block) -> Option<Stuck> {
        let churned_pages = match halt {
            Some(Halt::Stuck(_)) => return Some(Stuck::Immovable { pages }),
            Some(Halt::Busy) => {
                self.churned_pages.unwrap_or(0).max(pages.saturating_sub(self.first.packed))
            }
            _ => self.churned_pages?,
        };
        Some(Stuck::Busy { churned_pages, at: store::clock() })
    }

    /// Whether another step is worth it, by what the last one has gained.
    fn judge(
        &mut self,
        work: &mut Work,
        size: &HeapSize,
        is_busy: bool,
    ) -> Result<ControlFlow<()>, Halt> {
        let Some(last) = &self.last else { return Ok(ControlFlow::Continue(())) };
        let is_setback =
            size.pages >= self.smallest || size.pages > last.reached.midpoint(last.pages);
        let is_near = !Bar::REMEDY.is_passed(size.pages, size.packed);
        match last.cut {
            Some(Cut::Late) => return Err(Halt::Stopped(Stop::Deadline)),
            Some(Cut::NoRoom(_)) if !self.has_surveyed => {
                (self.has_surveyed, self.emptying.holes) = (true, Holes::default());
                record_free_space(work)?;
            }
            Some(Cut::Unmovable(why @ Unmovable::ComesInline)) if !is_near => {
                return Err(Halt::Stuck(why.to_string()));
            }
            Some(Cut::Unmovable(Unmovable::ComesInline)) => return Ok(ControlFlow::Break(())),
            _ if !is_setback => {}
            _ if is_near => return Ok(ControlFlow::Break(())),
            Some(Cut::NoRoom(bytes)) => {
                let why = format!("no earlier page has room for its last row, of {bytes} bytes");
                return Err(Halt::Stuck(why));
            }
            Some(Cut::Unmovable(why)) => return Err(Halt::Stuck(why.to_string())),
            // Once, its row may have moved past our search.
            Some(Cut::Ownerless(value)) if self.ownerless.replace(value) == Some(value) => {
                return Err(Halt::Stuck(OWNERLESS.into()));
            }
            _ if is_busy => return Err(Halt::Busy),
            _ if self.setbacks == MOST_SETBACKS => return Err(held_back(work, Some(last), None)),
            _ => (self.setbacks, self.emptying.holes) = (self.setbacks + 1, Holes::default()),
        }
        Ok(ControlFlow::Continue(()))
    }
}

/// Says so if much is left that moving rows does not give back.
fn check_rest(size: &HeapSize) -> Result<(), Halt> {
    const NOTICEABLE_SHARE: f64 = 0.1;
    let is_left = Bar::REMEDY.is_passed(size.packed, size.rewritten)
        || size.dropped_toast_share > NOTICEABLE_SHARE;
    let why = "the data of its dropped columns stays, which only VACUUM FULL removes";
    if is_left { Err(Halt::Unable(why.into())) } else { Ok(()) }
}

/// If the application finds no room before the pages that we empty, its rows go to the very end.
fn goal(size: &HeapSize, setbacks: u32) -> Block {
    (size.packed + size.packed / 100 * (1 + setbacks) + setbacks).min(size.pages - 1)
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
        let mut memory = TRANSACTIONS.each(|| States::of([target.oid])).take(target.oid);
        let result = heap::vacuum(target, &request, journal, &mut memory);
        work.forgive_cost();
        let report = result.map_err(|refusal| Halt::Unable(refusal.message))?;
        if let Some(error) = report.error {
            error.raise();
        }
        if target.oid == work.target().oid {
            work.account.add_vacuum(&report);
        }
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
    if clauses.is_empty() { Halt::Busy } else { Halt::HeldBack(clauses.join("; ")) }
}
