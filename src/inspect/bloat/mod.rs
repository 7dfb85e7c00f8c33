//! How much larger than necessary each heap and index is, and what would give the space back.

pub mod heap;
pub mod index;
pub mod movability;
mod remedy;
pub mod report;
pub mod signs;
