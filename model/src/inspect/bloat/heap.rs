//! Packs rows into pages as a rewrite does, which stands in for `raw_heap_insert`.

use crate::Block;
use crate::layout::heap_page::{HOT_UPDATED, Tuple};
use crate::layout::offsets::{MAX_HEAP_ITEMS, Offset};
use crate::layout::page::{HEADER_SIZE, ITEM_SIZE, Item, ItemState, PAGE_SIZE, Page};
use crate::survey::Survey;
use crate::survey::findings::Fate;

/// Fills one page after the other with the sampled rows, and scales that up to all rows.
pub struct Packing {
    /// What the fillfactor leaves of a page.
    room: usize,
    full_pages: u64,
    used: usize,
    items: usize,
    bytes: u64,
    weighted_bytes: u64,
}

impl Packing {
    pub fn new(fillfactor: u32) -> Self {
        let room = PAGE_SIZE - HEADER_SIZE - PAGE_SIZE * (100 - fillfactor as usize) / 100;
        Self { room, full_pages: 0, used: 0, items: 0, bytes: 0, weighted_bytes: 0 }
    }

    /// Adds a row that stands for `weight` rows.
    pub fn add(&mut self, length: usize, weight: u32) {
        let size = length.next_multiple_of(8) + ITEM_SIZE;
        if self.items > 0 && (self.used + size > self.room || self.items == MAX_HEAP_ITEMS) {
            (self.full_pages, self.used, self.items) = (self.full_pages + 1, 0, 0);
        }
        (self.used, self.items) = (self.used + size, self.items + 1);
        self.bytes += size as u64;
        self.weighted_bytes += size as u64 * u64::from(weight);
    }

    pub fn pages(&self) -> Block {
        let sampled = self.full_pages as f64 + (self.used as f64 / self.room as f64).min(1.0);
        (sampled * (self.weighted_bytes as f64 / self.bytes.max(1) as f64)).ceil() as Block
    }
}

/// An update in progress counts once, by its old version.
fn stays(fate: Fate) -> bool {
    matches!(fate, Fate::Live | Fate::Deleting)
}

/// The tuples that a rewrite would keep, once no snapshot needs the deleted ones.
pub fn live_rows<'a>(page: Page<'a>, survey: &'a Survey) -> impl Iterator<Item = (Offset, Item)> {
    page.items().filter(|&(at, item)| item.state() == ItemState::Normal && stays(survey.fate(at)))
}

/// Whether an index entry for `root` leads to such a tuple.
pub fn leads_to_live_row(page: Page, survey: &Survey, root: Offset) -> bool {
    let mut offset = root;
    // A corrupt chain may be a circle.
    for _ in 0..MAX_HEAP_ITEMS {
        let Some(item) = page.item(offset) else { break };
        offset = match (item.state(), Tuple::at(page, item)) {
            (ItemState::Redirect, _) => item.position() as Offset,
            (ItemState::Normal, _) if stays(survey.fate(offset)) => return true,
            (ItemState::Normal, Ok(old)) if old.infomask2() & HOT_UPDATED != 0 => old.successor(),
            _ => break,
        };
    }
    false
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn equal_rows_take_the_pages_that_division_gives(
            length in 24usize..8160, rows in 0usize..3000, fillfactor in 10u32..=100, weight in 1u32..9,
        ) {
            let mut packing = Packing::new(fillfactor);
            (0..rows).for_each(|_| packing.add(length, weight));
            let free = 8192 * (100 - fillfactor as usize) / 100;
            let per_page = ((8168 - free) / (length.div_ceil(8) * 8 + 4)).max(1);
            let truth = (rows * weight as usize).div_ceil(per_page) as u32;
            prop_assert!(packing.pages().abs_diff(truth) < weight, "{} {truth}", packing.pages());
        }
    }
}
