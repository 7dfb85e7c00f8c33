//! Lockers that outlive an aborted updater. While they last, an `UPDATE` copies their multixact to
//! the row's new page, and the updater's old XID with it.
//!
//! Such a row never moves while a scan is under way: core's `VACUUM` loses that race too.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use super::staged::{self, Scene};
use crate::support::{Dice, Row};

/// Only single runs postpone pages, and they have a table to themselves. So its name tells the fault.
pub const IN_RUN: &str = "moved_in_run";
pub const BETWEEN_WINDOWS: &str = "moved_between_windows";
const ROWS: u64 = 120;
const MOST_WINDOWS: usize = 5;

/// Before the run has read the table's size, or after Scan. That takes a run of one round.
const BEFORE_REAP: &[&str] = &["scan_done", "index", "indexes_done"];
const OTHER_POINTS: &[&str] = &["cutoffs", "reap_page", "index_cleanup", "relstats"];

struct Lockers<'a> {
    scene: &'a Scene<'a>,
    table: &'static str,
    /// The IDs that the holder has locked, if it has a transaction.
    rows: Vec<u64>,
}

/// One run, with moves in its steps.
pub fn run(scene: &Scene, dice: &mut Dice) -> Option<()> {
    let mut lockers = Lockers { scene, table: IN_RUN, rows: Vec::new() };
    lockers.churn(dice, true)?;
    // Each of these closes the race, so a run has one at most: young rows or the caller's snapshot
    // hold `relfrozenxid` back, and `freeze` forbids postponing.
    let (mut age, mut call, mut freeze) = (0, "CALL vacuum_ext.run", false);
    let mut switches = "postpone_all=on";
    match dice.below(16) {
        0 => age = 50_000_000,
        1 => call = "SELECT vacuum_ext.vacuum",
        2 => freeze = true,
        3 => switches = "",
        _ => {}
    }
    scene.ask(&scene.caller, &format!("SET vacuum_freeze_min_age = {age}"))?;
    let workers = dice.pick(&[0, 0, 0, 1]);
    let sql = format!(
        "{call}('{IN_RUN}', strategy => 'complete', workers => {workers}, \"freeze\" => {freeze},
             truncate => false)"
    );
    let points = [dice.pick(OTHER_POINTS), dice.pick(BEFORE_REAP)];
    let points = &points[..if dice.one_in(8) { 1 } else { 2 }];
    lockers.attend(dice, &sql, points, switches)?;
    lockers.end(dice)
}

/// A pass of `maintain` in several windows, with moves in and between them.
pub fn windows(scene: &Scene, dice: &mut Dice) -> Option<()> {
    let mut lockers = Lockers { scene, table: BETWEEN_WINDOWS, rows: Vec::new() };
    let (table, totals) = (BETWEEN_WINDOWS, scene.round.totals);
    if dice.one_in(4) {
        // Windows that stop leave stubs behind.
        let sql = format!("CALL vacuum_ext.run('{table}', 0, 'complete', truncate => false)");
        lockers.attend(dice, &sql, &[], "")?;
    }
    // Evidence can count only if the first window meets no running multixact.
    let begins_locked = !dice.one_in(3);
    lockers.churn(dice, begins_locked)?;
    let pages = scene.int(&scene.director, &format!("oracle.pages('{table}')"))?;
    let mut stop = 0;
    for _ in 0..MOST_WINDOWS {
        stop += pages / 4 + dice.below(pages / 2);
        if !lockers.window(dice, stop)? {
            break;
        }
        if dice.one_in(if lockers.rows.is_empty() { 2 } else { 8 }) {
            lockers.churn(dice, true)?;
        }
        lockers.move_rows(dice, &totals.carried_between_windows)?;
    }
    lockers.end(dice)
}

/// Fails the test, and says which kind of fault has let `relfrozenxid` go too far.
pub fn assert_no_old_updaters(table: &str, findings: &[Row], when: &str) {
    let findings = Vec::from_iter(findings.iter().take(4).map(|row| row.text("finding")));
    let how = if table == IN_RUN { "during a run" } else { "between windows" };
    assert!(
        findings.is_empty(),
        "{when}: relfrozenxid has passed a multixact that moved {how}: {findings:#?}"
    );
}

pub fn old_updaters(table: &str) -> String {
    format!("SELECT oracle.old_updaters('{table}') AS finding")
}

