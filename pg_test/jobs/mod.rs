//! What spans heaps and transactions.

mod history;
mod launcher;
mod maintain;
mod reindex;
mod relations;
pub mod shrink;
