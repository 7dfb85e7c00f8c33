//! Thirty nights whose budgets end in every step. The twin has the same ones, and prunes each page
//! as it scans it, so it never loses work.

use crate::support::{Cluster, Dice, Session, wait_for};

/// The last is never reached, so that night has all the time that it needs.
const ENDS: [&str; 9] = [
    "planned",
    "scan_page@150",
    "scan_done",
    "index@0",
    "index@1",
    "indexes_done",
    "reap_page@120",
    "index_cleanup",
    "worker_start",
];
const XIDS_PER_DAY: i64 = 300;

/// Says whether the job came to `point`, where its budget then ended.
fn run_until(db: &Session, call: &str, point: &str) -> bool {
    let (job, pause) = (db.another(), db.another());
    pause.run("SELECT pg_advisory_lock(1)");
    job.inject(&format!("postpone_all=on, {point}=wait(1)"));
    let run = job.spawn(call);
    let is_paused = wait_for("the job", || {
        let seen = db.row(&format!("SELECT * FROM pg_stat_activity WHERE pid = {}", job.pid));
        let has_ended = seen.text("state") == "idle" && seen.text("query") == call;
        let is_paused = seen.get("wait_event") == Some("advisory");
        (is_paused || has_ended).then_some(is_paused)
    });
    if is_paused {
        job.pass_deadline();
    }
    // A stop interrupts a pause in an index.
    let _held = point.contains("index@").then_some(pause);
    run.rows();
    is_paused
}

#[derive(Clone, Copy, Debug, Default)]
struct State {
    /// Dead tuples and stubs.
    garbage: i64,
    unpruned: i64,
    age: i64,
    pages: i64,
}

fn state(db: &Session) -> State {
    let unpruned = db.stored("t") - 9600;
    let age = db.class("t", "age(relfrozenxid)").parse().unwrap();
    State { garbage: unpruned + db.stubs("t"), unpruned, age, pages: db.pages("t") }
}

#[test]
fn budgets_that_end_in_every_step_leave_the_table_as_clean_and_as_young() {
    thirty_nights("auto");
    // This one never skips a step.
    let reached = thirty_nights("complete");
    assert!(ENDS[..8].iter().all(|end| reached.contains(end)), "{reached:?}");
}

/// Returns the points at which a budget has ended.
fn thirty_nights(strategy: &str) -> Vec<&'static str> {
    let call = &format!(
        "CALL vacuum_ext.maintain('1 h', '{{t}}', strategy => '{strategy}', workers => 0)"
    );
    let mut original = Cluster::with(&["vacuum_freeze_min_age = 0"]);
    // A query prunes only a page that is nearly full.
    original.connect().run(
        "CREATE TABLE t (id int PRIMARY KEY, k int, pad char(60)) WITH (fillfactor = 50);
         INSERT INTO t SELECT i, i, '' FROM generate_series(1, 9600) i; CREATE INDEX ON t (k); VACUUM t",
    );
    original.stop();
    let (twin, ours) = (original.twin(), original.twin());
    let (twin, ours) = (twin.connect(), ours.connect());
    twin.run("ALTER DATABASE postgres SET vacuum_ext.postpone_pruning = off");
    let (mut dice, mut ends, mut reached) = (Dice::new(1), ENDS, Vec::new());
    let (mut last_night, mut was_behind, mut nights_behind) = (State::default(), false, 0);
    for night in 0..30 {
        if night % ENDS.len() == 0 {
            (1..ends.len()).for_each(|at| ends.swap(at, dice.below(at as u64 + 1) as usize));
        }
        let end = ends[night % ENDS.len()];
        let [theirs, own] = [&twin, &ours].map(|db| {
            db.run(&format!("UPDATE t SET k = k + 1 WHERE (id + {night}) % 12 = 0"));
            db.burn_xids(XIDS_PER_DAY as u32);
            db.flush_statistics();
            reached.extend(run_until(db, call, end).then_some(end));
            state(db)
        });
        let seen = format!("night {night}, {end}: {own:?}, and the twin {theirs:?}");
        assert!(own.garbage <= theirs.garbage && own.pages * 20 <= theirs.pages * 21, "{seen}");
        // What one night has postponed and lost, the next makes up for if it scans at all.
        let is_behind = own.unpruned > theirs.unpruned || own.age > theirs.age + 20;
        let has_scanned = !["planned", "scan_page@150"].contains(&end);
        assert!(!(is_behind && was_behind && has_scanned), "{seen} after {last_night:?}");
        (last_night, was_behind) = (own, is_behind);
        nights_behind += i32::from(is_behind);
    }
    assert!(nights_behind > 0, "no night has lost any postponed page");
    let [theirs, own] = [&twin, &ours].map(|db| {
        db.run(call);
        state(db)
    });
    assert!(
        own.garbage <= theirs.garbage && own.age <= theirs.age + 20,
        "{own:?}, and the twin {theirs:?}"
    );
    ours.assert_sound("t");
    reached
}
