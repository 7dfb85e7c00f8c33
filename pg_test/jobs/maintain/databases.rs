//! `databases` and `jobs`: background workers, their rights, and how they end.

use super::{bloated, last_job, last_run};
use crate::support::{Cluster, Pending, Session};

pub const ROWS: i64 = 1000;
const ALL: &str = "CALL vacuum_ext.maintain(tables => '{t}', databases => '{d*}'";
pub const WORKERS: &str = "FROM pg_stat_activity WHERE backend_type = 'vacuum_ext job'";

/// Each has a bloated table `t`, and only the first has the extension.
pub fn add_databases(cluster: &Cluster, count: usize) -> Vec<String> {
    let (db, names) = (cluster.connect(), Vec::from_iter((1..=count).map(|n| format!("d{n}"))));
    db.run("CREATE DATABASE d1");
    cluster.connect_to("d1", "postgres").run(&format!(
        "CREATE EXTENSION pageinspect; CREATE TABLE t (id int PRIMARY KEY);
         INSERT INTO t SELECT generate_series(1, {ROWS}); DELETE FROM t WHERE id % 2 = 0"
    ));
    for name in &names[1..] {
        db.run(&format!("CREATE DATABASE {name} TEMPLATE d1 STRATEGY file_copy"));
    }
    cluster.connect_to("d1", "postgres").run("CREATE EXTENSION vacuum_ext");
    names
}

/// What is on the pages of `t`.
pub fn stubs_and_rows(db: &Session) -> (i64, i64) {
    let row = db.row(
        "SELECT count(*) FILTER (WHERE lp_flags = 3) AS stubs, count(*) FILTER (WHERE lp_flags = 1) AS stored
         FROM generate_series(0, pg_relation_size('t') / 8192 - 1) block,
             heap_page_items(get_raw_page('t', block))",
    );
    (row.int("stubs"), row.int("stored"))
}

pub fn is_clean(cluster: &Cluster, database: &str) -> bool {
    stubs_and_rows(&cluster.connect_to(database, "postgres")) == (0, ROWS / 2)
}

/// Starts a job that sleeps at every page, and waits until `workers` are scanning.
fn slow_job(db: &Session, databases: &str, workers: u32) -> Pending {
    let job = db.spawn(&format!(
        "CALL vacuum_ext.maintain(tables => '{{t}}', databases => '{{{databases}}}', jobs => {workers},
             cost_delay_ms => 100, cost_limit => 1)"
    ));
    db.another().wait_until(&format!(
        "SELECT count(*) = {workers} FROM vacuum_ext.progress WHERE phase = 'scan' AND pid <> {}",
        db.pid
    ));
    job
}

#[test]
fn one_call_cleans_every_database_and_keeps_history_where_it_can() {
    let (cluster, db) = bloated(&[], &["t"]);
    let names = add_databases(&cluster, 3);
    db.run("CREATE DATABASE closed ALLOW_CONNECTIONS false; CREATE TEMP TABLE mine AS TABLE t; DELETE FROM mine");
    db.run("CALL vacuum_ext.maintain(databases => '{*}', jobs => 2, fail_on => ' Danger')");
    assert!(names.iter().all(|name| is_clean(&cluster, name)));
    assert_eq!([db.stored("t"), db.stored("mine")], [500, 0]);
    assert_eq!(last_run(&cluster.connect_to("d1", "postgres")), ["t done"]);
    let visited = "SELECT each ->> 'database' FROM vacuum_ext.job_history, jsonb_array_elements(databases) each ORDER BY 1";
    assert_eq!(db.column(visited), ["d1", "d2", "d3", "postgres", "template1"]);
    assert_eq!(db.column(visited), db.column("SELECT * FROM vacuum_ext.databases() ORDER BY 1"));
    assert!(last_job(&db).int("tables_done") >= 5 && last_job(&db).int("wal_bytes") > 0);
    assert_eq!(db.int(&format!("SELECT count(*) {WORKERS}")), 0);
    // A lock that outlived its worker would keep DROP DATABASE waiting until a restart.
    assert_eq!(db.int("SELECT count(*) FROM pg_locks WHERE locktype = 'object'"), 0);
    db.assert_sound("t");
}

