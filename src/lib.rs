//! A parallel, block-range vacuum for stock PostgreSQL.
//!
//! Imports go one way: `api`, `health`, `jobs`, `inspect`, `engine`, `pg`, and the crate `model`.

mod api;
mod engine;
mod health;
mod inspect;
mod jobs;
mod pg;

#[allow(unsafe_code)]
mod magic {
    pgrx::pg_module_magic!(name, version);
}

pg::runtime::error::load_hook!(load);

fn load() {
    pg::process::server::check_version();
    pg::runtime::settings::define();
    pg::sql::hook::install(api::intercept::begin);
    pg::process::background::launcher::register_if_preloaded();
}

/// What pgrx's test runner asks of a crate that has `#[pg_test]`s.
#[cfg(test)]
mod pg_test {
    pub fn setup(_options: Vec<&str>) {}

    pub fn postgresql_conf_options() -> Vec<&'static str> {
        vec!["fsync = off"]
    }
}
