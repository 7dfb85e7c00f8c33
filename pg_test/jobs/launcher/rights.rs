//! Who may start it, what it may then do, and bad input.

use super::*;

#[test]
fn it_works_with_its_roles_rights_and_only_that_role_or_a_superuser_changes_it() {
    let cluster = Cluster::start();
    let db = cluster.connect();
    db.run("CREATE ROLE ann LOGIN; CREATE ROLE bob LOGIN; GRANT CREATE ON SCHEMA public TO ann");
    let [ann, bob] = ["ann", "bob"].map(|role| cluster.connect_to("postgres", role));
    ann.refuses(START, "42501");
    db.run("GRANT EXECUTE ON FUNCTION vacuum_ext.databases TO ann, bob");
    fill(&db, "others", 1000);
    change(&db, "DELETE FROM others");
    ann.run(START);
    db.run("CREATE ROLE stranger LOGIN");
    cluster.connect_to("postgres", "stranger").refuses("SELECT vacuum_ext.stop()", "42501");
    for call in [START, "SELECT vacuum_ext.stop()"] {
        bob.refuses(call, "42501");
    }
    ann.run("CREATE TABLE mine AS SELECT generate_series(1, 5000) id; DELETE FROM mine");
    wait_for_count(&db, "mine", "vacuum_count > 0");
    assert_eq!((shown(&bob, "role"), db.stored("others")), ("ann".into(), 1000));

    change(&db, "REVOKE EXECUTE ON FUNCTION vacuum_ext.databases FROM ann; CREATE TABLE stir ()");
    db.wait_until("SELECT reason ~ 'permission denied' FROM vacuum_ext.launcher");
    db.run(START);
    wait_for_count(&db, "others", "vacuum_count = 2");
    assert_eq!(shown(&db, "role::text || (reason IS NULL)"), "postgrestrue");
}

#[test]
fn bad_arguments_are_refused_and_change_nothing() {
    let (_cluster, db) = started(&[], "jobs => 2");
    for (arguments, code) in [
        ("jobs => 0", "22023"),
        ("cost_limit => 0", "22023"),
        ("cost_delay_ms => 'NaN'", "22023"),
        ("cost_limit => 500, max_cost_limit => 400", "22023"),
        ("max_wal_rate => 'fast'", "22023"),
        ("tables => '{a(}'", "22023"),
        ("databases => '{a.b}'", "22023"),
        ("databases => NULL", "22004"),
    ] {
        db.refuses(&format!("SELECT vacuum_ext.start({arguments})"), code);
    }
    assert_eq!(shown(&db, "state || jobs"), "running2");
    start(&db, "databases => '{postgres, gone}'");
    assert!(db.notices().iter().any(|notice| notice.message.contains("gone")));
    db.wait_until("SELECT reason ~ 'gone' FROM vacuum_ext.launcher");
}

#[test]
fn patterns_go_by_the_callers_search_path_and_one_that_matches_nothing_is_named() {
    let cluster = Cluster::start();
    let db = cluster.connect();
    db.run("CREATE SCHEMA app; SET search_path = app, public");
    fill(&db, "orders", 1000);
    change(&db, "DELETE FROM orders");
    db.run("SELECT vacuum_ext.start(exclude => '{orders, typo}')");
    see_it_work(&db);
    assert_eq!(db.stored("orders"), 1000);
    db.wait_until("SELECT reason ~ '^\"typo\" matches no table' FROM vacuum_ext.launcher");
}

#[test]
fn a_databases_search_path_chooses_no_function_for_its_analyze_or_for_a_jobs() {
    let cluster = Cluster::start();
    let db = cluster.connect();
    db.run("CREATE DATABASE app; ALTER DATABASE app SET search_path = public, pg_catalog");
    let app = cluster.connect_to("app", "postgres");
    app.run(
        "CREATE FUNCTION f(int) RETURNS int IMMUTABLE LANGUAGE plpgsql AS 'BEGIN RETURN abs($1); END';
         CREATE TABLE t (id int); CREATE STATISTICS s ON f(id) FROM t;
         CREATE FUNCTION abs(int) RETURNS int LANGUAGE plpgsql AS $$BEGIN RAISE 'a namesake ran'; END$$",
    );
    for (call, analyses) in [("CALL vacuum_ext.maintain(databases => '{app}')", 1), (START, 2)] {
        change(&app, "INSERT INTO t SELECT generate_series(1, 500)");
        db.run(call);
        wait_for_count(&app, "t", &format!("analyze_count = {analyses}"));
    }
    assert!(!cluster.log().contains("a namesake ran"));
}

#[test]
fn an_index_expression_runs_as_the_tables_owner() {
    let cluster = Cluster::start();
    let db = cluster.connect();
    db.run(
        "CREATE ROLE ann; CREATE TABLE t (id int); ALTER TABLE t OWNER TO ann;
         CREATE FUNCTION told(id int) RETURNS int IMMUTABLE LANGUAGE plpgsql AS $$ BEGIN
             IF id = 1 THEN RAISE LOG 'the expression runs as %', current_user; END IF;
             RETURN id;
         END $$;
         CREATE INDEX ON t (told(id)); SET ROLE ann",
    );
    change(&db, "INSERT INTO t SELECT generate_series(1, 500); RESET ROLE");
    let before = cluster.log().len();
    start(&db, "");
    wait_for_count(&db, "t", "analyze_count > 0");
    let log = &cluster.log()[before..];
    assert!(log.contains("runs as ann") && !log.contains("runs as postgres"), "{log}");
}
