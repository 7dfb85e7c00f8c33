//! Real pg_cron jobs, where the server has it.

use super::{bloated, newest};
use crate::support::Row;

#[test]
#[cfg_attr(not(has_pg_cron), ignore = "this server has no pg_cron")]
fn pg_cron_cleans_a_table_whose_statistics_were_reset_and_shows_failures() {
    for mode in ["off", "on"] {
        let (mut cluster, db) = bloated(&[], &["a"]);
        let socket = db.text("SHOW unix_socket_directories");
        db.run("SELECT pg_stat_force_next_flush(); SELECT pg_stat_reset()");
        cluster.stop();
        cluster.launch_with(&[
            "shared_preload_libraries = pg_cron",
            &format!("cron.host = '{socket}'"),
            &format!("cron.use_background_workers = {mode}"),
        ]);
        // The launcher starts `@reboot` jobs before it first sleeps, and must find none yet.
        cluster.connect().wait_until(
            "SELECT true FROM pg_stat_activity
             WHERE backend_type = 'pg_cron launcher' AND wait_event_type = 'Extension'",
        );
        // No other schedule fires without a wait for the next minute.
        cluster.connect().run(
            "CREATE EXTENSION pg_cron;
             SELECT cron.schedule('@reboot', $$CALL vacuum_ext.maintain(time_budget => '2 hours')$$);
             SELECT cron.schedule('@reboot', $$SET work_mem = 1024; CALL vacuum_ext.maintain()$$)",
        );
        cluster.restart();
        let db = cluster.connect();
        // pg_cron records the end of a job's first statement as a success, for a moment.
        db.wait_until(
            "SELECT count(end_time) = 2 FROM cron.job_run_details WHERE return_message <> 'SET'",
        );
        let jobs = db.rows("SELECT * FROM cron.job_run_details ORDER BY jobid");
        let statuses: Vec<_> = jobs.iter().map(|job: &Row| job.text("status")).collect();
        assert_eq!(statuses, ["succeeded", "failed"], "{jobs:?}");
        assert!(jobs[1].text("return_message").contains("vacuum_ext.maintain cannot"), "{jobs:?}");
        assert_eq!((newest(&db, "a").int("tuples_removed"), db.entries("a_pkey")), (500, 500));
        db.assert_sound("a");
    }
}
