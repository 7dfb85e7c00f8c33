//! Every access method, and the second pass.

use crate::support::{BLOATED, Cluster, Comparison, Likeness, MANY_ROUNDS, Twins};

/// `setup` with an index of every method, each on a column of its own, built before the deletes.
pub fn with_every_method(setup: &str) -> String {
    let (load, delete) = setup.split_once("DELETE").unwrap();
    let extensions =
        "CREATE EXTENSION bloom; CREATE EXTENSION btree_gin; CREATE EXTENSION btree_gist";
    let mut script = format!("{extensions}; {load}");
    let (mut columns, mut indexes) = (Vec::new(), String::new());
    for method in ["hash", "gist", "spgist", "gin", "brin", "bloom"] {
        let kind = if method == "spgist" { "text" } else { "int" };
        script += &format!("ALTER TABLE t ADD {method} {kind};");
        columns.push(format!("ALTER {method} TYPE {kind} USING id % 500 + length(pad)"));
        indexes += &format!("CREATE INDEX {method} ON t USING {method} ({method});");
    }
    format!("{script} ALTER TABLE t {}; {indexes} DELETE {delete}", columns.join(", "))
}

#[test]
fn every_access_method_ends_as_with_core() {
    let comparison =
        Comparison { prelude: "SET min_parallel_index_scan_size = 0", ..Comparison::COMPLETE };
    comparison.after(&[&with_every_method(BLOATED)], |db, _| {
        for index in ["hash", "gist", "spgist", "gin", "bloom"] {
            assert_eq!(db.class(index, "reltuples"), "6400", "{index}");
        }
    });
}

#[test]
fn advice_to_the_kernel_changes_no_result() {
    let prelude = "SET min_parallel_index_scan_size = 0; SET vacuum_ext.inject = 'stalling=on'";
    let setup = with_every_method(&format!("{BLOATED} OR id > 9000").replace("9600", "30000"));
    Comparison { prelude, ..Comparison::COMPLETE }.after(&[&setup], |db, _| {
        assert!(db.pages("t") < 300 && db.pages("hash") >= 64);
    });
}

#[test]
fn every_access_method_carries_its_statistics_across_rounds() {
    let twins = Twins::new(&with_every_method(MANY_ROUNDS));
    twins.core.run("VACUUM t");

    let report = twins.ours.vacuum("'t', workers => 2, maintenance_work_mem => '64kB'");
    assert!(report.int("index_rounds") > 1);
    twins.assert_alike("t", Likeness::Exact);
    twins.ours.assert_sound("t");
}

#[test]
fn every_access_method_has_a_snapshot_under_call() {
    let twins = Twins::new(&with_every_method(BLOATED));
    twins.core.run("VACUUM t");
    twins.ours.run("SET min_parallel_index_scan_size = 0; CALL vacuum_ext.run('t', workers => 2)");
    twins.assert_alike("t", Likeness::Exact);
    twins.ours.assert_sound("t");
}

#[test]
fn cleanup_runs_even_with_nothing_dead() {
    let setup = "
        CREATE TABLE t (id int PRIMARY KEY, tags int[]);
        CREATE INDEX pending ON t USING gin (tags);
        CREATE INDEX summaries ON t USING brin (id) WITH (pages_per_range = 1);
        INSERT INTO t SELECT i, ARRAY[i % 50] FROM generate_series(1, 3000) i";
    let comparison =
        Comparison { prelude: "SET min_parallel_index_scan_size = 0", ..Comparison::SMALL };
    comparison.after(&[setup], |db, report| {
        assert_eq!(report[0].int("index_rounds"), 0);
        assert_eq!(db.int("SELECT gin_clean_pending_list('pending')"), 0);
        assert_eq!(db.int("SELECT brin_summarize_new_values('summaries')"), 0);
    });
}

#[test]
fn heap_only_keeps_the_stubs_and_the_indexes() {
    let comparison = Comparison {
        options: "INDEX_CLEANUP off",
        arguments: "strategy => 'heap_only'",
        ..Comparison::COMPLETE
    };
    comparison.after(&[BLOATED, "DELETE FROM t WHERE id > 8000"], |db, report| {
        assert_eq!((db.stubs("t"), db.entries("t_pkey"), db.pages("t")), (4266, 9600, 240));
        assert_eq!(report[0].int("lp_dead_left"), 4266);
    });
}

