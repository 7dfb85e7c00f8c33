//! Appended rows are frozen before the next checkpoint.

use super::*;
use crate::support::signal;

/// No count brings a vacuum or an `ANALYZE`.
const NEVER: [&str; 2] =
    ["autovacuum_vacuum_insert_threshold = 10000000", "autovacuum_analyze_threshold = 10000000"];

fn with_logs(settings: &[&str], tables: &[&str]) -> (Cluster, Session) {
    let cluster = Cluster::with(&[&NEVER, settings].concat());
    let db = cluster.connect();
    for table in tables {
        db.run(&format!("CREATE TABLE {table} (id serial PRIMARY KEY, pad text); VACUUM {table}"));
    }
    start(&db, "");
    see_it_work(&db);
    // The transactions that record it would hold back a snapshot that began beside them.
    db.wait_until("SELECT tables_done > 0 FROM vacuum_ext.job_history WHERE name = 'launcher'");
    (cluster, db)
}

/// Fills 200 pages.
fn append(db: &Session, table: &str) {
    change(
        db,
        &format!("INSERT INTO {table} (pad) SELECT rpad('', 164) FROM generate_series(1, 8000)"),
    );
}

fn set(db: &Session, setting: &str) {
    db.run(&format!("ALTER SYSTEM SET {setting}; SELECT pg_reload_conf()"));
}

/// By the pages themselves.
fn frozen_rows(db: &Session, table: &str) -> i64 {
    db.int(&format!("SELECT count(*) FROM oracle.items('{table}') WHERE frozen"))
}

#[track_caller]
fn wait_for_frozen(db: &Session, table: &str, pages: u32) {
    db.wait_until(&format!(
        "SELECT all_frozen = {pages} FROM pg_visibility_map_summary('{table}')"
    ));
}

#[test]
fn it_freezes_the_new_pages_without_an_image_and_tells_autovacuum_nothing() {
    let (mut cluster, db) = with_logs(&[], &["log"]);
    let holder = db.old_snapshot();
    append(&db, "log");
    db.run("CHECKPOINT");
    append(&db, "log");
    let before = db.text("SELECT pg_current_wal_insert_lsn()");
    holder.run("COMMIT");
    wait_for_frozen(&db, "log", 200);
    let bytes = db.int(&format!("SELECT pg_current_wal_insert_lsn() - '{before}'"));
    assert!(bytes < 200 * 8192 / 4, "{bytes} bytes of WAL");
    assert_eq!(db.int("SELECT min(blkno) FROM pg_visibility_map('log') WHERE all_visible"), 200);
    assert_eq!(
        (counted(&db, "log", "vacuum_count"), counted(&db, "log", "n_ins_since_vacuum")),
        (1, 16_000)
    );
    assert_eq!(db.int("SELECT count(*) FROM vacuum_ext.history WHERE relid = 'log'::regclass"), 0);

    db.flush_wal();
    cluster.crash();
    let db = cluster.connect();
    assert_eq!(frozen_rows(&db, "log"), 8000);
    db.run("CALL vacuum_ext.run('log')");
    db.assert_estimated("SELECT * FROM log");
    db.assert_sound("log");
}

#[test]
fn rows_that_a_snapshot_cannot_see_or_that_were_rolled_back_stay_unfrozen() {
    let settings = ["autovacuum_vacuum_threshold = 700", "vacuum_ext.freeze_new_rows = off"];
    let (_cluster, db) = with_logs(&settings, &["log"]);
    append(&db, "log");
    db.run(
        "BEGIN; INSERT INTO log (pad) SELECT rpad('', 164) FROM generate_series(1, 400); ROLLBACK",
    );
    let reader = db.old_snapshot();
    append(&db, "log");
    set(&db, "vacuum_ext.freeze_new_rows = on");
    wait_for_frozen(&db, "log", 200);
    assert_eq!((reader.int("SELECT count(*) FROM log"), frozen_rows(&db, "log")), (8000, 8000));
    db.assert_intact("log");
}

#[test]
fn it_leaves_a_table_whose_rows_change_and_one_that_autovacuum_must_leave() {
    let (_cluster, db) =
        with_logs(&["autovacuum_vacuum_threshold = 700"], &["changed", "off", "log"]);
    db.run("ALTER TABLE off SET (autovacuum_enabled = false)");
    see_it_work(&db);
    db.run("BEGIN");
    append(&db, "changed");
    change(&db, "DELETE FROM changed WHERE id <= 500; COMMIT");
    for round in 1..=2 {
        ["off", "log"].iter().for_each(|table| append(&db, table));
        wait_for_frozen(&db, "log", round * 200);
    }
    assert_eq!(["changed", "off"].map(|table| frozen_rows(&db, table)), [0, 0]);
}

