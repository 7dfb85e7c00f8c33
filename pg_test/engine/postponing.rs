//! Leaving a page for Reap to prune, so that it is written once.

use crate::support::{BLOATED, Cluster, Comparison, MAJOR, Session};

const ALWAYS: &str = "SET vacuum_ext.inject = 'postpone_all=on'";
const COMPLETE: &str = "'t', strategy => 'complete'";

fn start(script: &str) -> (Cluster, Session) {
    let cluster = Cluster::start();
    let db = cluster.connect();
    db.run(&format!("{script}; {ALWAYS}"));
    (cluster, db)
}

/// Vacuums, and returns the number of pages that were left for Reap.
fn postponed(db: &Session, arguments: &str) -> i64 {
    db.int(&format!(
        "SELECT sum((details -> 'pages_postponed')::int)
         FROM vacuum_ext.vacuum({arguments}, \"verbose\" => true)"
    ))
}

#[test]
fn the_table_ends_as_under_core() {
    let aborted = "BEGIN; INSERT INTO t SELECT -i FROM generate_series(1, 900) i; ROLLBACK";
    for ages in ["", "; SET vacuum_freeze_min_age = 0"] {
        let comparison = Comparison { prelude: &format!("{ALWAYS}{ages}"), ..Comparison::COMPLETE };
        comparison.after(&[BLOATED, aborted], |_, report| {
            assert_eq!(report[0].int("tuples_removed"), 3200 + 900);
            assert_eq!(report[0].int("lp_dead_freed"), 3200 + 900);
        });
    }
}

#[test]
fn a_checkpoint_between_scan_and_reap_costs_no_second_image() {
    let script = "CREATE TABLE t AS SELECT i, repeat('x', 400) FROM generate_series(1, 40000) i;
        CREATE INDEX ON t (i); VACUUM FREEZE t; DELETE FROM t WHERE i % 5 = 0; CHECKPOINT";
    let [once, twice] = ["on", "off"].map(|setting| {
        let cluster = Cluster::start();
        let db = cluster.connect();
        db.run(&format!("{script}; SET vacuum_ext.postpone_pruning = {setting}"));
        let pause = db.pause_at("indexes_done");
        let (start, run) = (db.flush_wal(), db.spawn_vacuum("'t'"));
        pause.reached();
        cluster.connect().run("CHECKPOINT");
        pause.release();
        run.rows();
        assert_eq!((db.stored("t"), db.stubs("t")), (32000, 0));
        db.int(&format!("SELECT pg_current_wal_insert_lsn() - '{start}'"))
    });
    assert!(once * 100 < twice * 60, "{once} bytes against {twice}");
}

#[test]
fn a_dead_root_with_a_live_successor_keeps_its_entry() {
    // The first page's record has a horizon that covers every chain. No query comes to prune them.
    let (_cluster, db) = start(
        "CREATE TABLE t (id int PRIMARY KEY, n int) WITH (fillfactor = 40);
         INSERT INTO t SELECT i, 0 FROM generate_series(1, 6000) i;
         UPDATE t SET n = 1 WHERE id > 200 AND id % 2 = 0; DELETE FROM t WHERE ctid = '(0,1)'",
    );
    let outcome = db.spawn_vacuum(&format!("{COMPLETE}, workers => 0")).finish();
    db.run("SET enable_seqscan = off");
    assert_eq!(db.int("SELECT sum(1) FROM t WHERE id > 0"), 5999, "rows have lost their entries");
    outcome.unwrap();
    db.assert_sound("t");
}

#[test]
fn an_old_standby_snapshot_conflicts_before_any_entry_goes() {
    // With a small dead set, the newer deleter's pages come in a later round.
    for (switch, round) in [("", 1), ("tiny_dead_set=on", 2)] {
        let (primary, db) = start(
            "CREATE TABLE t AS SELECT i, repeat('x', 164) FROM generate_series(1, 9600) i;
             CREATE INDEX ON t (i); VACUUM FREEZE t; DELETE FROM t WHERE i <= 1200 AND i % 2 = 0",
        );
        db.inject(switch);
        let standby = primary.stock_standby(&["max_standby_streaming_delay = 0"]);
        standby.catch_up(&primary);
        let reader = standby.connect().old_snapshot();
        db.run("DELETE FROM t WHERE i > 1400 AND i % 2 = 0");
        standby.catch_up(&primary);
        let pause = db.pause_at(&format!("indexes_done@{round}"));
        let run = db.spawn_vacuum(&format!("{COMPLETE}, workers => 0"));
        pause.reached();
        standby.catch_up(&primary);
        let count = reader
            .try_run("SET enable_seqscan = off")
            .and_then(|_| reader.try_run("SELECT count(*) FROM t WHERE i > 0"));
        assert!(count.is_err(), "the snapshot has lost rows: {count:?}");
        assert!(standby.log().contains("row versions that must be removed"));
        pause.release();
        run.rows();
        standby.catch_up(&primary);
        standby.connect().assert_intact("t");
    }
}

#[test]
fn a_page_that_is_pinned_at_reap_keeps_its_dead_tuples_and_holds_relfrozenxid() {
    // A query does not prune a page that has room.
    let roomy = BLOATED.replace("pad text)", "pad text) WITH (fillfactor = 50)");
    let (cluster, db) = start(&format!("{roomy}; SET vacuum_freeze_min_age = 0"));
    let pause = db.pause_at("indexes_done");
    let run = db.spawn_vacuum(COMPLETE);
    pause.reached();
    let cursor = cluster.connect().open_cursor("SELECT id FROM t WHERE ctid = '(100,1)'");
    let dead = cursor.int(
        "SELECT count(*) FROM heap_page_items(get_raw_page('t', 100)) WHERE t_xmax::text <> '0'",
    );
    assert!(dead > 5);
    pause.release();
    let report = run.row();
    assert_eq!(db.stored("t") - 6400, dead);
    assert_eq!((report.text("outcome"), report.int("lp_dead_left")), ("done", dead));
    assert_eq!(db.damage("t"), [""; 0], "relfrozenxid has gone too far");
    cursor.run("COMMIT");
    db.vacuum(COMPLETE);
    assert_eq!((db.stored("t"), db.stubs("t")), (6400, 0));
    db.assert_sound("t");
}

#[test]
fn a_page_that_is_pinned_for_a_moment_at_reap_is_pruned() {
    let (cluster, db) = start(&BLOATED.replace("pad text)", "pad text) WITH (fillfactor = 50)"));
    let [indexes_done, pinned] = ["indexes_done", "reap_pinned"].map(|point| db.pause_at(point));
    let run = db.spawn_vacuum(COMPLETE);
    indexes_done.reached();
    let cursor = cluster.connect().open_cursor("SELECT id FROM t WHERE ctid = '(100,1)'");
    indexes_done.release();
    pinned.reached();
    cursor.run("COMMIT");
    pinned.release();
    run.row();
    assert_eq!((db.stored("t"), db.stubs("t")), (6400, 0));
    db.assert_sound("t");
}

#[test]
fn a_noted_tuple_that_is_alive_at_reap_is_an_error() {
    let (cluster, db) = start(&format!("{BLOATED}; CREATE EXTENSION pg_surgery"));
    let pause = db.pause_at("indexes_done");
    let run = db.spawn_vacuum(COMPLETE);
    pause.reached();
    let other = cluster.connect();
    other.run("SELECT heap_force_freeze('t'::regclass, ARRAY['(100,2)']::tid[])");
    pause.release();
    let outcome = run.finish();
    assert_eq!(db.column("SELECT id FROM t WHERE ctid = '(100,2)'"), ["4002"], "a row is lost");
    assert!(outcome.unwrap_err().message.contains("item (100,2) of public.t is no longer dead"));
}

#[test]
fn a_stop_before_reap_leaves_relfrozenxid_behind_every_id() {
    let (cluster, db) = start(&format!("{BLOATED}; SET vacuum_freeze_min_age = 0"));
    let pause = db.pause_at("reap_page@3");
    let throttle = "cost_delay_ms => 3, cost_limit => 1";
    let run = db.spawn_vacuum(&format!("{COMPLETE}, yield_to_locks => true, {throttle}"));
    pause.reached();
    let waiter = cluster.connect();
    let lock = waiter.spawn("DO $$ BEGIN LOCK t IN SHARE MODE; END $$");
    cluster.connect().wait_until_blocked(&waiter);
    pause.release();
    assert_eq!(run.rows()[0].text("outcome"), "yielded");
    lock.rows();
    assert!(db.stored("t") > 6400);
    assert_eq!(db.damage("t"), [""; 0], "relfrozenxid has gone too far");
    // A run that may well be stopped again keeps what it gains.
    assert_eq!(postponed(&db, COMPLETE), 0);
    db.assert_sound("t");
}

#[test]
fn nothing_is_postponed_where_reap_is_in_doubt_or_the_run_must_freeze() {
    for (arguments, postpones) in [
        (COMPLETE, true),
        ("'t'", true),
        ("'t', \"freeze\" => true", false),
        ("'t', time_budget => '1h'", true),
        ("'t', strategy => 'selective'", false),
        ("'t', strategy => 'heap_only'", false),
    ] {
        let (_cluster, db) = start(BLOATED);
        assert_eq!(postponed(&db, arguments) > 200, postpones, "{arguments}");
        assert_eq!(db.stored("t"), 6400);
    }
}

#[test]
fn a_run_that_would_not_end_well_in_time_keeps_what_its_scan_has_pruned() {
    // By the throttles' prices each of these needs more than half of its time.
    for (settings, arguments) in [
        ("SET statement_timeout = '12s'", "cost_delay_ms => 1, cost_limit => 1"),
        ("RESET statement_timeout", "cost_delay_ms => 1, cost_limit => 1, time_budget => '12s'"),
        ("RESET statement_timeout", "max_wal_rate => '256kB', time_budget => '15s'"),
    ] {
        let (_cluster, db) = start(&format!("{BLOATED}; {settings}"));
        db.inject("scan_page@40=error");
        db.spawn_vacuum(&format!("{COMPLETE}, workers => 0, {arguments}")).error();
        assert!(db.stored("t") < 9600 - 40 * 13, "{settings}, {arguments}");
    }
}

#[test]
fn after_a_run_that_lost_its_postponed_pages_the_next_one_prunes_at_once() {
    // Neither an error under SELECT nor a job in another database leaves any saved state.
    let job = "CALL vacuum_ext.maintain('1 h', '{t}', databases => '{other}')";
    for (database, call) in [("postgres", "SELECT vacuum_ext.vacuum('t')"), ("other", job)] {
        let cluster = Cluster::start();
        cluster.connect().run("CREATE DATABASE other");
        let db = cluster.connect_to(database, "postgres");
        db.run(&format!("CREATE EXTENSION IF NOT EXISTS pageinspect; {BLOATED}"));
        let stored = "SELECT count(*) FROM generate_series(0, 239) block,
            heap_page_items(get_raw_page('t', block)) WHERE lp_flags = 1";
        for expected in [9600, 6400] {
            let caller = cluster.connect();
            caller.run(&format!("{ALWAYS}; SET statement_timeout = '1h'"));
            caller.inject("index=error");
            caller.error(call);
            assert_eq!(db.int(stored), expected, "{call}");
        }
    }
}

#[test]
fn pages_are_written_once_under_a_deadline_or_a_timeout() {
    let nightly = "CALL vacuum_ext.maintain(databases => '{*}', tables => '{t}', jobs => 2,
        time_budget => '2 hours', cost_delay_ms => 2, cost_limit => 1000, max_wal_rate => '32MB')";
    let long = if MAJOR >= 17 { "transaction_timeout" } else { "statement_timeout" };
    for (setting, call) in [
        (
            "lock_timeout",
            "CALL vacuum_ext.run('t', time_budget => '1 hour', yield_to_locks => true)",
        ),
        ("statement_timeout", "CALL vacuum_ext.run('t')"),
        (long, "SELECT vacuum_ext.vacuum('t')"),
        ("lock_timeout", "CALL vacuum_ext.maintain('1 hour', '{t}')"),
        ("statement_timeout", nightly),
    ] {
        let (cluster, db) = start(&format!("{BLOATED}; SET {setting} = '10h'"));
        let pause = db.pause_at("indexes_done");
        let run = db.spawn(call);
        pause.reached();
        assert_eq!(cluster.connect().stored("t"), 9600, "{call}");
        pause.release();
        run.rows();
        assert_eq!((db.stored("t"), db.stubs("t")), (6400, 0), "{call}");
    }
}

