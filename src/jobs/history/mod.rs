//! What runs leave behind: rows of `history`, and the state that the next run goes by.

pub mod bill;
mod bounds;
pub mod job_log;
pub mod journal;
pub mod state;
