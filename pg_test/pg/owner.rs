//! Who may vacuum, and as whom index expressions run.

use std::collections::BTreeSet;

use crate::support::{BLOATED, Cluster, MAJOR};

#[test]
fn whoever_may_vacuum_with_core_may_with_us() {
    let cluster = Cluster::start();
    let db = cluster.connect();
    db.run(
        "CREATE ROLE owner LOGIN; CREATE ROLE member LOGIN IN ROLE owner;
         CREATE ROLE landlord LOGIN; ALTER DATABASE postgres OWNER TO landlord;
         CREATE TABLE t (body text); ALTER TABLE t OWNER TO owner",
    );
    let mut roles = vec!["owner", "member", "landlord"];
    if MAJOR >= 17 {
        db.run("CREATE ROLE maintainer LOGIN; GRANT MAINTAIN ON t TO maintainer");
        roles.push("maintainer");
    }
    for role in &roles {
        cluster.connect_to("postgres", role).vacuum("'t', workers => 1");
    }
    for heap in ["oid", "reltoastrelid"] {
        let count = db.class("t", &format!("pg_stat_get_vacuum_count({heap})"));
        assert_eq!(count, roles.len().to_string());
    }
    let landlord = cluster.connect_to("postgres", "landlord");
    landlord.refuses("SELECT vacuum_ext.vacuum('pg_authid')", "42501");
}

#[test]
fn the_right_is_checked_again_once_the_lock_is_ours() {
    let cluster = Cluster::start();
    let admin = cluster.connect();
    admin.run(&format!("{BLOATED}; CREATE ROLE owner LOGIN; ALTER TABLE t OWNER TO owner"));
    admin.run("BEGIN; ALTER TABLE t OWNER TO postgres");
    let former = cluster.connect_to("postgres", "owner");
    let run = former.spawn_vacuum("'t'");
    admin.wait_until_blocked(&former);
    admin.run("COMMIT");
    assert_eq!(run.error().code, "42501");
    assert_eq!(admin.stored("t"), 9600);
}

#[test]
fn index_expressions_run_as_the_owner_in_leader_and_workers() {
    let cluster = Cluster::with(&["min_parallel_index_scan_size = 0"]);
    let db = cluster.connect();
    db.run(
        "CREATE ROLE owner;
         CREATE FUNCTION witness(id int) RETURNS int IMMUTABLE PARALLEL SAFE
         LANGUAGE plpgsql AS $$ BEGIN
             RAISE NOTICE 'witness' USING DETAIL = current_user || ': ' || current_setting('search_path'),
                                          HINT = pg_backend_pid();
             RETURN id;
         END $$;
         CREATE TABLE t (id int, pad text) WITH (fillfactor = 10);
         ALTER TABLE t OWNER TO owner;
         CREATE INDEX ON t USING brin (witness(id)) WITH (pages_per_range = 1);
         CREATE INDEX ON t USING brin (witness(-id)) WITH (pages_per_range = 1);
         INSERT INTO t SELECT i, repeat('x', 800) FROM generate_series(1, 5) i;
         SET search_path = public",
    );
    db.notices();
    db.hold_both_at("index_cleanup", "'t', workers => 1").release().rows();

    let mut notices = db.notices();
    notices.retain(|notice| notice.message == "witness");

    for notice in &notices {
        assert_eq!(notice.detail, "owner: pg_catalog, pg_temp");
    }
    assert_eq!(notices.iter().map(|notice| &notice.hint).collect::<BTreeSet<_>>().len(), 2);
}

#[test]
fn index_expressions_are_restricted_and_their_settings_do_not_last() {
    let cluster = Cluster::start();
    let db = cluster.connect();
    db.run(
        "CREATE ROLE owner;
         CREATE FUNCTION meddle(id int) RETURNS int IMMUTABLE LANGUAGE plpgsql AS $$ BEGIN
             IF current_query() LIKE 'SELECT%' THEN
                 PERFORM set_config(current_setting('test.name'), 'postgres', false);
             END IF;
             RETURN id;
         END $$;
         CREATE TABLE t (id int);
         ALTER TABLE t OWNER TO owner;
         CREATE INDEX ON t USING brin (meddle(id)) WITH (pages_per_range = 1);
         INSERT INTO t SELECT generate_series(1, 1000);
         SET test.name = 'role'",
    );
    assert_eq!(db.spawn_vacuum("'t', workers => 0").error().code, "42501");
    db.run("SET test.name = 'search_path'");
    let after = "SELECT current_user || ': ' || current_setting('search_path')
                 FROM vacuum_ext.vacuum('t', workers => 0)";
    assert_eq!(db.text(after), "postgres: \"$user\", public");
}

#[test]
fn an_expression_that_is_not_parallel_safe_is_evaluated_after_the_workers_have_gone() {
    let cluster = Cluster::start();
    let db = cluster.connect();
    db.run(&format!(
        "{BLOATED};
         CREATE FUNCTION lenient(word text) RETURNS int IMMUTABLE LANGUAGE plpgsql AS $$ BEGIN
             RETURN word::int;
         EXCEPTION WHEN others THEN RETURN 0;
         END $$;
         CREATE INDEX t_brin ON t USING brin (lenient(pad)) WITH (pages_per_range = 1);
         INSERT INTO t SELECT -i, 0, repeat('x', 900) FROM generate_series(1, 2000) i"
    ));
    assert_eq!(db.vacuum("'t', workers => 1").int("workers"), 1);
    assert_eq!(db.int("SELECT brin_summarize_new_values('t_brin')"), 0);
    db.assert_sound("t");
}

#[test]
fn a_role_that_may_write_all_data_cannot_forge_state_or_history() {
    let cluster = Cluster::start();
    let db = cluster.connect();
    db.run(&format!("{BLOATED}; CREATE ROLE writer LOGIN IN ROLE pg_write_all_data"));
    db.vacuum("'t'");
    let writer = cluster.connect_to("postgres", "writer");
    for table in ["vacuum_ext.state_rows", "vacuum_ext.history_rows"] {
        assert_eq!(writer.error(&format!("INSERT INTO {table} VALUES (1, 1, 1)")).code, "42809");
        assert_eq!(writer.error(&format!("UPDATE {table} SET run_id = 7")).code, "42809");
    }
}
