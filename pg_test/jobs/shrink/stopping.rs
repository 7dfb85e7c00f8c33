//! A `shrink` that is stopped keeps what it has gained, and leaves nothing behind.

use super::{
    DIGEST, LARGE_VALUES, SHRINK, SPARSE, assert_finishes, excess, sizes, start, unfinished,
    warnings,
};
use crate::support::Session;

const WITH_BUDGET: &str = "CALL vacuum_ext.shrink('t', time_budget => '1 hour')";
const INVALID: &str = "SELECT count(*) FROM pg_index WHERE NOT indisvalid";

#[test]
fn ten_stops_by_the_budget_end_at_the_same_size() {
    let script = format!("{}; {LARGE_VALUES}", SPARSE.replace("9600", "40000"));
    let (_cluster, db) = start(&[], &[&script, SHRINK]);
    let (unstopped, rows) = (sizes(&db, "t"), db.text(DIGEST));
    db.run(&format!("DROP TABLE t; {script}"));
    let mut totals = vec![sizes(&db, "t").values().sum::<i64>()];
    let points =
        ["shrink_batch", "shrink_emptied", "shrink_truncate", "shrink_step", "shrink_batch"];
    for point in points.repeat(2) {
        let db = db.another();
        let pause = db.pause_at(point);
        let run = db.spawn(WITH_BUDGET);
        pause.reached();
        db.pass_deadline();
        pause.release();
        run.rows();
        assert!(unfinished(&db).contains("the time budget ran out"), "{point}");
        totals.push(sizes(&db, "t").values().sum());
    }
    assert!(totals[10] < totals[5] && totals[5] < totals[0], "{totals:?}");
    db.run(WITH_BUDGET);
    assert_eq!((excess(&sizes(&db, "t"), &unstopped), db.text(DIGEST)), (vec![], rows));
    assert_finishes(&db);
}

#[test]
fn a_cancel_gives_the_free_space_back_and_is_recorded() {
    let (_cluster, db) = start(&[], &[SPARSE, "VACUUM FREEZE t"]);
    let (watcher, pause) = (db.another(), db.pause_at("shrink_batch"));
    let hidden = "SELECT count(*) FROM pg_freespace('t') WHERE avail = 0";
    let run = db.spawn(SHRINK);
    pause.reached();
    assert!(watcher.int(hidden) >= 128);
    watcher.cancel(&db);
    assert_eq!(run.error().code, "57014");
    assert!(watcher.int(hidden) < 64);
    let row = db.row("SELECT * FROM vacuum_ext.history WHERE parent IS NULL");
    assert!(row.text("outcome") == "failed" && row.text("error").contains("canceling"), "{row:?}");
    db.assert_nothing_left();
    assert_finishes(&db);
}

#[test]
fn a_terminated_shrink_or_a_crash_hides_no_free_space_for_good() {
    let refill = "INSERT INTO t SELECT -i, 0, rpad('', 164) FROM generate_series(1, 7000) i";
    for crashes in [false, true] {
        let (mut cluster, db) = start(&[], &[SPARSE, "VACUUM FREEZE t"]);
        let (other, pause) = (db.another(), db.pause_at("shrink_step"));
        let run = db.spawn(SHRINK);
        pause.reached();
        if crashes {
            other.run("CHECKPOINT");
            cluster.crash();
            cluster.connect().run("VACUUM t");
        } else {
            other.run(&format!("SELECT pg_terminate_backend({}, 60000)", db.pid));
        }
        run.error();
        let db = cluster.connect();
        db.run(refill);
        assert_eq!(db.pages("t"), 240, "the table has grown");
        let last = "SELECT concat_ws(' ', strategy, outcome, error) FROM vacuum_ext.history WHERE parent IS NULL";
        assert!(crashes || db.column(last) == ["shrink failed its process was terminated"]);
        db.assert_sound("t");
    }
}

