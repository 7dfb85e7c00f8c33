//! The size that a heap needs, from a sample of all its pages.

use crate::inspect::read_pages;
use crate::pg::heap::Heap;
use crate::pg::heap::columns::Columns;
use crate::pg::heap::xact_log::XactLog;
use crate::pg::process::server::Server;
use crate::pg::stats::aging;
use crate::pg::storage::buffer::{Locked, Shared};
use model::Block;
use model::inspect::bloat::heap::{Packing, live_rows};
use model::inspect::bloat::waste::Bar;
use model::inspect::sample::{Candidates, Sampling};
use model::policy::aging::OwnAges;
use model::survey::Survey;

#[derive(Clone, Copy, Debug, Default)]
pub struct HeapSize {
    pub pages: Block,
    /// After `VACUUM FULL`.
    pub rewritten: Block,
    /// With the rows as they are, the data of dropped columns included.
    pub packed: Block,
    /// No live row was seen from this block on.
    pub occupied_end: Block,
    pub rows: f64,
    /// The rows beyond `packed`, and the pages that they are on.
    pub rows_to_move: f64,
    pub pages_to_empty: f64,
    /// The pages that have some of `dead`.
    pub dirty_pages: f64,
    /// The pages for which the next reader's hint bits cost an image in the WAL.
    pub hint_images: f64,
    /// Dead tuples and stubs, which may have index entries.
    pub dead: f64,
    /// The part of the values in its TOAST table that belongs to dropped columns.
    pub dropped_toast_share: f64,
}

impl HeapSize {
    /// Whether `shrink` would do more than to vacuum and truncate.
    pub fn needs_moves(&self) -> bool {
        Bar::MOVE.is_passed(self.occupied_end, self.packed)
    }
}

pub fn measure(heap: &Heap, sampling: Sampling) -> HeapSize {
    let (pages, mut columns) = (heap.pages(), Columns::of(heap));
    let [mut rewritten, mut packed] = [(); 2].map(|()| Packing::new(heap.fillfactor()));
    let (mut size, mut stratum_end) = (HeapSize { pages, ..HeapSize::default() }, 0);
    let logs_hints = Server::now().logs_hints;
    let (mut toasted, mut dropped, mut strata) = (0.0, 0.0, Vec::new());
    survey_pages(heap, Candidates::all(pages).draw(sampling), |page, survey, weight| {
        let found = &survey.found;
        stratum_end += weight;
        size.occupied_end = if found.live > 0 { stratum_end } else { size.occupied_end };
        size.rows += f64::from(found.live) * f64::from(weight);
        let dead = found.tuples - found.live + survey.stubs.len() as u32;
        size.dead += f64::from(dead) * f64::from(weight);
        size.dirty_pages += if dead > 0 { f64::from(weight) } else { 0.0 };
        let is_imaged = found.unhinted > 0 && logs_hints;
        size.hint_images += if is_imaged { f64::from(weight) } else { 0.0 };
        strata.extend((found.live > 0).then_some((stratum_end, weight, found.live)));
        for (offset, item) in live_rows(page.page(), survey) {
            packed.add(item.length(), weight);
            if columns.have_changed() {
                let row = columns.read(page, offset);
                for value in row.toasted() {
                    toasted += f64::from(value.bytes);
                    dropped += if value.is_dropped { f64::from(value.bytes) } else { 0.0 };
                }
                rewritten.add(row.rewritten_length(), weight);
            }
        }
    });
    // One row on the last page is enough to keep a vacuum from truncating.
    let last = (size.occupied_end..pages).next_back().map(|block| (block, ()));
    survey_pages(heap, last.into_iter(), |_, survey, ()| {
        size.occupied_end = if survey.found.live > 0 { pages } else { size.occupied_end };
    });
    for (_, weight, rows) in strata.into_iter().filter(|&(end, ..)| end > packed.pages()) {
        size.pages_to_empty += f64::from(weight);
        size.rows_to_move += f64::from(weight) * f64::from(rows);
    }
    HeapSize {
        packed: packed.pages(),
        rewritten: if columns.have_changed() { rewritten.pages() } else { packed.pages() },
        dropped_toast_share: if dropped > 0.0 { dropped / toasted } else { 0.0 },
        ..size
    }
}

/// Surveys each of `blocks` under a share lock.
pub fn survey_pages<T>(
    heap: &Heap,
    blocks: impl Iterator<Item = (Block, T)>,
    mut each: impl FnMut(&Locked<Shared>, &Survey, T),
) {
    let clock = aging::clock(Some(heap), OwnAges::default());
    let (cutoffs, _) = clock.cutoffs(heap.frozen_horizon(), false);
    let (mut log, mut survey) = (XactLog::new(heap), Survey::new(cutoffs, cutoffs.freeze.xid));
    read_pages(heap, blocks, |mut pin, extra| {
        let page = pin.share();
        log.survey(heap, &page, &mut survey);
        each(&page, &survey, extra);
    });
}
