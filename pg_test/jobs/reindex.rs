//! The argument `reindex` of `maintain` and `start`. The oracle for a size is `REINDEX`.

use crate::support::{Cluster, MAJOR, Session};

const JOB: &str = "CALL vacuum_ext.maintain(tables => '{public.*}', reindex => true";

/// Nine in ten rows of each are deleted, all over.
fn thinned(settings: &[&str], tables: &[&str]) -> (Cluster, Session) {
    let cluster = Cluster::with(settings);
    let db = cluster.connect();
    for table in tables {
        db.run(&format!(
            "CREATE TABLE {table} AS SELECT generate_series(1, 70000) id; ALTER TABLE {table} ADD PRIMARY KEY (id);
             DELETE FROM {table} WHERE id % 10 > 0"
        ));
    }
    db.flush_statistics();
    (cluster, db)
}

fn invalid_indexes(db: &Session) -> i64 {
    db.int("SELECT count(*) FROM pg_index WHERE NOT indisvalid")
}

#[track_caller]
fn assert_rebuilt(db: &Session, table: &str) {
    let pages = db.pages(&format!("{table}_pkey"));
    db.assert_sound(table);
    db.run(&format!("REINDEX TABLE {table}"));
    assert_eq!((pages, invalid_indexes(db)), (db.pages(&format!("{table}_pkey")), 0));
}

fn outcome(db: &Session) -> String {
    db.text("SELECT outcome FROM vacuum_ext.job_history ORDER BY run_id DESC")
}

#[test]
fn only_on_request_a_job_rebuilds_what_is_over_half_waste_and_after_every_vacuum() {
    let (_cluster, db) = thinned(&[], &["quiet"]);
    let before = db.pages("quiet_pkey");
    db.run("CALL vacuum_ext.maintain()");
    assert_eq!(db.pages("quiet_pkey"), before);
    db.run(
        "CREATE TABLE full_enough AS SELECT generate_series(1, 200000) id;
         CREATE INDEX kept ON full_enough (id); DELETE FROM full_enough WHERE id % 3 = 0",
    );
    let file = db.file("kept");
    db.run(&format!("{JOB}, jobs => 2)"));
    let reasons = db.column(
        "SELECT reason FROM vacuum_ext.history WHERE run_id = (SELECT max(run_id) FROM vacuum_ext.history)
         ORDER BY relation",
    );
    assert_eq!((reasons.len(), &*reasons[1]), (2, "It rebuilt public.quiet_pkey."));
    assert_eq!((db.file("kept"), outcome(&db)), (file, "done".into()));
    let file = db.file("quiet_pkey");
    db.run(&format!("{JOB})"));
    assert_eq!(db.file("quiet_pkey"), file);
    assert_rebuilt(&db, "quiet");
}

#[test]
fn there_is_one_rebuild_at_a_time_and_what_a_crash_leaves_is_dropped() {
    let (mut cluster, db) = thinned(&[], &["a", "b"]);
    let pause = db.pause_at("shrink_swap");
    let job = db.spawn(&format!("{JOB}, jobs => 2)"));
    pause.reached();
    let other = db.another();
    other.run("SELECT pg_sleep(1)");
    assert_eq!((invalid_indexes(&other), other.stored("a") + other.stored("b")), (1, 14_000));
    other.flush_wal();
    cluster.crash();
    job.error();
    let db = cluster.connect();
    db.run(&format!("{JOB})"));
    ["a", "b"].iter().for_each(|table| assert_rebuilt(&db, table));
}

#[test]
fn behind_an_old_transaction_no_rebuild_begins_and_the_job_says_so() {
    let (_cluster, db) = thinned(&[], &["t"]);
    db.run("VACUUM ANALYZE t");
    let (file, _holder) = (db.file("t_pkey"), db.old_snapshot());
    db.inject("shrink_impatient=on");
    db.run(&format!("{JOB})"));
    assert_eq!(
        (db.file("t_pkey"), invalid_indexes(&db), outcome(&db)),
        (file, 0, "incomplete".into())
    );
    assert!(db.text("SELECT reason FROM vacuum_ext.job_history").contains("old transaction"));
}

#[test]
fn it_leaves_an_exclusion_constraint_and_a_table_that_the_role_may_only_vacuum() {
    let (cluster, db) = thinned(&[], &["t"]);
    db.run(
        "CREATE ROLE keeper LOGIN; ALTER DATABASE postgres OWNER TO keeper;
         CREATE TABLE x (id int, EXCLUDE (id WITH =)); ALTER TABLE x OWNER TO keeper;
         INSERT INTO x SELECT generate_series(1, 70000); DELETE FROM x WHERE id % 10 > 0",
    );
    let files = || ["t_pkey", "x_id_excl"].map(|index| db.file(index));
    let before = files();
    let keeper = cluster.connect_to("postgres", "keeper");
    keeper.run(&format!("{JOB})"));
    assert!(
        keeper.notices().iter().any(|it| it.message.starts_with("no index of public.t is rebuilt"))
    );
    assert_eq!((files(), db.stored("t"), outcome(&db)), (before, 7000, "done".into()));
}

