//! The database in which a job is called keeps the history and the positions of all that it visits.

use super::databases::add_databases;
use super::{bloated, last_job};
use crate::support::{BLOATED, Cluster, Session, wait_for};

const IN_APP: &str = "CALL vacuum_ext.maintain(tables => '{t}', databases => '{app}'";
const WINDOW: &str =
    ", time_budget => '0.7 s', and_analyze => false, cost_delay_ms => 10, cost_limit => 8)";

/// Database `original` has a bloated `t` and the oracles, and `app` is a copy of it.
fn with_app() -> (Cluster, Session) {
    let cluster = Cluster::without_page_images();
    cluster.connect_to("template1", "postgres").run("CREATE DATABASE original TEMPLATE postgres");
    let original = cluster.connect_to("original", "postgres");
    original.run("DROP EXTENSION vacuum_ext");
    let (create, fill) = BLOATED.split_once(';').unwrap();
    original.run(create);
    original.burn_xids(10);
    original.run(fill);
    drop(original);
    let db = cluster.connect();
    db.run("CREATE DATABASE app TEMPLATE original OID 77777; SET vacuum_freeze_table_age = 0");
    (cluster, db)
}

fn last_in_app(db: &Session, column: &str) -> String {
    db.text(&format!(
        "SELECT {column} FROM vacuum_ext.history WHERE database = 'app' ORDER BY started_at DESC"
    ))
}

#[test]
fn a_table_in_a_database_without_the_extension_is_resumed_and_has_a_history() {
    let (cluster, db) = with_app();
    let app = cluster.connect_to("app", "postgres");
    let (before, mut windows) = (app.class("t", "relfrozenxid"), 0);
    while app.class("t", "relfrozenxid") == before {
        assert!(windows < 25, "no end in sight");
        app.run("UPDATE t SET k = k + 1 WHERE id < 3000 AND id % 40 = 1");
        db.run(&format!("{IN_APP}{WINDOW}"));
        windows += 1;
    }
    assert!(windows >= 3, "{windows}");
    let recorded = "SELECT count(DISTINCT run_id) FROM vacuum_ext.history JOIN vacuum_ext.job_history USING (run_id)
                    WHERE database = 'app' AND relation = 'public.t' AND relid IS NULL";
    assert_eq!(db.int(recorded), windows);
    app.assert_intact("t");
}

#[test]
fn a_database_that_is_made_anew_with_its_old_oid_inherits_no_evidence() {
    let (cluster, db) = with_app();
    db.run("SET vacuum_freeze_min_age = 0");
    do_a_part(&db);
    db.run("DROP DATABASE app; CREATE DATABASE app TEMPLATE original OID 77777");
    db.run(&format!("{IN_APP})"));
    let app = cluster.connect_to("app", "postgres");
    assert_eq!(app.stored("t"), 6400);
    app.assert_sound("t");
}

fn do_a_part(db: &Session) {
    wait_for("a window that moves the position", || {
        db.run(&format!("{IN_APP}{WINDOW}"));
        (last_block(db) > 0).then_some(())
    });
}

fn last_block(db: &Session) -> i64 {
    db.int("SELECT coalesce(max(next_block), 0) FROM vacuum_ext.history")
}

#[test]
fn of_two_positions_the_newer_counts() {
    let (cluster, db) = with_app();
    let app = cluster.connect_to("app", "postgres");
    app.run("CREATE EXTENSION vacuum_ext; SET vacuum_freeze_table_age = 0");
    do_a_part(&db);
    while last_block(&app) == last_block(&db) {
        app.run(&format!("CALL vacuum_ext.maintain(tables => '{{t}}'{WINDOW}"));
    }
    let went_on = format!("%went on from block {};%", last_block(&app));
    db.run(&format!("{IN_APP})"));
    assert!(
        db.is(&format!(
            "SELECT count(*) = 1 FROM vacuum_ext.history WHERE reason LIKE '{went_on}'"
        ))
    );
    assert_eq!(last_in_app(&db, "outcome"), "done");
    app.assert_sound("t");
}

