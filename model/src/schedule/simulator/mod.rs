//! Runs the scheduler against made-up clusters, over many nights.
//!
//! `world` is the cluster with its autovacuum and its troubles, and `night` is one job in it.

pub mod night;
#[cfg(test)]
mod tests;
pub mod world;
