//! When it comes, what it leaves alone, and how fast it goes.

use super::*;

#[test]
fn it_comes_just_before_autovacuum_would_for_dead_rows_inserts_and_changes() {
    let (_cluster, db) = started(&[], "");
    ["dead", "grown", "stale", "below"].iter().for_each(|table| fill(&db, table, 10_000));
    // The thresholds are 2,050 dead rows, 3,000 inserts at most, and 1,050 changes.
    change(
        &db,
        "DELETE FROM dead WHERE id <= 2000; INSERT INTO grown SELECT generate_series(10001, 12900);
         DELETE FROM stale WHERE id <= 1000; DELETE FROM below WHERE id <= 800",
    );
    ["dead", "grown"]
        .iter()
        .for_each(|it| wait_for_count(&db, it, "vacuum_count = 2 AND analyze_count = 2"));
    wait_for_count(&db, "stale", "analyze_count = 2");
    see_it_work(&db);
    assert_eq!([db.entries("dead_pkey"), db.stored("stale")], [8000, 10_000]);
    assert_eq!(counted(&db, "below", "vacuum_count + analyze_count"), 2);
    let row = "SELECT outcome FROM vacuum_ext.history WHERE relid = 'dead'::regclass";
    db.wait_until(&format!("SELECT ({row}) = 'done'"));
    db.assert_sound("dead");
}

#[test]
fn storage_parameters_and_a_reloaded_setting_carry_over() {
    let (_cluster, db) = started(&[], "");
    ["eager", "disabled", "usual"].iter().for_each(|table| fill(&db, table, 10_000));
    change(
        &db,
        "ALTER TABLE eager SET (autovacuum_vacuum_scale_factor = 0);
         ALTER TABLE disabled SET (autovacuum_enabled = false, autovacuum_freeze_max_age = 100000)",
    );
    see_it_work(&db);
    change(
        &db,
        "DELETE FROM eager WHERE id <= 100; DELETE FROM disabled; DELETE FROM usual WHERE id <= 500",
    );
    wait_for_count(&db, "eager", "vacuum_count = 2");
    see_it_work(&db);
    assert_eq!([db.stored("disabled"), db.stored("usual")], [10_000; 2]);
    db.run("ALTER SYSTEM SET autovacuum_vacuum_scale_factor = 0.01; SELECT pg_reload_conf()");
    wait_for_count(&db, "usual", "vacuum_count = 2");
    db.burn_xids(96_000);
    db.wait_until("SELECT age(relfrozenxid) < 50000 FROM pg_class WHERE relname = 'disabled'");
    assert_eq!(counted(&db, "disabled", "autovacuum_count"), 0);
}

#[test]
fn a_new_database_without_the_extension_is_found_and_has_its_history_here() {
    let (cluster, db) = started(&[], "");
    db.run("CREATE DATABASE app ENCODING 'LATIN1' TEMPLATE template0");
    let app = cluster.connect_to("app", "postgres");
    change(&app, "CREATE TABLE grüße AS SELECT generate_series(1, 5000) id; DELETE FROM grüße");
    wait_for_count(&app, "grüße", "vacuum_count > 0 AND n_dead_tup = 0");
    db.wait_until(
        "SELECT count(*) > 0 FROM vacuum_ext.history WHERE database = 'app' AND relation = 'public.\"grüße\"'",
    );
}

#[test]
fn a_parent_is_analyzed() {
    let (_cluster, db) = started(&["autovacuum_naptime = 1"], "");
    change(
        &db,
        "CREATE TABLE p (id int) PARTITION BY RANGE (id); CREATE TABLE p1 PARTITION OF p DEFAULT;
         INSERT INTO p SELECT generate_series(1, 500)",
    );
    db.wait_until("SELECT reltuples = 500 FROM pg_class WHERE relname = 'p'");
    change(&db, "INSERT INTO p SELECT generate_series(1, 500)");
    db.wait_until("SELECT reltuples = 1000 FROM pg_class WHERE relname = 'p'");
}

