//! Users' functions that run inside a vacuum, through indexes, and what they may do there.

use crate::support::{BLOATED, Cluster, Session};

/// `hidden(id)` passes for immutable, and executes `action` for row 500 once `test.armed` is on.
fn with_hidden(action: &str) -> (Cluster, Session) {
    let cluster = Cluster::start();
    let db = cluster.connect();
    db.run(&format!(
        "CREATE FUNCTION act() RETURNS void LANGUAGE plpgsql AS $$
             DECLARE c refcursor; BEGIN {action}; END $$;
         CREATE FUNCTION hidden(id int) RETURNS int IMMUTABLE LANGUAGE plpgsql AS $$ BEGIN
             IF id = 500 AND current_setting('test.armed', true) = 'on' THEN PERFORM public.act(); END IF;
             RETURN id;
         END $$"
    ));
    (cluster, db)
}

/// Only an `ANALYZE` evaluates the first, and only a vacuum the second.
const BTREE: &str = "btree (hidden(id))";
const BRIN: &str = "brin (hidden(id)) WITH (pages_per_range = 1)";

/// Table `host`, with 600 rows and an empty tail.
fn arm(db: &Session, index: &str) {
    db.run(&format!(
        "SET test.armed = off; DROP TABLE IF EXISTS host;
         CREATE TABLE host (id int); CREATE INDEX ON host USING {index};
         INSERT INTO host SELECT generate_series(1, 226 * 40); DELETE FROM host WHERE id > 600;
         SET test.armed = on"
    ));
}

#[test]
fn an_analyze_inside_a_vacuum_or_its_analyze_is_refused_as_in_core() {
    let (_cluster, db) = with_hidden("ANALYZE public.other");
    db.run("CREATE TABLE other (id int)");
    for (index, analyze) in [(BTREE, true), (BRIN, false)] {
        for sql in [
            format!("SELECT vacuum_ext.vacuum('host', and_analyze => {analyze})"),
            format!("CALL vacuum_ext.run('host', and_analyze => {analyze})"),
            format!("CALL vacuum_ext.maintain(NULL, '{{host}}', and_analyze => {analyze})"),
            format!("VACUUM (ANALYZE {analyze}) host"),
        ] {
            arm(&db, index);
            assert_eq!(db.error(&sql).code, "0A000", "{sql}");
            db.run("ANALYZE other");
        }
    }
}

#[test]
fn ddl_that_a_rollback_would_undo_misleads_no_later_vacuum() {
    for (ddl, code) in [
        ("DROP INDEX IF EXISTS public.t_k", "0A000"),
        ("TRUNCATE public.t", "0A000"),
        ("REINDEX INDEX public.t_k", "25001"),
    ] {
        let (_cluster, db) = with_hidden(ddl);
        db.run(BLOATED);
        for index in [BTREE, BRIN] {
            arm(&db, index);
            let error = db.error(
                "DO $$ BEGIN
                     PERFORM vacuum_ext.vacuum('host', and_analyze => true);
                     PERFORM vacuum_ext.vacuum('t');
                     RAISE 'any later error';
                 END $$",
            );
            db.assert_intact("t");
            assert_eq!(error.code, code, "{ddl}: {error:?}");
        }
        // A procedure commits the change before it goes on, as core does.
        arm(&db, BRIN);
        let before = db.text("SELECT pg_relation_filenode('t_k')");
        db.run("CALL vacuum_ext.run('host')");
        assert_ne!(db.text("SELECT pg_relation_filenode(to_regclass('t_k'))"), before);
    }
}

#[test]
fn a_cursor_that_is_left_open_on_the_table_forbids_truncation() {
    // From 17 on its read-ahead pins an empty page, and dropping a pinned page is a PANIC.
    let (_cluster, db) = with_hidden("OPEN c FOR SELECT * FROM public.host; MOVE 600 IN c");
    for sql in ["CALL vacuum_ext.run('host')", "SELECT vacuum_ext.vacuum('host')"] {
        arm(&db, BRIN);
        db.run(sql);
        assert_eq!(db.pages("host"), 40);
        db.run(sql);
        assert_eq!(db.pages("host"), 3);
    }
}

#[test]
fn a_setting_that_is_changed_inside_leaves_none_of_ours_behind() {
    let set =
        "SET maintenance_work_mem = '3MB'; SET vacuum_cost_limit = 3; SET vacuum_cost_delay = 3";
    for (end, fails) in [("NULL", false), ("RAISE 'no'", true)] {
        let (_cluster, db) = with_hidden(&format!("{set}; {end}"));
        arm(&db, BRIN);
        let result = db.try_run(
            "SELECT vacuum_ext.vacuum('host', maintenance_work_mem => '2MB', cost_limit => 2000,
                 cost_delay_ms => 0.01)",
        );
        assert_eq!(result.is_err(), fails);
        let settings = ["maintenance_work_mem", "vacuum_cost_limit", "vacuum_cost_delay"];
        assert_eq!(settings.map(|name| db.text(&format!("SHOW {name}"))), ["64MB", "200", "0"]);
    }
}

#[test]
fn the_expressions_of_a_btree_are_not_even_simplified() {
    let cluster = Cluster::start();
    cluster.connect().run(&format!(
        "{BLOATED};
         CREATE FUNCTION inner_one(int) RETURNS int IMMUTABLE LANGUAGE sql AS 'SELECT $1';
         CREATE FUNCTION outer_one(int) RETURNS int IMMUTABLE LANGUAGE sql AS 'SELECT public.inner_one($1)';
         CREATE INDEX ON t (outer_one(id)) WHERE k > outer_one(1);
         DROP FUNCTION inner_one"
    ));
    // A new connection, which has not cached the simplified expression.
    let db = cluster.connect();
    assert_eq!(db.vacuum("'t', workers => 1").text("outcome"), "done");
    assert_eq!((db.stubs("t"), db.entries("t_k")), (0, 6400));
}
