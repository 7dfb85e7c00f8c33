//! One run on one heap, step by step.

mod eager;
mod failsafe;
pub mod finish;
mod gin;
mod hint_bits;
pub mod indexes;
mod multixacts;
mod postponing;
mod progress;
mod pruning;
mod scan;
mod search;
mod split_btree;
mod stopping;
mod strategy;
mod throttle;
mod wal;
mod workers;
