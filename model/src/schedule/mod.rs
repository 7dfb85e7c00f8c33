//! Every decision of a job: what is looked at, whose turn it is, what it comes back to, when it ends.
//!
//! There is no server and no clock here. Times count from the job's start, and are passed in.

pub mod autovacuum;
pub mod budget;
pub mod launcher;
pub mod order;
pub mod outcome;
#[cfg(test)]
mod scenes;
pub mod scheduler;
pub mod simulator;
pub mod state;
pub mod waits;