#[test]
fn a_standby_forgets_the_map_bits_of_the_hidden_pages_too() {
    let (primary, db) = start(&[], &[SPARSE, "VACUUM FREEZE t"]);
    let (standby, other) = (primary.stock_standby(&[]), db.another());
    db.inject("shrink_step=error");
    db.error(SHRINK);
    other.run("SELECT FROM t WHERE id = 9600 FOR UPDATE");
    standby.catch_up(&primary);
    assert_eq!([&db, &standby.connect()].map(|db| db.map_bits("t")), [(112, 112); 2]);
    standby.connect().assert_intact("t");
}

#[test]
fn free_space_that_cannot_be_given_back_is_announced() {
    let (_cluster, db) = start(&[], &[SPARSE, "VACUUM FREEZE t"]);
    db.inject("shrink_impatient=on");
    let (locker, pause) = (db.another(), db.pause_at("shrink_step"));
    let run = db.spawn(SHRINK);
    pause.reached();
    locker.run("BEGIN; LOCK t IN SHARE MODE");
    locker.cancel(&db);
    assert_eq!(run.error().code, "57014");
    let warning = &warnings(&db)[0];
    assert!(warning.message.contains("last 128 pages") && warning.hint.contains("Any vacuum"));
    let hidden = "SELECT count(*) FROM pg_freespace('t') WHERE avail = 0";
    assert_eq!(locker.int(hidden), 128);
    locker.run("COMMIT; VACUUM t");
    assert_eq!(locker.int(hidden), 0);
}

#[test]
fn an_error_leaves_no_page_looking_full() {
    let (_cluster, db) = start(&[], &[SPARSE, "VACUUM FREEZE t"]);
    db.inject("shrink_row@239=error");
    db.error(SHRINK);
    // `PD_HAS_FREE_LINES`, without which a page with all its line pointers takes no row.
    assert_eq!(
        db.text("SELECT (lower, flags & 1) FROM page_header(get_raw_page('t', 239))"),
        "(1188,1)"
    );
    assert_finishes(&db);
}

#[test]
fn a_crash_at_any_point_loses_nothing() {
    let (mut cluster, db) = start(&[], &[SPARSE, LARGE_VALUES]);
    let rows = db.text(DIGEST);
    for point in ["step", "batch", "emptied", "truncate", "row@200", "rebuild"] {
        let db = cluster.connect();
        let watcher = db.another();
        db.inject(&format!("shrink_{point}=crash"));
        db.error(SHRINK);
        crate::support::wait_for("the crash", || watcher.try_run("SELECT").err());
        cluster.wait_until_up();
        let db = cluster.connect();
        assert_eq!(db.text(DIGEST), rows, "{point}");
        db.assert_intact("t");
    }
    assert_finishes(&cluster.connect());
}

#[test]
fn a_stopped_rebuild_leaves_no_invalid_index_for_good() {
    type Stop = fn(&Session, &Session);
    let (_cluster, db) = start(&[], &[SPARSE, "CALL vacuum_ext.shrink('t', reindex => false)"]);
    let stops: [(&str, Stop, i64); 4] = [
        ("out_of_time", |_, shrinker| shrinker.pass_deadline(), 0),
        ("yielded", |db, _| db.run("ALTER TABLE t ALTER n SET STATISTICS 5"), 0),
        ("failed", |db, shrinker| db.cancel(shrinker), 0),
        ("failed", |db, it| db.run(&format!("SELECT pg_terminate_backend({})", it.pid)), 1),
    ];
    for (outcome, stop, left) in stops {
        // The rebuild waits for this snapshot, with its new index in place.
        let (old, shrinker) = (db.old_snapshot(), db.another());
        db.burn_xids(1);
        let run = shrinker.spawn(WITH_BUDGET);
        db.wait_until(
            "SELECT phase = 'waiting for old snapshots' FROM pg_stat_progress_create_index",
        );
        assert_eq!(db.int(INVALID), 1);
        stop(&db, &shrinker);
        assert_eq!(run.finish().is_err(), outcome == "failed");
        assert_eq!(db.int(INVALID), left, "{outcome}");
        let last =
            "SELECT outcome FROM vacuum_ext.history WHERE parent IS NULL ORDER BY run_id DESC";
        assert_eq!(db.text(last), outcome);
        drop(old);
    }
    db.run("CREATE INDEX mine_ccnew ON t (n); UPDATE pg_index SET indisvalid = false WHERE indexrelid = 'mine_ccnew'::regclass");
    db.run(SHRINK);
    assert_eq!(
        db.column("SELECT indexrelid::regclass FROM pg_index WHERE NOT indisvalid"),
        ["mine_ccnew"]
    );
    db.run("DROP INDEX mine_ccnew");
    assert_finishes(&db);
}

