//! The scan beside other backends: writers, lockers and horizons.

mod pins;

use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use crate::support::{BLOATED, Cluster, HOT_CHAINS, MAJOR, Session};

const FREEZE: &str = "'t', \"freeze\" => true, strategy => 'complete'";

#[test]
fn an_old_writer_that_extends_the_table_holds_relfrozenxid_back() {
    let cluster = Cluster::start();
    let (db, writer) = (cluster.connect(), cluster.connect());
    db.run(BLOATED);
    writer.run("BEGIN");
    let xid = writer.text("SELECT pg_current_xact_id()");
    db.burn_xids(10);
    let pause = db.pause_at("planned");
    let run = db.spawn_vacuum(&format!("{FREEZE}, workers => 2"));
    pause.reached();
    writer.run(
        "INSERT INTO t SELECT -i, i, repeat('x', 200) FROM generate_series(1, 2000) i; COMMIT",
    );
    pause.release();
    assert!(run.row().int("pages") < db.pages("t"));
    assert_eq!(db.class("t", "relfrozenxid"), xid);
    db.assert_sound("t");
}

#[test]
fn a_writer_that_commits_while_the_plan_is_made_holds_relfrozenxid_back() {
    // One write changes the table's size, and the other its map.
    for write in ["INSERT INTO t SELECT generate_series(1, 500)", "DELETE FROM t WHERE id = 1"] {
        let cluster = Cluster::start();
        let (db, writer) = (cluster.connect(), cluster.connect());
        db.run("CREATE TABLE t AS SELECT generate_series(1, 226 * 100) id; VACUUM FREEZE t");
        db.burn_xids(10);
        writer.run("BEGIN");
        let xid = writer.text("SELECT pg_current_xact_id()");
        let pause = db.pause_at("cutoffs");
        // Under `SELECT`, the caller's snapshot would hold the horizon back whatever we did.
        let run = db.spawn(&format!("CALL vacuum_ext.run({FREEZE})"));
        pause.reached();
        writer.run(&format!("{write}; COMMIT"));
        pause.release();
        run.rows();
        assert_eq!(db.class("t", "relfrozenxid"), xid, "{write}");
        db.assert_sound("t");
    }
}

#[test]
fn workers_whose_horizon_is_older_than_the_leaders_still_prune() {
    let primary = Cluster::start();
    let db = primary.connect();
    let standby = primary.standby(&["max_standby_streaming_delay = -1"]);
    let on_standby = standby.connect();
    let _snapshot = on_standby.old_snapshot();
    db.run(HOT_CHAINS);
    let [planned, leader, workers] =
        ["planned", "leader/scan_page", "worker/scan_page"].map(|point| db.pause_at(point));
    let run = db.spawn_vacuum(&format!("{FREEZE}, workers => 2"));
    planned.reached();
    on_standby.run("ALTER SYSTEM SET hot_standby_feedback = on; SELECT pg_reload_conf()");
    primary.connect().wait_until("SELECT age(backend_xmin) > 3 FROM pg_stat_replication");
    planned.release();
    workers.reached_by(2);
    workers.release();
    leader.release();
    run.rows();
    assert_eq!((db.stored("t"), db.map_bits("t").1), (5500, db.pages("t")));
    db.assert_sound("t");
}

#[test]
fn workers_whose_horizon_is_newer_mark_pages_by_the_leaders() {
    let cluster = Cluster::start();
    let db = cluster.connect();
    let snapshot = db.old_snapshot();
    db.run(HOT_CHAINS);
    let [planned, workers] = ["planned", "worker/scan_page"].map(|point| db.pause_at(point));
    let leader = db.pause_at("leader/scan_page");
    let run = db.spawn_vacuum(&format!("{FREEZE}, workers => 1"));
    planned.reached();
    snapshot.run("COMMIT");
    planned.release();
    workers.reached();
    workers.release();
    leader.release();
    run.rows();
    assert_eq!(db.map_bits("t"), (0, 0));
    db.assert_sound("t");
}

#[test]
fn an_insert_that_aborts_just_after_pruning_is_neither_frozen_nor_shown() {
    let cluster = Cluster::start();
    let (db, writer) = (cluster.connect(), cluster.connect());
    // The HOT chain sends the page to the server's pruning.
    db.run(
        "CREATE TABLE t (id int PRIMARY KEY, n int); INSERT INTO t VALUES (1); UPDATE t SET n = 1",
    );
    writer.run("BEGIN; INSERT INTO t VALUES (2)");
    let pause = db.pause_at("pruned");
    let run = db.spawn_vacuum(FREEZE);
    pause.reached();
    writer.run("ROLLBACK");
    pause.release();
    run.rows();
    // Before 17, freezing is a step of its own that must meet no dead row, so pruning repeats.
    let expected = if MAJOR <= 16 { (1, 1) } else { (2, 0) };
    assert_eq!((db.stored("t"), db.map_bits("t").0), expected);
    assert_eq!(db.column("SELECT id FROM t"), ["1"]);
    db.assert_sound("t");
}

