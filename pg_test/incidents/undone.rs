//! Work that core's next `VACUUM` would do, though no row is dead.

use super::{MAINTAIN, start, start_with};
use crate::support::{BLOATED, Cluster, Session, Twins};

/// 20,000 pages, which is five pages of the free space map. Every second row is deleted.
const HALF_EMPTY: &str = "
    CREATE TABLE t (id int, pad char(700)) WITH (autovacuum_enabled = off);
    ALTER TABLE t ALTER pad SET STORAGE plain;
    INSERT INTO t SELECT i, '' FROM generate_series(1, 220000) i;
    DELETE FROM t WHERE id % 2 = 0";
const REFILL: &str = "INSERT INTO t SELECT i, '' FROM generate_series(1, 110000) i";

#[test]
fn space_that_a_cancelled_run_freed_is_used_after_the_next() {
    let (_cluster, db) = start(HALF_EMPTY);
    db.cancel_at("scan_page@15000", "CALL vacuum_ext.run('t', workers => 0)");
    db.run(&format!("CALL vacuum_ext.run('t'); {REFILL}"));
    assert_eq!(db.pages("t"), 20_000);
}

/// Core's vacuum has marked the pages whose space it has hidden, so ours reads none of them.
#[test]
fn space_that_cores_cancelled_vacuum_freed_is_found_although_the_map_was_whole_before() {
    let (fill, delete) = HALF_EMPTY.rsplit_once(';').unwrap();
    let (_cluster, db) = start(fill);
    db.inject("trust_any_map=on");
    db.run(&format!("CALL vacuum_ext.run('t'); {delete} AND id < 110000"));
    let (other, pin) = (db.another(), db.open_cursor("SELECT * FROM t WHERE ctid = '(9990,1)'"));
    let vacuum = other.spawn("VACUUM (FREEZE) t");
    db.wait_until("SELECT true FROM pg_stat_activity WHERE wait_event_type = 'BufferPin'");
    db.cancel(&other);
    assert_eq!(vacuum.error().code, "57014");
    drop(pin);
    db.run("CALL vacuum_ext.run('t', truncate => false)");
    db.run("INSERT INTO t SELECT i, '' FROM generate_series(1, 54000) i");
    assert_eq!(db.pages("t"), 20_000);
}

#[test]
fn the_map_of_a_quiet_table_is_read_once_and_again_after_a_crash() {
    // With checksums, replay on some servers dirties no page of the map, and forgets what it evicts.
    let (mut cluster, db) = start_with(&["shared_buffers = 256MB"], HALF_EMPTY);
    let buffers = |db: &Session| {
        db.inject("trust_any_map=on");
        let so_far = || {
            db.flush_statistics();
            db.int("SELECT pg_stat_get_blocks_fetched('t'::regclass)")
        };
        let before = so_far();
        db.run("CALL vacuum_ext.run('t', truncate => false)");
        so_far() - before
    };
    buffers(&db);
    let quiet = buffers(&db);
    db.flush_wal();
    cluster.crash();
    let db = cluster.connect();
    // Its five pages and the two above them.
    assert!(buffers(&db) >= quiet + 7 && buffers(&db) == quiet, "{quiet}");
    db.run(REFILL);
    assert_eq!(db.pages("t"), 20_000);
}

#[test]
fn space_that_only_the_bottom_of_the_map_knows_makes_a_table_due() {
    let (primary, db) = start(HALF_EMPTY);
    let standby = primary.standby(&[]);
    db.run("VACUUM ANALYZE t");
    standby.catch_up(&primary);
    let db = standby.connect();
    db.run(&format!("SELECT pg_promote(); {MAINTAIN}"));
    assert_eq!(db.advice("t").text("strategy"), "none");
    db.run(REFILL);
    assert_eq!(db.pages("t"), 20_000);
}

#[test]
fn a_run_that_is_cancelled_at_its_very_end_is_made_again() {
    let (_cluster, db) = start(&format!("ANALYZE; {BLOATED}"));
    db.cancel_at("relstats", "CALL vacuum_ext.run('t')");
    db.run("CALL vacuum_ext.maintain(tables => '{t}', and_analyze => false)");
    assert_eq!(db.class("t", "(relpages, reltuples, relallvisible)"), "(240,6400,240)");
}

