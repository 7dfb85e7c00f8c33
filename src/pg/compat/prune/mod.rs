//! Pruning and freezing one page, and their WAL records.

mod conflict;
#[cfg(feature = "pg15")]
mod freeze_15;
#[cfg(feature = "pg16")]
mod freeze_16;
#[cfg(any(feature = "pg15", feature = "pg16"))]
mod in_turn;
mod page;
#[cfg(any(feature = "pg17", feature = "pg18"))]
mod together;

pub use conflict::log_conflict;
#[cfg(any(feature = "pg15", feature = "pg16"))]
pub use in_turn::*;
pub use page::{Pruned, RawPage, surveyed_tuple};
#[cfg(any(feature = "pg17", feature = "pg18"))]
pub use together::*;
