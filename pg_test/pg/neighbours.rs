//! What else happens on a server while we vacuum.

use crate::support::{BLOATED, Cluster, Comparison, EMPTY_TAIL, MAJOR, Session, skip, wait_for};

const PARALLEL: &str = "'t', workers => 2, strategy => 'complete'";

fn bloat_again(db: &Session) {
    db.run("UPDATE t SET k = k + 1 WHERE id % 10 = 1");
}

/// The workers start after the neighbour has queued, and must not line up behind it.
#[test]
fn a_command_that_queues_behind_us_runs_when_we_are_done() {
    let cluster = Cluster::with(&["min_parallel_index_scan_size = 0"]);
    let neighbour = cluster.connect();
    neighbour.run(BLOATED);
    neighbour.run("SET allow_in_place_tablespaces = on; CREATE TABLESPACE elsewhere LOCATION ''");
    for command in [
        "VACUUM t",
        "CREATE INDEX CONCURRENTLY t_pad ON t (pad)",
        "REINDEX INDEX t_k",
        "REINDEX TABLE CONCURRENTLY t",
        "ALTER INDEX t_k SET TABLESPACE elsewhere",
        "DROP INDEX CONCURRENTLY t_pad",
        "VACUUM FULL t",
    ] {
        let db = cluster.connect();
        bloat_again(&db);
        let [planned, started] = ["planned", "worker_start"].map(|point| db.pause_at(point));
        let scanning = db.pause_at("leader/scan_done");
        let run = db.spawn(&format!("CALL vacuum_ext.run({PARALLEL})"));
        planned.reached();
        let queued = neighbour.spawn(command);
        cluster.connect().wait_until_blocked(&neighbour);
        planned.release();
        started.reached_by(2);
        started.release();
        scanning.release();
        run.rows();
        queued.rows();
        assert_eq!((db.stored("t"), db.stubs("t")), (6400, 0), "{command}");
        db.assert_intact("t");
    }
    neighbour.assert_sound("t");
}

#[test]
fn an_index_that_is_built_while_we_wait_is_vacuumed_too() {
    let cluster = Cluster::start();
    let [db, builder, writer] = [(); 3].map(|()| cluster.connect());
    db.run(BLOATED);
    for command in ["CREATE INDEX CONCURRENTLY t_id ON t (id)", "REINDEX INDEX CONCURRENTLY t_id"] {
        // The snapshot holds the build in its last phase, when the index takes entries.
        let snapshot = db.old_snapshot();
        let build = builder.spawn(command);
        db.wait_until_blocked(&builder);
        bloat_again(&writer);
        let run = db.spawn(&format!("CALL vacuum_ext.run({PARALLEL})"));
        writer.wait_until_blocked(&db);
        snapshot.run("COMMIT");
        build.rows();
        run.rows();
        assert_eq!(db.entries("t_id"), db.stored("t"), "{command}");
        db.assert_intact("t");
    }
    db.assert_sound("t");
}

#[test]
fn a_concurrent_build_on_another_table_does_not_wait_for_run() {
    let cluster = Cluster::start();
    let db = cluster.connect();
    db.run(&format!("{BLOATED}; CREATE TABLE other (id int)"));
    let pause = db.pause_at("scan_page");
    let run = db.spawn(&format!("CALL vacuum_ext.run({PARALLEL})"));
    pause.reached_by(3);
    cluster.connect().run("CREATE INDEX CONCURRENTLY ON other (id)");
    pause.release();
    run.rows();
    assert_eq!(db.stored("t"), 6400);
}

#[test]
fn autovacuum_gives_way_to_us_and_passes_a_table_that_we_hold() {
    let cluster = Cluster::with(&[
        "autovacuum = on",
        "autovacuum_naptime = 1s",
        "deadlock_timeout = 20ms",
        "log_autovacuum_min_duration = 0",
    ]);
    let [db, watcher] = [(); 2].map(|()| cluster.connect());
    db.run(&format!(
        "BEGIN; {BLOATED};
         ALTER TABLE t SET (autovacuum_vacuum_cost_delay = 100, autovacuum_vacuum_cost_limit = 1);
         COMMIT; SELECT pg_stat_force_next_flush()"
    ));
    db.wait_until("SELECT true FROM pg_stat_progress_vacuum WHERE relid = 't'::regclass");
    let pause = db.pause_at("indexes_done");
    let run = db.spawn_vacuum(PARALLEL);
    pause.reached();
    assert!(cluster.log().contains("canceling autovacuum task"));
    wait_for("autovacuum to come back", || {
        cluster.log().contains("skipping vacuum of \"t\"").then_some(())
    });
    pause.release();
    assert_eq!(run.row().text("outcome"), "done");
    watcher.run("ALTER TABLE t SET (autovacuum_enabled = off)");
    assert_eq!((db.stored("t"), db.stubs("t")), (6400, 0));
    db.assert_sound("t");
}

