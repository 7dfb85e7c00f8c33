//! When to search a B-tree for its dead entries, and when to read all of it.

use crate::Block;
use serde::{Deserialize, Serialize};

/// An index under 8 MB is read whole before a search would have paid for itself.
const FEWEST_PAGES: Block = 1024;
/// A search ends with a look at every buffer's header, and so many cost as much as a page or less.
const BUFFERS_PER_PAGE: u64 = 256;
/// With stubs on more of the heap than this, too many leaves have dead entries.
const MOST_STUB_PAGE_SHARE: f64 = 0.4;
/// Only a full pass finds the free pages that a lost map has forgotten.
const MOST_IN_A_ROW: u32 = 15;
const LONGEST_REST: u32 = 16;
/// Deleted pages that nothing remembers are worth a full pass once they are this part of an index.
const LOST_FRACTION: Block = 100;

pub fn is_large_enough(index_pages: Block, shared_buffers: u64) -> bool {
    index_pages >= FEWEST_PAGES && u64::from(index_pages) >= shared_buffers / BUFFERS_PER_PAGE
}

pub fn are_few_enough(stub_pages: u64, heap_pages: Block) -> bool {
    stub_pages as f64 <= f64::from(heap_pages) * MOST_STUB_PAGE_SHARE
}

pub fn has_lost_too_many(lost_pages: Block, index_pages: Block) -> bool {
    lost_pages > index_pages / LOST_FRACTION
}

/// What a search reads: the way down, the leaves with dead entries, and as many again that the
/// last run deleted.
pub fn expected_pages(index_pages: Block, stub_pages: u64, heap_pages: Block) -> u64 {
    let share = stub_pages as f64 / f64::from(heap_pages.max(1));
    (32 + (2.0 * share * f64::from(index_pages)) as u64).min(index_pages.into())
}

/// What is to be done with an index that could be searched.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Prospect {
    /// It cannot be.
    #[default]
    Never,
    /// Searches have failed of late, or a full pass is owed. It is searched only if that pass would
    /// not fit the time.
    LastResort,
    Untried,
    /// The last search succeeded.
    Good,
}

impl Prospect {
    /// Whether a full pass may be begun when the time that is left is `room` times its estimate.
    /// The scan has kept that time back for a last resort, and for no other.
    pub fn affords_full_pass(self, room: f64) -> bool {
        room >= if self == Prospect::LastResort { 1.0 } else { 2.0 }
    }
}

/// How the searches of one index have gone. Its fields are stored by name.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Record {
    pub filenode: u32,
    pub has_succeeded: bool,
    /// Since the last full pass.
    pub successes: u32,
    /// In a row.
    pub failures: u32,
    /// Full passes to go before the next search.
    pub rest: u32,
}

/// What one run did with an index.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Tries {
    pub successes: u32,
    pub failures: u32,
    pub full_passes: u32,
}

impl Record {
    /// `vacuums` is the table's `vacuum_count`. A crash or a promotion resets it, and may have cost
    /// the index its map. Where no record is kept, it also says when a full pass is owed.
    pub fn prospect(self, vacuums: u64) -> Prospect {
        let is_due = vacuums % u64::from(MOST_IN_A_ROW + 1) == u64::from(MOST_IN_A_ROW);
        match self {
            Record { has_succeeded: true, .. } if vacuums == 0 => Prospect::LastResort,
            Record { has_succeeded: false, failures: 0, .. } if is_due => Prospect::LastResort,
            _ if self.rest > 0 || self.successes >= MOST_IN_A_ROW => Prospect::LastResort,
            Record { has_succeeded: true, .. } => Prospect::Good,
            _ => Prospect::Untried,
        }
    }

    pub fn after(self, tries: Tries) -> Self {
        let successes = if tries.full_passes > 0 { 0 } else { self.successes + tries.successes };
        if tries.failures > 0 {
            // One failure may be an accident, such as a run that was stopped before Reap.
            let rest = ((1 << self.failures.min(5)) - 1).min(LONGEST_REST);
            Self { has_succeeded: false, successes, failures: self.failures + 1, rest, ..self }
        } else if tries.successes > 0 {
            Self { has_succeeded: true, successes, failures: 0, rest: 0, ..self }
        } else {
            Self { successes, rest: self.rest.saturating_sub(tries.full_passes), ..self }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    /// What each run did, given whether a search would succeed in it.
    fn runs(would_succeed: impl IntoIterator<Item = bool>) -> Vec<Tries> {
        let mut record = Record::default();
        let run = |succeeds: bool| {
            let searches = record.prospect(1) != Prospect::LastResort;
            let (successes, failures) = (searches && succeeds, searches && !succeeds);
            let tries = Tries {
                successes: successes.into(),
                failures: failures.into(),
                full_passes: (!successes).into(),
            };
            record = record.after(tries);
            tries
        };
        would_succeed.into_iter().map(run).collect()
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn neither_a_search_nor_a_full_pass_is_put_off_for_long(
            stretches in prop::collection::vec((any::<bool>(), 1usize..60), 1..6),
        ) {
            let runs = runs(stretches.into_iter().flat_map(|(succeeds, n)| vec![succeeds; n]));
            prop_assert!(runs.windows(16).all(|runs| runs.iter().any(|run| run.full_passes > 0)));
            prop_assert!(runs.windows(17).all(|runs| runs.iter().any(|run| run.successes + run.failures > 0)));
        }
    }

    #[test]
    fn a_full_pass_comes_without_a_record_too_and_after_a_crash() {
        let owed = (0..48).filter(|&n| Record::default().prospect(n) == Prospect::LastResort);
        assert_eq!(Vec::from_iter(owed), [15, 31, 47]);
        let good = Record::default().after(Tries { successes: 1, ..Tries::default() });
        assert_eq!([0, 15].map(|n| good.prospect(n)), [Prospect::LastResort, Prospect::Good]);
    }

    #[test]
    fn an_index_that_cannot_be_searched_is_seldom_tried() {
        assert!(runs([false; 100]).iter().map(|run| run.failures).sum::<u32>() <= 10);
    }
}
