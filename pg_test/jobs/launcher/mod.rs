//! The launcher: autovacuum's work, all day.

mod day;
mod life;
mod new_rows;
mod rights;
mod work;

use crate::support::{Cluster, Session};

const START: &str = "SELECT vacuum_ext.start()";
const OURS: &str = "FROM pg_stat_activity WHERE backend_type = 'vacuum_ext launcher'";
const WORKERS: &str = "FROM pg_stat_activity WHERE backend_type = 'vacuum_ext worker'";
/// A table of `fill` then takes minutes.
const CRAWL: &str = "cost_delay_ms => 100, cost_limit => 1, max_cost_limit => 1";

/// Only the tables of the schema `public` are selected.
fn started(settings: &[&str], arguments: &str) -> (Cluster, Session) {
    let cluster = Cluster::with(settings);
    let db = cluster.connect();
    start(&db, arguments);
    (cluster, db)
}

fn start(db: &Session, arguments: &str) {
    let comma = if arguments.is_empty() { "" } else { ", " };
    db.run(&format!("SELECT vacuum_ext.start(tables => '{{public.*}}'{comma}{arguments})"));
}

/// A table with nothing to do.
fn fill(db: &Session, table: &str, rows: u32) {
    db.run(&format!(
        "BEGIN; CREATE TABLE {table} (id int PRIMARY KEY, k int) WITH (autovacuum_enabled = false);
         INSERT INTO {table} SELECT generate_series(1, {rows}); COMMIT"
    ));
    db.flush_statistics();
    db.run(&format!("VACUUM ANALYZE {table}; ALTER TABLE {table} RESET (autovacuum_enabled)"));
    db.flush_statistics();
}

fn change(db: &Session, script: &str) {
    db.run(script);
    db.flush_statistics();
}

/// One of the server's counts, such as `vacuum_count`.
fn counted(db: &Session, table: &str, column: &str) -> i64 {
    db.int(&format!("SELECT {column} FROM pg_stat_all_tables WHERE relid = '{table}'::regclass"))
}

#[track_caller]
fn wait_for_count(db: &Session, table: &str, condition: &str) {
    db.wait_until(&format!(
        "SELECT {condition} FROM pg_stat_all_tables WHERE relid = '{table}'::regclass"
    ));
}

/// Shows that it works, and has had the time for whatever else was due.
#[track_caller]
fn see_it_work(db: &Session) {
    db.run("DROP TABLE IF EXISTS probe");
    fill(db, "probe", 1000);
    change(db, "DELETE FROM probe");
    wait_for_count(db, "probe", "vacuum_count > 1");
    db.wait_until(
        "SELECT count(*) = 0 FROM pg_stat_progress_vacuum WHERE relid = 'probe'::regclass",
    );
}

fn shown(db: &Session, column: &str) -> String {
    db.text(&format!("SELECT {column} FROM vacuum_ext.launcher"))
}

/// It is at a large table `t`, and will be for long. Returns the worker's process.
fn crawl(db: &Session) -> i64 {
    fill(db, "t", 300_000);
    change(
        db,
        "ALTER TABLE t SET (autovacuum_analyze_threshold = 1000000); DELETE FROM t WHERE id % 3 = 0",
    );
    let run =
        "FROM pg_stat_progress_vacuum WHERE datname = current_database() AND relid = 't'::regclass";
    db.wait_until(&format!("SELECT true {run}"));
    db.int(&format!("SELECT pid {run}"))
}
