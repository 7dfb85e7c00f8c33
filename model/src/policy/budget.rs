//! Estimates how long the rest of a run takes, for the time budget and the progress display.

/// Scanning stops no earlier than this far into a budget. The estimate of an index pass is
/// rough, and a run that scanned nothing would achieve nothing.
const SHARE_FOR_INDEXES: f64 = 0.65;

/// Estimates run short more often than long: the index's pages are colder than the heap's.
const MARGIN: f64 = 1.2;

/// Kept back besides, for what does not grow with the pages: waking workers, or a busy machine.
const SLACK_SHARE: f64 = 0.1;
const MOST_SLACK_MS: f64 = 1000.0;

/// Milliseconds of wall-clock time for one page.
#[derive(Clone, Copy, Debug, Default)]
pub struct Pace {
    /// Measured on the scan so far, without the throttle's sleeps.
    pub work: f64,
    /// What the throttle charges.
    pub read: f64,
    pub dirty: f64,
}

/// What the scan has found that later steps must deal with.
#[derive(Clone, Copy, Debug, Default)]
pub struct Backlog {
    pub stubs: u64,
    pub stub_pages: u64,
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

    /// Indexes and Reap.
    pub fn rest(self, backlog: Backlog) -> f64 {
        self.index_pass(backlog) + self.heap_pages(backlog.stub_pages)
    }

    /// The time to keep back from a budget of `budget_ms` for Indexes and Reap.
    pub fn reserve(self, backlog: Backlog, budget_ms: f64) -> f64 {
        if backlog.stubs == 0 {
            return 0.0;
        }
        let slack = (budget_ms * SLACK_SHARE).min(MOST_SLACK_MS);
        (self.index_pass(backlog) * MARGIN + slack).min(budget_ms * SHARE_FOR_INDEXES)
            + self.heap_pages(backlog.stub_pages) * MARGIN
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
            let pace = Pace { work: 0.01, read: 0.02, dirty: 0.2 };
            let backlog = Backlog { stubs, stub_pages: 0, indexes: 2, index_pages };
            let more = Backlog { stubs: stubs * 2, stub_pages: 1, ..backlog };
            prop_assert_eq!(pace.reserve(Backlog { stubs: 0, ..backlog }, budget), 0.0);
            prop_assert!(pace.reserve(backlog, budget) < budget);
            prop_assert!(pace.reserve(backlog, budget) < pace.reserve(more, budget));
        }
    }
}
