//! What a run must leave as it was: replication, the session, the cluster's snapshots, auditing.

use super::{MAINTAIN, start, start_with};
use crate::api::intercept::INTERCEPT;
use crate::support::{BLOATED, Cluster, Session};

const RUNS: &str = "SELECT count(*) FROM vacuum_ext.history";
const RESET: &str = "SELECT vacuum_ext.reset_history()";

#[test]
fn a_subscriber_to_all_tables_goes_on_and_history_survives_a_crash() {
    let (mut publisher, db) = start_with(
        &["wal_level = logical"],
        "DROP EXTENSION vacuum_ext; CREATE TABLE t (id int PRIMARY KEY); CREATE PUBLICATION p FOR ALL TABLES",
    );
    let (_subscriber, copy) =
        start("DROP EXTENSION vacuum_ext; CREATE TABLE t (id int PRIMARY KEY)");
    let host = db.text("SHOW unix_socket_directories");
    copy.run(&format!(
        "CREATE SUBSCRIPTION s CONNECTION 'host={host} user=postgres' PUBLICATION p"
    ));
    db.run("CREATE EXTENSION vacuum_ext; CALL vacuum_ext.run('t'); INSERT INTO t VALUES (1)");
    assert_eq!(db.column("SELECT tablename FROM pg_publication_tables"), ["t"]);
    copy.wait_until("SELECT count(*) = 1 FROM t");
    db.flush_wal();
    publisher.crash();
    assert_eq!(publisher.connect().int(RUNS), 1);
}

#[test]
fn history_is_emptied_by_a_role_that_may_reset_it_and_not_by_a_refresh() {
    let (cluster, db) = start("CREATE TABLE t (id int PRIMARY KEY); CREATE ROLE ann LOGIN");
    let logs = ["history", "state_rows", "job_history"];
    let counts = || logs.map(|log| db.int(&format!("SELECT count(*) FROM vacuum_ext.{log}")));
    db.run("CALL vacuum_ext.run('t'); CALL vacuum_ext.maintain(tables => '{}')");
    for rows in ["history_rows", "state_rows", "job_rows"] {
        db.run(&format!("REFRESH MATERIALIZED VIEW vacuum_ext.{rows}"));
    }
    let ann = cluster.connect_to("postgres", "ann");
    assert_eq!(ann.error(RESET).code, "42501");
    db.run("GRANT EXECUTE ON FUNCTION vacuum_ext.reset_history TO ann");
    ann.run(&format!("BEGIN; {RESET}; ROLLBACK; BEGIN READ ONLY"));
    assert_eq!(ann.error(RESET).code, "25006");
    assert_eq!(counts(), [1, 1, 1]);
    ann.run(&format!("ROLLBACK; BEGIN; {RESET}; {RESET}; COMMIT"));
    assert_eq!(counts(), [0, 0, 0]);
}

#[test]
fn a_job_that_runs_through_a_reset_is_recorded() {
    for commits_first in [true, false] {
        let (cluster, db) =
            start(&format!("{BLOATED}; CREATE TABLE u (); CALL vacuum_ext.run('u')"));
        let (pause, other) = (db.pause_at("scan_done"), cluster.connect());
        let job = db.spawn("CALL vacuum_ext.maintain(tables => '{t}', process_toast => false)");
        pause.reached();
        other.run(&format!("BEGIN; {RESET}"));
        if commits_first {
            other.run("COMMIT");
        }
        pause.release();
        job.rows();
        other.run("COMMIT");
        assert!(db.notices().is_empty());
        assert_eq!(db.column("SELECT relation FROM vacuum_ext.history"), ["public.t"]);
        assert_eq!(db.column("SELECT outcome FROM vacuum_ext.job_history"), ["done"]);
        assert_eq!(db.stored("t"), 6400);
    }
}

#[test]
fn lastval_is_still_the_callers() {
    let (_cluster, db) =
        start(&format!("{BLOATED}; CREATE SEQUENCE s START 77; SELECT nextval('s')"));
    for statement in ["SELECT vacuum_ext.vacuum('t')", "CALL vacuum_ext.run('t')"] {
        db.run(statement);
        assert_eq!(db.int("SELECT lastval()"), 77);
    }
    assert_eq!(db.column("SELECT DISTINCT run_id FROM vacuum_ext.history ORDER BY 1"), ["1", "2"]);
}

