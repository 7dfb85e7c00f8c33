//! Ages, the time that is left, and who holds the horizon.

use super::start;
use std::fs::File;
use std::time::{Duration, SystemTime};

const YOUNG: &str = "autovacuum_freeze_max_age = 100000";

#[test]
fn time_left_goes_by_the_rate_of_ids() {
    let (_cluster, db, watcher) = start(&[]);
    watcher.assert_well();
    db.burn_xids(7000);
    watcher.inject("week_later=on");
    let days = watcher.int(
        "SELECT extract(epoch FROM min(time_left))::int8 / 86400 FROM vacuum_ext.health() WHERE check_name = 'xid_age'",
    );
    // That is 7,000 in six and a half days, which is more than the column's limit of a century.
    assert_eq!(days, 36500);
    watcher.run("RESET vacuum_ext.inject");

    let (_cluster, db, watcher) = start(&[]);
    db.run("CHECKPOINT");
    db.burn_xids(20_000);
    watcher.wait_until("SELECT count(time_left) > 0 FROM vacuum_ext.health()");
    let ratio = watcher.text(
        "SELECT extract(epoch FROM h.time_left) * 20000 / extract(epoch FROM clock_timestamp() - checkpoint_time)
                / (2 ^ 31 - 3e6 - age(datfrozenxid))
         FROM vacuum_ext.health() h, pg_control_checkpoint(), pg_database
         WHERE check_name = 'xid_age' AND subject = datname AND datname = 'template1'",
    );
    assert!((0.8..1.05).contains(&ratio.parse::<f64>().unwrap()), "{ratio}");
    assert_eq!(watcher.check("mxid_age").get("time_left"), None);
}

#[test]
fn a_closed_database_is_given_time_for_its_autovacuum() {
    let (cluster, db, watcher) = start(&[YOUNG]);
    // The server asks for a forced autovacuum only at every 65,536th XID.
    db.burn_xids(100_100);
    let template = || {
        watcher.row("SELECT * FROM vacuum_ext.health() WHERE subject = 'template0' AND check_name = 'xid_age'")
    };
    assert!(template().int("value") > 100_000, "autovacuum has come");
    assert_eq!(template().text("severity"), "ok");
    for _ in 0..2 {
        db.paste(&watcher.trouble("xid_age", &["forced vacuum"]));
    }
    watcher.assert_well();
    watcher.inject("week_later=on");
    assert_eq!(template().text("severity"), "warning");
    drop(cluster);
}

#[test]
fn the_holder_of_another_database_is_named_where_its_age_is() {
    let (cluster, db, watcher) = start(&[YOUNG]);
    db.run("CREATE DATABASE far");
    let (idle, there) =
        (cluster.connect_to("far", "postgres"), cluster.connect_to("far", "postgres"));
    idle.run("CREATE TEMP TABLE forgotten (id int)");
    let holder = there.old_snapshot();
    db.burn_xids(100_100);
    let far = || {
        watcher.row(
            "SELECT * FROM vacuum_ext.health() WHERE subject = 'far' AND check_name = 'xid_age'",
        )
    };
    for (kind, pid) in [("temp_table", idle.pid), ("backend", holder.pid)] {
        assert!(far().text("problem").contains(&format!("{kind} {pid}")), "{:?}", far());
        db.paste(&far());
        db.wait_until(&format!("SELECT count(*) = 0 FROM pg_stat_activity WHERE pid = {pid}"));
    }
    db.paste(&far());
    assert_eq!(far().text("severity"), "ok");
}

