//! Samples and pictures of a table.

pub mod bloat;
pub mod picture;
pub mod runs;
pub mod sample;
