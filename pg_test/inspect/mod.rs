//! The functions that only look, and what holds for all of them.

pub mod advice;
mod bloat;
mod blockers;
mod map;
mod pressure;

use crate::support::{BLOATED, Cluster, Session};
use std::fs::File;
use std::os::unix::fs::{MetadataExt, fchown};
use std::path::Path;

const ONE_HEAP: [&str; 3] = ["vm_ranges", "vm_map", "vm_check"];
const MANY_HEAPS: [&str; 3] = ["vm_summary", "pressure", "explain"];

fn each_function() -> impl Iterator<Item = &'static str> {
    ONE_HEAP.into_iter().chain(MANY_HEAPS)
}

fn call(function: &str, arguments: &str) -> String {
    format!("SELECT * FROM vacuum_ext.{function}({arguments})")
}

/// Makes a file of the server's this long, creating it if need be.
fn extend(path: &Path, bytes: u64) {
    let file = File::options().create(true).append(true).open(path).unwrap();
    let directory = path.parent().unwrap().metadata().unwrap();
    fchown(&file, Some(directory.uid()), Some(directory.gid())).unwrap();
    file.set_len(bytes).unwrap();
}

/// Every function's whole answer about `t`.
fn answers(db: &Session) -> Vec<String> {
    let whole = |function| db.column(&format!("SELECT f::text FROM vacuum_ext.{function}('t') f"));
    db.rows(&call("advise", ""));
    db.rows(&call("blockers", ""));
    each_function().flat_map(whole).collect()
}

/// Frozen pages, then unhinted ones with dead rows, HOT chains and a multixact.
fn every_kind_of_page(db: &Session) {
    db.run(BLOATED);
    db.run(
        "VACUUM FREEZE t;
         DELETE FROM t WHERE id > 5000 AND id % 5 = 0;
         UPDATE t SET pad = 'x' WHERE id > 6000 AND id % 7 = 0;
         BEGIN; SELECT FROM t WHERE id = 4000 FOR KEY SHARE;
         SAVEPOINT s; UPDATE t SET pad = 'y' WHERE id = 4000; COMMIT;
         CREATE TABLE no_map AS SELECT generate_series(1, 1000) id",
    );
}

#[test]
fn looking_changes_no_byte_and_writes_no_wal() {
    let cluster = Cluster::start();
    let db = cluster.connect();
    every_kind_of_page(&db);
    // Reading the catalogs sets their hints, so get that over with.
    let twin = "CREATE TABLE warm (id int PRIMARY KEY); DROP TABLE warm";
    db.run(&format!("{twin}; VACUUM pg_class, pg_attribute, pg_index, pg_type, pg_statistic"));
    let before = (db.fingerprint("t"), db.fingerprint("no_map"));
    answers(&db);
    db.run("CHECKPOINT");
    let calls = each_function().flat_map(|f| [call(f, "'t'"), call(f, "'no_map'")]);
    for query in calls.chain([call("advise", ""), call("blockers", "")]) {
        let plan = db.column(&format!("EXPLAIN (ANALYZE, BUFFERS, WAL) {query}")).join("\n");
        assert!(!plan.contains("WAL:") && !plan.contains("dirtied"), "{query}\n{plan}");
    }
    assert_eq!((db.fingerprint("t"), db.fingerprint("no_map")), before);
    assert!(db.row(&call("pressure", "'t'")).int("tuples_unhinted") > 500);
    db.run("BEGIN READ ONLY");
    answers(&db);
    assert_eq!(db.text("SELECT pg_current_xact_id_if_assigned()"), "NULL");
    let locks = "SELECT count(*) FROM pg_locks WHERE relation IN ('t'::regclass, 't_k'::regclass)";
    assert_eq!(db.int(locks), 0);
}

#[test]
fn a_standby_gives_the_answers_of_its_primary() {
    let primary = Cluster::start();
    let db = primary.connect();
    every_kind_of_page(&db);
    db.run("CREATE UNLOGGED TABLE scratch AS SELECT 1 id");
    let standby = primary.standby(&[]);
    standby.catch_up(&primary);
    let reader = standby.connect();
    let before = reader.fingerprint("t");
    assert_eq!(answers(&reader), answers(&db));
    assert_eq!(reader.fingerprint("t"), before);
    assert_eq!(reader.int("SELECT count(*) FROM vacuum_ext.advise() WHERE aggressive"), 0);
    assert!(reader.notices().is_empty());
    for function in each_function() {
        reader.refuses(&call(function, "'scratch'"), "0A000");
    }

    // A commit that was replayed, and is past the standby's own flushed point.
    db.run("CREATE TABLE loaded (id int); INSERT INTO loaded SELECT generate_series(1, 1000)");
    standby.catch_up(&primary);
    assert_eq!(reader.row(&call("explain", "'loaded'")), db.row(&call("explain", "'loaded'")));
}

