//! The server's counters and statistics, read and written.

pub mod aging;
pub mod autovacuum;
pub mod counts;
pub mod lookout;
pub mod progress;
pub mod relstats;
pub mod repaired;
pub mod staleness;
pub mod unreaped;
