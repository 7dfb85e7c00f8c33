//! Truncation, `relfrozenxid`, statistics and `pg_class`.

use crate::support::{
    BLOATED, Cluster, Comparison, EMPTY_TAIL, Held, Likeness, MAJOR, Session, Twins,
};

fn with_empty_tail(settings: &[&str]) -> (Cluster, Session) {
    let cluster = Cluster::with(settings);
    let db = cluster.connect();
    db.run(&format!("{BLOATED}; {EMPTY_TAIL}"));
    (cluster, db)
}

#[test]
fn an_empty_tail_is_truncated() {
    Comparison::COMPLETE.after(&[BLOATED, EMPTY_TAIL], |db, report| {
        assert_eq!((db.pages("t"), report[0].int("pages_truncated")), (100, 140));
    });
    Comparison::COMPLETE.after(&[BLOATED, "DELETE FROM t"], |db, _| assert_eq!(db.pages("t"), 0));
}

#[test]
fn a_tail_of_frozen_pages_is_truncated_only_if_it_is_empty() {
    let (_cluster, db) = with_empty_tail(&[]);
    db.vacuum("'t', truncate => false, \"freeze\" => true");
    assert_eq!((db.pages("t"), db.map_bits("t")), (240, (240, 240)));
    db.vacuum("'t'");
    assert_eq!(db.pages("t"), 100);
    db.inject("truncate=error");
    assert_eq!(db.vacuum("'t'").int("pages_skipped_frozen"), 100);
    db.assert_sound("t");
}

#[test]
fn rows_that_arrive_before_the_truncation_survive_it() {
    // Before the scan, aborted rows fill the last page, and the others go beyond an empty tail.
    for (point, pages) in [("truncate", 101..=239), ("planned", 290..=400)] {
        let (cluster, db) = with_empty_tail(&[]);
        let writer = cluster.connect();
        let pause = db.pause_at(point);
        let run = db.spawn_vacuum("'t', workers => 2");
        pause.reached();
        writer.wait_until(
            "SELECT count(*) = 0 FROM pg_stat_activity WHERE backend_type = 'parallel worker'",
        );
        let insert = "INSERT INTO t SELECT -i, i, repeat('x', 164) FROM generate_series(1, 2000) i";
        writer.run(&format!("BEGIN; {insert} LIMIT 100; ROLLBACK; {insert}"));
        pause.release();
        run.rows();
        assert!(pages.contains(&db.pages("t")), "{} pages", db.pages("t"));
        assert_eq!(db.int("SELECT count(*) FROM t"), 2667 + 2000);
        db.assert_sound("t");
    }
}

#[test]
fn a_stub_in_the_tail_stops_the_truncation() {
    let (cluster, db) = with_empty_tail(&[]);
    db.run("CREATE EXTENSION pg_surgery");
    let pause = db.pause_at("truncate");
    let run = db.spawn_vacuum("'t'");
    pause.reached();
    let writer = cluster.connect();
    writer.run(
        "INSERT INTO t SELECT -i, i, repeat('x', 164) FROM generate_series(1, 3000) i;
         SELECT heap_force_kill('t', array_agg(ctid)) FROM t WHERE id < 0",
    );
    pause.release();
    run.rows();
    assert_eq!(db.stubs("t"), 3000);
    assert!(db.pages("t") < 240);
    db.assert_sound("t");
}

#[test]
fn truncation_never_queues_for_its_lock() {
    let (cluster, db) = with_empty_tail(&[]);
    let reader = cluster.connect();
    reader.run("BEGIN; LOCK t IN ACCESS SHARE MODE");
    assert_eq!(db.vacuum("'t'").text("outcome"), "done");
    assert_eq!((db.pages("t"), db.stored("t")), (240, 2667));
}

#[test]
fn truncation_lets_a_waiter_in_and_then_goes_on() {
    let (cluster, db) = with_empty_tail(&[]);
    let (reader, pause) = (cluster.connect(), db.pause_at("truncate_batch@208"));
    let run = db.spawn_vacuum("'t'");
    pause.reached();
    let size = reader.spawn("SELECT oracle.pages('t')");
    cluster.connect().wait_until(
        "SELECT now() - waitstart > '20 ms' FROM pg_locks WHERE relation = 't'::regclass AND NOT granted",
    );
    pause.release();
    assert_eq!(size.row().int("pages"), 208);
    assert_eq!((run.row().int("pages_truncated"), db.pages("t")), (140, 100));
    db.assert_sound("t");
}

#[test]
fn the_servers_settings_can_forbid_truncation() {
    let (setting, pages) = match MAJOR {
        ..=16 => ("old_snapshot_threshold = 60", 240),
        17 => ("", 100),
        _ => ("vacuum_truncate = off", 240),
    };
    let (_cluster, db) = with_empty_tail(&[setting]);
    db.vacuum("'t'");
    assert_eq!((db.pages("t"), db.stored("t")), (pages, 2667));
}