#[test]
fn what_has_no_heap_is_refused() {
    let cluster = Cluster::start();
    let (db, other) = (cluster.connect(), cluster.connect());
    db.run(
        "CREATE TABLE t (id int PRIMARY KEY); CREATE VIEW v AS TABLE t; CREATE SEQUENCE s;
         CREATE FOREIGN DATA WRAPPER w; CREATE SERVER far FOREIGN DATA WRAPPER w;
         CREATE FOREIGN TABLE f (id int) SERVER far;
         CREATE ACCESS METHOD other TYPE TABLE HANDLER heap_tableam_handler;
         CREATE TABLE o (id int) USING other;
         CREATE TABLE p (id int) PARTITION BY RANGE (id)",
    );
    other.run("CREATE TEMP TABLE theirs (id int)");
    let theirs = other.text("SELECT 'theirs'::regclass::oid");
    let refusals = [
        ("'t_pkey'", "42809"),
        ("'v'", "42809"),
        ("'s'", "42809"),
        ("'f'", "42809"),
        ("'o'", "0A000"),
        (&theirs, "0A000"),
        ("4000000000::oid", "42P01"),
        ("NULL", "22004"),
    ];
    for (function, (relation, code)) in each_function().flat_map(|f| refusals.map(|r| (f, r))) {
        db.refuses(&call(function, relation), code);
    }
    for function in ONE_HEAP {
        db.refuses(&call(function, "'p'"), "42809");
    }
    db.refuses(&call("explain", "'p', last_block => 5"), "22023");
    let advised = "SELECT relation FROM vacuum_ext.advise() WHERE relation::oid > 16383
                   AND relation::text !~ '^(vacuum_ext|pg_toast)'";
    assert_eq!(db.column(advised), ["t"]);
}

#[test]
fn absurd_arguments_are_refused() {
    let cluster = Cluster::start();
    let db = cluster.connect();
    db.run("CREATE TABLE t (id int)");
    for (function, arguments) in [
        ("vm_ranges", "'t', first_block => -1"),
        ("vm_ranges", "'t', last_block => 4294967295"),
        ("vm_ranges", "'t', first_block => 5, last_block => 4"),
        ("vm_map", "'t', width => 0"),
        ("vm_map", "'t', height => -1"),
        ("vm_map", "'t', width => 1001"),
        ("vm_map", "'t', width => 2147483647, height => 2147483647"),
        ("pressure", "'t', sample_pages => 0"),
        ("pressure", "'t', sample_pages => -5"),
        ("explain", "'t', sample_pages => 0"),
        ("explain", "'t', strategy => 'fast'"),
        ("advise", "sample_pages => 0"),
    ] {
        db.refuses(&call(function, arguments), "22023");
    }
}

#[test]
fn an_empty_table_and_one_with_no_map_are_ordinary() {
    let cluster = Cluster::start();
    let db = cluster.connect();
    db.run("CREATE TEMP TABLE t (id int)");
    let whole = |f: &str| db.column(&format!("SELECT f::text FROM vacuum_ext.{f}('t') f"));
    assert_eq!(whole("vm_summary"), ["(0,0,0,0,0)"]);
    assert!(whole("vm_ranges").is_empty() && whole("vm_check").is_empty());
    assert!(whole("vm_map")[0].starts_with("0 pages"));
    assert!(whole("pressure")[0].starts_with("(t,t,0,0,0,0,0,0,0,0,0,0,0,"));
    assert_eq!(db.row(&call("explain", "'t'")).text("strategy"), "none");

    db.run("INSERT INTO t SELECT generate_series(1, 1000)");
    assert_eq!(whole("vm_summary"), ["(5,0,0,5,5)"]);
    assert_eq!(whole("vm_ranges"), ["(0,4,modified)"]);
    assert!(whole("vm_check").is_empty());
    assert_eq!(db.row(&call("pressure", "'t'")).int("tuples_live"), 1000);
    assert_eq!(db.int("SELECT pg_relation_size('t', 'vm')"), 0);
}

#[test]
fn looking_takes_the_right_to_vacuum_or_to_scan_tables() {
    let cluster = Cluster::start();
    let db = cluster.connect();
    db.run(
        "CREATE ROLE owner LOGIN; CREATE ROLE reader LOGIN;
         CREATE ROLE monitor LOGIN IN ROLE pg_stat_scan_tables;
         CREATE TABLE t (note text); ALTER TABLE t OWNER TO owner; GRANT SELECT ON t TO reader",
    );
    let [owner, reader, monitor] =
        ["owner", "reader", "monitor"].map(|role| cluster.connect_to("postgres", role));
    assert_eq!(answers(&owner), answers(&db));
    assert_eq!(answers(&monitor), answers(&db));
    // The refusal comes before any wait.
    db.run("BEGIN; LOCK t");
    for function in each_function() {
        reader.refuses(&call(function, "'t'"), "42501");
    }
    db.run("COMMIT");
    let advised = [&owner, &reader, &monitor].map(|role| role.rows(&call("advise", "")).len());
    assert_eq!(advised, [2, 0, db.rows(&call("advise", "")).len()]);
}

#[test]
fn every_function_can_be_cancelled() {
    let mut cluster = Cluster::start();
    let db = cluster.connect();
    db.run("CREATE TABLE t (id int)");
    let heap = cluster.data().join(db.file("t"));
    cluster.stop();
    // Half a terabyte of holes: to read it all would outlast the test's patience.
    extend(&heap, 1 << 30);
    (1..512).for_each(|segment| extend(&heap.with_extension(segment.to_string()), 1 << 30));
    cluster.launch_with(&[]);
    let (db, other) = (cluster.connect(), cluster.connect());
    assert_eq!(db.row(&call("vm_summary", "'t'")).int("pages"), 512 << 17);
    db.run("SET statement_timeout = '200ms'");
    for query in [
        call("pressure", "'t', sample_pages => NULL"),
        call("explain", "'t', sample_pages => NULL"),
        call("advise", "sample_pages => NULL"),
    ] {
        assert_eq!(db.error(&query).code, "57014", "{query}");
    }
    db.run("RESET statement_timeout");
    other.run("BEGIN; LOCK t");
    for function in each_function().filter(|&function| function != "explain") {
        let run = db.spawn(&call(function, "'t'"));
        other.wait_until_blocked(&db);
        other.cancel(&db);
        assert_eq!(run.error().code, "57014", "{function}");
    }
}
