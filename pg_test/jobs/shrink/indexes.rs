//! What `shrink` does to a table's indexes.

use super::{
    LARGE_VALUES, SHRINK, SPARSE, assert_finishes, beside, remedy, sizes, start, warnings,
};
use crate::support::Session;

#[test]
fn index_expressions_mean_what_they_mean_in_a_reindex() {
    // Off the path, `upper` is the server's own, which takes `text`.
    let (_cluster, db) = start(
        &[],
        &[
            SPARSE,
            "CREATE FUNCTION upper(varchar) RETURNS text IMMUTABLE RETURN 'mine ' || $1;
             CREATE FUNCTION label(int) RETURNS text IMMUTABLE LANGUAGE plpgsql
                 AS $$ BEGIN RETURN upper($1::varchar); END $$;
             CREATE INDEX labels ON t (label(id));
             CREATE INDEX ranges ON t USING brin (label(id)) WITH (pages_per_range = 1);
             SELECT brin_desummarize_range('ranges', generate_series(0, 239))",
        ],
    );
    db.run("CALL vacuum_ext.shrink('t', reindex => false, keep_order => false)");
    assert!(db.pages("t") < 70);
    db.run("SET enable_seqscan = off; SET enable_bitmapscan = off");
    let entries = "SELECT count(*) FROM t WHERE label(id) >= 'mine'";
    let summaries =
        "SELECT DISTINCT value ~ 'mine' FROM brin_page_items(get_raw_page('ranges', 2), 'ranges')
                     WHERE NOT allnulls";
    let shrunk = [entries, summaries].map(|query| db.column(query));
    db.run("REINDEX TABLE t");
    assert_eq!(shrunk, [entries, summaries].map(|query| db.column(query)));
}

/// Only the TOAST table and its index are wasteful.
const SPARSE_TOAST: &str = "
    CREATE TABLE t (id int PRIMARY KEY, body text);
    INSERT INTO t SELECT i, noise(i, 70) FROM generate_series(1, 1500) i;
    UPDATE t SET body = NULL WHERE id <= 1450; VACUUM t";

#[test]
fn an_owner_rebuilds_the_toast_index_alone_and_gains_no_right() {
    let (cluster, db) =
        start(&[], &[SPARSE_TOAST, "CALL vacuum_ext.shrink('t', reindex => false)"]);
    db.run("CREATE ROLE owner LOGIN; ALTER TABLE t OWNER TO owner; REINDEX INDEX t_pkey");
    let (file, before) = (db.file("t_pkey"), sizes(&db, "t"));
    let owner = cluster.connect_to("postgres", "owner");
    // A cancel in the rebuild's first transaction, and in a later one.
    for (hindrance, sign) in [
        ("BEGIN; LOCK pg_index IN SHARE MODE", "relation"),
        ("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1", "virtualxid"),
    ] {
        let (other, pause) = (db.another(), db.another());
        pause.run("SELECT pg_advisory_lock(1)");
        owner.inject("shrink_rebuild=wait(1)");
        let run = owner.spawn(SHRINK);
        db.wait_until_blocked(&owner);
        other.run(hindrance);
        pause.run("SELECT pg_advisory_unlock(1)");
        db.wait_until(&format!(
            "SELECT true FROM pg_locks WHERE NOT granted AND locktype = '{sign}'"
        ));
        db.cancel(&owner);
        assert_eq!(run.error().code, "57014");
        other.run("COMMIT");
        assert_eq!(owner.text("SELECT current_user"), "owner");
    }
    owner.notices();
    owner.run(SHRINK);
    assert!(warnings(&owner).is_empty());
    assert_eq!(owner.text("SELECT current_user"), "owner");
    assert!(sizes(&db, "t")["t toast index"] * 2 < before["t toast index"]);
    assert_eq!(db.file("t_pkey"), file);
    assert_finishes(&db);
}

#[test]
fn a_rebuild_that_fails_is_recorded_and_the_connection_goes_on() {
    let (_cluster, db) = start(
        &[],
        &[
            SPARSE,
            "CREATE FUNCTION fragile(int) RETURNS int IMMUTABLE LANGUAGE plpgsql
                 AS $$ BEGIN RETURN $1 / coalesce(current_setting('test.divisor', true), '1')::int; END $$;
             CREATE INDEX ON t (fragile(id));
             CALL vacuum_ext.shrink('t', reindex => false); SET test.divisor = 0",
        ],
    );
    assert_eq!(db.error(SHRINK).code, "22012");
    let row = db.row("SELECT * FROM vacuum_ext.history WHERE parent IS NULL ORDER BY run_id DESC");
    assert_eq!((row.text("outcome"), row.text("error")), ("failed", "division by zero"));
    assert_eq!(db.int("SELECT count(*) FROM pg_index WHERE NOT indisvalid"), 0);
    db.run("SET test.divisor = 1");
    assert_finishes(&db);
}