#[test]
fn copies_of_a_template_are_kept_apart_and_shown_to_the_jobs_role_and_to_monitors() {
    let (cluster, db) = bloated(&[], &["t"]);
    add_databases(&cluster, 3);
    db.run(
        "CREATE ROLE ann LOGIN; CREATE ROLE owner LOGIN; CREATE ROLE watcher LOGIN IN ROLE pg_monitor;
         GRANT EXECUTE ON FUNCTION vacuum_ext.databases TO ann; ALTER DATABASE postgres OWNER TO owner;
         ALTER DATABASE d1 OWNER TO ann; ALTER DATABASE d2 OWNER TO ann; ALTER DATABASE d3 OWNER TO ann;
         CALL vacuum_ext.run('t'); CALL vacuum_ext.run('t')",
    );
    let job = "CALL vacuum_ext.maintain(tables => '{t}', databases => '{d*}')";
    cluster.connect_to("postgres", "ann").run(job);
    let seen = ["postgres", "watcher", "ann", "owner"].map(|role| {
        let all = "SELECT string_agg(DISTINCT database, ' ') FROM vacuum_ext.history";
        cluster.connect_to("postgres", role).text(all)
    });
    assert_eq!(seen, ["d1 d2 d3 postgres", "d1 d2 d3 postgres", "d1 d2 d3", "postgres"]);
    assert_eq!(
        db.int("SELECT count(DISTINCT datid) FROM vacuum_ext.state_rows WHERE datid <> 0"),
        3
    );
    let own = cluster.connect_to("d1", "postgres").row("TABLE vacuum_ext.history");
    assert_eq!((own.text("database"), own.int("run_id")), ("d1", last_job(&db).int("run_id")));

    cluster.connect_to("d2", "postgres").run("DROP TABLE t");
    db.run(job);
    assert_eq!(db.int("SELECT count(*) FROM vacuum_ext.state_rows WHERE datid <> 0"), 2);
    db.run("SELECT vacuum_ext.reset_history()");
    assert_eq!(db.int("SELECT count(*) FROM (TABLE vacuum_ext.history) h FULL JOIN vacuum_ext.state_rows ON true"), 0);
}

#[test]
fn each_job_makes_progress_though_none_can_look_at_every_database() {
    let cluster = Cluster::start();
    let (db, names) = (cluster.connect(), add_databases(&cluster, 50));
    let mut done = 0;
    while done < 50 {
        db.run(
            "CALL vacuum_ext.maintain('1.5 s', databases => '{d*}', tables => '{t, pg_catalog.*}')",
        );
        let now = names.iter().filter(|name| super::databases::is_clean(&cluster, name)).count();
        assert!(now > done, "{done} are clean: {:?}", last_job(&db));
        done = now;
    }
}

#[test]
fn new_history_has_a_bound_in_bytes_and_every_heap_keeps_its_newest() {
    let (_cluster, db) = bloated(&[], &["t"]);
    db.tamper(
        "INSERT INTO vacuum_ext.history_rows (datid, relid, number, run_id, reason, role_oid)
         SELECT 5, 20000 + heap, run, run - 100, repeat('x', 900), CASE WHEN run > 2 THEN 10 END
         FROM generate_series(1, 600) heap, generate_series(1, 90) run;
         INSERT INTO vacuum_ext.state_rows VALUES (1, 1, 0, '4194303', 0)",
    );
    db.run("CALL vacuum_ext.run('t')");
    let kept = db.row(
        "SELECT sum(pg_column_size(h.*)) FILTER (WHERE role_oid IS NOT NULL) / 1048576 AS megabytes,
             count(*) FILTER (WHERE role_oid IS NULL) AS old, count(*) FILTER (WHERE number > 50) AS newest
         FROM vacuum_ext.history_rows h",
    );
    assert!((28..=32).contains(&kept.int("megabytes")), "{kept:?}");
    assert_eq!((kept.int("old"), kept.int("newest")), (600 * 2, 600 * 40));
}

#[test]
fn a_parent_and_its_own_heap_keep_what_the_other_has_learnt() {
    let (cluster, db) = with_app();
    let app = cluster.connect_to("app", "postgres");
    app.run("CREATE TABLE child () INHERITS (t)");
    do_a_part(&db);
    db.run(&format!("{IN_APP})"));
    let state = db.row(&format!(
        "SELECT state ->> 'pass' AS pass, state ->> 'family_rows' AS rows FROM vacuum_ext.state_rows
         WHERE datid = 77777 AND relid = {}",
        app.class("t", "oid")
    ));
    assert_eq!((state.get("pass"), state.get("rows")), (None, Some("6400")));
}

#[test]
fn two_workers_record_the_turns_of_one_table_in_order() {
    let names = Vec::from_iter((0..30).map(|n| format!("t{n}")));
    let (_cluster, db) = bloated(&[], &Vec::from_iter(names.iter().map(String::as_str)));
    let _holder = db.old_snapshot();
    names.iter().for_each(|table| db.run(&format!("DELETE FROM {table}")));
    db.run("CALL vacuum_ext.maintain(tables => '{public.*}', jobs => 2)");
    let stories = "SELECT string_agg(outcome, ' ' ORDER BY number) FROM vacuum_ext.history_rows GROUP BY relid";
    assert_eq!(db.column(stories), ["done blocked"; 30]);
}
