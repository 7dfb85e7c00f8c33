//! Empty leaves of posting trees.

use super::{SHAPE, fill, forge, start};
use crate::support::{Cluster, Session, Twins};

const CHAIN: &str = "SELECT * FROM leaves ORDER BY first";

/// Deletes the rows of the leaves with these places in the chain.
fn empty_leaves(db: &Session, first: usize, last: usize) {
    let chain = db.rows(CHAIN);
    let (first, last) = (chain[first].text("first"), chain[last].text("last"));
    db.run(&format!("DELETE FROM t WHERE ctid BETWEEN '{first}' AND '{last}'"));
}

fn root_of_tree(db: &Session) -> (i64, Vec<u8>) {
    let root = db.int("SELECT block FROM pages WHERE flags = '{data}'");
    let bytes = db.column(&format!(
        "SELECT get_byte(page, i) FROM get_raw_page('g', {root}) page, generate_series(0, 8191) i"
    ));
    (root, bytes.iter().map(|byte| byte.parse().unwrap()).collect())
}

/// One posting tree of twelve leaves under four parents. The server would need millions of rows.
fn deep_tree() -> (Cluster, Session) {
    let (mut cluster, db) = start(&fill("'{0}'", 90000));
    db.run("REINDEX INDEX g");
    let (root, old) = root_of_tree(&db);
    assert_eq!(old[8188], 12);
    let parent = |downlinks: &[u8], right: u32| {
        let mut page = old.clone();
        page[12..14].copy_from_slice(&(32 + downlinks.len() as u16).to_ne_bytes());
        page[24..30].copy_from_slice(&downlinks[downlinks.len() - 6..]);
        page[32..][..downlinks.len()].copy_from_slice(downlinks);
        page[8184..8188].copy_from_slice(&right.to_ne_bytes());
        page[8188..8190].copy_from_slice(&(downlinks.len() as u16 / 10).to_ne_bytes());
        page
    };
    let (end, mut pieces, mut top) = (db.pages("g"), Vec::new(), Vec::new());
    for (block, family) in (end..).zip(old[32..152].chunks(30)) {
        let right = if block == end + 3 { u32::MAX } else { block as u32 + 1 };
        pieces.push((block * 8192, parent(family, right)));
        top.extend([&[0, 0][..], &(block as u16).to_ne_bytes(), &family[24..]].concat());
    }
    pieces.push((root * 8192, parent(&top, u32::MAX)));
    drop(db);
    let db = forge(&mut cluster, &pieces);
    (cluster, db)
}

/// A copy of the cluster that has ended with one of the GIN records that `work` writes.
fn crash_after(
    primary: &Cluster,
    (kind, earlier): (&str, u32),
    work: impl FnOnce(),
) -> (Cluster, Session) {
    let db = primary.connect();
    db.run(
        "CREATE EXTENSION pg_walinspect; SELECT pg_create_physical_replication_slot('keep', true)",
    );
    let mut survivor = primary.standby(&[]);
    survivor.stop();
    let before = db.flush_wal();
    work();
    let last = db.text(&format!(
        "SELECT start_lsn FROM pg_get_wal_records_info('{before}', '{}')
         WHERE resource_manager = 'Gin' AND record_type = '{kind}' ORDER BY 1 OFFSET {earlier}",
        db.flush_wal()
    ));
    survivor.launch_with(&[
        &format!("recovery_target_lsn = '{last}'"),
        "recovery_target_action = promote",
    ]);
    let db = survivor.connect();
    db.wait_until("SELECT NOT pg_is_in_recovery()");
    (survivor, db)
}

#[test]
fn a_parent_that_a_crash_has_left_without_children_goes_with_the_next_run() {
    let (primary, db) = deep_tree();
    empty_leaves(&db, 3, 5);
    let (_survivor, db) = crash_after(&primary, ("DELETE_PAGE", 2), || db.vacuum_gin(0));
    let childless = "SELECT count(*) FROM pages WHERE flags = '{data}' AND maxoff = 0";
    assert_eq!(db.int(childless), 1);
    db.vacuum_gin(0);
    assert_eq!((db.int(childless), db.deleted_gin_pages()), (0, 4));
    db.run("INSERT INTO t SELECT 0, '{0}' FROM generate_series(1, 30000)");
    db.assert_exact();
}

/// Servers up to 18.6 leave one when they delete the left half of an unfinished split.
#[test]
fn a_leaf_that_has_no_downlink_is_cleaned() {
    let (mut cluster, db) = start(&format!("{}; REINDEX INDEX g", fill("'{0}'", 40000)));
    let (root, mut page) = root_of_tree(&db);
    page.copy_within(52..102, 42);
    page[8188] -= 1;
    empty_leaves(&db, 1, 1);
    drop(db);
    let db = forge(&mut cluster, &[(root * 8192, page)]);
    db.vacuum_gin(0);
    db.assert_exact();
}

#[test]
fn a_parent_goes_with_its_last_leaf_and_the_outermost_stay_as_with_core() {
    let (cluster, db) = deep_tree();
    drop(db);
    let twins = Twins::of(cluster);
    for (first, last, deleted) in [(2, 6, 6), (0, 6, 12)] {
        twins.both().into_iter().for_each(|db| empty_leaves(db, first, last));
        twins.core.run("VACUUM (TRUNCATE off) t");
        twins.ours.vacuum_gin(0);
        assert_eq!(twins.ours.column(SHAPE), twins.core.column(SHAPE));
        assert_eq!(twins.ours.deleted_gin_pages(), deleted);
        twins.ours.assert_exact();
    }
    twins.ours.run("INSERT INTO t SELECT 0, '{0}' FROM generate_series(1, 90000)");
    twins.ours.assert_exact();
}