#[test]
fn a_standby_can_read_one_partition_while_the_next_is_scanned() {
    let (primary, db) = with_empty_tail(&[]);
    db.run(
        "CREATE TABLE parent (LIKE t) PARTITION BY RANGE (id);
         CREATE TABLE early PARTITION OF parent FOR VALUES FROM (-9999) TO (0);
         INSERT INTO early SELECT generate_series(-5000, -1); DELETE FROM early WHERE id > -5000;
         ALTER TABLE t RENAME TO old; CREATE TABLE t PARTITION OF parent DEFAULT;
         INSERT INTO t SELECT i, i, repeat('x', 164) FROM generate_series(1, 4000) i",
    );
    let standby = primary.stock_standby(&[]);
    let pause = db.pause_at("scan_page@90");
    let run = db.spawn_vacuum("'parent'");
    pause.reached();
    standby.catch_up(&primary);
    let reader = standby.connect();
    reader.run("BEGIN; LOCK early IN ACCESS SHARE MODE NOWAIT");
    assert_eq!(reader.stored("early"), 1);
    reader.run("COMMIT");
    pause.release();
    run.rows();
    standby.catch_up(&primary);
    reader.run("BEGIN; LOCK early IN ACCESS SHARE MODE NOWAIT");
    assert_eq!(reader.pages("early"), 1);
}

#[test]
fn a_standby_can_read_a_truncated_table_while_the_caller_lingers() {
    for call in ["CALL vacuum_ext.run('t')", "PERFORM vacuum_ext.vacuum('t')"] {
        let (primary, db) = with_empty_tail(&[]);
        let (standby, other) = (primary.stock_standby(&[]), primary.connect());
        other.run("SELECT pg_advisory_lock(1)");
        let run = db.spawn(&format!("DO $$ BEGIN {call}; PERFORM pg_advisory_lock(1); END $$"));
        other.wait_until_blocked(&db);
        standby.catch_up(&primary);
        let reader = standby.connect();
        reader.run("BEGIN; LOCK t IN ACCESS SHARE MODE NOWAIT");
        assert_eq!(reader.pages("t"), 100);
        other.run("SELECT pg_advisory_unlock(1)");
        run.rows();
        assert_eq!(other.class("t", "relpages"), "100");
    }
}

/// A table whose oldest XID is on its last pages only. Returns that XID.
pub fn oldest_xid_last(db: &Session) -> String {
    db.run("CREATE TABLE t (id int PRIMARY KEY, pad text)");
    db.burn_xids(5);
    let early = db.another();
    early.run("BEGIN");
    let xid = early.text("SELECT pg_current_xact_id()");
    db.run("INSERT INTO t SELECT i, repeat('x', 168) FROM generate_series(1, 9560) i");
    early.run("INSERT INTO t SELECT -i, repeat('x', 168) FROM generate_series(1, 40) i; COMMIT");
    assert_eq!(db.pages("t"), 240);
    xid
}

#[test]
fn relfrozenxid_is_the_oldest_xid_that_any_participant_saw() {
    let cluster = Cluster::without_page_images();
    let db = cluster.connect();
    let xid = oldest_xid_last(&db);
    let last = db.pause_at("worker/scan_page@239");
    let Held { run, leader, workers } = db.hold_both_at("scan_page", "'t', workers => 3");
    workers.release();
    last.reached();
    last.release();
    leader.release();
    run.rows();
    assert_eq!(db.class("t", "relfrozenxid"), xid);
}

#[test]
fn a_partial_run_leaves_relfrozenxid_and_the_statistics_alone() {
    let cluster = Cluster::start();
    let db = cluster.connect();
    oldest_xid_last(&db);
    db.run(
        "ANALYZE t; DELETE FROM t WHERE id BETWEEN 1 AND 4000; SELECT pg_stat_force_next_flush()",
    );
    let facts = "(relfrozenxid, relminmxid, reltuples, pg_stat_get_dead_tuples(oid),
                  pg_stat_get_ins_since_vacuum(oid), pg_stat_get_vacuum_count(oid))";
    let before = db.class("t", facts);
    for range in ["last_block => 49", "first_block => 1, last_block => 238"] {
        let report = db.vacuum(&format!("'t', \"freeze\" => true, workers => 1, {range}"));
        assert!(!report.is("relfrozenxid_advanced"));
        assert_eq!(db.class("t", facts), before);
    }
    assert_eq!(db.pages("t"), 240);
    db.assert_sound("t");
}

#[test]
fn skipping_unfrozen_pages_holds_relfrozenxid_until_a_run_is_aggressive() {
    let cluster = Cluster::without_page_images();
    cluster.connect().run(&format!("{BLOATED}; VACUUM t; DELETE FROM t WHERE id IN (1, 401)"));
    let twins = Twins::of(cluster);
    for (table_age, skipped) in [(1000, 238), (0, 0)] {
        let before = twins.ours.class("t", "relfrozenxid");
        for db in twins.both() {
            db.run(&format!(
                "SET vacuum_freeze_min_age = 0; SET vacuum_freeze_table_age = {table_age}"
            ));
        }
        twins.core.run("VACUUM (INDEX_CLEANUP on) t");
        let report = twins.ours.vacuum("'t', workers => 1, strategy => 'complete'");
        assert_eq!(report.int("pages_skipped_visible"), skipped);
        assert_eq!(twins.ours.class("t", "relfrozenxid") == before, skipped > 0);
        twins.assert_alike("t", Likeness::SkippedPages);
        twins.ours.assert_intact("t");
    }
}

