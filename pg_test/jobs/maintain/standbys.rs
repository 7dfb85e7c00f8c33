//! `max_wal_rate` and `max_standby_lag`. How closely the rate is kept is for the benchmark.

use crate::support::{BLOATED, Cluster, Session};

const WAITING: &str = "SELECT waiting_for FROM vacuum_ext.progress";
const LAG: &str = "SELECT pg_current_wal_insert_lsn() - replay_lsn FROM pg_stat_replication";

/// After the checkpoint, each of the 240 pages costs an image.
fn with_paused_standby() -> (Cluster, Session, Cluster) {
    let primary = Cluster::with(&["min_parallel_index_scan_size = 0"]);
    let db = primary.connect();
    db.run(BLOATED);
    let standby = primary.standby(&["wal_receiver_status_interval = 1"]);
    standby.catch_up(&primary);
    db.wait_until(&format!("SELECT ({LAG}) < 32768"));
    standby.connect().run("SELECT pg_wal_replay_pause()");
    (primary, db, standby)
}

#[test]
fn a_run_waits_for_a_standby_says_so_and_goes_on_with_it() {
    let (_primary, db, standby) = with_paused_standby();
    let watcher = db.another();
    let run = db.spawn("CALL vacuum_ext.run('t', workers => 2, max_standby_lag => '256kB')");
    watcher.wait_until(&format!("SELECT ({WAITING}) LIKE 'standby %'"));
    let sender = watcher.int("SELECT pid FROM pg_stat_replication");
    let row = watcher.row("SELECT *, started_at < now() AS is_past FROM vacuum_ext.progress");
    assert!(row.is("is_past"));
    // Each of three processes may write 128 kB between two looks.
    assert!((256..256 + 3 * 140).contains(&(watcher.int(LAG) / 1024)), "{}", watcher.int(LAG));
    standby.connect().run("SELECT pg_wal_replay_resume()");
    run.rows();
    let done = db.row("SELECT * FROM vacuum_ext.history WHERE parent IS NULL");
    assert_eq!((done.text("outcome"), done.int("run_id")), ("done", row.int("run_id")));
    assert!(done.text("reason").contains(&format!("paused for standby {sender}")), "{done:?}");
    assert_eq!(db.entries("t_pkey"), 6400);
    db.assert_sound("t");
}

#[test]
fn a_pause_for_a_standby_ends_with_the_budget_a_waiter_or_a_timeout() {
    let (_primary, db, _standby) = with_paused_standby();
    let (other, limit) = (db.another(), "'t', workers => 1, max_standby_lag => '64kB'");
    let report = db.vacuum(&format!("{limit}, time_budget => '2 s'"));
    assert_eq!(report.text("outcome"), "out_of_time");
    assert!(report.int("pages_scanned") < 100 && report.int("delay_ms") > 0, "{report:?}");

    let run = db.spawn_vacuum(&format!("{limit}, yield_to_locks => true"));
    other.wait_until(&format!("SELECT ({WAITING}) LIKE 'standby %'"));
    other.run("ALTER TABLE t ALTER k SET STATISTICS 10");
    assert_eq!(run.row().text("outcome"), "yielded");

    db.run("SET statement_timeout = '2s'");
    assert_eq!(db.error(&format!("CALL vacuum_ext.run({limit})")).code, "57014");
    let cut = other.row("SELECT * FROM vacuum_ext.history ORDER BY run_id DESC");
    assert_eq!(cut.text("outcome"), "failed");
    assert!(cut.text("error").contains("statement timeout"), "{cut:?}");
    other.assert_nothing_left();
    other.assert_sound("t");
}

#[test]
fn a_b_tree_pauses_for_a_standby_too() {
    let (primary, db, standby) = with_paused_standby();
    standby.connect().run("SELECT pg_wal_replay_resume()");
    let (pause, watcher) = (db.pause_at("scan_done"), db.another());
    let run = db.spawn_vacuum("'t', workers => 0, max_standby_lag => '64kB'");
    pause.reached();
    standby.catch_up(&primary);
    standby.connect().run("SELECT pg_wal_replay_pause()");
    pause.release();
    watcher.wait_until(&format!("SELECT ({WAITING}) LIKE 'standby %'"));
    assert_eq!(watcher.text("SELECT phase FROM vacuum_ext.progress"), "indexes");
    assert_eq!(watcher.stubs("t"), 3200);
    standby.connect().run("SELECT pg_wal_replay_resume()");
    assert_eq!(run.row().text("outcome"), "done");
    db.assert_sound("t");
}

#[test]
fn workers_together_write_no_faster_than_max_wal_rate() {
    let cluster = Cluster::with(&["min_parallel_index_scan_size = 0"]);
    let db = cluster.connect();
    db.run(&format!("{BLOATED}; CHECKPOINT"));
    let report = db.hold_both_at("scan_page", "'t', workers => 2, max_wal_rate => ' 2 MB'");
    let report = report.release().row();
    // What is written last is not waited for.
    let least_ms = (report.int("wal_bytes") - 256 * 1024) * 1000 / (2 << 20);
    assert!(least_ms > 500 && report.int("elapsed_ms") >= least_ms, "{report:?}");
    for bad in ["max_wal_rate => '0'", "max_wal_rate => '1MB/s'", "max_standby_lag => '5 s'"] {
        for call in ["CALL vacuum_ext.run('t', ", "SELECT vacuum_ext.explain('t', "] {
            db.refuses(&format!("{call}{bad})"), "22023");
        }
    }
    db.assert_sound("t");
}

#[test]
fn a_run_that_waits_for_its_lock_names_the_holder_in_progress() {
    let cluster = Cluster::start();
    let (db, holder) = (cluster.connect(), cluster.connect());
    holder.run(&format!("{BLOATED}; BEGIN; LOCK t IN SHARE MODE"));
    let run = db.spawn("CALL vacuum_ext.run('t')");
    let watcher = db.another();
    watcher.wait_until_blocked(&db);
    assert_eq!(watcher.text(WAITING), format!("a lock behind process {}", holder.pid));
    holder.run("COMMIT");
    run.rows();
    db.assert_nothing_left();
}
