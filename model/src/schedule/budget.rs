//! A job's time, and every rule that takes a share of it.

use std::time::Duration;

/// Once finding the work has taken this part of the time that was left, the work found is begun.
const SURVEY_FRACTION: u32 = 3;
/// From this part of the budget on, a heap gets only a glance.
const HURRY_FRACTION: u32 = 4;
/// What is in the way is looked at again after this part of the time that it has lasted.
const PAUSE_FRACTION: u32 = 4;
const SHORTEST_PAUSE: Duration = Duration::from_millis(50);
pub const LONGEST_PAUSE: Duration = Duration::from_secs(60);
/// A turn that a lock or a pin ends has waited, or kept somebody waiting. So each one makes the
/// pause before the next this many times longer.
const BACKOFF: u32 = 4;
pub const LONGEST_BACKOFF: Duration = Duration::from_secs(600);
/// A worker slot or a database is often free again within this time.
const LEAST_PATIENCE: Duration = Duration::from_secs(1);
/// A busy machine may take this long to start a process, however short `lock_timeout` is.
const LEAST_TO_CONNECT: Duration = Duration::from_secs(5);
/// A run that stops at the deadline still has its free space map and `pg_class` to write.
const LEAST_OVERRUN: Duration = Duration::from_secs(10);
const OVERRUN_FRACTION: u32 = 10;

#[derive(Clone, Copy, Debug)]
pub struct Budget {
    pub time: Option<Duration>,
    pub lock_timeout: Duration,
    /// By then an idle standby has reported a horizon from after the job's start.
    pub feedback: Duration,
}

impl Budget {
    pub fn left(&self, now: Duration) -> Option<Duration> {
        self.time.map(|time| time.saturating_sub(now))
    }

    pub fn is_spent(&self, now: Duration) -> bool {
        self.left(now) == Some(Duration::ZERO)
    }

    /// When one of `parts` equal shares of the time that is left ends.
    pub fn end_of_share(&self, now: Duration, parts: u32) -> Option<Duration> {
        self.left(now).map(|left| now + left / parts)
    }

    pub fn end_of_survey(&self, now: Duration) -> Duration {
        self.end_of_share(now, SURVEY_FRACTION).unwrap_or(Duration::MAX)
    }

    pub fn hurries(&self, now: Duration) -> bool {
        self.time.is_some_and(|time| now > time / HURRY_FRACTION)
    }

    /// Whether a standby's horizon may still be from before the job. Half of a short budget is kept
    /// for the work that the wait is for.
    pub fn awaits_feedback(&self, now: Duration) -> bool {
        now < self.feedback && self.time.is_none_or(|time| now < time / 2)
    }

    /// When to look again at something that has been in the way `since`. The pause leaves half of
    /// the time for the work, and there is none if that makes it far too short.
    pub fn next_look(&self, now: Duration, since: Duration, setbacks: u32) -> Option<Duration> {
        let backoff = SHORTEST_PAUSE.saturating_mul(BACKOFF.saturating_pow(setbacks.max(1) - 1));
        let backoff = backoff.min(LONGEST_BACKOFF);
        let pause = ((now - since) / PAUSE_FRACTION).min(LONGEST_PAUSE).max(backoff);
        let pause = self.left(now).map_or(pause, |left| pause.min(left / 2));
        (pause >= SHORTEST_PAUSE.max(backoff / BACKOFF.pow(2))).then_some(now + pause)
    }

    /// How long a job with nothing else to do waits for a worker slot or a database.
    pub fn patience(&self) -> Duration {
        self.time.unwrap_or(self.lock_timeout.max(LEAST_PATIENCE))
    }

    pub fn time_to_connect(&self) -> Duration {
        self.lock_timeout.max(LEAST_TO_CONNECT)
    }

    /// For how long after the deadline a worker may be busy.
    pub fn overrun(&self) -> Option<Duration> {
        self.time.map(|time| (time / OVERRUN_FRACTION).max(LEAST_OVERRUN))
    }
}
