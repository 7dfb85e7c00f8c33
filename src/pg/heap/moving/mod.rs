//! Moves live rows within their heap. `src/jobs/shrink/README.md` argues why that is safe.

pub mod forming;
pub mod mover;
pub mod refusals;
pub mod room;
pub mod seal;
pub mod transaction;
mod validity;
