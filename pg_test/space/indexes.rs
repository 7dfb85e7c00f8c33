//! What `shrink` does to a table's indexes.

use super::{LARGE_VALUES, SHRINK, SPARSE, assert_finishes, sizes, start, warnings};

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
    db.run("CALL vacuum_ext.shrink('t', reindex => false)");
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
    db.run(SHRINK);
    assert!(sizes(&db, "t")["t toast"] * 3 < before["t toast"] * 2);
    assert!(db.is("SELECT reason ~ 'rows moved: 0,' FROM vacuum_ext.history WHERE parent IS NULL"));
    let warnings = warnings(&db);
    assert!(matches!(&warnings[..], [one] if one.message.contains("index public.ranges relies")));
    assert_ne!(db.file("ranges"), file);
}
