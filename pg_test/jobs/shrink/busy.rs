//! `shrink` on tables that are never idle, and on many partitions.

use super::{SHRINK, SPARSE, assert_finishes, beside, excess, remedy, sizes, start, warnings};
use crate::support::{Session, wait_for};

fn partitions(count: u32, rows: u32) -> String {
    format!(
        "CREATE TABLE t (part int, id int, pad char(164)) PARTITION BY LIST (part);
         DO $$ BEGIN FOR i IN 1..{count} LOOP
             EXECUTE format('CREATE TABLE t%s PARTITION OF t FOR VALUES IN (%1$s)', i); COMMIT;
         END LOOP; END $$;
         INSERT INTO t SELECT part, id, '' FROM generate_series(1, {count}) part, generate_series(1, {rows}) id;
         DELETE FROM t WHERE id % 4 <> 0"
    )
}

/// Readers whose transactions of 0.3 s overlap. The server ends any wait of theirs that is
/// longer than `lock_timeout`, which fails the test.
fn beside_readers(db: &Session, lock_timeout: &str, call: &str) {
    let read = |db: &Session| {
        // Each begins a tenth of a second after the last, also when they have queued together.
        db.run("SELECT pg_advisory_lock(1), pg_sleep(0.1), pg_advisory_unlock(1)");
        db.rows(&format!(
            "BEGIN; SET LOCAL lock_timeout = '{lock_timeout}'; SELECT count(*) FROM t;
             SELECT pg_sleep(0.3); COMMIT"
        ));
    };
    beside(db, &[&read, &read, &read, &read], || {
        db.wait_until("SELECT count(*) > 1 FROM pg_locks WHERE relation = 't'::regclass");
        db.run(call);
    });
}

#[test]
fn overlapping_readers_wait_no_longer_than_lock_timeout_and_the_table_shrinks() {
    let (_cluster, db) = start(&[], &[SPARSE]);
    beside_readers(&db, "1s", SHRINK);
    let (warnings, shrunk) = (warnings(&db), sizes(&db, "t"));
    assert!(warnings.is_empty(), "{warnings:#?}");
    db.run("VACUUM FULL t");
    assert_eq!(excess(&shrunk, &sizes(&db, "t")), [""; 0]);
}

#[test]
fn indexes_are_rebuilt_though_the_lock_for_truncation_never_comes() {
    let (_cluster, db) = start(&[], &[SPARSE]);
    let before = sizes(&db, "t");
    beside_readers(&db, "200ms", "CALL vacuum_ext.shrink('t', lock_timeout => ' 60 MS')");
    assert!(warnings(&db)[0].detail.contains("to truncate"));
    assert!(db.pages("t") == before["t"] && db.pages("t_pkey") * 3 < before["t_pkey"]);
    db.refuses("CALL vacuum_ext.shrink('t', lock_timeout => '-1s')", "22023");
    for timeout in ["'0'", "NULL", "'1000 years'"] {
        db.run(&format!("CALL vacuum_ext.shrink('t', lock_timeout => {timeout})"));
    }
    assert_finishes(&db);
}

#[test]
fn it_queues_only_once_behind_a_transaction_that_stays() {
    let (cluster, db) = start(&["log_lock_waits = on", "deadlock_timeout = 20ms"], &[SPARSE]);
    let reader = db.another();
    reader.run("BEGIN; LOCK t IN ACCESS SHARE MODE");
    db.run("CALL vacuum_ext.shrink('t', time_budget => '3s', reindex => false)");
    assert_eq!(cluster.log().matches("still waiting for AccessExclusiveLock").count(), 1);
}