/// Whether a snapshot that is taken while `sql` lingers has to consult `pg_subtrans`.
fn overflows(cluster: &Cluster, db: &Session, sql: &str) -> bool {
    let other = db.another();
    other.run("SELECT pg_advisory_lock(1)");
    let run = db.spawn(&format!("SELECT pg_advisory_xact_lock(1) FROM ({sql}) done"));
    other.wait_until("SELECT true FROM pg_locks WHERE locktype = 'advisory' AND NOT granted");
    other.run("SELECT pg_current_xact_id(); BEGIN");
    let file = cluster.data().join("pg_snapshots").join(other.text("SELECT pg_export_snapshot()"));
    let snapshot = std::fs::read_to_string(file).unwrap();
    other.run("COMMIT; SELECT pg_advisory_unlock(1)");
    run.rows();
    assert!(snapshot.contains("sof:"), "{snapshot}");
    snapshot.contains("sof:1")
}

#[test]
fn one_statement_with_many_calls_does_not_overflow_the_subtransaction_cache() {
    let (cluster, db) = start("CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1)");
    for arguments in ["", ", and_analyze => true, time_budget => '1 h'"] {
        let calls = format!(
            "SELECT count(*) FROM generate_series(1, 100) n, vacuum_ext.vacuum('t', n * 0{arguments})"
        );
        assert!(!overflows(&cluster, &db, &calls), "{arguments}");
    }
    assert_eq!(db.int("SELECT max(run_id) FROM vacuum_ext.history"), 200);
    assert_eq!(db.int("SELECT pg_stat_get_analyze_count('t'::regclass)"), 100);
}

#[test]
fn pg_stat_statements_does_not_keep_vacuum_from_us() {
    for libraries in ["pg_stat_statements", "auto_explain, pg_stat_statements, vacuum_ext"] {
        let (_cluster, db) = start_with(
            &[&format!("shared_preload_libraries = '{libraries}'")],
            &format!("{BLOATED}; {INTERCEPT}"),
        );
        db.run("VACUUM (VERBOSE) t");
        let said = db.notices();
        assert!(said.iter().all(|line| line.message.starts_with("vacuum_ext:")), "{said:?}");
        assert_eq!((db.stored("t"), db.int(RUNS)), (6400, 2));
    }
}

/// The auditor is `pg_stat_statements` under another name, with settings of its own. The two share
/// their counters, and only the auditor counts.
#[test]
fn a_hook_that_was_loaded_before_ours_sees_vacuum() {
    for libraries in ["AUDITOR, pg_stat_statements", "pg_stat_statements, AUDITOR"] {
        let (mut cluster, db) = start(&format!("CREATE EXTENSION pg_stat_statements; {BLOATED}"));
        let folder = db.text("SELECT setting FROM pg_config WHERE name = 'PKGLIBDIR'");
        let mut code = std::fs::read(format!("{folder}/pg_stat_statements.so")).unwrap();
        let (old, new) = (b"pg_stat_statements.", b"an_auditing_module.");
        for at in 0..code.len() {
            if code[at..].starts_with(old) {
                code[at..at + new.len()].copy_from_slice(new);
            }
        }
        let auditor = cluster.data().join("auditor.so");
        std::fs::write(&auditor, code).unwrap();
        drop(db);
        cluster.stop();
        let libraries = libraries.replace("AUDITOR", auditor.to_str().unwrap());
        let preload = format!("shared_preload_libraries = '{libraries}'");
        cluster.launch_with(&[&preload]);

        let db = cluster.connect();
        let seen =
            "SELECT coalesce(sum(calls), 0) FROM pg_stat_statements WHERE query ~ '^VACUUM t'";
        db.run(&format!("SET pg_stat_statements.track = none; {INTERCEPT}; VACUUM t"));
        assert_eq!((db.int(seen), db.stored("t"), db.int(RUNS)), (1, 6400, 0));
        db.told("NOTICE", &["auditor"]);
        db.run("SET vacuum_ext.bypass_hooks = on; VACUUM t");
        assert_eq!((db.int(seen), db.int(RUNS)), (1, 2));
        db.run("SET ROLE pg_monitor");
        assert_eq!(db.error("SET vacuum_ext.bypass_hooks = on").code, "42501");
    }
}

