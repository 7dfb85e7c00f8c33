//! Writers change a GIN index under a paused pass.

use super::{fill, start};
use crate::support::Session;

/// Runs `script` while the pass stands at `point`. No dead TID may be left in the end.
fn meanwhile(db: &Session, point: &str, script: impl FnOnce(&Session)) {
    let pause = db.pause_at(point);
    let run = db.spawn_vacuum("'t', workers => 0, strategy => 'complete', truncate => false");
    pause.reached();
    script(&db.another());
    pause.release();
    run.rows();
    assert_eq!(db.stubs("t"), 0);
    db.assert_exact();
}

fn count(db: &Session, flags: &str) -> i64 {
    db.int(&format!("SELECT count(*) FROM pages WHERE flags = '{{{flags}}}'"))
}

/// New pages then come from within the index, or else from beyond its planned end.
const FREE_PAGES: [&str; 2] = ["VACUUM t", "REINDEX INDEX g"];

#[test]
fn tids_that_a_split_moves_to_an_unlisted_entry_leaf_are_found() {
    for (free, point) in
        FREE_PAGES.into_iter().flat_map(|it| [(it, "gin_listed"), (it, "gin_entry_leaf")])
    {
        let rows = fill("ARRAY[i * 10]", 20000);
        let (_cluster, db) = start(&format!("{rows}; {free}; DELETE FROM t WHERE id % 2 = 0"));
        meanwhile(&db, point, |writer| {
            let leaves = count(writer, "leaf");
            writer.run("INSERT INTO t SELECT 0, ARRAY[i * 10 + 1, i * 10 + 2] FROM generate_series(1, 20000) i");
            assert!(count(writer, "leaf") > leaves + 20);
        });
    }
}

#[test]
fn a_list_that_becomes_a_tree_is_cleaned_before_or_after() {
    for (free, point) in
        FREE_PAGES.into_iter().flat_map(|it| [(it, "gin_listed"), (it, "gin_census")])
    {
        let rows = fill("ARRAY[-i, CASE WHEN i < 600 THEN 0 END]", 6000);
        let (_cluster, db) =
            start(&format!("{rows}; DELETE FROM t WHERE id > 2000; VACUUM t; {free}"));
        db.run("DELETE FROM t WHERE id % 2 = 0");
        meanwhile(&db, point, |writer| {
            let posting = "SELECT count(*) FROM leaves";
            let leaves = writer.int(posting);
            writer.run("INSERT INTO t SELECT 0, '{0}' FROM generate_series(1, 12000)");
            assert!(writer.int(posting) > leaves + 1);
        });
    }
}

#[test]
fn roots_that_stop_being_leaves_are_followed_down() {
    let (_cluster, db) = start(&format!("{}; DELETE FROM t WHERE id % 2 = 0", fill("'{0}'", 4000)));
    meanwhile(&db, "gin_posting_page", |writer| {
        assert_eq!(count(writer, "data"), 0);
        writer.run("INSERT INTO t SELECT 0, '{0}' FROM generate_series(1, 9000)");
        assert_eq!(count(writer, "data"), 1);
    });
    db.run("RESET vacuum_ext.inject; DELETE FROM t WHERE id % 4 = 1");
    meanwhile(&db, "gin_root", |writer| {
        writer.run("INSERT INTO t SELECT 0, ARRAY[i] FROM generate_series(10, 2000) i");
        assert_eq!(count(writer, ""), 1);
    });
}

#[test]
fn tids_that_a_split_moves_to_a_posting_leaf_without_a_known_downlink_are_found() {
    let (_cluster, db) = start(&fill("CASE WHEN i % 2 = 0 THEN ARRAY[0] END", 90000));
    db.run("DELETE FROM t WHERE tags IS NULL; VACUUM t; DELETE FROM t WHERE id % 10 = 0");
    let first = db.int("SELECT block FROM leaves ORDER BY first LIMIT 1");
    meanwhile(&db, &format!("gin_posting_page@{first}"), |writer| {
        let leaves = count(writer, "data,leaf,compressed");
        writer.run("INSERT INTO t SELECT 0, '{0}' FROM generate_series(1, 40000)");
        assert!(count(writer, "data,leaf,compressed") > leaves + 3);
    });
}

#[test]
fn dead_tids_on_the_pending_list_go_whoever_merges_it() {
    let (_cluster, db) = start("ALTER INDEX g SET (fastupdate = on)");
    let insert =
        "INSERT INTO t SELECT i, ARRAY[0, 100 + i % 1000] FROM generate_series(1, 20000) i";
    db.run(&format!("{insert}; DELETE FROM t WHERE id % 2 = 0"));
    meanwhile(&db, "gin_census", |writer| {
        writer.run(&format!("{insert}; SELECT gin_clean_pending_list('g')"));
    });
    db.run(&format!("RESET vacuum_ext.inject; {insert}; DELETE FROM t WHERE id % 4 = 1"));
    meanwhile(&db, "gin_listed", |writer| {
        writer.run(&format!("{insert}; {insert}; SELECT gin_clean_pending_list('g')"));
    });
}

#[test]
fn the_posting_trees_wait_for_the_last_entry_leaf() {
    let trees = "ARRAY(SELECT generate_series(0, 3900, 100)) || i";
    let (cluster, db) =
        start(&format!("{}; REINDEX INDEX g; DELETE FROM t WHERE id % 3 = 0", fill(trees, 4000)));
    let listed = db.int("SELECT min(rightlink) FROM pages WHERE flags = '{leaf}'");
    let (started, worker) = (db.pause_at("worker_start"), db.pause_at("worker/gin_entry_leaf"));
    let leader = db.pause_at(&format!("leader/gin_entry_leaf@{listed}"));
    let run = db.spawn_vacuum("'t', workers => 1, strategy => 'complete'");
    leader.reached();
    started.release();
    worker.reached();
    leader.release();
    cluster.connect().wait_until_idle(&db);
    worker.release();
    run.rows();
    db.assert_exact();
}
