//! `explain` and `advise`.

use super::{call, extend};
use crate::support::{BLOATED, Cluster, Row, Session};
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::process::Stdio;

fn advice(db: &Session, table: &str) -> Row {
    db.row(&format!("SELECT * FROM vacuum_ext.advise() WHERE relation = '{table}'::regclass"))
}

/// Those of the tables that `advise` finds due, in its order.
fn due(db: &Session, tables: &str) -> Vec<String> {
    db.column(&format!(
        "SELECT relation FROM vacuum_ext.advise()
         WHERE strategy <> 'none' AND relation = ANY ('{{{tables}}}'::regclass[])"
    ))
}

/// Returns the strategy.
#[track_caller]
fn assert_agrees_with_the_run(db: &Session, arguments: &str) -> String {
    let told = db.row(&call("explain", arguments));
    let done = db.vacuum(&format!("{arguments}, \"verbose\" => true"));
    for (said, did) in [
        ("strategy", "strategy"),
        ("workers", "workers"),
        ("pages_to_scan", "pages_scanned"),
        ("indexes_to_vacuum", "indexes_vacuumed"),
    ] {
        assert_eq!(told.text(said), done.text(did), "{said} of {arguments}\n{told:?}\n{done:?}");
    }
    let aggressive = done.text("details").contains("\"aggressive\": true");
    assert_eq!(told.is("aggressive"), aggressive);
    if told.text("strategy") != "complete" {
        assert_eq!(told.int("lp_dead_after_prune"), db.stubs("t"));
    }
    told.text("strategy").into()
}

#[test]
fn explain_agrees_with_the_run_that_follows() {
    let cluster = Cluster::start();
    let db = cluster.connect();
    let (few, many) =
        ("DELETE FROM t WHERE id BETWEEN 481 AND 519", "DELETE FROM t WHERE id % 3 = 1");
    for (work, arguments, strategy) in [
        (many, "", "complete"),
        (few, "", "heap_only"),
        (few, ", strategy => 'complete'", "complete"),
        (many, ", strategy => 'heap_only'", "heap_only"),
        (many, ", workers => 2", "complete"),
        (many, ", first_block => 10, last_block => 19", "complete"),
        ("SELECT", ", \"freeze\" => true", "complete"),
        ("SELECT", ", disable_page_skipping => true", "complete"),
        ("ALTER TABLE t SET (vacuum_index_cleanup = off); DELETE FROM t", "", "heap_only"),
        ("SET vacuum_freeze_table_age = 0; DELETE FROM t WHERE id < 1000", "", "complete"),
        ("SET min_parallel_table_scan_size = 10; DELETE FROM t", "", "complete"),
    ] {
        db.run(&format!("{BLOATED}; VACUUM t; {work}"));
        assert_eq!(assert_agrees_with_the_run(&db, &format!("'t'{arguments}")), strategy, "{work}");
        db.run("DROP TABLE t; RESET ALL");
    }
}

#[test]
fn explain_follows_the_strategy_through_rounds_of_churn() {
    let cluster = Cluster::start();
    let db = cluster.connect();
    db.run(
        "CREATE TABLE t (id int PRIMARY KEY, k int, pad char(40)) WITH (fillfactor = 70);
         INSERT INTO t SELECT i, i, '' FROM generate_series(1, 10000) i; CREATE INDEX ON t (k)",
    );
    db.vacuum("'t'");
    let round = |n: u32| {
        db.run(&format!("UPDATE t SET k = k + 10000 WHERE id % 20 = {n}"));
        assert_agrees_with_the_run(&db, "'t'")
    };
    let strategies: Vec<_> = (0..4).map(round).collect();
    assert!(strategies.iter().any(|strategy| strategy == "selective"), "{strategies:?}");
    // Gone quiet, the table is due once more, to be rid of its stubs.
    assert_eq!(due(&db, "t"), ["t"]);
    assert_eq!(assert_agrees_with_the_run(&db, "'t'"), "complete");
    assert!(due(&db, "t").is_empty());
}

