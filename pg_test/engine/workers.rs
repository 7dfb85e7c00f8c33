//! Workers that are missing, late or killed, and runs that are cut short.

use crate::support::{BLOATED, Cluster, Held, MANY_ROUNDS, Session};

/// The points at which leader and worker each hold a unit of work.
const SHARED_POINTS: [&str; 5] = ["scan_page", "index", "btree_page", "reap_page", "index_cleanup"];

/// Interrupts a run at each shared point. The table must stay sound, and the session usable.
fn interrupt_everywhere(code: &str, interrupt: impl Fn(&Session, &Session, &Held)) {
    let cluster = Cluster::with(&["min_parallel_index_scan_size = 0"]);
    let (db, other) = (cluster.connect(), cluster.connect());
    for point in SHARED_POINTS {
        eprintln!("At {point}:");
        db.run(BLOATED);
        db.run(
            "CREATE INDEX wide ON t (pad, id); DELETE FROM t WHERE id % 3 = 1;
             CREATE INDEX ON t USING brin (id); CREATE INDEX ON t USING brin (k)",
        );
        db.run(&format!("SET vacuum_ext.split_btrees = {}", point == "btree_page"));
        let held = db.hold_both_at(point, "'t', workers => 1, strategy => 'complete'");
        interrupt(&other, &db, &held);
        assert_eq!(held.run.error().code, code);
        other.assert_nothing_left();
        db.assert_intact("t");
        db.run("RESET vacuum_ext.inject");
        db.vacuum("'t', workers => 1, strategy => 'complete'");
        assert_eq!((db.stored("t"), db.stubs("t"), db.entries("wide")), (3200, 0, 3200));
        db.run("DROP TABLE t");
    }
}

#[test]
fn a_cancel_in_any_step_leaves_a_sound_table_and_no_worker() {
    interrupt_everywhere("57014", |other, leader, _| other.cancel(leader));
}

#[test]
fn a_terminated_worker_in_any_step_fails_the_run() {
    interrupt_everywhere("57P01", |other, _, held| {
        other.run(&format!("SELECT pg_terminate_backend({})", held.workers.reached()));
    });
}

#[test]
fn a_terminated_leader_takes_its_workers_along() {
    let cluster = Cluster::start();
    let (db, other) = (cluster.connect(), cluster.connect());
    db.run(BLOATED);
    let held = db.hold_both_at("reap_page", "'t', workers => 2");
    other.run(&format!("SELECT pg_terminate_backend({}, 60000)", db.pid));
    held.run.error();
    other.assert_nothing_left();
    other.assert_sound("t");
}

#[test]
fn statement_timeout_ends_the_run() {
    let cluster = Cluster::start();
    let db = cluster.connect();
    db.run(BLOATED);
    let _never_released = db.pause_at("reap_page");
    db.run("SET statement_timeout = '300ms'");
    assert_eq!(db.spawn_vacuum("'t', workers => 2").error().code, "57014");
    let other = cluster.connect();
    other.assert_nothing_left();
    other.assert_sound("t");
}

#[test]
fn an_error_at_any_point_leaves_the_session_able_to_vacuum() {
    let cluster = Cluster::with(&["min_parallel_index_scan_size = 0"]);
    let db = cluster.connect();
    db.run(&format!("{BLOATED}; DELETE FROM t WHERE id > 8000"));
    for point in [
        "planned",
        "scan_page@100",
        "scan_done",
        "btree_page@5",
        "btree_finish",
        "indexes_done",
        "reap_page@100",
        "index_cleanup",
        "truncate",
        "relstats",
    ] {
        db.run(&format!("SET vacuum_ext.inject = '{point}=error'"));
        let error = db.spawn_vacuum("'t', workers => 2, strategy => 'complete'").error();
        assert!(error.message.starts_with("injected error"), "{error:?}");
        db.assert_nothing_left();
        db.assert_intact("t");
    }
    db.run("RESET vacuum_ext.inject");
    db.vacuum("'t', workers => 2");
    assert_eq!((db.pages("t"), db.stored("t")), (200, 5334));
    db.assert_sound("t");
}

#[test]
fn the_report_counts_the_workers_that_started() {
    for (slots, started) in [
        ("max_worker_processes = 0", 0),
        ("max_parallel_workers = 1", 1),
        ("max_parallel_maintenance_workers = 0", 3),
    ] {
        let cluster = Cluster::with(&[slots]);
        let db = cluster.connect();
        db.run(BLOATED);
        assert_eq!(db.vacuum("'t', workers => 3").int("workers"), started, "{slots}");
        assert_eq!((db.stored("t"), db.stubs("t")), (6400, 0));
        db.assert_sound("t");
    }
}

#[test]
fn a_run_whose_workers_get_no_slot_or_no_segment_does_the_work_itself() {
    let cluster = Cluster::with(&["max_parallel_workers = 1"]);
    let (db, rival) = (cluster.connect(), cluster.connect());
    db.run(&format!("{BLOATED}; CREATE TABLE other AS TABLE t"));
    let held = rival.hold_both_at("scan_page", "'other', workers => 1");
    assert_eq!(db.vacuum("'t', workers => 1").int("workers"), 0);
    assert_eq!(db.entries("t_k"), 6400);
    held.release().rows();

    db.run("DELETE FROM t WHERE id % 3 = 1");
    db.inject("no_segment=on");
    assert_eq!(db.vacuum("'t', workers => 1").int("workers"), 0);
    assert!(db.notices()[0].message.ends_with("runs without workers"));
    assert_eq!((db.entries("t_k"), db.stubs("t")), (3200, 0));
    db.assert_sound("t");
}

