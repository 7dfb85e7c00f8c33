//! Freezing all-visible pages before an aggressive run has to.

use crate::support::{Cluster, MAJOR, Session, Twins};

/// 9,000 all-visible pages that are not frozen. The first 3,000 are older than the rest.
const APPENDED: &str = "
    CREATE TABLE t (id int, pad text) WITH (fillfactor = 10);
    INSERT INTO t SELECT i, repeat('x', 500) FROM generate_series(1, 3000) i;
    CALL oracle.burn_xids(200);
    INSERT INTO t SELECT i, repeat('x', 500) FROM generate_series(3001, 9000) i;
    VACUUM t";

fn frozen(db: &Session) -> i64 {
    db.map_bits("t").1
}

#[test]
fn a_run_freezes_a_fifth_of_the_old_pages_as_18_does() {
    let twins = Twins::new(APPENDED);
    let (db, before) = (&twins.ours, frozen(&twins.ours));
    assert!(before < 100 && db.pages("t") == 9000);
    db.run("SET vacuum_freeze_min_age = 0");
    let report = db.vacuum("'t', workers => 1");
    assert!((1790..=1802).contains(&(frozen(db) - before)), "{report:?}");
    let parts = ["pages_scanned", "pages_skipped_visible", "pages_skipped_frozen"];
    assert_eq!(parts.map(|part| report.int(part)).iter().sum::<i64>(), 9000);
    assert_eq!(db.class("t", "reltuples"), "9000");
    if MAJOR >= 18 {
        assert_eq!(db.class("t", "relallfrozen"), frozen(db).to_string());
        // Core also freezes what it has read ahead, and what is left of a short run.
        twins.core.run("SET vacuum_freeze_min_age = 0; VACUUM t");
        assert!(frozen(db) + 64 >= frozen(&twins.core), "core has frozen {}", frozen(&twins.core));
    }
    db.assert_sound("t");
}

#[test]
fn young_pages_end_a_region_and_the_settings_are_honoured() {
    let cluster = Cluster::start();
    let db = cluster.connect();
    db.run(APPENDED);
    let scanned = || db.vacuum("'t', workers => 0").int("pages_scanned");
    assert_eq!(scanned(), 0, "nothing is old enough");
    db.run("SET vacuum_freeze_min_age = 100; SET vacuum_ext.max_eager_freeze_failure_rate = 0");
    assert_eq!(scanned(), 0);
    db.run("RESET vacuum_ext.max_eager_freeze_failure_rate");
    if MAJOR >= 18 {
        db.run("SET vacuum_max_eager_freeze_failure_rate = 0");
        assert_eq!(scanned(), 0);
        db.run("RESET vacuum_max_eager_freeze_failure_rate");
        db.run("ALTER TABLE t SET (vacuum_max_eager_freeze_failure_rate = 0)");
        assert_eq!(scanned(), 0);
        db.run("ALTER TABLE t RESET (vacuum_max_eager_freeze_failure_rate)");
    }
    // Each of the three regions tolerates 3% of 4,096 pages.
    for _ in 0..3 {
        let before = frozen(&db);
        assert!(scanned() - (frozen(&db) - before) <= 3 * 122);
    }
    assert!(frozen(&db) >= 1800);
    db.assert_sound("t");
}

#[test]
fn a_standby_that_lags_does_not_keep_eager_freezing_past_the_budget() {
    let primary = Cluster::start();
    let db = primary.connect();
    db.run(&format!("{APPENDED}; SET vacuum_freeze_min_age = 0; CHECKPOINT"));
    let standby = primary.stock_standby(&[]);
    standby.catch_up(&primary);
    standby.connect().run("SELECT pg_wal_replay_pause()");
    db.run("CHECKPOINT; SET statement_timeout = '1 min'");
    let report = db.vacuum("'t', time_budget => '4s', max_standby_lag => '1MB'");
    assert_eq!(report.text("outcome"), "done");
    assert!((1..1700).contains(&report.int("pages_scanned")), "{report:?}");
}