#[test]
fn a_small_table_does_not_wait_for_a_large_one_and_a_new_rate_reaches_the_run() {
    let (_cluster, db) = started(&[], &format!("jobs => 1, {CRAWL}"));
    let pid = crawl(&db);
    change(&db, "CREATE TABLE queue AS SELECT generate_series(1, 200) id; DELETE FROM queue");
    wait_for_count(&db, "queue", "vacuum_count = 1");
    assert!(db.is(&format!("SELECT count(*) = 1 FROM pg_stat_progress_vacuum WHERE pid = {pid}")));
    start(&db, "cost_delay_ms => 0");
    wait_for_count(&db, "t", "vacuum_count = 2");
    db.wait_until(
        "SELECT array_agg(outcome) = '{done}' FROM vacuum_ext.history WHERE relid = 't'::regclass",
    );
    assert_eq!(db.entries("t_pkey"), 200_000);
}

#[test]
fn the_rate_rises_while_the_backlog_grows_and_falls_back() {
    let (_cluster, db) = started(&[], "cost_delay_ms => 100, cost_limit => 4");
    crawl(&db);
    let mut next = 0;
    crate::support::wait_for("a higher rate", || {
        next += 1;
        change(&db, &format!("DELETE FROM t WHERE id = {next}"));
        (shown(&db, "current_cost_limit > 4") == "t").then_some(())
    });
    assert!(shown(&db, "reason").contains("backlog"));
    db.run("TRUNCATE t");
    db.wait_until("SELECT current_cost_limit = 4 AND reason IS NULL FROM vacuum_ext.launcher");
}

#[test]
fn it_makes_no_run_while_a_snapshot_holds_the_rows_and_comes_when_that_ends() {
    let (_cluster, db) = started(&[], "");
    fill(&db, "t", 10_000);
    let holder = db.old_snapshot();
    change(&db, "DELETE FROM t WHERE id % 2 = 0");
    let rows = "SELECT outcome FROM vacuum_ext.history WHERE relid = 't'::regclass";
    db.wait_until(&format!("SELECT EXISTS ({rows})"));
    db.run("SELECT pg_sleep(4)");
    assert_eq!((db.column(rows), counted(&db, "t", "vacuum_count")), (vec!["blocked".into()], 1));
    holder.run("COMMIT");
    wait_for_count(&db, "t", "n_dead_tup = 0");
    assert_eq!(db.entries("t_pkey"), 5000);
}

#[test]
fn beside_autovacuum_it_cancels_none_and_leaves_it_nothing() {
    let (cluster, db) =
        started(&["autovacuum = on", "autovacuum_naptime = 1", "deadlock_timeout = 20ms"], "");
    fill(&db, "t", 10_000);
    for round in 0..3 {
        change(&db, "UPDATE t SET id = -id WHERE abs(id) <= 1950");
        wait_for_count(&db, "t", &format!("vacuum_count > {round} + 1 AND n_dead_tup = 0"));
    }
    assert_eq!(counted(&db, "t", "autovacuum_count"), 0);

    db.run("SELECT vacuum_ext.stop()");
    db.wait_until(&format!("SELECT count(*) = 0 {OURS}"));
    // This session must not cancel one either.
    db.run("SELECT vacuum_ext.reset_history(); SET deadlock_timeout = '1min'");
    change(
        &db,
        "ALTER TABLE t SET (autovacuum_vacuum_cost_delay = 100, autovacuum_vacuum_cost_limit = 1); DELETE FROM t",
    );
    db.wait_until("SELECT count(*) = 1 FROM pg_stat_progress_vacuum WHERE relid = 't'::regclass");
    start(&db, "");
    db.wait_until("SELECT count(*) = 1 FROM vacuum_ext.history WHERE outcome = 'locked'");
    assert!(!cluster.log().contains("canceling autovacuum task"));
}

#[test]
fn idle_it_has_no_worker_and_uses_no_xid_and_no_wal() {
    let cluster = Cluster::with(&["wal_level = minimal", "max_wal_senders = 0"]);
    let db = cluster.connect();
    db.run(START);
    see_it_work(&db);
    let count = |from| db.int(&format!("SELECT count(*) {from}"));
    let used = "SELECT pg_snapshot_xmax(pg_current_snapshot()) || ' ' || pg_current_wal_insert_lsn()
                || ' ' || (SELECT sum(xact_commit) FROM pg_stat_database WHERE datname = 'template1')";
    crate::support::wait_for("six quiet seconds that end without a worker", || {
        let before = db.text(used);
        db.run("SELECT pg_sleep(6)");
        (db.text(used) == before && count(WORKERS) == 0).then_some(())
    });
    assert_eq!(count(OURS), 1);
    assert!(db.is(&format!("SELECT datname IS NULL AND backend_xmin IS NULL {OURS}")));
}

