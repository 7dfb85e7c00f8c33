//! Kinds of relation, their storage parameters, and the arguments that mirror `VACUUM`'s options.

use crate::support::{BLOATED, Cluster, Comparison, EMPTY_TAIL, Likeness, Row, Twins};

const TOASTED: &str = "
    CREATE TABLE t (id int PRIMARY KEY, body text);
    ALTER TABLE t ALTER body SET STORAGE external;
    INSERT INTO t SELECT i, repeat(md5(i::text), 200) FROM generate_series(1, 200) i;
    DELETE FROM t WHERE id % 2 = 0 OR id > 150";

const PARTITIONED: &str = "
    CREATE TABLE t (id int PRIMARY KEY, k int) PARTITION BY RANGE (id);
    CREATE TABLE a PARTITION OF t FOR VALUES FROM (0) TO (2000);
    CREATE TABLE middle PARTITION OF t FOR VALUES FROM (2000) TO (9000) PARTITION BY RANGE (id);
    CREATE TABLE b PARTITION OF middle FOR VALUES FROM (2000) TO (5000);
    CREATE TABLE c PARTITION OF middle DEFAULT;
    INSERT INTO t SELECT i, i FROM generate_series(1, 4999) i;
    DELETE FROM t WHERE id % 3 = 0 OR id % 2000 > 1000";

fn relations(report: &[Row]) -> Vec<&str> {
    report.iter().map(|row| row.text("relation")).collect()
}

#[test]
fn a_toast_table_gets_its_own_row() {
    Comparison::SMALL.after(&[TOASTED], |db, report| {
        let toast = db.class("t", "reltoastrelid::regclass");
        assert_eq!(relations(report), ["t", &toast]);
        assert_eq!((report[0].get("parent"), report[1].get("parent")), (None, Some("t")));
        assert_eq!(db.stored(&toast), 75 * 4);
    });
}

#[test]
fn toast_can_be_left_out_or_named_alone() {
    let twins = Twins::new(TOASTED);
    let toast = twins.core.class("t", "reltoastrelid::regclass");
    twins.core.run("VACUUM (PROCESS_TOAST off) t");
    let report = twins.ours.spawn_vacuum("'t', process_toast => false").rows();
    assert_eq!(relations(&report), ["t"]);
    twins.assert_alike("t", Likeness::Exact);
    twins.core.run(&format!("VACUUM {toast}"));
    twins.ours.vacuum(&format!("'{toast}'"));
    twins.assert_alike("t", Likeness::Exact);
}

#[test]
fn a_partition_tree_gets_a_row_for_each_leaf() {
    Comparison::SMALL.after(&[PARTITIONED], |_, report| {
        assert_eq!(relations(report), ["a", "b", "c"]);
    });
}

#[test]
fn a_materialized_view_is_vacuumed() {
    let setup = "
        CREATE TABLE source AS SELECT i AS id FROM generate_series(1, 5000) i;
        CREATE MATERIALIZED VIEW t AS TABLE source;
        CREATE UNIQUE INDEX ON t (id);
        DELETE FROM source WHERE id % 2 = 0;
        REFRESH MATERIALIZED VIEW CONCURRENTLY t";
    Comparison::SMALL.after(&[setup], |db, _| assert_eq!(db.stored("t"), 2500));
}

#[test]
fn an_unlogged_table_is_vacuumed() {
    let setup = BLOATED.replace("CREATE TABLE", "CREATE UNLOGGED TABLE");
    Comparison::COMPLETE.after(&[&setup], |db, _| assert_eq!(db.stored("t"), 6400));
}

#[test]
fn a_temporary_table_is_vacuumed_without_workers_and_behind_any_snapshot() {
    let mut twins = Twins::new("");
    // Which slot a session gets is chance, and names its temporary schemas. Make ours differ.
    let _slots = [(); 3].map(|()| twins.ours.another());
    twins.ours = twins.ours.another();
    let _snapshots = twins.both().map(|db| db.old_snapshot());
    for db in twins.both() {
        db.run(&BLOATED.replace("CREATE TABLE", "CREATE TEMP TABLE"));
        db.run(EMPTY_TAIL);
        db.run("SELECT pg_stat_force_next_flush()");
    }
    twins.core.run("VACUUM (PROCESS_TOAST off) t");
    assert_eq!(twins.ours.vacuum("'t', workers => 3, process_toast => false").int("workers"), 0);
    assert_eq!((twins.ours.pages("t"), twins.ours.stored("t")), (100, 2667));
    twins.assert_alike("t", Likeness::Exact);
    twins.ours.assert_sound("t");
}

