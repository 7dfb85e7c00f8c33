//! Whether a run is worth making, and how soon.

use super::aging::Age;

/// A run that removes no row must do something to this share of the pages that it reads.
const WORTHWHILE_SHARE: f64 = 0.05;
/// Marking a page all-visible counts as this much of a page of dead rows.
const MARK_WORTH: f64 = 0.1;
/// The pages of dead rows at which urgency is one half.
const HALFWAY_PAGES: f64 = 1000.0;
/// Any DDL or `ANALYZE` leaves a few dead rows in a dozen catalogs. Less than this can wait.
const LEAST_CATALOG_PAGES: f64 = 8.0;

/// Dead rows on so few pages, and fewer than a scan notices, cost less than a run and its record.
const SLIGHT_PAGES: u64 = 4;
const SLIGHT_ROWS: u64 = 16;
/// Unless they are this share of the table, at which autovacuum would come for a larger one.
const SLIGHT_SHARE: f64 = 0.2;

/// What a run would achieve.
#[derive(Clone, Copy, Debug, Default)]
pub struct Gain {
    /// The pages that are not all-visible.
    pub modified_pages: u64,
    /// Those that it would prune, reap, freeze or mark all-visible.
    pub improved_pages: u64,
    /// How many pages the rows and stubs that it would remove have filled.
    pub dead_pages: f64,
    /// The rows that it would remove. Even a few dozen may lie where every query starts.
    pub dead_rows: u64,
    /// The table's rows, if it has been vacuumed before.
    pub settled_rows: Option<u64>,
    /// The pages that its other work concerns: an empty tail, a pending list, hidden free space.
    pub upkeep_pages: u64,
    /// The heap is a catalog, whose work has not been put off for too long.
    pub can_wait: bool,
}

pub fn is_worthwhile(pages: u64, of_pages: u64) -> bool {
    pages > 0 && pages as f64 >= of_pages as f64 * WORTHWHILE_SHARE
}

/// Whether a heap is tiny, and a run worthwhile if it has a modified page. `counted_dead` is the
/// server's count of dead rows, if the heap has been vacuumed before.
pub fn is_due_at_a_glance(pages: u32, counted_dead: Option<u64>) -> bool {
    (1..=SLIGHT_PAGES).contains(&pages.into()) && counted_dead.is_none_or(|it| it >= SLIGHT_ROWS)
}

impl Gain {
    pub fn is_worthwhile(&self) -> bool {
        let improves =
            self.dead_rows > 0 || is_worthwhile(self.improved_pages, self.modified_pages);
        let has_work = self.upkeep_pages > 0 || (improves && !self.is_slight());
        has_work && (!self.can_wait || self.pages() >= LEAST_CATALOG_PAGES)
    }

    fn is_slight(&self) -> bool {
        let is_small_part = |rows: u64| (self.dead_rows as f64) < rows as f64 * SLIGHT_SHARE;
        self.improved_pages <= SLIGHT_PAGES
            && (1..SLIGHT_ROWS).contains(&self.dead_rows)
            && self.settled_rows.is_some_and(is_small_part)
    }

    /// All of it, in pages of dead rows.
    fn pages(&self) -> f64 {
        self.dead_pages + (self.improved_pages + self.upkeep_pages) as f64 * MARK_WORTH
    }
}

/// From 1 up for a table that is old enough for an aggressive run, by age alone: wraparound comes
/// before any bloat. Below 1 by the gain, and 0 if no run is worthwhile.
pub fn urgency(age: &Age, gain: &Gain) -> f64 {
    if age.is_old {
        return 1.0 + age.share;
    }
    if gain.is_worthwhile() { gain.pages() / (gain.pages() + HALFWAY_PAGES) } else { 0.0 }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn age_outranks_bloat_and_more_outranks_less(pages in 1u32.., dead in 0.0..0.5, share in 0.0..9.0) {
            let gain = |dead: f64| Gain {
                modified_pages: pages.into(),
                improved_pages: pages.into(),
                dead_pages: f64::from(pages) * dead,
                ..Gain::default()
            };
            let (young, old) = (Age::default(), |share| Age { share, is_old: true, ..Age::default() });
            let rising = [
                urgency(&young, &Gain { improved_pages: u64::from(pages) / 21, ..gain(dead) }),
                urgency(&young, &gain(dead)),
                urgency(&young, &gain(dead + 0.5)),
                urgency(&old(share), &gain(1.0)),
                urgency(&old(share + 0.001), &Gain::default()),
            ];
            prop_assert!(rising[0] == 0.0 && rising.is_sorted_by(|a, b| a < b), "{rising:?}");
        }
    }
}
