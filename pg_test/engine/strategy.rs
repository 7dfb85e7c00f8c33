//! What `auto` chooses, what that saves, and what the stored state has to do with it.

use crate::support::{Cluster, Row, Session};

const ROWS: u32 = 12_000;
const RELATIONS: [&str; 5] = ["t", "t_pkey", "t_covering", "t_branch", "t_balance"];

/// The benchmark's table: four indexes, of which the updates change one.
fn churn_table(fillfactor: u32, width: u32) -> (Cluster, Session) {
    let cluster = Cluster::start();
    let db = cluster.connect();
    let script = include_str!("../../bench/workloads/churn.sql")
        .replace(":fillfactor", &fillfactor.to_string())
        .replace(":width", &width.to_string())
        .replace(":rows", &ROWS.to_string());
    db.run(&script);
    db.run("SELECT setseed(0.5)");
    (cluster, db)
}

fn round(db: &Session, strategy: &str) -> Row {
    db.run(&format!("CALL churn({ROWS})"));
    db.vacuum_with_grounds(&format!("'t', strategy => '{strategy}'"))
}

impl Session {
    /// The report of the first heap, with the engine's grounds as a column.
    pub fn vacuum_with_grounds(&self, arguments: &str) -> Row {
        self.row(&format!(
            r#"SELECT *, details ->> 'grounds' AS grounds FROM vacuum_ext.vacuum({arguments}, "verbose" => true)"#
        ))
    }
}

/// A table whose last run left its stubs.
fn waiting_table() -> (Cluster, Session) {
    let (cluster, db) = churn_table(90, 84);
    assert!(round(&db, "auto").text("grounds").contains("no earlier run"));
    let report = round(&db, "auto");
    assert_eq!(report.text("strategy"), "selective");
    assert_eq!(report.text("indexes_vacuumed"), "{t_balance}");
    assert_eq!(report.int("lp_dead_left"), db.stubs("t"));
    (cluster, db)
}

#[test]
fn under_churn_auto_touches_fewer_buffers_and_bloats_nothing() {
    for (fillfactor, width) in [(90, 84), (70, 40)] {
        let [complete, auto] = ["complete", "auto"].map(|strategy| {
            let (_cluster, db) = churn_table(fillfactor, width);
            let reports: Vec<_> = (0..12).map(|_| round(&db, strategy)).collect();
            let skipped = reports.iter().filter(|r| r.text("strategy") != "complete").count();
            let touched = reports.iter().map(|r| r.int("buffer_hits") + r.int("buffer_reads"));
            let sizes = RELATIONS.map(|relation| db.pages(relation));
            db.assert_sound("t");
            (skipped, touched.sum::<i64>(), sizes)
        });
        let both = format!("{complete:?} against {auto:?}");
        assert!(auto.0 >= 8 && auto.1 * 100 <= complete.1 * 72, "{both}");
        for (at, percent) in [102, 102, 102, 102, 105].into_iter().enumerate() {
            assert!(auto.2[at] * 100 <= complete.2[at] * percent, "{both}");
        }
    }
}

#[test]
fn an_index_with_wide_entries_ends_no_larger_under_auto() {
    for fillfactor in [80, 70] {
        let [complete, auto] = ["complete", "auto"].map(|strategy| {
            let (_cluster, db) = churn_table(fillfactor, 200);
            let reports = (0..12).map(|_| round(&db, strategy));
            let touched: i64 = reports.map(|r| r.int("buffer_hits") + r.int("buffer_reads")).sum();
            let sizes = RELATIONS.map(|relation| db.pages(relation));
            db.assert_sound("t");
            (touched, sizes)
        });
        let both = format!("fillfactor {fillfactor}: {complete:?} against {auto:?}");
        assert!(auto.1.iter().zip(complete.1).all(|(auto, complete)| *auto <= complete), "{both}");
        assert!(auto.0 * 100 <= complete.0 * 75, "{both}");
    }
}

