//! `pressure`, against what core's vacuum then does.

use super::call;
use crate::support::{Cluster, Session};

const TABLE: &str = "
    CREATE TABLE t (id int PRIMARY KEY, k int, n int) WITH (fillfactor = 40);
    INSERT INTO t SELECT i, i, 0 FROM generate_series(1, 6000) i;
    CREATE INDEX ON t (k); VACUUM t";

/// Returns the number of stubs.
#[track_caller]
fn assert_predicts_pruning(db: &Session) -> i64 {
    let (stubs, stored) = (db.stubs("t"), db.stored("t"));
    let told = db.row(&call("pressure", "'t', sample_pages => NULL"));
    assert_eq!(told.int("pages_sampled"), db.pages("t") - db.map_bits("t").0);
    db.run("VACUUM (INDEX_CLEANUP off, TRUNCATE off) t");
    let left = db.row(
        "SELECT coalesce(sum(n), 0) AS stubs, count(*) AS pages, coalesce(max(n), 0) AS most
         FROM (SELECT count(*) n FROM oracle.items('t') WHERE lp_flags = 3 GROUP BY block) pages",
    );
    assert!(told.is("exact"));
    for (column, truth) in [
        ("lp_dead", stubs),
        ("tuples_removable", stored - db.stored("t")),
        ("lp_dead_after_prune", left.int("stubs")),
        ("lp_dead_after_prune_low", left.int("stubs")),
        ("lp_dead_after_prune_high", left.int("stubs")),
        ("pages_with_lp_dead", left.int("pages")),
        ("max_lp_dead_per_page", left.int("most")),
    ] {
        assert_eq!(told.int(column), truth, "{column}");
    }
    left.int("stubs")
}

#[test]
fn an_exact_reading_equals_the_stubs_that_core_leaves() {
    let cluster = Cluster::start();
    let db = cluster.connect();
    let hot = "UPDATE t SET n = n + 1 WHERE id % 3 = 0";
    for (work, stubs) in [
        ("DELETE FROM t WHERE id % 3 = 0".into(), 2000),
        ("UPDATE t SET k = -k WHERE id % 3 = 0".into(), 2000),
        (format!("{hot}; {hot}; {hot}"), 0),
        (format!("{hot}; {hot}; DELETE FROM t WHERE id % 6 = 0"), 1000),
        (format!("{hot}; VACUUM t; {hot}; UPDATE t SET k = -k WHERE id % 6 = 0"), 1000),
        ("BEGIN; INSERT INTO t SELECT generate_series(-500, -1); ROLLBACK".into(), 500),
        (format!("BEGIN; {hot}; {hot}; DELETE FROM t; ROLLBACK; {hot}"), 0),
        ("BEGIN; UPDATE t SET k = -k WHERE id % 3 = 0; ROLLBACK".into(), 2000),
        (format!("BEGIN; INSERT INTO t VALUES (-3, 0, 0); {hot}; ROLLBACK"), 1),
        (
            "DELETE FROM t WHERE id % 2 = 0; VACUUM (INDEX_CLEANUP off) t; DELETE FROM t".into(),
            6000,
        ),
    ] {
        db.run(&format!("{TABLE}; {work}"));
        assert_eq!(assert_predicts_pruning(&db), stubs, "{work}");
        db.run("DROP TABLE t");
    }
}

#[test]
fn rows_that_a_snapshot_needs_are_not_counted_as_removable() {
    let cluster = Cluster::start();
    let db = cluster.connect();
    db.run(TABLE);
    db.run("UPDATE t SET n = 1 WHERE id % 2 = 0; DELETE FROM t WHERE id % 10 = 0");
    let (_holder, writer) = (db.old_snapshot(), db.another());
    db.run("DELETE FROM t WHERE id % 10 IN (1, 2)");
    writer.run("BEGIN; UPDATE t SET n = 2 WHERE id % 10 = 3");
    let told = db.row(&call("pressure", "'t'"));
    assert_eq!((told.int("tuples_live"), told.int("tuples_recently_dead")), (4200, 1200));
    assert_eq!(assert_predicts_pruning(&db), 600);
}

