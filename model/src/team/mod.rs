//! How processes divide work among themselves.

pub mod claims;
pub mod gate;
pub mod ranges;