#[test]
fn catalogs_are_vacuumed_shared_ones_too() {
    let cluster = Cluster::start();
    let db = cluster.connect();
    db.run(
        "DO $$ BEGIN FOR i IN 1..100 LOOP
             EXECUTE format('CREATE TABLE x%s (a int); CREATE ROLE x%1$s', i);
             EXECUTE format('DROP TABLE x%s; DROP ROLE x%1$s', i);
         END LOOP; END $$",
    );
    for catalog in ["pg_class", "pg_attribute", "pg_authid"] {
        db.vacuum(&format!("'{catalog}', workers => 2, strategy => 'complete'"));
        assert_eq!(db.stored(catalog), db.int(&format!("SELECT count(*) FROM {catalog}")));
        assert_eq!(db.stubs(catalog), 0);
        db.assert_intact(catalog);
    }
}

#[test]
fn storage_parameters_hold_unless_an_argument_overrides_them() {
    let twins = Twins::new(&format!(
        "{BLOATED}; {EMPTY_TAIL};
         ALTER TABLE t SET (vacuum_index_cleanup = off, vacuum_truncate = off)"
    ));
    for (options, arguments, stubs, pages) in [
        ("", "'t'", 6933, 240),
        ("(INDEX_CLEANUP on)", "'t', strategy => 'complete'", 0, 240),
        ("(TRUNCATE on)", "'t', truncate => true", 0, 100),
    ] {
        twins.core.core_vacuum(&format!("{options} t"));
        twins.ours.vacuum(arguments);
        assert_eq!((twins.ours.stubs("t"), twins.ours.pages("t")), (stubs, pages));
        twins.assert_alike("t", Likeness::SkippedPages);
    }
}

#[test]
fn a_toast_table_has_its_own_storage_parameters() {
    let twins = Twins::new(&format!("{TOASTED}; ALTER TABLE t SET (toast.vacuum_truncate = off)"));
    twins.core.core_vacuum("t");
    let report = twins.ours.spawn_vacuum("'t'").rows();
    assert_eq!(report[1].int("pages_truncated"), 0);
    twins.assert_alike("t", Likeness::Exact);
}

#[test]
fn and_analyze_gathers_the_statistics_that_core_does() {
    let twins = Twins::new(PARTITIONED);
    twins.core.core_vacuum("(ANALYZE, INDEX_CLEANUP on) t");
    twins.ours.vacuum("'t', and_analyze => true, strategy => 'complete'");
    // Core analyzes the parent first, which uses up the page images that freezing would share.
    twins.assert_alike("t", Likeness::SkippedPages);
    let statistics = "SELECT s::text FROM pg_stats s WHERE schemaname = 'public' ORDER BY 1";
    assert_eq!(twins.core.column(statistics).len(), 8);
    assert_eq!(twins.ours.column(statistics), twins.core.column(statistics));
}

#[test]
fn skip_locked_reports_a_locked_partition_and_does_the_rest() {
    let cluster = Cluster::start();
    let (db, locker) = (cluster.connect(), cluster.connect());
    db.run(PARTITIONED);
    locker.run("BEGIN; LOCK b IN SHARE MODE");
    let report = db.spawn_vacuum("'t', skip_locked => true").rows();
    let outcomes: Vec<_> = report.iter().map(|row| row.text("outcome")).collect();
    assert_eq!(outcomes, ["done", "locked", "done"]);
    assert_eq!((db.stored("a"), db.stored("b")), (667, 3000));
}

#[test]
fn a_block_range_touches_only_its_blocks() {
    let cluster = Cluster::start();
    let db = cluster.connect();
    db.run(BLOATED);
    let report = db.spawn_vacuum("'t', first_block => 31, last_block => 129, workers => 2").rows();
    assert_eq!(relations(&report), ["t"]);
    let vacuumed = "SELECT (min(block), max(block), count(DISTINCT block))::text
                    FROM oracle.items('t') WHERE lp_flags <> 1";
    assert_eq!(db.text(vacuumed), "(31,129,99)");
    assert_eq!(db.vacuum("'t', first_block => 239, last_block => 9999").int("pages_scanned"), 1);
    assert_eq!(db.vacuum("'t', first_block => 240").int("pages_scanned"), 0);
    assert_eq!((db.pages("t"), db.map_bits("t").0), (240, 100));
    db.assert_sound("t");
}

#[test]
fn the_buffer_ring_bounds_what_a_run_keeps_in_shared_buffers() {
    let mut original = Cluster::start();
    original.connect().run(&format!("{BLOATED}; CREATE EXTENSION pg_buffercache"));
    original.stop();
    for (limit, expected) in [("256kB", 1..=64), ("0", 240..=240)] {
        let cluster = original.twin();
        let db = cluster.connect();
        db.vacuum(&format!("'t', workers => 0, buffer_usage_limit => '{limit}'"));
        let cached = db.int(
            "SELECT count(*) FROM pg_buffercache
             WHERE relfilenode = pg_relation_filenode('t') AND relforknumber = 0",
        );
        assert!(expected.contains(&cached), "{cached} pages with {limit}");
    }
}

#[test]
fn verbose_returns_the_details() {
    let cluster = Cluster::start();
    let db = cluster.connect();
    db.run(BLOATED);
    assert!(db.vacuum("'t', \"verbose\" => true").text("details").contains("t_pkey"));
    assert_eq!(db.vacuum("'t'").get("details"), None);
}