#[test]
fn a_table_that_has_gone_quiet_gets_a_complete_run() {
    let (_cluster, db) = waiting_table();
    assert_eq!(db.vacuum("'t'").text("strategy"), "complete");
    assert_eq!((db.stubs("t"), db.map_bits("t").0), (0, db.pages("t")));
    db.assert_sound("t");
}

#[test]
fn a_mass_delete_gets_a_complete_run_even_without_statistics() {
    let (_cluster, db) = waiting_table();
    db.run("SET track_counts = off; DELETE FROM t WHERE aid % 4 = 0");
    let report = db.vacuum_with_grounds("'t'");
    assert!(report.text("grounds").contains("deleted rows"), "{}", report.text("grounds"));
    assert_eq!((db.stubs("t"), db.entries("t_pkey")), (0, 9000));
}

#[test]
fn a_queue_and_narrow_full_pages_always_get_complete_runs() {
    let queue = "INSERT INTO t SELECT i, 0 FROM generate_series(:n * 5000 + 1, :n * 5000 + 5000) i;
                 DELETE FROM t WHERE id <= :n * 5000";
    for (fillfactor, work) in
        [(100, queue), (60, queue), (100, "UPDATE t SET k = k + 1 WHERE id % 10 = :n")]
    {
        let cluster = Cluster::start();
        let db = cluster.connect();
        db.run(&format!(
            "CREATE TABLE t (id int PRIMARY KEY, k int) WITH (fillfactor = {fillfactor});
             INSERT INTO t SELECT i, 0 FROM generate_series(1, 5000) i; CREATE INDEX ON t (k);
             CALL vacuum_ext.run('t')"
        ));
        for n in 1..=5 {
            db.run(&work.replace(":n", &n.to_string()));
            let report = db.vacuum("'t'");
            assert_eq!(report.text("strategy"), "complete", "{report:?}");
            assert_eq!((db.stubs("t"), db.entries("t_pkey")), (0, 5000));
        }
    }
}

#[test]
fn state_follows_a_rename_and_a_restart_but_not_a_rebuild() {
    let (mut cluster, db) = waiting_table();
    db.run("ALTER INDEX t_pkey RENAME TO key; REINDEX INDEX t_branch");
    cluster.restart();
    let db = cluster.connect();
    db.run("SELECT setseed(0.25)");
    assert_eq!(round(&db, "auto").text("indexes_vacuumed"), "{t_branch,t_balance}");
    let refill = "CREATE TABLE copy AS TABLE t; TRUNCATE t; INSERT INTO t TABLE copy";
    for rewrite in ["VACUUM FULL t", refill] {
        db.run(rewrite);
        assert!(round(&db, "auto").text("grounds").contains("no earlier run"), "{rewrite}");
    }
    db.assert_sound("t");
}

#[test]
fn stored_state_may_hold_more_than_we_know_and_is_dropped_when_in_doubt() {
    let (_cluster, db) = churn_table(90, 84);
    // The first release's format, spelt out: later ones must go on reading it.
    let first_format = "jsonb_build_object('format', 1, 'later', '[1]'::jsonb, 'pass', null,
        'file', jsonb_build_object('filenode', pg_relation_filenode('t')::int8,
            'cluster', (SELECT system_identifier FROM pg_control_system())),
        'memory', jsonb_build_object('stubs_left', 0, 'live_rows', 12000, 'deletes', 0, 'indexes',
            (SELECT jsonb_agg(jsonb_build_object('pages', oracle.pages(indexrelid),
                 'filenode', pg_relation_filenode(indexrelid)::int8, 'later', true))
             FROM pg_index WHERE indrelid = 't'::regclass)))";
    for (state, is_believed) in [
        (first_format, true),
        ("jsonb_set(state, '{format}', '2')", false),
        ("jsonb_set(state, '{file,cluster}', '1')", false),
        ("jsonb_set(state, '{memory}', '\"?\"')", false),
        ("NULL", false),
    ] {
        db.run("CALL vacuum_ext.run('t', strategy => 'complete')");
        db.tamper(&format!("UPDATE vacuum_ext.state_rows SET state = {state}"));
        let report = round(&db, "auto");
        assert_eq!(report.text("grounds").contains("no earlier run"), !is_believed, "{state}");
    }
}
