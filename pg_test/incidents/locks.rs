//! No wait of ours makes another statement a deadlock's victim, or outlasts `lock_timeout`.

use super::{MAINTAIN, start};
use crate::support::{BLOATED, Pending, Session};

const NEEDS_ONLY_ANALYZE: &str = "
    CREATE TABLE t (id int PRIMARY KEY, k int); INSERT INTO t SELECT i, i FROM generate_series(1, 2000) i;
    SELECT pg_stat_force_next_flush(); VACUUM t";

fn wait_until_queued_for(db: &Session, time: &str) {
    db.another().wait_until(&format!(
        "SELECT now() - waitstart > '{time}' FROM pg_locks WHERE pid = {} AND NOT granted",
        db.pid
    ));
}

/// Lets `ours` queue behind a concurrent build, which then comes to wait for older snapshots.
/// If `is_late`, our own look for a deadlock is over by then.
fn behind_a_build(db: &Session, ours: &str, is_late: bool) -> Pending {
    let (writer, builder) = (db.another(), db.another());
    db.run(if is_late { "SET deadlock_timeout = '10 ms'" } else { "SET deadlock_timeout = '1 h'" });
    writer.run("BEGIN; LOCK t IN ROW EXCLUSIVE MODE");
    let build = builder.spawn("CREATE INDEX CONCURRENTLY built ON t (k)");
    db.wait_until_blocked(&builder);
    let run = db.spawn(ours);
    wait_until_queued_for(db, "100 ms");
    writer.run("COMMIT");
    build.rows();
    assert!(writer.is("SELECT indisvalid FROM pg_index WHERE indexrelid = 'built'::regclass"));
    run
}

#[test]
fn vacuum_gives_way_to_a_concurrent_build() {
    for (arguments, is_late) in [("'t'", true), ("'t'", false), ("'t', time_budget => '1 h'", true)]
    {
        let (_cluster, db) = start(BLOATED);
        let run = behind_a_build(&db, &format!("SELECT vacuum_ext.vacuum({arguments})"), is_late);
        let error = run.error();
        assert!(error.code == "55P03" && error.hint.contains("vacuum_ext.run"), "{error:?}");
    }
}

#[test]
fn an_analysis_gives_way_to_a_concurrent_build() {
    for wait in ["'1 h'", "NULL"] {
        let (_cluster, db) = start(NEEDS_ONLY_ANALYZE);
        let job = format!("CALL vacuum_ext.maintain(tables => '{{t}}', lock_timeout => {wait})");
        behind_a_build(&db, &job, true).rows();
        assert_eq!(db.last_of("t").text("outcome"), "locked");
        db.run(MAINTAIN);
        assert_eq!(db.int("SELECT count(*) FROM pg_stats WHERE tablename = 't'"), 2);
    }
}

/// The other transaction holds what we wait for, and later asks for the table that we hold.
#[test]
fn a_migration_is_not_the_victim_when_we_wait_for_its_index_or_its_grant() {
    for first in ["ALTER INDEX t_k SET TABLESPACE pg_default", "GRANT SELECT ON t TO PUBLIC"] {
        let (_cluster, db) = start(&format!("{BLOATED}; SET deadlock_timeout = '10 ms'"));
        let migration = db.another();
        migration.run(&format!("BEGIN; {first}"));
        let run = db.spawn("CALL vacuum_ext.run('t')");
        wait_until_queued_for(&db, "100 ms");
        migration.run("ALTER TABLE t ADD extra int; COMMIT");
        assert_eq!(run.error().code, "40P01");
    }
}

/// Our wait begins between two slow ticks of our timer, and so does the migration's look.
#[test]
fn a_migration_is_not_the_victim_when_an_analysis_comes_to_wait_just_before_its_look() {
    let (_cluster, db) = start(&format!(
        "CREATE FUNCTION held(int) RETURNS int IMMUTABLE LANGUAGE plpgsql
             AS $$ BEGIN PERFORM pg_advisory_xact_lock_shared(1); RETURN $1; END $$;
         {NEEDS_ONLY_ANALYZE}; CREATE INDEX ON t (held(k))"
    ));
    let (migration, pause) = (db.another(), db.another());
    for session in [&db, &migration] {
        session.run("SET deadlock_timeout = 1150");
    }
    migration.run("BEGIN; GRANT SELECT ON t TO PUBLIC");
    pause.run("SELECT pg_advisory_lock(1)");
    let job = db.spawn("CALL vacuum_ext.maintain(tables => '{t}', yield_to_locks => false)");
    pause.wait_until_blocked(&db);
    let alter = migration.spawn("ALTER TABLE t ADD extra int");
    pause.wait_until_blocked(&migration);
    pause.run(&format!(
        "SELECT pg_sleep_until(waitstart + '1 s') FROM pg_locks WHERE pid = {} AND NOT granted;
         SELECT pg_advisory_unlock(1)",
        migration.pid
    ));
    alter.rows();
    migration.run("COMMIT");
    job.rows();
    assert_eq!(db.last_of("t").text("outcome"), "locked");
}

