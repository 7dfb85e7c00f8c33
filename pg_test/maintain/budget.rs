//! How a job uses its window: nobody waits for ever, and time that is left is used.

use super::{bloated, last_job, last_run};
use crate::support::BLOATED;

#[test]
fn a_small_table_gets_its_turn_although_a_large_one_takes_every_window() {
    let (_cluster, db) = bloated(&[], &[]);
    db.run(&format!("{BLOATED}; CREATE TABLE small AS SELECT 1; DELETE FROM small"));
    let _never_released = db.pause_at("index");
    let stored = [(); 3].map(|()| {
        db.run("CALL vacuum_ext.maintain('0.7 s', '{t, small}', and_analyze => false)");
        db.stored("small")
    });
    assert_eq!(stored, [1, 1, 0]);
}

#[test]
fn it_comes_back_to_a_table_that_was_locked() {
    let (_cluster, db) = bloated(&[], &["a", "b"]);
    let (holder, watcher) = (db.another(), db.another());
    holder.run("BEGIN; LOCK b IN SHARE MODE");
    let job = db.spawn("CALL vacuum_ext.maintain('1 h', '{a, b}', lock_timeout => '0')");
    watcher.wait_until("SELECT count(*) = 2 FROM vacuum_ext.history");
    holder.run("COMMIT");
    job.rows();
    assert_eq!(last_run(&db), ["b locked", "a done", "b done"]);
    assert_eq!((last_job(&db).text("outcome"), db.stored("b")), ("done", 1000));
    assert!(db.notices().is_empty());
}

#[test]
fn it_comes_back_to_a_table_that_it_yielded() {
    let (_cluster, db) = bloated(&[], &["a"]);
    let (other, pause) = (db.another(), db.pause_at("index"));
    let job = db.spawn("CALL vacuum_ext.maintain('1 h', '{a}')");
    pause.reached();
    other.run("BEGIN; ALTER TABLE a ALTER id SET STATISTICS 10");
    pause.release();
    other.run("COMMIT");
    job.rows();
    assert_eq!(last_run(&db), ["a yielded", "a done"]);
    assert_eq!(db.entries("a_pkey"), 500);
    db.assert_sound("a");
}

/// The estimate charges for reading and dirtying every page again, and these are all in memory.
#[test]
fn a_scan_that_stopped_early_goes_on_while_there_is_time() {
    let (_cluster, db) = bloated(&[], &[]);
    db.run(&format!(
        "{BLOATED}; SET vacuum_cost_page_dirty = 10000; SET vacuum_cost_page_miss = 0"
    ));
    db.run(
        "CALL vacuum_ext.maintain('1 min', '{t}', and_analyze => false,
             cost_delay_ms => 1, cost_limit => 20)",
    );
    let turns = last_run(&db);
    assert_eq!((&*turns[0], &**turns.last().unwrap()), ("t out_of_time", "t done"));
    assert_eq!(db.entries("t_pkey"), 6400);
    db.assert_sound("t");
}
