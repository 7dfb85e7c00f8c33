//! A rebuild that is stopped leaves the table with the indexes that its owner wants.

use super::{SHRINK, start};
use crate::support::Session;

const WASTEFUL: &str = "
    CREATE TABLE t (id int, place int, CONSTRAINT places UNIQUE (place) DEFERRABLE);
    ALTER INDEX places SET (fillfactor = 10); INSERT INTO t SELECT i, i FROM generate_series(1, 3000) i;
    REINDEX INDEX places; ALTER INDEX places RESET (fillfactor)";
const WITH_BUDGET: &str = "CALL vacuum_ext.shrink('t', time_budget => '1 hour')";
const OUTCOME: &str = "SELECT outcome FROM vacuum_ext.history ORDER BY run_id DESC";
/// Each with the indexes that it leaves. All would make a spare index valid, or leave it without a twin.
const STATEMENTS: [(&str, &[&str]); 5] = [
    ("TRUNCATE t", &["places"]),
    ("VACUUM FULL t", &["places"]),
    ("REINDEX TABLE t", &["places"]),
    ("ALTER TABLE t ALTER place TYPE bigint", &["places"]),
    ("ALTER TABLE t DROP CONSTRAINT places", &[]),
];

fn indexes(db: &Session) -> Vec<String> {
    db.column("SELECT indexrelid::regclass FROM pg_index WHERE indrelid = 't'::regclass")
}

fn await_phase(db: &Session, phase: &str) {
    db.wait_until(&format!("SELECT phase ~ '{phase}' FROM pg_stat_progress_create_index"));
}

#[test]
fn the_statement_that_stops_a_rebuild_meets_no_spare_index() {
    let (_cluster, db) = start(&[], &[]);
    for (statement, wanted) in STATEMENTS {
        db.run(WASTEFUL);
        let (old, other) = (db.old_snapshot(), db.another());
        db.burn_xids(1);
        let run = db.spawn(SHRINK);
        await_phase(&other, "old snapshots");
        other.run(statement);
        run.rows();
        assert_eq!(db.text(OUTCOME), "yielded");
        assert_eq!(indexes(&db), wanted, "{statement}");
        drop(old);
        db.run("DROP TABLE t");
    }
}

#[test]
fn a_spare_index_is_never_unique_and_goes_whatever_has_become_of_it() {
    let (_cluster, db) = start(&[], &[]);
    for (statement, wanted) in STATEMENTS {
        db.run(WASTEFUL);
        let (writer, shrinker) = (db.another(), db.another());
        writer.run("BEGIN; LOCK t IN ROW EXCLUSIVE MODE");
        let run = shrinker.spawn(SHRINK);
        await_phase(&db, "writers before build");
        db.run(&format!("SELECT pg_terminate_backend({})", shrinker.pid));
        assert!(run.finish().is_err());
        writer.run("COMMIT");
        db.run(statement);
        // Only a deferred check lets this pass.
        db.run("UPDATE t SET place = 3 - place WHERE id <= 2");
        db.run(SHRINK);
        assert_eq!(indexes(&db), wanted, "{statement}");
        db.run("DROP TABLE t");
    }
}

/// The server leaves a dead index out of its table's list.
#[test]
fn a_replaced_index_that_is_already_dead_is_dropped_too() {
    let (_cluster, db) = start(&[], &[]);
    let dead = "SELECT count(*) FROM pg_index WHERE NOT indislive";
    for (stop, left) in [("cancel", 0), ("terminate", 1)] {
        db.run(WASTEFUL);
        let shrinker = db.another();
        let pause = shrinker.pause_at("shrink_retired");
        let run = shrinker.spawn(SHRINK);
        pause.reached();
        assert_eq!(db.int(dead), 1);
        db.run(&format!("SELECT pg_{stop}_backend({})", shrinker.pid));
        assert!(run.finish().is_err());
        assert_eq!(db.int(dead), left, "{stop}");
        db.run(SHRINK);
        assert_eq!(indexes(&db), ["places"]);
        db.run("DROP TABLE t");
    }
}

/// The server's `lock_timeout` sends the signal that a user's cancel does.
#[test]
fn a_deadline_after_a_lock_timeout_is_no_error() {
    let (_cluster, db) = start(&[], &[WASTEFUL]);
    let ([reader, writer], pause) = ([(); 2].map(|()| db.another()), db.pause_at("shrink_swap"));
    let (run, watcher) = (db.spawn(WITH_BUDGET), db.another());
    pause.reached();
    reader.run("BEGIN; LOCK t IN ACCESS SHARE MODE");
    writer.run("BEGIN; LOCK t IN ROW EXCLUSIVE MODE");
    pause.release();
    watcher.wait_until("SELECT phase = 'wait' FROM vacuum_ext.progress");
    writer.run("COMMIT");
    await_phase(&watcher, "waiting for readers");
    db.pass_deadline();
    watcher.wait_until("SELECT phase = 'wait' FROM vacuum_ext.progress");
    reader.run("COMMIT");
    run.rows();
    assert_eq!(db.text(OUTCOME), "out_of_time");
    assert_eq!(indexes(&db), ["places"]);
}

#[test]
fn a_waiter_for_the_new_index_stops_the_rebuild() {
    let (_cluster, db) = start(&[], &[WASTEFUL]);
    let [reader, other] = [(); 2].map(|()| db.another());
    reader.run("BEGIN; LOCK t IN ACCESS SHARE MODE");
    db.inject("shrink_impatient=on");
    let run = db.spawn(SHRINK);
    await_phase(&other, "waiting for readers");
    other.run("ALTER INDEX places SET (fillfactor = 80)");
    run.rows();
    assert_eq!(db.text(OUTCOME), "yielded");
}

/// Such a wait swallows a cancel, and with it the stop.
#[test]
fn a_rebuild_waits_for_no_synchronous_standby() {
    let (_cluster, db) = start(&[], &[WASTEFUL]);
    let (other, pause, file) = (db.another(), db.pause_at("shrink_rebuild"), db.file("places"));
    let run = db.spawn(WITH_BUDGET);
    pause.reached();
    other.run("ALTER SYSTEM SET synchronous_standby_names = 'nobody'; SELECT pg_reload_conf()");
    // The checkpointer tells the others of it.
    other.wait_until("SELECT current_setting('synchronous_standby_names') <> ''");
    other.run("CHECKPOINT");
    pause.release();
    run.rows();
    assert_ne!(db.file("places"), file);
}

#[test]
fn a_rebuild_still_finds_the_duplicates_that_the_old_index_has_let_in() {
    let (_cluster, db) = start(&[], &[WASTEFUL]);
    let set = "UPDATE pg_index SET indisunique = NOT indisunique WHERE indrelid = 't'::regclass";
    db.run(&format!("{set}; INSERT INTO t VALUES (0, 1); {set}"));
    assert_eq!(db.error(SHRINK).code, "23505");
    assert_eq!(indexes(&db), ["places"]);
}
