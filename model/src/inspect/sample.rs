//! A stratified sample of pages, and the confidence interval of a total.
//!
//! The candidates are cut into equal strata in block order, and one page is drawn from each. A
//! cluster of dead rows then gets its fair share of the sample wherever it lies, and no regular
//! pattern can fall into step with the draws.

use crate::Block;
use crate::layout::offsets::MAX_HEAP_ITEMS;
use crate::layout::visibility_map::{GROUP_BLOCKS, Stretch, bits};
use crate::team::ranges::Span;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, RandomState};

/// The normal distribution's quantile for a two-sided 95%.
const Z: f64 = 1.96;

#[derive(Clone, Copy, Debug)]
pub struct Sampling {
    /// `None` reads every candidate.
    pub pages: Option<u32>,
    /// `None` draws other pages each time.
    pub seed: Option<u64>,
}

/// The pages to draw from.
#[derive(Default)]
pub struct Candidates {
    spans: Vec<Span>,
    pub count: u32,
}

impl Candidates {
    /// Every block of a relation.
    pub fn all(pages: Block) -> Self {
        let (groups, rest) = (pages / GROUP_BLOCKS, pages % GROUP_BLOCKS);
        let whole = Span { group: 0, groups, mask: u32::MAX };
        let last = Span { group: groups, groups: 1, mask: (1 << rest) - 1 };
        Self { spans: vec![whole, last], count: pages }
    }

    /// Adds the stretch's pages that are not all-visible.
    pub fn add(&mut self, stretch: Stretch) {
        self.add_masked(stretch, stretch.present & !stretch.visible);
    }

    pub fn add_masked(&mut self, Stretch { group, groups, .. }: Stretch, mask: u32) {
        if mask != 0 {
            self.spans.push(Span { group, groups, mask });
            self.count += groups * mask.count_ones();
        }
    }

    /// The blocks to read, in order, each with the number of candidates that it stands for.
    pub fn draw(&self, sampling: Sampling) -> impl Iterator<Item = (Block, u32)> {
        let count = u64::from(self.count);
        let strata = sampling.pages.map_or(count, |pages| count.min(pages.into()));
        let seed = sampling.seed.unwrap_or_else(|| RandomState::new().hash_one(()));
        let (mut spans, mut passed) = (&self.spans[..], 0);
        (0..strata).map(move |stratum| {
            let (start, end) = (stratum * count / strata, (stratum + 1) * count / strata);
            let random = BuildHasherDefault::<DefaultHasher>::new().hash_one((seed, stratum));
            let rank = (start + random % (end - start)) as u32;
            loop {
                let Span { group, groups, mask } = spans[0];
                let (within, per_group) = (rank - passed, mask.count_ones());
                if within < groups * per_group {
                    let bit = bits(mask).nth((within % per_group) as usize).expect("a set bit");
                    return ((group + within / per_group) * GROUP_BLOCKS + bit, (end - start) as _);
                }
                (spans, passed) = (&spans[1..], passed + groups * per_group);
            }
        })
    }
}

/// Estimates the total of a count of line pointers, from the drawn pages in order.
#[derive(Clone, Copy, Debug, Default)]
pub struct Estimate {
    pub total: u64,
    /// The largest count on a drawn page.
    pub largest: u32,
    seen: u64,
    unseen_pages: u64,
    variance: f64,
    heaviest: u32,
    previous: Option<(u32, u32)>,
}

impl Estimate {
    pub fn add(&mut self, count: u32, weight: u32) {
        self.total += u64::from(count) * u64::from(weight);
        self.seen += u64::from(count);
        self.unseen_pages += u64::from(weight - 1);
        self.largest = self.largest.max(count);
        self.heaviest = self.heaviest.max(weight);
        // One draw says nothing of its stratum's spread, so compare it with both neighbours.
        // That can only overstate the spread. A stratum of one page has no error.
        if let Some((before, its_weight)) = self.previous.replace((count, weight)) {
            let squared = |weight: u32| if weight > 1 { f64::from(weight).powi(2) } else { 0.0 };
            let spread = f64::from(count.abs_diff(before)).powi(2) / 2.0;
            self.variance += spread * (squared(weight) + squared(its_weight)) / 2.0;
        }
    }

    /// The 95% interval. Each limit allows for one more draw, of the largest count seen, having
    /// gone the other way, so a sample with few hits or none gives a wide interval. With no hit,
    /// `plausible` stands in for that count.
    pub fn interval(&self, plausible: u32) -> (u64, u64) {
        let page = if self.largest > 0 { self.largest } else { plausible.max(1) };
        let step = f64::from(page) * f64::from(self.heaviest);
        let (total, variance) = (self.total as f64, self.variance + step * step);
        let low = gamma_quantile(total - step, variance, -Z).floor() as u64;
        let high = gamma_quantile(total + step, variance, Z).ceil() as u64;
        let most = self.seen + self.unseen_pages * MAX_HEAP_ITEMS as u64;
        (low.clamp(self.seen, self.total), high.clamp(self.total, most))
    }
}

