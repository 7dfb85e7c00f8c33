//! `job_history`, `fail_on` and `health()`: each way in which a job can fail to do its work shows.

use super::{bloated, last_job};
use crate::support::{Cluster, Session, signal};

fn monitor(cluster: &Cluster) -> Session {
    let db = cluster.connect();
    _ = db.try_run("CREATE ROLE watcher LOGIN IN ROLE pg_monitor");
    cluster.connect_to("postgres", "watcher")
}

/// Less the one about autovacuum, which is off in these clusters.
fn severities(db: &Session) -> Vec<String> {
    db.column("SELECT DISTINCT severity FROM vacuum_ext.health() WHERE check_name <> 'autovacuum'")
}

#[track_caller]
fn assert_shown(watcher: &Session, outcome: &str, reason: &str) {
    let (job, alerts) = (last_job(watcher), watcher.alerts());
    assert_eq!(job.text("outcome"), outcome, "{job:?}");
    assert!(job.text("reason").contains(reason), "{job:?}");
    assert!(
        alerts.iter().any(|it| it.starts_with("last_job") && it.contains(reason)),
        "{alerts:?}"
    );
}

/// With autovacuum off, the server forces none for a table's own age.
pub fn block_past_forced_age(db: &Session) {
    db.run(
        "ALTER TABLE a SET (autovacuum_freeze_max_age = 100000);
         BEGIN; SELECT pg_current_xact_id(); PREPARE TRANSACTION 'forgotten'",
    );
    db.burn_xids(100_100);
}

#[test]
fn all_is_ok_after_a_job_also_on_a_standby_and_beside_an_exclusive_lock() {
    let (cluster, db) = bloated(&[], &["a"]);
    db.run("CALL vacuum_ext.maintain(tables => '{a}', fail_on => 'incomplete')");
    let job = last_job(&monitor(&cluster));
    let counts = ["tables_due", "tables_done", "tables_left"].map(|column| job.int(column));
    assert_eq!((job.text("outcome"), counts, job.get("reason")), ("done", [1, 1, 0], None));
    assert_eq!(job.int("wal_bytes"), db.int("SELECT sum(wal_bytes) FROM vacuum_ext.history"));

    let standby = cluster.standby(&[]);
    db.run("BEGIN; LOCK a");
    standby.catch_up(&cluster);
    for server in [&cluster, &standby] {
        let watcher = server.connect_to("postgres", "watcher");
        let all = "SELECT severity || ' ' || check_name || count(*) FROM vacuum_ext.health()
                   WHERE check_name <> 'autovacuum' GROUP BY severity, check_name ORDER BY 1";
        let checks = [
            "backlog1",
            "horizon1",
            "last_job1",
            "launcher1",
            "multixact_members1",
            "mxid_age3",
            "recording1",
            "xid_age3",
        ];
        assert_eq!(watcher.column(all), checks.map(|check| format!("ok {check}")));
    }
}

#[test]
fn a_killed_job_and_a_crash_show() {
    let (mut cluster, db) =
        bloated(&["synchronous_commit = off", "wal_writer_delay = 10s"], &["a"]);
    let watcher = monitor(&cluster);
    let pause = db.pause_at("planned");
    let job = db.spawn("CALL vacuum_ext.maintain()");
    pause.reached();
    assert_eq!(last_job(&watcher).text("outcome"), "running");
    assert_eq!(watcher.check("last_job").text("severity"), "ok");
    signal(db.pid, "TERM");
    job.error();
    watcher.wait_until("SELECT outcome <> 'running' FROM vacuum_ext.job_history");
    assert_shown(&watcher, "killed", "terminated");
    pause.release();

    let db = cluster.connect();
    let pause = db.pause_at("planned");
    let job = db.spawn("CALL vacuum_ext.maintain()");
    pause.reached();
    cluster.crash();
    job.error();
    let watcher = monitor(&cluster);
    assert_eq!(watcher.column("SELECT outcome FROM vacuum_ext.job_history"), ["killed"; 2]);
    assert_shown(&watcher, "killed", "went down");
    cluster.connect().paste(&watcher.check("last_job"));
    assert_eq!(watcher.check("last_job").text("severity"), "ok");
}

