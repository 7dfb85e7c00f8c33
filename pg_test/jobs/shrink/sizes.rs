//! How small `shrink` makes a table, and how large the table is on the way.

use super::{
    DIGEST, LARGE_VALUES, SHRINK, SPARSE, assert_finishes, excess, sizes, start, unfinished,
    warnings,
};
use crate::support::HOT_CHAINS;

#[track_caller]
fn assert_like_rewritten_twins(cases: &[(&str, &str)]) {
    let (_cluster, db) = start(&[], &[]);
    let mut misses = Vec::new();
    for (case, script) in cases {
        db.run(&format!("{script}; VACUUM FULL t"));
        let (rewritten, rows) = (sizes(&db, "t"), db.text(DIGEST));
        db.run(&format!("DROP TABLE t; {script}"));
        let before = sizes(&db, "t");
        assert_ne!(excess(&before, &rewritten), [""; 0], "{case} has no waste");
        db.run(SHRINK);
        let after = sizes(&db, "t");
        println!("{case}: {before:?}\n  shrunk: {after:?}\n  rewritten: {rewritten:?}");
        let warnings = warnings(&db).into_iter().map(|warning| warning.detail);
        misses.extend(
            warnings.chain(excess(&after, &rewritten)).map(|miss| format!("{case}: {miss}")),
        );
        assert_eq!(db.text(DIGEST), rows, "{case}");
        db.assert_sound("t");
        db.run("DROP TABLE t");
    }
    assert_eq!(misses, [""; 0]);
}

#[test]
fn heaps_and_btrees_end_within_a_tenth_of_a_rewrite() {
    assert_like_rewritten_twins(&[
        (
            "narrow rows, deleted all over",
            "CREATE TABLE t (id int PRIMARY KEY, few int);
             CREATE INDEX ON t (few); CREATE INDEX ON t ((id * 2)) WHERE few < 3;
             INSERT INTO t SELECT i, i % 7 FROM generate_series(1, 30000) i;
             DELETE FROM t WHERE abs(hashint4(id)) % 10 < 7",
        ),
        (
            "no key, a fillfactor, and the oldest fifth deleted",
            "CREATE TABLE t (id int, name text) WITH (fillfactor = 60);
             INSERT INTO t SELECT i, repeat('x', i % 300) FROM generate_series(1, 9000) i;
             DELETE FROM t WHERE id <= 1800",
        ),
        (
            "rows of all widths",
            "CREATE TABLE t (id int, wide text); ALTER TABLE t ALTER wide SET STORAGE plain;
             INSERT INTO t SELECT i, repeat('x', abs(hashint4(i)) % 8000) FROM generate_series(1, 1500) i;
             DELETE FROM t WHERE hashint4(-id) % 2 = 0",
        ),
        (
            "partitions",
            "CREATE TABLE t (id int PRIMARY KEY, pad text) PARTITION BY RANGE (id);
             CREATE TABLE low PARTITION OF t FOR VALUES FROM (0) TO (5000);
             CREATE TABLE high PARTITION OF t DEFAULT PARTITION BY HASH (id);
             CREATE TABLE deep PARTITION OF high FOR VALUES WITH (MODULUS 1, REMAINDER 0);
             INSERT INTO t SELECT i, rpad(i::text, 200) FROM generate_series(1, 9000) i;
             DELETE FROM t WHERE id % 3 <> 0",
        ),
        ("HOT chains", &format!("{HOT_CHAINS}; DELETE FROM t WHERE id % 5 < 2")),
        ("an added column", &format!("{SPARSE}; ALTER TABLE t ADD added int DEFAULT 7")),
        ("unlogged", &SPARSE.replace("CREATE", "CREATE UNLOGGED")),
        ("no rows left", &format!("{SPARSE}; DELETE FROM t")),
    ]);
}

