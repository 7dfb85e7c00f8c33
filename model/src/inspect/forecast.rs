//! What work that has not been done yet will read and write, and how long that takes.

use crate::Block;
use crate::layout::page::{LOWER_AT, PAGE_SIZE, Page, UPPER_AT, u16_at};
use serde::{Deserialize, Serialize};

/// Milliseconds, with the table in the page cache. A table's history corrects them.
const HIT_MS: f64 = 0.002;
const READ_MS: f64 = 0.006;
const DIRTY_MS: f64 = 0.012;
const WAL_BYTES_PER_MS: f64 = 400_000.0;
/// A shorter run says more of its fixed costs than of the disk.
const LEAST_TELLING_MS: f64 = 10.0;

/// Expected values, and so not whole numbers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize)]
pub struct Load {
    pub pages: f64,
    pub hits: f64,
    pub reads: f64,
    pub dirtied: f64,
    pub wal_bytes: f64,
    /// Work on rows, which no count of pages shows.
    pub other_ms: f64,
}

impl Load {
    /// `cached` is the share of them that is in shared buffers.
    pub fn read(&mut self, pages: f64, cached: f64) {
        self.pages += pages;
        self.hits += pages * cached;
        self.reads += pages * (1.0 - cached);
    }

    /// Without a throttle.
    pub fn work_ms(&self) -> f64 {
        let buffers = self.hits * HIT_MS + self.reads * READ_MS + self.dirtied * DIRTY_MS;
        buffers + self.wal_bytes / WAL_BYTES_PER_MS + self.other_ms
    }

    /// By how much `work_ms` falls short on this server, where this load has taken so long.
    pub fn slowness(&self, ms: f64) -> f64 {
        let expected = Load { other_ms: self.other_ms.min(ms), ..*self }.work_ms();
        if expected >= LEAST_TELLING_MS { ms / expected } else { 1.0 }
    }
}

/// WAL leaves out a page's free space.
pub fn image_bytes(page: Page) -> f64 {
    let hole = u16_at(page.0, UPPER_AT).saturating_sub(u16_at(page.0, LOWER_AT));
    PAGE_SIZE.saturating_sub(hole.into()) as f64
}

/// The chance that a page with so many entries has a dead one.
pub fn chance_of_any(entries: f64, dead_share: f64) -> f64 {
    1.0 - (1.0 - dead_share.clamp(0.0, 1.0)).powf(entries)
}

/// Where the dead rows lie among a heap's modified pages, by a sample of those in block order.
#[derive(Default)]
pub struct Density(Vec<(Block, f64)>);

impl Density {
    pub fn add(&mut self, block: Block, dead_share: f64) {
        self.0.push((block, dead_share));
    }

    /// The mean of the nearest samples. One alone would make scattered rows look clustered.
    pub fn at(&self, block: Block) -> f64 {
        let next = self.0.partition_point(|&(sampled, _)| sampled < block);
        let near = &self.0[next.saturating_sub(2)..(next + 2).min(self.0.len())];
        near.iter().map(|(_, share)| share).sum::<f64>() / near.len().max(1) as f64
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_purge_is_found_where_it_is_and_at_about_its_size(start in 0u32..19_000, length in 1000u32..10_000) {
            let (purged, mut density) = (start..start + length, Density::default());
            (0..30_000).step_by(100).for_each(|block| density.add(block, purged.contains(&block).into()));
            let total: f64 = (0..30_000).map(|block| density.at(block)).sum();
            prop_assert!((total - f64::from(length)).abs() <= 200.0, "{total}");
            prop_assert_eq!((density.at(start + length / 2), density.at(start + length + 300)), (1.0, 0.0));
        }

        #[test]
        fn the_same_load_takes_as_long_as_it_did(reads in 1e4..1e7, dirtied in 0.0..1e6, ms in 1.0..1e7) {
            let load = Load { reads, dirtied, ..Load::default() };
            prop_assert!((load.work_ms() * load.slowness(ms) / ms - 1.0).abs() < 1e-9);
        }
    }
}
