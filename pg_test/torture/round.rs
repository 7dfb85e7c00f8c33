//! One round: writers, readers and vacuums side by side, until the primary crashes under them.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use super::choices::{self, Table};
use super::staged::Scene;
use super::{Totals, WRITERS};
use crate::support::Dice;
use crate::support::{Cluster, Message, Row, Session, wait_for};

const VACUUMS: u64 = 32;
/// Writers earn their turns from the vacuums. That bounds a round's WAL on any machine.
const WRITES_PER_VACUUM: u64 = 3;
/// And so do the staged scenes.
const VACUUMS_PER_SCENE: u64 = 2;

const CANCELLED: &str = "57014";
const TERMINATED: &str = "57P01";
const DEADLOCK: &str = "40P01";
const LOCK_TIMEOUT: &str = "55P03";
const STANDBY_CONFLICT: &str = "40001";
/// The code of a lost connection.
const LOST: &str = "";

pub struct Round<'a> {
    pub seed: (u64, u64),
    pub tables: &'a [Table],
    /// Switches for every vacuum.
    pub totals: &'a Totals,
    pub state: State,
}

#[derive(Default)]
pub struct State {
    vacuums: AtomicU64,
    writes: AtomicU64,
    scenes: AtomicU64,
    /// The crash may come at any moment. Locked while somebody connects.
    doomed: Mutex<bool>,
    over: AtomicBool,
}

/// Ends the round when an actor does, so that one who panics is not left waiting for the others.
struct Curtain<'a>(&'a AtomicBool);

impl Drop for Curtain<'_> {
    fn drop(&mut self) {
        self.0.store(true, SeqCst);
    }
}

