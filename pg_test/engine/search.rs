//! Finding dead entries without reading the whole B-tree.

use crate::support::{Cluster, Session, Twins};

/// Table `t`: 48,000 rows in the order of `n`. An index on `key` has some 1,500 leaves.
const EVENTS: &str = "
    CREATE FUNCTION key(n numeric) RETURNS text IMMUTABLE RETURN rpad(to_char(n, '000000.000'), 200);
    CREATE TABLE t (n int, tenant int, key text);
    INSERT INTO t SELECT i, abs(hashint4(i)) % 8, key(i) FROM generate_series(1, 48000) i";
const KEYS: &str = "CREATE INDEX keys ON t (key)";
const COMPLETE: &str = "'t', strategy => 'complete'";

fn start(script: &str) -> (Cluster, Session) {
    let cluster = Cluster::start();
    let db = cluster.connect();
    db.run(&format!("{EVENTS}; {script}; VACUUM t"));
    (cluster, db)
}

/// Leaves stubs, as the queries on a live table do.
fn purge(db: &Session, rows: &str) {
    db.run(&format!("DELETE FROM t WHERE {rows}; SELECT count(t) FROM t"));
}

fn assert_searched(reason: &str, index: &str) {
    assert!(reason.contains(&format!("the entries in public.{index} by a search")), "{reason}");
}

fn blocks_read(db: &Session) -> i64 {
    db.flush_statistics();
    db.int("SELECT sum(idx_blks_read) FROM pg_statio_user_indexes")
}

#[test]
fn a_purge_is_found_in_a_small_part_of_the_index_and_ends_as_under_core() {
    let several = "n BETWEEN 900 AND 1200 OR n BETWEEN 20000 AND 20400 OR n > 47700";
    for (index, rows, fraction) in [
        (KEYS, "n <= 1400", 10),
        ("CREATE INDEX keys ON t (key DESC)", several, 10),
        (
            "CREATE INDEX keys ON t (key(n / 3)) WITH (fillfactor = 30)",
            "n BETWEEN 30001 AND 31400",
            10,
        ),
        ("CREATE INDEX keys ON t (tenant, key)", "n <= 1400", 5),
        ("CREATE INDEX keys ON t (tenant, key)", "n BETWEEN 30001 AND 31400", 5),
    ] {
        let twins = Twins::new(&format!(
            "{EVENTS}; {index}; VACUUM t; DELETE FROM t WHERE {rows}; VACUUM (INDEX_CLEANUP off) t"
        ));
        let before = twins.both().map(blocks_read);
        twins.core.run("VACUUM (INDEX_CLEANUP on) t");
        let report = twins.ours.vacuum(&format!("{COMPLETE}, workers => 0"));
        assert_searched(report.text("reason"), "keys");
        let [core, ours] = twins.both().map(blocks_read);
        let (core, ours) = (core - before[0], ours - before[1]);
        assert!(ours * fraction < core, "{ours} pages against {core} for {index}");
        assert!((report.int("index_pages_read") - ours).abs() < 20, "{report:?} against {ours}");
        let pages = "SELECT (block, type) FROM oracle.btree_pages('keys') ORDER BY block";
        assert!(twins.ours.column(pages) == twins.core.column(pages), "{index}");
        assert_eq!(
            (twins.ours.entries("keys"), twins.ours.stubs("t")),
            (twins.core.entries("keys"), 0)
        );
        twins.ours.assert_sound("t");
    }
}

#[test]
fn a_toast_index_is_searched() {
    let cluster = Cluster::start();
    let db = cluster.connect();
    db.run(
        "CREATE TABLE t (n int, body text); ALTER TABLE t ALTER body SET STORAGE external;
         INSERT INTO t SELECT i, repeat('x', 20000) FROM generate_series(1, 1500) i;
         VACUUM t; DELETE FROM t WHERE n BETWEEN 700 AND 760",
    );
    // At its natural size the TOAST table would take a gigabyte.
    db.inject("search_all=on");
    let report = db.spawn_vacuum(COMPLETE).rows();
    assert!(report[1].text("reason").contains("_index by a search"), "{report:?}");
    assert!(report[1].int("index_pages_read") < 16, "{report:?}");
    db.assert_sound("t");
}