#[test]
fn no_worker_takes_an_index_whose_method_forbids_it() {
    // BRIN forbids a worker's bulk delete, and a B-tree a worker's cleanup after one.
    for (method, step) in [("brin", "index"), ("btree", "index_cleanup")] {
        let cluster = Cluster::start();
        let db = cluster.connect();
        db.run(&format!(
            "{BLOATED}; DROP INDEX t_k; ALTER TABLE t DROP CONSTRAINT t_pkey;
             CREATE INDEX ON t USING {method} (id); CREATE INDEX ON t USING {method} (k);
             DELETE FROM t WHERE id % 3 = 1"
        ));
        db.inject(&format!("worker/{step}=error"));
        let (worker, leader) =
            (db.pause_at("worker_start"), db.pause_at(&format!("leader/{step}")));
        // A worker may clean up the TOAST table's index, which gets no bulk delete.
        let run =
            db.spawn_vacuum("'t', workers => 1, strategy => 'complete', process_toast => false");
        leader.reached();
        worker.release();
        db.another().wait_until_idle(&db);
        leader.release();
        assert_eq!((run.row().int("workers"), db.stubs("t")), (1, 0));
        db.assert_sound("t");
    }
}

#[test]
fn a_late_worker_joins_the_step_that_is_under_way() {
    let cluster = Cluster::start();
    let db = cluster.connect();
    db.run(BLOATED);
    let [start, leader, worker] =
        ["worker_start", "leader/reap_page", "worker/reap_page"].map(|point| db.pause_at(point));
    let run = db.spawn_vacuum("'t', workers => 1");
    leader.reached();
    start.release();
    worker.reached();
    worker.release();
    leader.release();
    run.rows();
    assert_eq!((db.stored("t"), db.stubs("t")), (6400, 0));
    db.assert_sound("t");
}

#[test]
fn no_index_is_touched_until_the_whole_scan_is_done() {
    let cluster = Cluster::start();
    let (db, other) = (cluster.connect(), cluster.connect());
    db.run(BLOATED);
    let Held { run, leader, workers } = db.hold_both_at("scan_page", "'t', workers => 1");
    leader.release();
    other.wait_until_idle(&db);
    assert_eq!(other.entries("t_pkey"), 9600);
    workers.release();
    run.rows();
    assert_eq!(db.entries("t_pkey"), 6400);
}

#[test]
fn no_line_pointer_is_freed_until_every_index_is_done() {
    let cluster = Cluster::with(&["min_parallel_index_scan_size = 0"]);
    let (db, other) = (cluster.connect(), cluster.connect());
    db.run(&format!("{BLOATED}; SET vacuum_ext.split_btrees = off"));
    let Held { run, leader, workers } = db.hold_both_at("index", "'t', workers => 1");
    leader.release();
    other.wait_until_idle(&db);
    assert_eq!(other.stubs("t"), 3200);
    workers.release();
    run.rows();
    assert_eq!(db.stubs("t"), 0);
}

#[test]
fn the_dead_set_grows_or_without_shared_memory_there_are_more_rounds() {
    let mut original = Cluster::start();
    original.connect().run(MANY_ROUNDS);
    original.stop();
    for (inject, grows) in [("", true), ("no_shared_memory=on", false)] {
        let cluster = original.twin();
        let db = cluster.connect();
        db.run(&format!("SET vacuum_ext.inject = '{inject}'"));
        let report = db.vacuum("'t', workers => 1, maintenance_work_mem => '360kB'");
        assert_eq!(report.int("index_rounds") == 1, grows);
        assert_eq!(db.notices().iter().all(|n| !n.message.contains("shared memory")), grows);
        assert_eq!((db.stored("t"), db.stubs("t")), (22500, 0));
        db.assert_sound("t");
    }
}

#[test]
fn the_servers_throttle_holds_in_every_participant_and_ends_with_a_cancel() {
    let cluster = Cluster::start();
    let (db, other) = (cluster.connect(), cluster.connect());
    db.run(BLOATED);
    // If the throttle stayed on, cleaning a pending list this long would take minutes.
    db.run(
        "CREATE TABLE tagged (tags int[]);
         CREATE INDEX pending ON tagged USING gin (tags);
         INSERT INTO tagged SELECT ARRAY[i, -i] FROM generate_series(1, 5000) i;
         SET vacuum_cost_delay = 100; SET vacuum_cost_limit = 1",
    );
    let run = db.spawn_vacuum("'t', workers => 1");
    other.wait_until("SELECT count(*) = 2 FROM pg_stat_activity WHERE wait_event = 'VacuumDelay'");
    other.cancel(&db);
    assert_eq!(run.error().code, "57014");
    assert!(db.int("SELECT gin_clean_pending_list('pending')") > 10);
}

#[test]
fn pg_stat_progress_vacuum_follows_the_run() {
    let cluster = Cluster::start();
    let (db, other) = (cluster.connect(), cluster.connect());
    db.run(&format!("{BLOATED}; DELETE FROM t WHERE id > 8000"));
    let stops = [
        ("scan_page@0", "(t,\"scanning heap\",240,0,0)"),
        ("index", "(t,\"vacuuming indexes\",240,240,0)"),
        ("reap_page", "(t,\"vacuuming heap\",240,240,1)"),
        ("index_cleanup", "(t,\"cleaning up indexes\",240,240,1)"),
    ]
    .map(|(point, progress)| (db.pause_at(point), progress));
    let run = db.spawn_vacuum("'t', workers => 0");
    for (pause, progress) in stops {
        pause.reached();
        let seen = other.column(
            "SELECT (relid::regclass, phase, heap_blks_total, heap_blks_scanned, index_vacuum_count)
             FROM pg_stat_progress_vacuum",
        );
        assert_eq!(seen, [progress]);
        pause.release();
    }
    run.rows();
    db.assert_nothing_left();
}
