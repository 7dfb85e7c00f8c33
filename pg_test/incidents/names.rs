//! Patterns at scale, and names that are not plain text.

use super::start;
use crate::support::Cluster;

#[test]
fn thousands_of_patterns_find_their_tables_within_the_budget() {
    let (_cluster, db) = start(
        "DO $$ BEGIN FOR i IN 1..5000 LOOP
             EXECUTE format('CREATE TABLE t%s_x ()', i); IF i % 100 = 0 THEN COMMIT; END IF;
         END LOOP; END $$; INSERT INTO t777_x DEFAULT VALUES",
    );
    for shape in ["t%s_x", "public.t%s_*", "*t%s_x"] {
        db.run(&format!(
            "DELETE FROM t777_x; INSERT INTO t777_x DEFAULT VALUES;
             DO $$ DECLARE names text[] := ARRAY(SELECT format('{shape}', generate_series(1, 5000)));
             BEGIN CALL vacuum_ext.maintain('15 s', names); END $$"
        ));
        assert_eq!((db.stored("t777_x"), db.notices().len()), (1, 0), "{shape}");
    }
}

#[test]
fn a_pattern_is_answered_or_refused_with_its_limit_and_is_not_echoed_whole() {
    let (_cluster, db) =
        start("CREATE TABLE t AS SELECT 1; DELETE FROM t; SET statement_timeout = '20 s'");
    db.run("CALL vacuum_ext.maintain(tables => ARRAY[repeat('*', 1000)], truncate => true)");
    assert_eq!(db.pages("t"), 0);
    for (argument, limit) in [
        ("tables => ARRAY[repeat('?*', 1000)]", "64"),
        ("exclude => '{\"((a{200}){200}){200}\"}'", "4096"),
        ("tables => ARRAY[repeat('x', 100000000)]", "4096"),
        ("strategy => repeat('x', 100000000)", "4096"),
        ("strategy => repeat('é', 2000)", "auto"),
    ] {
        let error = db.refuses(&format!("CALL vacuum_ext.maintain({argument})"), "22023");
        assert!(error.message.len() < 200, "{argument}");
        assert!(format!("{} {}", error.message, error.hint).contains(limit), "{error:?}");
    }
}

#[test]
fn a_name_with_any_bytes_is_vacuumed_excluded_and_recorded() {
    let cluster = Cluster::start();
    for (encoding, bytes) in
        [("WIN1252", "81"), ("SQL_ASCII", "e9"), ("EUC_JP", "a9a1"), ("LATIN1", "a0")]
    {
        let database = encoding.to_lowercase();
        cluster
            .connect()
            .run(&format!("CREATE DATABASE {database} ENCODING '{encoding}' TEMPLATE template0"));
        let db = cluster.connect_to(&database, "postgres");
        db.run(&format!(
            "CREATE EXTENSION vacuum_ext;
             CREATE FUNCTION odd() RETURNS text RETURN 'a' || convert_from('\\x{bytes}', '{encoding}');
             DO $$ BEGIN EXECUTE format('CREATE TABLE %I AS SELECT 1 id', odd());
                 EXECUTE format('DELETE FROM %I', odd()); END $$"
        ));
        let size = "SELECT pg_relation_size(quote_ident(odd()))";
        assert_eq!(db.int("SELECT count(*) FROM vacuum_ext.advise() WHERE relation = quote_ident(odd())::regclass"), 1);
        db.run("CALL vacuum_ext.maintain(exclude => ARRAY[odd()], truncate => true)");
        assert_eq!((db.int(size), db.notices().len()), (8192, 0), "{encoding}");
        db.run("CALL vacuum_ext.maintain(tables => ARRAY[odd() || '*', odd() || 'z'], \"verbose\" => true,
                 and_analyze => false, truncate => true)");
        assert_eq!(db.int(size), 0, "{encoding}");
        assert!(db.is(
            "SELECT true FROM vacuum_ext.history WHERE relation = 'public.' || quote_ident(odd())"
        ));
    }
}

#[test]
fn history_has_an_indexs_name_with_its_control_characters() {
    let (_cluster, db) = start(
        "CREATE TABLE t AS SELECT 1 id; CREATE INDEX U&\"a\\000Ab\\0009c\\0001\\\\d\"\"\" ON t (id);
         DELETE FROM t; CALL vacuum_ext.run('t')",
    );
    let recorded =
        "SELECT indexes_vacuumed[1]::regclass = indexrelid FROM vacuum_ext.history, pg_index
                    WHERE indrelid = 't'::regclass AND relid = indrelid";
    assert!(db.is(recorded));
}