#[test]
fn it_waits_while_a_standby_gives_no_feedback_or_the_setting_is_off() {
    let (cluster, db) = with_logs(&[], &["log"]);
    let standby =
        cluster.standby(&["max_standby_streaming_delay = 0", "wal_receiver_status_interval = 1"]);
    standby.catch_up(&cluster);
    let replica = standby.connect();
    let pass_time = || db.run("SELECT pg_sleep(3)");
    db.wait_until("SELECT replay_lsn IS NOT NULL FROM pg_stat_replication");
    append(&db, "log");
    pass_time();
    assert_eq!(frozen_rows(&db, "log"), 0);

    set(&db, "vacuum_ext.freeze_new_rows = off");
    set(&replica, "hot_standby_feedback = on");
    db.wait_until("SELECT backend_xmin IS NOT NULL FROM pg_stat_replication");
    pass_time();
    assert_eq!(frozen_rows(&db, "log"), 0);

    standby.catch_up(&cluster);
    let reader = replica.old_snapshot();
    append(&db, "log");
    set(&db, "vacuum_ext.freeze_new_rows = on");
    wait_for_frozen(&db, "log", 200);
    standby.catch_up(&cluster);
    assert_eq!(
        (reader.int("SELECT count(*) FROM log"), frozen_rows(&replica, "log")),
        (8000, 8000)
    );
}

#[test]
fn pages_with_row_locks_are_left_to_a_vacuum() {
    let (_cluster, db) = with_logs(&[], &["locked", "log"]);
    let holder = db.old_snapshot();
    append(&db, "locked");
    db.run("SELECT count(*) FROM (SELECT FROM locked FOR KEY SHARE) its");
    append(&db, "log");
    holder.run("COMMIT");
    wait_for_frozen(&db, "log", 200);
    db.run("SELECT pg_sleep(3)");
    assert_eq!(frozen_rows(&db, "locked"), 0);
}

#[test]
fn feedback_through_a_slot_counts() {
    let (cluster, db) = with_logs(&[], &["log"]);
    db.run("SELECT pg_create_physical_replication_slot('s')");
    let settings =
        ["primary_slot_name = s", "hot_standby_feedback = on", "wal_receiver_status_interval = 1"];
    let _standby = cluster.standby(&settings);
    db.wait_until("SELECT xmin IS NOT NULL FROM pg_replication_slots");
    append(&db, "log");
    wait_for_frozen(&db, "log", 200);
}

#[test]
fn a_visit_keeps_to_the_throttle_and_lets_go_for_ddl() {
    let (_cluster, db) = with_logs(&[], &["log"]);
    start(&db, CRAWL);
    db.wait_until("SELECT current_cost_limit = 1 FROM vacuum_ext.launcher");
    (0..10).for_each(|_| append(&db, "log"));
    db.wait_until("SELECT true FROM vacuum_ext.progress WHERE relation = 'log' AND waiting_for = 'the throttle'");
    db.run("SET lock_timeout = '10s'; ALTER TABLE log ADD note text");
    assert!(db.map_bits("log").1 < 1000);
}

#[test]
fn a_visit_that_lets_go_before_its_first_page_is_made_again_under_the_same_horizon() {
    let settings = ["vacuum_ext.freeze_new_rows = off", "vacuum_ext.inject = 'fresh_page=wait(1)'"];
    let (_cluster, db) = with_logs(&settings, &["log"]);
    db.run("SELECT pg_advisory_lock(1)");
    append(&db, "log");
    let (_reader, waiter) = (db.old_snapshot(), db.another());
    set(&db, "vacuum_ext.freeze_new_rows = on");
    db.wait_until("SELECT true FROM pg_locks WHERE locktype = 'advisory' AND NOT granted");
    waiter.run("BEGIN");
    let lock = waiter.spawn("LOCK log IN SHARE MODE");
    db.wait_until_blocked(&waiter);
    // The visit looks for waiters five times a second.
    db.run("SELECT pg_sleep(2); SELECT pg_advisory_unlock(1)");
    lock.rows();
    assert_eq!(frozen_rows(&db, "log"), 0);
    waiter.run("COMMIT");
    wait_for_frozen(&db, "log", 200);
}

#[test]
fn rows_whose_commit_was_not_on_disk_are_frozen_under_the_same_horizon() {
    let (_cluster, db) = with_logs(&["vacuum_ext.freeze_new_rows = off"], &["log"]);
    let writer = db.int("SELECT pid FROM pg_stat_activity WHERE backend_type = 'walwriter'");
    // An idle one holds no lock.
    db.wait_until(&format!(
        "SELECT wait_event = 'WalWriterMain' AND pg_current_wal_flush_lsn() = pg_current_wal_insert_lsn()
         FROM pg_stat_activity WHERE pid = {writer}"
    ));
    signal(writer, "STOP");
    db.run("SET synchronous_commit = off");
    append(&db, "log");
    let _reader = db.old_snapshot();
    set(&db, "vacuum_ext.freeze_new_rows = on");
    db.run("SELECT pg_sleep(3)");
    signal(writer, "CONT");
    wait_for_frozen(&db, "log", 200);
}
