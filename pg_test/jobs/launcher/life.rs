//! It comes back, there are never two, and it is in nobody's way.

use super::*;
use crate::support::signal;

fn launchers(db: &Session) -> i64 {
    db.int(&format!("SELECT count(*) {OURS}"))
}

#[test]
fn it_is_missing_after_a_restart_until_resume_and_stays_away_after_stop() {
    let (mut cluster, db) = started(&[], "jobs => 2, max_wal_rate => '32mb'");
    assert_eq!(shown(&db, "pid"), db.text(&format!("SELECT pid {OURS}")));
    db.run("SELECT vacuum_ext.reset_history()");
    cluster.restart();
    let db = cluster.connect();
    assert_eq!(
        shown(&db, "concat_ws(' ', state, tables, jobs, max_wal_rate)"),
        "missing {public.*} 2 33554432"
    );
    db.run("SELECT vacuum_ext.resume(); SELECT vacuum_ext.resume()");
    see_it_work(&db);
    assert_eq!((shown(&db, "state"), launchers(&db)), ("running".into(), 1));
    db.run("SELECT vacuum_ext.stop(); SELECT vacuum_ext.stop(); SELECT vacuum_ext.resume()");
    assert_eq!(shown(&db, "state"), "stopped");
    db.wait_until(&format!("SELECT count(*) = 0 {OURS}"));
}

#[test]
fn a_shutdown_ends_its_runs_and_autovacuum_takes_over_while_it_is_missing() {
    let (mut cluster, db) = started(&[], CRAWL);
    crawl(&db);
    cluster.stop();
    cluster.launch_with(&["autovacuum = on", "autovacuum_naptime = 1"]);
    let db = cluster.connect();
    wait_for_count(&db, "t", "autovacuum_count > 0");
    assert_eq!((shown(&db, "state"), db.stored("t")), ("missing".into(), 200_000));
}

#[test]
fn resume_brings_it_to_a_promoted_standby() {
    let (cluster, _) = started(&[], "");
    let standby = cluster.standby(&[]);
    standby.catch_up(&cluster);
    let db = standby.connect();
    db.run("SELECT pg_promote(); SELECT vacuum_ext.resume()");
    see_it_work(&db);
}

#[test]
fn stop_ends_its_runs() {
    let (_cluster, db) = started(&[], CRAWL);
    crawl(&db);
    db.run("SELECT vacuum_ext.stop()");
    assert_eq!(db.int("SELECT count(*) FROM pg_stat_progress_vacuum"), 0);
    db.wait_until(&format!("SELECT count(*) = 0 {OURS}"));
    db.assert_intact("t");
}

#[test]
fn a_table_that_is_excluded_loses_its_run() {
    let (cluster, db) = started(&[], CRAWL);
    crawl(&db);
    start(&db, &format!("exclude => '{{t}}', {CRAWL}"));
    db.wait_until("SELECT count(*) = 0 FROM pg_stat_progress_vacuum");
    start(&db, "exclude => '{t}'");
    see_it_work(&db);
    assert_eq!((counted(&db, "t", "vacuum_count"), shown(&db, "reason IS NULL")), (1, "t".into()));
    assert!(!cluster.log().contains("WARNING"), "{}", cluster.log());
}

#[test]
fn a_stop_that_is_cancelled_while_a_run_hangs_leaves_it_at_work() {
    let (_cluster, db) = started(&[], CRAWL);
    let worker = crawl(&db);
    db.wait_until("SELECT waiting_for = 'the throttle' FROM vacuum_ext.progress");
    signal(worker, "STOP");
    db.run("SET statement_timeout = '1s'");
    assert_eq!(db.error("SELECT vacuum_ext.stop()").code, "57014");
    db.run("RESET statement_timeout; SELECT pg_sleep(3)");
    signal(worker, "CONT");
    db.wait_until(&format!("SELECT pid <> {worker} FROM pg_stat_progress_vacuum"));
}

#[test]
fn a_stop_that_is_rolled_back_leaves_it_at_work() {
    let (_cluster, db) = started(&[], "");
    see_it_work(&db);
    db.run("BEGIN; SELECT vacuum_ext.stop(); SELECT pg_sleep(1); ROLLBACK");
    see_it_work(&db);
}

#[test]
fn a_start_that_is_rolled_back_leaves_nothing_and_resume_says_so() {
    let cluster = Cluster::start();
    let db = cluster.connect();
    db.run(&format!("BEGIN; {START}; ROLLBACK"));
    db.wait_until("SELECT state = 'stopped' FROM vacuum_ext.launcher");
    assert!(db.refuses("SELECT vacuum_ext.resume()", "55000").hint.contains("start()"));
}

#[test]
fn after_a_crash_there_is_one_and_it_finds_the_work_that_the_counts_have_lost() {
    let (mut cluster, db) = started(&["restart_after_crash = on", "autovacuum_naptime = 1"], "");
    fill(&db, "t", 10_000);
    db.run("DELETE FROM t WHERE id <= 800");
    db.flush_wal();
    signal(db.int(&format!("SELECT pid {OURS}")), "KILL");
    crate::support::wait_for("the crash", || db.try_run("SELECT").err());
    cluster.wait_until_up();
    let db = cluster.connect();
    db.run("SELECT vacuum_ext.resume()");
    wait_for_count(&db, "t", "vacuum_count = 1");
    assert_eq!((launchers(&db), db.stored("t")), (1, 9200));
}