#[test]
fn a_truncation_that_a_reader_prevents_is_told_and_done_by_the_next_job() {
    let twins = Twins::new(&format!("{BLOATED}; DELETE FROM t WHERE id > 480"));
    twins.core.run("VACUUM t");
    let (db, reader) = (&twins.ours, twins.ours.another());
    reader.run("BEGIN; LOCK t IN ACCESS SHARE MODE");
    let holder = format!("backend {} holds AccessShareLock", reader.pid);
    db.run(MAINTAIN);
    assert!(db.last_of("t").text("reason").contains(&holder), "{:?}", db.last_of("t"));
    db.told("NOTICE", &["public.t", &holder]);
    db.run("CALL vacuum_ext.run('t', time_budget => '2 s')");
    db.told("NOTICE", &["did not truncate public.t", &holder]);
    reader.run("COMMIT");
    db.run(MAINTAIN);
    assert_eq!(db.pages("t"), twins.core.pages("t"));
    assert_eq!(db.advice("t").text("strategy"), "none");
    db.assert_estimated("TABLE t");
}

#[test]
fn a_pass_in_two_windows_truncates_all_of_the_tail() {
    let (_cluster, db) = start(&format!("{BLOATED}; DELETE FROM t WHERE id > 480"));
    db.inject("tiny_dead_set=on");
    db.run_late_at("scan_page@100", "CALL vacuum_ext.maintain('1 h', '{t}')");
    db.run(MAINTAIN);
    assert_eq!(db.pages("t"), 12);
}

#[test]
fn a_pending_list_is_flushed_behind_an_old_snapshot() {
    let (_cluster, db) = start(
        "CREATE EXTENSION pgstattuple; CREATE TABLE t (id int, tags int[]);
         CREATE INDEX words ON t USING gin (tags) WITH (gin_pending_list_limit = 65536)",
    );
    let _snapshot = db.old_snapshot();
    db.run(
        "INSERT INTO t SELECT i, ARRAY[i, i % 9] FROM generate_series(1, 60000) i;
         DELETE FROM t WHERE id % 3 = 0",
    );
    let pending = "SELECT pending_pages FROM pgstatginindex('words')";
    assert!(db.int(pending) > 200);
    db.run(MAINTAIN);
    assert_eq!(db.int(pending), 0);
    db.run(MAINTAIN);
    assert_eq!(db.last_of("t").text("outcome"), "blocked");
}

const UNSUMMARIZED: &str = "
    CREATE TABLE t (id int, pad char(200));
    CREATE FUNCTION gate(id int) RETURNS int IMMUTABLE PARALLEL SAFE LANGUAGE plpgsql AS $$ BEGIN
        IF id = 5000 AND current_setting('test.slow', true) = 'on' THEN PERFORM pg_sleep(600); END IF;
        RETURN id; END $$;
    CREATE INDEX ranges ON t USING brin (gate(id)) WITH (pages_per_range = 8);
    SET enable_seqscan = off;
    INSERT INTO t SELECT i, '' FROM generate_series(1, 34 * 8 * 100) i";
const LOOK_UP: &str = "SELECT * FROM t WHERE gate(id) = 20000";

/// One range of the heap, and a few pages of the index. The first look-up also reads catalogs.
#[track_caller]
fn assert_summarized(db: &Session) {
    let [_, cost] = [LOOK_UP; 2].map(|query| db.cost(query));
    assert!(cost.int("rows") == 1 && cost.int("buffers") < 20, "{cost:?}");
}

fn wait_until_summarizing(db: &Session) {
    db.another().wait_until("SELECT true FROM pg_stat_activity WHERE wait_event = 'PgSleep'");
}

#[test]
fn ranges_are_summarized_behind_an_old_snapshot() {
    let cluster = Cluster::start();
    let db = cluster.connect();
    let _snapshot = db.old_snapshot();
    db.run(&format!("{UNSUMMARIZED}; {MAINTAIN}"));
    assert_summarized(&db);
}

#[test]
fn a_stop_inside_a_summary_leaves_an_index_that_core_can_finish() {
    let (_cluster, db) = start(&format!("{UNSUMMARIZED}; SET test.slow = on"));
    let run = db.spawn_vacuum("'t', time_budget => '1 h'");
    wait_until_summarizing(&db);
    db.pass_deadline();
    assert_eq!(run.row().text("outcome"), "out_of_time");
    db.run("RESET test.slow; VACUUM t");
    assert_summarized(&db);
}

