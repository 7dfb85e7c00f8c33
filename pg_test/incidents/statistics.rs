//! What the planner and autovacuum are told.

use super::{MAINTAIN, start};
use crate::support::{BLOATED, Session};

fn analyses(db: &Session, table: &str) -> i64 {
    db.int(&format!("SELECT pg_stat_get_analyze_count('{table}'::regclass)"))
}

#[test]
fn changes_are_found_after_a_crash_has_lost_their_count() {
    for (change, vacuum) in [
        ("INSERT INTO t SELECT i, 'new' FROM generate_series(1, 40000) i", "SELECT"),
        ("INSERT INTO t SELECT i, 'new' FROM generate_series(1, 40000) i", "VACUUM t"),
        ("UPDATE t SET kind = 'new' WHERE id % 4 = 0", "VACUUM t"),
    ] {
        let (mut cluster, db) = start(
            "CREATE TABLE t AS SELECT i AS id, 'old' AS kind FROM generate_series(1, 20000) i;
             CREATE TABLE quiet AS TABLE t; VACUUM ANALYZE",
        );
        db.run(&format!("{change}; {vacuum}"));
        db.flush_wal();
        cluster.crash();
        let db = cluster.connect();
        db.run("CALL vacuum_ext.maintain(tables => '{t, quiet}')");
        db.assert_estimated("SELECT * FROM t WHERE kind = 'new'");
        assert_eq!(analyses(&db, "quiet"), 0);
    }
}

#[test]
fn deletions_that_were_vacuumed_before_a_crash_are_found() {
    let (mut cluster, db) = start(
        "CREATE TABLE t AS SELECT i % 10 AS kind FROM generate_series(1, 20000) i; ANALYZE t;
         DELETE FROM t WHERE kind > 0; VACUUM t; CHECKPOINT",
    );
    drop(db);
    cluster.crash();
    let db = cluster.connect();
    db.run(MAINTAIN);
    db.assert_estimated("SELECT * FROM t WHERE kind = 0");
}

#[test]
fn a_days_rows_are_estimated_unless_the_table_has_a_threshold_of_its_own() {
    let (_cluster, db) = start(
        "CREATE TABLE t AS SELECT i / 1000 AS day FROM generate_series(0, 24999) i;
         CREATE TABLE own WITH (autovacuum_analyze_scale_factor = 0.2) AS TABLE t",
    );
    db.run("VACUUM ANALYZE");
    for table in ["t", "own"] {
        db.run(&format!("INSERT INTO {table} SELECT 25 FROM generate_series(1, 1000)"));
    }
    db.run("CALL vacuum_ext.maintain(tables => '{t, own}')");
    db.assert_estimated("SELECT * FROM t WHERE day = 25");
    assert_eq!(analyses(&db, "own"), 1);
}

#[test]
fn a_parent_is_analyzed_when_enough_has_changed_beneath_it() {
    for (parent, child) in [
        ("PARTITION BY RANGE (id)", "PARTITION OF t FOR VALUES FROM (:n0000) TO (:n9999)"),
        ("", "() INHERITS (t)"),
    ] {
        let (_cluster, db) = start(&format!("CREATE TABLE t (id int, k int) {parent}"));
        let load = |n: u32| {
            db.run(&format!(
                "CREATE TABLE t{n} {};
                 INSERT INTO t{n} SELECT i, i FROM generate_series({n}0000, {n}4999) i",
                child.replace(":n", &n.to_string())
            ));
        };
        let distinct = || {
            db.run(MAINTAIN);
            let row = db.row(
                "SELECT n_distinct::int, xmin FROM pg_stats, pg_statistic WHERE inherited AND stainherit
                 AND (tablename, attname, starelid, staattnum) = ('t', 'k', 't'::regclass, 2)",
            );
            (row.int("n_distinct"), row.int("xmin"))
        };
        (1..=4).for_each(load);
        let loaded = distinct();
        db.assert_estimated("SELECT * FROM t a JOIN t b USING (k)");
        db.run("UPDATE t SET k = 0 WHERE id % 100 = 0");
        assert_eq!(distinct(), loaded, "a hundredth is not enough");
        // Autovacuum gets to the children first, and their counts of changes start again.
        db.run("UPDATE t SET k = id % 10; VACUUM ANALYZE t1, t2, t3, t4");
        assert_eq!(distinct().0, 10);
        db.assert_estimated("SELECT k FROM t GROUP BY k");
        db.run("DELETE FROM t WHERE k > 2");
        assert_eq!(distinct().0, 3);
    }
}

