//! What other transactions see of a `shrink`, and what they can do to it.

use std::process::Stdio;

use super::{
    DIGEST, LARGE_VALUES, SHRINK, SPARSE, assert_finishes, sizes, start, unfinished, warnings,
};
use crate::support::{Pending, Session, wait_for};

/// Lets `meanwhile` act before the first rows move. The shrink then waits for nobody for long.
fn shrink_around<R>(db: &Session, meanwhile: impl FnOnce() -> R) -> (Pending, R) {
    db.inject("shrink_impatient=on");
    let pause = db.pause_at("shrink_step");
    let run = db.spawn(SHRINK);
    pause.reached();
    let result = meanwhile();
    pause.release();
    (run, result)
}

#[test]
fn pgbench_and_a_writer_of_large_values_lose_nothing() {
    const WRITER: &str = "
        \\set id 96 * random(1, 100)
        UPDATE t SET n = n + 1, pad = noise(id + n + 1, 150) WHERE id = :id;";
    // A wrong value is a division by zero, which ends the client.
    const READER: &str = "
        \\set id 96 * random(1, 100)
        SELECT 1 / count(*) FROM t WHERE id = :id AND pad = noise(id + n, 150);";
    const TRANSFER: &str = "
        \\set id 96 * random(0, 99) + 4 * random(1, 23)
        \\set delta random(1, 99)
        BEGIN;
        UPDATE t SET n = n + :delta WHERE id = :id;
        INSERT INTO booked VALUES (:id, :delta);
        END;";
    const INSERT: &str = "
        WITH new AS (INSERT INTO t VALUES (nextval('ids'), 0, rpad('', 164)) RETURNING id, n)
        INSERT INTO booked TABLE new;";
    let (cluster, db) =
        start(&[], &[SPARSE, LARGE_VALUES, "CREATE TABLE booked (id int REFERENCES t, delta int)"]);
    db.run("CREATE SEQUENCE ids START 10001 INCREMENT 2");
    let before = sizes(&db, "t");
    let mut pgbench = cluster.tool("pgbench");
    for (name, script) in
        [("writer", WRITER), ("reader", READER), ("transfer", TRANSFER), ("insert", INSERT)]
    {
        let path = cluster.data().join(name);
        std::fs::write(&path, script).unwrap();
        pgbench.arg("--file").arg(path);
    }
    pgbench.args(["--no-vacuum", "--client=3", "--time=300", "--rate=600"]);
    let mut pgbench = pgbench.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
    db.wait_until("SELECT count(*) > 20 FROM booked");
    let booked = db.int("SELECT count(*) FROM booked");
    wait_for("the table to be half its size", || {
        db.run(SHRINK);
        let now = sizes(&db, "t");
        ["t", "t toast"].iter().all(|heap| now[*heap] * 2 < before[*heap]).then_some(())
    });
    assert!(db.int("SELECT count(*) FROM booked") > booked);
    pgbench.kill().unwrap();
    assert_eq!(String::from_utf8_lossy(&pgbench.wait_with_output().unwrap().stderr), "");
    db.wait_until("SELECT count(*) = 0 FROM pg_stat_activity WHERE application_name = 'pgbench'");
    let right = db.text(
        "SELECT (count(*), count(DISTINCT id)) FROM t
         LEFT JOIN (SELECT id, sum(delta) FROM booked GROUP BY id) booked USING (id)
         WHERE CASE WHEN id % 96 = 0 THEN pad = noise(id + n, 150) ELSE n = coalesce(sum, 0) END",
    );
    let rows = 2400 + db.int("SELECT count(*) FROM booked WHERE id > 10000");
    assert_eq!(right, format!("({rows},{rows})"));
    assert_finishes(&db);
}