#[test]
fn a_summary_that_was_cancelled_is_made_anew_whoever_began_it() {
    for statement in ["VACUUM t", "CALL vacuum_ext.run('t')"] {
        let (_cluster, db) = start(&format!("{UNSUMMARIZED}; SET test.slow = on"));
        let run = db.spawn(statement);
        wait_until_summarizing(&db);
        db.another().cancel(&db);
        run.error();
        db.run("RESET test.slow; VACUUM ANALYZE t");
        assert!(db.cost(LOOK_UP).int("buffers") > 400, "core leaves the placeholder");
        db.run(MAINTAIN);
        assert_summarized(&db);
    }
}

/// A quiet night lies between a purge and the next load. Only a second vacuum makes the pages that
/// the first has deleted reusable.
#[test]
fn index_pages_are_reusable_after_a_stop_and_a_quiet_night_in_every_method() {
    let twins = Twins::new(
        "CREATE EXTENSION bloom; CREATE TABLE t (id int, tags int[], span int4range);
         CREATE INDEX btree ON t (id); CREATE INDEX hash ON t USING hash (id);
         CREATE INDEX gin ON t USING gin (tags); CREATE INDEX gist ON t USING gist (span);
         CREATE INDEX spgist ON t USING spgist (span); CREATE INDEX bloom ON t USING bloom (id);
         CREATE PROCEDURE fill(first int) LANGUAGE sql AS $$
             INSERT INTO t SELECT i, ARRAY[i % 2], int4range(i, i + 1)
             FROM generate_series(first, first + 39999) i $$;
         CALL fill(0); VACUUM ANALYZE t; DELETE FROM t WHERE id < 39000",
    );
    twins.ours.run_late_at("index_cleanup@2", "CALL vacuum_ext.maintain('1 h', '{t}')");
    for (db, night) in [(&twins.core, "VACUUM ANALYZE t"), (&twins.ours, MAINTAIN)] {
        for _ in 0..2 {
            db.burn_xids(5);
            db.run(night);
        }
        db.run("CALL fill(40000)");
    }
    for index in ["btree", "hash", "gin", "gist", "spgist", "bloom"] {
        let [core, ours] = twins.both().map(|db| db.pages(index));
        assert!(ours * 10 <= core * 11 + 20, "{index} has {ours} pages, and core's {core}");
    }
}

#[test]
fn gist_pages_that_another_vacuum_has_deleted_are_made_reusable_once() {
    let (_cluster, db) = start_with(
        &[],
        "CREATE TABLE t (id int); CREATE INDEX gist ON t USING gist (int4range(id, id + 1));
         INSERT INTO t SELECT generate_series(1, 40000); DELETE FROM t WHERE id < 20000;
         SELECT pg_stat_force_next_flush(); VACUUM ANALYZE t",
    );
    let free = || db.int("SELECT count(*) FROM pg_freespace('gist') WHERE avail > 0");
    assert_eq!(free(), 0);
    db.burn_xids(5);
    db.run(MAINTAIN);
    assert!(free() * 3 > db.pages("gist"));
    assert_eq!(db.advice("t").text("strategy"), "none");
}

#[test]
fn a_tables_own_freeze_ages_are_kept_to_and_its_vacuum_thresholds_are_not() {
    let (_cluster, db) = start_with(
        &["full_page_writes = off"],
        "CREATE TABLE t (body text) WITH (autovacuum_freeze_max_age = 100000);
         CREATE TABLE early (body text) WITH (autovacuum_freeze_table_age = 9000,
             autovacuum_freeze_min_age = 0, autovacuum_vacuum_threshold = 1000000);
         CREATE TABLE plain (body text); ALTER TABLE t ALTER body SET STORAGE external;
         INSERT INTO t VALUES (repeat('x', 9000)); INSERT INTO early VALUES (''), ('gone');
         INSERT INTO plain VALUES (''); VACUUM ANALYZE",
    );
    let toast = db.class("t", "reltoastrelid::regclass");
    let tables = ["t", &toast, "early", "plain"];
    let urgency = |table| db.advice(table).text("urgency").parse::<f64>().unwrap();
    db.burn_xids(10_000);
    assert_eq!(tables.map(|table| urgency(table) > 1.0), [false, false, true, false]);
    db.burn_xids(87_000);
    assert_eq!(tables.map(|table| urgency(table) > 1.0), [true, true, true, false]);
    db.run("DELETE FROM early WHERE body = 'gone'; CALL vacuum_ext.maintain()");
    let is_young = |table| db.class(table, "age(relfrozenxid) < 30000") == "t";
    assert_eq!(tables.map(is_young), [true, true, true, false]);
    assert_eq!(db.stored("early"), 1);
}
