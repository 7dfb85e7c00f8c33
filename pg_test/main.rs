//! Tests through real connections, a module per topic. `support` starts the servers.

pub mod support;

mod bad_input;
mod citus;
mod docs;
mod eager;
mod errors;
mod expressions;
mod failsafe;
mod finish;
mod hint_bits;
mod history;
mod incidents;
mod indexes;
mod inspect;
mod intercept;
mod limits;
mod maintain;
mod neighbours;
mod nights;
mod oracles;
mod owner;
mod postponing;
mod privileges;
mod progress;
mod pruning;
mod relations;
mod scan;
mod search;
mod split_btree;
mod stopping;
mod strategy;
mod throttle;
mod torture;
mod upgrades;
mod wal;
mod workers;