#[test]
fn jobs_work_at_the_same_time_under_one_run_id_and_the_callers_settings() {
    let (_cluster, db) = bloated(&[], &["a", "b", "c"]);
    db.run("SET vacuum_freeze_min_age = 0");
    let pause = db.pause_at("planned");
    let job = db.spawn("CALL vacuum_ext.maintain(tables => '{a, b, c}', jobs => 2)");
    pause.reached_by(2);
    let watcher = db.another();
    let running = last_job(&watcher);
    assert_eq!(running.text("outcome"), "running");
    let at_work = watcher.column("SELECT relation || run_id FROM vacuum_ext.progress ORDER BY 1");
    assert_eq!(at_work, ["b", "c"].map(|table| format!("{table}{}", running.int("run_id"))));
    let leader =
        format!("SELECT backend_xmin IS NULL FROM pg_stat_activity WHERE pid = {}", db.pid);
    watcher.wait_until(&leader);
    pause.release();
    job.rows();
    assert_eq!(last_run(&db).len(), 3);
    assert_eq!(db.map_bits("c"), (14, 14));
    db.assert_nothing_left();
    db.assert_sound("c");
}

#[test]
fn jobs_together_write_no_faster_than_max_wal_rate() {
    let (_cluster, db) = bloated(&[], &["a", "b", "c", "d", "e", "f"]);
    db.run(
        "CREATE TEMP TABLE start AS SELECT pg_current_wal_insert_lsn() AS lsn, now() AS at;
         CHECKPOINT; UPDATE start SET lsn = pg_current_wal_insert_lsn(), at = now()",
    );
    db.run("CALL vacuum_ext.maintain(tables => '{?}', jobs => 3, max_wal_rate => '512kB', and_analyze => false)");
    let job = db.row(
        "SELECT pg_current_wal_insert_lsn() - lsn AS wal_bytes, (extract(epoch FROM now() - at) * 1000)::int AS ms
         FROM start",
    );
    // What each has written last is not waited for.
    let least_ms = (job.int("wal_bytes") - 3 * 100 * 1024) * 1000 / (512 << 10);
    assert!(least_ms > 700 && job.int("ms") >= least_ms, "{job:?}");
}

#[test]
fn databases_needs_a_grant_and_gives_no_other_right() {
    let cluster = Cluster::start();
    let (db, names) = (cluster.connect(), add_databases(&cluster, 3));
    db.run("CREATE ROLE ann LOGIN; CREATE ROLE team; GRANT team TO ann; REVOKE CONNECT ON DATABASE d3 FROM PUBLIC");
    for name in ["d2", "d3"] {
        cluster.connect_to(name, "postgres").run("ALTER TABLE t OWNER TO team");
    }
    let ann = cluster.connect_to("postgres", "ann");
    assert!(ann.refuses(&format!("{ALL})"), "42501").hint.contains("GRANT EXECUTE"));
    ann.run("CALL vacuum_ext.maintain(jobs => 2)");
    // The superuser who has logged in must lend a worker nothing.
    db.run("GRANT EXECUTE ON FUNCTION vacuum_ext.databases TO team; ALTER DATABASE d1 SET role = postgres");
    db.run(&format!("SET ROLE team; {ALL})"));
    assert_eq!(
        Vec::from_iter(names.iter().map(|name| is_clean(&cluster, name))),
        [false, true, false]
    );
    assert_eq!(last_job(&db).text("role"), "team");
    assert_eq!(db.int("SELECT count(*) FROM vacuum_ext.job_history"), 1);
}

