//! A table that is too large for one window is finished, and its `relfrozenxid` advanced, in several.

use super::{last_run, newest};
use crate::support::{BLOATED, Cluster, Row, Session};

const SHORT: &str = "CALL vacuum_ext.maintain('0.5 s', '{t}', and_analyze => false,
    cost_delay_ms => 10, cost_limit => 8)";
const UNLIMITED: &str = "CALL vacuum_ext.maintain(tables => '{t}')";

/// The oldest XID is on the first page alone, and `relfrozenxid` is older. Returns that XID.
fn table() -> (Cluster, Session, String) {
    let cluster = Cluster::without_page_images();
    let db = cluster.connect();
    let (create, fill) = BLOATED.split_once(';').unwrap();
    db.run(create);
    db.burn_xids(10);
    let oldest = db.text("INSERT INTO t VALUES (-1) RETURNING xmin");
    db.burn_xids(10);
    db.run(fill);
    (cluster, db, oldest)
}

/// Runs windows until `relfrozenxid` moves.
fn windows(db: &Session) -> Vec<Row> {
    let (before, mut rows) = (db.class("t", "relfrozenxid"), Vec::new());
    while db.class("t", "relfrozenxid") == before {
        assert!(rows.len() < 60, "no end in sight: {:?}", rows.last());
        db.run(SHORT);
        rows.push(newest(db, "t"));
    }
    assert!(rows.len() > 1);
    rows
}

/// Makes a job yield at block 100, which leaves a pass unfinished.
fn stop_halfway(db: &Session) {
    let (pause, other) = (db.pause_at("scan_page@100"), db.another());
    let job = db.spawn(UNLIMITED);
    pause.reached();
    let waiter = other.spawn("ALTER TABLE t ALTER id SET STATISTICS 10");
    db.another().wait_until("SELECT now() - waitstart > '0.5 s' FROM pg_locks WHERE locktype = 'relation' AND NOT granted");
    pause.release();
    job.rows();
    waiter.rows();
    assert_eq!(newest(db, "t").text("outcome"), "yielded");
}

/// Ends a window in the middle of the table, with a round of index work done.
fn stop_after_a_round(db: &Session) -> i64 {
    db.inject("tiny_dead_set=on");
    db.run_late_at("scan_page@100", "CALL vacuum_ext.maintain('1 h', '{t}')");
    let block = newest(db, "t").int("next_block");
    assert!((1..=100).contains(&block), "{block}");
    block
}

#[test]
fn short_windows_finish_a_table_and_keep_its_oldest_xid() {
    let (_cluster, db, oldest) = table();
    let rows = windows(&db);
    assert_eq!(db.class("t", "relfrozenxid"), oldest);
    assert_eq!(db.int("SELECT sum(tuples_removed) FROM vacuum_ext.history"), 3200);
    assert!(rows.last().unwrap().text("reason").contains("went on from block"));
    assert_eq!(db.class("t", "pg_stat_get_vacuum_count(oid)"), "1");
    assert_eq!(db.stored("t"), 6401);
    db.assert_sound("t");
}

#[test]
fn windows_too_short_for_an_index_still_advance_relfrozenxid() {
    let (_cluster, db, oldest) = table();
    let _never_released = db.pause_at("index");
    let rows = windows(&db);
    assert!(rows.iter().any(|row| row.text("reason").contains("left for a longer window")));
    assert_eq!(db.class("t", "relfrozenxid"), oldest);
    assert_eq!((db.stubs("t"), db.entries("t_pkey")), (3200, 9601));
    db.run(&format!("RESET vacuum_ext.inject; {UNLIMITED}; {UNLIMITED}"));
    assert_eq!(db.stubs("t"), 0);
    db.assert_sound("t");
}

#[test]
fn a_pass_is_forgotten_when_its_evidence_may_be_void() {
    let tamper = |path: &str, value: &str| {
        format!("UPDATE vacuum_ext.state_rows SET state = jsonb_set(state, '{{{path}}}', {value})")
    };
    let one_epoch_on = "to_jsonb((state #> '{pass,began_under,xid}')::int8 + 4294967296)";
    for (meanwhile, goes_on) in [
        ("CHECKPOINT".into(), true),
        ("ALTER TABLE t SET TABLESPACE elsewhere".into(), false),
        ("VACUUM t; DELETE FROM t WHERE id % 3 = 1".into(), false),
        (tamper("unknown", "'1'"), true),
        ("REFRESH MATERIALIZED VIEW vacuum_ext.state_rows".into(), true),
        ("SELECT vacuum_ext.reset_history()".into(), false),
        (tamper("file,cluster", "'1'"), false),
        (tamper("pass,began_under,xid", one_epoch_on), false),
    ] {
        let (_cluster, db, oldest) = table();
        db.run("SET allow_in_place_tablespaces = on; CREATE TABLESPACE elsewhere LOCATION ''");
        let block = stop_after_a_round(&db);
        // Aggressive, so that starting again does not skip the pages that are done.
        db.run("SET vacuum_freeze_table_age = 0");
        if meanwhile.starts_with("UPDATE") {
            db.tamper(&meanwhile)
        } else {
            db.run(&meanwhile)
        }
        db.run(UNLIMITED);
        let row = newest(&db, "t");
        let went_on = row.text("reason").contains(&format!("went on from block {block};"));
        assert_eq!(went_on, goes_on, "{meanwhile}: {}", row.text("reason"));
        assert_eq!(db.class("t", "relfrozenxid"), oldest);
        db.assert_sound("t");
    }
}

#[test]
fn a_window_that_skipped_unfrozen_pages_proves_nothing() {
    let (_cluster, db, _) = table();
    db.run("CALL vacuum_ext.run('t', last_block => 49)");
    let before = db.class("t", "relfrozenxid");
    stop_after_a_round(&db);
    db.run(UNLIMITED);
    assert_eq!((db.class("t", "relfrozenxid"), db.stored("t")), (before, 6401));
    db.assert_sound("t");
}

#[test]
fn a_job_yields_by_default_and_the_next_one_finishes() {
    let (_cluster, db, oldest) = table();
    stop_halfway(&db);
    db.run(UNLIMITED);
    assert_eq!((db.class("t", "relfrozenxid"), db.stubs("t")), (oldest, 0));
    db.assert_sound("t");
}

#[test]
fn tables_that_the_window_leaves_out_are_recorded() {
    let (_cluster, db, _) = table();
    db.run("CREATE TABLE small AS SELECT 1; DELETE FROM small");
    let _never_released = db.pause_at("index");
    db.run("CALL vacuum_ext.maintain('2 s', '{t, small}')");
    assert_eq!(last_run(&db), ["t out_of_time", "small not_reached"]);
    assert_eq!(db.stored("small"), 1);
}
