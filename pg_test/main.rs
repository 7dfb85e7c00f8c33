//! Tests through real connections, a module per topic. `support` starts the servers.

pub mod support;

mod history;
mod oracles;
