//! Workers that hang, time out or are driven from their database: the job ends, and says why.

use super::databases::{WORKERS, add_databases, is_clean};
use super::last_job;
use crate::support::{Cluster, MAJOR, Session, signal, skip};

const CALL: &str = "CALL vacuum_ext.maintain(tables => '{t, u}', databases => '{d*}'";

/// A connection to `d1`, whose workers stand at their first table while it holds advisory lock 1.
fn hold_workers(cluster: &Cluster) -> Session {
    let holder = cluster.connect_to("d1", "postgres");
    holder.run(
        "SELECT pg_advisory_lock(1); LOAD 'vacuum_ext';
         ALTER DATABASE d1 SET vacuum_ext.inject = 'planned=hold(1)'",
    );
    holder
}

/// The process that has waited so long for an advisory lock.
fn waiter(db: &Session, time: &str) -> i64 {
    let waiters = format!(
        "FROM pg_locks WHERE locktype = 'advisory' AND waitstart <= clock_timestamp() - '{time}'::interval"
    );
    db.wait_until(&format!("SELECT true {waiters}"));
    db.int(&format!("SELECT pid {waiters}"))
}

#[track_caller]
fn assert_left(db: &Session, why: &str) {
    let (job, reason) = (last_job(db), format!("d1 is left, because {why}"));
    assert!(job.text("outcome") == "incomplete" && job.text("reason").contains(&reason), "{job:?}");
    assert!(db.notices().iter().any(|notice| notice.message.contains(&reason)));
}

#[test]
fn a_worker_takes_no_deferrable_snapshot() {
    let cluster = Cluster::start();
    let db = cluster.connect();
    add_databases(&cluster, 1);
    let writer = cluster.connect_to("d1", "postgres");
    writer.run("BEGIN ISOLATION LEVEL SERIALIZABLE; SELECT");
    for setting in ["isolation = serializable", "read_only = on", "deferrable = on"] {
        db.run(&format!("ALTER DATABASE d1 SET default_transaction_{setting}"));
    }
    db.run(&format!("{CALL})"));
    assert_eq!(last_job(&db).int("tables_done"), 1);
}

#[test]
fn a_database_whose_catalog_is_locked_is_left_and_the_rest_is_done() {
    let cluster = Cluster::start();
    let db = cluster.connect();
    add_databases(&cluster, 2);
    let holder = cluster.connect_to("d1", "postgres");
    for (catalog, why) in [
        ("pg_class", "its worker did not connect"),
        ("pg_inherits", "another process keeps one of its catalogs locked"),
    ] {
        holder.run(&format!("BEGIN; LOCK {catalog}"));
        // These patterns are more than a worker's queue holds.
        db.run(&format!(
            "DO $$ DECLARE many text[] := ARRAY(SELECT repeat('x', 2000) || generate_series(1, 50));
             BEGIN {CALL}, exclude => many); END $$"
        ));
        assert_left(&db, why);
        assert_eq!(db.int(&format!("SELECT count(*) {WORKERS}")), 0);
        assert!(is_clean(&cluster, "d2"));
        holder.run("COMMIT");
    }
}

#[test]
fn a_worker_that_is_busy_long_after_the_deadline_is_ended() {
    let cluster = Cluster::start();
    let db = cluster.connect();
    add_databases(&cluster, 1);
    let _holder = hold_workers(&cluster);
    db.run(&format!("{CALL}, time_budget => '3 s')"));
    assert_left(&db, "its worker was still busy");
    assert_eq!(db.int(&format!("SELECT count(*) {WORKERS}")), 0);
}

