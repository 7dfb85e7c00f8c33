//! How many reads a process asks the kernel for ahead of time: none while its reads do not stall.

use std::time::Duration;

/// No read from the page cache takes so long.
pub const STALL: Duration = Duration::from_micros(250);
/// Stalls count if they take this part of the time, or more.
const NOTICEABLE_FRACTION: u32 = 8;
const FIRST_REQUESTS: u32 = 16;
const MOST_REQUESTS: u32 = 256;
/// Advice that works hides the need for it. So after this many pages without a stall it is left
/// off, and after twice as many each time that turns out wrong.
const CALM_PAGES: std::ops::Range<u32> = 1 << 10..1 << 16;

#[derive(Default)]
pub struct Depth {
    pub requests: u32,
    /// When the last stall ended, and whether it counted.
    last_stall: (Duration, bool),
    calm_pages: u32,
    relapses: u32,
}

impl Depth {
    /// The read of so many pages, which has ended `now`, has `waited` so long.
    pub fn note(&mut self, pages: u32, waited: Duration, now: Duration) {
        let is_stall = waited >= STALL;
        let counts = is_stall && waited * NOTICEABLE_FRACTION >= now - self.last_stall.0;
        // One alone may be the scheduler's doing.
        if counts && (self.last_stall.1 || self.requests > 0) {
            self.requests = (self.requests * 2).clamp(FIRST_REQUESTS, MOST_REQUESTS);
            self.calm_pages = 0;
        } else if self.requests > 0 {
            self.calm_pages += pages;
            if self.calm_pages >= (CALM_PAGES.start << self.relapses).min(CALM_PAGES.end) {
                (self.requests, self.relapses) = (0, (self.relapses + 1).min(16));
            }
        }
        if is_stall {
            self.last_stall = (now, counts);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    /// A disk that answers after `latency`, however many requests it has. Returns the time for
    /// 100,000 pages of `work` each, and the most requests.
    fn read(latency: Duration, work: Duration) -> (Duration, u32) {
        let (mut depth, mut now, mut most) = (Depth::default(), Duration::ZERO, 0);
        let mut asked = std::collections::VecDeque::new();
        for _ in 0..100_000 {
            while asked.len() <= depth.requests as usize {
                asked.push_back(now + latency);
            }
            let waited = asked.pop_front().unwrap().saturating_sub(now);
            now += waited;
            depth.note(1, waited, now);
            (now, most) = (now + work, most.max(depth.requests));
        }
        (now, most)
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 20, ..crate::seeded() })]

        #[test]
        fn it_hides_a_slow_disk_and_leaves_the_page_cache_and_a_slow_reader_alone(
            latency in 500u64..2000, work in 10u64..100,
        ) {
            let [latency, work] = [latency, work].map(Duration::from_micros);
            prop_assert!(read(latency, work).0 < work * 130_000);
            prop_assert_eq!(read(STALL / 10, work).1, 0);
            prop_assert_eq!(read(latency, latency * 10).1, 0);
        }
    }
}
