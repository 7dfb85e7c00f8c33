//! What spans heaps and transactions: a table with its family, a whole database, and history.

mod analysis;
mod autovacuum;
pub mod heap;
pub mod history;
pub mod launcher;
pub mod maintain;
pub mod messages;
pub mod request;
pub mod shrink;
pub mod table;
