//! What is refused, with which SQLSTATE, and that nothing changes.

use crate::support::{BLOATED, Cluster, MAJOR, Session};

/// Runs `attempts` on a bloated table, which must come out of them with the same bytes.
fn changes_nothing(setup: &str, attempts: impl FnOnce(&Cluster, &Session)) {
    let cluster = Cluster::start();
    let db = cluster.connect();
    // The scan sets the hints, and the snapshot keeps it and later ones from pruning.
    let snapshot = db.old_snapshot();
    db.run(&format!("{BLOATED}; {setup}; SELECT count(*) FROM t"));
    let before = db.fingerprint("t");
    attempts(&cluster, &db);
    assert_eq!(db.fingerprint("t"), before);
    assert_eq!(db.class("t", "pg_stat_get_vacuum_count(oid)"), "0");
    snapshot.run("COMMIT");
    assert_eq!(db.vacuum("'t'").text("outcome"), "done");
    assert_eq!(db.stored("t"), 6400);
}

fn call(arguments: &str) -> String {
    format!("SELECT * FROM vacuum_ext.vacuum({arguments})")
}

#[test]
fn bad_options_are_refused() {
    changes_nothing("CREATE TABLE parted (id int) PARTITION BY LIST (id)", |_, db| {
        for option in [
            "workers => -1",
            "workers => 2147483647",
            "first_block => -1",
            "last_block => -1",
            "first_block => 10, last_block => 9",
            "first_block => 4294967296",
            "strategy => ''",
            "maintenance_work_mem => 'plenty'",
            "maintenance_work_mem => '1kB'",
            "maintenance_work_mem => '-1GB'",
            "maintenance_work_mem => '5s'",
            "buffer_usage_limit => 'plenty'",
            "buffer_usage_limit => '-1'",
            "buffer_usage_limit => '1TB'",
        ] {
            db.refuses(&call(&format!("'t', {option}")), "22023");
        }
        db.refuses(&call("'parted', first_block => 1"), "22023");
        let error = db.refuses(&call("'t', strategy => 'quick'"), "22023");
        for valid in ["auto", "complete", "selective", "heap_only"] {
            assert!(error.hint.contains(valid), "{error:?}");
        }
        db.refuses(&call("'t', no_such_option => 1"), "42883");
    });
}

#[test]
fn text_options_ignore_letter_case_and_null_means_the_default() {
    let cluster = Cluster::start();
    let db = cluster.connect();
    db.run(BLOATED);
    assert_eq!(db.vacuum("'t', strategy => 'Heap_ONLY'").text("strategy"), "heap_only");
    assert_eq!(db.stubs("t"), 3200);
    db.vacuum("'t', strategy => NULL, \"freeze\" => NULL, first_block => NULL, workers => NULL");
    assert_eq!(db.stubs("t"), 0);
}

#[test]
fn sizes_ignore_letter_case_and_spaces() {
    let cluster = Cluster::start();
    let db = cluster.connect();
    db.run(BLOATED);
    for name in ["maintenance_work_mem", "buffer_usage_limit", "max_wal_rate", "max_standby_lag"] {
        for size in ["32mb", " 32 Mb ", "32768KB", "\t1gb\n", "33554432b", " 32768 "] {
            db.vacuum(&format!("'t', {name} => '{size}'"));
        }
        for size in ["32m", "mb", "3 2mb", "63kb", "60000b", "3tb"] {
            db.refuses(&call(&format!("'t', {name} => '{size}'")), "22023");
        }
    }
    db.run("CALL vacuum_ext.maintain(tables => '{t}', max_wal_rate => '32mb')");
    db.run("CALL vacuum_ext.shrink('t', max_wal_rate => '32mb')");
    assert_eq!(db.stubs("t"), 0);
}

#[test]
fn what_is_not_a_table_is_refused() {
    let others = "
        CREATE VIEW v AS TABLE t; CREATE SEQUENCE s; CREATE TYPE c AS (a int);
        CREATE FOREIGN DATA WRAPPER w; CREATE SERVER w FOREIGN DATA WRAPPER w;
        CREATE FOREIGN TABLE f (a int) SERVER w";
    changes_nothing(others, |_, db| {
        for relation in ["'v'", "'t_pkey'", "'s'", "'c'", "'f'"] {
            db.refuses(&call(relation), "42809");
        }
        db.refuses(&call("0"), "42P01");
        db.refuses(&call("NULL"), "22004");
    });
}

#[test]
fn a_table_dropped_before_or_while_we_wait_is_refused() {
    let cluster = Cluster::start();
    let (db, dropper) = (cluster.connect(), cluster.connect());
    db.run("CREATE TABLE t (id int)");
    let oid = db.class("t", "oid");
    dropper.run("BEGIN; DROP TABLE t");
    let run = db.spawn_vacuum("'t'");
    dropper.wait_until_blocked(&db);
    dropper.run("COMMIT");
    assert_eq!(run.error().code, "42P01");
    db.refuses(&call(&oid), "42P01");
}

#[test]
fn a_transaction_block_is_refused() {
    changes_nothing("", |_, db| {
        for opening in ["BEGIN", "BEGIN; SAVEPOINT s"] {
            db.run(opening);
            db.refuses(&call("'t'"), "25001");
            db.run("ROLLBACK");
        }
        db.refuses(&format!("SELECT 1; {}", call("'t'")), "25001");
    });
}

