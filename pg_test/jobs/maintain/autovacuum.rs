//! A job beside autovacuum: whose work it leaves alone, takes over, or hands over.

use super::{bloated, last_job, newest};
use crate::support::{BLOATED, Cluster, Session};

const SETTINGS: [&str; 2] = ["autovacuum_naptime = 1", "deadlock_timeout = 20ms"];
const TURN_ON: &str = "ALTER SYSTEM SET autovacuum = on; SELECT pg_reload_conf()";
const CANCELLED: &str = "canceling autovacuum task";

/// An autovacuum is at `t`, and sleeps so long at every page. Returns its process.
fn at_work(delay_ms: u32, is_forced: bool) -> (Cluster, Session, i64) {
    let (cluster, db) = bloated(&SETTINGS, &[]);
    db.run(&format!(
        "{BLOATED}; ALTER TABLE t SET (autovacuum_vacuum_cost_delay = {delay_ms},
             autovacuum_vacuum_cost_limit = 1, autovacuum_freeze_max_age = 100000)"
    ));
    db.burn_xids(if is_forced { 100_001 } else { 0 });
    db.flush_statistics();
    db.run(TURN_ON);
    let worker = "FROM pg_stat_progress_vacuum WHERE relid = 't'::regclass";
    db.wait_until(&format!("SELECT phase = 'scanning heap' {worker}"));
    let pid = db.int(&format!("SELECT pid {worker}"));
    (cluster, db, pid)
}

#[test]
fn an_autovacuum_is_left_alone_by_a_job_that_may_not_finish_the_table() {
    let (cluster, db, pid) = at_work(8, false);
    let slow = "'{t}', cost_delay_ms => 100, cost_limit => 1)";
    db.run(&format!("CALL vacuum_ext.maintain('1 s', {slow}"));
    assert!(!cluster.log().contains(CANCELLED));
    let job = last_job(&db);
    assert_eq!(job.text("outcome"), "incomplete");
    for words in ["is left alone", &format!("autovacuum worker {pid}")] {
        assert!(job.text("reason").contains(words), "{job:?}");
    }
    // A longer job sees it through.
    db.run(&format!("CALL vacuum_ext.maintain('1 h', {slow}"));
    assert_eq!((last_job(&db).text("outcome"), db.entries("t_pkey")), ("done", 6400));
    assert_eq!(db.class("t", "pg_stat_get_autovacuum_count(oid)"), "1");
    assert!(!cluster.log().contains(CANCELLED));
}

#[test]
fn a_job_that_is_sure_to_be_faster_takes_over_unless_the_autovacuum_is_forced() {
    for (is_forced, outcome) in [(false, "done"), (true, "locked")] {
        let (_cluster, db, pid) = at_work(100, is_forced);
        db.run("CALL vacuum_ext.maintain(tables => '{t}', lock_timeout => '1 h')");
        let row = newest(&db, "t");
        assert_eq!(row.text("outcome"), outcome);
        assert_eq!(row.text("reason").contains(&format!("autovacuum worker {pid}")), is_forced);
        assert_eq!(db.entries("t_pkey") == 6400, !is_forced);
    }
}

#[test]
fn replace_autovacuum_ends_a_forced_one_and_needs_the_right_to_signal_it() {
    for call in ["run('t', skip_locked => true", "maintain(tables => '{t}', jobs => 2"] {
        let (cluster, db, _) = at_work(100, true);
        let call = format!("CALL vacuum_ext.{call}, replace_autovacuum => true)");
        db.run("CREATE ROLE ann LOGIN IN ROLE pg_signal_backend");
        cluster.connect_to("postgres", "ann").refuses(&call, "42501");
        db.run(&call);
        assert_eq!(db.class("t", "age(relfrozenxid) < 100000"), "t");
        db.assert_sound("t");
    }
}

#[test]
fn autovacuum_comes_for_the_stubs_of_an_index_that_fits_no_window() {
    let (_cluster, db) = bloated(&SETTINGS, &[]);
    // Half of what autovacuum would come for by itself.
    db.run(&format!("{BLOATED}; SELECT pg_stat_force_next_flush(); VACUUM ANALYZE t"));
    db.run(&format!(
        "DELETE FROM t WHERE id % 15 = 1; SELECT pg_stat_force_next_flush(); {TURN_ON}"
    ));
    let _never_released = db.pause_at("index");
    for _ in 0..2 {
        db.run("CALL vacuum_ext.maintain('2 s', '{t}')");
        assert_eq!(last_job(&db).text("outcome"), "incomplete");
    }
    db.wait_until("SELECT pg_stat_get_autovacuum_count('t'::regclass) > 0");
    assert_eq!((db.stubs("t"), db.entries("t_pkey")), (0, 5760));
}

#[test]
fn the_budget_that_a_job_names_for_an_index_does() {
    let (_cluster, db) = bloated(&[], &[]);
    db.run(
        "CREATE TABLE t (id int, pad char(900)); ALTER TABLE t ALTER pad SET STORAGE plain;
         INSERT INTO t SELECT i, '' FROM generate_series(1, 9000) i;
         CREATE INDEX ON t (id) INCLUDE (pad); VACUUM ANALYZE t; DELETE FROM t WHERE id <= 80",
    );
    let job = |budget: &str| {
        db.run(&format!(
            "CALL vacuum_ext.maintain({budget}, '{{t}}', strategy => 'complete', and_analyze => false,
                 cost_delay_ms => 40, cost_limit => 20)"
        ));
        last_job(&db).get("reason").map(String::from)
    };
    db.run("SET vacuum_ext.search_btrees = off");
    let reason = job("'1 s'").unwrap();
    let (_, rest) = reason.split_once("a time_budget of ").expect(&reason);
    assert_eq!(job(rest.split_once(" for").unwrap().0), None);
    assert_eq!(db.stubs("t"), 0);
}
