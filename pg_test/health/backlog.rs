//! Tables with too many dead rows, in any database.

use super::start;
use crate::support::{Cluster, Row, Session};

/// 72 MB of dead rows, and 25 live ones.
const QUEUE: &str = r#"
    CREATE SCHEMA "App"; CREATE UNLOGGED TABLE "App".queue (id int, pad char(2000));
    ALTER TABLE "App".queue ALTER pad SET STORAGE plain; VACUUM FULL "App".queue;
    INSERT INTO "App".queue SELECT i, '' FROM generate_series(1, 36000) i"#;
const DRAIN: &str = r#"DELETE FROM "App".queue WHERE id > 25; SELECT pg_stat_force_next_flush()"#;

fn with_queue(cluster: &Cluster, database: &str) -> Session {
    _ = cluster.connect().try_run(&format!("CREATE DATABASE {database}"));
    let there = cluster.connect_to(database, "postgres");
    there.run(QUEUE);
    there
}

#[test]
fn a_queue_behind_an_old_transaction_shows_with_its_bytes_and_its_holder() {
    for database in ["postgres", "far"] {
        let (cluster, db, watcher) = start(&[]);
        let there = with_queue(&cluster, database);
        let (holder, _bystander) =
            (there.old_snapshot(), cluster.connect_to("template1", "postgres").old_snapshot());
        there.run(DRAIN);
        watcher.assert_well();
        there.run(r#"VACUUM "App".queue"#);
        let finding =
            watcher.trouble("backlog", &["35975 dead rows", &format!("backend {}", holder.pid)]);
        assert_eq!(
            [finding.text("database"), finding.text("subject")],
            [database, r#""App".queue"#]
        );
        let size = there.int(r#"SELECT pg_relation_size('"App".queue')"#);
        assert!((size * 95 / 100..=size).contains(&finding.int("value")), "{finding:?}");

        db.run("CREATE ROLE plain LOGIN");
        let seen = cluster.connect_to("postgres", "plain").check("backlog");
        assert!(database == "postgres" || !format!("{seen:?}").contains("queue"), "{seen:?}");
        there.run(r#"BEGIN; LOCK "App".queue"#);
        watcher.trouble("backlog", &[&format!("backend {}", holder.pid)]);
        there.run("LOCK pg_namespace");
        if database == "far" {
            assert_eq!(
                watcher.check("backlog").text("severity"),
                "ok",
                "it cannot know, and does not wait"
            );
        }
        there.run("ROLLBACK");

        db.paste(&finding);
        watcher.wait_until_ok("backlog");
    }
}

#[test]
fn dead_rows_that_nobody_removes_show_after_ample_time() {
    for database in ["postgres", "far"] {
        let (cluster, db, watcher) = start(&[]);
        with_queue(&cluster, database).run(DRAIN);
        // It began after the deletion, and so keeps nothing.
        let _innocent = cluster.connect_to(database, "postgres").old_snapshot();
        watcher.assert_well();
        watcher.inject("week_later=on");
        db.paste(&watcher.trouble("backlog", &["ample time"]));
        watcher.assert_well();
    }
}

#[test]
fn a_tables_own_threshold_and_its_free_space_count() {
    let (cluster, _db, watcher) = start(&[]);
    let there = with_queue(&cluster, "far");
    let lasts = || {
        watcher.run("RESET vacuum_ext.inject");
        watcher.check("backlog");
        watcher.inject("week_later=on");
        watcher.check("backlog").text("severity") != "ok"
    };
    there.run(DRAIN);
    for (threshold, shows) in [(18_000, false), (17_000, true)] {
        there.run(&format!(
            r#"ALTER TABLE "App".queue SET (autovacuum_vacuum_threshold = {threshold})"#
        ));
        assert_eq!(lasts(), shows, "{threshold}");
    }
    there.run(
        r#"ALTER TABLE "App".queue RESET (autovacuum_vacuum_threshold); VACUUM (TRUNCATE off) "App".queue;
           INSERT INTO "App".queue SELECT generate_series(26, 40000)"#,
    );
    there.run(DRAIN);
    assert!(!lasts());
}

#[test]
fn a_queue_shows_behind_a_transaction_that_has_outlasted_the_naptime_before_any_vacuum() {
    let (cluster, db, watcher) = start(&["autovacuum = off", "autovacuum_naptime = 1"]);
    let there = with_queue(&cluster, "postgres");
    let holder = there.old_snapshot();
    there.run(&format!("{DRAIN}; SELECT pg_sleep(1)"));
    db.paste(&watcher.trouble("backlog", &[&format!("backend {}", holder.pid)]));
    watcher.wait_until_ok("backlog");
}

/// The queue has been drained a week ago.
fn overdue(database: &str) -> (Cluster, Session, Session) {
    let (cluster, db, watcher) =
        start(&["autovacuum_vacuum_cost_delay = 100", "autovacuum_vacuum_cost_limit = 1"]);
    with_queue(&cluster, database).run(DRAIN);
    watcher.assert_well();
    watcher.inject("week_later=on");
    (cluster, db, watcher)
}

fn wait_for_problem(watcher: &Session, words: &str) -> Row {
    watcher.wait_until(&format!(
        "SELECT problem ~ '{words}' FROM vacuum_ext.health() WHERE check_name = 'backlog'"
    ));
    watcher.trouble("backlog", &[words, "throttle"])
}

#[test]
fn a_plain_vacuum_that_does_not_keep_up_is_named_with_its_own_setting() {
    let (cluster, db, watcher) = overdue("far");
    let slow = cluster.connect_to("far", "postgres");
    slow.run("SET vacuum_cost_delay = 100; SET vacuum_cost_limit = 1");
    let run = slow.spawn(r#"VACUUM "App".queue"#);
    let finding = wait_for_problem(&watcher, &format!("process {}", slow.pid));
    assert!(finding.text("remedy").contains("lower vacuum_cost_delay"), "{finding:?}");
    db.cancel(&slow);
    run.error();
    slow.run(r#"SET vacuum_cost_delay = 0; VACUUM "App".queue"#);
    watcher.wait_until_ok("backlog");
}

#[test]
fn a_launcher_that_does_not_keep_up_does_with_a_higher_limit() {
    let (_cluster, db, watcher) = overdue("far");
    db.run("SELECT vacuum_ext.start('{far}', '{*.queue}', max_cost_limit => 1)");
    let finding = wait_for_problem(&watcher, "in process");
    assert!(finding.text("remedy").contains("Raise max_cost_limit"), "{finding:?}");
    db.run("SELECT vacuum_ext.start('{far}', '{*.queue}', cost_limit => 10000, max_cost_limit => 10000)");
    watcher.wait_until_ok("backlog");
}

#[test]
fn a_job_that_does_not_keep_up_does_with_a_higher_limit() {
    let (_cluster, db, watcher) = overdue("far");
    let other = db.another();
    let job =
        "CALL vacuum_ext.maintain(databases => '{far}', tables => '{*.queue}', cost_delay_ms => 20";
    let slow = db.spawn(&format!("{job}, cost_limit => 1)"));
    let finding = wait_for_problem(&watcher, "in process");
    assert!(finding.text("remedy").contains("of the job"), "{finding:?}");
    other.cancel(&db);
    slow.error();
    watcher.wait_until("SELECT count(*) = 0 FROM pg_stat_progress_vacuum");
    db.run(&format!("{job}, cost_limit => 10000)"));
    watcher.wait_until_ok("backlog");
}

#[test]
fn an_autovacuum_that_does_not_keep_up_is_replaced_even_if_it_is_forced() {
    for (database, is_forced) in [("far", true), ("postgres", false), ("postgres", true)] {
        let (cluster, db, watcher) = overdue(database);
        if is_forced {
            let there = cluster.connect_to(database, "postgres");
            there.run(r#"ALTER TABLE "App".queue SET (autovacuum_freeze_max_age = 100000)"#);
            db.burn_xids(100_100);
        }
        db.run("ALTER SYSTEM SET autovacuum_naptime = 1; SELECT pg_reload_conf()");
        db.run("SET lock_timeout = '30s'");
        db.paste(&wait_for_problem(&watcher, "Autovacuum worker"));
        watcher.wait_until_ok("backlog");
    }
}

#[test]
fn a_role_that_may_not_know_the_table_is_sent_to_one_that_may() {
    let (cluster, db, watcher) = overdue("far");
    db.run("CREATE ROLE plain LOGIN");
    let plain = cluster.connect_to("postgres", "plain");
    plain.inject("week_later=on");
    let seen = plain.trouble("backlog", &["ample time"]);
    assert!(seen.text("subject") == "a table" && seen.text("remedy").contains("pg_monitor"));
    let rows = watcher.rows(seen.text("remedy"));
    db.paste(rows.iter().find(|row| row.text("subject") == r#""App".queue"#).unwrap());
    plain.wait_until_ok("backlog");
}

#[test]
fn progress_names_a_table_in_another_database_under_the_jobs_run_id() {
    let (cluster, db, watcher) = start(&[]);
    db.run("CREATE DATABASE far TEMPLATE template0; CREATE ROLE plain LOGIN");
    let there = cluster.connect_to("far", "postgres");
    there.run("CREATE EXTENSION vacuum_ext; CREATE TABLE t AS SELECT generate_series(1, 9000) id; CREATE INDEX t_id ON t (id)");
    there.run("DELETE FROM t WHERE id % 2 = 0; SELECT pg_advisory_lock(1)");
    db.inject("index_cleanup=hold(1)");
    let job = db.spawn("CALL vacuum_ext.maintain(databases => '{far}', tables => '{t}')");
    watcher.wait_until("SELECT true FROM pg_locks WHERE locktype = 'advisory' AND NOT granted");
    let row = watcher.row("SELECT * FROM vacuum_ext.progress");
    assert_eq!(
        [row.text("database"), row.text("relation"), row.text("index")],
        ["far", "public.t", "public.t_id"]
    );
    let oids =
        there.text("SELECT (oid, 't'::regclass::oid) FROM pg_database WHERE datname = 'far'");
    assert!(
        cluster
            .connect_to("postgres", "plain")
            .rows(&format!("SELECT vacuum_ext.relation_name{oids}"))
            .is_empty()
    );
    there.run("SELECT pg_advisory_unlock(1)");
    job.rows();
    for store in [&db, &there] {
        assert_eq!(
            store.int("SELECT run_id FROM vacuum_ext.history WHERE relation = 'public.t'"),
            row.int("run_id")
        );
    }
}

#[test]
fn no_holder_is_blamed_for_a_rollback_and_a_standby_has_no_backlog() {
    let (mut cluster, db, watcher) = start(&[]);
    db.run(QUEUE);
    let report = db.old_snapshot();
    db.run(r#"TRUNCATE "App".queue; VACUUM "App".queue"#);
    db.run(
        r#"BEGIN; INSERT INTO "App".queue SELECT i, '' FROM generate_series(1, 36000) i; ROLLBACK"#,
    );
    db.run("SELECT pg_stat_force_next_flush()");
    watcher.wait_until("SELECT value > 0 FROM vacuum_ext.health() WHERE check_name = 'backlog'");
    watcher.assert_well();

    db.run(r#"ALTER TABLE "App".queue SET LOGGED; INSERT INTO "App".queue SELECT i, '' FROM generate_series(1, 36000) i"#);
    db.run(DRAIN);
    watcher.wait_until("SELECT value > 0 FROM vacuum_ext.health() WHERE check_name = 'backlog'");
    drop((db, watcher, report));
    cluster.stop();
    std::fs::write(cluster.data().join("standby.signal"), "").unwrap();
    cluster.launch_with(&[]);
    assert_eq!(cluster.connect().check("backlog").int("value"), 0);
}
