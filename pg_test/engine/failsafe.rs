//! Near wraparound only freezing matters.

use crate::support::{BLOATED, Cluster, Row, Session};

/// The failsafe sets in at 105% of `autovacuum_freeze_max_age`. The server looks whether to start
/// autovacuum only at XID 131,072, or when a vacuum ends.
const XIDS_TO_FAILSAFE: u32 = 106_000;
/// Sleeps 400 ms for each page, so the scan alone would take 96 s.
const THROTTLE: &str =
    "SET vacuum_cost_delay = 100; SET vacuum_cost_limit = 1; SET vacuum_cost_page_hit = 4";

/// A bloated table with an empty tail, on a server whose failsafe is near.
fn young_table(setup: &str) -> (Cluster, Session, Session) {
    let cluster = Cluster::with(&["autovacuum_freeze_max_age = 100000", "vacuum_failsafe_age = 0"]);
    let (db, other) = (cluster.connect(), cluster.connect());
    db.run(&format!("{BLOATED}; DELETE FROM t WHERE id > 8000; {setup}"));
    (cluster, db, other)
}

#[track_caller]
fn assert_only_frozen(ran: &Session, other: &Session, stubs: i64) {
    assert!(
        ran.notices().iter().any(|n| n.severity == "WARNING" && n.message.contains("failsafe"))
    );
    assert_eq!((other.stored("t"), other.pages("t"), other.stubs("t")), (5334, 240, stubs));
    other.assert_intact("t");
}

/// Ages the table past the failsafe when the run is at all of `points`, or before it. Each is
/// released when the one before has nothing left to do. Returns the report, and a session whose
/// lock keeps the anti-wraparound autovacuum from changing what we did.
fn age_at(points: &[&str], setup: &str, workers: u32) -> (Cluster, Session, Row) {
    let (cluster, db, other) = young_table(setup);
    let pauses: Vec<_> = points.iter().map(|point| db.pause_at(point)).collect();
    let end = db.pause_at("relstats");
    if pauses.is_empty() {
        other.burn_xids(XIDS_TO_FAILSAFE);
    }
    let run = db.spawn_vacuum(&format!("'t', strategy => 'complete', workers => {workers}"));
    pauses.iter().for_each(|pause| _ = pause.reached());
    for (at, pause) in pauses.into_iter().enumerate() {
        match at {
            0 => other.burn_xids(XIDS_TO_FAILSAFE),
            _ => other.wait_until_idle(&db),
        }
        pause.release();
    }
    end.reached();
    let lock = other.spawn("BEGIN; LOCK t IN SHARE UPDATE EXCLUSIVE MODE");
    cluster.connect().wait_until_blocked(&other);
    end.release();
    let report = run.row();
    lock.rows();

    assert_only_frozen(&db, &other, 4266);
    (cluster, other, report)
}

#[test]
fn an_old_table_is_frozen_with_no_index_work_and_no_throttle() {
    let (_cluster, db, report) = age_at(&[], THROTTLE, 2);
    assert_eq!((report.int("delay_ms"), db.entries("t_pkey")), (0, 9600));
    assert!(db.class("t", "age(relfrozenxid)").parse::<u32>().unwrap() <= 50_010);
}

#[test]
fn a_table_that_ages_during_the_scan_is_scanned_to_its_end() {
    let (_cluster, db, report) = age_at(&["scan_page@100"], "", 2);
    assert_eq!((report.int("pages_scanned"), db.entries("t_pkey")), (240, 9600));
}

#[test]
fn a_table_that_ages_between_indexes_keeps_its_stubs() {
    let (_cluster, db, _) = age_at(&["index"], "", 0);
    assert_eq!((db.entries("t_pkey") == 5334) as u8 + (db.entries("t_k") == 5334) as u8, 1);
}

#[test]
fn a_table_that_ages_after_its_indexes_keeps_its_stubs() {
    let (_cluster, db, _) = age_at(&["indexes_done"], "", 0);
    assert_eq!((db.entries("t_pkey"), db.entries("t_k")), (5334, 5334));
}

#[test]
fn a_worker_that_finds_the_table_old_ends_everybodys_throttle() {
    // By itself, the leader would look again only after the 31 other pages of its range.
    let (_cluster, _, report) = age_at(&["worker_start", "leader/scan_page@0"], THROTTLE, 1);
    assert!(report.int("delay_ms") < 10 * 400, "{report:?}");
}

#[test]
fn an_old_table_keeps_its_empty_tail() {
    // Not with `age_at`, whose lock would prevent the truncation in any case.
    let (_cluster, db, other) = young_table("VACUUM (TRUNCATE off) t");
    other.burn_xids(XIDS_TO_FAILSAFE);
    assert_eq!(db.vacuum("'t', strategy => 'complete'").int("pages_truncated"), 0);
    assert_only_frozen(&db, &other, 0);
}

#[test]
fn the_failsafe_ignores_max_wal_rate() {
    let (_cluster, db, other) = young_table("CHECKPOINT");
    other.burn_xids(XIDS_TO_FAILSAFE);
    let report = db.vacuum("'t', max_wal_rate => '64kB', time_budget => '10 s'");
    assert_eq!((report.text("outcome"), report.int("delay_ms")), ("done", 0));
    assert!(report.int("wal_bytes") > 1 << 20, "{report:?}");
}