#[test]
fn toast_tables_end_within_a_tenth_of_a_rewrite() {
    assert_like_rewritten_twins(&[
        (
            "values of a few chunks",
            "CREATE TABLE t (id int, body text);
             INSERT INTO t SELECT i, noise(i, 70 + i % 130) FROM generate_series(1, 1200) i;
             DELETE FROM t WHERE id % 3 <> 0",
        ),
        (
            "two columns, one compressed, and the oldest rows deleted",
            "CREATE TABLE t (id int PRIMARY KEY, plain text, packed text);
             INSERT INTO t SELECT i, noise(i, 500), repeat(noise(-i, 10), 2000) FROM generate_series(1, 150) i;
             DELETE FROM t WHERE id <= 60",
        ),
        ("large values in a sparse table", &format!("{SPARSE}; {LARGE_VALUES}")),
    ]);
}

#[test]
fn every_kind_of_index_finds_the_moved_rows() {
    let (_cluster, db) = start(
        &[],
        &["CREATE TABLE t AS SELECT i AS id, ARRAY[i % 9] AS tags, point(i % 5, 0) AS place,
               (i % 11)::text AS word, int4range(i, i + 1) AS span, rpad('', 100) AS pad
           FROM generate_series(1, 4000) i;
           CREATE INDEX ON t USING gin (tags); CREATE INDEX ON t USING gist (place);
           CREATE INDEX ON t USING spgist (word); CREATE INDEX ON t USING hash (word);
           CREATE INDEX ON t USING brin (id) WITH (pages_per_range = 2);
           ALTER TABLE t ADD EXCLUDE USING gist (span WITH &&), ADD UNIQUE (pad, id) DEFERRABLE;
           DELETE FROM t WHERE id % 4 <> 0"],
    );
    let (pages, rows) = (db.pages("t"), db.text(DIGEST));
    db.run("CALL vacuum_ext.shrink('t', reindex => false, keep_order => false)");
    assert!(db.pages("t") * 3 < pages && db.text(DIGEST) == rows);
    assert_eq!(db.column("SELECT oracle.wrong_answers('t')"), [""; 0]);
    db.run(SHRINK);
    db.assert_sound("t");
}

#[test]
fn a_brin_index_is_rebuilt_once_rows_have_moved() {
    let (_cluster, db) = start(
        &[],
        &["CREATE TABLE t AS SELECT i AS id, rpad('', 200) AS pad FROM generate_series(1, 9000) i;
           CREATE INDEX ranges ON t USING brin (id) WITH (pages_per_range = 4);
           DELETE FROM t WHERE id <= 4000; SET enable_seqscan = off"],
    );
    db.run("CALL vacuum_ext.shrink('t', keep_order => false)");
    // Each range that has taken rows would otherwise span from its old keys to its new ones.
    let cost = db.cost("SELECT * FROM t WHERE id = 4500");
    assert!(cost.int("rows") == 1 && cost.int("buffers") < 30, "{cost:?}");
}

#[test]
fn a_heap_grows_by_one_batch_at_most() {
    // The server evaluates the predicate for each row that arrives on another page.
    let (_cluster, db) = start(
        &[],
        &[
            "CREATE TABLE t (id int, pad text, body text);
             INSERT INTO t SELECT i, rpad('', 900), noise(i, 70) FROM generate_series(1, 4000) i;
             UPDATE t SET body = NULL WHERE id <= 2000; VACUUM t; DELETE FROM t WHERE body IS NULL AND id > 200;
             CREATE SEQUENCE heap_peak; CREATE SEQUENCE toast_peak;
             CREATE FUNCTION watch(int) RETURNS bool IMMUTABLE LANGUAGE sql AS $$
                 SELECT setval('public.heap_peak', greatest(oracle.pages(oid), heap.last_value)) +
                        setval('public.toast_peak', greatest(oracle.pages(reltoastrelid), toast.last_value)) < 0
                 FROM pg_class, public.heap_peak heap, public.toast_peak toast WHERE oid = 'public.t'::regclass $$;
             VACUUM t; CREATE INDEX ON t (id) WHERE watch(id);
             ALTER SEQUENCE heap_peak RESTART; ALTER SEQUENCE toast_peak RESTART",
        ],
    );
    let before = sizes(&db, "t");
    db.run(SHRINK);
    let peak = |name| db.int(&format!("SELECT last_value FROM {name}_peak"));
    assert_eq!(peak("toast"), before["t toast"]);
    assert!((2..=before["t"] + 64).contains(&peak("heap")), "{} from {before:?}", peak("heap"));
    assert_finishes(&db);
}

#[test]
fn it_reports_what_it_freed_and_leaves_true_statistics() {
    let (_cluster, db) = start(&[], &[&SPARSE.replace("9600", "40000"), "VACUUM ANALYZE t"]);
    let total = || sizes(&db, "t").values().sum::<i64>() * 8;
    let (before, pages) = (total(), db.pages("t"));
    db.run("CREATE TEMP TABLE places AS SELECT id, ctid AS place FROM t");
    let remedy = db.text("SELECT remedy FROM vacuum_ext.bloat('t') LIMIT 1");
    assert_eq!(remedy, "CALL vacuum_ext.shrink('public.t')");
    db.run(&remedy);
    let moved = db.int("SELECT count(*) FROM t JOIN places USING (id) WHERE t.ctid <> place");
    let said = format!(
        "freed {} kB of {before} kB (rows moved: {moved}, indexes rebuilt: 1)",
        before - total()
    );
    assert_eq!(db.notices()[0].message, format!("vacuum_ext.shrink {said}"));
    let row = db.row("SELECT * FROM vacuum_ext.history WHERE relation = 'public.t'");
    assert_eq!((row.text("strategy"), row.text("outcome")), ("shrink", "done"));
    assert_eq!((row.int("pages"), row.int("pages_truncated")), (pages, pages - db.pages("t")));
    assert_eq!(db.int("SELECT count(remedy) FROM vacuum_ext.bloat('t')"), 0);

    let untouched = db.fingerprint("t");
    db.run(SHRINK);
    assert_eq!(db.fingerprint("t"), untouched);
    db.run("DELETE FROM t WHERE id % 12 <> 0; CALL vacuum_ext.shrink('t', reindex => false)");
    db.assert_estimated("SELECT * FROM t");
}

#[test]
fn room_that_the_free_space_map_has_lost_is_found() {
    let (mut cluster, db) = start(&[], &[SPARSE, "VACUUM FREEZE t"]);
    let map = cluster.data().join(db.file("t") + "_fsm");
    cluster.stop();
    std::fs::remove_file(map).unwrap();
    cluster.launch_with(&[]);
    assert_finishes(&cluster.connect());
}

#[test]
fn it_says_so_if_no_page_has_room_for_the_last_row() {
    let (_cluster, db) = start(
        &[],
        &[
            SPARSE,
            "ALTER TABLE t ALTER pad SET STORAGE plain; INSERT INTO t VALUES (0, 0, rpad('', 8000))",
        ],
    );
    let rows = db.text(DIGEST);
    db.run(SHRINK);
    assert!(unfinished(&db).contains("no earlier page has room"));
    assert_eq!(db.text(DIGEST), rows);
}

#[test]
fn a_value_that_is_larger_than_the_free_space_stays() {
    let (_cluster, db) = start(
        &[],
        &["CREATE TABLE t (id int, body text); ALTER TABLE t ALTER body SET STORAGE external;
           INSERT INTO t SELECT i, repeat('x', i * 500000) FROM generate_series(1, 2) i;
           DELETE FROM t WHERE id = 1"],
    );
    let (pages, rows) = (sizes(&db, "t")["t toast"], db.text(DIGEST));
    db.run(SHRINK);
    let why = unfinished(&db);
    assert!(why.contains("rows moved: 0,") && why.contains("no earlier page has room"), "{why}");
    assert_eq!((sizes(&db, "t")["t toast"], db.text(DIGEST)), (pages, rows));
}
