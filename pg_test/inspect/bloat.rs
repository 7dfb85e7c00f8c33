//! `bloat` against the sizes after `VACUUM FULL`.

use crate::jobs::shrink::{LABEL, NOISE, sizes};
use crate::support::{BLOATED, Cluster, HOT_CHAINS, Session};

/// Compares the estimates for `t`, before and after a vacuum, with a rewrite. Then it is fresh.
fn misses(db: &Session, case: &str, factor: f64, sample_pages: u32) -> Vec<String> {
    let estimate = || {
        db.rows(&format!(
            "SELECT {LABEL} AS label, needed_bytes / 8192 AS pages, wasted_percent, remedy
             FROM vacuum_ext.bloat('t', sample_pages => {sample_pages}, seed => 1)"
        ))
    };
    let dead = estimate();
    db.run("VACUUM t");
    let vacuumed = estimate();
    db.run("VACUUM FULL t");
    let (truth, fresh, mut misses) = (sizes(db, "t"), estimate(), Vec::new());
    for (when, rows) in [("dead", dead), ("vacuumed", vacuumed), ("fresh", fresh)] {
        assert_eq!(rows.len(), truth.len());
        for row in rows {
            let (label, pages) = (row.text("label"), row.int("pages"));
            let found = format!("{case}, {when}: {label} {pages} for {}", truth[label]);
            println!("{found}");
            let ratio = pages.max(1) as f64 / truth[label].max(1) as f64;
            let percent: f64 = row.text("wasted_percent").parse().unwrap();
            let is_wasteful = percent >= 5.0 || row.get("remedy").is_some();
            if ratio.max(1.0 / ratio) > factor || (when == "fresh" && is_wasteful) {
                misses.push(found);
            }
        }
    }
    db.run("DROP TABLE t");
    misses
}

#[test]
fn heaps_toast_and_btrees_are_within_a_tenth() {
    let cases = [
        (
            "narrow rows and duplicates",
            "CREATE TABLE t (id int PRIMARY KEY, few int, pairs int, tens int, odd numeric);
             CREATE INDEX ON t (few); CREATE INDEX ON t (pairs); CREATE INDEX ON t (tens);
             CREATE INDEX ON t (odd); CREATE INDEX ON t (few) INCLUDE (pairs);
             CREATE INDEX ON t (few) WITH (deduplicate_items = off);
             CREATE INDEX partial ON t (id) WHERE few < 3;
             INSERT INTO t SELECT i, i % 7, i / 2, i % 6000, i % 5 FROM generate_series(1, 60000) i;
             DELETE FROM t WHERE hashint4(id) % 10 NOT IN (0, 1, -1)",
        ),
        (
            "fillfactors, and the oldest rows deleted",
            "CREATE TABLE t (id bigint, k int, name text) WITH (fillfactor = 60);
             CREATE UNIQUE INDEX ON t (id) WITH (fillfactor = 100);
             CREATE INDEX ON t (k) WITH (fillfactor = 50); CREATE INDEX ON t (name, id);
             INSERT INTO t SELECT i, i / 3, left(noise(i, 4), i % 120) FROM generate_series(1, 30000) i;
             DELETE FROM t WHERE id < 12000",
        ),
        (
            "wide rows and keys",
            "CREATE TABLE t (id int, wide text, key text);
             ALTER TABLE t ALTER wide SET STORAGE plain; CREATE INDEX ON t (key);
             INSERT INTO t SELECT i, repeat('x', abs(hashint4(i)) % 5000), noise(i, 10 + i % 30)
             FROM generate_series(1, 3000) i;
             DELETE FROM t WHERE hashint4(-id) % 2 = 0",
        ),
        (
            "TOAST",
            "CREATE TABLE t (id int, body text);
             INSERT INTO t SELECT i, noise(i, 70 + i % 130) FROM generate_series(1, 2500) i;
             DELETE FROM t WHERE id % 3 = 0",
        ),
        (
            "dropped and added columns",
            "CREATE TABLE t (id int, gone text, big text, kept text);
             INSERT INTO t SELECT i, repeat('x', 200), CASE WHEN i % 20 = 0 THEN noise(i, 125) END,
                 CASE WHEN i % 40 = 1 THEN noise(i, 125) END FROM generate_series(1, 9000) i;
             ALTER TABLE t DROP gone, DROP big, ADD added text DEFAULT 'a default of some length'",
        ),
        ("HOT chains", HOT_CHAINS),
        ("no rows left", &format!("{BLOATED}; DELETE FROM t")),
    ];
    let cluster = Cluster::start();
    let db = cluster.connect();
    db.run(NOISE);
    let misses = cases.map(|(case, script)| {
        db.run(script);
        misses(&db, case, 1.1, 3000)
    });
    assert_eq!(misses.concat(), [""; 0]);
}