impl Lockers<'_> {
    /// Leaves dead rows on some pages and none on others. With `locks`, the holder then has rows whose
    /// updater has aborted.
    fn churn(&mut self, dice: &mut Dice, locks: bool) -> Option<()> {
        self.end(dice)?;
        let count = if locks { 6 + dice.below(10) } else { 0 };
        self.rows = (0..count).map(|_| 1 + dice.below(ROWS)).collect();
        let Lockers { scene, table, rows } = self;
        let ([updater, churner], holder) = (&scene.writers, &scene.holder);
        let update = format!("BEGIN; UPDATE {table} SET turn = turn + 1");
        let (chosen, every) = (format!("id = ANY (ARRAY{rows:?}::int[])"), 6 + dice.below(10));
        let others = format!("hashint4(id + {}) % {every} = 0 AND NOT {chosen}", dice.below(1000));
        scene.ask(churner, &format!("{update} WHERE {others}"))?;
        if locks {
            scene.ask(updater, &format!("{update} WHERE {chosen}"))?;
            scene
                .ask(holder, &format!("BEGIN; SELECT FROM {table} WHERE {chosen} FOR KEY SHARE"))?;
            scene.ask(updater, "ROLLBACK")?;
        }
        // Only now, or the other two would have pruned the pages of their rows in passing.
        scene.ask(churner, "COMMIT").map(drop)
    }

    fn end(&mut self, dice: &mut Dice) -> Option<()> {
        if !std::mem::take(&mut self.rows).is_empty() {
            self.scene.ask(&self.scene.holder, dice.pick(&["COMMIT", "ROLLBACK"]))?;
        }
        Some(())
    }

    fn move_rows(&self, dice: &mut Dice, carried: &AtomicU64) -> Option<()> {
        let rows = Vec::from_iter(self.rows.iter().filter(|_| !dice.one_in(4)));
        let moves = format!("move_rows('{}', ARRAY{rows:?}::int[])", self.table);
        carried.fetch_add(self.scene.int(&self.scene.writers[1], &moves)?, SeqCst);
        Some(())
    }

    /// A job whose time runs out at block `stop`. True if it has left a pass to go on with.
    fn window(&self, dice: &mut Dice, stop: u64) -> Option<bool> {
        let Lockers { scene, table, .. } = self;
        // With indexes to do, a window that stops in Scan leaves its blocks to be done again.
        let strategy = if dice.one_in(8) { "auto" } else { "heap_only" };
        let sql = format!(
            "CALL vacuum_ext.maintain('10min', '{{{table}}}', strategy => '{strategy}',
                 \"freeze\" => true, truncate => false, workers => 0, and_analyze => false)"
        );
        let stop = format!("scan_page@{stop}");
        let mut points = vec![&*stop];
        if dice.one_in(4) {
            points.push(dice.pick(&[BEFORE_REAP, OTHER_POINTS].concat()));
        }
        let frozen = format!("SELECT relfrozenxid::text FROM pg_class WHERE relname = '{table}'");
        let before = scene.int(&scene.director, &frozen)?;
        self.attend(dice, &sql, &points, "")?;
        // A job that has ended a pass may go on to make a whole one, so only its history can tell.
        let turns = scene.ask(
            &scene.director,
            &format!(
                "SELECT next_block, relfrozenxid_advanced AND reason ~ 'went on from block' AS joined
                 FROM vacuum_ext.history
                 WHERE run_id = (SELECT max(run_id) FROM vacuum_ext.history) AND relation::text ~ '{table}'"
            ),
        )?;
        let is_joined = turns.iter().any(|turn| turn.get("joined") == Some("t"));
        if is_joined && scene.int(&scene.director, &frozen)? > before {
            scene.round.totals.advanced_over_windows.fetch_add(1, SeqCst);
        }
        Some(turns.iter().any(|turn| turn.get("next_block").is_some()))
    }

    /// Makes a call. Its time runs out at a point in Scan, and rows move at any other.
    fn attend(&self, dice: &mut Dice, sql: &str, points: &[&str], switches: &str) -> Option<()> {
        let Lockers { scene, table, .. } = self;
        scene.set_pauses(points, switches)?;
        let call = staged::start(&scene.caller, sql);
        while let Some(pause) = scene.await_pause(&call)? {
            if points[pause].starts_with("scan_page") {
                // From now on a pause may be cut short, and is no shelter for a move.
                scene.round.before_crash(|| scene.caller.pass_deadline())?;
                break;
            }
            self.move_rows(dice, &scene.round.totals.carried_in_runs)?;
            scene.release(pause)?;
        }
        scene.release_all()?;
        while scene.await_pause(&call)?.is_some() {}
        let outcome = call.join().unwrap();
        // At once, since the next update may wipe the traces. An error would only be a symptom.
        let findings = scene.ask(&scene.director, &old_updaters(table))?;
        assert_no_old_updaters(table, &findings, &format!("round {}", scene.round.seed.1));
        scene.judge(sql, outcome).map(drop)
    }
}