#[test]
fn no_entry_is_made_under_another_search_path_than_the_servers_own_rebuild_has() {
    let (_cluster, db) = thinned(&[], &[]);
    db.run(
        "CREATE EXTENSION citext; CREATE TABLE t AS SELECT generate_series(1, 70000) id, 'Open'::citext AS state;
         CREATE FUNCTION is_open(state public.citext) RETURNS bool IMMUTABLE LANGUAGE plpgsql
             AS $$ BEGIN RETURN state = 'open'; END $$;
         CREATE INDEX i ON t (id, is_open(state)); DELETE FROM t WHERE id % 10 > 0",
    );
    let file = db.file("i");
    db.run(&format!("{JOB})"));
    let is_left =
        db.notices().iter().any(|notice| notice.message.contains("may depend on the search path"));
    assert_eq!((is_left, db.file("i") == file), (MAJOR < 17, MAJOR < 17));
    db.run(&format!("ALTER FUNCTION is_open SET search_path FROM CURRENT; {JOB})"));
    assert_ne!(db.file("i"), file);
}

#[test]
fn a_rebuild_that_fails_fails_the_job_and_leaves_nothing() {
    let (_cluster, db) = thinned(&[], &["t"]);
    db.inject("shrink_swap=error");
    db.error(&format!("{JOB})"));
    assert_eq!((db.stored("t"), invalid_indexes(&db), outcome(&db)), (7000, 0, "failed".into()));
    assert_eq!(db.int("SELECT count(*) FROM pg_locks WHERE classid = 'pg_extension'::regclass"), 0);
}

#[test]
fn a_job_gives_up_on_a_snapshot_that_begins_during_the_build_and_another_job_keeps_off() {
    let (_cluster, db) = thinned(&[], &["t"]);
    db.inject("shrink_impatient=on");
    let (file, pause, other) = (db.file("t_pkey"), db.pause_at("shrink_rebuild"), db.another());
    let job = db.spawn(&format!("{JOB})"));
    pause.reached();
    other.run(&format!("{JOB})"));
    assert!(
        other
            .text("SELECT reason FROM vacuum_ext.job_history ORDER BY run_id DESC")
            .contains("another job")
    );
    let _holder = other.old_snapshot();
    pause.release();
    job.rows();
    assert_eq!((db.file("t_pkey"), invalid_indexes(&db)), (file, 0));
}

#[test]
fn a_rebuild_cancels_no_autovacuum() {
    let settings = ["autovacuum_naptime = 1", "deadlock_timeout = 20ms"];
    let (cluster, db) = thinned(&settings, &["t"]);
    db.run(
        "VACUUM t; ALTER TABLE t SET (autovacuum_vacuum_cost_delay = 100, autovacuum_vacuum_cost_limit = 1);
         ALTER SYSTEM SET autovacuum = on; SELECT pg_reload_conf()",
    );
    db.wait_until("SELECT true FROM pg_stat_progress_analyze WHERE relid = 't'::regclass");
    db.run(&format!("{JOB}, and_analyze => false)"));
    assert!(
        db.text("SELECT reason FROM vacuum_ext.job_history").contains("rebuild is left undone")
    );
    assert!(!cluster.log().contains("canceling autovacuum"));
}

#[test]
fn the_launcher_rebuilds_only_on_request() {
    let (_cluster, db) = thinned(&["autovacuum_naptime = 1"], &["t"]);
    let before = db.pages("t_pkey");
    db.run("SELECT vacuum_ext.start(tables => '{t}')");
    db.wait_until("SELECT count(*) > 0 FROM vacuum_ext.history");
    db.run("SELECT pg_sleep(3)");
    assert_eq!(db.pages("t_pkey"), before);
    db.run("SELECT vacuum_ext.start(tables => '{t}', reindex => true)");
    db.wait_until(
        "SELECT count(*) = 1 FROM vacuum_ext.history WHERE reason = 'It rebuilt public.t_pkey.'",
    );
    db.run("SELECT vacuum_ext.stop()");
    assert_rebuilt(&db, "t");
}

#[test]
#[cfg_attr(not(has_vector), ignore = "this server has no pgvector")]
fn an_hnsw_index_is_rebuilt_instead_of_mended() {
    let (_cluster, db) = thinned(&[], &[]);
    db.run("CREATE EXTENSION vector");
    let buffers = [("mended", false), ("rebuilt", true)].map(|(table, reindex)| {
        db.run(&format!(
            "CREATE TABLE {table} (id int, v vector(32)); SELECT setseed(0.5);
             INSERT INTO {table} SELECT i, ARRAY(SELECT random() FROM generate_series(1, 32) WHERE i > 0)
             FROM generate_series(1, 4000) i;
             CREATE INDEX ON {table} USING hnsw (v vector_l2_ops); DELETE FROM {table} WHERE id % 10 = 0;
             CALL vacuum_ext.maintain(tables => '{{{table}}}', reindex => {reindex})"
        ));
        let nearest = format!("SELECT id FROM {table} ORDER BY v <-> (SELECT v FROM {table} WHERE id = 333) LIMIT 10");
        db.run("SET enable_seqscan = off");
        assert_eq!((db.stubs(table), db.stored(table), db.column(&nearest).len()), (0, 3600, 10));
        db.flush_statistics();
        db.int(&format!("SELECT idx_blks_hit + idx_blks_read FROM pg_statio_user_tables WHERE relname = '{table}'"))
    });
    assert!(buffers[1] * 10 < buffers[0], "{buffers:?}");
    assert!(db.is(
        "SELECT reason ~ 'it rebuilt' FROM vacuum_ext.history WHERE relid = 'rebuilt'::regclass"
    ));
}