#[test]
fn with_no_slot_free_it_does_this_database_and_reports_the_rest() {
    let (cluster, db) = bloated(&["max_worker_processes = 0"], &["t"]);
    add_databases(&cluster, 1);
    db.run("CALL vacuum_ext.maintain(tables => '{t}', databases => '{postgres, d1}', jobs => 2)");
    assert_eq!((db.stored("t"), is_clean(&cluster, "d1")), (500, false));
    let job = last_job(&db);
    assert_eq!(job.text("outcome"), "incomplete");
    assert!(job.text("reason").contains("d1 is left, because no slot"), "{job:?}");
    assert!(db.notices().iter().any(|notice| notice.message.contains("d1 is left")));
}

#[test]
fn a_database_may_be_dropped_copied_renamed_or_closed_meanwhile() {
    let cluster = Cluster::start();
    let (db, other) = (cluster.connect(), cluster.connect());
    add_databases(&cluster, 4);
    let job = slow_job(&db, "d1, d2, d3, d4", 3);
    let idle = other.text(&format!(
        "SELECT datname FROM pg_database WHERE datname ~ '^d' EXCEPT SELECT datname {WORKERS}"
    ));
    let [dropped, copied, renamed] =
        other.column(&format!("SELECT datname {WORKERS}")).try_into().unwrap();
    other.run(&format!(
        "ALTER DATABASE {idle} ALLOW_CONNECTIONS false; DROP DATABASE {dropped};
         CREATE DATABASE copy TEMPLATE {copied} STRATEGY file_copy;
         ALTER DATABASE {renamed} RENAME TO other"
    ));
    job.rows();
    assert!(is_clean(&cluster, &copied) && is_clean(&cluster, "other"));
    let job = last_job(&db);
    assert_eq!((job.text("outcome"), job.int("tables_done")), ("done", 2), "{job:?}");
}

#[test]
fn a_cancel_or_the_leaders_death_ends_every_worker() {
    let cluster = Cluster::start();
    let (db, other) = (cluster.connect(), cluster.connect());
    add_databases(&cluster, 2);
    // Neither could end by itself.
    let holders = ["d1", "d2"].map(|name| cluster.connect_to(name, "postgres"));
    holders.iter().for_each(|holder| holder.run("SELECT pg_advisory_lock(1)"));
    db.inject("scan_page=wait(1)");
    let job = slow_job(&db, "d1, d2", 2);
    other.cancel(&db);
    assert_eq!(job.error().code, "57014");
    assert_eq!(other.int(&format!("SELECT count(*) {WORKERS}")), 0);
    assert_eq!(last_run(&holders[0]), ["t failed"]);
    let job = last_job(&db);
    assert_eq!((job.text("outcome"), job.int("tables_left")), ("failed", 2));

    let job = slow_job(&db, "d1, d2", 2);
    other.run(&format!("SELECT pg_terminate_backend({})", db.pid));
    job.error();
    other.wait_until(&format!("SELECT count(*) = 0 {WORKERS}"));
}

#[test]
fn a_worker_that_fails_or_dies_fails_the_job_and_the_rest_is_done() {
    let cluster = Cluster::start();
    let db = cluster.connect();
    add_databases(&cluster, 3);
    db.run(
        "LOAD 'vacuum_ext'; ALTER DATABASE d1 SET vacuum_ext.inject = 'planned=exit';
         ALTER DATABASE d2 SET vacuum_ext.inject = 'planned=error'",
    );
    let error = db.refuses(&format!("{ALL})"), "57P01");
    assert!(error.message.starts_with("in database d1: vacuum_ext.maintain failed on public.t"));
    assert!(
        db.notices().iter().any(|n| n.message.contains("d2") && n.message.contains("injected"))
    );
    let job = last_job(&db);
    assert_eq!((job.text("outcome"), job.int("tables_left")), ("failed", 2));
    assert!(is_clean(&cluster, "d3"));
}