#[test]
fn short_all_visible_runs_are_read_so_that_relfrozenxid_advances_as_with_core() {
    let mut cluster = Cluster::without_page_images();
    cluster.connect().run(&format!("{BLOATED}; VACUUM t; DELETE FROM t WHERE id % 1200 = 1"));
    cluster.stop();
    let comparison =
        Comparison { prelude: "SET vacuum_freeze_min_age = 0", ..Comparison::COMPLETE };
    comparison.of(&cluster, |db, _| assert_eq!(db.map_bits("t"), (240, 240)));
}

#[test]
fn a_concurrent_grant_and_our_statistics_both_last() {
    let (cluster, db) = with_empty_tail(&[]);
    let granter = cluster.connect();
    let pause = db.pause_at("relstats");
    let run = db.spawn_vacuum("'t', truncate => false");
    pause.reached();
    granter.run("BEGIN; GRANT SELECT ON t TO PUBLIC");
    pause.release();
    granter.wait_until_blocked(&db);
    granter.run("COMMIT");
    run.rows();
    let facts = "(reltuples, relallvisible, has_table_privilege('public', oid, 'SELECT'))";
    assert_eq!(db.class("t", facts), "(2667,240,t)");
}

#[test]
fn a_rollback_after_the_call_undoes_nothing_and_harms_nothing() {
    let twins = Twins::new(&format!("{BLOATED}; {EMPTY_TAIL}"));
    twins.core.core_vacuum("t");
    let error =
        twins.ours.error("SELECT 1 / lp_dead_left FROM vacuum_ext.vacuum('t', workers => 1)");
    assert_eq!(error.code, "22012");
    twins.assert_alike("t", Likeness::Exact);
    twins.ours.assert_sound("t");
}

#[test]
fn the_callers_transaction_clears_no_flag_of_pg_class() {
    let cluster = Cluster::start();
    let db = cluster.connect();
    db.run("CREATE TABLE t (id int); CREATE INDEX gone ON t (id); DROP INDEX gone");
    db.vacuum("'t'");
    assert_eq!(db.class("t", "relhasindex"), "t");
    db.run("CALL vacuum_ext.run('t')");
    assert_eq!(db.class("t", "relhasindex"), "f");
}

#[test]
fn freezing_every_table_advances_datfrozenxid() {
    let (_cluster, db) = with_empty_tail(&[]);
    db.burn_xids(1000);
    let age = "SELECT age(datfrozenxid) FROM pg_database WHERE datname = 'postgres'";
    assert!(db.int(age) > 1000);
    let tables = db.text("SELECT array_agg(oid) FROM pg_class WHERE relkind IN ('r', 'm')");
    db.run(&format!(
        "SELECT vacuum_ext.vacuum(oid, \"freeze\" => true) FROM unnest('{tables}'::oid[]) oid"
    ));
    assert!(db.int(age) < 1000);
}

#[test]
fn a_caller_that_lingers_does_not_hold_up_other_vacuums() {
    let (cluster, db) = with_empty_tail(&[]);
    let other = cluster.connect();
    other.run("CREATE TABLE other (id int); SELECT pg_advisory_lock(1)");
    let run = db.spawn("SELECT pg_advisory_lock(1) FROM vacuum_ext.vacuum('t')");
    other.wait_until_blocked(&db);
    assert_eq!(other.int("SELECT count(*) FROM pg_locks WHERE locktype = 'frozenid'"), 0);
    other.run("VACUUM other; SELECT pg_advisory_unlock(1)");
    run.rows();
}

#[test]
fn the_report_counts_the_stubs_that_it_freed_and_the_index_pages_that_it_read() {
    let cluster = Cluster::start();
    let db = cluster.connect();
    db.run(
        "CREATE TABLE bare AS SELECT i FROM generate_series(1, 9000) i;
         CREATE TABLE t AS TABLE bare; CREATE INDEX keys ON t (i); CREATE INDEX ON t USING brin (i)",
    );
    for table in ["bare", "t"] {
        db.run(&format!("DELETE FROM {table} WHERE i % 3 = 0; SELECT count(*) FROM {table}"));
        assert!(db.stubs(table) > 2900);
        db.run(&format!("CALL vacuum_ext.run('{table}')"));
        let run =
            db.row(&format!("SELECT * FROM vacuum_ext.history WHERE relation = 'public.{table}'"));
        assert_eq!((run.int("lp_dead_freed"), db.stubs(table)), (3000, 0));
        assert_eq!(run.int("index_pages_read"), if table == "t" { db.pages("keys") } else { 0 });
    }
}
