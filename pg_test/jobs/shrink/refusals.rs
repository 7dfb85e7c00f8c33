//! What `shrink` refuses, and who may call it.

use super::{LARGE_VALUES, SHRINK, SPARSE, assert_finishes, excess, sizes, start, warnings};
use crate::support::MAJOR;

#[test]
fn what_is_unsafe_or_senseless_is_refused_with_a_hint() {
    let (cluster, db) = start(
        &[],
        &[
            SPARSE,
            "CREATE MATERIALIZED VIEW m AS SELECT 1; CREATE VIEW v AS SELECT 1; CREATE TEMP TABLE own ()",
        ],
    );
    let (toast, untouched) = (db.class("t", "reltoastrelid::regclass"), db.fingerprint("t"));
    for (arguments, code) in [
        ("'pg_class'", "0A000"),
        ("'pg_largeobject'", "0A000"),
        ("'m'", "0A000"),
        ("'own'", "0A000"),
        ("'v'", "42809"),
        ("'t_pkey'", "42809"),
        ("NULL", "22004"),
        ("0::oid", "42P01"),
        ("'t', workers => -1", "22023"),
        ("'t', time_budget => '0'", "22023"),
        ("'t', max_wal_rate => 'fast'", "22023"),
        ("'t', cost_mode => 'none'", "22023"),
    ] {
        db.refuses(&format!("CALL vacuum_ext.shrink({arguments})"), code);
    }
    assert!(
        db.refuses(&format!("CALL vacuum_ext.shrink('{toast}')"), "0A000")
            .hint
            .contains("public.t")
    );
    db.another().refuses(&format!("BEGIN; {SHRINK}"), "25001");
    db.run("SET default_transaction_read_only = on");
    db.refuses(SHRINK, "25006");
    assert_eq!(db.fingerprint("t"), untouched);
    cluster.standby(&[]).connect().refuses(SHRINK, "25006");
    if MAJOR < 17 {
        start(&["old_snapshot_threshold = 60"], &[SPARSE]).1.refuses(SHRINK, "55000");
    }
}

#[test]
fn an_invalid_unique_index_is_refused() {
    let (_cluster, db) = start(&[], &[SPARSE]);
    db.error("CREATE UNIQUE INDEX CONCURRENTLY failed ON t (n)");
    assert!(db.refuses(SHRINK, "55000").message.contains("public.failed"));
    assert_eq!(db.map_bits("t"), (0, 0), "the refusal came after a vacuum");
    db.run("DROP INDEX failed");
    assert_finishes(&db);
}

#[test]
fn the_owner_may_shrink_and_the_owner_of_the_database_may_not() {
    let (cluster, db) = start(&[], &[SPARSE, LARGE_VALUES]);
    db.run(
        r#"CREATE ROLE owner LOGIN; CREATE ROLE landlord LOGIN; ALTER TABLE t OWNER TO owner;
           ALTER DATABASE postgres OWNER TO landlord; ALTER INDEX t_pkey RENAME TO "it is ""odd""""#,
    );
    cluster.connect_to("postgres", "landlord").refuses(SHRINK, "42501");
    let owner = cluster.connect_to("postgres", "owner");
    owner.run("SET default_transaction_isolation = 'repeatable read'; SET search_path = ''");
    owner.run(
        "CALL vacuum_ext.shrink('public.t', NULL, yield_to_locks => NULL, cost_mode => ' Divided')",
    );
    assert!(warnings(&owner).is_empty());
    let shrunk = sizes(&db, "t");
    db.run("VACUUM FULL t");
    assert_eq!(excess(&shrunk, &sizes(&db, "t")), [""; 0]);
}

#[test]
fn it_works_inside_a_do_block() {
    let (_cluster, db) = start(&[], &[SPARSE]);
    db.run(&format!("DO $$ BEGIN FOR i IN 1..2 LOOP {SHRINK}; END LOOP; END $$"));
    let shrunk = sizes(&db, "t");
    db.run("VACUUM FULL t");
    assert_eq!(excess(&shrunk, &sizes(&db, "t")), [""; 0]);
}
