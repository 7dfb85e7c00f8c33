//! One B-tree scanned by several participants, while writers split its pages.

use crate::support::{Cluster, Comparison, Session};

const SPLIT_ALL: &str = "min_parallel_index_scan_size = 0";

/// Index `keys`: some 220 full leaves in key order, each key a posting list of three rows.
const WIDE_KEYS: &str = "
    CREATE FUNCTION key(n numeric) RETURNS text RETURN rpad(to_char(n, '00000.000'), 400);
    CREATE TABLE t (key text, n int);
    INSERT INTO t SELECT key(i / 3), i FROM generate_series(0, 11999) i;
    CREATE INDEX keys ON t (key) WITH (fillfactor = 100);
    SET enable_indexscan = off; SET enable_bitmapscan = off";

/// Takes one, two or three rows from most posting lists.
const THIN_OUT: &str = "DELETE FROM t WHERE n % 12 IN (0, 3, 4, 6, 7, 8)";

/// The leaf at which a participant is held. It begins a range whatever their size.
const HELD_LEAF: i64 = 128;

fn start(script: &str) -> (Cluster, Session) {
    let cluster = Cluster::with(&[SPLIT_ALL]);
    let db = cluster.connect();
    db.run(&format!("{WIDE_KEYS}; {script}"));
    (cluster, db)
}

fn deleted_pages(db: &Session) -> Vec<String> {
    db.column("SELECT block FROM oracle.btree_pages('keys') WHERE type IN ('d', 'D')")
}

/// Inserts so many rows before the first key of a leaf that it splits again and again.
fn split_leaf(db: &Session, leaf: i64) {
    db.run(&format!(
        "INSERT INTO t SELECT key(first + i / 1000.0), -1 FROM generate_series(1, 60) i,
         (SELECT min(n) / 3 FROM t WHERE ctid = ANY (ARRAY(
              SELECT heap_tid FROM oracle.btree_entries('keys') WHERE leaf = {leaf}))) f (first)"
    ));
}

/// Frees the leaves of the rows in `freed`, holds one participant at a leaf until the other has
/// nothing left, and splits that leaf. Returns the damage, and where dead entries were moved.
/// The leader owns the index, and `holder` is the one that is held.
fn split_behind_the_scan(freed: &str, holder: &str) -> (Vec<String>, Vec<i64>) {
    let (cluster, db) = start(&format!("DELETE FROM t WHERE {freed}; VACUUM t"));
    db.burn_xids(2);
    db.run(&format!("VACUUM t; {THIN_OUT}"));
    let (free, size) = (deleted_pages(&db), db.pages("keys"));
    let writer = cluster.connect();
    let (worker, leader) = (db.pause_at("worker_start"), db.pause_at("leader/btree_page@1"));
    let leaf = db.pause_at(&format!("{holder}/btree_page@{HELD_LEAF}"));
    let run = db.spawn_vacuum("'t', workers => 1, strategy => 'complete'");
    leader.reached();
    let (first, second) = if holder == "leader" { (leader, worker) } else { (worker, leader) };
    first.release();
    leaf.reached();
    second.release();
    writer.wait_until_idle(&db);
    split_leaf(&writer, HELD_LEAF);
    let moved = writer.rows(
        "SELECT DISTINCT leaf FROM oracle.btree_entries('keys')
         JOIN oracle.items('t') ON heap_tid = format('(%s,%s)', block, lp)::tid WHERE lp_flags = 3",
    );
    let moved = moved.iter().map(|row| row.int("leaf"));
    let moved = moved.filter(|leaf| free.contains(&leaf.to_string()) || *leaf >= size).collect();
    leaf.release();
    run.rows();
    assert_eq!(db.stubs("t"), 0);
    (db.damage("t"), moved)
}

const HOLDERS: [&str; 2] = ["leader", "worker"];
const LOW_LEAVES: &str = "n < 1500";
const HIGH_LEAVES: &str = "n BETWEEN 10500 AND 11900";

#[test]
fn entries_that_a_split_moves_to_a_lower_finished_range_are_found() {
    for holder in HOLDERS {
        let (damage, moved) = split_behind_the_scan(LOW_LEAVES, holder);
        assert!(moved.iter().any(|&leaf| leaf < 32), "{moved:?}");
        assert_eq!(damage, [""; 0]);
    }
}

#[test]
fn entries_that_a_split_moves_to_a_higher_finished_range_are_found() {
    for holder in HOLDERS {
        let (damage, moved) = split_behind_the_scan(HIGH_LEAVES, holder);
        assert!(moved.iter().any(|leaf| (192..230).contains(leaf)), "{moved:?}");
        assert_eq!(damage, [""; 0]);
    }
}

#[test]
fn entries_that_a_split_moves_past_the_old_end_are_found() {
    // Reading the new blocks must be enough, so this passes with `planted/no_revisit.patch` too.
    for holder in HOLDERS {
        let (damage, moved) = split_behind_the_scan("false", holder);
        assert!(!moved.is_empty());
        assert_eq!(damage, [""; 0]);
    }
}

