//! The ages of whole databases: when a job advances them, and when it calls one a danger.

use super::databases::add_databases;
use super::obstacles::evict;
use super::{bloated, last_job, last_run};
use crate::support::{BLOATED, Cluster, Session};

/// Past the forced age. Autovacuum does not come for it until the server recomputes its limits.
const OLD: &str = "((txid_current() + 4000000000) % 4294967296)::text::xid";

fn make_database_old(db: &Session) {
    db.run(&format!(
        "UPDATE pg_database SET datfrozenxid = {OLD} WHERE datname = current_database()"
    ));
}

/// With a table that keeps it so.
fn old_database(cluster: &Cluster, name: &str) -> Session {
    let db = cluster.connect_to(name, "postgres");
    db.run(&format!("UPDATE pg_class SET relfrozenxid = {OLD} WHERE relname = 't'"));
    make_database_old(&db);
    db
}

#[test]
fn datfrozenxid_advances_before_the_job_waits_for_a_locked_table() {
    let (_cluster, db) = bloated(&[], &[]);
    db.burn_xids(2000);
    db.run("CREATE TABLE young AS SELECT 1; DELETE FROM young");
    let (holder, watcher) = (db.another(), db.another());
    holder.run("BEGIN; LOCK young IN SHARE MODE");
    let job = db.spawn("CALL vacuum_ext.maintain('1 h', freeze => true, lock_timeout => '0')");
    watcher
        .wait_until("SELECT age(datfrozenxid) < 2000 FROM pg_database WHERE datname = 'postgres'");
    holder.run("COMMIT");
    job.rows();
    assert_eq!(db.stored("young"), 0);
}

#[test]
fn without_a_budget_an_old_table_and_datfrozenxid_come_before_a_table_that_has_waited() {
    let (_cluster, db) = bloated(&[], &[]);
    db.run(&format!("{BLOATED}; CREATE TABLE small AS SELECT 1; DELETE FROM small"));
    let (pause, watcher) = (db.pause_at("index"), db.another());
    for _ in 0..2 {
        db.run("CALL vacuum_ext.maintain('2 s', '{t, small}', and_analyze => false)");
    }
    db.run("CREATE TABLE aged AS SELECT 1");
    db.run(&format!("UPDATE pg_class SET relfrozenxid = {OLD} WHERE relname = 'aged'"));
    make_database_old(&db);
    let job =
        db.spawn("CALL vacuum_ext.maintain(tables => '{t, small, aged}', strategy => 'complete')");
    watcher.wait_until(
        "SELECT age(datfrozenxid) < 100000 FROM pg_database WHERE datname = 'postgres'",
    );
    drop(pause);
    job.rows();
    assert_eq!(last_run(&db), ["aged done", "small done", "t done"]);
}

#[test]
fn datfrozenxid_advances_in_an_old_database_in_which_nothing_is_due() {
    let cluster = Cluster::start();
    let db = cluster.connect();
    add_databases(&cluster, 1);
    let there = cluster.connect_to("d1", "postgres");
    there.run("VACUUM ANALYZE t");
    make_database_old(&there);
    db.run("CALL vacuum_ext.maintain(tables => '{t}', databases => '{d1}')");
    assert_eq!(last_job(&db).int("tables_due"), 0);
    assert!(db.is("SELECT age(datfrozenxid) < 100000 FROM pg_database WHERE datname = 'd1'"));
}

#[test]
fn an_old_database_in_which_the_role_may_vacuum_nothing_is_a_danger() {
    let cluster = Cluster::start();
    add_databases(&cluster, 1);
    let db = cluster.connect();
    db.run(
        "CREATE ROLE ann LOGIN; GRANT EXECUTE ON FUNCTION vacuum_ext.databases TO ann;
         CREATE TABLE mine (id int); ALTER TABLE mine OWNER TO ann",
    );
    let ann = cluster.connect_to("postgres", "ann");
    let call = "CALL vacuum_ext.maintain(databases => '{postgres, d1}', fail_on => 'danger')";
    ann.run(call);
    assert!(last_job(&ann).text("databases").contains("The role may vacuum no table in it."));

    old_database(&cluster, "d1");
    let danger = "database d1 is past its forced age, and the role may vacuum no table in it";
    assert!(ann.refuses(call, "55000").message.ends_with(danger));
    assert_eq!(last_job(&ann).text("outcome"), "incomplete");
    let there = cluster.connect_to("d1", "ann");
    let error = there.refuses("CALL vacuum_ext.maintain(fail_on => 'danger')", "55000");
    assert!(error.message.ends_with(danger), "{error:?}");
}

