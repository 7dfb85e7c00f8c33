//! `maintain`: what it picks, in which order, and how it gets past trouble.

mod autovacuum;
mod budget;
mod cron;
mod damage;
mod databases;
mod obstacles;
mod patterns;
mod preview;
mod simulated;
mod standbys;
mod store;
mod watching;
mod windows;
mod worth;
mod wraparound;

use crate::support::{Cluster, Row, Session};

fn bloated(settings: &[&str], tables: &[&str]) -> (Cluster, Session) {
    let cluster = Cluster::with(settings);
    let db = cluster.connect();
    for (at, table) in tables.iter().enumerate() {
        db.run(&format!(
            "CREATE TABLE {table} (id int PRIMARY KEY);
             INSERT INTO {table} SELECT generate_series(1, {at} * 1000 + 1000);
             DELETE FROM {table} WHERE id % 2 = 1"
        ));
    }
    (cluster, db)
}

/// The newest run's tables and outcomes, in the order in which it came to them.
fn last_run(db: &Session) -> Vec<String> {
    db.column(
        "SELECT replace(relation, 'public.', '') || ' ' || outcome FROM vacuum_ext.history
         WHERE run_id = (SELECT max(run_id) FROM vacuum_ext.history)
           AND relation !~ '^(pg_|vacuum_ext|information_schema)'
         ORDER BY started_at",
    )
}

/// Unlike `reset_history()`, this keeps what runs have left for the next.
fn forget_history(db: &Session) {
    db.run(
        "REFRESH MATERIALIZED VIEW vacuum_ext.history_rows WITH NO DATA;
         REFRESH MATERIALIZED VIEW vacuum_ext.history_rows",
    );
}

fn last_job(db: &Session) -> Row {
    db.row("SELECT * FROM vacuum_ext.job_history ORDER BY run_id DESC")
}

fn newest(db: &Session, table: &str) -> Row {
    db.row(&format!(
        "SELECT * FROM vacuum_ext.history WHERE relid = '{table}'::regclass ORDER BY run_id DESC"
    ))
}

#[test]
fn it_finds_bloat_without_statistics_worst_first_and_then_leaves_it_alone() {
    let (_cluster, db) = bloated(&[], &["a", "b", "c"]);
    db.run("VACUUM ANALYZE b; SELECT pg_stat_force_next_flush(); SELECT pg_stat_reset()");
    db.run("CALL vacuum_ext.maintain()");
    assert_eq!(last_run(&db), ["c done", "a done"]);
    assert_eq!([db.stored("a"), db.entries("c_pkey")], [500, 1500]);
    let analyzed = "SELECT tablename FROM pg_stats WHERE schemaname = 'public' ORDER BY 1";
    assert_eq!(db.column(analyzed), ["a", "b", "c"]);
    assert!(db.notices().is_empty());

    forget_history(&db);
    db.run("CALL vacuum_ext.maintain()");
    assert!(last_run(&db).is_empty());
    db.assert_nothing_left();
    db.assert_sound("c");
}

#[test]
fn and_analyze_overrides_what_is_due() {
    let (_cluster, db) = bloated(&[], &["a"]);
    let analyses = |arguments: &str| {
        db.run(&format!(
            "SELECT pg_stat_force_next_flush(); CALL vacuum_ext.maintain(tables => '{{a}}'{arguments})"
        ));
        db.int("SELECT analyze_count FROM pg_stat_user_tables WHERE relname = 'a'")
    };
    assert_eq!([analyses(", and_analyze => false"), analyses(""), analyses("")], [0, 1, 1]);
    db.run("DELETE FROM a WHERE id < 60");
    assert_eq!(analyses(", and_analyze => true"), 2);
}

#[test]
fn a_toast_table_is_judged_by_itself() {
    let (_cluster, db) = bloated(&[], &[]);
    db.run(
        "CREATE TABLE t (body text); ALTER TABLE t ALTER body SET STORAGE external;
         INSERT INTO t SELECT repeat('x', 9000) FROM generate_series(1, 50);
         UPDATE t SET body = repeat('y', 9000); VACUUM (PROCESS_TOAST false) t",
    );
    let toast = db.class("t", "reltoastrelid::regclass");
    db.run("CALL vacuum_ext.maintain(tables => '{t}', process_toast => false)");
    assert_eq!(db.stored(&toast), 500);
    db.run("CALL vacuum_ext.maintain(tables => '{t}')");
    assert_eq!(db.stored(&toast), 250);
    assert_eq!(db.column("SELECT parent FROM vacuum_ext.history"), ["public.t"]);
}

#[test]
fn the_oldest_table_comes_before_the_most_bloated() {
    let (_cluster, db) = bloated(&[], &["oldest"]);
    for table in ["old", "young"] {
        db.burn_xids(600);
        db.run(&format!("CREATE TABLE {table} AS SELECT generate_series(1, 5000) id"));
    }
    db.run(
        "DELETE FROM young; VACUUM old; SET vacuum_freeze_table_age = 500;
         SET vacuum_freeze_min_age = 0; CALL vacuum_ext.maintain()",
    );
    assert_eq!(last_run(&db), ["oldest done", "old done", "young done"]);
    assert!(db.is("SELECT age(datfrozenxid) < 500 FROM pg_database WHERE datname = 'postgres'"));
}

