//! What each step does. `lead` is the leader's part, and the rest is for every participant.

mod btree;
pub mod choose;
pub(super) mod finish;
mod free_space;
pub(super) mod freeze;
mod gin;
pub(super) mod horizon;
pub(super) mod indexes;
pub(super) mod reap;
pub(super) mod scan;
mod scanner;
pub mod truncate;
pub(super) mod unread;
pub(super) mod update_map;
