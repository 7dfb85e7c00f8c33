//! The throttle's arguments and its accounts. How well it keeps time is for the benchmark.

use crate::support::{BLOATED, Cluster, Session};
use std::time::Instant;

const SLEEPS: &str = "cost_delay_ms => 1, cost_limit => 100";

fn cold_table() -> (Cluster, Session) {
    let mut cluster = Cluster::start();
    cluster.connect().run(BLOATED);
    cluster.restart();
    let db = cluster.connect();
    (cluster, db)
}

#[test]
fn participants_add_up_to_steps_and_steps_to_the_report() {
    for mode in ["shared", "Divided"] {
        let (_cluster, db) = cold_table();
        let arguments = format!("'t', workers => 2, {SLEEPS}, cost_mode => '{mode}'");
        let report = db.hold_both_at("scan_page", &arguments).release().row();
        // A rounded figure may be off by a half.
        for (column, slack) in [
            ("buffer_hits", 0),
            ("buffer_reads", 0),
            ("buffer_dirtied", 0),
            ("wal_bytes", 0),
            ("delay_ms", 1),
        ] {
            for level in ["", ".participants[*]"] {
                let sum = db.int(&format!(
                    "SELECT round(sum(part::numeric)) FROM vacuum_ext.history,
                     jsonb_path_query(details, 'strict $.steps.*{level}.{column}') part
                     WHERE parent IS NULL"
                ));
                assert!((sum - report.int(column)).abs() <= slack, "{column} {sum}: {report:?}");
            }
        }
        assert!((1..=report.int("elapsed_ms")).contains(&report.int("delay_ms")), "{report:?}");
        db.assert_sound("t");
    }
}

#[test]
fn each_page_is_counted_once_as_read_and_as_dirtied() {
    let (_cluster, db) = cold_table();
    let pages = ["t", "t_pkey", "t_k"].map(|relation| db.pages(relation)).iter().sum::<i64>();
    let report = db.hold_both_at("scan_page", "'t', workers => 2").release().row();
    // An index has a few pages that stay clean. The maps and the catalogs add some.
    for column in ["buffer_reads", "buffer_dirtied"] {
        let counted = report.int(column);
        assert!((pages - 4..pages + 20).contains(&counted), "{column}: {counted} of {pages}");
    }
}

#[test]
fn every_step_sleeps_at_least_what_its_cost_demands() {
    let (_cluster, db) = cold_table();
    // Nothing is in memory, so each of these pages is read for 2 and dirtied for 20.
    let least_ms = ["t", "t_pkey"].map(|relation| db.pages(relation)).iter().sum::<i64>() * 22 / 10;
    let started = Instant::now();
    let report = db.vacuum("'t', workers => 0, cost_delay_ms => 10, cost_limit => 100");
    assert!(started.elapsed().as_millis() as i64 >= least_ms * 9 / 10, "{least_ms} ms");
    assert!(report.int("delay_ms") >= least_ms * 9 / 10, "{report:?}");
    for step in ["scan", "indexes", "reap"] {
        assert!(db.is(&format!(
            "SELECT (details #> '{{steps,{step},delay_ms}}')::float8 > 0
             FROM vacuum_ext.history WHERE parent IS NULL"
        )));
    }
}

#[test]
fn arguments_override_the_settings_and_leave_them_alone() {
    let (_cluster, db) = cold_table();
    let slept = |arguments: &str| {
        db.vacuum(&format!("'t', disable_page_skipping => true{arguments}")).int("delay_ms") > 0
    };
    assert!(!slept(""));
    db.run("SET vacuum_cost_delay = 2; SET vacuum_cost_limit = 50");
    assert!(slept("") && slept(", cost_delay_ms => NULL, cost_mode => NULL"));
    assert!(!slept(", cost_delay_ms => 0") && !slept(", cost_limit => 10000"));
    assert_eq!(
        [db.text("SHOW vacuum_cost_delay"), db.text("SHOW vacuum_cost_limit")],
        ["2ms", "50"]
    );
}

#[test]
fn the_analyze_keeps_to_the_arguments_too() {
    let (_cluster, db) = cold_table();
    db.run("VACUUM FREEZE t");
    let arguments = "'t', and_analyze => true, cost_delay_ms => 100, cost_limit => 1";
    let (run, other) = (db.spawn_vacuum(arguments), db.another());
    other.wait_until(
        "SELECT wait_event = 'VacuumDelay' FROM pg_stat_progress_analyze JOIN pg_stat_activity USING (pid)",
    );
    other.cancel(&db);
    assert_eq!(run.error().code, "57014");
    db.vacuum("'t', and_analyze => true, cost_delay_ms => 1e-320");
    assert_eq!(db.text("SHOW vacuum_cost_delay"), "0");
}

#[test]
fn values_that_the_settings_refuse_are_refused() {
    let (_cluster, db) = cold_table();
    for argument in [
        "cost_delay_ms => -1",
        "cost_delay_ms => 100.5",
        "cost_delay_ms => 'NaN'",
        "cost_limit => 0",
        "cost_limit => 10001",
        "cost_mode => 'each'",
    ] {
        db.refuses(&format!("SELECT vacuum_ext.vacuum('t', {argument})"), "22023");
    }
    assert_eq!(db.stored("t"), 9600);
}
