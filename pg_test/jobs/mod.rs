//! What spans heaps and transactions.

mod history;
mod maintain;
mod relations;
pub mod shrink;