#[test]
fn an_old_database_whose_survey_is_lost_is_a_danger() {
    let cluster = Cluster::start();
    add_databases(&cluster, 1);
    let (db, there) = (cluster.connect(), old_database(&cluster, "d1"));
    there.run("SELECT pg_advisory_lock(1)");
    db.inject("inspect_page=wait(1)");
    let job = db.spawn(
        "CALL vacuum_ext.maintain(tables => '{t}', databases => '{d1}', fail_on => 'danger')",
    );
    there.run("CREATE ROLE stranger LOGIN");
    let stranger = cluster.connect_to("postgres", "stranger");
    (0..4).for_each(|_| evict(&stranger));
    let error = job.error();
    assert!(
        error.message.ends_with("database d1 is past its forced age, and is left"),
        "{error:?}"
    );
}

#[test]
fn a_temporary_table_that_keeps_another_database_old_is_a_danger() {
    let cluster = Cluster::with(&["autovacuum_freeze_max_age = 100000"]);
    add_databases(&cluster, 2);
    let (db, pooled) = (cluster.connect(), cluster.connect_to("d2", "postgres"));
    pooled.run("CREATE TEMP TABLE scratch (id int)");
    db.burn_xids(100_100);
    let call = "CALL vacuum_ext.maintain('1 h', databases => '{d2}', fail_on => 'danger')";
    let error = db.refuses(call, "55000");
    assert!(error.message.contains(&format!("backend {}", pooled.pid)), "{error:?}");
    pooled.run("DISCARD TEMP");
    db.run(call);
    assert!(db.is("SELECT age(datfrozenxid) < 100000 FROM pg_database WHERE datname = 'd2'"));
}

#[test]
fn a_table_of_another_access_method_is_handed_to_core() {
    let (_cluster, db) = bloated(&[], &[]);
    db.run(
        "CREATE ACCESS METHOD other TYPE TABLE HANDLER heap_tableam_handler;
         CREATE TABLE t USING other WITH (autovacuum_freeze_max_age = 100000) AS SELECT 1 id;
         CREATE TABLE young USING other AS SELECT 1 id",
    );
    let is_young = || db.class("t", "age(relfrozenxid) < 100000") == "t";
    db.burn_xids(100_100);
    db.run("CALL vacuum_ext.maintain(fail_on => 'incomplete')");
    assert!(is_young());
    assert_eq!(last_run(&db), ["t done"]);
    db.burn_xids(100_100);
    db.rows(&db.text("SELECT remedy FROM vacuum_ext.health() WHERE subject = 'public.t'"));
    assert!(is_young());
}

#[test]
fn a_shared_catalog_has_its_age_here_though_another_database_has_just_frozen_it() {
    let cluster = Cluster::with(&["vacuum_freeze_table_age = 1000", "vacuum_freeze_min_age = 0"]);
    cluster.connect().burn_xids(2000);
    cluster.connect_to("template1", "postgres").run("VACUUM FREEZE");
    // The first connection afterwards writes the cache file that those to any database begin with.
    cluster.connect_to("template1", "postgres").run("SELECT");
    let db = cluster.connect();
    db.run("CALL vacuum_ext.maintain()");
    let old = "SELECT relname FROM pg_class WHERE relkind = 'r' AND age(relfrozenxid) > 1000";
    assert_eq!(db.column(old), [""; 0]);
    assert!(db.is("SELECT age(datfrozenxid) < 1000 FROM pg_database WHERE datname = 'postgres'"));
}
