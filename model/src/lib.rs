//! Algorithms and data layouts that need no server.

pub mod gin;
pub mod holes;
pub mod inspect;
pub mod layout;
pub mod outcome;
pub mod pattern;
pub mod policy;
pub mod schedule;
pub mod search;
pub mod statistics;
pub mod survey;
pub mod team;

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