#[test]
fn a_live_queue_gets_its_key_rebuilt_and_is_not_advised_again() {
    for has_standby in [false, true] {
        let (primary, db) = start(
            &[],
            &["CREATE TABLE t (id bigserial PRIMARY KEY, pad char(164));
               INSERT INTO t (pad) SELECT '' FROM generate_series(1, 100000);
               DELETE FROM t WHERE id <= 99700"],
        );
        // With feedback, each round lasts long enough for the queue to fill the heap's end again.
        let feedback = ["hot_standby_feedback = on", "wal_receiver_status_interval = 1"];
        let _standby = has_standby.then(|| primary.standby(&feedback));
        let before = sizes(&db, "t");
        let work = |db: &Session| {
            db.run(
                "INSERT INTO t (pad) SELECT '' FROM generate_series(1, 30); SELECT pg_sleep(0.01)",
            );
            db.run("DELETE FROM t WHERE id IN (SELECT id FROM t ORDER BY id LIMIT 30 FOR UPDATE SKIP LOCKED)");
        };
        beside(&db, &[&work, &work], || {
            db.run(SHRINK);
            let after = sizes(&db, "t");
            assert!(after["t_pkey"] * 4 < before["t_pkey"], "{after:?}");
            let rounds = db.int("SELECT vacuum_count FROM pg_stat_user_tables WHERE relname = 't'");
            let is_left = after["t"] > 40;
            assert!(!is_left || (rounds <= 4 && remedy(&db, "t") == "NULL"), "{rounds} {after:?}");
        });
        db.assert_sound("t");
    }
}

#[test]
fn partitions_share_their_waits_for_a_standby() {
    let (primary, db) = start(&[], &[&partitions(4, 2000)]);
    let standby =
        primary.standby(&["hot_standby_feedback = on", "wal_receiver_status_interval = 1"]);
    db.wait_until("SELECT backend_xmin IS NOT NULL FROM pg_stat_replication");
    let (watcher, mut horizons) = (db.another(), Vec::new());
    db.burn_xids(1);
    let run = db.spawn(SHRINK);
    wait_for("the shrink to end", || {
        horizons.push(watcher.text("SELECT backend_xmin FROM pg_stat_replication"));
        watcher
            .is(&format!(
                "SELECT state = 'idle' AND query ~ 'shrink' FROM pg_stat_activity WHERE pid = {}",
                db.pid
            ))
            .then_some(())
    });
    run.rows();
    horizons.dedup();
    // One report before the moves and one after them. Each partition by itself would need two.
    assert!(horizons.len() <= 6, "it took {} reports of the standby", horizons.len() - 1);
    assert!((1..=4).all(|part| db.pages(&format!("t{part}")) < 16));
    drop(standby);
}

#[test]
fn calls_with_a_short_budget_get_through_many_partitions() {
    let (_cluster, db) = start(&[], &[&partitions(120, 400)]);
    let left = "SELECT count(*) FROM pg_inherits WHERE inhparent = 't'::regclass AND oracle.pages(inhrelid) > 4";
    // The throttle makes it take longer than the budget just to measure them all.
    let call =
        "CALL vacuum_ext.shrink('t', time_budget => '1s', cost_delay_ms => 2, cost_limit => 2)";
    db.run("DELETE FROM t WHERE part > 116 AND id > 100; VACUUM (TRUNCATE off) t");
    (1..=116).for_each(|part| db.run(&format!("VACUUM FULL t{part}")));
    for calls in 0.. {
        assert!(calls < 30, "{} partitions are left", db.int(left));
        db.run(call);
        if warnings(&db).is_empty() {
            break;
        }
    }
    assert_eq!(db.int(left), 0);
}

#[test]
fn a_partition_that_is_refused_keeps_no_other_from_shrinking() {
    let (_cluster, db) = start(&[], &[&partitions(3, 2000), "CREATE INDEX ON t2 USING brin (id)"]);
    assert!(db.refuses(SHRINK, "55000").message.contains("public.t2"));
    assert_eq!(["t1", "t2", "t3"].map(|part| db.pages(part) < 16), [true, false, true]);
}

#[test]
fn progress_shows_every_part_of_a_shrink() {
    let (_cluster, db) = start(&[], &[SPARSE]);
    let watcher = db.another();
    let steps =
        [("step", "move"), ("emptied", "move"), ("rebuild", "rebuild"), ("swap", "rebuild")];
    let pauses = steps.map(|(point, _)| db.pause_at(&format!("shrink_{point}")));
    let old = db.old_snapshot();
    db.burn_xids(1);
    let run = db.spawn(SHRINK);
    watcher.wait_until("SELECT phase = 'wait' FROM vacuum_ext.progress");
    old.run("COMMIT");
    for (pause, (point, phase)) in pauses.into_iter().zip(steps) {
        pause.reached();
        let shown = "SELECT concat_ws(' ', relation, phase, engine, run_id > 0, started_at < now())
                     FROM vacuum_ext.progress";
        assert_eq!(watcher.column(shown), [format!("t {phase} vacuum_ext t t")], "{point}");
        pause.release();
    }
    run.rows();
    assert_eq!(watcher.int("SELECT count(*) FROM vacuum_ext.progress"), 0);
}

#[test]
fn neither_a_slow_index_nor_an_idle_reader_starves_the_other_partitions() {
    let slow = "CREATE FUNCTION slow(int) RETURNS int IMMUTABLE LANGUAGE plpgsql AS $$
                    BEGIN PERFORM pg_sleep(coalesce(current_setting('test.nap', true), '0')::float); RETURN $1; END $$;
                VACUUM FULL t1; VACUUM FULL t4; CREATE INDEX one ON t1 (slow(id)) WITH (fillfactor = 10);
                CREATE INDEX four ON t4 (slow(id)) WITH (fillfactor = 10);
                ALTER INDEX one RESET (fillfactor); ALTER INDEX four RESET (fillfactor); SET test.nap = 0.1";
    for (script, reads) in [(slow, "SELECT"), ("SELECT", "SELECT count(*) FROM t1")] {
        let (_cluster, db) = start(&[], &[&partitions(4, 2000), script]);
        let reader = db.another();
        reader.run(&format!("BEGIN; {reads}"));
        (0..2).for_each(|_| db.run("CALL vacuum_ext.shrink('t', time_budget => '3s')"));
        assert!(db.pages("t2") < 16 && db.pages("t3") < 16, "{:#?}", warnings(&db));
    }
}

#[test]
fn writers_that_drop_temporary_tables_neither_wait_nor_stop_a_rebuild() {
    let (_cluster, db) = start(&[], &[SPARSE]);
    let (other, pause) = (db.another(), db.pause_at("shrink_batch"));
    let write = |db: &Session| {
        db.rows(
            "BEGIN; UPDATE t SET n = n + 1 WHERE id = 4; CREATE TEMP TABLE x () ON COMMIT DROP;
             SELECT pg_sleep(0.02); COMMIT",
        );
    };
    let run = db.spawn(SHRINK);
    pause.reached();
    other.run("SET lock_timeout = '5s'; CREATE TEMP TABLE y (); DROP TABLE y");
    beside(&other, &[&write, &write, &write], || {
        pause.release();
        run.rows();
    });
    assert!(db.pages("t_pkey") < 12, "{:#?}", warnings(&db));
}

#[test]
fn a_termination_is_recorded_for_each_partition_that_is_halfway() {
    let (_cluster, db) = start(&[], &[&partitions(3, 2000)]);
    let watcher = db.another();
    db.inject("shrink_truncate=exit");
    db.error(SHRINK);
    watcher.wait_until(
        "SELECT array_agg(relation ORDER BY relation) = '{public.t1, public.t2, public.t3}'
         FROM vacuum_ext.history WHERE outcome = 'failed' AND relation ~ '^public'",
    );
}

#[test]
fn a_key_is_rebuilt_beside_writers_that_overlap() {
    let (_cluster, db) = start(&[], &[SPARSE, "CALL vacuum_ext.shrink('t', reindex => false)"]);
    let write = |db: &Session| {
        db.run("SELECT pg_advisory_lock(1), pg_sleep(0.1), pg_advisory_unlock(1)");
        db.rows(
            "BEGIN; SET LOCAL lock_timeout = '1s'; LOCK t IN ROW EXCLUSIVE MODE;
             SELECT pg_sleep(0.4); COMMIT",
        );
    };
    beside(&db, &[&write, &write, &write, &write], || {
        db.wait_until("SELECT count(*) > 1 FROM pg_locks WHERE relation = 't'::regclass");
        db.run(SHRINK);
    });
    assert!(db.pages("t_pkey") < 12, "{:#?}", warnings(&db));
}