/// The rebuild would come to wait for the snapshot of the `ALTER`, but not for that of the `VACUUM`.
#[test]
fn a_rebuild_that_may_not_yield_still_ends_before_a_deadlock() {
    for (statement, outcome) in
        [("ALTER TABLE t ALTER n SET STATISTICS 5", "yielded"), ("VACUUM t", "done")]
    {
        let (_cluster, db) = start(&[], &[SPARSE, "CALL vacuum_ext.shrink('t', reindex => false)"]);
        let (writer, other) = (db.another(), db.another());
        writer.run("BEGIN; LOCK t IN ROW EXCLUSIVE MODE");
        let run = db.spawn("CALL vacuum_ext.shrink('t', yield_to_locks => false)");
        other.wait_until("SELECT phase ~ 'waiting for writers' FROM pg_stat_progress_create_index");
        let pending = other.spawn(statement);
        db.another().wait_until(&format!(
            "SELECT state = 'idle' OR now() - query_start > '1 s' FROM pg_stat_activity
             WHERE pid = {} AND query = '{statement}'",
            other.pid
        ));
        writer.run("COMMIT");
        pending.rows();
        run.rows();
        let last =
            "SELECT outcome FROM vacuum_ext.history WHERE parent IS NULL ORDER BY run_id DESC";
        assert_eq!(db.text(last), outcome);
        assert_eq!(db.int(INVALID), 0);
        assert_eq!(db.int("SELECT sum(deadlocks) FROM pg_stat_database"), 0);
    }
}

#[test]
fn an_invalid_index_that_cannot_be_dropped_now_is_announced() {
    let (_cluster, db) = start(&[], &[SPARSE, "CALL vacuum_ext.shrink('t', reindex => false)"]);
    let (writer, watcher) = (db.another(), db.another());
    writer.run("BEGIN; LOCK t IN ROW EXCLUSIVE MODE");
    db.inject("shrink_impatient=on");
    let run = db.spawn(WITH_BUDGET);
    watcher.wait_until_blocked(&db);
    db.pass_deadline();
    run.rows();
    assert!(warnings(&db)[0].message.contains("invalid index") && db.int(INVALID) == 1);
    writer.run("COMMIT");
    assert_finishes(&db);
}

#[test]
fn the_throttles_pause_it_between_batches() {
    let (_cluster, db) = start(&[], &[SPARSE, "VACUUM FREEZE t"]);
    let (watcher, pause) = (db.another(), db.pause_at("shrink_step"));
    let moved = || watcher.int("SELECT 1280 - count(*) FROM t WHERE ctid >= '(112,0)'");
    let run = db.spawn("CALL vacuum_ext.shrink('t', max_wal_rate => '64kB')");
    pause.reached();
    pause.release();
    watcher
        .wait_until("SELECT waiting_for = 'the throttle (max_wal_rate)' FROM vacuum_ext.progress");
    watcher.cancel(&db);
    run.error();
    assert!(moved() < 200, "{}", moved());
    db.run("CALL vacuum_ext.shrink('t', cost_delay_ms => 1, cost_limit => 100)");
    // Each move reads two pages of the heap and two of the index at least.
    let delay =
        db.int("SELECT delay_ms FROM vacuum_ext.history WHERE parent IS NULL ORDER BY run_id DESC");
    assert!(delay >= 1500 * 4 / 100 && db.pages("t") < 70, "{delay}");
}