#[test]
fn writers_who_wait_for_a_moving_row_find_it() {
    let (_cluster, db) = start(&[], &[SPARSE]);
    let (pause, watcher) = (db.pause_at("shrink_batch"), db.another());
    let run = db.spawn(SHRINK);
    pause.reached();
    // The first row to move is the first on the last page.
    let id = watcher.int("SELECT min(id) FROM t WHERE ctid >= '(239,0)'");
    let [updater, inserter] = [(); 2].map(|()| watcher.another());
    watcher.run(&format!("SET lock_timeout = 1; SELECT FROM t WHERE id = {id} FOR KEY SHARE"));
    let update = updater.spawn(&format!("UPDATE t SET n = n + 1 WHERE id = {id} RETURNING n"));
    let insert = inserter.spawn(&format!("INSERT INTO t VALUES ({id})"));
    watcher.wait_until_blocked(&updater);
    watcher.wait_until_blocked(&inserter);
    pause.release();
    assert_eq!((update.row().int("n"), &*insert.error().code), (1, "23505"));
    run.rows();
    assert_eq!(db.text("SELECT (count(*), sum(n)) FROM t"), "(2400,1)");
    assert_finishes(&db);
}

#[test]
fn a_write_between_the_copy_and_the_move_is_kept() {
    for (write, end) in [
        ("UPDATE t SET n = 1", "COMMIT"),
        ("DELETE FROM t", "COMMIT"),
        ("UPDATE t SET n = 1", "SELECT"),
    ] {
        let (_cluster, db) = start(&[], &[SPARSE]);
        let (writer, watcher) = (db.another(), db.another());
        watcher.run("SELECT pg_advisory_lock(1)");
        db.inject("shrink_row=hold(1), shrink_impatient=on");
        let run = db.spawn(SHRINK);
        watcher.wait_until_blocked(&db);
        writer.run(&format!("BEGIN; {write} WHERE id = 9564; {end}"));
        let rows = writer.text(DIGEST);
        watcher.run("SELECT pg_advisory_unlock(1)");
        // If the writer's transaction is still open, the shrink gives up its wait.
        run.rows();
        writer.run("COMMIT");
        assert_eq!(db.text(DIGEST), rows, "{write}; {end}");
        assert_finishes(&db);
    }
}

#[test]
fn no_trigger_rule_or_policy_runs_and_index_expressions_run_as_the_owner() {
    let (_cluster, db) = start(
        &[],
        &[
            SPARSE,
            LARGE_VALUES,
            "CREATE ROLE owner; ALTER TABLE t OWNER TO owner;
             CREATE FUNCTION alarm() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN RAISE 'fired'; END $$;
             CREATE FUNCTION as_owner(int) RETURNS int IMMUTABLE LANGUAGE sql
                 RETURN $1 / (current_user = 'owner')::int;
             CREATE INDEX ON t (as_owner(id));
             CREATE TABLE child AS SELECT id FROM t;
             ALTER TABLE child ADD FOREIGN KEY (id) REFERENCES t ON UPDATE SET NULL ON DELETE CASCADE;
             CREATE TRIGGER a BEFORE INSERT OR UPDATE OR DELETE ON t FOR EACH ROW EXECUTE FUNCTION alarm();
             CREATE TRIGGER b AFTER INSERT OR UPDATE OR DELETE ON t FOR EACH ROW EXECUTE FUNCTION alarm();
             CREATE TRIGGER c AFTER INSERT OR UPDATE OR DELETE ON t EXECUTE FUNCTION alarm();
             CREATE RULE never AS ON UPDATE TO t DO INSTEAD NOTHING;
             ALTER TABLE t ENABLE ALWAYS TRIGGER a, ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY,
                 ADD CHECK (id < 0) NOT VALID",
        ],
    );
    let (pages, rows) = (db.pages("t"), db.text(DIGEST));
    db.run(SHRINK);
    assert!(db.pages("t") * 3 < pages && db.text(DIGEST) == rows);
    assert_eq!(db.int("SELECT count(id) FROM child"), 2400);
    db.assert_intact("t");
}

#[test]
fn an_old_snapshot_keeps_its_rows_and_is_named() {
    for values in ["SELECT", LARGE_VALUES] {
        let (_cluster, db) = start(&[], &[SPARSE, values]);
        let (rows, watcher) = (db.text(DIGEST), db.another());
        let (run, old) = shrink_around(&db, || watcher.old_snapshot());
        run.rows();
        let why = unfinished(&db);
        assert!(why.contains(&format!("backend {} holds the horizon", old.pid)), "{why}");
        assert!(!why.contains("rows moved: 0,"), "{why}");
        assert_eq!(old.text(DIGEST), rows);
        old.run("SET enable_seqscan = off");
        assert_eq!(old.text(&format!("{DIGEST} WHERE id > 0")), rows);
        // More moves would only add versions.
        db.run(SHRINK);
        assert!(unfinished(&db).contains("rows moved: 0,"));
        old.run("COMMIT");
        assert_finishes(&db);
    }
}

