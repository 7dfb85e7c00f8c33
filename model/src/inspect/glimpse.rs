//! What a few pages tell of a heap's dead rows, with no look at the status of any transaction.

use crate::layout::heap_page::{
    INFOMASK_AT, TUPLE_HEADER_SIZE, XMAX_AT, XMAX_INVALID, XMAX_IS_MULTI, XMAX_LOCK_ONLY,
};
use crate::layout::page::{ItemState, Page, u16_at, u32_at};

#[derive(Default)]
pub struct Glimpse {
    pages: u32,
    tuples: u64,
    tuple_bytes: u64,
    /// Of the transactions that have deleted or replaced a row.
    ages: Vec<u32>,
}

impl Glimpse {
    pub fn add(&mut self, page: Page, next_xid: u32) {
        (self.pages, self.tuple_bytes) =
            (self.pages + 1, self.tuple_bytes + page.tuple_bytes() as u64);
        let tuples = page.items().filter(|(_, item)| item.state() == ItemState::Normal);
        for head in tuples.filter_map(|(_, item)| page.head::<TUPLE_HEADER_SIZE>(item).ok()) {
            self.tuples += 1;
            if u16_at(head, INFOMASK_AT) & (XMAX_INVALID | XMAX_IS_MULTI | XMAX_LOCK_ONLY) == 0 {
                self.ages
                    .push(next_xid.wrapping_sub(u32_at(head, XMAX_AT)).cast_signed().max(0) as u32);
            }
        }
    }

    /// What the tuples on so many pages take. `None` if it has seen no page.
    pub fn tuple_bytes(&self, pages: u32) -> Option<u64> {
        (self.tuple_bytes * u64::from(pages)).checked_div(self.pages.into())
    }

    /// A horizon of this age keeps half of the dead rows, which are `dead_share` of all. `None` if
    /// most of them were not deleted: no horizon keeps a stub, or what a rollback has left.
    pub fn median_age(&mut self, dead_share: f64) -> Option<u32> {
        self.ages.sort_unstable();
        let is_most = self.ages.len() as f64 >= self.tuples as f64 * dead_share / 2.0;
        self.ages.get(self.ages.len() / 2).copied().filter(|_| is_most)
    }
}