#[test]
fn a_remedy_ends_no_process_but_the_holder_and_is_never_stored() {
    let (_cluster, db, watcher) = start(&[]);
    db.run("CREATE TABLE t AS SELECT generate_series(1, 9000) id");
    let holder = db.old_snapshot();
    db.run("DELETE FROM t; CALL vacuum_ext.maintain(tables => '{t}')");
    let remedy = watcher.row("SELECT * FROM vacuum_ext.blockers()");
    let stored = "SELECT string_agg(text, ' ') FROM (SELECT h::text FROM vacuum_ext.history h UNION ALL
                  SELECT j::text FROM vacuum_ext.job_history j UNION ALL SELECT vacuum_ext.health()::text) rows (text)";
    assert!(
        db.text(stored).contains(&format!("backend {}", holder.pid))
            && !db.text(stored).contains("terminate")
    );

    // The same connection in a later transaction, and another one that has its process ID.
    holder.run("COMMIT; BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT");
    db.paste(&remedy);
    let (now, other) = (watcher.row("SELECT * FROM vacuum_ext.blockers()"), db.old_snapshot());
    let reused = now
        .text("remedy")
        .replace(&format!("pid = {}", holder.pid), &format!("pid = {}", other.pid));
    assert!(reused != now.text("remedy") && db.rows(&reused).is_empty());
    [&holder, &other].iter().for_each(|session| session.run("SELECT"));
    assert_eq!(db.rows(now.text("remedy")).len(), 1);
}

#[test]
fn a_slot_that_has_stood_still_for_a_week_shows_also_after_a_restart() {
    let (mut cluster, db, watcher) = start(&["wal_level = logical"]);
    db.run("SELECT pg_create_logical_replication_slot('feed', 'pgoutput')");
    db.burn_xids(10);
    watcher.assert_well();
    drop((db, watcher));
    cluster.stop();
    let state = File::options().write(true).open(cluster.data().join("pg_replslot/feed/state"));
    state.unwrap().set_modified(SystemTime::now() - Duration::from_secs(7 * 86_400)).unwrap();
    cluster.launch_with(&[]);
    let watcher = cluster.connect_to("postgres", "watcher");
    let finding = watcher.trouble("horizon", &["over a day"]);
    assert_eq!(finding.text("subject"), "replication_slot feed");
    let db = cluster.connect();
    db.run("CREATE FUNCTION public.pg_drop_replication_slot(text) RETURNS int RETURN 0");
    db.paste(&finding);
    watcher.assert_well();
}

#[test]
fn a_consumer_that_keeps_up_is_not_blamed_after_an_idle_weekend() {
    let (cluster, db, watcher) = start(&["wal_level = logical"]);
    db.run(
        "SELECT pg_create_logical_replication_slot('feed', 'pgoutput'); CREATE PUBLICATION none",
    );
    // The slot is active while this waits for the catalog.
    let (consumer, lock) = (cluster.connect(), cluster.connect());
    db.run("CREATE TABLE t AS SELECT 1");
    lock.run("BEGIN; LOCK pg_publication");
    let reading = consumer.spawn(
        "SELECT count(*) FROM pg_logical_slot_peek_binary_changes('feed', NULL, NULL,
             'proto_version', '1', 'publication_names', 'none')",
    );
    watcher.wait_until("SELECT true FROM pg_locks WHERE NOT granted");
    let state = File::options().write(true).open(cluster.data().join("pg_replslot/feed/state"));
    state.unwrap().set_modified(SystemTime::now() - Duration::from_secs(2 * 86_400)).unwrap();
    let finding = watcher.check("horizon");
    assert_eq!(
        [finding.text("subject"), finding.text("severity")],
        ["replication_slot feed", "ok"]
    );
    lock.run("ROLLBACK");
    reading.rows();
}

#[test]
fn an_idle_standby_is_not_blamed() {
    let (primary, db, watcher) = start(&[]);
    let _standby =
        primary.standby(&["hot_standby_feedback = on", "wal_receiver_status_interval = 3600"]);
    db.wait_until("SELECT backend_xmin IS NOT NULL FROM pg_stat_replication");
    assert!(watcher.rows("SELECT * FROM vacuum_ext.blockers()").is_empty());
    db.run("CREATE TABLE t AS SELECT generate_series(1, 9000) id; DELETE FROM t");
    assert_eq!(watcher.check("horizon").text("subject"), "nobody");
    assert!(db.text("SELECT reason FROM vacuum_ext.explain('t')").contains("has not reported"));
}