/// 6,000 pages of eight rows, none of them all-visible.
const SAMPLED: &str = "
    CREATE UNLOGGED TABLE t (id int, pad text) WITH (fillfactor = 10);
    INSERT INTO t SELECT i, rpad('', 64) FROM generate_series(0, 47999) i";

/// Of 100 seeded trials, how many cover the truth, and the widest interval in percent of it.
fn trials(db: &Session, deleted: &str) -> (i64, i64) {
    db.run(SAMPLED);
    let truth = db.int(&format!(
        "WITH d AS (DELETE FROM t WHERE {deleted} RETURNING 1) SELECT count(*) FROM d"
    ));
    let row = db.row(&format!(
        "SELECT count(*) FILTER (WHERE {truth} BETWEEN low AND high) AS covered,
                max(high - low) * 100 / {truth} AS width, bool_and(NOT exact AND low < high) AS unsure
         FROM generate_series(1, 100) seed, LATERAL (
             SELECT exact, lp_dead_after_prune_low AS low, lp_dead_after_prune_high AS high
             FROM vacuum_ext.pressure('t', sample_pages => 1000, seed => seed)
             WHERE relation = 't'::regclass AND pages_sampled = 1000) trial"
    ));
    assert!(row.is("unsure"));
    db.run("DROP TABLE t");
    (row.int("covered"), row.int("width"))
}

#[test]
fn the_interval_covers_the_truth_on_even_clustered_and_rare_bloat() {
    let cluster = Cluster::with(&["shared_buffers = 64MB"]);
    let db = cluster.connect();
    for deleted in [
        "hashint4(id) % 5 = 0",
        "hashint4(id / 8) % 3 = 0 AND hashint4(id) % 2 = 0",
        "id >= 31990",
        "id / 200 % 3 = 0",
    ] {
        let (covered, width) = trials(&db, deleted);
        assert!(covered >= 92 && width < 30, "{deleted}: {covered} covered, {width}% wide");
    }
    let (covered, width) = trials(&db, "id / 8 IN (100, 2500, 5001)");
    assert!(covered >= 92 && width > 100, "{covered} covered, {width}% wide");
}

#[test]
fn a_sample_reads_only_its_own_pages_through_a_ring_and_repeats_with_its_seed() {
    let mut cluster = Cluster::start();
    cluster.connect().run(&format!("{SAMPLED}; VACUUM t; DELETE FROM t WHERE id % 17 = 0"));
    cluster.restart();
    let db = cluster.connect();
    db.run("CREATE EXTENSION pg_buffercache; SELECT pg_stat_reset()");
    let sample =
        |seed| db.row(&call("pressure", &format!("'t', sample_pages => 1000, seed => {seed}")));
    let first = sample(1);
    db.run("SELECT pg_stat_force_next_flush()");
    let touched = db.int("SELECT pg_stat_get_blocks_fetched('t'::regclass)");
    assert!((1000..1005).contains(&touched), "{touched}");
    let cached =
        db.int("SELECT count(*) FROM pg_buffercache WHERE relfilenode = pg_relation_filenode('t')");
    assert!(cached < 300, "{cached}");
    assert_eq!(sample(1), first);
    assert_eq!(first.int("lp_dead_after_prune"), 2824);
}

#[test]
fn capacity_follows_row_width_and_fillfactor() {
    let cluster = Cluster::start();
    let db = cluster.connect();
    let capacity = |fillfactor: u32| {
        db.run(&format!(
            "DROP TABLE IF EXISTS accounts;
             CREATE TABLE accounts (aid int, bid int, abalance int, filler char(84))
             WITH (fillfactor = {fillfactor});
             INSERT INTO accounts SELECT i, 1, 0, '' FROM generate_series(1, 1000) i"
        ));
        db.row(&call("pressure", "'accounts'")).int("lp_dead_capacity")
    };
    assert_eq!([100, 90, 50].map(capacity), [29, 124, 261]);
}