#[test]
fn a_snapshot_that_is_handed_on_while_replay_waits_loses_no_more_than_under_core() {
    for hops in [1, 2] {
        let (primary, db) = start(
            "CREATE TABLE t AS SELECT i, repeat('x', 164) FROM generate_series(1, 9600) i;
             CREATE INDEX ON t (i); VACUUM FREEZE t",
        );
        let standby = primary.stock_standby(&["max_standby_streaming_delay = -1"]);
        standby.catch_up(&primary);
        let mut holder = standby.connect().old_snapshot();
        db.run("DELETE FROM t WHERE i % 2 = 0");
        standby.catch_up(&primary);
        db.run(&format!("CALL vacuum_ext.run({COMPLETE}, workers => 0)"));
        let end = db.flush_wal();
        let replayed = || standby.connect().text("SELECT pg_last_wal_replay_lsn()");
        let await_replay = |after: &str| {
            standby.connect().wait_until(&format!(
                "SELECT pg_last_wal_replay_lsn() >= '{end}' OR pg_last_wal_replay_lsn() > '{after}'
                     AND EXISTS (SELECT FROM pg_stat_activity WHERE wait_event ~ 'ConflictSnapshot')"
            ));
        };
        await_replay("0/0");
        for _ in 0..hops {
            let (snapshot, next) = (holder.text("SELECT pg_export_snapshot()"), holder.another());
            next.run("BEGIN ISOLATION LEVEL REPEATABLE READ");
            next.run(&format!("SET TRANSACTION SNAPSHOT '{snapshot}'"));
            let before = replayed();
            std::mem::replace(&mut holder, next).run("COMMIT");
            await_replay(&before);
        }
        holder.run("SET enable_seqscan = off; SET enable_bitmapscan = off");
        let rows = holder.int("SELECT count(*) FROM t WHERE i > 0");
        // Core loses the rows of one page for each hop.
        assert!(rows >= 9600 - 20 * hops, "the snapshot has lost rows: {rows} after {hops} hops");
    }
}

#[test]
fn a_server_whose_spare_shared_memory_is_gone_still_vacuums() {
    let (_cluster, db) = start(BLOATED);
    let overflow = "SELECT count(pg_advisory_xact_lock(i)) FROM generate_series(1, 1000000) i";
    assert_eq!(db.error(overflow).code, "53200");
    db.vacuum(&format!("{COMPLETE}, time_budget => '1 h'"));
    assert_eq!((db.stored("t"), db.stubs("t")), (6400, 0));
}
