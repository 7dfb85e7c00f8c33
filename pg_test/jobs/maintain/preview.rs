//! `preview` against the job that follows it. How near its figures are is for the benchmark.

use super::{bloated, last_run};
use crate::support::{BLOATED, Cluster, Session};

const DONE: &str = "
    SELECT database || ' ' || relation FROM vacuum_ext.history WHERE outcome = 'done' ORDER BY started_at";

fn preview(db: &Session, columns: &str, arguments: &str) -> Vec<String> {
    db.column(&format!("SELECT concat_ws(' ', {columns}) FROM vacuum_ext.preview({arguments})"))
}

#[test]
fn it_names_what_the_job_then_does_in_its_order_and_changes_nothing() {
    let (cluster, db) = bloated(&[], &["a", "b", "quiet"]);
    db.flush_statistics();
    db.run("VACUUM ANALYZE quiet; CREATE DATABASE far; CREATE DATABASE other TEMPLATE template0");
    let [far, other] = ["far", "other"].map(|name| cluster.connect_to(name, "postgres"));
    far.run(BLOATED);
    other.run(&format!("CREATE EXTENSION vacuum_ext; {}", BLOATED.replace("% 3", "% 2")));
    let arguments =
        "databases => '{*}', tables => '{public.*}', time_budget => '1 h', max_wal_rate => '1GB'";
    let state = || {
        let used = "SELECT (pg_snapshot_xmax(pg_current_snapshot()), (SELECT is_called FROM vacuum_ext.run_id))";
        [db.text(used), other.text(used), db.fingerprint("a")]
    };
    let before = state();
    db.run("BEGIN READ ONLY");
    let foreseen = preview(&db, "database, relation, action", arguments);
    db.run("COMMIT");
    assert_eq!(state(), before);
    db.wait_until("SELECT count(*) = 0 FROM pg_stat_activity WHERE backend_type ~ 'vacuum_ext'");

    db.run(&format!("CALL vacuum_ext.maintain({arguments})"));
    let done = db.column(DONE).into_iter().map(|table| table + " vacuum, analyze");
    assert_eq!((foreseen.len(), foreseen), (4, done.collect()));
    assert_eq!(preview(&db, "relation", arguments), [""; 0]);
}

#[test]
fn its_wal_and_pages_are_within_a_factor_of_two_with_and_without_page_images() {
    let purge = BLOATED.replace("id % 3 = 0", "id < 900");
    for (setup, checkpoint, arguments) in [
        (BLOATED, "CHECKPOINT", ""),
        (BLOATED, "", ""),
        (&purge, "CHECKPOINT", ""),
        (BLOATED, "CHECKPOINT", ", strategy => 'heap_only', \"freeze\" => true"),
    ] {
        let cluster = Cluster::start();
        let db = cluster.connect();
        db.run(&format!("{}; {checkpoint}", setup.replace("DELETE", "VACUUM t; DELETE")));
        let arguments = format!("tables => '{{t}}', and_analyze => false{arguments}");
        let foreseen = db.row(&format!("SELECT * FROM vacuum_ext.preview({arguments})"));
        db.run(&format!("CALL vacuum_ext.maintain({arguments})"));
        let bill = db.row("SELECT * FROM vacuum_ext.job_history");
        for (ours, theirs) in [("wal_bytes", "wal_bytes"), ("pages_to_read", "pages_read")] {
            let (guess, truth) = (foreseen.int(ours), bill.int(theirs));
            assert!(
                (truth / 2..=truth * 2).contains(&guess),
                "{ours}: {guess} for {truth}, with {arguments} {checkpoint}"
            );
        }
    }
}

#[test]
fn it_tells_of_statistics_of_what_is_in_the_way_and_of_the_budget() {
    let (_cluster, db) = bloated(&[], &["a", "locked"]);
    db.run(
        "CREATE TABLE parent (id int) PARTITION BY LIST (id); CREATE TABLE child PARTITION OF parent DEFAULT;
         INSERT INTO parent SELECT generate_series(1, 900); VACUUM child;
         CREATE TABLE held AS SELECT generate_series(1, 9000) id; VACUUM ANALYZE held",
    );
    let (holder, locker) = (db.old_snapshot(), db.another());
    db.run("DELETE FROM held");
    locker.run("BEGIN; LOCK locked");
    let mut rows = preview(
        &db,
        "relation, action, left(blocked_by, 7)",
        "tables => '{public.*}', and_analyze => false",
    );
    rows.sort();
    assert_eq!(
        rows,
        ["public.a vacuum", "public.held wait backend", "public.locked vacuum backend"]
    );
    assert_eq!(
        preview(&db, "relation, action", "tables => '{parent}'"),
        ["public.child analyze", "public.parent analyze"]
    );
    drop((holder, locker));

    let slow = "tables => '{held, a}', time_budget => '1 s', cost_delay_ms => 100, cost_limit => 1";
    let late = ["public.held time_budget t", "public.a time_budget t"];
    assert_eq!(preview(&db, "relation, blocked_by, duration > '1 s'", slow), late);
    db.notices();
    assert_eq!(preview(&db, "relation", "tables => '{gone}'"), [""; 0]);
    assert!(db.notices()[0].message.contains("matches no table"));
    db.refuses("SELECT vacuum_ext.preview(cost_limit => 0)", "22023");
    assert!(last_run(&db).is_empty());
}

#[test]
fn a_database_that_it_cannot_reach_has_a_row_and_a_cancel_leaves_no_worker() {
    let (mut cluster, db) = bloated(&["max_worker_processes = 0"], &["a"]);
    let all = "databases => '{*}', tables => '{a}', lock_timeout => '0'";
    let rows = preview(&db, "database, action, reason ~ 'max_worker_processes'", all);
    assert_eq!(rows, ["postgres vacuum, analyze f", "template1 unknown t"]);
    drop(db);
    cluster.stop();
    cluster.launch_with(&["max_worker_processes = 8"]);
    let (db, there) = (cluster.connect(), cluster.connect_to("template1", "postgres"));
    there.run(&format!("{BLOATED}; SELECT pg_advisory_lock(1)"));
    let segments = || {
        std::fs::read_to_string(format!("/proc/{}/maps", db.pid))
            .unwrap()
            .matches("/dev/shm/")
            .count()
    };
    db.run("SELECT vacuum_ext.preview(databases => '{template1}', tables => '{t}')");
    let before = segments();
    db.inject("inspect_page=hold(1)");
    let look = db.spawn("SELECT vacuum_ext.preview(databases => '{template1}', tables => '{t}')");
    there.wait_until("SELECT true FROM pg_locks WHERE locktype = 'advisory' AND NOT granted");
    there.cancel(&db);
    assert_eq!((look.error().code.as_str(), segments()), ("57014", before));
    there.wait_until("SELECT count(*) = 0 FROM pg_stat_activity WHERE backend_type ~ 'vacuum_ext'");
    cluster.standby(&[]).connect().refuses("SELECT vacuum_ext.preview()", "25006");
}
