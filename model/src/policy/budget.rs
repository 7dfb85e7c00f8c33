//! Estimates how long the rest of a run takes, for the time budget and the progress display.

/// Scanning stops no earlier than this far into a budget. The estimate of an index pass is
/// rough, and a run that scanned nothing would achieve nothing.
const SHARE_FOR_INDEXES: f64 = 0.65;

/// Estimates run short more often than long: the index's pages are colder than the heap's.
const MARGIN: f64 = 1.2;

/// Kept back besides, for what does not grow with the pages: waking workers, or a busy machine.
const SLACK_SHARE: f64 = 0.1;
const MOST_SLACK_MS: f64 = 1000.0;

/// Pruning is put off only while the rest of the run fits this many times into the time left.
const ROOM_TO_POSTPONE: f64 = 2.0;
/// A scan that postpones only reads. To change and log a page takes about this many times as long.
const WRITING_FACTOR: f64 = 3.0;

/// The budget in which a round that takes `round_ms` in all is sure to be finished.
pub fn for_one_round(round_ms: f64) -> f64 {
    round_ms * MARGIN / SHARE_FOR_INDEXES
}

/// Milliseconds of wall-clock time for one page.
#[derive(Clone, Copy, Debug, Default)]
pub struct Pace {
    /// Measured on the scan so far, without the throttle's sleeps.
    pub work: f64,
    /// What the throttle charges.
    pub read: f64,
    pub dirty: f64,
    /// What `max_wal_rate` charges for a page image.
    pub image: f64,
}

/// What the scan has found that later steps must deal with.
#[derive(Clone, Copy, Debug, Default)]
pub struct Backlog {
    pub stubs: u64,
    pub stub_pages: u64,
    /// Those among them that are still to be pruned.
    pub postponed_pages: u64,
    pub indexes: u64,
    pub index_pages: u64,
}

impl Pace {
    pub fn heap_pages(self, pages: u64) -> f64 {
        pages as f64 * (self.work + self.read + self.dirty)
    }

    /// Every page is read, and at worst each stub dirties one page of each index.
    pub fn index_pass(self, backlog: Backlog) -> f64 {
        if backlog.stubs == 0 {
            return 0.0;
        }
        let dirtied = backlog.index_pages.min(backlog.stubs * backlog.indexes);
        backlog.index_pages as f64 * (self.work + self.read) + dirtied as f64 * self.dirty
    }

    /// `work` knows nothing of the writes that the scan has put off.
    fn reap(self, backlog: Backlog) -> f64 {
        let pruning = self.work * (WRITING_FACTOR - 1.0) + self.image;
        self.heap_pages(backlog.stub_pages) + backlog.postponed_pages as f64 * pruning
    }

    /// Indexes and Reap.
    pub fn rest(self, backlog: Backlog) -> f64 {
        self.index_pass(backlog) + self.reap(backlog)
    }

    /// Whether a scan with `unscanned` pages to go, which expects to find `backlog` in all, is well
    /// within `left_ms` of the end of Reap.
    pub fn leaves_room_to_postpone(self, unscanned: u64, backlog: Backlog, left_ms: f64) -> bool {
        let (work, dirty) = (self.work * WRITING_FACTOR, self.dirty + self.image);
        let writing = Pace { work, dirty, ..self }.rest(Backlog { postponed_pages: 0, ..backlog });
        (unscanned as f64 * (self.work + self.read) + writing) * ROOM_TO_POSTPONE <= left_ms
    }

    /// The time to keep back from a budget of `budget_ms` for Indexes and Reap.
    pub fn reserve(self, backlog: Backlog, budget_ms: f64) -> f64 {
        if backlog.stubs == 0 {
            return 0.0;
        }
        let slack = (budget_ms * SLACK_SHARE).min(MOST_SLACK_MS);
        (self.index_pass(backlog) * MARGIN + slack).min(budget_ms * SHARE_FOR_INDEXES)
            + self.reap(backlog) * MARGIN
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn the_reserve_grows_with_the_backlog_and_leaves_time_to_scan(
            stubs in 1u64..1 << 30, index_pages in 0u64..1 << 30, budget in 1.0f64..1e7,
        ) {
            let pace = Pace { work: 0.01, read: 0.02, dirty: 0.2, image: 0.25 };
            let backlog = Backlog { stubs, stub_pages: 0, postponed_pages: 0, indexes: 2, index_pages };
            let more = Backlog { stubs: stubs * 2, stub_pages: 1, ..backlog };
            prop_assert_eq!(pace.reserve(Backlog { stubs: 0, ..backlog }, budget), 0.0);
            prop_assert!(pace.reserve(backlog, budget) < budget);
            prop_assert!(pace.reserve(backlog, budget) < pace.reserve(more, budget));
        }

        #[test]
        fn postponing_ends_well_before_the_scan_must(
            costs in [0.0f64..1.0, 0.0f64..1.0, 0.0f64..1.0, 0.0f64..1.0],
            pages in 1u64..1 << 20, index_pages in 0u64..1 << 20, left in 2e3f64..1e8,
        ) {
            let pace = Pace { work: costs[0], read: costs[1], dirty: costs[2], image: costs[3] };
            let backlog = Backlog {
                stubs: pages * 9, stub_pages: pages, postponed_pages: pages, indexes: 2, index_pages,
            };
            if pace.leaves_room_to_postpone(0, backlog, left) {
                prop_assert!(pace.rest(backlog) * 2.0 <= left * 1.000_001);
                prop_assert!(pace.reserve(backlog, left) < left);
            }
            prop_assert!(pace.leaves_room_to_postpone(pages, backlog, 1e8));
        }
    }
}
