//! A job that cannot do its work says so, and what it says is true.

use super::{MAINTAIN, start, start_with};
use crate::inspect::advice::advance_members;
use crate::support::{BLOATED, Cluster, Session, wait_for};

#[test]
fn a_snapshot_that_keeps_a_table_old_is_named_though_a_run_gains_a_little() {
    let (_cluster, db) = start_with(&["autovacuum_freeze_max_age = 100000"], "VACUUM FREEZE");
    db.run("CREATE TABLE t AS SELECT 1 id; VACUUM ANALYZE t");
    db.burn_xids(50);
    let holder = db.old_snapshot();
    db.burn_xids(97_500);
    let name = format!("backend {}", holder.pid);
    assert_eq!(db.advice("t").get("blocked_by"), Some(&*name));
    for _ in 0..2 {
        db.run(MAINTAIN);
        db.told("WARNING", &["public.t stays overdue", "age of 975", "98%", &name]);
    }
    db.run("CALL vacuum_ext.maintain()");
    let warnings = db.notices().into_iter().filter(|notice| notice.message.contains("overdue"));
    assert!(warnings.count() <= 12);
    holder.run("COMMIT");
    db.run(MAINTAIN);
    assert!(db.notices().is_empty());
}

#[test]
fn an_overdue_table_that_stays_locked_gets_a_warning_and_a_young_one_a_notice() {
    let (_cluster, db) = start(BLOATED);
    let job = "CALL vacuum_ext.maintain(tables => '{t}', lock_timeout => '0')";
    for mode in ["SHARE", "ACCESS EXCLUSIVE"] {
        let holder = db.another();
        holder.run(&format!("BEGIN; LOCK t IN {mode} MODE"));
        let name = format!("backend {}", holder.pid);
        db.run(&format!("RESET ALL; {job}"));
        db.told("NOTICE", &["did not finish public.t", &name]);
        db.burn_xids(1000);
        db.run(&format!("SET vacuum_freeze_table_age = 500; SET vacuum_freeze_min_age = 0; {job}"));
        db.told("WARNING", &["public.t stays overdue", "its age of ", &name]);
    }
}

#[test]
fn a_job_that_leaves_most_of_a_table_dead_is_incomplete_whatever_else_it_did() {
    let (_cluster, db) = start(
        "CREATE TABLE t (id int, tags int[]); CREATE INDEX ON t USING gin (tags);
         INSERT INTO t SELECT i, ARRAY[i] FROM generate_series(1, 9000) i; VACUUM ANALYZE t",
    );
    let holder = db.old_snapshot();
    db.run("DELETE FROM t WHERE id % 10 > 0");
    for _ in 0..2 {
        db.run(&format!(
            "INSERT INTO t SELECT i, ARRAY[i] FROM generate_series(1, 500) i; {MAINTAIN}"
        ));
        let job = db.row("SELECT * FROM vacuum_ext.job_history ORDER BY run_id DESC");
        assert_eq!(job.text("outcome"), "incomplete");
        assert!(job.text("reason").contains(&format!("backend {}", holder.pid)), "{job:?}");
    }
}

#[test]
fn scarce_multixact_members_are_named_with_their_share() {
    let (mut cluster, db) = start("CREATE TABLE t (id int); CREATE TABLE busy AS SELECT 1 id");
    for _ in 0..50 {
        db.run(
            "BEGIN; SELECT FROM busy FOR SHARE; SAVEPOINT s; SELECT FROM busy FOR UPDATE; COMMIT",
        );
    }
    // The server will force an autovacuum, which this keeps away from the table.
    db.run("DROP TABLE busy; BEGIN; LOCK t IN SHARE UPDATE EXCLUSIVE MODE; PREPARE TRANSACTION 'guard'");
    for percent in [55, 98] {
        advance_members(&mut cluster, (1 << 32) / 100 * percent);
        let reason = cluster.connect().advice("t").text("reason").to_owned();
        assert!(reason.contains(&format!("multixact members are {percent}% used")), "{reason}");
    }
}

fn with_feedback() -> (Cluster, Cluster, Session) {
    let (primary, db) = start(&format!("{BLOATED}; VACUUM ANALYZE t"));
    let standby =
        primary.standby(&["hot_standby_feedback = on", "wal_receiver_status_interval = 3"]);
    db.wait_until("SELECT backend_xmin IS NOT NULL FROM pg_stat_replication");
    (primary, standby, db)
}

