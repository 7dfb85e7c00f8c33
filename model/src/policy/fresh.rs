//! Which of the pages that were written since the last checkpoint began are worth freezing now.

use crate::layout::heap_page::Tuple;
use crate::layout::page::{ItemState, PAGE_SIZE, Page};
use crate::survey::Survey;
use serde::{Deserialize, Serialize};

/// A visit goes backward from the table's end, so many blocks at a time.
pub const CHUNK_BLOCKS: u32 = 64;
/// Every inserter leaves a page or two that say nothing of the table's habits.
const FEW_PAGES: u32 = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// Its next record would carry an image.
    Stale,
    /// More than inserts have happened to it, or they have happened after it was frozen.
    Changed,
    /// It is in use, or more rows will come.
    Filling,
    /// Some snapshot cannot see all of its rows yet.
    Young,
    /// A commit is not on disk yet, which changes without the horizon moving.
    Unflushed,
    Ready,
}

/// Of a page that is not stale, and not marked as frozen. `free` is its room for a tuple.
pub fn kind(page: Page, survey: &Survey, free: usize, fillfactor: u32) -> Kind {
    let found = &survey.found;
    let Some(first) = page.item(1) else { return Kind::Filling };
    let is_thawed = first.state() != ItemState::Normal
        || Tuple::at(page, first).is_ok_and(|it| it.xact_fields().unfrozen_xmin().is_none());
    let has_garbage = survey.needs_pruning() || !survey.stubs.is_empty();
    let reserve = PAGE_SIZE * (100 - fillfactor.min(100) as usize) / 100;
    // A row lock needs the server's routine, whose record on 18 makes replay wait for every pin.
    if is_thawed || has_garbage || found.has_xmax || found.next_prunable.is_normal() || found.odd {
        Kind::Changed
    } else if free >= reserve + 2 * page.tuple_bytes() / found.tuples.max(1) as usize {
        Kind::Filling
    } else if found.awaits_flush {
        Kind::Unflushed
    } else if found.has_invisible {
        Kind::Young
    } else {
        Kind::Ready
    }
}

/// What a visit has found.
#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
pub struct Visit {
    pub read: u32,
    pub frozen: u32,
    pub young: u32,
    pub changed: u32,
    /// While the horizon is this XID, another visit would freeze no more. Zero if one might.
    pub horizon: u32,
    /// It ended early, met an unflushed commit, or has read nothing because the horizon has not moved.
    pub is_unfinished: bool,
    /// The table would lose more than it gains.
    pub is_unfit: bool,
}

impl Visit {
    /// Returns whether more pages to freeze may lie before this one.
    pub fn add(&mut self, kind: Kind) -> bool {
        self.read += 1;
        self.frozen += u32::from(kind == Kind::Ready);
        self.young += u32::from(matches!(kind, Kind::Young | Kind::Unflushed));
        self.is_unfinished |= kind == Kind::Unflushed;
        self.changed += u32::from(kind == Kind::Changed);
        !matches!(kind, Kind::Stale | Kind::Changed)
    }

    pub fn is_in_vain(&self) -> bool {
        self.is_unfit || (self.changed > FEW_PAGES && self.changed > self.frozen + self.young)
    }

    pub fn has_left_some(&self) -> bool {
        self.is_unfinished || self.young > FEW_PAGES
    }
}