#[test]
fn no_move_takes_a_pending_list_to_its_limit() {
    let (_cluster, db) = start(
        &[],
        &["CREATE SEQUENCE peak MINVALUE 0;
           CREATE FUNCTION watch(int) RETURNS bool IMMUTABLE LANGUAGE sql AS $$
               SELECT setval('public.peak', greatest(n_pending_pages, last_value)) < 0
               FROM public.gin_metapage_info(public.get_raw_page('public.tags', 0)), public.peak $$"],
    );
    for (values, limit) in [
        ("SELECT", "ALTER INDEX tags SET (gin_pending_list_limit = 64)"),
        (LARGE_VALUES, "SET gin_pending_list_limit = 64"),
    ] {
        db.run(&format!(
            "{SPARSE}; {values}; ALTER TABLE t ADD words int[];
             UPDATE t SET words = ARRAY(SELECT generate_series(id, id + 20)); DELETE FROM t WHERE id % 8 = 4;
             CREATE INDEX tags ON t USING gin (words); CREATE INDEX ON t (id) WHERE watch(id); {limit};
             ALTER SEQUENCE peak RESTART; CALL vacuum_ext.shrink('t', reindex => false)"
        ));
        // The server merges a list of more than 8 pages.
        let peak = db.int("SELECT last_value FROM peak");
        assert!((3..=5).contains(&peak), "{peak} pages with {limit}");
        assert_eq!(db.column("SELECT oracle.wrong_answers('t')"), [""; 0]);
        db.run("DROP TABLE t");
    }
}

#[test]
fn rows_that_move_for_their_values_alone_count_as_reordered() {
    let (_cluster, db) = start(
        &[],
        &["CREATE TABLE t (id int, pad text, body text);
           INSERT INTO t SELECT i, rpad('', 200), CASE WHEN i % 400 = 0 THEN noise(i, 900) END
           FROM generate_series(1, 8000) i;
           CREATE INDEX ranges ON t USING brin (id) WITH (pages_per_range = 4);
           DELETE FROM t WHERE id <= 4000 AND body IS NOT NULL"],
    );
    let (file, before) = (db.file("ranges"), sizes(&db, "t"));
    db.refuses(SHRINK, "55000");
    db.run("CALL vacuum_ext.shrink('t', keep_order => false)");
    assert!(sizes(&db, "t")["t toast"] * 3 < before["t toast"] * 2);
    let moved = "SELECT reason ~ 'rows moved: 0,' FROM vacuum_ext.history WHERE parent IS NULL AND outcome = 'done'";
    assert!(db.is(moved));
    assert_ne!(db.file("ranges"), file);
}

const DEFERRED: &str = "
    CREATE TABLE t (id int, place int, CONSTRAINT places UNIQUE (place) DEFERRABLE INITIALLY DEFERRED)
        WITH (fillfactor = 10);
    ALTER INDEX places SET (fillfactor = 10); INSERT INTO t SELECT i, i FROM generate_series(1, 3000) i;
    ALTER INDEX places RESET (fillfactor)";
const EXCHANGE: &str = "BEGIN; UPDATE t SET place = 3 - place WHERE id = 1;
                        UPDATE t SET place = 3 - place WHERE id = 2; COMMIT";

#[test]
fn a_deferred_constraint_stays_deferred_during_and_after_a_stopped_rebuild() {
    let (_cluster, db) = start(&[], &[DEFERRED]);
    let (reader, writer) = (db.another(), db.another());
    let advice = remedy(&db, "places");
    reader.run("BEGIN; SELECT count(*) FROM t");
    db.inject("shrink_impatient=on");
    let run = db.spawn("CALL vacuum_ext.shrink('t', time_budget => '1 hour')");
    writer.wait_until("SELECT phase ~ 'waiting for readers' FROM pg_stat_progress_create_index");
    writer.run(EXCHANGE);
    db.pass_deadline();
    run.rows();
    reader.run("COMMIT");
    writer.run(EXCHANGE);
    assert_eq!(writer.error("UPDATE t SET place = 1 WHERE id = 3").code, "23505");
    db.run(SHRINK);
    assert_eq!(db.int("SELECT count(*) FROM pg_index WHERE indrelid = 't'::regclass"), 1);
    assert!(advice.contains("shrink"), "{advice}");
}

#[test]
fn exactly_one_index_guards_a_key_while_it_is_rebuilt() {
    let (_cluster, db) = start(&[], &[DEFERRED]);
    let (writer, pause) = (db.another(), db.pause_at("shrink_swap"));
    let run = db.spawn(SHRINK);
    pause.reached();
    writer.run(EXCHANGE);
    assert_eq!(writer.error("UPDATE t SET place = 1 WHERE id = 3").code, "23505");
    // The check at its commit must still find the index that it began with.
    writer.run("BEGIN; UPDATE t SET place = 4 WHERE id = 3");
    pause.release();
    // It queues for only 50 ms, and then waits outside the queue.
    db.another().wait_until(&format!(
        "SELECT wait_event IN ('relation', 'Extension') FROM pg_stat_activity WHERE pid = {}",
        db.pid
    ));
    assert_eq!(writer.error("COMMIT").code, "23505");
    run.rows();
    assert!(warnings(&db).is_empty());
    assert_eq!(writer.error("UPDATE t SET place = 1 WHERE id = 3").code, "23505");
    db.assert_sound("t");
}

#[test]
fn upserts_never_fail_beside_a_rebuild() {
    let partitioned = "PARTITION BY RANGE (id); CREATE TABLE part PARTITION OF t DEFAULT";
    for (rest, index) in [(partitioned, "part_pkey"), ("", "t_pkey")] {
        let (_cluster, db) = start(
            &[],
            &[&format!(
                "CREATE TABLE t (id bigint PRIMARY KEY, n int) {rest};
                 INSERT INTO t SELECT -i, 0 FROM generate_series(1, 5000) i"
            )],
        );
        // Each millisecond has a new key, for which the writers race.
        let upsert = |db: &Session| {
            db.run(
                "DO $$ BEGIN FOR i IN 1..50 LOOP
                     INSERT INTO t VALUES (extract(epoch FROM clock_timestamp()) * 1000, 0)
                     ON CONFLICT (id) DO UPDATE SET n = t.n + 1; COMMIT;
                 END LOOP; END $$",
            );
        };
        beside(&db, &[&upsert, &upsert, &upsert], || {
            for _ in 0..10 {
                db.run(&format!(
                    "ALTER INDEX {index} SET (fillfactor = 10); REINDEX INDEX {index}"
                ));
                db.run(&format!("ALTER INDEX {index} RESET (fillfactor)"));
                let file = db.file(index);
                db.run(SHRINK);
                assert_ne!(db.file(index), file, "{:#?}", warnings(&db));
            }
        });
        db.assert_sound("t");
    }
}

#[test]
fn a_rebuilt_index_is_what_the_servers_own_rebuild_makes_of_it() {
    let script = format!(
        "{SPARSE}; CREATE TABLE child (id int REFERENCES t); ALTER TABLE t REPLICA IDENTITY USING INDEX t_pkey;
         CREATE UNIQUE INDEX odd ON t ((id + 1) DESC) INCLUDE (n) NULLS NOT DISTINCT WITH (fillfactor = 80) WHERE n = 0;
         ALTER INDEX odd ALTER 1 SET STATISTICS 7; COMMENT ON INDEX odd IS 'mine';
         ALTER TABLE t ADD UNIQUE (n, id) DEFERRABLE; INSERT INTO t SELECT -i, 0 FROM generate_series(1, 9000) i;
         DELETE FROM t WHERE id < 0"
    );
    let [ours, cores] = [SHRINK, "REINDEX TABLE CONCURRENTLY t"].map(|statement| {
        let (cluster, db) = start(&[], &[&script]);
        let files = ["t_pkey", "odd", "t_n_id_key"].map(|index| (index, db.file(index)));
        db.run(statement);
        assert!(files.iter().all(|(index, file)| db.file(index) != *file));
        let dump =
            cluster.tool("pg_dump").args(["--schema-only", "--table=t", "--table=child"]).output();
        let dump = String::from_utf8(dump.unwrap().stdout).unwrap();
        let flags =
            "SELECT to_jsonb(i) - 'indexrelid' FROM pg_index i WHERE indrelid = 't'::regclass
                     ORDER BY indexrelid::regclass::text";
        (
            Vec::from_iter(dump.lines().filter(|line| !line.starts_with('\\')).map(String::from)),
            db.column(flags),
        )
    });
    assert!(ours.0.len() > 20);
    assert_eq!(ours, cores);
}
