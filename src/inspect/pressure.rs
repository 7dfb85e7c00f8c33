//! Predicts what pruning would do to the pages that are not all-visible, from a sample of them.

use crate::engine::choose::Census;
use crate::model::Block;
use crate::model::aging::OwnAges;
use crate::model::offsets::MAX_HEAP_ITEMS;
use crate::model::page::Page;
use crate::model::sample::{Candidates, Estimate, Sampling};
use crate::model::survey::Survey;
use crate::model::xid::Cutoffs;
use crate::pg::heap::Heap;
use crate::pg::xact_log::XactLog;
use crate::pg::{aging, map};
use serde::Serialize;
use std::ops::Range;

/// Totals over all the pages that the sample stands for.
#[derive(Default)]
pub struct Sample {
    pub pages_read: u32,
    /// What a scan would count.
    pub census: Census,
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
        let mut candidates = Candidates::default();
        map::read(heap, blocks, |stretch| candidates.add(stretch));
        let mut sample = Self::default();
        if candidates.count > 0 {
            let (mut log, mut survey) =
                (XactLog::new(heap), Survey::new(cutoffs, cutoffs.freeze.xid));
            super::read_pages(heap, candidates.draw(sampling), |mut pin, weight| {
                let page = pin.share();
                log.survey(heap, &page, &mut survey);
                sample.add(page.page(), &survey, weight);
            });
        }
        sample
    }

    fn add(&mut self, page: Page, survey: &Survey, weight: u32) {
        let (found, forecast, census) = (&survey.found, survey.forecast(page), &mut self.census);
        let scaled = |count: u32| u64::from(count) * u64::from(weight);
        let has_stubs = forecast.stubs > 0;
        self.pages_read += 1;
        self.stubs.add(forecast.stubs, weight);
        self.most_items = self.most_items.max(page.item_count() as u32);
        self.stubs_now += scaled(survey.stubs.len() as u32);
        self.unhinted += scaled(found.unhinted);

        census.pages += weight;
        census.removed += scaled(forecast.removable);
        census.live += scaled(found.live);
        census.recently_dead += scaled(forecast.recently_dead);
        census.stub_pages += scaled(has_stubs.into());
        census.hollow_pages += scaled((has_stubs && found.tuples == forecast.removable).into());
        census.tuples += scaled(found.tuples);
        census.tuple_bytes += scaled(page.tuple_bytes() as u32);
        (census.stubs, census.fullest_page) = (self.stubs.total, self.stubs.largest);

        let is_marked = !has_stubs && !found.has_invisible && !page.is_new();
        let improves = forecast.removable > 0 || is_marked || found.must_freeze;
        self.improved_pages += scaled(improves.into());
        self.waiting_pages += scaled((has_stubs && !improves).into());
        self.held_pages += scaled(found.has_invisible.into());
    }

    pub fn capacity(&self, heap: &Heap) -> u32 {
        heap.lp_dead_capacity(self.census.tuple_bytes, self.census.tuples)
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
    let census = &sample.census;
    // A page that the sample missed may have lost as many rows as the fullest that it saw holds.
    let plausible = Some(sample.most_items).filter(|&items| items > 0);
    let (low, high) = sample.stubs.interval(plausible.unwrap_or(MAX_HEAP_ITEMS as u32));
    Pressure {
        relation: heap.oid().to_u32(),
        exact: sample.pages_read == census.pages,
        pages_sampled: sample.pages_read,
        tuples_live: census.live,
        tuples_removable: census.removed,
        tuples_recently_dead: census.recently_dead,
        tuples_unhinted: sample.unhinted,
        lp_dead: sample.stubs_now,
        lp_dead_after_prune: census.stubs,
        lp_dead_after_prune_low: low,
        lp_dead_after_prune_high: high,
        pages_with_lp_dead: census.stub_pages,
        max_lp_dead_per_page: census.fullest_page,
        lp_dead_capacity: sample.capacity(heap),
    }
}
