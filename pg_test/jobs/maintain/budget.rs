//! How a job uses its window: nobody waits for ever, and time that is left is used.

use super::{bloated, last_job, last_run, newest};
use crate::support::BLOATED;

#[test]
fn a_small_table_gets_its_turn_although_a_large_one_takes_every_window() {
    let (_cluster, db) = bloated(&[], &[]);
    db.run(&format!("{BLOATED}; CREATE TABLE small AS SELECT 1; DELETE FROM small"));
    let _never_released = db.pause_at("index");
    let stored = [(); 3].map(|()| {
        db.run("CALL vacuum_ext.maintain('2 s', '{t, small}', and_analyze => false)");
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

#[test]
fn it_comes_back_when_a_snapshot_has_ended() {
    let (_cluster, db) = bloated(&[], &["a"]);
    db.run("VACUUM ANALYZE a");
    let (backup, watcher) = (db.old_snapshot(), db.another());
    db.run("DELETE FROM a WHERE id > 100");
    let job = db.spawn("CALL vacuum_ext.maintain('2 hours', '{a}')");
    watcher.wait_until("SELECT true FROM vacuum_ext.history WHERE outcome = 'blocked'");
    backup.run("COMMIT");
    job.rows();
    assert_eq!((last_job(&db).text("outcome"), db.stored("a")), ("done", 50));
}

#[test]
fn it_gives_up_on_a_pin_does_the_others_and_comes_back() {
    for (cursor, arguments, page) in [
        ("SELECT * FROM t WHERE ctid IN ('(7,1)', '(7,2)')", "freeze => true", "block 7 is pinned"),
        (
            "SELECT id FROM t WHERE id > 10",
            "workers => 0",
            "block 1 of index public.t_pkey is pinned",
        ),
        (
            "SELECT id FROM t WHERE id > 10",
            "workers => 2",
            "block 1 of index public.t_pkey is pinned",
        ),
    ] {
        let (_cluster, db) = bloated(&["min_parallel_index_scan_size = 0"], &["a"]);
        db.run(BLOATED);
        let (holder, watcher) = (db.open_cursor(cursor), db.another());
        let job = db.spawn(&format!(
            "CALL vacuum_ext.maintain('2 hours', '{{t, a}}', lock_timeout => '300 ms', {arguments})"
        ));
        watcher.wait_until("SELECT true FROM vacuum_ext.history WHERE relation = 'public.a'");
        let row = newest(&watcher, "t");
        assert_eq!((row.text("outcome"), watcher.stored("a")), ("locked", 500));
        for words in [page, &format!("backend {}", holder.pid)] {
            assert!(row.text("reason").contains(words), "{row:?}");
        }
        holder.run("COMMIT");
        job.rows();
        assert_eq!(last_run(&db)[..3], ["t locked", "a done", "t done"]);
        assert_eq!((last_job(&db).text("outcome"), db.entries("t_pkey")), ("done", 6400));
        db.assert_sound("t");
    }
}

#[test]
fn a_deadline_at_a_pinned_leaf_blames_the_pin() {
    let (_cluster, db) = bloated(&[], &[]);
    db.run(BLOATED);
    let _holder = db.open_cursor("SELECT id FROM t WHERE id > 10");
    let report = db.vacuum("'t', time_budget => '2 s'");
    let reason = report.text("reason");
    assert!(reason.contains("t_pkey is pinned") && !reason.contains("does not fit"), "{reason}");
}

#[test]
fn a_table_that_was_locked_during_the_survey_is_judged_at_its_turn() {
    let (_cluster, db) = bloated(&[], &["held", "first"]);
    db.run("VACUUM ANALYZE held");
    let (_snapshot, locker) = (db.old_snapshot(), db.another());
    db.run("DELETE FROM held");
    locker.run("BEGIN; LOCK held");
    let pause = db.pause_at("planned");
    let job = db.spawn("CALL vacuum_ext.maintain(tables => '{public.*}')");
    pause.reached();
    locker.run("COMMIT");
    pause.release();
    job.rows();
    assert_eq!(last_run(&db), ["first done", "held blocked"]);
    assert_eq!(last_job(&db).text("outcome"), "incomplete");
}