/// A total of rare counts is skewed, as a gamma distribution is, whose cube root is near normal.
fn gamma_quantile(mean: f64, variance: f64, z: f64) -> f64 {
    if mean <= 0.0 {
        return 0.0;
    }
    let ninth = variance / (9.0 * mean * mean);
    mean * (1.0 - ninth + z * ninth.sqrt()).max(0.0).powi(3)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::layout::visibility_map::tests::{map_bits, read};
    use proptest::prelude::*;

    const TRIALS: u64 = 300;

    fn candidates(map: &[u8]) -> Candidates {
        let mut candidates = Candidates::default();
        read(map, (0, map.len() as u32), |stretch| candidates.add(stretch));
        candidates
    }

    fn estimate(candidates: &Candidates, counts: &[u32], pages: u32, seed: u64) -> Estimate {
        let mut estimate = Estimate::default();
        for (block, weight) in candidates.draw(Sampling { pages: Some(pages), seed: Some(seed) }) {
            estimate.add(counts[block as usize], weight);
        }
        estimate
    }

    /// The share of trials whose interval covers the truth, and the widest interval's share of it.
    fn trials(pages: u32, count: impl Fn(u32, u32) -> u32) -> (f64, f64) {
        let noise = |block| BuildHasherDefault::<DefaultHasher>::new().hash_one(block) as u32;
        let counts: Vec<u32> = (0..pages).map(|block| count(block, noise(block))).collect();
        let truth = u64::from(counts.iter().sum::<u32>());
        let candidates = candidates(&vec![0; pages as usize]);
        let (mut covered, mut widest) = (0, 0);
        for seed in 0..TRIALS {
            let (low, high) = estimate(&candidates, &counts, 1000, seed).interval(60);
            covered += u32::from((low..=high).contains(&truth));
            widest = widest.max(high - low);
        }
        (f64::from(covered) / TRIALS as f64, widest as f64 / truth as f64)
    }

    #[test]
    fn the_interval_is_neither_too_narrow_nor_too_wide_on_scattered_bloat() {
        let scattered =
            |_, noise: u32| if noise.is_multiple_of(3) { 1 + noise / 3 % 60 } else { 0 };
        for (coverage, width) in [trials(30_000, |_, noise| noise % 20), trials(30_000, scattered)]
        {
            assert!((0.93..=0.99).contains(&coverage) && width < 0.3, "{coverage} {width}");
        }
    }

    #[test]
    fn the_interval_holds_on_clusters_and_regular_patterns() {
        let shapes = [
            trials(30_000, |block, _| if block > 19_990 { 60 } else { 0 }),
            trials(30_000, |block, _| if block / 50 % 3 == 0 { 60 } else { 0 }),
            trials(30_000, |block, _| if block % 3 == 0 { 60 } else { 0 }),
            trials(2_000, |block, _| block % 2 * 60),
            trials(1_400, |_, noise| noise % 2 * 60),
            trials(30_000, |_, noise| if noise % 2000 == 0 { 0 } else { 60 }),
        ];
        for (coverage, width) in shapes {
            assert!(coverage >= 0.93 && width < 0.3, "{shapes:?}");
        }
    }

    #[test]
    fn the_interval_widens_when_dead_rows_are_few() {
        for rarity in [100, 500, 3000] {
            let (coverage, width) = trials(30_000, |_, noise| u32::from(noise % rarity == 0) * 60);
            assert!(coverage >= 0.93 && width > 1.0, "{rarity}: {coverage} {width}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn each_stratum_gives_one_of_its_own_pages(map in map_bits(), pages in 1u32..500, seed: u64) {
            let modified: Vec<Block> = (0..).zip(&map).filter(|b| b.1 & 1 == 0).map(|b| b.0).collect();
            let sampling = Sampling { pages: Some(pages), seed: Some(seed) };
            let drawn: Vec<_> = candidates(&map).draw(sampling).collect();
            prop_assert_eq!(drawn.len(), modified.len().min(pages as usize));
            let mut rest = &modified[..];
            for (block, weight) in drawn {
                prop_assert!(rest.split_off(..weight as usize).unwrap().contains(&block));
            }
            prop_assert!(rest.is_empty());
        }

        #[test]
        fn only_a_census_claims_certainty(
            counts in prop::collection::vec(prop_oneof![Just(0), 0u32..291], 0..60),
            pages in 1u32..80,
            seed: u64,
        ) {
            let estimate = estimate(&candidates(&vec![0; counts.len()]), &counts, pages, seed);
            let (low, high) = estimate.interval(0);
            prop_assert!((low..=high).contains(&estimate.total));
            prop_assert_eq!(low == high, pages as usize >= counts.len());
            prop_assert!(low < high || low == u64::from(counts.iter().sum::<u32>()));
        }
    }
}
