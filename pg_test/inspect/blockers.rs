//! Vacuum runs and removes nothing: who is named, and whether the remedy works.

use super::call;
use crate::support::{BLOATED, Cluster, Row, Session};

const ALL: &str = "SELECT * FROM vacuum_ext.blockers()";

fn table(db: &Session) {
    db.run(BLOATED);
    db.run("VACUUM t");
}

/// Deletes rows behind the blocker, and checks what is said of it before and after its remedy.
#[track_caller]
fn assert_named_and_cured(db: &Session, kind: &str, identifier: &str, cure_on: &Session) -> Row {
    db.run("DELETE FROM t WHERE id % 3 = 1; VACUUM t");
    assert_eq!(db.stored("t"), 6400, "core removes nothing");
    let blocker = db.row(ALL);
    assert_eq!((blocker.text("kind"), blocker.text("identifier")), (kind, identifier));
    assert!(blocker.int("xid_age") > 0);
    let told = db.row(&call("explain", "'t'"));
    assert_eq!(told.text("strategy"), "none");
    assert_eq!(told.text("blocked_by"), format!("{kind} {identifier}"));
    assert!(told.text("reason").contains(told.text("blocked_by")), "{told:?}");

    // A standby's remedy lists the queries there, each with a remedy of its own.
    for there in cure_on.rows(blocker.text("remedy")).iter().filter(|_| kind == "standby") {
        cure_on.rows(there.text("remedy"));
    }
    db.wait_until("SELECT count(*) = 0 FROM vacuum_ext.blockers() WHERE xid_age > 0");
    let told = db.row(&call("explain", "'t'"));
    assert_eq!((told.text("strategy"), told.get("blocked_by")), ("complete", None));
    db.run("VACUUM t");
    assert_eq!(db.stored("t"), 3200);
    blocker
}

#[test]
fn an_old_snapshot() {
    let cluster = Cluster::start();
    let db = cluster.connect();
    table(&db);
    let holder = db.old_snapshot();
    let began = holder.text("SELECT now()");
    let blocker = assert_named_and_cured(&db, "backend", &holder.pid.to_string(), &db);
    assert_eq!((blocker.text("database"), blocker.text("since")), ("postgres", &*began));
}

#[test]
fn a_prepared_transaction_whatever_its_name() {
    let cluster = Cluster::start();
    let db = cluster.connect();
    table(&db);
    db.run("BEGIN; SELECT pg_current_xact_id(); PREPARE TRANSACTION 'it''s; \"é\"\n'");
    assert_named_and_cured(&db, "prepared_transaction", "it's; \"é\"\n", &db);
}

#[test]
fn a_standby_with_feedback_and_then_the_slot_that_it_left() {
    let primary = Cluster::start();
    let db = primary.connect();
    table(&db);
    let mut standby = primary.standby(&["wal_receiver_status_interval = 1"]);
    let feedback = "ALTER SYSTEM SET hot_standby_feedback = on; SELECT pg_reload_conf()";
    let reader = standby.connect();
    let _query = reader.old_snapshot();
    reader.run(feedback);
    db.wait_until("SELECT backend_xmin IS NOT NULL FROM pg_stat_replication");
    assert_named_and_cured(
        &db,
        "standby",
        &db.text("SELECT pid FROM pg_stat_replication"),
        &reader,
    );

    reader.run(feedback);
    standby.stop();
    db.run("DROP TABLE t; SELECT pg_create_physical_replication_slot('stale')");
    table(&db);
    standby.launch_with(&["primary_slot_name = 'stale'"]);
    db.wait_until("SELECT xmin IS NOT NULL FROM pg_replication_slots");
    standby.stop();
    db.wait_until("SELECT NOT active FROM pg_replication_slots");
    assert_named_and_cured(&db, "replication_slot", "stale", &db);
}