#[test]
fn patterns_work_as_in_psql_and_cover_partitions() {
    let (_cluster, db) = bloated(&[], &["a1", "a2", "\"A.b\"", "p1", "p2", "hidden"]);
    db.run(
        "CREATE SCHEMA s; ALTER TABLE hidden SET SCHEMA s;
         CREATE TABLE p (id int NOT NULL) PARTITION BY RANGE (id); ALTER TABLE p ATTACH PARTITION p1 DEFAULT",
    );
    for (arguments, expected, warnings) in [
        ("tables => '{A?}'", "a1 a2", 0),
        ("tables => '{a*, a1}', exclude => '{public.a[2-9]}'", "a1", 0),
        ("tables => ARRAY['\"A.b\"', 'gone', 'x''; --']", "\"A.b\"", 2),
        ("tables => '{p, hidden}'", "p1", 1),
        ("tables => '{s.*}', exclude => '{gone}'", "s.hidden", 1),
        ("exclude => '{p, a*, pg_catalog.*}'", "\"A.b\" p2 s.hidden", 0),
        ("tables => '{}'", "", 1),
    ] {
        forget_history(&db);
        db.rows(&format!("CALL vacuum_ext.maintain({arguments}, disable_page_skipping => true)"));
        let mut tables = last_run(&db);
        tables.sort();
        assert_eq!(tables.join(" ").replace(" done", ""), expected, "{arguments}");
        let notices = db.notices();
        assert!(notices.iter().all(|notice| notice.severity == "WARNING"));
        assert_eq!(notices.len(), warnings, "{arguments}: {notices:?}");
    }
}

#[test]
fn bad_input_is_refused_before_any_work() {
    let (_cluster, db) = bloated(&[], &["a"]);
    for (arguments, code) in [
        ("time_budget => '0'", "22023"),
        ("time_budget => '-1 hour'", "22023"),
        ("lock_timeout => '-1 s'", "22023"),
        ("strategy => 'all'", "22023"),
        ("tables => '{a, a.b.c.d}'", "22023"),
        ("tables => '{a(.b.c}'", "22023"),
        ("exclude => '{.b.c}'", "22023"),
        ("databases => '{*.*.*}'", "22023"),
        ("tables => '{a(}'", "22023"),
        ("exclude => ARRAY['\"a']", "22023"),
        ("jobs => 0", "22023"),
        ("fail_on => 'warning'", "22023"),
        ("databases => '{shop.orders}'", "22023"),
        ("databases => '{a(}'", "22023"),
        ("databases => '{NULL}'", "22004"),
        ("tables => NULL", "22004"),
        ("exclude => NULL", "22004"),
        ("tables => '{a, NULL}'", "22004"),
    ] {
        db.refuses(&format!("CALL vacuum_ext.maintain({arguments})"), code);
    }
    db.refuses("SET work_mem = '1MB'; CALL vacuum_ext.maintain()", "25001");
    db.run("CREATE FUNCTION f() RETURNS void LANGUAGE plpgsql AS $$BEGIN CALL vacuum_ext.maintain(); END$$");
    db.refuses("SELECT f()", "25001");
    db.run("BEGIN");
    assert!(db.refuses("CALL vacuum_ext.maintain()", "25001").hint.contains("autocommit"));
    db.run("ROLLBACK");
    assert_eq!(db.stored("a"), 1000);
    db.run("DO $$ BEGIN SET work_mem = '1MB'; CALL vacuum_ext.maintain(); END $$");
    assert_eq!(db.stored("a"), 500);
}

#[test]
fn an_ordinary_role_maintains_its_own_tables_only() {
    let (cluster, db) = bloated(&[], &["mine", "other"]);
    db.run("CREATE ROLE ann LOGIN; ALTER TABLE mine OWNER TO ann");
    let ann = cluster.connect_to("postgres", "ann");
    ann.run("SET default_transaction_isolation = serializable; CALL vacuum_ext.maintain()");
    assert_eq!((last_run(&ann), db.stored("other")), (vec!["mine done".into()], 2000));
    assert!(ann.notices().is_empty());
}

#[test]
fn a_role_that_may_not_see_who_holds_a_lock_gets_its_other_tables_done() {
    let (cluster, db) = bloated(&[], &["free", "held"]);
    db.run(
        "CREATE ROLE ann LOGIN; ALTER TABLE free OWNER TO ann; ALTER TABLE held OWNER TO ann;
         REVOKE SELECT ON pg_locks FROM PUBLIC; BEGIN; LOCK held IN SHARE MODE",
    );
    let ann = cluster.connect_to("postgres", "ann");
    ann.run("CALL vacuum_ext.maintain(lock_timeout => '0', and_analyze => false)");
    let outcomes = ["free", "held"].map(|table| newest(&ann, table).text("outcome").to_owned());
    assert_eq!(outcomes, ["done", "locked"]);
}

