//! Our own two ways to delete a dead set's entries from a B-tree.

pub mod search;
pub mod sweep;
