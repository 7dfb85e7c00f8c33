//! Cheap signs of waste that no vacuum gives back, for `explain` and `advise` to point out.

use crate::engine::plan::Plan;
use model::inspect::sample::{Candidates, Sampling};
use model::layout::page::PAGE_SIZE;

/// Nobody misses less than a megabyte.
const LEAST_PAGES: u32 = 128;
/// Entries of the free space map to look at.
const LOOKS: u32 = 32;
/// A table of wide rows can have nearly half of each page free however it is packed.
const FREE_SHARE: f64 = 0.5;
/// Few indexes are this many times as large as their table by nature.
const INDEX_FACTOR: u32 = 3;

/// A clause for the reason. It reads no page of the table.
pub fn clause(plan: &Plan) -> Option<String> {
    let sign = free_space(plan).or_else(|| large_index(plan))?;
    Some(format!("{sign}, so see vacuum_ext.bloat for what a vacuum does not give back"))
}

fn free_space(plan: &Plan) -> Option<String> {
    let (heap, pages) = (plan.heap, Some(plan.pages).filter(|&pages| pages >= LEAST_PAGES)?);
    let blocks = Candidates::all(pages);
    let blocks = blocks.draw(Sampling { pages: Some(LOOKS), seed: Some(0) });
    let free: usize = blocks.map(|(block, _)| heap.recorded_free_space(block)).sum();
    let share = free as f64 / (LOOKS as usize * PAGE_SIZE) as f64;
    let used = (1.0 - share) / (f64::from(heap.fillfactor()) / 100.0);
    (used < FREE_SHARE).then(|| format!("about {:.0}% of it is free space", share * 100.0))
}

fn large_index(plan: &Plan) -> Option<String> {
    let (index, size) = plan.indexes.first()?;
    (size.pages >= LEAST_PAGES && size.pages / INDEX_FACTOR > plan.pages)
        .then(|| format!("index {} has {} pages for its {}", index.name(), size.pages, plan.pages))
}
