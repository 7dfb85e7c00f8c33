//! Predicts what pruning would do to the pages that are not all-visible, from a sample of them.

use crate::engine::team::totals::ScanCounts;
use crate::pg::heap::xact_log::XactLog;
use crate::pg::heap::{Heap, visibility_map};
use crate::pg::stats::aging;
use crate::pg::storage::buffer::{Locked, Shared};
use model::Block;
use model::inspect::sample::{Candidates, Estimate, Sampling};
use model::layout::offsets::MAX_HEAP_ITEMS;
use model::layout::page::Page;
use model::layout::xid::Cutoffs;
use model::policy::aging::OwnAges;
use model::survey::Survey;
use serde::Serialize;
use std::ops::Range;

/// Totals over all the pages that the sample stands for.
#[derive(Default)]
pub struct Sample {
    pub pages_read: u32,
    /// What a scan would count.
    pub scan_counts: ScanCounts,
    pub stubs_now: u64,
    pub unhinted: u64,
    /// Pages that the scan would prune, freeze or mark all-visible.
    pub improved_pages: u64,
    /// The other pages with stubs, which only index work improves.
    pub waiting_pages: u64,
    /// Pages with rows that an older transaction may still need, or cannot see yet.
    pub held_pages: u64,
    stubs: Estimate,
    most_items: u32,
}

impl Sample {
    pub fn take(heap: &Heap, cutoffs: Cutoffs, blocks: Range<Block>, sampling: Sampling) -> Self {
        Self::take_and(heap, cutoffs, blocks, sampling, |_, _, _| {})
    }

    /// `also` sees each page, with its survey and the number of pages that it stands for.
    pub fn take_and(
        heap: &Heap,
        cutoffs: Cutoffs,
        blocks: Range<Block>,
        sampling: Sampling,
        mut also: impl FnMut(&Locked<Shared>, &Survey, u32),
    ) -> Self {
        let mut candidates = Candidates::default();
        visibility_map::read(heap, blocks, |stretch| candidates.add(stretch));
        let mut sample = Self::default();
        if candidates.count > 0 {
            let (mut log, mut survey) =
                (XactLog::new(heap), Survey::new(cutoffs, cutoffs.freeze.xid));
            super::read_pages(heap, candidates.draw(sampling), |mut pin, weight| {
                let page = pin.share();
                log.survey(heap, &page, &mut survey);
                sample.add(page.page(), &survey, weight);
                also(&page, &survey, weight);
            });
        }
        sample
    }

    fn add(&mut self, page: Page, survey: &Survey, weight: u32) {
        let (found, forecast, scan_counts) =
            (&survey.found, survey.forecast(page), &mut self.scan_counts);
        let scaled = |count: u32| u64::from(count) * u64::from(weight);
        let has_stubs = forecast.stubs > 0;
        self.pages_read += 1;
        self.stubs.add(forecast.stubs, weight);
        self.most_items = self.most_items.max(page.item_count() as u32);
        self.stubs_now += scaled(survey.stubs.len() as u32);
        self.unhinted += scaled(found.unhinted);

        scan_counts.pages += weight;
        scan_counts.removed += scaled(forecast.removable);
        scan_counts.live += scaled(found.live);
        scan_counts.recently_dead += scaled(forecast.recently_dead);
        scan_counts.stub_pages += scaled(has_stubs.into());
        scan_counts.stub_only_pages +=
            scaled((has_stubs && found.tuples == forecast.removable).into());
        scan_counts.tuples += scaled(found.tuples);
        scan_counts.tuple_bytes += scaled(page.tuple_bytes() as u32);
        (scan_counts.stubs, scan_counts.fullest_page) = (self.stubs.total, self.stubs.largest);

        let is_marked = !has_stubs && !found.has_invisible && !page.is_new();
        let improves = forecast.removable > 0 || is_marked || found.must_freeze;
        self.improved_pages += scaled(improves.into());
        self.waiting_pages += scaled((has_stubs && !improves).into());
        self.held_pages += scaled(found.has_invisible.into());
    }

    /// How many pages this many of its row versions and stubs stand for.
    pub fn pages_filled_by(&self, items: u64) -> f64 {
        let all = (self.scan_counts.tuples + self.stubs_now).max(1);
        items as f64 / all as f64 * f64::from(self.scan_counts.pages)
    }

    pub fn capacity(&self, heap: &Heap) -> u32 {
        heap.lp_dead_capacity(self.scan_counts.tuple_bytes, self.scan_counts.tuples)
    }
}

/// The columns of `vacuum_ext.heap_pressure`.
#[derive(Serialize)]
pub struct Pressure {
    relation: u32,
    exact: bool,
    pages_sampled: u32,
    tuples_live: u64,
    tuples_removable: u64,
    tuples_recently_dead: u64,
    tuples_unhinted: u64,
    lp_dead: u64,
    lp_dead_after_prune: u64,
    lp_dead_after_prune_low: u64,
    lp_dead_after_prune_high: u64,
    pages_with_lp_dead: u64,
    max_lp_dead_per_page: u32,
    lp_dead_capacity: u32,
}

pub fn pressure(heap: &Heap, sampling: Sampling) -> Pressure {
    let (cutoffs, _) =
        aging::clock(Some(heap), OwnAges::default()).cutoffs(heap.frozen_horizon(), false);
    let sample = Sample::take(heap, cutoffs, 0..heap.pages(), sampling);
    let scan_counts = &sample.scan_counts;
    // A page that the sample missed may have lost as many rows as the fullest that it saw holds.
    let plausible = Some(sample.most_items).filter(|&items| items > 0);
    let (low, high) = sample.stubs.interval(plausible.unwrap_or(MAX_HEAP_ITEMS as u32));
    Pressure {
        relation: heap.oid().to_u32(),
        exact: sample.pages_read == scan_counts.pages,
        pages_sampled: sample.pages_read,
        tuples_live: scan_counts.live,
        tuples_removable: scan_counts.removed,
        tuples_recently_dead: scan_counts.recently_dead,
        tuples_unhinted: sample.unhinted,
        lp_dead: sample.stubs_now,
        lp_dead_after_prune: scan_counts.stubs,
        lp_dead_after_prune_low: low,
        lp_dead_after_prune_high: high,
        pages_with_lp_dead: scan_counts.stub_pages,
        max_lp_dead_per_page: scan_counts.fullest_page,
        lp_dead_capacity: sample.capacity(heap),
    }
}
