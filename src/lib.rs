//! A parallel, block-range vacuum for stock PostgreSQL.
//!
//! Imports go one way: `api`, then `inspect`, then `engine`, then `pg`, then `model`.

mod api;
mod engine;
mod inspect;
mod model;
mod pg;

#[allow(unsafe_code)]
mod magic {
    pgrx::pg_module_magic!(name, version);
}

load_hook!(load);

fn load() {
    pg::check_server_version();
    pg::settings::define();
    pg::hook::install(api::intercept::begin);
}

/// What pgrx's test runner asks of a crate that has `#[pg_test]`s.
#[cfg(test)]
mod pg_test {
    pub fn setup(_options: Vec<&str>) {}

    pub fn postgresql_conf_options() -> Vec<&'static str> {
        vec!["fsync = off"]
    }
}