#[test]
fn it_comes_back_when_it_is_terminated() {
    let (_cluster, db) = started(&[], "");
    let pid = shown(&db, "pid");
    db.run(&format!("SELECT pg_terminate_backend({pid})"));
    db.wait_until(&format!("SELECT pid <> {pid} FROM vacuum_ext.launcher"));
    see_it_work(&db);
}

#[test]
fn one_that_the_server_restarts_leaves_the_seat_to_one_that_was_resumed_meanwhile() {
    let (_cluster, db) = started(&[], "");
    db.run(&format!("SELECT pg_terminate_backend(pid, 5000) {OURS}; SELECT vacuum_ext.resume()"));
    let pid = shown(&db, "pid");
    db.run("SELECT pg_sleep(7)");
    db.wait_until(&format!("SELECT array_agg(pid) = '{{{pid}}}' {OURS}"));
}

#[test]
fn it_starts_afresh_when_its_workers_have_another_library() {
    let (_cluster, db) = started(&[], "");
    let pid = shown(&db, "pid");
    db.run("ALTER SYSTEM SET vacuum_ext.inject = 'other_build=on'; SELECT pg_reload_conf()");
    db.wait_until(&format!("SELECT pid IS DISTINCT FROM {pid} FROM vacuum_ext.launcher"));
    db.run("ALTER SYSTEM RESET vacuum_ext.inject; SELECT pg_reload_conf()");
    see_it_work(&db);
}

#[test]
fn with_a_preload_it_resumes_by_itself_after_a_restart_and_a_failover() {
    let preload = ["shared_preload_libraries = vacuum_ext", "vacuum_ext.database = postgres"];
    let (mut cluster, _) = started(&preload, "");
    cluster.restart();
    see_it_work(&cluster.connect());
    let standby = cluster.standby(&preload);
    standby.catch_up(&cluster);
    let db = standby.connect();
    assert_eq!((shown(&db, "state"), launchers(&db)), ("stopped".into(), 0));
    db.refuses(START, "25006");
    db.run("SELECT pg_promote()");
    db.wait_until("SELECT state = 'running' FROM vacuum_ext.launcher");
    see_it_work(&db);
}

#[test]
fn the_setting_without_a_preload_ends_no_connection() {
    let (_cluster, db) = started(&["vacuum_ext.database = postgres"], "");
    assert_eq!(db.text("SHOW vacuum_ext.database"), "postgres");
}

#[test]
fn it_ends_with_its_extension_and_with_its_database() {
    let (cluster, db) = started(&[], "");
    change(&db, "DROP EXTENSION vacuum_ext");
    db.wait_until(&format!("SELECT count(*) = 0 {OURS}"));
    db.run("CREATE EXTENSION vacuum_ext; CREATE DATABASE home");
    let home = cluster.connect_to("home", "postgres");
    home.run(&format!("CREATE EXTENSION vacuum_ext; {START}"));
    for call in [START, "SELECT vacuum_ext.stop()"] {
        assert!(db.refuses(call, "55006").message.contains("database home"));
    }
    assert!(shown(&db, "state || reason").starts_with("runningIt was started in database home"));
    drop(home);
    db.run("DROP DATABASE home");
    db.wait_until(&format!("SELECT count(*) = 0 {OURS}"));
}

#[test]
fn ddl_a_template_copy_and_drop_database_get_past_a_run() {
    let (cluster, db) = started(&["autovacuum_naptime = 1"], CRAWL);
    db.run("CREATE DATABASE app; SET lock_timeout = '3s'");
    let app = cluster.connect_to("app", "postgres");
    crawl(&app);
    app.run("SET lock_timeout = '3s'; ALTER TABLE t ADD note text");
    drop(app);
    for statement in ["CREATE DATABASE copy TEMPLATE app", "DROP DATABASE app"] {
        db.wait_until("SELECT count(*) = 1 FROM pg_stat_progress_vacuum WHERE datname = 'app'");
        db.run(statement);
    }
    db.wait_until("SELECT count(*) = 1 FROM pg_stat_progress_vacuum WHERE datname = 'copy'");
}

#[test]
fn without_a_slot_start_fails_and_a_launcher_says_why_it_waits() {
    let slots = |count| {
        [format!("max_worker_processes = {count}"), "max_logical_replication_workers = 0".into()]
    };
    let mut cluster = Cluster::with(&slots(0).each_ref().map(String::as_str));
    assert!(cluster.connect().refuses(START, "53400").hint.contains("max_worker_processes"));
    cluster.stop();
    cluster.launch_with(&slots(1).each_ref().map(String::as_str));
    let db = cluster.connect();
    db.run(START);
    db.wait_until("SELECT reason ~ 'slot' FROM vacuum_ext.launcher");
    db.run("SELECT vacuum_ext.stop()");
    assert_eq!(shown(&db, "state"), "stopped");
    cluster.stop();
    cluster.launch_with(&slots(2).each_ref().map(String::as_str));
    let db = cluster.connect();
    db.run(START);
    see_it_work(&db);
}