#[test]
fn partitions_may_be_detached_and_dropped_during_a_run() {
    for call in ["SELECT vacuum_ext.vacuum", "CALL vacuum_ext.run"] {
        let cluster = Cluster::start();
        let [db, admin] = [(); 2].map(|()| cluster.connect());
        db.run("CREATE TABLE t (id int PRIMARY KEY) PARTITION BY RANGE (id)");
        for part in 0..4 {
            db.run(&format!(
                "CREATE TABLE t{part} PARTITION OF t FOR VALUES FROM ({part}000) TO ({part}999);
                 INSERT INTO t SELECT generate_series({part}001, {part}900)"
            ));
        }
        db.run("DELETE FROM t WHERE id % 3 = 0");
        let pause = db.pause_at("indexes_done");
        let run = db.spawn(&format!("{call}('t', workers => 1, strategy => 'complete')"));
        pause.reached();
        admin.run("ALTER TABLE t DETACH PARTITION t1 CONCURRENTLY; DROP TABLE t2");
        let detach = admin.spawn("ALTER TABLE t DETACH PARTITION t0");
        cluster.connect().wait_until_blocked(&admin);
        pause.release();
        run.rows();
        detach.rows();
        assert_eq!((db.stored("t0"), db.stored("t3")), (600, 600), "{call}");
        assert_eq!(db.int("SELECT count(*) FROM t1"), 600);
        for table in ["t0", "t1", "t"] {
            db.assert_sound(table);
        }
    }
}

#[test]
fn logical_decoding_keeps_the_catalog_rows_that_it_needs() {
    let cluster = Cluster::with(&["wal_level = logical"]);
    let db = cluster.connect();
    db.run(
        "CREATE TABLE t (id int PRIMARY KEY, old text);
         CREATE TABLE lookup (id int) WITH (user_catalog_table); INSERT INTO lookup VALUES (1);
         SELECT pg_create_logical_replication_slot('slot', 'test_decoding');
         INSERT INTO t VALUES (1, 'a'); ALTER TABLE t RENAME old TO new;
         INSERT INTO t VALUES (2, 'b'); DELETE FROM t; DELETE FROM lookup",
    );
    for table in ["t", "lookup", "pg_attribute", "pg_class"] {
        db.run(&format!("CALL vacuum_ext.run('{table}', workers => 2, \"freeze\" => true)"));
    }
    assert_eq!((db.stored("t"), db.stored("lookup")), (0, 1));
    let changes = cluster.connect().column(
        "SELECT data FROM pg_logical_slot_get_changes('slot', NULL, NULL)
         WHERE data LIKE 'table public.t:%'",
    );
    let expected = [
        "INSERT: id[integer]:1 old[text]:'a'",
        "INSERT: id[integer]:2 new[text]:'b'",
        "DELETE: id[integer]:1",
        "DELETE: id[integer]:2",
    ];
    assert_eq!(changes, expected.map(|change| format!("table public.t: {change}")));
}

#[test]
fn a_standbys_logical_slot_conflicts_with_pruning_a_catalog_table() {
    if MAJOR < 16 {
        return skip("a standby of this version has no logical slots");
    }
    let primary = Cluster::with(&["wal_level = logical"]);
    let db = primary.connect();
    db.run(
        "CREATE TABLE plain AS SELECT 1 id; CREATE INDEX ON plain (id);
         CREATE TABLE catalog WITH (user_catalog_table) AS SELECT 1 id; CREATE INDEX ON catalog (id)",
    );
    let standby = primary.stock_standby(&[]);
    standby.catch_up(&primary);
    let (creator, replica) = (standby.connect(), standby.connect());
    let slot = creator.spawn("SELECT pg_create_logical_replication_slot('s', 'pgoutput')");
    wait_for("the slot", || {
        db.run("SELECT pg_log_standby_snapshot(); SELECT pg_switch_wal()");
        let ready = "SELECT FROM pg_replication_slots WHERE confirmed_flush_lsn IS NOT NULL";
        replica.rows(ready).pop()
    });
    slot.rows();
    for (table, conflicts) in [("plain", false), ("catalog", true)] {
        // The stub keeps the map bit away, whose record would conflict as well.
        db.run(&format!("DELETE FROM {table}"));
        db.vacuum(&format!("'{table}', strategy => 'heap_only'"));
        standby.catch_up(&primary);
        assert_eq!(replica.is("SELECT conflicting FROM pg_replication_slots"), conflicts);
    }
}