#[test]
fn a_locked_row_stays_and_is_named() {
    let (_cluster, db) = start(&[], &[SPARSE]);
    let locker = db.another();
    let lock = || locker.text("BEGIN; SELECT ctid FROM t WHERE id = 9600 FOR SHARE");
    let (run, place) = shrink_around(&db, lock);
    run.rows();
    let why = unfinished(&db);
    assert!(why.contains(&format!("the row at {place} is locked")), "{why}");
    assert_eq!(db.column("SELECT ctid FROM t WHERE ctid >= '(200,0)'"), [place]);
    assert_eq!(db.text("SELECT outcome FROM vacuum_ext.history WHERE parent IS NULL"), "held_back");
    locker.run("COMMIT");
    assert_finishes(&db);
}

#[test]
fn values_move_although_their_rows_are_updated_whenever_they_have_been_found() {
    let (_cluster, db) = start(&[], &[SPARSE, LARGE_VALUES]);
    let (writer, before) = (db.another(), sizes(&db, "t")["t toast"]);
    writer.run("SELECT pg_advisory_lock(1)");
    db.inject("shrink_owners=wait(1)");
    let run = db.spawn(SHRINK);
    writer.wait_until_blocked(&db);
    let mut updates = 0;
    wait_for("the shrink to end", || {
        let seen = writer.row(&format!("SELECT * FROM pg_stat_activity WHERE pid = {}", db.pid));
        if seen.get("wait_event") == Some("advisory") {
            writer.run("UPDATE t SET n = n + 1 WHERE id % 96 = 0");
            writer.run("SELECT pg_advisory_unlock(1), pg_advisory_lock(1)");
            updates += 100;
        }
        (seen.text("state") == "idle").then_some(())
    });
    run.rows();
    assert!(warnings(&db).is_empty() && sizes(&db, "t")["t toast"] * 2 < before);
    assert_eq!(db.int("SELECT sum(n) FROM t"), updates);
    assert_finishes(&db);
}

