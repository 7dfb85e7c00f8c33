//! Real pg_cron jobs, where the server has it.

use super::databases::{ROWS, add_databases, stubs_and_rows};
use super::{bloated, last_job, newest};
use crate::support::{Cluster, Row, Session};

/// Runs each job once, as its role, and returns a session for afterwards.
fn run_jobs(cluster: &mut Cluster, mode: &str, jobs: &[(&str, &str)]) -> (Session, Vec<Row>) {
    let socket = cluster.connect().text("SHOW unix_socket_directories");
    cluster.stop();
    cluster.launch_with(&[
        "shared_preload_libraries = pg_cron",
        &format!("cron.host = '{socket}'"),
        &format!("cron.use_background_workers = {mode}"),
    ]);
    // The launcher starts `@reboot` jobs before it first sleeps, and must find none yet.
    let db = cluster.connect();
    db.wait_until(
        "SELECT true FROM pg_stat_activity
         WHERE backend_type = 'pg_cron launcher' AND wait_event_type = 'Extension'",
    );
    db.run("CREATE EXTENSION pg_cron; GRANT USAGE ON SCHEMA cron TO PUBLIC");
    // No other schedule fires without a wait for the next minute.
    for (role, job) in jobs {
        db.rows(&format!("SET ROLE {role}; SELECT cron.schedule('@reboot', $${job}$$)"));
    }
    drop(db);
    cluster.restart();
    let db = cluster.connect();
    // pg_cron records the end of a job's first statement as a success, for a moment.
    db.wait_until(&format!(
        "SELECT count(end_time) = {} FROM cron.job_run_details WHERE return_message <> 'SET'",
        jobs.len()
    ));
    let runs = db.rows("SELECT * FROM cron.job_run_details ORDER BY jobid");
    (db, runs)
}

#[test]
#[cfg_attr(not(has_pg_cron), ignore = "this server has no pg_cron")]
fn one_pg_cron_job_cleans_twenty_databases_oldest_table_first() {
    let mut cluster =
        Cluster::with(&["vacuum_freeze_table_age = 1000", "vacuum_freeze_min_age = 0"]);
    let names = add_databases(&cluster, 20);
    for mode in ["off", "on"] {
        // Neither by name nor by the age of their databases.
        let by_age = Vec::from_iter((0..20).map(|at| &names[at * 7 % 20]));
        for name in &by_age {
            cluster.connect_to(name, "postgres").run(&format!(
                "DROP TABLE t; CREATE TABLE t AS SELECT generate_series(1, {ROWS}) id;
                 DELETE FROM t WHERE id % 2 = 0"
            ));
        }
        cluster.connect().burn_xids(1000);
        let job =
            "CALL vacuum_ext.maintain('1 h', '{t}', databases => '{*}', fail_on => 'incomplete')";
        let (db, runs) = run_jobs(&mut cluster, mode, &[("postgres", job)]);
        assert_eq!(runs[0].text("status"), "succeeded", "{runs:?}");
        let vacuumed_at = |name: &&String| {
            let there = cluster.connect_to(name, "postgres");
            assert_eq!(stubs_and_rows(&there), (0, ROWS / 2));
            there.int("SELECT (extract(epoch FROM pg_stat_get_last_vacuum_time('t'::regclass)) * 1e6)::int8")
        };
        assert!(by_age.iter().map(vacuumed_at).is_sorted());
        let job = last_job(&db);
        assert_eq!((job.text("outcome"), job.int("tables_done")), ("done", 20));
        db.run("DROP EXTENSION pg_cron");
    }
}

#[test]
#[cfg_attr(not(has_pg_cron), ignore = "this server has no pg_cron")]
fn pg_cron_cleans_a_table_whose_statistics_were_reset_and_shows_failures() {
    for mode in ["off", "on"] {
        let (mut cluster, db) = bloated(&[], &["a"]);
        db.run("SELECT pg_stat_force_next_flush(); SELECT pg_stat_reset(); CREATE ROLE ann LOGIN");
        let (db, jobs) = run_jobs(
            &mut cluster,
            mode,
            &[
                ("postgres", "CALL vacuum_ext.maintain(time_budget => '2 hours')"),
                ("postgres", "SET work_mem = 1024; CALL vacuum_ext.maintain()"),
                ("postgres", "CALL vacuum_ext.maintain(tables => '{ordres}', fail_on => 'danger')"),
                ("ann", "CALL vacuum_ext.maintain(fail_on => 'danger')"),
            ],
        );
        let statuses: Vec<_> = jobs.iter().map(|job: &Row| job.text("status")).collect();
        assert_eq!(statuses, ["succeeded", "failed", "failed", "failed"], "{jobs:?}");
        for (job, why) in jobs[1..].iter().zip(["maintain cannot", "no table", "no table"]) {
            assert!(job.text("return_message").contains(why), "{jobs:?}");
        }
        assert_eq!((newest(&db, "a").int("tuples_removed"), db.entries("a_pkey")), (500, 500));
        db.assert_sound("a");
    }
}

#[test]
#[cfg_attr(not(has_pg_cron), ignore = "this server has no pg_cron")]
fn pg_cron_shows_a_job_as_failed_whose_tables_are_blocked_past_their_forced_age() {
    let (mut cluster, db) = bloated(&[], &["a"]);
    super::watching::block_past_forced_age(&db);
    let job = "CALL vacuum_ext.maintain(tables => '{a}', fail_on => 'danger')";
    let (_, runs) = run_jobs(&mut cluster, "off", &[("postgres", job)]);
    assert_eq!(runs[0].text("status"), "failed");
    assert!(runs[0].text("return_message").contains("forgotten"), "{runs:?}");
}

#[test]
#[cfg_attr(not(has_pg_cron), ignore = "this server has no pg_cron")]
fn a_line_with_a_bad_argument_shows_in_health_after_its_first_try() {
    for mode in ["off", "on"] {
        let (mut cluster, db) = bloated(&[], &["a"]);
        db.run("CREATE ROLE watcher LOGIN IN ROLE pg_monitor; CREATE ROLE plain LOGIN");
        let lines = ["cost_limit => 0", "cost_limt => 1"]
            .map(|it| format!("CALL vacuum_ext.maintain({it})"));
        let (db, _) =
            run_jobs(&mut cluster, mode, &[("postgres", &lines[0]), ("postgres", &lines[1])]);
        let problems = |role| {
            let failed = "SELECT problem FROM vacuum_ext.health() WHERE severity = 'critical' ORDER BY subject";
            cluster.connect_to("postgres", role).column(failed)
        };
        // pg_cron's times may lie before the call or after it.
        let shift = if mode == "on" { "1 s" } else { "-1 s" };
        db.run(&format!(
            "UPDATE cron.job_run_details SET start_time = start_time + '{shift}', end_time = end_time + '{shift}'"
        ));
        assert!(!problems("watcher")[0].contains("cost_limt"));
        let shown = problems("postgres");
        assert!(
            shown.len() == 2
                && shown[0].contains("cost_limt")
                && shown[1].contains("cost_limit cannot"),
            "{shown:?}"
        );
        assert_eq!(problems("plain"), [""; 0]);
        db.run("BEGIN; LOCK cron.job_run_details");
        assert_eq!(problems("watcher").len(), 1);
        db.run("ROLLBACK; SELECT cron.alter_job(2, command => 'CALL vacuum_ext.maintain()'); CALL vacuum_ext.maintain()");
        assert_eq!(problems("watcher"), [""; 0]);
    }
}