#[test]
fn a_count_that_falls_short_brings_the_full_pass() {
    // Row 7 has a key from the middle of the index, where no search looks for it.
    let stray = "TRUNCATE t; INSERT INTO t
        SELECT i, 0, key(CASE i WHEN 7 THEN 31111.5 ELSE i END) FROM generate_series(1, 48000) i";
    let liar = "CREATE FUNCTION liar(key text) RETURNS text IMMUTABLE LANGUAGE plpgsql AS
        $$ BEGIN RETURN concat(current_setting('lie.prefix', true), key); END $$;
        CREATE INDEX keys ON t (liar(key))";
    let removed_by_the_btree = "DELETE FROM t WHERE n BETWEEN 100 AND 120;
        SET enable_seqscan = off; SET enable_bitmapscan = off;
        SELECT sum(n) FROM t WHERE key < key(200); RESET enable_seqscan;
        INSERT INTO t SELECT 50000, 0, key(110 + i / 100.0) FROM generate_series(1, 40) i";
    let never_indexed = "DO $$ BEGIN INSERT INTO t VALUES (1, 0, key(1));
        EXCEPTION WHEN unique_violation THEN END $$";
    let unique = format!("CREATE UNIQUE INDEX ON t (n); {KEYS}");
    for (index, then) in [
        (format!("{stray}; {KEYS}"), "SELECT"),
        (format!("{stray}; {KEYS}"), removed_by_the_btree),
        (format!("{stray}; {unique}"), never_indexed),
        (liar.into(), "SET lie.prefix = ' 020000'; UPDATE t SET key = key(0) WHERE n = 7"),
    ] {
        let (_cluster, db) = start(&index);
        db.run(then);
        purge(&db, "n <= 1400");
        let report = db.vacuum(COMPLETE);
        assert_eq!((db.entries("keys"), db.stubs("t")), (db.stored("t"), 0), "entries are left");
        assert!(
            report.text("reason").contains("all of public.keys after a search fell short"),
            "{report:?}"
        );
        db.run("SET lie.prefix = ''");
        db.assert_sound("t");
    }
}

#[test]
fn a_partial_or_invalid_index_and_the_off_switch_leave_the_full_pass() {
    let (_cluster, db) = start(&format!("{KEYS} WHERE n <> 7"));
    db.inject("search_page=error");
    let invalid = "UPDATE pg_index SET indisvalid = false WHERE indexrelid = 'keys'::regclass";
    let scripts = [
        "SELECT".into(),
        format!("DROP INDEX keys; {KEYS}; {invalid}"),
        format!("DROP INDEX keys; {KEYS}; SET vacuum_ext.search_btrees = off"),
    ];
    for (round, script) in (1..).zip(scripts) {
        db.run(&script);
        purge(&db, &format!("n <= {round} * 1400"));
        assert!(db.vacuum(COMPLETE).int("index_pages_read") > 1300);
        assert_eq!(db.entries("keys"), db.stored("t"));
    }
}

#[test]
fn an_index_in_random_order_costs_little_more_and_is_tried_ever_less_often() {
    let (_cluster, db) = start("CREATE INDEX keys ON t (rpad(md5(key), 200))");
    let mut tries = Vec::new();
    for round in 1..=7 {
        purge(&db, &format!("n <= {round} * 1000"));
        let report = db.vacuum(COMPLETE);
        assert!(report.int("index_pages_read") * 100 <= db.pages("keys") * 102, "{report:?}");
        tries.push(report.text("reason").contains("fell short"));
    }
    assert_eq!(tries, [true, true, false, true, false, false, false]);
    db.assert_sound("t");
}

#[test]
fn an_index_only_scan_whose_entries_a_split_has_moved_holds_the_run() {
    let (cluster, db) = start(KEYS);
    let first = db.int(
        "SELECT min(n) FROM t WHERE ctid = ANY (ARRAY(
             SELECT heap_tid FROM oracle.btree_entries('keys') WHERE leaf = 900))",
    );
    purge(&db, &format!("n BETWEEN {first} + 4 AND {first} + 2000"));
    let cursor = db.open_cursor(&format!(
        "SELECT key FROM t WHERE key BETWEEN key({first}) AND key({first} + 2000) ORDER BY key"
    ));
    // The cursor's leaf keeps none of the dead entries, and is no neighbour of those that get them.
    db.run(&format!(
        "INSERT INTO t SELECT 0, 0, key({first} + i / 1000.0) FROM generate_series(1, 200) i"
    ));
    let (other, pause) = (cluster.connect(), db.pause_at("search_done"));
    let run = db.spawn_vacuum(&format!("{COMPLETE}, workers => 0"));
    pause.reached();
    pause.release();
    other.wait_until(&format!(
        "SELECT wait_event_type = 'BufferPin' OR state = 'idle' FROM pg_stat_activity WHERE pid = {}",
        db.pid
    ));
    assert_eq!(cursor.rows("FETCH ALL c").len(), 3, "the cursor returns deleted rows");
    cursor.run("COMMIT");
    assert_searched(run.row().text("reason"), "keys");
    db.assert_sound("t");
}

