//! Algorithms and data layouts that need no server.

pub mod aging;
pub mod btree_page;
pub mod budget;
pub mod claims;
pub mod dead_set;
pub mod gate;
pub mod heap_page;
pub mod map;
pub mod offsets;
pub mod page;
pub mod past;
pub mod pattern;
pub mod picture;
pub mod plan;
pub mod runs;
pub mod sample;
pub mod staleness;
pub mod strategy;
pub mod survey;
pub mod throttle;
pub mod worth;
pub mod xid;

/// A page's position in its relation.
pub type Block = u32;

/// Property tests draw the same cases on every run.
#[cfg(test)]
pub fn seeded() -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        rng_seed: proptest::test_runner::RngSeed::Fixed(0x5eed),
        failure_persistence: None,
        ..Default::default()
    }
}
