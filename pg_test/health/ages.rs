//! Ages, the time that is left, and who holds the horizon.

use super::start;
use crate::inspect::advice::advance_members;
use crate::support::{Cluster, Session};
use std::fs::File;
use std::time::{Duration, SystemTime};

const YOUNG: &str = "autovacuum_freeze_max_age = 100000";
const AUTOVACUUM_COMES: &str = "ALTER SYSTEM SET autovacuum_naptime = 1; SELECT pg_reload_conf()";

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
    // The time since the checkpoint that it went by lies between the query's start and its end.
    let seconds = watcher.row(
        "SELECT *, used BETWEEN began * 0.95 AND ended * 1.05 AS is_right FROM (SELECT
             extract(epoch FROM h.time_left) * 20000 / (2 ^ 31 - 3e6 - age(datfrozenxid)) AS used,
             extract(epoch FROM statement_timestamp() - checkpoint_time) AS began,
             extract(epoch FROM clock_timestamp() - checkpoint_time) AS ended
         FROM vacuum_ext.health() h, pg_control_checkpoint(), pg_database
         WHERE check_name = 'xid_age' AND subject = datname AND datname = 'template1') its",
    );
    assert!(seconds.is("is_right"), "{seconds:?}");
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
    assert!(template().text("remedy").contains("Only autovacuum"));
    db.run(AUTOVACUUM_COMES);
    watcher.wait_until_ok("xid_age");
    drop(cluster);
}

/// Without counts for any database, autovacuum comes at once. A clean restart has some again.
fn restart_quietly(cluster: &mut Cluster) -> (Session, Session) {
    cluster.connect().flush_statistics();
    cluster.restart();
    (cluster.connect(), cluster.connect_to("postgres", "watcher"))
}

fn burn_multixacts(db: &Session, count: u32) {
    db.run(&format!(
        "CREATE TABLE busy AS SELECT 1 id;
         DO $$ BEGIN FOR i IN 1..{count} LOOP
             PERFORM FROM busy FOR SHARE;
             BEGIN PERFORM FROM busy FOR UPDATE; EXCEPTION WHEN others THEN RAISE; END;
             COMMIT;
         END LOOP; END $$;
         DROP TABLE busy"
    ));
}

#[test]
fn old_multixacts_go_with_the_remedies_for_a_table_a_database_and_another_one() {
    let (_cluster, db, watcher) = start(&["autovacuum_multixact_freeze_max_age = 20000"]);
    db.run("CREATE TABLE t (id int) WITH (autovacuum_multixact_freeze_max_age = 10000)");
    let mend = |call: &str| {
        let finding = watcher.trouble("mxid_age", &["multixact IDs", "forced vacuum"]);
        assert!(finding.text("remedy").contains(call), "{finding:?}");
        db.paste(&finding);
    };
    burn_multixacts(&db, 10_050);
    mend("run('public.t'");
    watcher.assert_well();
    burn_multixacts(&db, 10_050);
    mend("template1");
    mend("maintain()");
    watcher.assert_well();
}

#[test]
fn scarce_multixact_members_go_once_autovacuum_has_done_the_closed_database() {
    let (mut cluster, db, watcher) = start(&[]);
    burn_multixacts(&db, 50);
    drop((db, watcher));
    advance_members(&mut cluster, (1 << 32) / 100 * 55);
    let (db, watcher) = restart_quietly(&mut cluster);
    db.paste(&watcher.trouble("multixact_members", &["55.00%"]));
    let old = "SELECT datname FROM pg_database WHERE mxid_age(datminmxid) > 0";
    assert_eq!(db.column(old), ["template0"]);
    db.run(AUTOVACUUM_COMES);
    watcher.wait_until_ok("multixact_members");
}

#[test]
fn a_temporary_table_here_and_an_orphan_elsewhere_go_with_their_remedies() {
    let (mut cluster, db, watcher) = start(&[YOUNG]);
    db.run("CREATE DATABASE far");
    let owner = cluster.connect_to("far", "postgres");
    owner.run("CREATE TEMP TABLE orphan (id int)");
    owner.flush_wal();
    cluster.crash();
    drop((db, watcher, owner));
    let (db, watcher) = restart_quietly(&mut cluster);
    db.run("CREATE TEMP TABLE own (id int)");
    db.burn_xids(100_100);
    let of = |database: &str| {
        db.row(&format!(
            "SELECT * FROM vacuum_ext.health() WHERE database = '{database}' AND check_name = 'xid_age'"
        ))
    };
    let orphan = of("far");
    let statement = orphan.text("remedy").strip_prefix(r#"-- in database "far": "#).unwrap();
    cluster.connect_to("far", "postgres").run(statement);
    assert!(of("postgres").text("remedy").starts_with("DISCARD TEMP"), "{:?}", of("postgres"));
    ["postgres", "postgres", "far", "template1"].iter().for_each(|it| db.paste(&of(it)));
    watcher.assert_well();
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

    db.paste(&db.row("SELECT * FROM vacuum_ext.blockers() WHERE detail = 'logical, active'"));
    assert!(reading.finish().is_err());
    assert_eq!(db.int("SELECT count(*) FROM pg_replication_slots"), 0);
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
