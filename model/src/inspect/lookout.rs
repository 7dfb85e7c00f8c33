//! What `health()` cannot see at one moment: how fast IDs are used, and how long a backlog has lasted.

const MINUTE_MICROS: i64 = 60_000_000;
const HOUR_MICROS: i64 = 60 * MINUTE_MICROS;
pub const MOST_SUSPECTS: usize = 64;

/// The counters at a time, which is 0 in an unused place.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[repr(C)]
pub struct Reading {
    pub at: i64,
    pub next_xid: u64,
    pub next_mxid: u32,
}

/// A table with too many dead rows.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[repr(C)]
pub struct Suspect {
    pub database: u32,
    pub table: u32,
    pub vacuums: u64,
    /// When it was first seen to have them.
    pub since: i64,
}

/// All zeroes is an empty one.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Lookout {
    minutes: [Reading; 16],
    hours: [Reading; 32],
    suspects: [Suspect; MOST_SUSPECTS],
    looked_at: i64,
}

impl Lookout {
    /// Keeps the first reading of each recent minute and hour.
    pub fn note(&mut self, now: Reading) {
        for (ring, period) in
            [(&mut self.minutes[..], MINUTE_MICROS), (&mut self.hours, HOUR_MICROS)]
        {
            let place = &mut ring[(now.at / period).rem_euclid(ring.len() as i64) as usize];
            if place.at / period != now.at / period {
                *place = now;
            }
        }
    }

    pub fn readings(&self) -> impl Iterator<Item = Reading> {
        self.minutes.into_iter().chain(self.hours).filter(|reading| reading.at != 0)
    }

    /// Takes all that there are now, and moves `since` back for those that were seen before. After a
    /// long pause that counts only if no vacuum has come in between.
    pub fn follow(&mut self, suspects: &mut [Suspect], now: i64) {
        let is_watched = now - self.looked_at <= HOUR_MICROS / 2;
        for suspect in &mut *suspects {
            let is_it = |it: &&Suspect| {
                (it.database, it.table) == (suspect.database, suspect.table)
                    && (is_watched || it.vacuums == suspect.vacuums)
            };
            suspect.since = self.suspects.iter().find(is_it).map_or(now, |it| it.since);
        }
        self.suspects = std::array::from_fn(|at| suspects.get(at).copied().unwrap_or_default());
        self.looked_at = now;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    fn empty() -> Lookout {
        let (minutes, hours) = Default::default();
        Lookout { minutes, hours, suspects: [Suspect::default(); MOST_SUSPECTS], looked_at: 0 }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn whoever_looks_often_has_a_reading_of_minutes_ago_and_one_of_a_day_ago(step in 10i64..300) {
            let (mut lookout, start) = (empty(), 1000 * HOUR_MICROS);
            let times = Vec::from_iter((start..start + 50 * HOUR_MICROS).step_by(step as usize * 1_000_000));
            times.iter().for_each(|&at| lookout.note(Reading { at, ..Reading::default() }));
            for (least, most) in [(2, 15), (23 * 60, 25 * 60)] {
                let ago = |it: Reading| (times[times.len() - 1] - it.at) / MINUTE_MICROS;
                prop_assert!(lookout.readings().any(|it| (least..=most).contains(&ago(it))));
            }
        }
    }

    #[test]
    fn a_backlog_lasts_until_it_has_gone_or_may_have_while_nobody_looked() {
        let mut lookout = empty();
        let mut since = |minute: i64, vacuums: Option<u64>| {
            let mut all = Vec::from_iter(vacuums.map(|vacuums| Suspect {
                table: 9,
                vacuums,
                ..<_>::default()
            }));
            lookout.follow(&mut all, minute * MINUTE_MICROS);
            all.pop().map(|it| it.since / MINUTE_MICROS)
        };
        let looks = [
            (100, Some(1)),
            (110, Some(2)),
            (500, Some(2)),
            (900, Some(3)),
            (901, None),
            (902, Some(3)),
        ];
        let expected = [Some(100), Some(100), Some(100), Some(900), None, Some(902)];
        assert_eq!(looks.map(|(minute, vacuums)| since(minute, vacuums)), expected);
    }
}
