//! The launcher: autovacuum's work, all day, a little before autovacuum would do it.
//!
//! `model::schedule::launcher` makes every decision. `control` stores the `charter` and starts the
//! `leader`, which is connected to no database. Its `crew` of short-lived workers runs each
//! `errand`: its `desk` has those about the store, and its `floor` those about tables.

pub mod charter;
pub mod control;
mod crew;
mod desk;
mod errand;
mod floor;
mod leader;
mod troubles;