#[test]
fn bloat_is_found_when_the_statistics_were_lost_and_the_worst_comes_first() {
    let cluster = Cluster::start();
    let db = cluster.connect();
    db.run(BLOATED);
    db.run(
        "CREATE TABLE clean AS TABLE t; CREATE TABLE less AS TABLE t; CREATE TABLE loaded (LIKE t);
         VACUUM ANALYZE t, clean, less; INSERT INTO loaded TABLE clean;
         DELETE FROM t WHERE id % 3 = 1; DELETE FROM less WHERE id % 30 = 1;
         SELECT pg_stat_force_next_flush(); SELECT pg_stat_reset()",
    );
    assert_eq!(db.int("SELECT pg_stat_get_dead_tuples('t'::regclass)"), 0);
    assert_eq!(due(&db, "clean,less,loaded,t"), ["t", "less", "loaded"]);
    let stale =
        ["t", "less", "clean", "loaded"].map(|table| advice(&db, table).is("needs_analyze"));
    assert_eq!(stale, [true, true, false, true]);
    db.run("VACUUM ANALYZE t, less, loaded");
    assert!(due(&db, "clean,less,loaded,t").is_empty());
    assert_eq!(advice(&db, "t").text("urgency"), "0");
}

#[test]
fn a_monitor_is_told_what_is_wrong_and_how_much_and_small_catalogs_wait() {
    let cluster = Cluster::start();
    let db = cluster.connect();
    db.run(
        "CREATE ROLE watcher LOGIN IN ROLE pg_monitor; VACUUM;
         CREATE TABLE gone (id int PRIMARY KEY); DROP TABLE gone;
         CREATE TABLE t (id int); INSERT INTO t SELECT generate_series(1, 22600);
         DELETE FROM t WHERE id % 4 = 0",
    );
    let watcher = cluster.connect_to("postgres", "watcher");
    let due = || watcher.rows("SELECT * FROM vacuum_ext.advise() WHERE strategy <> 'none'");
    assert_eq!(Vec::from_iter(due().iter().map(|row| row.text("relation"))), ["t"]);
    let (told, bytes) = (advice(&watcher, "t"), db.int("SELECT pg_relation_size('t')"));
    assert_eq!((told.int("bytes"), told.int("removable_bytes")), (bytes, bytes / 4));
    assert_eq!(told.text("removable_percent"), "25");
    let start = "It has 5650 dead rows, 25.0% of its size. A run would read 100 pages.";
    assert!(told.text("reason").starts_with(start), "{told:?}");

    // A catalog waits for a week, or until it has enough to remove.
    let vacuums = "SELECT pg_stat_get_vacuum_count('pg_index'::regclass)";
    let before = db.int(vacuums);
    let job = "CALL vacuum_ext.maintain(tables => '{t, pg_index}')";
    (0..9).for_each(|_| db.run(job));
    assert_eq!(db.int(vacuums), before);
    db.inject("week_later=on");
    db.run(job);
    assert_eq!(db.int(vacuums), before + 1);
    db.run("SELECT lo_unlink(lo_create(0)) FROM generate_series(1, 3000)");
    assert_eq!(due()[0].text("relation"), "pg_largeobject_metadata");
}

#[test]
fn analyze_is_due_by_the_table_s_own_threshold() {
    let cluster = Cluster::start();
    let db = cluster.connect();
    db.run(
        "CREATE TABLE t AS SELECT generate_series(1, 1000) id; SELECT pg_stat_force_next_flush();
         ANALYZE t; INSERT INTO t SELECT generate_series(1, 100); SELECT pg_stat_force_next_flush()",
    );
    assert!(advice(&db, "t").is("needs_analyze"));
    db.run("ALTER TABLE t SET (autovacuum_analyze_scale_factor = 0.1)");
    assert!(!advice(&db, "t").is("needs_analyze"));
    db.run("ALTER TABLE t SET (autovacuum_analyze_scale_factor = 0.01)");
    assert!(advice(&db, "t").is("needs_analyze"));
}

#[test]
fn bloat_in_toast_is_judged_by_itself_and_shows_whose_it_is() {
    let cluster = Cluster::start();
    let db = cluster.connect();
    db.run(
        "CREATE TABLE t (id int, body text); ALTER TABLE t ALTER body SET STORAGE external;
         INSERT INTO t SELECT i, repeat('a', 20000) FROM generate_series(1, 50) i; VACUUM t;
         UPDATE t SET body = repeat('b', 20000); VACUUM (PROCESS_TOAST off) t",
    );
    let toast = db.class("t", "reltoastrelid::regclass");
    assert_eq!(due(&db, &format!("t,{toast}")), [&*toast]);
    let told = advice(&db, &toast);
    assert_eq!((told.text("parent"), told.int("lp_dead_after_prune")), ("t", 550));
    assert_eq!(db.column("SELECT strategy FROM vacuum_ext.explain('t')"), ["none", "complete"]);
    assert_eq!(db.rows(&call("explain", "'t', process_toast => false")).len(), 1);
}

