//! Divides one cost limit among participants that sleep at the same time.

/// A limit is not divided below this. One sleep is capped at four delays, so a limit near the
/// cost of a single page would let part of that cost go unpaid.
const SMALLEST_SHARE: u32 = 100;
/// The most that `vacuum_cost_delay` takes.
const LONGEST_SETTING_MS: f64 = 100.0;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Mode {
    /// Those who are at work share the whole rate.
    #[default]
    Shared,
    /// Each participant has an equal part, used or not.
    Divided,
}

/// With whom a run shares its rate.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Sharing {
    /// The other tables of its call.
    #[default]
    Call,
    /// The launcher's other runs. That rate can change at any time.
    Launcher,
    /// Nobody, as under autovacuum for a table with a throttle of its own.
    Alone,
}

/// Sleep `delay_ms` for every `limit` units of cost.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Rate {
    pub delay_ms: f64,
    pub limit: u32,
}

impl Rate {
    pub fn is_on(self) -> bool {
        self.delay_ms > 0.0
    }

    /// The rate at which each of `sharers` must go. It lowers the limit before it lengthens the
    /// delay, because a process that sleeps cannot stop or let go of a lock.
    pub fn share(self, sharers: u32) -> Rate {
        let limit = (self.limit / sharers).max(self.limit.min(SMALLEST_SHARE));
        let stretch = f64::from(sharers) * f64::from(limit) / f64::from(self.limit);
        Rate { delay_ms: self.delay_ms * stretch, limit }
    }

    /// As near to this rate as the server's settings can come.
    pub fn as_settings(self) -> Rate {
        let excess = (self.delay_ms / LONGEST_SETTING_MS).max(1.0);
        let limit = ((f64::from(self.limit) / excess) as u32).max(1);
        Rate { delay_ms: self.delay_ms.min(LONGEST_SETTING_MS), limit }
    }

    pub fn ms_for(self, cost: f64) -> f64 {
        self.delay_ms * cost / f64::from(self.limit)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn the_shares_add_up_to_the_rate(
            delay_ms in 0.01f64..100.0, limit in 1u32..=10_000, sharers in 1u32..64,
        ) {
            let whole = Rate { delay_ms, limit };
            let share = whole.share(sharers);
            let ratio = f64::from(sharers) / share.ms_for(1.0) * whole.ms_for(1.0);
            prop_assert!((ratio - 1.0).abs() < 1e-9);
            prop_assert!(share.limit >= limit.min(SMALLEST_SHARE));
            let set = share.as_settings();
            prop_assert!(set.delay_ms <= 100.0 && set.limit >= 1);
            prop_assert!(set.limit == 1 || set.ms_for(1.0) > share.ms_for(1.0) * 0.999);
        }
    }
}