#[test]
fn inserts_that_abort_all_the_time_do_no_harm() {
    let cluster = Cluster::start();
    let (db, writer) = (cluster.connect(), cluster.connect());
    db.run("CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t SELECT generate_series(1, 1000)");
    db.run("SELECT pg_advisory_lock(1)");
    let writing = writer.spawn(
        "DO $$ BEGIN WHILE NOT pg_try_advisory_lock(1) LOOP
             INSERT INTO t SELECT -i FROM generate_series(1, 20) i; ROLLBACK;
         END LOOP; END $$",
    );
    let (mut runs, mut removed) = (0, 0);
    while runs < 30 || removed < 1000 {
        let arguments = format!("{FREEZE}, truncate => false, workers => {}", runs % 2);
        removed += db.vacuum(&arguments).int("tuples_removed");
        runs += 1;
    }
    db.run("SELECT pg_advisory_unlock(1)");
    writing.rows();
    assert_eq!(db.int("SELECT count(*) FROM t"), 1000);
    db.assert_sound("t");
}

#[test]
fn workers_replace_multixacts_and_the_live_locks_still_block() {
    let cluster = Cluster::start();
    let db = cluster.connect();
    db.run(BLOATED);
    let [finished, first, second] = [(); 3].map(|()| {
        let locker = cluster.connect();
        locker.run("BEGIN; SELECT count(*) FROM (SELECT FROM t FOR SHARE) locked");
        locker
    });
    finished.run("COMMIT");
    db.hold_both_at("scan_page", &format!("{FREEZE}, workers => 3")).release().rows();

    let members = "SELECT DISTINCT (SELECT count(*) FROM pg_get_multixact_members(t_xmax))
                   FROM oracle.items('t') WHERE lp_flags = 1";
    assert_eq!(db.column(members), ["2"]);
    let lockable = "SELECT count(*) FROM (SELECT FROM t FOR UPDATE SKIP LOCKED) locked";
    for locker in [first, second] {
        assert_eq!(db.int(lockable), 0);
        locker.run("COMMIT");
    }
    db.assert_intact("t");
    assert_eq!(db.int(lockable), 6400);
}

/// Table `t`, which has neither of its maps yet.
fn three_map_pages() -> (Cluster, Session) {
    let mut cluster = Cluster::without_checksums(&[]);
    let db = cluster.connect();
    db.run("CREATE TABLE t AS SELECT generate_series(1, 100) id; DELETE FROM t WHERE id > 50");
    let path = cluster.data().join(db.file("t"));
    cluster.stop();
    // A sparse file that needs three pages of the visibility map, with rows every 1,000 blocks.
    let page = fs::read(&path).unwrap();
    let file = File::options().write(true).open(&path).unwrap();
    for block in (0..=66_000).step_by(1000) {
        file.write_all_at(&page, block * 8192).unwrap();
    }
    cluster.launch_with(&[]);

    let db = cluster.connect();
    assert_eq!(db.int("SELECT oracle.pages('t', 'vm') + oracle.pages('t', 'fsm')"), 0);
    (cluster, db)
}

#[test]
fn pg_class_counts_the_map_pages_that_only_a_worker_has_seen() {
    let (_cluster, db) = three_map_pages();
    let (first, second) = (db.pause_at("leader/scan_page@1"), db.pause_at("worker_start"));
    let run = db.spawn_vacuum("'t', workers => 1, truncate => false");
    first.reached();
    second.release();
    db.another().wait_until_idle(&db);
    first.release();
    run.rows();
    assert_eq!(db.class("t", "relallvisible"), "67");
}

#[test]
fn workers_create_and_extend_the_maps_side_by_side() {
    let (_cluster, db) = three_map_pages();
    db.hold_both_at("scan_page", &format!("{FREEZE}, workers => 3")).release().rows();
    assert_eq!(db.map_bits("t"), (67, 67));
    assert_eq!(db.int("SELECT count(*) FROM pg_freespace('t') WHERE avail > 5000"), 66_001);
    assert_eq!(db.int("SELECT count(*) FROM pg_check_frozen('t')"), 0);
    assert_eq!(db.class("t", "reltuples"), "3350");
}

#[test]
fn a_row_older_than_relfrozenxid_is_reported_with_its_table_and_block() {
    let cluster = Cluster::start();
    let db = cluster.connect();
    db.run(&format!("{BLOATED}; VACUUM FREEZE t; UPDATE t SET k = 0 WHERE ctid = '(100,1)'"));
    db.run("UPDATE pg_class SET relfrozenxid = pg_current_xact_id()::xid WHERE relname = 't'");
    for workers in [0, 2] {
        let error = db.spawn_vacuum(&format!("{FREEZE}, workers => {workers}")).error();
        assert_eq!(error.code, "XX001");
        assert!(error.detail.contains("block 100 of public.t"), "{error:?}");
    }
}

#[test]
fn map_bits_that_claim_too_much_are_corrected() {
    let mut cluster = Cluster::start();
    let db = cluster.connect();
    db.run(&format!("{BLOATED}; VACUUM FREEZE t; CHECKPOINT"));
    let path = cluster.data().join(db.file("t") + "_vm");
    let stale = fs::read(&path).unwrap();
    db.run(
        "DELETE FROM t WHERE id = 1;
         BEGIN; DELETE FROM t WHERE id = 5000; PREPARE TRANSACTION 'open'",
    );
    cluster.stop();
    fs::write(path, stale).unwrap();
    cluster.launch_with(&[]);

    let db = cluster.connect();
    db.vacuum("'t', disable_page_skipping => true, strategy => 'complete', workers => 1");
    assert_eq!(db.notices().iter().filter(|notice| notice.code == "XX001").count(), 2);
    assert_eq!(
        db.column("SELECT blkno FROM pg_visibility_map('t') WHERE NOT all_visible"),
        ["124"]
    );
    db.run("COMMIT PREPARED 'open'");
    db.assert_sound("t");
}