#[test]
fn a_table_that_an_old_snapshot_holds_is_not_rescanned() {
    let (_cluster, db) = bloated(&[], &["a"]);
    db.run("VACUUM ANALYZE a");
    let holder = db.old_snapshot();
    db.run("DELETE FROM a; CALL vacuum_ext.maintain(tables => '{a}')");
    let row = newest(&db, "a");
    assert_eq!(row.text("outcome"), "blocked");
    assert!(row.text("reason").contains(&format!("backend {}", holder.pid)), "{row:?}");
    assert_eq!(db.int("SELECT vacuum_count FROM pg_stat_user_tables WHERE relname = 'a'"), 1);
    holder.run("COMMIT");
    db.run("CALL vacuum_ext.maintain(tables => '{a}')");
    assert_eq!((db.stored("a"), db.pages("a")), (0, 5), "five pages are worth no exclusive lock");
    db.run("CALL vacuum_ext.maintain(tables => '{a}', truncate => true)");
    assert_eq!(db.pages("a"), 0);
}

#[test]
fn a_corrupt_table_is_named_and_passed_and_fails_the_job() {
    let (_cluster, db) = bloated(&[], &["a", "broken"]);
    db.run(
        "UPDATE pg_class SET relfrozenxid = pg_current_xact_id()::xid WHERE relname = 'broken';
         SET min_parallel_table_scan_size = 0",
    );
    let call =
        "CALL vacuum_ext.maintain(tables => '{a, broken}', \"freeze\" => true, workers => 1)";
    let error = db.refuses(call, "XX001");
    assert!(error.message.contains("public.broken"), "{error:?}");
    assert_eq!(last_run(&db), ["broken failed", "a done"]);
    let error = newest(&db, "broken").text("error").to_owned();
    assert!(error.contains("relfrozenxid") && error.contains("block "), "{error}");
    assert_eq!(db.stored("a"), 500);
    db.assert_nothing_left();
}

#[test]
fn a_cancel_ends_the_job_and_keeps_its_history() {
    let (_cluster, db) = bloated(&[], &["a", "b"]);
    let pause = db.pause_at("planned");
    let job = db.spawn("CALL vacuum_ext.maintain(tables => '{a, b}')");
    pause.reached();
    let at_work = db.another().text("SELECT now()");
    db.another().cancel(&db);
    assert_eq!(job.error().code, "57014");
    assert_eq!((last_run(&db), db.stored("a")), (vec!["b failed".into()], 1000));
    assert!(db.is(&format!("SELECT started_at < '{at_work}' FROM vacuum_ext.history")));
}

#[test]
fn a_second_job_passes_the_first_and_a_dropped_table_is_skipped() {
    let (_cluster, db) = bloated(&[], &["gone", "a", "b"]);
    let (second, pause) = (db.another(), db.pause_at("planned"));
    let first = db.spawn("CALL vacuum_ext.maintain(tables => '{public.*}')");
    pause.reached();
    second.run(
        "DROP TABLE gone; CALL vacuum_ext.maintain(tables => '{a, b}', lock_timeout => '1 h')",
    );
    assert_eq!(last_run(&second), ["b locked", "a done"]);
    pause.release();
    first.rows();
    let firsts = "SELECT relation || ' ' || outcome FROM vacuum_ext.history
                  WHERE run_id = (SELECT min(run_id) FROM vacuum_ext.job_history)";
    assert_eq!(db.column(firsts), ["public.b done"]);
    assert!(db.notices().is_empty());
}

#[test]
fn more_partitions_than_locks_are_taken_one_at_a_time() {
    let (_cluster, db) = bloated(&["max_locks_per_transaction = 10", "max_connections = 10"], &[]);
    db.run(
        "CREATE TABLE t (id int) PARTITION BY LIST (id);
         DO $$ BEGIN FOR i IN 1..2500 LOOP
             EXECUTE format('CREATE TABLE t%s PARTITION OF t FOR VALUES IN (%1$s)', i);
             EXECUTE format('INSERT INTO t%s VALUES (%1$s)', i);
             COMMIT;
         END LOOP; END $$",
    );
    assert_eq!(db.error("DO $$ BEGIN LOCK t; END $$").code, "53200");
    for call in ["maintain(tables => '{t}', and_analyze => false)", "run('t')"] {
        db.run(&format!("SELECT vacuum_ext.reset_history(); CALL vacuum_ext.{call}"));
        let done = "SELECT count(*) FROM vacuum_ext.history WHERE outcome = 'done' AND workers = 0";
        assert_eq!(db.int(done), 2500, "{call}");
        assert_eq!(db.int("SELECT sum(relallvisible) FROM pg_class WHERE relispartition"), 2500);
    }
}