#[test]
fn entries_that_a_split_moves_under_the_search_are_not_left_behind() {
    let (cluster, db) = start(KEYS);
    purge(&db, "n <= 1400");
    // By then the leaf's parent has been read, and the search does not know the new leaves.
    let pause = db.pause_at("search_page@10");
    let run = db.spawn_vacuum(COMPLETE);
    pause.reached();
    let insert = "INSERT INTO t SELECT 0, 0, key(600 + i / 1000.0) FROM generate_series(1, 200) i";
    cluster.connect().run(insert);
    pause.release();
    let report = run.row();
    assert_eq!(db.entries("keys"), db.stored("t"), "entries are left");
    assert!(report.text("reason").contains("fell short"), "{report:?}");
    db.assert_sound("t");
}

#[test]
fn a_rolling_purge_keeps_the_index_as_small_as_core_does() {
    const BATCH: i64 = 1400;
    let (mut original, db) = start(KEYS);
    drop(db);
    original.stop();
    let (mut ours, mut core) = (original.twin(), original.twin());
    let mut searches = 0;
    for round in 1..=30 {
        let insert = |half: i64| {
            let last = 48000 + (round - 1) * BATCH + half * BATCH / 2;
            format!(
                "INSERT INTO t SELECT i, 0, key(i) FROM generate_series({last} - 699, {last}) i"
            )
        };
        let [db, twin] = [&ours, &core].map(Cluster::connect);
        for db in [&db, &twin] {
            db.run(&insert(1));
            purge(db, &format!("n <= {round} * {BATCH}"));
        }
        // The second half arrives during our run, and before core's, which can only help core less.
        let pause = db.pause_at("index");
        let run = db.spawn_vacuum("'t'");
        pause.reached();
        ours.connect().run(&insert(2));
        pause.release();
        searches += i32::from(run.row().text("reason").contains("by a search"));
        twin.run(&format!("{}; VACUUM t", insert(2)));
        let [our_pages, core_pages] = [&db, &twin].map(|db| db.pages("keys"));
        assert!(our_pages * 100 <= core_pages * 105, "{our_pages} against {core_pages} in {round}");
        if round == 8 {
            db.run("CHECKPOINT");
            twin.run("CHECKPOINT");
        }
        if round == 10 {
            db.flush_wal();
            twin.flush_wal();
            ours.crash();
            core.crash();
        }
    }
    println!("the search succeeded in {searches} of 30 rounds");
    assert!((25..30).contains(&searches), "{searches}");
    ours.connect().assert_sound("t");
}

#[test]
fn pages_that_core_deleted_are_recycled_by_a_full_pass() {
    let (_cluster, db) = start(KEYS);
    purge(&db, "n <= 1400");
    db.run("VACUUM t");
    db.burn_xids(2);
    let deleted =
        db.column("SELECT block FROM oracle.btree_pages('keys') WHERE type IN ('d', 'D')");
    purge(&db, "n <= 2800");
    db.vacuum(COMPLETE);
    let free = db.column("SELECT blkno FROM pg_freespace('keys') WHERE avail > 4096");
    assert_eq!(free, deleted, "deleted pages are not free");
    purge(&db, "n <= 4200");
    assert_searched(db.vacuum(COMPLETE).text("reason"), "keys");
}

#[test]
fn explain_auto_and_a_time_budget_count_on_the_search() {
    let (_cluster, db) = start(KEYS);
    purge(&db, "n <= 1400");
    let explain = "SELECT reason FROM vacuum_ext.explain('t') WHERE relation = 't'::regclass";
    assert!(db.text(explain).contains("it would search public.keys"), "{}", db.text(explain));
    db.vacuum("'t'");
    // Under 2% of the pages, which core leaves.
    purge(&db, "n <= 1800");
    assert!(db.text(explain).contains("and read about"), "{}", db.text(explain));
    assert!(
        db.vacuum_with_grounds("'t'")
            .text("grounds")
            .contains("a search finds their entries cheaply")
    );

    // A full pass is owed, as after a crash, but would sleep for longer than the budget.
    purge(&db, "n <= 1810");
    db.flush_statistics();
    db.run("SELECT pg_stat_reset(); SET vacuum_cost_page_dirty = 0");
    let throttle = "time_budget => '30s', cost_delay_ms => 30, cost_limit => 1";
    let report = db.vacuum(&format!("{COMPLETE}, {throttle}, truncate => false"));
    assert_eq!((report.text("outcome"), db.stubs("t")), ("done", 0));
    assert_searched(report.text("reason"), "keys");
}
