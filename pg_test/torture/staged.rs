//! Scenes that need several sessions in step, beside a round and under its crash.
//!
//! They have a database of their own. There no reader of the round holds their horizon back, and no
//! vacuum runs but theirs.

use std::sync::atomic::Ordering::SeqCst;
use std::thread::{self, JoinHandle};

use super::round::Round;
use super::{keys, lockers};
use crate::support::{Cluster, Dice, Message, Row, Session, wait_for};

pub const DATABASE: &str = "staged";
pub const TABLES: [&str; 4] = [lockers::IN_RUN, lockers::BETWEEN_WINDOWS, "swapped", "upserted"];

/// A call in the background, which can be asked whether it has ended.
pub type Call = JoinHandle<Result<Vec<Row>, Box<Message>>>;

pub fn start(db: &Session, sql: &str) -> Call {
    let pending = db.spawn(sql);
    thread::spawn(|| pending.finish())
}

pub fn connect(cluster: &Cluster) -> Session {
    cluster.connect_to(DATABASE, "postgres")
}

/// Every method that returns an `Option` gives `None` once the primary has crashed.
pub struct Scene<'a> {
    pub round: &'a Round<'a>,
    /// Calls the extension.
    pub caller: Session,
    /// Holds the caller's pauses, and looks on.
    pub director: Session,
    pub writers: [Session; 2],
    /// Keeps a transaction open.
    pub holder: Session,
}

impl<'a> Scene<'a> {
    pub fn new(round: &'a Round, primary: &Cluster) -> Self {
        let [caller, director, first, second, holder] = [(); 5].map(|()| connect(primary));
        Scene { round, caller, director, writers: [first, second], holder }
    }

    pub fn play(&self, dice: &mut Dice) -> Option<()> {
        match dice.below(8) {
            0..3 => lockers::run(self, dice),
            3..6 => lockers::windows(self, dice),
            _ => keys::rebuild(self, dice),
        }?;
        self.round.totals.scenes.fetch_add(1, SeqCst);
        Some(())
    }

    /// Only the crash excuses an error.
    pub fn ask(&self, db: &Session, sql: &str) -> Option<Vec<Row>> {
        self.judge(sql, db.try_run(sql))
    }

    pub fn judge(&self, sql: &str, outcome: Result<Vec<Row>, Box<Message>>) -> Option<Vec<Row>> {
        outcome.map_err(|error| self.round.excuse(sql, &error, false)).ok()
    }

    /// The value of an expression.
    pub fn int(&self, db: &Session, expression: &str) -> Option<u64> {
        Some(self.ask(db, &format!("SELECT ({expression})::int8 AS n"))?[0].int("n") as u64)
    }

    /// Makes the caller's next call pause at each of `points`. `switches` are further injections.
    pub fn set_pauses(&self, points: &[&str], switches: &str) -> Option<()> {
        let pauses = points.iter().enumerate().map(|(key, point)| format!("{point}=hold({key}), "));
        let (pauses, count) = (String::from_iter(pauses), points.len());
        self.ask(&self.caller, &format!("SET vacuum_ext.inject = '{pauses}{switches}'"))?;
        let lock = format!("SELECT pg_advisory_lock(n - 1) FROM generate_series(1, {count}) n");
        self.ask(&self.director, &lock).map(drop)
    }

    /// The number of a point at which the call stands now.
    pub fn pause(&self) -> Option<Option<usize>> {
        let sql = "SELECT objid FROM pg_locks JOIN pg_database ON oid = database
                   WHERE locktype = 'advisory' AND NOT granted AND datname = current_database()";
        Some(self.ask(&self.director, sql)?.first().map(|row| row.int("objid") as usize))
    }

    /// The inner `None` is the end of the call.
    pub fn await_pause(&self, call: &Call) -> Option<Option<usize>> {
        wait_for("a pause, or the end of the call", || match self.pause() {
            Some(None) if !call.is_finished() => match self.end_holder_if_awaited() {
                Some(()) => None,
                None => Some(None),
            },
            pause => Some(pause),
        })
    }

    /// A job waits for all of its budget if the holder keeps many dead rows.
    fn end_holder_if_awaited(&self) -> Option<()> {
        let is_idle = format!(
            "SELECT count(*) FROM pg_stat_activity
             WHERE pid = {} AND wait_event = 'Extension' AND query_start < now() - interval '1 s'",
            self.caller.pid
        );
        if self.int(&self.director, &is_idle)? > 0 {
            self.ask(&self.holder, "COMMIT")?;
        }
        Some(())
    }

    pub fn release(&self, pause: usize) -> Option<()> {
        self.ask(&self.director, &format!("SELECT pg_advisory_unlock({pause})")).map(drop)
    }

    pub fn release_all(&self) -> Option<()> {
        self.ask(&self.director, "SELECT pg_advisory_unlock_all()").map(drop)
    }
}