/// Stops the cluster, and starts it with counters that `pg_resetwal` has moved on.
pub fn advance(cluster: &mut Cluster, arguments: &[&str], (log, segment): (&str, u64)) {
    cluster.stop();
    let status = cluster
        .tool("pg_resetwal")
        .args(arguments)
        .arg(cluster.data())
        .stdout(Stdio::null())
        .status();
    assert!(status.unwrap().success());
    extend(&cluster.data().join(format!("{log}/{segment:04X}")), 256 * 1024);
    cluster.launch_with(&[]);
}

/// As `advance`, so that this many of the multixact members are in use.
pub fn advance_members(cluster: &mut Cluster, offset: u64) {
    let argument = format!("--multixact-offset={offset}");
    advance(cluster, &[&argument], ("pg_multixact/members", offset / 1636 / 32));
}

#[test]
fn near_wraparound_the_oldest_table_comes_first_unless_a_run_cannot_help() {
    let mut cluster = Cluster::with(&["autovacuum_freeze_max_age = 1000000"]);
    let db = cluster.connect();
    db.run(
        "CREATE TABLE oldest AS SELECT 1 id; CREATE TABLE old AS SELECT 1 id; VACUUM oldest, old",
    );
    advance(&mut cluster, &["--next-transaction-id=960000"], ("pg_xact", 0));
    let db = cluster.connect();
    db.run(BLOATED);
    assert_eq!(due(&db, "t,old,oldest"), ["oldest", "old", "t"]);
    let told = advice(&db, "oldest");
    assert!(told.is("aggressive") && told.text("reason").contains("needs freezing"));
    assert_eq!(told.text("xid_age"), db.class("oldest", "age(relfrozenxid)"));
    assert_agrees_with_the_run(&db, "'oldest'");
    assert_eq!(due(&db, "t,old,oldest"), ["old", "t"]);

    db.run(
        "BEGIN; SELECT pg_current_xact_id(); PREPARE TRANSACTION 'forgotten'; VACUUM FREEZE old",
    );
    db.run("SET vacuum_freeze_table_age = 10; SET vacuum_freeze_min_age = 5");
    db.burn_xids(20);
    let told = advice(&db, "old");
    assert_eq!((told.is("aggressive"), told.text("strategy")), (true, "none"));
    assert_eq!(told.text("blocked_by"), "prepared_transaction forgotten");
}

#[test]
fn urgency_rises_when_multixact_members_run_out_while_their_ids_look_fine() {
    let mut cluster = Cluster::start();
    let db = cluster.connect();
    db.run("CREATE TABLE t (id int); CREATE TABLE busy AS SELECT 1 id");
    let share =
        "BEGIN; SELECT FROM busy FOR SHARE; SAVEPOINT s; SELECT FROM busy FOR UPDATE; COMMIT";
    (0..50).for_each(|_| db.run(share));
    db.run("DROP TABLE busy; CREATE TABLE fresh (id int)");
    // The server will force an autovacuum, which this keeps away from the table.
    db.run("BEGIN; LOCK t IN SHARE UPDATE EXCLUSIVE MODE; PREPARE TRANSACTION 'guard'");
    assert!(due(&db, "t").is_empty());
    // A fifth of the way from where the server begins to worry to where it gives up.
    advance_members(&mut cluster, (1 << 31) + (1 << 30) / 5);
    let db = cluster.connect();
    assert_eq!(due(&db, "t,fresh"), ["t"]);
    let told = advice(&db, "t");
    assert_eq!(told.text("mxid_age"), db.class("t", "mxid_age(relminmxid)"));
    assert!(told.int("mxid_age") < 100 && told.text("urgency").parse::<f64>().unwrap() > 2.0);
    assert_eq!(told.text("blocked_by"), "a prepared transaction holds ShareUpdateExclusiveLock");
    assert!(told.is("aggressive") && db.notices().is_empty());
}

