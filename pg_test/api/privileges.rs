//! Every SQL object at once, found in the catalog, so that a new one cannot be forgotten.

use crate::support::{BLOATED, Cluster, Message, Session};

/// Namesakes of the server's functions, operators, tables and types, and of ours, all of which
/// fail when they are used. A function also leaves a mark, in case its error is caught.
const DECOYS: &str = r#"
DO $do$
DECLARE
    original record;
    body text := 'BEGIN PERFORM pg_catalog.nextval(''decoy.calls''); RAISE ''decoy''; END';
BEGIN
    CREATE SCHEMA decoy;
    CREATE SEQUENCE decoy.calls;
    SET LOCAL check_function_bodies = off;
    FOR original IN
        SELECT oid, proname, pg_get_function_identity_arguments(oid) AS arguments,
               pg_get_function_result(oid) AS result
        FROM pg_proc
        WHERE pronamespace IN ('pg_catalog'::regnamespace, 'vacuum_ext'::regnamespace)
          AND prokind IN ('f', 'a') AND NOT EXISTS (
              SELECT FROM pg_type WHERE oid = ANY (prorettype || coalesce(proallargtypes, proargtypes::oid[]))
              AND typtype = 'p' AND typname !~ '^(any.+|record|void)$')
          AND 'void'::regtype <> ALL (proargtypes)
          AND oid NOT IN (SELECT aggfnoid FROM pg_aggregate WHERE aggkind <> 'n')
    LOOP
        EXECUTE format('CREATE FUNCTION decoy.%I(%s) RETURNS %s LANGUAGE plpgsql AS %L',
                       original.proname, original.arguments, original.result, body);
    END LOOP;
    FOR original IN
        SELECT oprname, proname, nullif(oprleft, 0)::regtype AS left_type, oprright::regtype AS right_type
        FROM pg_operator JOIN pg_proc ON pg_proc.oid = oprcode
        WHERE to_regprocedure(format('decoy.%I(%s)', proname, oidvectortypes(proargtypes))) IS NOT NULL
          AND proargtypes[pronargs - 1] = oprright AND (oprleft = 0 OR proargtypes[0] = oprleft)
    LOOP
        EXECUTE format('CREATE OPERATOR decoy.%s (FUNCTION = decoy.%I, %s RIGHTARG = %s)', original.oprname,
                       original.proname, 'LEFTARG = ' || original.left_type || ',', original.right_type);
    END LOOP;
    -- An empty table also hides the type of its name.
    FOR original IN
        SELECT array_agg(DISTINCT typname) AS names FROM pg_type
        WHERE typnamespace IN ('pg_catalog'::regnamespace, 'vacuum_ext'::regnamespace) AND typname !~ '^_'
    LOOP
        EXECUTE (SELECT string_agg(format('CREATE TEMP TABLE %I ()', name), ';') FROM unnest(original.names) name);
    END LOOP;
END $do$"#;

/// A statement for each view and routine that `PUBLIC` may use, and whether it names table `t`.
fn every_use(db: &Session) -> Vec<(String, bool)> {
    let rows = db.rows(
        "SELECT format('%s vacuum_ext.%I(%s)', CASE prokind WHEN 'p' THEN 'CALL' ELSE 'SELECT * FROM' END,
                       proname, CASE WHEN on_table THEN '''public.t'''
                                     WHEN proname = 'relation_name' THEN '1, 1259' END) AS sql, on_table
         FROM pg_proc, coalesce(proargtypes[0] = 'regclass'::regtype, false) on_table
         WHERE pronamespace = 'vacuum_ext'::regnamespace AND has_function_privilege('public', oid, 'EXECUTE')
         UNION ALL
         SELECT 'TABLE ' || oid::regclass, false FROM pg_class
         WHERE relnamespace = 'vacuum_ext'::regnamespace AND relkind = 'v'
         ORDER BY 1",
    );
    assert!(rows.len() >= 3);
    rows.iter().map(|row| (row.text("sql").into(), row.is("on_table"))).collect()
}

