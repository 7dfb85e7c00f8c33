//! The view `progress`, what `verbose` says meanwhile, and where the time went.

use crate::support::{BLOATED, Cluster, EMPTY_TAIL, Row};

const VIEW: &str = "SELECT *, extract(epoch FROM eta)::int AS seconds FROM vacuum_ext.progress";

fn percent(row: &Row) -> f64 {
    row.text("percent").parse().unwrap()
}

#[test]
fn the_view_follows_a_run_through_its_phases() {
    let cluster = Cluster::start();
    let (db, watcher) = (cluster.connect(), cluster.connect());
    db.run(&format!("{BLOATED}; {EMPTY_TAIL}"));
    let stages = [
        ("planned", "plan"),
        ("scan_done", "scan"),
        ("index@1", "indexes"),
        ("reap_page@200", "reap"),
        ("index_cleanup", "cleanup"),
        ("relstats", "finish"),
        ("truncate", "truncate"),
    ];
    let pauses = stages.map(|(point, phase)| (db.pause_at(point), phase));
    // Asleep after every page, the leader brings its figures up to date for each.
    let run = db.spawn("CALL vacuum_ext.run('t', cost_delay_ms => 1, cost_limit => 1)");
    let percents = pauses.map(|(pause, phase)| {
        pause.reached();
        let row = watcher.row(VIEW);
        let names = ["database", "relation", "phase", "engine"].map(|column| row.text(column));
        assert_eq!((row.int("pid"), names), (db.pid, ["postgres", "t", phase, "vacuum_ext"]));
        let filled = (percent(&row) / 5.0) as usize;
        assert_eq!(row.text("bar"), "#".repeat(filled) + &".".repeat(20 - filled));
        pause.release();
        percent(&row)
    });
    run.rows();
    assert!(percents[..5].is_sorted_by(|a, b| a < b), "{percents:?}");
    assert_eq!([percents[0], percents[4], percents[6]], [0.0, 100.0, 100.0]);
    assert_eq!(watcher.rows(VIEW), []);
}

#[test]
fn one_row_counts_the_work_of_all_participants() {
    let cluster = Cluster::start();
    let (db, watcher) = (cluster.connect(), cluster.connect());
    db.run(BLOATED);
    let (leader, workers) = (db.pause_at("leader/scan_page"), db.pause_at("worker/scan_page"));
    let scanned = db.pause_at("indexes_done");
    let run = db.spawn_vacuum("'t', workers => 2");
    workers.reached_by(2);
    leader.release();
    // The leader has done all but the workers' ranges, and keeps the row fresh while it waits.
    watcher.wait_until("SELECT workers = 2 AND percent > 0 FROM vacuum_ext.progress");
    assert_eq!(watcher.rows(VIEW).len(), 1);
    workers.release();
    scanned.reached();
    let counted = db.another().row("SELECT * FROM pg_stat_progress_vacuum");
    assert_eq!((counted.int("heap_blks_scanned"), counted.int("heap_blks_total")), (240, 240));
    scanned.release();
    run.rows();
}

#[test]
fn the_eta_and_verbose_follow_the_pace() {
    let cluster = Cluster::start();
    let (db, watcher) = (cluster.connect(), cluster.connect());
    db.run(BLOATED);
    let pause = db.pause_at("scan_page@30");
    let run = db.spawn_vacuum("'t', \"verbose\" => true, cost_delay_ms => 40, cost_limit => 1");
    pause.reached();
    let row = watcher.row(VIEW);
    // Of about 520 pages in all steps, 30 are done, and none takes less than 40 ms.
    assert!((4.0..8.0).contains(&percent(&row)) && row.int("seconds") >= 18, "{row:?}");
    watcher.cancel(&db);
    run.error();
    let said = db.notices();
    let told =
        |line: &str| line.starts_with("vacuum_ext: public.t: scan, ") && line.ends_with(" s left");
    assert!(said.iter().any(|notice| told(&notice.message)), "{said:?}");
    assert_eq!(watcher.rows(VIEW), []);
}

