//! What standbys, crash recovery and logical subscribers make of a `shrink`.

use super::{DIGEST, LARGE_VALUES, SHRINK, SPARSE, assert_finishes, sizes, start, unfinished};

#[test]
fn a_stock_standby_and_crash_recovery_arrive_at_the_same_rows() {
    for settings in [["wal_consistency_checking = 'all'"], ["full_page_writes = off"]] {
        let (mut primary, db) = start(&[], &[SPARSE, LARGE_VALUES, "VACUUM FREEZE t"]);
        let rows = db.text(DIGEST);
        primary.stop();
        primary.launch_with(&settings);
        let (standby, db) = (primary.stock_standby(&[]), primary.connect());
        db.run(SHRINK);
        let (shrunk, places) = (sizes(&db, "t"), "SELECT sum(hashtext((ctid, id)::text)) FROM t");
        let expected = [rows, db.text(places)];
        assert!(shrunk["t"] < 70);
        standby.catch_up(&primary);
        primary.crash();
        for db in [standby.connect(), primary.connect()] {
            assert_eq!([db.text(DIGEST), db.text(places)], expected);
            assert_eq!(sizes(&db, "t"), shrunk);
            db.assert_intact("t");
        }
    }
}

#[test]
fn an_old_snapshot_on_a_standby_keeps_its_rows_or_conflicts() {
    let (primary, db) = start(&[], &[SPARSE, LARGE_VALUES, "VACUUM t"]);
    let standby = primary.standby(&["max_standby_streaming_delay = -1"]);
    standby.catch_up(&primary);
    let (rows, replica) = (db.text(DIGEST), standby.connect());
    let old = replica.old_snapshot();
    db.run(SHRINK);
    db.flush_wal();
    replica.wait_until(
        "SELECT true FROM pg_stat_activity WHERE wait_event = 'RecoveryConflictSnapshot'",
    );
    assert_eq!(old.text(DIGEST), rows);
    old.run("COMMIT");
    standby.catch_up(&primary);
    assert_eq!(replica.text(DIGEST), rows);
}

#[test]
fn a_standbys_old_snapshot_never_meets_a_rebuilt_index() {
    const ROWS: &str = "CREATE TABLE t AS SELECT generate_series(1, 40000) id;
        CREATE INDEX t_id ON t (id) WITH (fillfactor = 10); ALTER INDEX t_id RESET (fillfactor); VACUUM FREEZE t";
    for feedback in ["off", "on"] {
        let (primary, db) = start(&[], &[ROWS]);
        let standby = primary.standby(&[
            "max_standby_streaming_delay = -1",
            "wal_receiver_status_interval = 1",
            &format!("hot_standby_feedback = {feedback}"),
        ]);
        standby.catch_up(&primary);
        let (replica, watcher) = (standby.connect(), db.another());
        let pause = db.pause_at("shrink_rebuild");
        let run = db.spawn("CALL vacuum_ext.shrink('t')");
        pause.reached();
        let old = replica.old_snapshot();
        watcher.run("DELETE FROM t WHERE id <= 10");
        if feedback == "on" {
            watcher.wait_until("SELECT backend_xmin IS NOT NULL FROM pg_stat_replication");
        }
        pause.release();
        watcher.wait_until("SELECT coalesce(bool_and(indisready), false) FROM pg_index WHERE indrelid = 't'::regclass");
        watcher.run("SELECT pg_sleep(2)");
        watcher.flush_wal();
        let is_stalled = "SELECT count(*) > 0 FROM pg_stat_activity WHERE wait_event = 'RecoveryConflictSnapshot'";
        replica.wait_until(&format!("SELECT ({is_stalled}) = ('{feedback}' = 'off')"));
        old.run("SET LOCAL enable_seqscan = off");
        assert_eq!(old.int("SELECT count(*) FROM t WHERE id <= 20"), 20);
        old.run("COMMIT");
        run.rows();
        standby.catch_up(&primary);
        assert!(replica.pages("t_id") < 150);
    }
}

#[test]
fn it_pauses_for_a_standby_that_falls_behind() {
    let (primary, db) = start(&[], &[SPARSE, "VACUUM FREEZE t"]);
    let (standby, watcher) = (primary.standby(&[]), db.another());
    let pause = db.pause_at("shrink_step");
    let run = db.spawn("CALL vacuum_ext.shrink('t', max_standby_lag => ' 128 kB')");
    pause.reached();
    standby.connect().run("SELECT pg_wal_replay_pause()");
    pause.release();
    watcher.wait_until("SELECT waiting_for LIKE 'standby %' FROM vacuum_ext.progress");
    let lag =
        watcher.int("SELECT pg_current_wal_insert_lsn() - replay_lsn FROM pg_stat_replication");
    assert!(lag < (128 + 160) * 1024, "{lag}");
    watcher.run("SET lock_timeout = '10s'; BEGIN; LOCK t; COMMIT");
    watcher.cancel(&db);
    assert_eq!(run.error().code, "57014");
    db.run("RESET vacuum_ext.inject; CALL vacuum_ext.shrink('t', max_standby_lag => '64kB', time_budget => '50ms')");
    assert!(unfinished(&db).contains("time budget"));
    assert_finishes(&db);
}
