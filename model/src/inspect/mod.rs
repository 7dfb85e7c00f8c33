//! Samples and pictures of a table.

pub mod bloat;
pub mod forecast;
pub mod glimpse;
pub mod lookout;
pub mod picture;
pub mod runs;
pub mod sample;
