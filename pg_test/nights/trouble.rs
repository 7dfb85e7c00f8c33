//! What can go wrong in a night. Where our job is cut short, the twin's is before it has begun: two
//! jobs that are cut halfway have done different tables, and a day's growth cannot be undone.

use super::{CORE, Side};
use crate::support::{Dice, Pending, Session, wait_for};

#[derive(Clone, Copy, Debug)]
pub enum Trouble {
    Cancel,
    ShortBudget,
    LockHolder,
    OldSnapshot,
    Crash,
    Failover,
}

/// Each is reached by one table or another, unless autovacuum has done them all.
const POINTS: [&str; 6] =
    ["scan_page@40", "scan_done", "index@1", "reap_page", "index_cleanup", "relstats"];
const TABLES: [&str; 6] = ["jobs", "schedule", "events", "staging", "accounts", "documents"];

impl Trouble {
    /// Every kind, in an order that the dice choose, and then again.
    pub fn in_turn(dice: &mut Dice) -> impl Iterator<Item = Trouble> + use<> {
        use Trouble::*;
        let mut kinds = [Cancel, ShortBudget, LockHolder, OldSnapshot, Crash, Failover];
        (1..kinds.len()).for_each(|at| kinds.swap(at, dice.below(at as u64 + 1) as usize));
        kinds.into_iter().cycle()
    }

    /// The day's work, and the night that follows.
    pub(super) fn strike(self, day: u32, [core, ours]: [&mut Side; 2], dice: &mut Dice) {
        let (point, table) = (dice.pick(&POINTS), dice.pick(&TABLES));
        let (mode, budget_ms) = (dice.pick(&["SHARE", "ACCESS SHARE"]), 300 + dice.below(1200));
        for side in [core, ours] {
            let snapshot = matches!(self, Trouble::OldSnapshot).then(|| side.db.old_snapshot());
            let standby = matches!(self, Trouble::Failover).then(|| side.cluster.standby(&[]));
            side.work(day);
            let within = |budget: &str| side.job.replace("2 hours", budget);
            match self {
                Trouble::Cancel | Trouble::ShortBudget if side.job == CORE => {}
                Trouble::Cancel => {
                    let (_pause, job) = pause_job(side, point);
                    side.db.cancel(&side.caller);
                    assert!(job.finish().err().is_none_or(|error| error.code == "57014"));
                    side.caller.run("RESET vacuum_ext.inject");
                }
                Trouble::ShortBudget => {
                    side.caller.run(&within(&format!("{budget_ms} ms")).replace("1000", "20"))
                }
                Trouble::LockHolder => {
                    let holder = side.db.another();
                    holder.run(&format!("BEGIN; LOCK {table} IN {mode} MODE"));
                    side.caller.run(&within("12 s").replace(CORE, "VACUUM (ANALYZE, SKIP_LOCKED)"));
                }
                Trouble::OldSnapshot => {
                    side.caller.run(&within("4 s"));
                    drop(snapshot);
                }
                Trouble::Crash => {
                    let paused = (side.job != CORE).then(|| pause_job(side, point));
                    side.cluster.connect().flush_wal();
                    side.cluster.crash();
                    drop(paused);
                    [side.db, side.caller] = Side::connect(&side.cluster, side.job);
                }
                Trouble::Failover => {
                    side.caller.run(side.job);
                    let standby = standby.expect("it was made above");
                    standby.catch_up(&side.cluster);
                    standby.connect().run("SELECT pg_promote()");
                    *side = Side::new(standby, side.job);
                }
            }
        }
    }
}

/// Starts the job, and returns when a worker in the application's database stands at `point`, or the
/// job has ended.
fn pause_job(side: &Side, point: &str) -> (Session, Pending) {
    let holder = side.db.another();
    holder.run("SELECT pg_advisory_lock(1)");
    side.caller.inject(&format!("{point}=hold(1)"));
    let job = side.caller.spawn(side.job);
    let is_over = format!(
        "SELECT bool_or(wait_event = 'advisory' OR (pid = {} AND state = 'idle' AND query ~ '^CALL'))
         FROM pg_stat_activity",
        side.caller.pid
    );
    wait_for(point, || holder.is(&is_over).then_some(()));
    (holder, job)
}