#[test]
fn a_damaged_page_is_not_zeroed_and_the_failure_is_shown() {
    use std::os::unix::fs::FileExt;
    let mut cluster = Cluster::with(&["zero_damaged_pages = on"]);
    let db = cluster.connect();
    fill(&db, "t", 10_000);
    change(&db, "DELETE FROM t WHERE id % 2 = 0");
    let path = cluster.data().join(db.text("SELECT pg_relation_filepath('t')"));
    cluster.stop();
    std::fs::File::options().write(true).open(path).unwrap().write_all_at(&[7; 100], 8192).unwrap();
    cluster.launch_with(&[]);
    let db = cluster.connect();
    start(&db, "");
    db.wait_until("SELECT reason ~ 'failed on 1 table' FROM vacuum_ext.launcher");
    assert!(db.text("SELECT error FROM vacuum_ext.history").contains("invalid page"));
    assert!(!cluster.log().contains("zeroing"));
    see_it_work(&db);
}

#[test]
fn a_run_that_a_standby_has_stalled_gives_way_to_a_forced_autovacuum() {
    let cluster = Cluster::with(&["autovacuum_naptime = 1"]);
    let (db, standby) = (cluster.connect(), cluster.standby(&[]));
    standby.catch_up(&cluster);
    standby.connect().run("SELECT pg_wal_replay_pause()");
    start(&db, "max_standby_lag => '64kB'");
    crawl(&db);
    // Setting it now would wait for the run, and so end it.
    db.run(
        "UPDATE pg_class SET reloptions = '{autovacuum_freeze_max_age=100000}' WHERE relname = 't'",
    );
    db.burn_xids(100_001);
    db.run("ALTER SYSTEM SET autovacuum = on; SELECT pg_reload_conf()");
    wait_for_count(&db, "t", "autovacuum_count > 0");
}

#[test]
fn an_hour_of_its_work_is_one_row_that_hides_no_failed_job() {
    let (_cluster, db) = started(&[], "");
    db.refuses("CALL vacuum_ext.maintain(tables => '{nothing}', fail_on => 'danger')", "55000");
    for _ in 0..2 {
        see_it_work(&db);
        wait_for_count(&db, "probe", "analyze_count = 2");
        db.wait_until("SELECT tables_running = 0 FROM vacuum_ext.launcher");
    }
    db.run("SELECT vacuum_ext.stop()");
    let hours = "FROM vacuum_ext.job_history WHERE name = 'launcher'";
    db.wait_until(&format!("SELECT sum(tables_done) = 2 AND sum(analyzed) = 2 {hours}"));
    assert!(db.is(&format!(
        "SELECT count(*) = count(DISTINCT date_trunc('hour', started_at, 'UTC')) AND every(outcome = 'done')
             AND sum(pages_read) >= 10
             AND sum(wal_bytes) = (SELECT sum(wal_bytes) FROM vacuum_ext.history) {hours}"
    )));
    let check = "SELECT severity FROM vacuum_ext.health() WHERE check_name = 'last_job'";
    assert_eq!(db.text(check), "warning");
}

/// `auto` would leave these stubs, and the count that they make up would bring a second run.
#[test]
fn a_run_for_the_threshold_does_not_leave_it_reached() {
    let (_cluster, db) = started(&[], "");
    fill(&db, "t", 200_000);
    db.run("ALTER TABLE t SET (autovacuum_vacuum_scale_factor = 0)");
    change(&db, "DELETE FROM t WHERE id <= 60");
    wait_for_count(&db, "t", "vacuum_count > 1 AND n_dead_tup = 0");
    assert_eq!((counted(&db, "t", "vacuum_count"), db.entries("t_pkey")), (2, 199_940));
}