#[test]
fn a_few_dead_items_bypass_the_indexes_as_with_core() {
    let twins = Twins::new(&BLOATED.replace("id % 3 = 0", "id IN (1, 5000)"));
    twins.core.run("VACUUM t");
    twins.ours.vacuum("'t'");
    assert_eq!(twins.ours.stubs("t"), 2);
    // Core leaves the free space of those two pages unrecorded.
    let expected = [0, 124]
        .map(|block| format!(r#"free of t block {block}: ours Some("192"), core's Some("0")"#));
    assert_eq!(twins.ours.differences(&twins.core, "t", Likeness::Exact), expected);
}

#[test]
fn the_invalid_index_of_a_failed_concurrent_build_is_vacuumed() {
    let cluster = Cluster::start();
    let db = cluster.connect();
    db.run(BLOATED);
    let (snapshot, watcher) = (db.old_snapshot(), db.another());
    let build = db.spawn("CREATE INDEX CONCURRENTLY failed ON t (id)");
    watcher.wait_until_blocked(&db);
    snapshot.cancel(&db);
    build.error();
    snapshot.run("COMMIT");
    assert_eq!(db.error("CREATE UNIQUE INDEX CONCURRENTLY unready ON t (k)").code, "23505");
    let states = "SELECT (indisready, indisvalid) FROM pg_index WHERE NOT indisvalid ORDER BY 1";
    assert_eq!(db.column(states), ["(f,f)", "(t,f)"]);
    db.run("DROP INDEX t_k; ALTER TABLE t DROP CONSTRAINT t_pkey; DELETE FROM t WHERE id % 3 = 1");

    db.vacuum("'t', workers => 1");
    assert_eq!((db.entries("failed"), db.stubs("t")), (3200, 0));
    assert_eq!(db.class("t", "relhasindex"), "t");
    db.assert_sound("t");
}

#[test]
fn rows_inserted_after_the_scan_keep_their_index_entries() {
    let cluster = Cluster::start();
    let (db, writer) = (cluster.connect(), cluster.connect());
    db.run(BLOATED);
    let pause = db.pause_at("scan_done");
    let run = db.spawn_vacuum("'t', workers => 2");
    pause.reached();
    // Narrow rows get offsets past any in the dead set, and wide ones blocks past its end.
    writer.run(
        "SELECT count(*) FROM t; INSERT INTO t SELECT -i, i FROM generate_series(1, 300) i;
         INSERT INTO t SELECT -i, i, repeat('x', 1900) FROM generate_series(301, 2000) i",
    );
    pause.release();
    run.rows();
    assert!(db.pages("t") > 500);
    assert_eq!(db.entries("t_pkey"), 8400);
    db.assert_sound("t");
}

#[test]
fn reap_frees_only_what_the_scan_recorded_and_looks_at_the_page_anew() {
    let cluster = Cluster::start();
    let (db, writer) = (cluster.connect(), cluster.connect());
    db.run(&format!("{BLOATED}; CREATE EXTENSION pg_surgery"));
    let pause = db.pause_at("indexes_done");
    let run = db.spawn_vacuum("'t', workers => 1");
    pause.reached();
    // Our snapshot keeps others from pruning, so pg_surgery makes the stubs that they would.
    writer.run(
        "SELECT heap_force_kill('t', ARRAY['(0,1)', '(3,40)']::tid[]);
         DELETE FROM t WHERE ctid = '(6,1)'; UPDATE t SET pad = '' WHERE ctid = '(9,1)'",
    );
    pause.release();
    run.rows();
    assert_eq!(db.stubs("t"), 2);
    let modified = "SELECT blkno FROM pg_visibility_map('t') WHERE NOT all_visible";
    assert_eq!(db.column(modified), ["0", "3", "6", "9"]);
    db.assert_sound("t");
}

#[test]
fn a_later_round_removes_what_has_entered_a_gin_pending_list_since_the_first() {
    let cluster = Cluster::start();
    let db = cluster.connect();
    db.run(MANY_ROUNDS);
    db.run("CREATE INDEX t_gin ON t USING gin ((ARRAY[k])) WITH (fastupdate = on)");
    // Until Reap records free space, a row goes to this new page, which the last round scans.
    let writer = cluster.connect();
    writer.run("INSERT INTO t VALUES (-1, 0, repeat('x', 5000))");
    let pause = db.pause_at("indexes_done@1");
    let run = db
        .spawn_vacuum("'t', workers => 0, maintenance_work_mem => '64kB', strategy => 'complete'");
    pause.reached();
    writer.run("BEGIN; INSERT INTO t VALUES (-2, 777, repeat('x', 3000)); ROLLBACK");
    pause.release();
    assert!(run.row().int("index_rounds") > 1);

    assert_eq!((db.stubs("t"), db.stored("t")), (0, 22501), "the aborted row has been reaped");
    db.run("SET enable_seqscan = off");
    let plan = db.column("EXPLAIN (ANALYZE, TIMING off) SELECT FROM t WHERE ARRAY[k] @> '{777}'");
    let index_scan = plan.iter().find(|line| line.contains("Bitmap Index Scan")).unwrap();
    assert!(index_scan.contains("actual rows=0"), "{index_scan}");
}
