//! What `tables`, `exclude` and `databases` choose together, and what is said of the rest.

use super::databases::{add_databases, is_clean};
use super::{bloated, last_job};
use crate::support::{Cluster, Session};

fn warnings(db: &Session) -> Vec<String> {
    db.notices().into_iter().map(|notice| notice.message).collect()
}

#[test]
fn an_empty_or_null_list_is_blamed_on_its_own_argument() {
    let (_cluster, db) = bloated(&[], &["a"]);
    for (arguments, blame) in [
        ("databases => '{}'", "databases is empty"),
        ("databases => '{}', tables => '{a}', exclude => '{b}'", "databases is empty"),
        ("databases => '{shpo}'", "\"shpo\" in databases"),
        ("tables => '{}'", "tables is empty"),
    ] {
        db.run(&format!("CALL vacuum_ext.maintain({arguments})"));
        let said = warnings(&db);
        assert!(said.len() == 1 && said[0].starts_with(blame), "{arguments}: {said:?}");
        assert!(last_job(&db).text("reason").contains(blame), "{arguments}");
    }
    for argument in ["databases", "tables", "exclude"] {
        let call = format!("CALL vacuum_ext.maintain({argument} => '{{a, NULL}}')");
        assert_eq!(db.refuses(&call, "22004").message, format!("{argument} cannot hold a NULL"));
    }
    assert_eq!(db.stored("a"), 1000);
    db.run("CALL vacuum_ext.maintain(exclude => '{}', databases => NULL)");
    assert_eq!((db.stored("a"), warnings(&db)), (500, vec![]));
}

#[test]
fn a_pattern_may_name_its_database() {
    let (cluster, db) = bloated(&[], &["t"]);
    let names = add_databases(&cluster, 4);
    let clean = || Vec::from_iter(names.iter().filter(|name| is_clean(&cluster, name)).cloned());
    let maintain = |arguments: &str| {
        db.run(&format!("CALL vacuum_ext.maintain({arguments})"));
        warnings(&db)
    };
    // The first part chooses among the job's databases, and adds none.
    let said = maintain("tables => '{d1.public.t}'");
    assert!(said.len() == 1 && said[0].starts_with("\"d1.public.t\" in tables"), "{said:?}");
    assert!(clean().is_empty());

    assert!(maintain("databases => '{*}', tables => '{D1.public.t}'").is_empty());
    assert_eq!(clean(), ["d1"]);
    let said = maintain(
        "databases => '{*}', tables => '{d?.*.t, nowhere.*.*}', exclude => '{d[34].*.*}', jobs => 2",
    );
    assert!(said.len() == 1 && said[0].starts_with("\"nowhere.*.*\" in tables"), "{said:?}");
    assert_eq!(last_job(&db).text("outcome"), "incomplete");
    assert_eq!((clean(), db.stored("t")), (vec!["d1".into(), "d2".into()], 1000));

    db.run("ALTER DATABASE d3 RENAME TO \"A.b\"");
    assert!(maintain("databases => '{*}', tables => ARRAY['\"A.b\".public.t']").is_empty());
    assert!(is_clean(&cluster, "A.b") && !is_clean(&cluster, "d4"));
    assert!(maintain("tables => '{postgres.public.t}'").is_empty());
    assert_eq!(db.stored("t"), 500);
}

#[test]
fn a_database_in_a_pattern_is_spelt_as_in_databases_whatever_its_encoding() {
    let cluster = Cluster::start();
    let db = cluster.connect();
    db.run("CREATE DATABASE bücher TEMPLATE template0 ENCODING latin1");
    let there = cluster.connect_to("bücher", "postgres");
    there.run("CREATE TABLE t AS SELECT 1; DELETE FROM t");
    db.run("CALL vacuum_ext.maintain(databases => '{bücher}', tables => '{bücher.*.t}', truncate => true)");
    assert_eq!(there.int("SELECT pg_relation_size('t')"), 0);
}

/// The role `ann` may use `databases`, and owns `t` in each.
fn janitor(cluster: &Cluster, databases: usize) -> Session {
    let db = cluster.connect();
    db.run("CREATE ROLE ann LOGIN; GRANT EXECUTE ON FUNCTION vacuum_ext.databases TO ann");
    for name in add_databases(cluster, databases) {
        cluster.connect_to(&name, "postgres").run("ALTER TABLE t OWNER TO ann");
    }
    cluster.connect_to("postgres", "ann")
}

#[test]
fn a_connection_limit_of_zero_keeps_a_role_out_and_one_that_is_reached_does_not() {
    let cluster = Cluster::start();
    let (db, ann) = (cluster.connect(), janitor(&cluster, 2));
    db.run("ALTER DATABASE d1 CONNECTION LIMIT 0; ALTER DATABASE d2 CONNECTION LIMIT 1");
    let _last_place = cluster.connect_to("d2", "ann");
    db.run("ALTER ROLE ann CONNECTION LIMIT 2");
    let call = |databases: &str| {
        format!("CALL vacuum_ext.maintain(tables => '{{t}}', databases => '{{{databases}}}')")
    };
    ann.run(&call("d*"));
    assert_eq!([is_clean(&cluster, "d1"), is_clean(&cluster, "d2")], [false, true]);
    assert_eq!(last_job(&ann).text("outcome"), "done");

    ann.run(&call("d*, d1"));
    let job = last_job(&ann);
    assert_eq!(job.text("outcome"), "incomplete");
    assert!(job.text("reason").contains("d1 has CONNECTION LIMIT 0"), "{job:?}");
    db.run(&format!("SET ROLE ann; {}; RESET ROLE", call("d1")));
    assert!(!is_clean(&cluster, "d1"));
    db.run(&call("d1"));
    assert!(is_clean(&cluster, "d1"));
}

#[test]
fn a_role_that_has_been_locked_out_reaches_no_other_database_and_is_told() {
    let cluster = Cluster::start();
    let (db, ann) = (cluster.connect(), janitor(&cluster, 1));
    db.run("CREATE TABLE t AS SELECT 1; ALTER TABLE t OWNER TO ann");
    let call = "CALL vacuum_ext.maintain(tables => '{t}', databases => '{*}')";
    for (lock_out, why) in [
        ("CONNECTION LIMIT 0", "role ann has CONNECTION LIMIT 0"),
        ("CONNECTION LIMIT -1 NOLOGIN", "not permitted to log in"),
    ] {
        db.run(&format!("ALTER ROLE ann {lock_out}"));
        ann.run(call);
        assert!(!is_clean(&cluster, "d1"), "{lock_out}");
        let job = last_job(&ann);
        assert_eq!(job.text("outcome"), "incomplete");
        assert!(job.text("reason").contains(why), "{job:?}");
    }
    // A group cannot log in either, and its members work as it all the same.
    db.run(&format!("SET ROLE ann; {call}"));
    assert!(is_clean(&cluster, "d1"));
}
