//! How much work is worth doing, and how fast.

pub mod aging;
pub mod budget;
pub mod eager;
pub mod fresh;
pub mod memory;
pub mod past;
pub mod search;
pub mod settling;
pub mod staleness;
pub mod strategy;
pub mod throttle;
pub mod worth;
