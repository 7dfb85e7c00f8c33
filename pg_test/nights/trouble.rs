//! What can go wrong in a night. Where our job is cut short, the twin's is before it has begun: two
//! jobs that are cut halfway have done different tables, and a day's growth cannot be undone.

use super::{CORE, OURS, Side};
use crate::support::{Dice, Session};

#[derive(Clone, Copy, Debug)]
pub enum Trouble {
    Cancel,
    ShortBudget,
    LockHolder,
    OldSnapshot,
    Crash,
    Failover,
}

/// Each is reached in every night's job, by one table or another.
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
            match self {
                Trouble::Cancel | Trouble::ShortBudget if side.job == CORE => {}
                Trouble::Cancel => side.db.cancel_at(point, OURS),
                Trouble::ShortBudget => side.db.run(&format!(
                    "CALL vacuum_ext.maintain('{budget_ms} ms', cost_delay_ms => 2, cost_limit => 20)"
                )),
                Trouble::LockHolder => {
                    let holder = side.db.another();
                    holder.run(&format!("BEGIN; LOCK {table} IN {mode} MODE"));
                    side.db.run(if side.job == CORE { "VACUUM (ANALYZE, SKIP_LOCKED)" } else { OURS });
                }
                Trouble::OldSnapshot => {
                    side.db.run(side.job);
                    drop(snapshot);
                }
                Trouble::Crash => {
                    let paused = (side.job == OURS).then(|| pause_job(&side.db, point));
                    side.cluster.connect().flush_wal();
                    side.cluster.crash();
                    drop(paused);
                    side.db = side.cluster.connect();
                }
                Trouble::Failover => {
                    side.db.run(side.job);
                    let standby = standby.expect("it was made above");
                    standby.catch_up(&side.cluster);
                    standby.connect().run("SELECT pg_promote()");
                    *side = Side::new(standby, side.job);
                }
            }
        }
    }
}

fn pause_job(db: &Session, point: &str) -> impl Sized + use<> {
    let pause = db.pause_at(point);
    let job = db.spawn(OURS);
    pause.reached();
    (pause, job)
}
