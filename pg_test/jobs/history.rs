//! `history` and the saved state: who sees it, what bounds it, and that it harms no vacuum.

use crate::support::{BLOATED, Cluster, Session};

const RUNS: &str = "SELECT count(*) FROM vacuum_ext.history";
const HEAP_RUNS: &str = "SELECT count(*) FROM vacuum_ext.history WHERE relation = 'public.t'";
const SMALL: &str = "CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1)";

fn run_many(db: &Session, times: u32) {
    db.run(&format!(
        "DO $$ BEGIN FOR i IN 1..{times} LOOP CALL vacuum_ext.run('t'); END LOOP; END $$"
    ));
}

#[test]
fn history_holds_the_report_with_names_and_details() {
    let cluster = Cluster::start();
    let db = cluster.connect();
    db.run(BLOATED);
    db.run("DELETE FROM t WHERE id > 4000; SET DateStyle = 'SQL, DMY'");
    let before = db.text("SELECT now()");
    let report = db.vacuum("'t'");
    let row = db.row("SELECT * FROM vacuum_ext.history WHERE relation = 'public.t'");
    let columns = db.column(
        "SELECT attname FROM pg_attribute WHERE attrelid = 'vacuum_ext.report'::regclass
         AND attname NOT IN ('relation', 'indexes_vacuumed', 'details')",
    );
    for column in columns {
        assert_eq!(row.get(&column), report.get(&column), "{column}");
    }
    assert_eq!((row.int("pages_truncated"), db.pages("t")), (140, 100));
    assert_eq!(row.text("indexes_vacuumed"), "{public.t_pkey,public.t_k}");
    assert!(row.text("details").contains("\"scan\"") && report.get("details").is_none());

    db.run("CALL vacuum_ext.run('t')");
    let runs = db.column(&format!(
        "SELECT count(*) || ' ' || max(parent) FROM vacuum_ext.history
         WHERE started_at BETWEEN '{before}' AND now()
         GROUP BY run_id"
    ));
    assert_eq!(runs, ["2 public.t", "2 public.t"]);
}

#[test]
fn a_slow_truncation_does_not_move_started_at() {
    for call in ["SELECT vacuum_ext.vacuum('t')", "CALL vacuum_ext.run('t')"] {
        let cluster = Cluster::start();
        let (db, other) = (cluster.connect(), cluster.connect());
        db.run(&format!("{BLOATED}; DELETE FROM t WHERE id > 4000"));
        let pauses = ["scan_page@0", "truncate"].map(|point| db.pause_at(point));
        let mut times = vec![other.text("SELECT now()")];
        let run = db.spawn(call);
        for pause in pauses {
            pause.reached();
            times.push(other.text("SELECT now() FROM pg_sleep(0.3)"));
            pause.release();
        }
        run.rows();
        let row = db.row(&format!(
            "SELECT started_at BETWEEN '{}' AND '{}' AS in_time, started_at, elapsed_ms
             FROM vacuum_ext.history WHERE relation = 'public.t'",
            times[0], times[1]
        ));
        assert!(row.is("in_time") && row.int("elapsed_ms") >= 600, "{call}: {row:?}, {times:?}");
    }
}