#[test]
fn the_view_shows_cores_vacuums_and_other_databases_to_those_who_may_see() {
    let cluster = Cluster::start();
    let watcher = cluster.connect();
    watcher.run("CREATE DATABASE shop; CREATE ROLE guest");
    let shop = cluster.connect_to("shop", "postgres");
    shop.run(&format!("{BLOATED}; SET vacuum_cost_delay = 100; SET vacuum_cost_limit = 1"));
    let run = shop.spawn("VACUUM t");
    watcher.wait_until("SELECT percent > 0 FROM vacuum_ext.progress");
    let columns = ["database", "relation", "phase", "engine", "eta"];
    let row = watcher.row(VIEW);
    let expected = [Some("shop"), Some("public.t"), Some("scan"), Some("core"), None];
    assert_eq!(columns.map(|column| row.get(column)), expected);
    watcher.run("SET ROLE guest");
    let row = watcher.row(VIEW);
    assert_eq!(columns.map(|column| row.get(column)), [Some("shop"), None, None, None, None]);
    cluster.connect().cancel(&shop);
    run.error();
}

#[test]
fn the_report_names_a_gin_index_that_takes_all_the_time() {
    let cluster = Cluster::start();
    let db = cluster.connect();
    db.run(
        "CREATE TABLE t (id int PRIMARY KEY, body text);
         INSERT INTO t SELECT i, string_agg(substr(md5(i || '/' || w), 1, 6), ' ')
         FROM generate_series(1, 2000) i, generate_series(1, 20) w GROUP BY i;
         CREATE INDEX words ON t USING gin (string_to_array(body, ' '));
         DELETE FROM t WHERE id % 2 = 0;
         CHECKPOINT",
    );
    let report = db.row(
        "SELECT reason, details #>> '{indexes,0,name}' AS first, details #>> '{indexes,1,name}' AS next
         FROM vacuum_ext.vacuum('t', \"verbose\" => true, cost_delay_ms => 5, cost_limit => 20)",
    );
    assert!(report.text("reason").contains("index public.words took"), "{report:?}");
    assert_eq!([report.text("first"), report.text("next")], ["public.words", "public.t_pkey"]);
}

/// The view's own query, over made-up entries in place of the server's.
#[test]
fn the_view_reads_the_slots_of_a_shrink_and_of_its_rebuilds() {
    let cluster = Cluster::start();
    let db = cluster.connect();
    db.run(
        "CREATE TABLE entries AS SELECT '' AS command, * FROM pg_stat_get_progress_info('VACUUM');
         CREATE FUNCTION made_up(text) RETURNS SETOF entries LANGUAGE sql
             AS 'SELECT * FROM entries WHERE command = $1';
         INSERT INTO entries (command, pid, param1, param17, param19)
         SELECT 'VACUUM', phase, phase, x'766163657874'::bigint, permille
         FROM (VALUES (6, 0), (7, 250), (8, -1), (9, 500)) given (phase, permille);
         INSERT INTO entries (command, pid, param7, param18, param19, param20)
         VALUES ('CREATE INDEX', 10, 77, 86400000000, 5, x'766163657874'::bigint),
                ('CREATE INDEX', 11, 77, 0, 0, x'766163657874'::bigint),
                ('CREATE INDEX', 12, 77, 0, 0, 0);
         SET timezone = 'UTC'",
    );
    let query = db.text(
        r"SELECT regexp_replace(rtrim(pg_get_viewdef('vacuum_ext.progress'), ';'),
            'pg_stat_get_progress_info(\(.*?\)) (\w+)\(.*?\)', 'made_up\1 \2', 'g')",
    );
    let rows = db.column(&format!(
        "SELECT concat_ws(' ', engine, phase, percent, bar, workers, eta, index, run_id, started_at::date)
         FROM ({query}) progress ORDER BY pid"
    ));
    let expected = [
        "vacuum_ext finish 100.0 ####################",
        "vacuum_ext move 25.0 #####...............",
        "vacuum_ext wait",
        "vacuum_ext rebuild 50.0 ##########..........",
        "vacuum_ext rebuild 77 5 2000-01-02",
        "vacuum_ext rebuild 77",
    ];
    assert_eq!(rows, expected);
}
