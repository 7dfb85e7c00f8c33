//! Hands out numbered units of work, each exactly once, across processes.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

const MAX_LANES: usize = 32;

/// The units are cut into lanes. A participant works along its own lane and then helps on the
/// others, which keeps participants on different pages of the visibility and free space maps.
#[derive(Default)]
pub struct Claims {
    next: [AtomicU32; MAX_LANES],
    end: [AtomicU32; MAX_LANES],
    lanes: AtomicU32,
}

impl Claims {
    /// Call it while nobody claims. With one lane the units go out in order.
    pub fn reset(&self, units: u32, lanes: usize) {
        let lanes = lanes.clamp(1, MAX_LANES);
        let edge = |lane: usize| (u64::from(units) * lane as u64 / lanes as u64) as u32;
        for lane in 0..lanes {
            self.next[lane].store(edge(lane), Relaxed);
            self.end[lane].store(edge(lane + 1), Relaxed);
        }
        self.lanes.store(lanes as u32, Relaxed);
    }

    pub fn claim(&self, participant: usize) -> Option<u32> {
        let lanes = self.lanes.load(Relaxed) as usize;
        (0..lanes).map(|step| (participant + step) % lanes).find_map(|lane| {
            let end = self.end[lane].load(Relaxed);
            self.next[lane].fetch_update(Relaxed, Relaxed, |n| (n < end).then_some(n + 1)).ok()
        })
    }

    pub fn first_unclaimed(&self) -> Option<u32> {
        (0..self.lanes.load(Relaxed) as usize).find_map(|lane| {
            Some(self.next[lane].load(Relaxed)).filter(|&n| n < self.end[lane].load(Relaxed))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn every_unit_goes_out_once(
            units in 0u32..200,
            lanes in 0usize..40,
            turns in prop::collection::vec(0usize..50, 200),
        ) {
            let claims = Claims::default();
            claims.reset(units, lanes);
            let mut left: std::collections::BTreeSet<u32> = (0..units).collect();
            for participant in turns {
                prop_assert_eq!(claims.first_unclaimed(), left.first().copied());
                match claims.claim(participant) {
                    Some(unit) => prop_assert!(left.remove(&unit)),
                    None => prop_assert!(left.is_empty()),
                }
            }
        }
    }
}