#[test]
fn a_worker_that_does_not_exit_is_not_waited_for() {
    let cluster = Cluster::start();
    let (db, other) = (cluster.connect(), cluster.connect());
    add_databases(&cluster, 1);
    let holder = hold_workers(&cluster);
    let job = db.spawn(&format!("{CALL}, time_budget => '3 s')"));
    let worker = waiter(&other, "0");
    signal(worker, "STOP");
    let ended = job.finish();
    signal(worker, "CONT");
    ended.unwrap();
    assert!(db.notices().iter().any(|notice| notice.message.contains("did not exit")));
    holder.wait_until(&format!("SELECT count(*) = 0 {WORKERS}"));
}

#[test]
fn transaction_timeout_ends_neither_a_worker_nor_the_leader_that_waits_for_it() {
    if MAJOR < 17 {
        return skip("this version has no transaction_timeout");
    }
    let cluster = Cluster::start();
    let (db, other) = (cluster.connect(), cluster.connect());
    add_databases(&cluster, 1);
    let holder = hold_workers(&cluster);
    db.run("ALTER DATABASE d1 SET transaction_timeout = '2s'; SET transaction_timeout = '2s'");
    let job = db.spawn(&format!("{CALL})"));
    waiter(&other, "2.5 s");
    holder.run("SELECT pg_advisory_unlock(1)");
    job.rows();
    assert_eq!(last_job(&db).int("tables_done"), 1);
}

#[test]
fn with_a_budget_it_waits_for_a_slot() {
    let cluster =
        Cluster::with(&["max_worker_processes = 1", "max_logical_replication_workers = 0"]);
    let [db, first, other] = [(); 3].map(|()| cluster.connect());
    add_databases(&cluster, 2);
    let holder = hold_workers(&cluster);
    let taker = first.spawn("CALL vacuum_ext.maintain(tables => '{t}', databases => '{d1}')");
    waiter(&other, "0");
    let job = db
        .spawn("CALL vacuum_ext.maintain('1 h', '{t}', databases => '{d2}', lock_timeout => '0')");
    other.wait_until(
        "SELECT count(*) = 2 FROM vacuum_ext.job_history WHERE started_at < now() - interval '1.5 s'",
    );
    holder.run("SELECT pg_advisory_unlock(1)");
    taker.rows();
    job.rows();
    assert!(is_clean(&cluster, "d2"));
}

/// `d1` has the bloated table `t`, whose turn comes first, and `u` with one dead row.
fn two_tables() -> (Cluster, Session, Session) {
    let cluster = Cluster::start();
    add_databases(&cluster, 1);
    let holder = hold_workers(&cluster);
    holder.run("CREATE TABLE u AS SELECT 1; DELETE FROM u; CREATE ROLE stranger LOGIN");
    let stranger = cluster.connect_to("postgres", "stranger");
    (cluster, holder, stranger)
}

/// The server locks the database before it refuses.
pub fn evict(stranger: &Session) {
    waiter(stranger, "0");
    assert_eq!(stranger.error("DROP DATABASE d1").code, "42501");
}

#[test]
fn a_strangers_failing_drops_cost_one_table_and_with_a_budget_none() {
    for (budget, done) in [("NULL", 1), ("'1 h'", 2)] {
        let (cluster, holder, stranger) = two_tables();
        let db = cluster.connect();
        let job = db.spawn(&format!("{CALL}, time_budget => {budget})"));
        (0..4).for_each(|_| evict(&stranger));
        holder.run("SELECT pg_advisory_unlock(1)");
        job.rows();
        assert_eq!(last_job(&db).int("tables_done"), done);
        if done == 1 {
            assert_left(&db, "another process wants");
        }
    }
}

#[test]
fn after_the_deadline_no_worker_starts_only_to_look() {
    let cluster = Cluster::start();
    let db = cluster.connect();
    add_databases(&cluster, 1);
    let holder = cluster.connect_to("d1", "postgres");
    // A worker would hang, and be reported for that.
    holder.run("BEGIN; LOCK pg_class");
    db.run(&format!("{CALL}, time_budget => '1 microsecond')"));
    let reason = "It selected no table; time_budget ran out before the patterns were matched.";
    assert_eq!(last_job(&db).text("reason"), reason);
}
