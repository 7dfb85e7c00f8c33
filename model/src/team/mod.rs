//! How processes divide work among themselves.

pub mod blocks;
pub mod claims;
pub mod depth;
pub mod gate;
pub mod ranges;