#[test]
fn a_parent_is_not_analyzed_again_for_rows_that_are_elsewhere() {
    let (_cluster, db) = start(
        "CREATE EXTENSION file_fdw; CREATE SERVER files FOREIGN DATA WRAPPER file_fdw;
         CREATE TABLE t (k int) PARTITION BY LIST (k); CREATE TABLE near PARTITION OF t FOR VALUES IN (0);
         CREATE FOREIGN TABLE far PARTITION OF t DEFAULT SERVER files OPTIONS (program 'seq 5000');
         INSERT INTO t SELECT 0 FROM generate_series(1, 1000)",
    );
    db.run(&[MAINTAIN; 3].join(";"));
    assert_eq!(analyses(&db, "t"), 1);
}

#[test]
fn a_parent_does_not_wait_for_a_table_that_takes_every_window() {
    let (_cluster, db) = start(&format!(
        "{BLOATED}; CREATE TABLE parent (k int) PARTITION BY LIST (k);
         CREATE TABLE part PARTITION OF parent DEFAULT; INSERT INTO part VALUES (1); VACUUM ANALYZE part"
    ));
    let _never_released = db.pause_at("index");
    db.run("CALL vacuum_ext.maintain('2 s', '{t, parent}')");
    assert_eq!(analyses(&db, "parent"), 1);
}

#[test]
fn a_parent_is_analyzed_when_a_partition_has_gone() {
    let (_cluster, db) = start(
        "CREATE TABLE t (k int) PARTITION BY RANGE (k);
         CREATE TABLE old PARTITION OF t FOR VALUES FROM (0) TO (50); CREATE TABLE new PARTITION OF t DEFAULT;
         INSERT INTO t SELECT i % 100 FROM generate_series(1, 10000) i; VACUUM ANALYZE t; DROP TABLE old",
    );
    db.run(MAINTAIN);
    db.assert_estimated("SELECT k FROM t GROUP BY k");
}

/// Analyzed at 2,000 rows, grown to 200,000, and its last tenth deleted.
const GROWN: &str = "
    CREATE TABLE t (id int, pad char(100)); INSERT INTO t SELECT i, '' FROM generate_series(1, 2000) i;
    ANALYZE t; INSERT INTO t SELECT i, '' FROM generate_series(2001, 200000) i;
    DELETE FROM t WHERE id > 180000";

#[test]
fn pages_and_rows_describe_the_same_table_after_a_partial_run_that_truncates() {
    let counted_when_half_empty = "DELETE FROM t WHERE id > 100000; VACUUM (TRUNCATE off) t";
    for before in ["SELECT", counted_when_half_empty] {
        let (_cluster, db) = start(&format!("{GROWN}; {before}"));
        assert!(db.vacuum("'t', first_block => 1500").int("pages_truncated") > 0);
        db.assert_estimated("TABLE t");
    }
}

#[test]
fn the_rows_are_counted_though_earlier_runs_have_marked_the_pages() {
    let run = "CALL vacuum_ext.run('t', workers => 0)";
    let cut_short: [&dyn Fn(&Session); 3] =
        [&|db| db.cancel_at("scan_page@3000", run), &|db| db.cancel_at("relstats", run), &|db| {
            db.run("CALL vacuum_ext.run('t', last_block => 3000)")
        }];
    for earlier in cut_short {
        let (_cluster, db) = start(&format!("{GROWN}; DELETE FROM t WHERE id % 4 > 0"));
        earlier(&db);
        db.run(run);
        db.assert_estimated("TABLE t");
    }
}

#[test]
fn a_pass_in_two_windows_counts_the_rows_and_the_dead_ones_that_it_did_not_see() {
    let (_cluster, db) = start(&format!("{BLOATED}; ANALYZE t; DELETE FROM t WHERE id % 3 = 1"));
    let job = "CALL vacuum_ext.maintain('1 h', '{t}', and_analyze => false)";
    db.inject("tiny_dead_set=on");
    db.run_late_at("scan_page@100", job);
    // The snapshot keeps the job from removing them when it comes back to the table's start.
    let _snapshot = db.old_snapshot();
    db.run("DELETE FROM t WHERE id <= 1200");
    db.flush_statistics();
    db.run(&job.replace("'1 h'", "NULL"));
    assert_eq!(db.stored("t"), 3200);
    assert_eq!(db.class("t", "(reltuples, pg_stat_get_dead_tuples(oid))"), "(2800,400)");
}