#[test]
fn gin_gist_and_hash_are_within_a_factor_of_two() {
    let cluster = Cluster::start();
    let db = cluster.connect();
    let misses = ["hashint4(id) % 5 <> 0", "id > 1500"].map(|deleted| {
        db.run(&format!(
            "CREATE TABLE t AS
             SELECT i AS id, i % 3 AS few, ARRAY[i % 4, 10 + i % 7] AS common, ARRAY[i, -i] AS rare,
                    ARRAY[i % 500] AS middling, point(hashint4(i), hashint4(-i)) AS place,
                    int4range(i, i + 9) AS span
             FROM generate_series(1, 30000) i;
             CREATE INDEX ON t USING gin (common); CREATE INDEX ON t USING gin (rare);
             CREATE INDEX ON t USING gin (middling);
             CREATE INDEX ON t USING gist (place); CREATE INDEX ON t USING gist (span);
             CREATE INDEX ON t USING hash (id); CREATE INDEX ON t USING hash (few);
             DELETE FROM t WHERE {deleted}"
        ));
        misses(&db, deleted, 2.0, 3000)
    });
    assert_eq!(misses.concat(), [""; 0]);
}

#[test]
fn what_cannot_be_known_is_null() {
    let cluster = Cluster::start();
    let db = cluster.connect();
    db.run(
        "CREATE TABLE t (id int, tags int[], place point);
         CREATE INDEX ON t USING brin (id); CREATE INDEX ON t USING spgist (place);
         CREATE INDEX ON t USING gin (tags);
         INSERT INTO t SELECT i % 9, ARRAY[i], point(i, i) FROM generate_series(1, 5000) i",
    );
    db.error("CREATE UNIQUE INDEX CONCURRENTLY ON t (id)");
    let unknown = "SELECT count(*) FROM vacuum_ext.bloat('t') WHERE kind = 'index' AND parent = 't'::regclass
        AND bytes = pg_relation_size(relation) AND num_nulls(needed_bytes, wasted_bytes, remedy) = 3";
    assert_eq!(db.int(unknown), 4);
}

#[test]
fn a_small_sample_is_enough_and_bounds_the_cost() {
    let cluster = Cluster::start();
    let db = cluster.connect();
    db.run(
        "CREATE TABLE t AS SELECT i AS id, md5(i::text) AS key, repeat('x', 200) AS pad
         FROM generate_series(1, 100000) i;
         CREATE INDEX ON t (key); DELETE FROM t WHERE hashint4(id) % 2 = 0",
    );
    let query = "SELECT * FROM vacuum_ext.bloat('t', sample_pages => 100)";
    db.run(query);
    // The samples of the heap and of the index, a row for each key, and a few catalog pages.
    let buffers = db.cost(query).int("buffers");
    assert!((200..=330).contains(&buffers) && db.pages("t") > 3000, "{buffers}");
    assert_eq!(misses(&db, "sampled", 1.1, 100), [""; 0]);
}