#[test]
fn a_job_comes_back_to_rows_that_only_an_idle_standbys_lag_held() {
    let (_primary, _standby, db) = with_feedback();
    db.run(&format!("DELETE FROM t WHERE id % 3 = 1; {MAINTAIN}"));
    assert_eq!((db.stored("t"), db.last_of("t").text("outcome")), (3200, "done"));
    assert_eq!(db.int("SELECT count(*) FROM vacuum_ext.history WHERE outcome <> 'done'"), 0);
}

#[test]
fn the_remedy_for_a_standbys_query_runs_as_pasted_and_leads_to_it() {
    let (_primary, standby, db) = with_feedback();
    let replica = standby.connect();
    let query = replica.old_snapshot();
    db.run("DELETE FROM t WHERE id % 3 = 1; CALL vacuum_ext.maintain('2 s', '{t}')");
    assert_eq!(db.last_of("t").text("outcome"), "blocked");
    let remedy = db.text("SELECT remedy FROM vacuum_ext.blockers()");
    db.rows(&remedy);
    assert!(remedy.contains("-- on the standby"), "{remedy}");
    assert_eq!(db.int("SELECT count(*) FROM pg_file_settings WHERE sourcefile ~ 'auto'"), 0);
    let there = replica.row(&remedy);
    assert_eq!(there.int("identifier"), query.pid);
    assert!(there.text("remedy").ends_with("-- on this standby"), "{there:?}");
    replica.rows(there.text("remedy"));
    db.run(MAINTAIN);
    assert_eq!(db.stored("t"), 3200);
}

#[test]
fn progress_names_the_index_and_has_no_eta_for_a_method_that_it_cannot_foresee() {
    for (method, has_eta) in [("btree (k)", true), ("gin ((ARRAY[k]))", false)] {
        let (_cluster, db) = start(&format!(
            "{BLOATED}; DROP INDEX t_k; ALTER TABLE t DROP CONSTRAINT t_pkey;
             CREATE INDEX slow ON t USING {method}; DELETE FROM t WHERE id % 3 = 1"
        ));
        let inside = if has_eta { "index_entry@256" } else { "gin_entry_leaf" };
        let pauses = [inside, "index_cleanup"].map(|point| db.pause_at(point));
        let run = db.spawn_vacuum("'t'");
        for (pause, has_eta) in pauses.into_iter().zip([has_eta, false]) {
            pause.reached();
            let row = db.another().row("SELECT * FROM vacuum_ext.progress");
            assert_eq!(row.get("eta").is_some(), has_eta, "{row:?}");
            assert_eq!(row.text("index"), "slow");
            pause.release();
        }
        run.rows();
    }
}

#[test]
fn a_conflict_with_recovery_ends_advise_and_not_its_connection() {
    let (primary, db) =
        start(&format!("{BLOATED}; CREATE TABLE other AS SELECT 1 id; VACUUM FREEZE other"));
    let standby = primary.standby(&["max_standby_streaming_delay = 0"]);
    standby.catch_up(&primary);
    let replica = standby.connect();
    // The one who holds the pause must have no snapshot, or it would be cancelled too.
    let pause = replica.pause_at("inspect_page@200");
    let advice = replica.spawn("SELECT count(*) FROM vacuum_ext.advise()");
    pause.reached();
    db.run("DELETE FROM other; VACUUM other");
    db.flush_wal();
    let error = advice.error();
    assert_eq!((&*error.severity, &*error.code), ("ERROR", "40001"));
    assert_eq!(replica.int("SELECT 1"), 1);
}

#[test]
fn drop_extension_beside_a_run_gives_the_vacuum_or_a_clear_error() {
    let (_cluster, db) = start("CREATE TABLE t (id int PRIMARY KEY)");
    // A connection's first call is parsed before the library is there to guard it.
    db.vacuum("'t'");
    let admin = db.another();
    let churn = admin.spawn(
        "DO $$ BEGIN FOR i IN 1..150 LOOP
             DROP EXTENSION vacuum_ext; COMMIT; CREATE EXTENSION vacuum_ext; COMMIT; PERFORM pg_sleep(0.003);
         END LOOP; CREATE TABLE finished (); END $$",
    );
    let mut unclear = Vec::new();
    wait_for("the loop to end", || {
        for _ in 0..50 {
            let error = db.try_run("SELECT vacuum_ext.vacuum('t')").err().map(|error| *error);
            unclear.extend(db.notices().into_iter().chain(error).filter(|m| m.code == "XX000"));
        }
        db.is("SELECT to_regclass('finished') IS NOT NULL").then_some(())
    });
    churn.rows();
    assert!(unclear.is_empty(), "{unclear:#?}");
}
