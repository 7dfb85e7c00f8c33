//! A background worker with transactions of its own, in any database, and the queues to and from it.
//!
//! Unlike a parallel worker it shares neither locks nor a snapshot with its leader, and it
//! outlasts the leader's commits.

pub mod launcher;
pub mod leader;
pub mod seat;
mod wire;
pub mod worker;