#[test]
fn each_remedy_works_as_pasted_and_then_is_gone() {
    let cluster = Cluster::start();
    let db = cluster.connect();
    db.run(
        r#"CREATE TABLE "it's \ 'odd" (id int PRIMARY KEY, span int4range, EXCLUDE USING gist (span WITH &&));
           CREATE INDEX ON "it's \ 'odd" (id DESC);
           INSERT INTO "it's \ 'odd" SELECT i, int4range(i, i + 1) FROM generate_series(1, 9000) i;
           DELETE FROM "it's \ 'odd" WHERE id > 1000"#,
    );
    let remedies =
        "SELECT remedy FROM vacuum_ext.bloat() WHERE remedy ~ 'public' ORDER BY kind DESC";
    let pasted = db.column(remedies);
    let kinds = [".run(", ".shrink(", "REINDEX INDEX CONCURRENTLY", "_span_excl\" /* locks"];
    assert!(pasted.len() == 4 && pasted[0].contains(kinds[0]), "{pasted:?}");
    assert!(
        kinds.iter().all(|kind| pasted.iter().any(|remedy| remedy.contains(kind))),
        "{pasted:?}"
    );
    pasted.iter().for_each(|remedy| _ = db.rows(remedy));
    assert_eq!(db.column(remedies), [""; 0]);
    let left = "SELECT relation FROM vacuum_ext.bloat()
                WHERE wasted_percent > 50 AND relation::text ~ 'odd'";
    assert_eq!(db.column(left), [""; 0]);
}

#[test]
fn it_changes_nothing_and_works_on_a_standby() {
    let cluster = Cluster::start();
    let db = cluster.connect();
    db.run(BLOATED);
    db.run("CREATE UNLOGGED TABLE unlogged (id int)");
    let (before, query) = (db.fingerprint("t"), "SELECT * FROM vacuum_ext.bloat('t')");
    let rows = db.rows(query);
    assert_eq!(db.fingerprint("t"), before);
    let wasted = rows.iter().map(|row| row.int("wasted_bytes"));
    assert!(wasted.rev().is_sorted() && rows[0].text("relation") == "t");
    let standby = cluster.standby(&[]);
    standby.catch_up(&cluster);
    assert_eq!(standby.connect().rows(query), rows);
    standby.connect().run("SELECT * FROM vacuum_ext.bloat()");
}

#[test]
fn it_keeps_to_rights_and_waits_for_no_lock_in_a_whole_database() {
    let cluster = Cluster::start();
    let db = cluster.connect();
    db.run(BLOATED);
    db.run("CREATE ROLE nobody LOGIN; CREATE ROLE monitor LOGIN IN ROLE pg_stat_scan_tables");
    let listed = "SELECT count(bytes) || ' of ' || count(*) FROM vacuum_ext.bloat()
                  WHERE relation = 't'::regclass";
    let nobody = cluster.connect_to("postgres", "nobody");
    nobody.refuses("SELECT vacuum_ext.bloat('t')", "42501");
    assert_eq!(nobody.text(listed), "0 of 0");
    assert_eq!(cluster.connect_to("postgres", "monitor").text(listed), "1 of 1");
    db.refuses("SELECT vacuum_ext.bloat('t_k')", "42809");
    db.refuses("SELECT vacuum_ext.bloat('t', sample_pages => 0)", "22023");
    let holder = db.another();
    holder.run("BEGIN; LOCK t");
    assert_eq!(db.text(listed), "0 of 1");
}

#[test]
fn advice_points_to_it_where_a_vacuum_will_not_help() {
    let cluster = Cluster::start();
    let db = cluster.connect();
    let reason =
        || db.text("SELECT reason FROM vacuum_ext.advise() WHERE relation = 't'::regclass");
    db.run(BLOATED);
    db.run("VACUUM t");
    assert!(!reason().contains("bloat"), "{}", reason());
    db.run("DELETE FROM t WHERE id % 10 <> 0; VACUUM t");
    assert!(reason().contains("free space, so see vacuum_ext.bloat"), "{}", reason());
    db.run("CREATE INDEX words ON t USING gin ((ARRAY[md5(id::text), md5((-id)::text)]))");
    db.run("INSERT INTO t SELECT i FROM generate_series(10000, 25000) i; VACUUM t");
    db.run("DELETE FROM t; VACUUM t");
    assert!(reason().contains("index public.words has"), "{}", reason());
}