#[test]
fn lock_timeout_covers_indexes_partitions_and_catalog_rows() {
    let partitioned = "CREATE TABLE t (id int) PARTITION BY LIST (id);
        CREATE TABLE part PARTITION OF t DEFAULT; INSERT INTO t VALUES (1); VACUUM ANALYZE part";
    let index = "ALTER INDEX t_pkey SET TABLESPACE pg_default";
    for (setup, lock) in [
        (BLOATED, index),
        (NEEDS_ONLY_ANALYZE, index),
        (BLOATED, "GRANT SELECT ON t TO PUBLIC"),
        (partitioned, "LOCK part"),
    ] {
        let (_cluster, db) = start(setup);
        let holder = db.another();
        holder.run(&format!("BEGIN; {lock}"));
        db.run("CALL vacuum_ext.maintain(tables => '{t}', lock_timeout => '100 ms')");
        let row = db.last_of("t");
        assert_eq!(row.text("outcome"), "locked", "{lock}");
        let is_named = row.text("reason").contains(&format!("backend {}", holder.pid));
        assert!(is_named || lock.starts_with("GRANT"), "{row:?}");
    }
}

#[test]
fn skip_locked_covers_indexes() {
    let (_cluster, db) = start(BLOATED);
    let holder = db.another();
    holder.run("BEGIN; ALTER INDEX t_k SET TABLESPACE pg_default");
    assert_eq!(db.vacuum("'t', skip_locked => true").text("outcome"), "locked");
}

#[test]
fn skip_locked_waits_for_a_catalog_row_as_core_does() {
    let (_cluster, db) = start(BLOATED);
    let holder = db.another();
    holder.run("BEGIN; GRANT SELECT ON t TO PUBLIC");
    let run = db.spawn_vacuum("'t', skip_locked => true");
    wait_until_queued_for(&db, "300 ms");
    holder.run("COMMIT");
    assert_eq!(run.row().text("outcome"), "done");
}

#[test]
fn a_long_wait_is_logged_as_cores_is_and_a_bystanders_does_not_hasten_it() {
    let (cluster, db) =
        start(&format!("{BLOATED}; SET log_lock_waits = on; SET deadlock_timeout = 500"));
    let (holder, bystander) = (db.another(), db.another());
    holder.run("SELECT pg_advisory_lock(1); BEGIN; LOCK t");
    let parked = bystander.spawn("SELECT pg_advisory_lock(1)");
    holder.wait_until_blocked(&bystander);
    let run = db.spawn("CALL vacuum_ext.run('t')");
    wait_until_queued_for(&db, "1500 ms");
    holder.run("COMMIT; SELECT pg_advisory_unlock(1)");
    run.rows();
    parked.rows();
    let log = cluster.log();
    let logged = log
        .lines()
        .filter_map(|line| line.split_once("still waiting for Share")?.1.split_once("after "));
    let times: Vec<f64> =
        logged.map(|(_, time)| time.trim_end_matches(" ms").parse().unwrap()).collect();
    assert!(times.len() == 1 && times[0] >= 500.0, "{times:?}");
    assert_eq!(log.matches("acquired ShareUpdateExclusiveLock").count(), 1, "{log}");
    assert_eq!(db.text("SHOW log_lock_waits"), "on");
}

#[test]
fn a_long_wait_is_logged_though_we_look_for_a_deadlock_early() {
    let (cluster, db) =
        start(&format!("{BLOATED}; SET log_lock_waits = on; SET deadlock_timeout = 500"));
    let (holder, dropper) = (db.another(), db.another());
    holder.run("BEGIN; LOCK t");
    let run = db.spawn_vacuum("'t'");
    holder.wait_until_blocked(&db);
    // It waits for the running call, which is what makes us look.
    let drop = dropper.spawn("DROP EXTENSION vacuum_ext");
    holder.wait_until_blocked(&dropper);
    wait_until_queued_for(&db, "1500 ms");
    holder.run("COMMIT");
    run.rows();
    drop.rows();
    let lines = |verb| cluster.log().matches(&format!("process {} {verb}", db.pid)).count();
    assert_eq!([lines("still waiting for"), lines("acquired")], [1, 1]);
}
