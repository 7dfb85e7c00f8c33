//! Tests through real connections. `support` starts the servers.

pub mod support;

// One for each layer of `src`.
mod api;
mod engine;
mod inspect;
mod jobs;
mod pg;

// These judge the whole.
mod docs;
mod health;
mod incidents;
mod nights;
mod oracles;
mod torture;
mod upgrades;
