//! What an error says about where it came from.

use crate::support::{BLOATED, Cluster};

#[test]
fn our_error_names_the_line_that_raised_it() {
    let cluster = Cluster::start();
    let db = cluster.connect();
    db.run(BLOATED);
    let (file, line) = db.error("SELECT vacuum_ext.vacuum('t', workers => -1)").source;
    let source = include_str!("../../src/api/arguments.rs").lines().nth(line as usize - 1).unwrap();
    assert_eq!(file, "arguments.rs");
    assert!(source.contains("{name} cannot be {value}"), "{source}");
}

#[test]
fn the_servers_error_keeps_the_source_and_the_context_that_it_has_under_core() {
    let cluster = Cluster::start();
    let db = cluster.connect();
    db.run(
        "CREATE FUNCTION f(n int) RETURNS int IMMUTABLE LANGUAGE plpgsql AS 'BEGIN RETURN n; END';
         CREATE TABLE t (id int); CREATE INDEX ON t USING brin (f(id)) WITH (pages_per_range = 1);
         INSERT INTO t SELECT generate_series(1, 2000);
         CREATE OR REPLACE FUNCTION f(n int) RETURNS int IMMUTABLE LANGUAGE plpgsql
         AS 'BEGIN RETURN n / 0; END'",
    );
    let core = db.error("VACUUM t");
    let innermost = core.context.lines().next().unwrap();
    assert!(innermost.ends_with("f(integer) line 1 at RETURN"), "{core:?}");
    for budget in ["NULL", "'1 h'"] {
        let call = format!("CALL vacuum_ext.run('t', time_budget => {budget})");
        let ours = db.error(&format!("DO $$ BEGIN {call}; END $$"));
        assert_eq!((&ours.code, &ours.source), (&core.code, &core.source));
        let outer =
            format!("SQL statement \"{call}\"\nPL/pgSQL function inline_code_block line 1 at CALL");
        assert_eq!(ours.context.replace("public.", ""), format!("{innermost}\n{outer}"));
    }
    assert_eq!(db.error("SELECT vacuum_ext.vacuum('t', workers => -1)").context, "");
}

#[test]
fn a_workers_error_says_so() {
    let cluster = Cluster::start();
    let db = cluster.connect();
    db.run(BLOATED);
    db.inject("worker_start=error");
    let error = db.error("SELECT vacuum_ext.vacuum('t', workers => 1)");
    assert_eq!((&*error.context, &*error.source.0), ("parallel worker", "active.rs"));
}

#[test]
fn a_misspelt_injection_point_or_argument_is_an_error() {
    let cluster = Cluster::start();
    let db = cluster.connect();
    db.run(BLOATED);
    db.vacuum("'t'");
    for spec in ["scan_pages=error", "scan_page@x=error", "leeder/scan_page=error", "scan_page"] {
        db.run(&format!("SET vacuum_ext.inject = '{spec}'"));
        db.refuses("SELECT vacuum_ext.vacuum('t')", "22023");
    }
    db.run(
        "CREATE FUNCTION short_map(rel regclass, width int) RETURNS SETOF text
         LANGUAGE c AS '$libdir/vacuum_ext', 'vacuum_ext_vm_map'",
    );
    assert!(db.refuses("SELECT short_map('t', 10)", "XX000").message.ends_with("argument height"));
}