#[test]
fn uncommitted_changes_are_refused_however_they_are_wrapped() {
    let setup = "SET allow_in_place_tablespaces = on; CREATE TABLESPACE elsewhere LOCATION '';
                 CREATE TABLE other (id int)";
    changes_nothing(setup, |_, db| {
        for (change, table) in [
            ("DROP INDEX t_k", "t"),
            ("ALTER INDEX t_k SET TABLESPACE elsewhere", "t"),
            ("REINDEX INDEX t_k", "t"),
            ("CREATE INDEX ON t (k)", "t"),
            ("TRUNCATE t", "t"),
            ("CREATE TABLE fresh AS SELECT 1", "fresh"),
            ("INSERT INTO other VALUES (1)", "t"),
        ] {
            let vacuum = format!("PERFORM vacuum_ext.vacuum('{table}')");
            let guarded = |body| format!("BEGIN {body}; EXCEPTION WHEN no_data_found THEN END");
            for body in [
                format!("{change}; {vacuum}"),
                format!("{}; {vacuum}", guarded(change)),
                format!("{change}; {}", guarded(&vacuum)),
            ] {
                db.refuses(&format!("DO $$ BEGIN {body}; END $$"), "25001");
            }
            db.run(&format!("BEGIN; {change}"));
            db.refuses(&call(&format!("'{table}'")), "25001");
            db.run("ROLLBACK");
        }
    });
}

#[test]
fn our_own_xid_excuses_further_tables_but_no_change_between_them() {
    let setup = "CREATE TABLE other AS SELECT generate_series(1, 1000); DELETE FROM other";
    changes_nothing(setup, |_, db| {
        let first = "PERFORM vacuum_ext.vacuum('other', and_analyze => true)";
        db.run(&format!("DO $$ BEGIN {first}; {first}; END $$"));
        let script = format!("{first}; DROP INDEX t_k; PERFORM vacuum_ext.vacuum('t')");
        db.refuses(&format!("DO $$ BEGIN {script}; END $$"), "25001");
    });
}

#[test]
fn an_open_scan_of_the_table_is_refused() {
    changes_nothing("SET enable_seqscan = off; SET enable_bitmapscan = off", |_, db| {
        for query in ["SELECT * FROM t", "SELECT id FROM t ORDER BY id"] {
            let script = format!(
                "DO $$ DECLARE c CURSOR FOR {query}; r record; BEGIN OPEN c; FETCH c INTO r;
                 PERFORM vacuum_ext.vacuum('t', \"freeze\" => true, workers => 1); END $$"
            );
            db.refuses(&script, "55006");
        }
        db.refuses("SELECT vacuum_ext.vacuum('t') FROM t", "55006");
    });
}

#[test]
fn an_open_scan_of_a_partition_is_refused_through_its_parent() {
    let setup = "CREATE TABLE parent (LIKE t) PARTITION BY RANGE (id);
                 ALTER TABLE parent ATTACH PARTITION t DEFAULT";
    changes_nothing(setup, |_, db| {
        db.refuses("SELECT vacuum_ext.vacuum('parent') FROM t", "55006");
    });
}

#[test]
fn another_table_access_method_is_refused() {
    let setup = "CREATE ACCESS METHOD other TYPE TABLE HANDLER heap_tableam_handler;
                 CREATE TABLE foreign_pages (id int) USING other";
    changes_nothing(setup, |_, db| drop(db.refuses(&call("'foreign_pages'"), "0A000")));
}

#[test]
fn a_standby_refuses() {
    changes_nothing("", |cluster, _| {
        cluster.standby(&[]).connect().refuses(&call("'t'"), "25006");
    });
}

#[test]
fn a_role_without_the_right_is_refused() {
    changes_nothing(
        "CREATE ROLE reader LOGIN; GRANT SELECT, DELETE ON t TO reader",
        |cluster, db| {
            let reader = cluster.connect_to("postgres", "reader");
            for relation in ["'t'", "'pg_class'", &db.class("t", "reltoastrelid")] {
                reader.refuses(&call(relation), "42501");
            }
        },
    );
}

#[test]
fn another_sessions_temporary_table_is_refused() {
    changes_nothing("", |cluster, db| {
        let other = cluster.connect();
        other.run("CREATE TEMP TABLE private AS SELECT 1");
        db.refuses(&call(&other.class("private", "oid")), "0A000");
    });
}

#[test]
fn a_call_from_inside_a_vacuum_is_refused() {
    let setup = "
        CREATE TABLE outer_table (id int);
        CREATE FUNCTION reenter(int) RETURNS int IMMUTABLE LANGUAGE plpgsql AS $$
        BEGIN
            IF current_query() LIKE 'SELECT%' THEN PERFORM vacuum_ext.vacuum('public.t'); END IF;
            RETURN 1;
        END $$;
        CREATE INDEX ON outer_table USING brin (reenter(id)) WITH (pages_per_range = 1);
        INSERT INTO outer_table SELECT generate_series(1, 1000)";
    changes_nothing(setup, |_, db| {
        db.refuses(&call("'outer_table', workers => 0"), "0A000");
    });
}

#[test]
fn parallel_mode_is_refused_and_never_planned() {
    let setup = "CREATE FUNCTION mislabelled() RETURNS text PARALLEL SAFE LANGUAGE plpgsql AS $$
                 BEGIN RETURN (SELECT min(outcome) FROM vacuum_ext.vacuum('t')); END $$";
    changes_nothing(setup, |_, db| {
        let labels = "SELECT provolatile::text || proparallel::text FROM pg_proc
                      WHERE oid = 'vacuum_ext.vacuum'::regproc";
        assert_eq!(db.text(labels), "vu");
        let force = if MAJOR < 16 { "force_parallel_mode" } else { "debug_parallel_query" };
        db.run(&format!("SET max_parallel_workers_per_gather = 1; SET {force} = on"));
        db.refuses("SELECT mislabelled()", "0A000");
        db.run("RESET ALL");
    });
}