#[test]
fn tids_that_a_deletion_has_sent_under_the_next_parent_are_found() {
    let (cluster, db) = deep_tree();
    let (standby, gone) = (cluster.stock_standby(&[]), db.rows(CHAIN).remove(5));
    db.run("SET wal_consistency_checking = 'gin'");
    empty_leaves(&db, 3, 5);
    db.vacuum_gin(0);
    db.run("RESET wal_consistency_checking; INSERT INTO t SELECT 0, '{0}' FROM generate_series(1, 23000)");
    // The first parent's last leaf is where a search for them lands.
    empty_leaves(&db, 2, 2);
    db.vacuum_gin(0);
    db.run("INSERT INTO t SELECT -1, '{0}' FROM generate_series(1, 3000)");
    db.run(&format!("DELETE FROM t WHERE id = -1 OR ctid = '{}'", gone.text("last")));
    db.vacuum_gin(0);
    standby.catch_up(&cluster);
    db.assert_exact();
    standby.connect().assert_exact();
}

#[test]
fn the_right_half_of_an_unfinished_split_stays_in_the_chain() {
    let (primary, db) = start(&fill("CASE WHEN i % 2 = 0 THEN ARRAY[0] END", 90000));
    db.run("REINDEX INDEX g; DELETE FROM t WHERE tags IS NULL AND id BETWEEN 18000 AND 26000; VACUUM t");
    let (_survivor, db) = crash_after(&primary, ("SPLIT", 0), || {
        db.run("INSERT INTO t SELECT 0, '{0}' FROM generate_series(1, 4000)");
    });
    let orphan = db.row(
        "SELECT * FROM leaves WHERE block = (SELECT rightlink FROM pages WHERE flags @> '{incomplete_split}')",
    );
    // Both of its neighbours become empty, and so does one leaf that is free to go.
    let (first, last) = (orphan.text("first"), orphan.text("last"));
    db.run(&format!("DELETE FROM t WHERE ctid NOT BETWEEN '{first}' AND '{last}' OR id % 10 = 0"));
    db.vacuum_gin(0);
    assert!(db.deleted_gin_pages() > 0);
    db.assert_exact();
    db.run("INSERT INTO t SELECT 0, '{0}' FROM generate_series(1, 60000)");
    assert!(
        db.is("SELECT NOT bool_or(flags @> '{incomplete_split}') FROM pages"),
        "a split is lost"
    );
    db.assert_exact();
}

#[test]
fn an_emptied_leaf_that_gets_rows_again_stays() {
    let (_cluster, db) = start(&fill("'{0}'", 40000));
    db.run("DELETE FROM t WHERE id % 1000 = 0; VACUUM t");
    empty_leaves(&db, 1, 3);
    let pause = db.pause_at("gin_delete");
    let run = db.spawn_vacuum("'t', workers => 0");
    pause.reached();
    db.another().run("INSERT INTO t SELECT 0, '{0}' FROM generate_series(1, 40)");
    pause.release();
    run.rows();
    db.assert_exact();
    assert!(db.deleted_gin_pages() < 3);
}

#[test]
fn a_deleted_page_is_reused_only_when_no_scan_can_be_on_its_way_to_it() {
    let (_cluster, db) = start(&format!("{}; REINDEX INDEX g", fill("'{0}'", 40000)));
    empty_leaves(&db, 1, 3);
    let snapshot = db.old_snapshot();
    db.run("INSERT INTO t VALUES (0, '{0}')");
    let free_after_a_pass = || {
        db.run("BEGIN; INSERT INTO t VALUES (0, '{1}'); ROLLBACK");
        db.vacuum_gin(0);
        db.int("SELECT count(*) FROM pg_freespace('g') WHERE avail > 0")
    };
    assert_eq!([free_after_a_pass(), free_after_a_pass(), db.deleted_gin_pages()], [0, 0, 3]);
    snapshot.run("COMMIT");
    assert_eq!(free_after_a_pass(), 3);
}

#[test]
fn a_deletion_waits_for_whoever_has_the_root_pinned() {
    // An insert does. `bloat` stands in for it, and the root is past the heap's last block.
    let keys = "ARRAY(SELECT generate_series(i * 400, i * 400 + 399))";
    let (cluster, db) = start(&format!("{}; REINDEX INDEX g", fill(keys, 250)));
    db.run("INSERT INTO t SELECT 0, '{1}' FROM generate_series(1, 30000)");
    let root = db.int("SELECT block FROM pages WHERE flags = '{data}'");
    assert!(root > db.pages("t"));
    empty_leaves(&db, 1, 2);
    let holder = cluster.connect();
    let pause = holder.pause_at(&format!("inspect_page@{root}"));
    let look = holder.spawn("SELECT vacuum_ext.bloat('t')");
    pause.reached();
    let (run, watcher) = (db.spawn_vacuum("'t', workers => 0"), cluster.connect());
    watcher.wait_until(&format!(
        "SELECT wait_event_type = 'BufferPin' OR state = 'idle' AND query ~ 'workers => 0'
         FROM pg_stat_activity WHERE pid = {}",
        db.pid
    ));
    assert_eq!(watcher.deleted_gin_pages(), 0, "it did not wait");
    pause.release();
    look.rows();
    run.rows();
    assert_eq!(db.deleted_gin_pages(), 2);
}