#[test]
fn posting_lists_and_page_deletion_end_as_with_core() {
    let comparison = Comparison { prelude: &format!("SET {SPLIT_ALL}"), ..Comparison::COMPLETE };
    let emptied = "DELETE FROM t WHERE n < 300 OR n BETWEEN 3000 AND 7000 OR n > 11500";
    comparison.after(&[WIDE_KEYS, THIN_OUT, emptied], |db, _| {
        assert!(deleted_pages(db).len() > 80);
        assert!(db.is("SELECT bool_or(in_posting_list) FROM oracle.btree_entries('keys')"));
        assert_eq!(db.entries("keys"), db.stored("t"));
    });
}

#[test]
fn deleted_pages_are_reused_after_the_next_run() {
    let (_cluster, db) = start("DELETE FROM t WHERE n < 6000");
    db.vacuum("'t', workers => 2");
    db.burn_xids(2);
    db.run(THIN_OUT);
    let (deleted, size) = (deleted_pages(&db), db.pages("keys"));
    db.vacuum("'t', workers => 2, strategy => 'complete'");
    assert_eq!(db.column("SELECT blkno FROM pg_freespace('keys') WHERE avail > 0"), deleted);
    db.run("INSERT INTO t SELECT key(i), i FROM generate_series(1, 1000) i");
    assert_eq!(db.pages("keys"), size);
    db.assert_sound("t");
}

#[test]
fn an_emptied_leaf_that_gets_rows_again_is_not_deleted() {
    let (cluster, db) = start("DELETE FROM t WHERE n BETWEEN 3000 AND 6000");
    let pause = db.pause_at("btree_finish");
    let run = db.spawn_vacuum("'t', workers => 2");
    pause.reached();
    cluster.connect().run(
        "INSERT INTO t VALUES (key(1200), -1);
         INSERT INTO t SELECT key(1500 + i / 1000.0), -1 FROM generate_series(1, 100) i",
    );
    pause.release();
    run.rows();
    assert_eq!(db.entries("keys"), 8999 + 101);
    assert!(deleted_pages(&db).len() > 40);
    db.assert_sound("t");
}

#[test]
fn a_pinned_leaf_holds_the_run_even_with_nothing_to_delete_there() {
    let (cluster, db) = start("DELETE FROM t WHERE n > 6000 AND n % 2 = 0");
    let cursor = db.open_cursor("SELECT key FROM t ORDER BY key");
    let run = db.spawn_vacuum("'t', workers => 1");
    let other = cluster.connect();
    other.wait_until("SELECT true FROM pg_stat_activity WHERE wait_event_type = 'BufferPin'");
    assert_eq!(other.stubs("t"), 2999);
    cursor.run("COMMIT");
    run.rows();
    assert_eq!(db.stubs("t"), 0);
}

#[test]
fn a_failed_scan_does_not_block_the_next_vacuum_of_the_index() {
    let (cluster, db) = start("");
    let failures = ["btree_page@100=error", "btree_finish=error", "btree_finish=exit"];
    for (remainder, failure) in failures.into_iter().enumerate() {
        db.run(&format!("DELETE FROM t WHERE n % 4 = {remainder}"));
        // It stays connected: the end of its process would hide a slot that an error had leaked.
        let victim = cluster.connect();
        victim.inject(failure);
        victim.spawn_vacuum("'t', workers => 0, strategy => 'complete'").error();
        db.run("VACUUM t");
        assert_eq!((db.entries("keys"), db.stubs("t")), (db.stored("t"), 0));
    }
}

#[test]
fn small_indexes_and_the_off_switch_leave_the_scan_to_the_access_method() {
    let (_cluster, db) = start("SET vacuum_ext.inject = 'btree_page=error'");
    for (setting, remainder) in
        [("vacuum_ext.split_btrees = off", 0), ("min_parallel_index_scan_size = '1GB'", 1)]
    {
        db.run(&format!("DELETE FROM t WHERE n % 3 = {remainder}"));
        db.run("SET vacuum_ext.split_btrees = on");
        db.run(&format!("SET {setting}"));
        db.vacuum("'t', workers => 1, strategy => 'complete'");
        assert_eq!(db.entries("keys"), db.stored("t"));
    }
    assert_eq!(db.stored("t"), 4000);
}

#[test]
fn a_page_deletion_that_a_crash_cut_in_half_is_finished() {
    let (primary, db) = start("CREATE EXTENSION pg_walinspect; DELETE FROM t WHERE n < 6000");
    // Recovery is to end between the two records of the first deletion.
    db.run("SELECT pg_create_physical_replication_slot('keep', true)");
    let mut survivor = primary.standby(&[]);
    survivor.stop();
    let before = db.flush_wal();
    db.vacuum("'t', workers => 0, truncate => false");
    let half = db.text(&format!(
        "SELECT min(start_lsn) FROM pg_get_wal_records_info('{before}', '{}')
         WHERE record_type = 'MARK_PAGE_HALFDEAD'",
        db.flush_wal()
    ));
    let target = format!("recovery_target_lsn = '{half}'");
    survivor.launch_with(&[&target, "recovery_target_action = promote"]);
    let db = survivor.connect();
    db.wait_until("SELECT NOT pg_is_in_recovery()");
    let half_dead = "SELECT count(*) FROM oracle.btree_pages('keys') WHERE type = 'e'";
    assert_eq!(db.int(half_dead), 1);

    db.vacuum("'t', strategy => 'complete'");
    db.run("DELETE FROM t WHERE n = 6000");
    db.vacuum("'t', strategy => 'complete'");
    assert_eq!(db.int(half_dead), 0);
    db.assert_sound("t");
}