#[test]
fn a_job_that_ends_under_a_readers_snapshot_is_not_taken_for_killed() {
    let (_cluster, db) = bloated(&[], &["a"]);
    let (reader, pause) = (db.another(), db.pause_at("planned"));
    let job = db.spawn("CALL vacuum_ext.maintain(tables => '{a}')");
    pause.reached();
    reader.run("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT");
    pause.release();
    job.rows();
    assert_eq!(last_job(&reader).text("outcome"), "running");
}

#[test]
fn a_job_that_selects_nothing_or_is_cut_short_shows() {
    let (cluster, db) = bloated(&[], &["a", "b"]);
    let watcher = monitor(&cluster);
    for (session, arguments, reason) in [
        (&watcher, "tables => '{*}'", "selected no table"),
        (&db, "tables => '{ordres}'", "\"ordres\" in tables matches no table"),
        (&db, "databases => '{shpo}'", "\"shpo\" in databases"),
    ] {
        session.run(&format!("CALL vacuum_ext.maintain({arguments})"));
        assert_shown(&watcher, "incomplete", reason);
        session.refuses(
            &format!("CALL vacuum_ext.maintain({arguments}, fail_on => 'danger')"),
            "55000",
        );
    }
    let one_of_two = "CALL vacuum_ext.maintain(tables => '{a, ordres}', fail_on => ";
    db.run(&format!("{one_of_two} 'danger')"));
    db.refuses(&format!("{one_of_two} 'incomplete')"), "55000");

    let _never_released = db.pause_at("inspect_page");
    db.run("SET statement_timeout = '2s'");
    assert_eq!(db.error("CALL vacuum_ext.maintain(tables => '{b}')").code, "57014");
    assert_shown(&watcher, "failed", "statement timeout");
    assert_eq!(watcher.int("SELECT count(*) FROM pg_locks WHERE objsubid = 2"), 0);
}

#[test]
fn a_table_that_is_blocked_past_its_forced_age_shows() {
    let (cluster, db) = bloated(&[], &["a"]);
    let watcher = monitor(&cluster);
    block_past_forced_age(&db);
    db.refuses("CALL vacuum_ext.maintain(tables => '{a}', fail_on => 'danger')", "55000");
    assert_shown(&watcher, "incomplete", "in the way: prepared_transaction forgotten");
    let (age, horizon) = (watcher.check("xid_age"), watcher.check("horizon"));
    assert_eq!((age.text("severity"), age.text("subject")), ("warning", "public.a"));
    assert_eq!(age.text("value"), db.class("a", "age(relfrozenxid)"));
    assert_eq!(horizon.text("severity"), "warning");
    assert_eq!(age.text("remedy"), horizon.text("remedy"));
    for _ in 0..2 {
        db.paste(&watcher.check("xid_age"));
    }
    db.run("CALL vacuum_ext.maintain(tables => '{a}', fail_on => 'incomplete')");
    assert_eq!(severities(&watcher), ["ok"]);
}

#[test]
fn a_transaction_that_is_younger_than_the_job_leaves_it_done() {
    let (_cluster, db) = bloated(&[], &["a"]);
    let (early, late, pause) = (db.another(), db.another(), db.pause_at("planned"));
    early.run("CREATE TABLE log (id int); BEGIN; INSERT INTO log VALUES (1)");
    let call = "CALL vacuum_ext.maintain(tables => '{log, a}', and_analyze => false)";
    let job = db.spawn(call);
    pause.reached();
    late.run("BEGIN; INSERT INTO log VALUES (2)");
    early.run("COMMIT");
    pause.release();
    job.rows();
    assert_eq!(last_job(&db).text("outcome"), "done");
    db.run(call);
    assert_shown(&db, "incomplete", &format!("backend {}", late.pid));
}