#[test]
fn no_lock_is_waited_for_and_its_holder_is_named() {
    let cluster = Cluster::start();
    let (db, holder) = (cluster.connect(), cluster.connect());
    db.run(BLOATED);
    for (statement, lock, is_seen) in [
        ("LOCK t", "AccessExclusiveLock", false),
        ("REINDEX INDEX t_k", "ShareLock", false),
        ("ALTER INDEX t_k SET TABLESPACE pg_default", "AccessExclusiveLock on public.t_k", false),
        ("LOCK t IN SHARE UPDATE EXCLUSIVE MODE", "ShareUpdateExclusiveLock", true),
    ] {
        holder.run(&format!("BEGIN; {statement}"));
        for told in [advice(&db, "t"), db.row(&call("explain", "'t'"))] {
            assert_eq!(told.text("blocked_by"), format!("backend {} holds {lock}", holder.pid));
            assert_eq!(
                (told.text("strategy"), told.get("pages_to_scan").is_some()),
                ("complete", is_seen)
            );
        }
        holder.run("ROLLBACK");
    }
}

#[test]
fn advise_holds_one_table_at_a_time_and_outlives_drops() {
    let cluster = Cluster::start();
    let (db, other) = (cluster.connect(), cluster.connect());
    db.run("CREATE ROLE owner; GRANT CREATE ON SCHEMA public TO owner; SET ROLE owner");
    for table in ["a", "b", "c"] {
        db.run(&format!(
            "CREATE TABLE {table} (id int PRIMARY KEY); INSERT INTO {table} VALUES (1)"
        ));
    }
    db.run("INSERT INTO b SELECT generate_series(2, 1000); RESET ROLE");
    let pause = db.pause_at("inspect_page@1");
    db.run("SET ROLE owner");
    let run = db.spawn("SELECT relation::text FROM vacuum_ext.advise() ORDER BY 1");
    pause.reached();
    let held = format!(
        "SELECT relation::regclass::text FROM pg_locks WHERE pid = {} AND relation > 16383 ORDER BY 1",
        db.pid
    );
    assert_eq!(other.column(&held), ["b", "b_pkey"]);
    other.run("DROP TABLE c");
    pause.release();
    let rows = run.rows();
    assert_eq!(rows.iter().map(|row| row.text("relation")).collect::<Vec<_>>(), ["a", "b"]);
}

#[test]
fn a_corrupt_table_is_due_with_its_error_and_the_others_are_still_judged() {
    let mut cluster = Cluster::start();
    let db = cluster.connect();
    db.run(BLOATED);
    db.run("CREATE TABLE later AS TABLE t");
    let file = cluster.data().join(db.file("t"));
    cluster.stop();
    File::options().write(true).open(file).unwrap().write_all_at(&[0xff; 64], 7 * 8192).unwrap();
    cluster.launch_with(&[]);
    let db = cluster.connect();
    assert_eq!(due(&db, "t,later"), ["later", "t"]);
    assert!(advice(&db, "t").text("reason").contains("block 7"));
    assert_eq!(db.error(&call("pressure", "'t'")).code, "XX001");
}

#[test]
fn an_error_under_a_page_lock_leaves_the_connection_interruptible() {
    let mut cluster = Cluster::without_checksums(&[]);
    let db = cluster.connect();
    db.run(BLOATED);
    let file = File::options().write(true).open(cluster.data().join(db.file("t"))).unwrap();
    cluster.stop();
    // A normal line pointer to the page's last four bytes.
    file.write_all_at(&(8188u32 | 1 << 15 | 24 << 17).to_le_bytes(), 7 * 8192 + 24).unwrap();
    cluster.launch_with(&[]);
    let db = cluster.connect();
    assert!(advice(&db, "t").text("reason").contains("outside the page"));
    db.run("SET statement_timeout = 50");
    assert_eq!(db.error("SELECT pg_sleep(5)").code, "57014");
}

#[test]
fn more_tables_than_the_lock_table_holds() {
    let cluster = Cluster::with(&["max_locks_per_transaction = 10"]);
    let db = cluster.connect();
    db.run(
        "CREATE TABLE p (id int) PARTITION BY LIST (id);
         DO $$ BEGIN FOR i IN 1..2000 LOOP
             EXECUTE format('CREATE TABLE p%s PARTITION OF p FOR VALUES IN (%1$s)', i); COMMIT;
         END LOOP; END $$",
    );
    assert_eq!(
        db.int("SELECT count(*) FROM vacuum_ext.advise() WHERE parent = 'p'::regclass"),
        2000
    );
    assert_eq!(db.int("SELECT count(*) FROM vacuum_ext.explain('p')"), 2000);
    assert_eq!(db.int("SELECT count(*) FROM vacuum_ext.pressure('p')"), 2000);
}
