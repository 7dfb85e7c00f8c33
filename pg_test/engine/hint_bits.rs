//! `hint_bits`: which pages a run dirties when it has nothing else to do to them.

use crate::support::{Cluster, Session, Twins, signal};

const TABLE: &str = "CREATE TABLE t (id int, k int)";
const UNHINTED: &str =
    "SELECT count(*) FROM oracle.raw_pages('t'), heap_page_items(page) WHERE t_infomask & 256 = 0";

/// Inserts rows that no vacuum can mark or freeze while the session that is returned lives.
fn insert_behind_a_snapshot(db: &Session, rows: u32) -> Session {
    let holder = db.old_snapshot();
    db.run(&format!("INSERT INTO t SELECT i, i FROM generate_series(1, {rows}) i"));
    holder
}

fn wal_bytes_of(db: &Session, statement: &str) -> i64 {
    let start = db.text("SELECT pg_current_wal_insert_lsn()");
    db.run(statement);
    db.int(&format!("SELECT pg_current_wal_insert_lsn() - '{start}'"))
}

/// Returns its process.
fn stop_wal_writer(db: &Session) -> i64 {
    let resting = "FROM pg_stat_activity WHERE wait_event = 'WalWriterMain'";
    db.wait_until(&format!("SELECT true {resting}"));
    let wal_writer = db.int("SELECT pid FROM pg_stat_activity WHERE backend_type = 'walwriter'");
    signal(wal_writer, "STOP");
    wal_writer
}

#[test]
fn rows_behind_an_old_snapshot_cost_a_twentieth_of_cores_wal() {
    let twins = Twins::new(TABLE);
    let _holders = twins.both().map(|db| insert_behind_a_snapshot(db, 1_000_000));
    twins.both().into_iter().for_each(|db| db.run("CHECKPOINT"));
    let core = wal_bytes_of(&twins.core, "VACUUM t");
    let ours = wal_bytes_of(&twins.ours, "CALL vacuum_ext.run('t', workers => 1)");
    assert!(ours * 20 < core, "{ours} bytes against {core}");
    for column in ["relfrozenxid", "reltuples", "relallvisible"] {
        assert_eq!(twins.ours.class("t", column), twins.core.class("t", column), "{column}");
    }
}

#[test]
fn a_clean_page_gets_hints_only_if_they_are_asked_for() {
    let cluster = Cluster::start();
    let db = cluster.connect();
    db.run(TABLE);
    let _holder = insert_behind_a_snapshot(&db, 10_000);
    db.run("CHECKPOINT");
    db.vacuum("'t'");
    assert_eq!((db.int(UNHINTED), db.map_bits("t")), (10_000, (0, 0)));
    let report = db.vacuum("'t', hint_bits => 'ALWAYS'");
    assert_eq!((db.int(UNHINTED), report.int("buffer_dirtied")), (0, db.pages("t")));
    assert!(
        db.refuses("CALL vacuum_ext.run('t', hint_bits => 'never')", "22023")
            .hint
            .contains("when_dirty")
    );
}

#[test]
fn a_page_that_is_dirty_or_pruned_gets_its_hints() {
    let cluster = Cluster::start();
    let db = cluster.connect();
    db.run(TABLE);
    db.run("BEGIN; INSERT INTO t VALUES (0, 0); ROLLBACK");
    let _holder = insert_behind_a_snapshot(&db, 1000);
    // Hints wait until the commit is on disk, which the checkpoint sees to as well.
    db.run("CHECKPOINT; INSERT INTO t VALUES (0, 0)");
    assert_eq!(db.vacuum("'t'").int("tuples_removed"), 1);
    let hinted = "SELECT DISTINCT block FROM oracle.raw_pages('t'), heap_page_items(page)
                  WHERE t_infomask & 256 <> 0 ORDER BY 1";
    assert_eq!(db.column(hinted), ["0", "4"]);
    assert_eq!(db.int(UNHINTED), 3 * 226);
}

#[test]
fn unhinted_rows_still_hold_back_relfrozenxid() {
    let cluster = Cluster::start();
    let db = cluster.connect();
    db.run(TABLE);
    db.burn_xids(10);
    let xmin = db.text("INSERT INTO t VALUES (0, 0) RETURNING xmin");
    db.burn_xids(10);
    let _holder = insert_behind_a_snapshot(&db, 1);
    db.run("CHECKPOINT; CALL vacuum_ext.run('t')");
    assert_eq!((db.int(UNHINTED), db.class("t", "relfrozenxid")), (2, xmin));
    db.assert_intact("t");
}

#[test]
fn a_commit_that_is_not_on_disk_gets_no_hint_and_no_map_bit() {
    let cluster = Cluster::with(&["wal_writer_delay = 10s"]);
    let db = cluster.connect();
    db.run(TABLE);
    let wal_writer = stop_wal_writer(&db);
    db.run("SET synchronous_commit = off; INSERT INTO t VALUES (1, 1)");
    db.vacuum("'t', hint_bits => 'always'");
    let before_the_flush = (db.int(UNHINTED), db.map_bits("t").0);
    signal(wal_writer, "CONT");
    assert_eq!(before_the_flush, (1, 0));
    db.flush_wal();
    db.vacuum("'t'");
    assert_eq!((db.int(UNHINTED), db.map_bits("t").0), (0, 1));
}

#[test]
fn writing_history_keeps_no_later_vacuum_from_marking_pages() {
    let cluster = Cluster::with(&["wal_writer_delay = 10s"]);
    let db = cluster.connect();
    db.run("CREATE TABLE first (id int)");
    let wal_writer = stop_wal_writer(&db);
    // The server keeps one commit position for 32 XIDs, and one try may fall across two groups.
    let marked = [(); 2].map(|()| {
        db.run(&format!("{TABLE}; INSERT INTO t VALUES (1, 1)"));
        db.run("CALL vacuum_ext.run('first'); VACUUM t");
        let marked = db.map_bits("t").0;
        db.run("DROP TABLE t");
        marked
    });
    signal(wal_writer, "CONT");
    assert_eq!(marked, [1, 1]);
}