#[test]
fn an_old_database_that_the_job_leaves_out_shows() {
    let cluster = Cluster::with(&["autovacuum_freeze_max_age = 100000", "vacuum_failsafe_age = 0"]);
    let (db, watcher) = (cluster.connect(), monitor(&cluster));
    db.run("CREATE DATABASE \"Left Out\"");
    // It keeps the server's forced autovacuum from making the database young.
    let there = cluster.connect_to("Left Out", "postgres");
    there.run("CREATE TABLE t (id int)");
    let holder = there.old_snapshot();
    let row = || watcher.row("SELECT * FROM vacuum_ext.health() WHERE subject = 'Left Out'");
    for (xids, severity) in [(100_100, "warning"), (6000, "critical")] {
        db.burn_xids(xids);
        assert_eq!((row().text("check_name"), row().text("severity")), ("xid_age", severity));
    }
    holder.run("COMMIT");
    let listed =
        row().text("remedy").replace("CALL vacuum_ext.maintain", "SELECT vacuum_ext.databases");
    assert_eq!(db.column(&listed), ["Left Out"]);
}

#[test]
fn the_log_is_bounded_and_health_does_not_wait_for_it() {
    let (cluster, db) = bloated(&[], &["a"]);
    let watcher = monitor(&cluster);
    db.run("DO $$ BEGIN FOR i IN 1..102 LOOP CALL vacuum_ext.maintain(tables => '{a}'); END LOOP; END $$");
    assert_eq!(db.int("SELECT count(*) FROM vacuum_ext.job_history"), 100);
    db.run("BEGIN; REFRESH MATERIALIZED VIEW vacuum_ext.job_rows");
    let finding = watcher.check("last_job");
    assert!(finding.text("problem").contains("locked"));
    let recording = watcher.row(finding.text("remedy"));
    assert_eq!(watcher.int(recording.text("remedy")), db.pid);
    db.run("ROLLBACK");
    assert_eq!(severities(&watcher), ["ok"]);
}

#[test]
fn a_store_that_is_not_populated_shows_and_its_remedy_loses_no_row() {
    let (cluster, db) = bloated(&[], &["a"]);
    let watcher = monitor(&cluster);
    let all = ["job_rows", "history_rows", "state_rows"];
    for views in all.chunks(1).chain([&all[..]]) {
        for view in views {
            db.run(&format!("REFRESH MATERIALIZED VIEW vacuum_ext.{view} WITH NO DATA"));
        }
        db.run("CALL vacuum_ext.maintain(tables => '{a}', disable_page_skipping => true)");
        let run_id = db.int("SELECT last_value FROM vacuum_ext.run_id");
        let finding = watcher.check("recording");
        assert_eq!(finding.text("severity"), "warning");
        assert!(views.iter().all(|view| finding.text("problem").contains(view)), "{finding:?}");
        db.rows(finding.text("remedy"));
        assert_eq!(severities(&watcher), ["ok"]);
        for view in all {
            let newest = db.int(&format!("SELECT max(run_id) FROM vacuum_ext.{view}"));
            assert!(newest == run_id || !views.contains(&view), "{view}");
        }
    }
}

#[test]
fn a_store_that_is_locked_or_altered_shows_without_a_wait() {
    let (cluster, db) = bloated(&[], &[]);
    let watcher = monitor(&cluster);
    watcher.run("SET lock_timeout = '5s'");
    for harm in [
        "REFRESH MATERIALIZED VIEW vacuum_ext.job_rows WITH NO DATA",
        "REINDEX TABLE vacuum_ext.job_rows",
        "REINDEX TABLE vacuum_ext.state_rows",
    ] {
        db.run(&format!("BEGIN; {harm}"));
        let holders = watcher.column(watcher.check("recording").text("remedy"));
        assert_eq!(holders, [db.pid.to_string()], "{harm}");
        db.run("ROLLBACK");
    }
    db.run("ALTER TABLE vacuum_ext.state_rows RENAME TO x");
    assert!(watcher.check("recording").text("problem").contains("state_rows"));
    db.run("ALTER TABLE vacuum_ext.x RENAME TO state_rows; DROP INDEX vacuum_ext.job_rows_key");
    db.rows(watcher.check("recording").text("remedy"));
    db.run("CREATE TABLE t (); CALL vacuum_ext.maintain(tables => '{t}')");
    assert_eq!(db.int("SELECT count(*) FROM vacuum_ext.job_history"), 1);
    assert_eq!(watcher.check("recording").text("severity"), "ok");
}