#[test]
fn a_logical_slot_and_another_database_are_blamed_only_for_what_they_hold() {
    let cluster = Cluster::with(&["wal_level = logical"]);
    let db = cluster.connect();
    table(&db);
    db.run(
        "CREATE DATABASE elsewhere; SELECT pg_create_logical_replication_slot('feed', 'pgoutput')",
    );
    db.burn_xids(2);
    let far = cluster.connect_to("elsewhere", "postgres").old_snapshot();
    db.burn_xids(2);
    let near = db.old_snapshot();
    db.run("DELETE FROM t; CREATE TABLE gone (id int); DROP TABLE gone");
    let identifiers = db.column("SELECT identifier FROM vacuum_ext.blockers()");
    assert_eq!(identifiers, ["feed".into(), far.pid.to_string(), near.pid.to_string()]);
    let blamed = |table| db.text(&format!("SELECT blocked_by FROM vacuum_ext.explain('{table}')"));
    assert_eq!(blamed("t"), format!("backend {}", near.pid));
    assert_eq!(blamed("pg_class"), "replication_slot feed");
}

#[test]
fn an_old_temporary_table_names_its_backend() {
    let cluster = Cluster::start();
    let (db, idle) = (cluster.connect(), cluster.connect());
    idle.run("CREATE TEMP TABLE oldest (id int); CREATE TEMP TABLE newer (id int)");
    db.burn_xids(100);
    let rows = db.rows(ALL);
    let [blocker] = &rows[..] else { panic!("{rows:?}") };
    assert_eq!((blocker.text("kind"), blocker.int("identifier")), ("temp_table", idle.pid));
    let age = db.int("SELECT age(relfrozenxid) FROM pg_class WHERE relname = 'oldest'");
    assert_eq!(blocker.int("xid_age"), age);
    assert!(blocker.text("detail").contains(".oldest"));
    db.run("CREATE ROLE plain LOGIN");
    let seen = cluster.connect_to("postgres", "plain").row(ALL);
    assert!(seen.text("remedy").contains("pg_monitor"), "{seen:?}");
    db.run(db.row(seen.text("remedy")).text("remedy"));
    db.wait_until("SELECT count(*) = 0 FROM vacuum_ext.blockers()");
}

#[test]
fn a_temporary_table_that_a_crash_left_is_named_itself() {
    let mut cluster = Cluster::start();
    let owner = cluster.connect();
    owner.run("CREATE TEMP TABLE orphan (id int)");
    owner.flush_wal();
    cluster.crash();
    let db = cluster.connect();
    let blocker = db.row(ALL);
    assert!(blocker.text("identifier").ends_with(".orphan"));
    db.run(blocker.text("remedy"));
    assert!(db.rows(ALL).is_empty());
}

#[test]
fn a_vacuum_is_listed_only_when_it_holds_the_horizon() {
    let cluster = Cluster::start();
    let (db, other) = (cluster.connect(), cluster.connect());
    table(&db);
    for (statement, listed) in
        [("CALL vacuum_ext.run('t')", 0), ("SELECT vacuum_ext.vacuum('t')", 1)]
    {
        let pause = other.pause_at("planned");
        let run = other.spawn(statement);
        pause.reached();
        assert_eq!(db.rows(ALL).len(), listed, "{statement}");
        pause.release();
        run.rows();
    }
}

#[test]
fn a_role_sees_only_what_pg_stat_activity_shows_it_whatever_its_search_path() {
    let cluster = Cluster::start();
    let db = cluster.connect();
    db.run("CREATE ROLE plain LOGIN");
    let holder = db.old_snapshot();
    let plain = cluster.connect_to("postgres", "plain");
    plain.run("CREATE TEMP VIEW pg_stat_activity AS SELECT 1; SET search_path = pg_temp");
    let seen = plain.row(ALL);
    assert_eq!((seen.int("identifier"), seen.get("since")), (holder.pid, None));
    assert_eq!(seen.text("detail"), "role postgres");
    assert_eq!(db.row(ALL).text("detail"), "role postgres, idle in transaction");
}