#[test]
fn a_worker_that_dies_costs_only_the_table_that_it_was_at() {
    let tables = ["a", "b", "c", "d", "e", "f", "g", "h"];
    let (_cluster, db) = bloated(&[], &[]);
    for table in tables {
        db.run(&format!("CREATE TABLE {table} AS SELECT 1; DELETE FROM {table}"));
    }
    let (other, pause) = (db.another(), db.pause_at("planned"));
    let job = db.spawn("CALL vacuum_ext.maintain(tables => '{?}', jobs => 2)");
    other.run(&format!("SELECT pg_terminate_backend({}, 60000)", pause.reached_by(2)[0]));
    pause.release();
    assert_eq!(job.error().code, "57P01");
    assert_eq!(tables.map(|table| db.stored(table)).iter().sum::<i64>(), 1);
    assert_eq!([last_job(&db).int("tables_done"), last_job(&db).int("tables_left")], [7, 1]);
}

#[test]
fn names_cross_between_encodings() {
    let cluster = Cluster::start();
    let db = cluster.connect();
    db.run("CREATE DATABASE latin TEMPLATE template0 ENCODING latin1");
    let latin = cluster.connect_to("latin", "postgres");
    latin.run("CREATE TABLE \"bücher\" AS SELECT 1; DELETE FROM \"bücher\"; BEGIN; LOCK \"bücher\" IN SHARE MODE");
    db.run("CALL vacuum_ext.maintain(tables => '{bücher}', databases => '{latin}', lock_timeout => '0')");
    let job = last_job(&db);
    assert!(job.text("reason").contains("public.\"bücher\" in database latin"), "{job:?}");
}

#[test]
fn a_character_that_a_database_lacks_matches_nothing_there() {
    let cluster = Cluster::start();
    let db = cluster.connect();
    db.run("CREATE DATABASE latin TEMPLATE template0 ENCODING latin1");
    db.run("CREATE DATABASE windows TEMPLATE template0 ENCODING win1252");
    let [latin, windows] = ["latin", "windows"].map(|name| cluster.connect_to(name, "postgres"));
    latin.run("CREATE EXTENSION vacuum_ext");
    windows.run("CREATE EXTENSION vacuum_ext");
    for (caller, lacking) in [(&db, "заказ"), (&windows, "€€€€€")] {
        for table in ["bücher", "bacher", "stock"] {
            latin.run(&format!("DROP TABLE IF EXISTS {table}; CREATE TABLE {table} AS SELECT 1; DELETE FROM {table}"));
        }
        let call = "CALL vacuum_ext.maintain(databases => '{latin}'";
        caller.run(&format!("{call}, tables => '{{bücher, {lacking}}}')"));
        assert_eq!(last_run(&latin), ["\"bücher\" done"]);
        let reason = format!("\"{lacking}\" in tables matches no table");
        assert!(last_job(caller).text("reason").contains(&reason));
        caller.run(&format!("{call}, tables => '{{stock}}', exclude => '{{{lacking}}}')"));
        assert_eq!(last_run(&latin), ["stock done"]);
    }
}

#[test]
fn a_worker_has_the_search_path_that_the_caller_has_set_or_else_its_own() {
    let cluster = Cluster::start();
    let db = cluster.connect();
    add_databases(&cluster, 2);
    for name in ["d1", "d2"] {
        cluster
            .connect_to(name, "postgres")
            .run("CREATE SCHEMA sales; ALTER TABLE t SET SCHEMA sales");
    }
    db.run(&format!("ALTER DATABASE d1 SET search_path = sales, public; {ALL})"));
    assert!(is_clean(&cluster, "d1"));
    assert_eq!(last_job(&db).int("tables_done"), 1);
    db.run(&format!(
        "SET search_path = sales; {ALL}); ALTER DATABASE d2 SET search_path = sales, public"
    ));
    assert!(is_clean(&cluster, "d2"));
}