#[test]
fn a_hook_that_was_loaded_after_ours_sees_vacuum_too() {
    let (_cluster, db) = start_with(
        &["shared_preload_libraries = 'vacuum_ext, pg_stat_statements'"],
        &format!("CREATE EXTENSION pg_stat_statements; {BLOATED}; {INTERCEPT}"),
    );
    db.run("VACUUM t");
    let seen = db.int("SELECT calls FROM pg_stat_statements WHERE query ~ '^VACUUM t'");
    assert_eq!((seen, db.int(RUNS)), (1, 2));
}

/// A B-tree compares keys to delete a page. The leader is held, so that a worker has every chance.
#[test]
fn support_functions_that_are_not_parallel_safe_run_in_the_leader() {
    let subtransaction = "BEGIN NULL; EXCEPTION WHEN division_by_zero THEN END;";
    for (label, body, workers) in [("RESTRICTED", "", 1), ("UNSAFE", subtransaction, 0)] {
        let (_cluster, db) = start(&format!(
            "CREATE FUNCTION compare(a int, b int) RETURNS int IMMUTABLE PARALLEL {label}
             LANGUAGE plpgsql AS $$ BEGIN
                 IF current_setting('test.leader', true) <> '' THEN
                     ASSERT current_setting('test.leader') = pg_backend_pid()::text, 'in a worker';
                     RAISE NOTICE 'compared'; {body}
                 END IF;
                 RETURN btint4cmp(a, b); END $$;
             CREATE OPERATOR CLASS own FOR TYPE int USING btree AS OPERATOR 1 <, OPERATOR 2 <=,
                 OPERATOR 3 =, OPERATOR 4 >=, OPERATOR 5 >, FUNCTION 1 compare(int, int);
             CREATE TABLE t AS SELECT generate_series(1, 4000) id;
             CREATE INDEX ON t (id own); CREATE INDEX ON t (id own); DELETE FROM t WHERE id < 3000;
             SELECT set_config('test.leader', pg_backend_pid()::text, false)"
        ));
        let pauses = ["leader/scan_done", "leader/index"].map(|point| db.pause_at(point));
        let run = db.spawn_vacuum("'t', workers => 1");
        for pause in pauses {
            pause.reached();
            let idle = format!(
                "SELECT count(*) = {workers} FROM pg_stat_activity
                 WHERE leader_pid = {} AND wait_event_type = 'Extension' AND pg_sleep(0.2) IS NOT NULL",
                db.pid
            );
            db.another().wait_until(&idle);
            pause.release();
        }
        assert_eq!(run.row().int("workers"), workers);
        db.told("NOTICE", &["compared"]);
    }
}

/// Minor releases before 15.16 and its contemporaries announce an in-place update only at commit.
#[test]
fn another_backend_does_not_undo_our_update_of_pg_class_while_the_caller_lingers() {
    let (_cluster, db) = start(BLOATED);
    let other = db.another();
    db.burn_xids(100);
    other.run("SELECT FROM t LIMIT 1; SELECT pg_advisory_lock(1)");
    let run = db.spawn(
        "SELECT pg_advisory_lock(1) FROM vacuum_ext.vacuum('t', \"freeze\" => true) LIMIT 1",
    );
    other.wait_until_blocked(&db);
    other.run("ALTER TABLE t SET (fillfactor = 90)");
    assert_eq!(other.class("t", "(reltuples, age(relfrozenxid) < 100)"), "(6400,t)");
    other.run("SELECT pg_advisory_unlock(1)");
    run.rows();
}

#[test]
fn inheritance_children_are_mentioned_by_run_and_found_by_maintain() {
    let (_cluster, db) = start(
        "CREATE TABLE t (id int); CREATE SCHEMA chunks; CREATE TABLE chunks.one () INHERITS (t);
         CREATE TABLE chunks.two () INHERITS (chunks.one);
         INSERT INTO chunks.two SELECT generate_series(1, 1000); DELETE FROM t",
    );
    db.run("CALL vacuum_ext.run('t')");
    db.told("NOTICE", &["left out the 2 inheritance children of public.t"]);
    assert!(db.vacuum("'t'").text("reason").contains("children were left out"));
    db.run("CALL vacuum_ext.maintain(exclude => '{t}')");
    assert_eq!(db.stored("chunks.two"), 1000);
    db.run(MAINTAIN);
    assert_eq!(db.stored("chunks.two"), 0);
}