#[test]
fn write_skew_is_still_found_after_we_delete_the_leaves_that_were_read() {
    let cluster = Cluster::with(&[
        "min_parallel_index_scan_size = 0",
        "default_transaction_isolation = serializable",
        "enable_seqscan = off",
    ]);
    let [db, first, second] = [(); 3].map(|()| cluster.connect());
    db.run(BLOATED);
    db.run("DELETE FROM t WHERE id BETWEEN 2000 AND 8000");
    first.run("BEGIN; SELECT FROM t WHERE id = 3000");
    second.run("BEGIN; SELECT FROM t WHERE id = 6000");
    db.vacuum(PARALLEL);
    let locked_and_deleted = "
        SELECT count(*) FROM pg_locks JOIN oracle.btree_pages('t_pkey') ON block = page
        WHERE relation = 't_pkey'::regclass AND mode = 'SIReadLock' AND type = 'd'";
    assert!(db.int(locked_and_deleted) >= 2);
    first.run("INSERT INTO t VALUES (6000)");
    second.run("INSERT INTO t VALUES (3000)");
    first.run("COMMIT");
    assert_eq!(second.error("COMMIT").code, "40001");
    db.assert_sound("t");
}

/// A primary with table `t`, and a snapshot on its standby from before half the rows went.
fn standby_reader(setting: &str) -> (Cluster, Cluster, Session) {
    let primary = Cluster::start();
    let db = primary.connect();
    db.run(&format!("{BLOATED}; VACUUM t"));
    let standby = primary.stock_standby(&[setting, "wal_receiver_status_interval = 1s"]);
    standby.catch_up(&primary);
    let reader = standby.connect().old_snapshot();
    db.run("DELETE FROM t WHERE id % 3 = 1");
    (primary, standby, reader)
}

#[test]
fn with_feedback_a_standbys_snapshot_keeps_its_rows() {
    let (primary, standby, reader) = standby_reader("hot_standby_feedback = on");
    let db = primary.connect();
    db.wait_until("SELECT backend_xmin IS NOT NULL FROM pg_stat_replication");
    db.vacuum(&format!("{PARALLEL}, \"freeze\" => true"));
    standby.catch_up(&primary);
    assert_eq!(db.stored("t"), 6400);
    assert_eq!(reader.int("SELECT count(*) FROM t"), 6400);
    reader.run("COMMIT");
    db.wait_until("SELECT age(backend_xmin) <= 0 FROM pg_stat_replication");
    db.vacuum(PARALLEL);
    assert_eq!(db.stored("t"), 3200);
}

#[test]
fn without_feedback_replay_waits_for_a_standbys_snapshot() {
    let (primary, standby, reader) = standby_reader("max_standby_streaming_delay = -1");
    let db = primary.connect();
    db.vacuum(PARALLEL);
    db.flush_wal();
    assert_eq!(db.stored("t"), 3200);
    let replica = standby.connect();
    replica.wait_until(
        "SELECT true FROM pg_stat_activity WHERE backend_type = 'startup'
         AND (wait_event_type = 'Lock' OR wait_event = 'RecoveryConflictSnapshot')",
    );
    assert_eq!(reader.int("SELECT count(*) FROM t"), 6400);
    reader.run("COMMIT");
    standby.catch_up(&primary);
    assert_eq!(replica.stored("t"), 3200);
    replica.assert_intact("t");
}

#[test]
fn minimal_wal_recovers_a_vacuum_of_a_table_that_was_never_logged() {
    let mut cluster = Cluster::with(&[
        "wal_level = minimal",
        "max_wal_senders = 0",
        "wal_skip_threshold = 0",
        "min_parallel_index_scan_size = 0",
    ]);
    let db = cluster.connect();
    db.run(&format!("BEGIN; {BLOATED}; {EMPTY_TAIL}; COMMIT"));
    db.hold_both_at("scan_page", PARALLEL).release().rows();
    db.flush_wal();
    cluster.crash();
    let db = cluster.connect();
    assert_eq!((db.stored("t"), db.stubs("t"), db.pages("t")), (2667, 0, 100));
    assert_eq!(db.map_bits("t").0, 100);
    db.assert_sound("t");
}

fn index_ends_as_with_core(method: &str) {
    let index = format!("CREATE EXTENSION {method}; CREATE INDEX t_other ON t USING {method} (k)");
    // The index must have entries to lose, so rows go after it is built.
    Comparison::COMPLETE.after(&[BLOATED, &index, "DELETE FROM t WHERE id % 3 = 1"], |db, _| {
        db.run(
            "DROP INDEX t_k; SET enable_seqscan = off;
             INSERT INTO t SELECT -i, -1, rpad('', 164) FROM generate_series(1, 6400) i",
        );
        assert_eq!(db.int("SELECT count(*) FROM t WHERE k = 7"), 32);
    });
}

#[test]
fn a_bloom_index_ends_as_with_core() {
    index_ends_as_with_core("bloom");
}

#[test]
#[cfg_attr(not(has_rum), ignore = "this server has no RUM")]
fn a_rum_index_ends_as_with_core() {
    index_ends_as_with_core("rum");
}