#[test]
fn nothing_on_the_callers_search_path_is_picked_up() {
    let cluster =
        Cluster::with(&["max_locks_per_transaction = 256", "min_parallel_table_scan_size = 0"]);
    let admin = cluster.connect();
    admin.run(&format!(
        "{BLOATED}; CREATE ROLE owner LOGIN; ALTER TABLE t OWNER TO owner;
         GRANT CREATE ON DATABASE postgres TO owner; SELECT pg_stat_force_next_flush();
         GRANT EXECUTE ON FUNCTION vacuum_ext.databases TO owner;
         SELECT vacuum_ext.start(); SELECT vacuum_ext.stop();
         SELECT pg_create_physical_replication_slot('slot', true)"
    ));
    let db = cluster.connect_to("postgres", "owner");
    db.try_run(DECOYS).unwrap();
    db.run("SET search_path = pg_temp, decoy, pg_catalog");
    for sql in ["SELECT 1 = 1", "SELECT now()", "SELECT max(1)"] {
        assert_eq!(db.error(sql).message, "decoy");
    }
    assert_eq!(db.error("SELECT relname FROM pg_class").code, "42703");
    assert_eq!(db.error("SELECT 'x'::text").code, "22P02");
    let calls = || admin.int("SELECT last_value FROM decoy.calls");
    let before = calls();

    // The second time there is history to read, and something that holds back cleanup.
    let mut blocker = None;
    for _ in 0..2 {
        for (sql, _) in every_use(&admin) {
            db.rows(&sql);
            // A shrink must say that the old snapshot has held it back.
            let is_owed = |n: &Message| sql.contains("shrink") && n.detail.contains("old snapshot");
            let mut warnings = db.notices();
            warnings.retain(|n| n.severity == "WARNING" && !(blocker.is_some() && is_owed(n)));
            assert!(warnings.is_empty(), "{sql}: {warnings:?}");
        }
        blocker.get_or_insert_with(|| admin.old_snapshot());
        admin.run("DELETE FROM t WHERE id % 3 = 1; SELECT pg_stat_force_next_flush()");
    }
    assert_eq!(calls(), before);
    assert_eq!(admin.int("SELECT count(error) FROM vacuum_ext.history"), 0);
    assert_eq!(admin.stored("t"), 6400);
}

#[test]
fn a_role_with_no_rights_changes_nothing_and_learns_nothing_of_a_table() {
    let cluster = Cluster::start();
    let admin = cluster.connect();
    admin.run(&format!(
        "{BLOATED}; CALL vacuum_ext.run('t'); DELETE FROM t WHERE id % 3 = 1; SELECT count(*) FROM t;
         ALTER TABLE t RENAME TO secret; CALL vacuum_ext.run('secret', last_block => 0);
         CREATE ROLE stranger LOGIN; SELECT pg_stat_force_next_flush()"
    ));
    let before = admin.fingerprint("secret");
    let db = cluster.connect_to("postgres", "stranger");
    for (sql, on_table) in every_use(&admin) {
        if on_table || sql.contains(".start(") || sql.contains(".resume(") {
            db.refuses(&sql.replace("public.t", "secret"), "42501");
        } else {
            let rows = format!("{:?}", db.rows(&sql));
            assert!(!rows.contains("secret"), "{sql}: {rows}");
        }
    }
    assert_eq!(admin.fingerprint("secret"), before);

    let open_to_all = admin.column(
        "SELECT oid::regclass::text FROM pg_class WHERE relnamespace = 'vacuum_ext'::regnamespace
         AND has_table_privilege('stranger', oid,
             CASE relkind WHEN 'v' THEN '' ELSE 'SELECT,' END || 'INSERT,UPDATE,DELETE,TRUNCATE,TRIGGER')
         UNION ALL
         SELECT proname FROM pg_proc WHERE pronamespace = 'vacuum_ext'::regnamespace AND prosecdef
         UNION ALL
         SELECT 'the schema' WHERE has_schema_privilege('stranger', 'vacuum_ext', 'CREATE')",
    );
    assert_eq!(open_to_all, [""; 0]);
}
