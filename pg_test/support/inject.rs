//! The injection points of test builds: `[leader/|worker/]POINT[@N]=ACTION`.

use std::sync::atomic::{AtomicU32, Ordering};

use super::{Session, wait_for};

impl Session {
    /// Adds to this session's injections. `RESET vacuum_ext.inject` removes them all.
    pub fn inject(&self, spec: &str) {
        self.run(&format!(
            "SELECT set_config('vacuum_ext.inject', concat_ws(', ',
                 nullif(current_setting('vacuum_ext.inject', true), ''), '{spec}'), false)"
        ));
    }

    /// Makes this session's vacuums stop at `point` until the pause is released.
    pub fn pause_at(&self, point: &str) -> Pause {
        static NEXT_KEY: AtomicU32 = AtomicU32::new(7000);
        let key = NEXT_KEY.fetch_add(1, Ordering::Relaxed);
        let holder = self.another();
        holder.run(&format!("SELECT pg_advisory_lock({key})"));
        self.inject(&format!("{point}=wait({key})"));
        Pause { holder, key, point: point.into() }
    }
}

#[must_use]
pub struct Pause {
    holder: Session,
    key: u32,
    point: String,
}

impl Pause {
    /// Waits until a participant has stopped here, and returns its process ID.
    #[track_caller]
    pub fn reached(&self) -> i64 {
        self.reached_by(1)[0]
    }

    #[track_caller]
    pub fn reached_by(&self, participants: usize) -> Vec<i64> {
        let waiters = format!(
            "SELECT pid FROM pg_locks WHERE locktype = 'advisory' AND objid = {} AND NOT granted",
            self.key
        );
        wait_for(&self.point, || {
            let rows = self.holder.rows(&waiters);
            (rows.len() >= participants).then(|| rows.iter().map(|row| row.int("pid")).collect())
        })
    }

    /// Lets everyone go on, now and whenever they pass the point again.
    pub fn release(self) {
        self.holder.run("SELECT pg_advisory_unlock_all()");
    }
}
