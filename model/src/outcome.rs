//! How a run has ended.

use serde::{Deserialize, Serialize};

/// The column `outcome` of a report and of `history`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    #[default]
    Done,
    OutOfTime,
    Yielded,
    /// By a lock, a pin, or an autovacuum that is left alone.
    Locked,
    Blocked,
    NotReached,
    /// Only `shrink` ends so.
    HeldBack,
    Failed,
}