#[test]
fn names_stay_as_they_were_after_a_rename_and_a_drop() {
    let cluster = Cluster::start();
    let db = cluster.connect();
    db.run(
        r#"CREATE TABLE "a,b" (id int); CREATE INDEX "{x\y}" ON "a,b" (id);
           INSERT INTO "a,b" VALUES (1); DELETE FROM "a,b"; CALL vacuum_ext.run('"a,b"');
           ALTER TABLE "a,b" RENAME TO é; CALL vacuum_ext.run('é'); DROP TABLE é"#,
    );
    let names =
        "SELECT concat(relation, indexes_vacuumed[1]) FROM vacuum_ext.history ORDER BY run_id";
    assert_eq!(db.column(names), [r#"public."a,b"public."{x\y}""#, r#"public."é""#]);
    assert_eq!(db.int("SELECT count(DISTINCT relid) FROM vacuum_ext.history"), 1);
}

#[test]
fn a_busy_table_pushes_out_only_its_own_rows_and_dropped_tables_go_in_time() {
    let cluster = Cluster::start();
    let db = cluster.connect();
    db.run(SMALL);
    db.run(
        "CREATE TABLE nightly (id int PRIMARY KEY); CALL vacuum_ext.run('nightly');
         CREATE TABLE gone (id int PRIMARY KEY); CALL vacuum_ext.run('gone'); DROP TABLE gone",
    );
    db.tamper(
        "INSERT INTO vacuum_ext.history_rows (datid, relid, number, run_id, relation)
         SELECT 0, 4000000000 + i, 1, -i, 'older' FROM generate_series(1, 1200) i",
    );
    run_many(&db, 130);
    let counts = "SELECT concat_ws(' ', relation, count(*), min(run_id), max(run_id))
                  FROM vacuum_ext.history GROUP BY relation ORDER BY relation";
    let expected =
        ["older 999 -999 -1", "public.gone 1 2 2", "public.nightly 1 1 1", "public.t 100 33 132"];
    assert_eq!(db.column(counts), expected);
    let kept = db.column("SELECT relid::regclass::text FROM vacuum_ext.state_rows ORDER BY 1");
    assert_eq!(kept, ["nightly", "t"]);
}

#[test]
fn a_role_sees_only_what_it_may_inspect_and_forges_nothing() {
    let cluster = Cluster::start();
    let db = cluster.connect();
    db.run(
        "CREATE ROLE ann LOGIN; CREATE ROLE bob LOGIN; DROP EXTENSION vacuum_ext;
         ALTER DEFAULT PRIVILEGES GRANT ALL ON TABLES TO ann, PUBLIC;
         ALTER DEFAULT PRIVILEGES GRANT ALL ON SEQUENCES TO ann;
         ALTER DEFAULT PRIVILEGES GRANT ALL ON FUNCTIONS TO ann; CREATE EXTENSION vacuum_ext;
         ALTER DEFAULT PRIVILEGES REVOKE ALL ON TABLES FROM ann, PUBLIC;
         CREATE TABLE t (a text); ALTER TABLE t OWNER TO ann;
         CREATE TABLE other (); CALL vacuum_ext.run('other')",
    );
    let [ann, bob] = ["ann", "bob"].map(|role| cluster.connect_to("postgres", role));
    ann.vacuum("'t'");
    assert_eq!([&ann, &bob, &db].map(|session| session.int(RUNS)), [2, 0, 3]);
    for forgery in [
        "REFRESH MATERIALIZED VIEW vacuum_ext.state_rows WITH NO DATA",
        "SELECT * FROM vacuum_ext.rows_of('history_rows') AS kept (relid oid)",
        "SELECT vacuum_ext.reset_history()",
        "SELECT * FROM vacuum_ext.history_rows",
        "SELECT setval('vacuum_ext.run_id', 1)",
    ] {
        assert_eq!(ann.error(forgery).code, "42501", "{forgery}");
    }
    assert_eq!(ann.error("DELETE FROM vacuum_ext.history").code, "55000");
    db.run("GRANT pg_stat_scan_tables TO bob; ALTER TABLE t OWNER TO postgres");
    assert_eq!([ann.int(RUNS), bob.int(RUNS)], [0, 3]);
}

#[test]
fn an_error_that_quotes_a_row_is_shown_only_to_the_owner() {
    let cluster = Cluster::start();
    let db = cluster.connect();
    db.run(
        "CREATE ROLE ann LOGIN; CREATE ROLE bob LOGIN IN ROLE pg_stat_scan_tables;
         CREATE TABLE t AS SELECT 'secret' word; ALTER TABLE t OWNER TO ann;
         CREATE STATISTICS fails ON (word::int) FROM t",
    );
    db.error("CALL vacuum_ext.maintain(tables => '{t}', and_analyze => true)");
    let quotes = ["postgres", "ann", "bob"].map(|role| {
        cluster.connect_to("postgres", role).text(
            "SELECT (error ~ 'secret', (to_jsonb(h) - 'error')::text ~ 'secret')
             FROM vacuum_ext.history h WHERE outcome = 'failed'",
        )
    });
    assert_eq!(quotes, ["(t,f)", "(t,f)", "(,f)"]);
}

#[test]
fn an_ordinary_role_dumps_and_restores_its_database_without_history() {
    let cluster = Cluster::start();
    let db = cluster.connect();
    db.run("CREATE ROLE ann LOGIN; CREATE DATABASE shop OWNER ann; CREATE DATABASE copy OWNER ann");
    for database in ["shop", "copy"] {
        cluster.connect_to(database, "postgres").run("CREATE EXTENSION vacuum_ext");
    }
    let ann = cluster.connect_to("shop", "ann");
    ann.run(SMALL);
    ann.vacuum("'t'");
    let dump = |options: &[&str]| {
        let dump = cluster.tool("pg_dump").args(options).args(["-Uann", "shop"]).output().unwrap();
        assert!(dump.status.success(), "{dump:?}");
        String::from_utf8(dump.stdout).unwrap()
    };
    assert!(!dump(&[]).contains("_rows"));
    // The schema and the extension's comment are the superuser's to restore.
    let file = cluster.data().join("dump.sql");
    std::fs::write(&file, dump(&["--no-comments", "--exclude-schema=vacuum_ext"])).unwrap();
    let mut psql = cluster.tool("psql");
    let restore = psql.args(["-XvON_ERROR_STOP=1", "-Uann", "-dcopy", "-f"]).arg(file).output();
    assert!(restore.as_ref().unwrap().status.success(), "{restore:?}");
    let copy = cluster.connect_to("copy", "ann");
    assert_eq!([ann.int(RUNS), copy.int(RUNS), copy.int("SELECT count(*) FROM t")], [1, 0, 1]);
}

#[test]
fn a_failure_to_write_history_is_a_warning() {
    let cluster = Cluster::start();
    let (db, other) = (cluster.connect(), cluster.connect());
    for (harm, cure) in [
        ("BEGIN; REINDEX TABLE vacuum_ext.history_rows", "COMMIT"),
        (
            "CREATE UNIQUE INDEX odd ON vacuum_ext.history_rows (run_id)",
            "DROP INDEX vacuum_ext.odd",
        ),
        (
            "ALTER TABLE vacuum_ext.state_rows RENAME TO x",
            "ALTER TABLE vacuum_ext.x RENAME TO state_rows",
        ),
    ] {
        for call in ["SELECT vacuum_ext.vacuum('t')", "CALL vacuum_ext.run('t')"] {
            db.run(BLOATED);
            other.run(harm);
            db.run(call);
            other.run(cure);
            let notices = db.notices();
            assert!(
                notices.len() == 1 && notices[0].message.contains("not recorded"),
                "{notices:?}"
            );
            assert_eq!((db.stored("t"), db.int(RUNS)), (6400, 0));
            db.run("DROP TABLE t");
        }
    }
}

/// Records a job, and requires an entry for each row in every index that inserts maintain.
#[track_caller]
fn assert_recorded_and_indexed(db: &Session) {
    let before = db.int(RUNS);
    db.run("CALL vacuum_ext.maintain(tables => '{t}', disable_page_skipping => true)");
    assert_eq!(db.int(RUNS), before + 1, "{:?}", db.notices());
    assert!(db.notices().is_empty());
    let indexes = db.rows(
        "SELECT indexrelid::regclass AS index, indrelid::regclass AS heap,
             coalesce(pg_get_expr(indpred, indrelid), 'true') AS predicate
         FROM pg_index WHERE indrelid::regclass::text ~ '^vacuum_ext' AND indisready",
    );
    for row in indexes {
        let [index, heap, predicate] = ["index", "heap", "predicate"].map(|name| row.text(name));
        let missing = db.int(&format!(
            "SELECT count(*) FROM {heap} WHERE {predicate} AND ctid NOT IN (
                 SELECT unnest(coalesce(tids, ARRAY[htid]))
                 FROM generate_series(1, oracle.pages('{index}')::int - 1) block,
                     bt_page_items('{index}', block) WHERE htid IS NOT NULL)"
        ));
        assert_eq!(missing, 0, "{index}");
    }
}

#[test]
fn recording_goes_on_after_an_interrupted_reindex() {
    // Each holds the rebuild up at another stage.
    for (hold, leftover) in [
        ("SELECT vacuum_ext.reset_history()", "ccnew f"),
        ("SELECT 1", "ccnew t"),
        (
            "SELECT FROM vacuum_ext.history, vacuum_ext.job_history, vacuum_ext.state_rows",
            "ccold t",
        ),
    ] {
        let cluster = Cluster::start();
        let (db, holder, rebuilder) = (cluster.connect(), cluster.connect(), cluster.connect());
        db.run(SMALL);
        for view in ["history_rows", "state_rows", "job_rows"] {
            let level = if leftover == "ccnew t" { "REPEATABLE READ" } else { "READ COMMITTED" };
            holder.run(&format!("BEGIN ISOLATION LEVEL {level}; {hold}"));
            let rebuild = rebuilder.spawn(&format!("REINDEX TABLE CONCURRENTLY vacuum_ext.{view}"));
            db.wait_until_blocked(&rebuilder);
            db.cancel(&rebuilder);
            assert_eq!(rebuild.error().code, "57014");
            holder.run("ROLLBACK");
        }
        let left = db.column(
            "SELECT concat(right(indexrelid::regclass::text, 5), ' ', indisready) FROM pg_index
             WHERE indrelid::regclass::text ~ '^vacuum_ext' AND NOT indisvalid",
        );
        assert_eq!(left, [leftover; 3]);
        (0..2).for_each(|_| assert_recorded_and_indexed(&db));
    }
}

#[test]
fn an_index_that_a_user_adds_is_kept_up_and_never_taken_for_the_key() {
    let cluster = Cluster::start();
    let db = cluster.connect();
    db.run(SMALL);
    // The rebuild puts our own index last.
    db.run(
        "CREATE INDEX ON vacuum_ext.history_rows (lower(relation));
         CREATE INDEX ON vacuum_ext.job_rows (started_at) WHERE outcome = 'done';
         CREATE UNIQUE INDEX ON vacuum_ext.history_rows (datid, relid, number, run_id) WHERE run_id < 0;
         CREATE UNIQUE INDEX ON vacuum_ext.history_rows (datid, relid, number DESC, run_id);
         REINDEX INDEX CONCURRENTLY vacuum_ext.history_rows_key",
    );
    (0..3).for_each(|_| assert_recorded_and_indexed(&db));
    assert_eq!(
        db.column("SELECT number FROM vacuum_ext.history_rows ORDER BY run_id"),
        ["1", "2", "3"]
    );
}

#[test]
fn overlapping_runs_neither_wait_nor_fail_under_any_isolation() {
    let cluster = Cluster::start();
    let db = cluster.connect();
    db.run(SMALL);
    run_many(&db, 100);
    for level in ["READ COMMITTED", "REPEATABLE READ", "SERIALIZABLE", "SERIALIZABLE, READ ONLY"] {
        let (first, second) = (cluster.connect(), cluster.connect());
        for session in [&first, &second] {
            session.run(&format!(
                "SET SESSION CHARACTERISTICS AS TRANSACTION ISOLATION LEVEL {level}"
            ));
        }
        db.run("REINDEX TABLE t; SELECT pg_advisory_lock(1)");
        let before = db.int("SELECT max(run_id) FROM vacuum_ext.history");
        // Both have written, and trimmed the same rows, before either commits.
        let sql = "SELECT pg_advisory_xact_lock_shared(1) FROM vacuum_ext.vacuum('t')";
        let pending = [&first, &second].map(|session| {
            let run = session.spawn(sql);
            db.wait_until(&format!(
                "SELECT wait_event = 'advisory' FROM pg_stat_activity WHERE pid = {}",
                session.pid
            ));
            run
        });
        db.run("SELECT pg_advisory_unlock(1)");
        pending.into_iter().for_each(|run| _ = run.rows());
        second.run("CALL vacuum_ext.run('t')");
        assert_eq!(db.int(&format!("{RUNS} WHERE run_id > {before}")), 3, "{level}");
        assert!(first.notices().is_empty() && second.notices().is_empty(), "{level}");
    }
    assert_eq!(db.int(HEAP_RUNS), 104);
    db.run("REINDEX TABLE t; CALL vacuum_ext.run('t')");
    assert_eq!(db.int("SELECT count(*) FROM vacuum_ext.state_rows"), 1);
}

#[test]
fn a_run_does_not_wait_for_a_missing_synchronous_standby() {
    let cluster =
        Cluster::with(&["synchronous_standby_names = absent", "synchronous_commit = local"]);
    let db = cluster.connect();
    db.run(SMALL);
    db.run("SET synchronous_commit = on; CALL vacuum_ext.run('t')");
    assert_eq!((db.int(RUNS), db.text("SHOW synchronous_commit")), (1, "on".into()));
}

#[test]
fn one_statement_records_many_calls_and_a_stock_standby_shows_them() {
    let primary = Cluster::start();
    let db = primary.connect();
    db.run(SMALL);
    db.run("SELECT vacuum_ext.vacuum('t', workers => n) FROM generate_series(0, 2) n");
    let standby = primary.stock_standby(&[]);
    standby.catch_up(&primary);
    assert_eq!(standby.connect().int("SELECT count(DISTINCT run_id) FROM vacuum_ext.history"), 3);
}

#[test]
fn a_run_that_is_terminated_has_a_row() {
    let cluster = Cluster::start();
    let (db, watcher) = (cluster.connect(), cluster.connect());
    db.run(BLOATED);
    for point in ["scan_page@9", "indexes_done", "relstats"] {
        let db = db.another();
        db.inject(&format!("leader/{point}=exit"));
        db.error(
            "CALL vacuum_ext.run('t', workers => 1, strategy => 'complete', time_budget => '1 h')",
        );
        db.another().run("DELETE FROM t WHERE id % 3 = 1");
    }
    let recorded = "SELECT count(*) = 3 FROM vacuum_ext.history WHERE outcome = 'failed' AND error ~ 'terminated'";
    watcher.wait_until(recorded);
    watcher.assert_nothing_left();
}