#[test]
fn a_later_partition_waits_again_once_the_old_snapshot_has_gone() {
    let (_cluster, db) = start(
        &[],
        &["CREATE TABLE t (id int, pad char(164)) PARTITION BY RANGE (id);
           -- As many as take their rounds together.
           DO $$ BEGIN FOR i IN 0..31 LOOP EXECUTE format(
               'CREATE TABLE low%s PARTITION OF t FOR VALUES FROM (%s) TO (%s)', i, i * 125, i * 125 + 125);
           END LOOP; END $$;
           CREATE TABLE high PARTITION OF t DEFAULT;
           INSERT INTO t SELECT generate_series(1, 8000), ''; DELETE FROM t WHERE id % 4 <> 0"],
    );
    let (old, young, pages) = (db.old_snapshot(), db.another(), db.pages("high"));
    young.burn_xids(1);
    db.inject("shrink_impatient=on, shrink_horizon=wait(1)");
    // The first partitions' vacuums come after their wait.
    let pause = db.pause_at("planned");
    let run = db.spawn(SHRINK);
    pause.reached();
    old.run("COMMIT; SELECT pg_advisory_lock(1)");
    young.run("BEGIN; SELECT pg_current_xact_id()");
    old.burn_xids(1);
    pause.release();
    old.wait_until(
        "SELECT true FROM pg_locks WHERE objid = 1 AND locktype = 'advisory' AND NOT granted",
    );
    young.run("COMMIT");
    old.run("SELECT pg_advisory_unlock(1)");
    run.rows();
    assert!(db.pages("high") * 3 < pages);
}

#[test]
fn a_pin_is_named() {
    // A reader would prune the last page if it were full.
    let (_cluster, db) = start(&[], &[&SPARSE.replace("9600", "9620")]);
    let cursor = db.open_cursor("SELECT * FROM t WHERE ctid >= '(240,0)'");
    db.inject("shrink_impatient=on");
    db.run(SHRINK);
    let why = unfinished(&db);
    assert!(why.contains("block 240 is pinned") && why.contains(&cursor.pid.to_string()), "{why}");
    assert_eq!(cursor.rows("FETCH ALL c").len(), 4);
    drop(cursor);
    assert_finishes(&db);
}

#[test]
fn it_gives_up_the_lock_for_truncation_and_names_the_holder() {
    let (_cluster, db) = start(&[], &[SPARSE]);
    let reader = db.another();
    reader.run("BEGIN; LOCK t IN ACCESS SHARE MODE");
    db.inject("shrink_impatient=on");
    db.run(SHRINK);
    let why = unfinished(&db);
    assert!(why.contains(&format!("to truncate, as backend {} holds", reader.pid)), "{why}");
    reader.run("COMMIT");
    assert_finishes(&db);
}

#[test]
fn a_row_that_arrives_before_the_truncation_is_kept() {
    let (_cluster, db) = start(
        &[],
        &[SPARSE, "ALTER TABLE t ALTER pad SET STORAGE plain; DELETE FROM t WHERE id > 9000"],
    );
    let pause = db.pause_at("shrink_truncate");
    let (writer, run) = (db.another(), db.spawn(SHRINK));
    pause.reached();
    // Only the empty pages at the end have room for it.
    assert!(writer.is("INSERT INTO t VALUES (0, 0, rpad('', 8000)) RETURNING ctid >= '(225,0)'"));
    let rows = writer.text(DIGEST);
    pause.release();
    run.rows();
    assert_eq!(db.text(DIGEST), rows);
    db.assert_sound("t");
}

#[test]
fn a_deferred_duplicate_still_fails_at_its_commit() {
    let (_cluster, db) = start(&[], &[&SPARSE.replace("KEY", "KEY DEFERRABLE INITIALLY DEFERRED")]);
    let writer = db.another();
    let (run, ()) = shrink_around(&db, || writer.run("BEGIN; INSERT INTO t VALUES (9000)"));
    run.rows();
    unfinished(&db);
    assert!(db.is("SELECT ctid >= '(224,0)' FROM t WHERE id = 9000"));
    assert_eq!(writer.error("COMMIT").code, "23505");
    db.run(SHRINK);
    assert!(db.pages("t") < 70);
    db.assert_intact("t");
}

/// A reads x, we move x, B reads y and writes x, and A writes y.
#[test]
fn write_skew_across_a_move_is_still_refused() {
    let (_cluster, db) = start(&[], &[SPARSE, "CREATE TABLE y AS SELECT 0 AS n"]);
    let [a, b] = [(); 2].map(|()| db.another());
    // By its place: a lock on an index page would cover the row's next version too.
    let read =
        || a.run("BEGIN ISOLATION LEVEL SERIALIZABLE; SELECT n FROM t WHERE ctid = '(239,40)'");
    assert_eq!(db.text("SELECT ctid FROM t WHERE id = 9600"), "(239,40)");
    shrink_around(&db, read).0.rows();
    assert!(db.is("SELECT ctid < '(239,0)' FROM t WHERE id = 9600"));
    let b = b.try_run(
        "BEGIN ISOLATION LEVEL SERIALIZABLE; TABLE y; UPDATE t SET n = 1 WHERE id = 9600; COMMIT",
    );
    let a = a.try_run("UPDATE y SET n = 1; COMMIT");
    assert_eq!(a.and(b).expect_err("both have committed").code, "40001");
}

#[test]
fn ddl_between_two_batches_does_no_harm() {
    let (_cluster, db) = start(&[], &[]);
    let other = db.another();
    for values in ["SELECT", LARGE_VALUES] {
        for ddl in [
            "TRUNCATE t; INSERT INTO t SELECT generate_series(1, 500)",
            "VACUUM FULL t",
            "ALTER TABLE t DROP n, ADD m text DEFAULT 'new'; CREATE INDEX ON t (m)",
            "DROP TABLE t; CREATE TABLE t ()",
        ] {
            db.run(&format!("{SPARSE}; {values}; RESET vacuum_ext.inject"));
            let (run, rows) = shrink_around(&db, || {
                other.run(ddl);
                other.text(DIGEST)
            });
            run.rows();
            assert_eq!(db.text(DIGEST), rows, "{ddl}");
            db.assert_intact("t");
            db.run("DROP TABLE t");
        }
    }
}
