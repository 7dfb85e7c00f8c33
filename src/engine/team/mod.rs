//! The machinery that runs a step on several processes. It knows nothing of what a step does.

mod dead_store;
mod monitor;
pub(super) mod participant;
pub(super) mod run;
pub(super) mod shared_state;
pub(super) mod step;
pub mod totals;