impl Round<'_> {
    /// Returns when the primary has recovered.
    pub fn play(&self, primary: &mut Cluster, standby: &Cluster) {
        let _curtain = Curtain(&self.state.over);
        let db = primary.connect();
        let writers = [(); WRITERS].map(|()| db.another());
        let [first, second, reader, killer] = [(); 4].map(|()| db.another());
        let readers = [reader, standby.connect()];
        let scene = Scene::new(self, primary);
        thread::scope(|scope| {
            let _curtain = Curtain(&self.state.over);
            for (number, db) in writers.into_iter().enumerate() {
                scope.spawn(move || self.act(("writer", number), |d| self.write(d, &db, number)));
            }
            for (number, mut db) in [first, second].into_iter().enumerate() {
                scope.spawn(move || self.act(("vacuum", number), |d| self.vacuum(d, &mut db)));
            }
            for (number, mut db) in readers.into_iter().enumerate() {
                scope.spawn(move || self.act(("reader", number), |d| self.read(d, &mut db)));
            }
            scope.spawn(move || self.act(("scenes", 0), |d| self.stage(d, &scene)));
            let mut dice = Dice::new(self.seed);
            while self.state.vacuums.load(SeqCst) < VACUUMS && self.await_vacuums(3) {
                self.disturb(&mut dice, &db);
            }
            *self.state.doomed.lock().unwrap() = true;
            if dice.one_in(2) && self.kill_a_participant(&mut dice, &killer) {
                // The postmaster ends every session before it recovers.
                wait_for("the crash", || db.try_run("SELECT").err());
                primary.wait_until_up();
            } else if dice.one_in(2) {
                self.totals.lost_sectors.fetch_add(primary.lose_power(&mut dice), SeqCst);
                self.totals.power_losses.fetch_add(1, SeqCst);
            } else {
                primary.crash();
            }
        });
        self.totals.crashes.fetch_add(1, SeqCst);
    }

    pub fn is_over(&self) -> bool {
        self.state.over.load(SeqCst)
    }

    /// Repeats `step` until it finds that the server has crashed.
    fn act(&self, name: (&str, usize), mut step: impl FnMut(&mut Dice) -> Option<()>) {
        let _curtain = Curtain(&self.state.over);
        let mut dice = Dice::new((self.seed, name));
        while !self.state.over.load(SeqCst) {
            let Some(()) = step(&mut dice) else { break };
        }
    }

    /// False if the round ends first.
    fn await_that(&self, what: &str, condition: impl Fn() -> bool) -> bool {
        wait_for(what, || match self.state.over.load(SeqCst) {
            true => Some(false),
            false => condition().then_some(true),
        })
    }

    fn await_vacuums(&self, count: u64) -> bool {
        let goal = self.state.vacuums.load(SeqCst) + count;
        self.await_that("the next vacuum", || self.state.vacuums.load(SeqCst) >= goal)
    }

    /// Fails the test unless the error is `expected`. `None` if it is the crash's doing.
    pub fn excuse(&self, sql: &str, error: &Message, expected: bool) -> Option<()> {
        // A leader may see its worker die before the postmaster does.
        let is_crash = [LOST, TERMINATED, "57P02", "55000"].contains(&&*error.code);
        if is_crash && *self.state.doomed.lock().unwrap() {
            return None;
        }
        assert!(expected, "round {}: {sql}\nfailed: {error:#?}", self.seed.1);
        Some(())
    }

    /// Does what needs a live server, unless the crash may have come.
    pub fn before_crash(&self, action: impl FnOnce()) -> Option<()> {
        let doomed = self.state.doomed.lock().unwrap();
        (!*doomed).then(action)
    }

    fn reconnect(&self, db: &mut Session) -> Option<()> {
        self.before_crash(|| *db = db.another())
    }

    fn stage(&self, dice: &mut Dice, scene: &Scene) -> Option<()> {
        let State { scenes, vacuums, .. } = &self.state;
        let turn = scenes.fetch_add(1, SeqCst) * VACUUMS_PER_SCENE;
        self.await_that("a scene's turn", || turn <= vacuums.load(SeqCst)).then_some(())?;
        scene.play(dice)
    }

    fn write(&self, dice: &mut Dice, db: &Session, writer: usize) -> Option<()> {
        let State { writes, vacuums, .. } = &self.state;
        let turn = writes.fetch_add(1, SeqCst);
        self.await_that("a turn", || turn < vacuums.load(SeqCst) * WRITES_PER_VACUUM)
            .then_some(())?;
        for sql in choices::transaction(dice, self.tables, writer) {
            if let Err(error) = db.try_run(&sql) {
                self.excuse(&sql, &error, error.code == DEADLOCK)?;
                return db.try_run("ROLLBACK").ok().map(drop);
            }
        }
        // Locks, pins and an XID are held meanwhile.
        thread::sleep(Duration::from_millis(dice.pick(&[0, 0, 2, 20])));
        if dice.one_in(5) {
            return db.try_run("ROLLBACK").ok().map(drop);
        }
        match db.try_run("COMMIT") {
            Ok(_) => _ = self.totals.commits[writer].fetch_add(1, SeqCst),
            Err(error) => self.excuse("COMMIT", &error, false)?,
        }
        Some(())
    }

    /// A snapshot must balance after vacuums have passed it, unless it deadlocks with replay.
    fn read(&self, dice: &mut Dice, db: &mut Session) -> Option<()> {
        let table = dice.pick(self.tables).0;
        let sql = format!("SELECT imbalance('{table}')");
        // Replay may hold a truncation's lock while it waits for this snapshot, and the server
        // does not see that as a deadlock.
        let begin = "BEGIN ISOLATION LEVEL REPEATABLE READ; SET LOCAL lock_timeout = '1s'; SELECT";
        let outcome = db.try_run(begin).and_then(|_| {
            self.await_vacuums(dice.below(4));
            let findings = db.try_run(&sql)?;
            assert!(findings.is_empty(), "round {}: {findings:?}", self.seed.1);
            db.try_run("COMMIT")
        });
        if let Err(error) = outcome {
            let is_conflict =
                [STANDBY_CONFLICT, DEADLOCK, LOCK_TIMEOUT, LOST].contains(&&*error.code);
            self.excuse(&sql, &error, is_conflict)?;
            self.reconnect(db)?;
        }
        self.await_vacuums(3).then_some(())
    }

    fn vacuum(&self, dice: &mut Dice, db: &mut Session) -> Option<()> {
        let State { writes, vacuums, .. } = &self.state;
        let has_work = || writes.load(SeqCst) + 2 >= vacuums.load(SeqCst) * WRITES_PER_VACUUM;
        self.await_that("the writers", has_work).then_some(())?;
        let sql = choices::vacuum(dice, self.tables);
        let fault = match dice.below(16) {
            0 => choices::fault(dice, &sql, "error"),
            1 => choices::fault(dice, &sql, "exit"),
            _ => String::new(),
        };
        let settings = choices::settings(dice, &fault);
        db.notices();
        vacuums.fetch_add(1, SeqCst);
        match db.try_run(&settings).and_then(|_| db.try_run(&sql)) {
            // A job may find nothing due.
            Ok(_) if sql.contains("maintain") => _ = self.totals.jobs.fetch_add(1, SeqCst),
            Ok(_) if sql.contains("shrink") => {
                self.totals.shrinks.fetch_add(has_moved_rows(db).into(), SeqCst);
            }
            Ok(reports) => self.count(&reports),
            Err(error) => {
                let expected = [CANCELLED, TERMINATED, LOST].contains(&&*error.code)
                    || error.message.contains("injected error")
                    || gave_way(&error)
                    // A worker was terminated before it could say so.
                    || error.code == "55000" && error.message.contains("parallel worker");
                self.excuse(&format!("{settings};\n{sql}"), &error, expected)?;
                self.totals.interrupted.fetch_add(1, SeqCst);
                if error.code == TERMINATED || error.code == LOST {
                    self.reconnect(db)?;
                }
            }
        }
        Some(())
    }

    fn count(&self, reports: &[Row]) {
        let any = |test: fn(&Row) -> bool| u64::from(reports.iter().any(test));
        self.totals.vacuums.fetch_add(1, SeqCst);
        self.totals.stopped.fetch_add(any(|row| row.text("outcome") != "done"), SeqCst);
        self.totals.several_passes.fetch_add(any(|row| row.int("index_rounds") > 1), SeqCst);
        self.totals
            .searched
            .fetch_add(any(|row| row.text("reason").contains("by a search")), SeqCst);
        self.totals
            .fell_short
            .fetch_add(any(|row| row.text("reason").contains("fell short")), SeqCst);
        let postpones = |row: &Row| {
            row.get("details").is_some_and(|details| !details.contains("\"pages_postponed\": 0"))
        };
        self.totals.postponed.fetch_add(any(postpones), SeqCst);
        let passes_gin = |row: &Row| row.get("details").is_some_and(|it| it.contains("gin_passes"));
        self.totals.gin_passes.fetch_add(any(passes_gin), SeqCst);
        self.totals.truncated.fetch_add(any(|row| row.int("pages_truncated") > 0), SeqCst);
    }

    fn disturb(&self, dice: &mut Dice, db: &Session) {
        let table = dice.pick(self.tables).0;
        let signal = |function: &str| {
            format!(
                "SELECT pg_{function}_backend(pid) FROM pg_stat_activity
                 WHERE query ~ '^(CALL|SELECT . FROM) vacuum_ext|^VACUUM|^vacuum_ext' AND state = 'active'
                   AND datname = current_database()
                 ORDER BY random() LIMIT 1"
            )
        };
        db.run(&match dice.below(10) {
            0 | 1 => signal("cancel"),
            2 => signal("terminate"),
            3 => "CHECKPOINT".into(),
            4 => format!("VACUUM (SKIP_LOCKED, TRUNCATE off) {table}"),
            5 | 6 => format!("BEGIN; LOCK {table} IN SHARE UPDATE EXCLUSIVE MODE; COMMIT"),
            _ => return,
        });
    }

    /// False if no vacuum came to its fatal point.
    fn kill_a_participant(&self, dice: &mut Dice, db: &Session) -> bool {
        (0..5).any(|_| {
            let sql = choices::vacuum(dice, self.tables);
            let fault = choices::fault(dice, &sql, "crash");
            let settings = choices::settings(dice, &fault);
            db.try_run(&settings)
                .and_then(|_| db.try_run(&sql))
                .is_err_and(|error| self.excuse(&sql, &error, gave_way(&error)).is_none())
        })
    }
}

/// By the notices of the session's last shrink.
pub fn has_moved_rows(db: &Session) -> bool {
    let says_so = |text: &str| text.contains("rows moved") && !text.contains("rows moved: 0,");
    db.notices().iter().any(|notice| says_so(&notice.message))
}

/// Another session's shrink rebuilds an index, and waits for the snapshot of this `SELECT`.
fn gave_way(error: &Message) -> bool {
    error.code == LOCK_TIMEOUT && error.message.contains("whose holder waits")
}
