//! What spans heaps and transactions: a table with its family, a whole database, and history.

mod analysis;
pub mod history;
pub mod maintain;
pub mod messages;
pub mod one_heap;
pub mod request;
pub mod shrink;
pub mod table;
mod verbose;
