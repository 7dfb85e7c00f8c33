//! Adds up the sampled leaves of an index.
//!
//! An entry does not show that its row is dead, so some keys are drawn whose rows the caller looks
//! up in the heap. They are drawn by priority sampling, in proportion to their rows: one huge key
//! among many small ones then adds no noise.

use super::entries::{self, Role, Tid};
use super::method::{Key, Method};
use crate::Block;
use crate::layout::page::{Malformed, Page};
use std::cmp::Reverse;
use std::collections::{BTreeMap, HashSet};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

const LOOKUPS_PER_KEY: usize = 8;
/// How much more the last leaf holds if a B-tree is filled by inserts, and not by a build.
const LAST_LEAF_EXTRA: f64 = 0.11;
/// What is left of a page of GIN's pending list, which is anything from a tenth to two pages.
const MERGED_SHARE: f64 = 0.5;

struct Drawn {
    key: Key,
    weight: u32,
    tids: Vec<Tid>,
}

#[derive(Clone, Copy, Default)]
struct Totals {
    leaves: f64,
    rows: f64,
}

pub struct IndexSample {
    method: Method,
    all: Totals,
    keys: u64,
    most_drawn: usize,
    /// By priority, highest first. The bits of positive floats sort as the floats do.
    drawn: BTreeMap<Reverse<u64>, Drawn>,
    /// The highest priority that was not drawn.
    threshold: f64,
    pivots: (usize, usize),
    unsorted: f64,
    posting_roots: f64,
    posting_leaves: f64,
}

/// What is known of the index's table.
#[derive(Clone, Copy)]
pub struct Table {
    pub rows: f64,
    /// The index has one entry for each row.
    pub is_covered: bool,
    /// It is a TOAST table, of which a rewrite inserts this share anew.
    pub reinserted: Option<f64>,
}

impl IndexSample {
    /// With no keys to draw, every entry counts as live.
    pub fn new(method: Method, most_drawn: usize) -> Self {
        Self {
            method,
            all: Totals::default(),
            keys: 0,
            most_drawn,
            drawn: BTreeMap::new(),
            threshold: 0.0,
            pivots: (0, 0),
            unsorted: 0.0,
            posting_roots: 0.0,
            posting_leaves: 0.0,
        }
    }

    /// Adds a page that stands for `weight` pages.
    pub fn add(&mut self, page: Page, weight: u32) -> Result<(), Malformed> {
        match entries::read(self.method, page, &mut |key, tids| self.add_key(key, tids, weight))? {
            Role::Bounded(bytes) => self.pivots = (self.pivots.0 + bytes, self.pivots.1 + 1),
            Role::Unsorted => self.unsorted += f64::from(weight),
            Role::PostingRoot => self.posting_roots += f64::from(weight),
            Role::Other => {}
        }
        Ok(())
    }

    fn add_key(&mut self, key: Key, tids: &[Tid], weight: u32) {
        let rows = key.rows as f64 * f64::from(weight);
        let leaves = self.method.leaves(key, key.rows as f64) * f64::from(weight);
        self.all = Totals { leaves: self.all.leaves + leaves, rows: self.all.rows + rows };
        self.posting_leaves += if key.goes_on { leaves } else { 0.0 };
        if self.most_drawn == 0 {
            return;
        }
        self.keys += 1;
        let random = |salt| BuildHasherDefault::<DefaultHasher>::new().hash_one((self.keys, salt));
        let priority = rows * (u64::MAX as f64 / random(0).max(1) as f64);
        if priority <= self.threshold {
            return;
        }
        let parts = tids.len().min(LOOKUPS_PER_KEY);
        let one_of = |part: usize| {
            let part_of = &tids[part * tids.len() / parts..(part + 1) * tids.len() / parts];
            part_of[random(part + 1) as usize % part_of.len()]
        };
        let tids = (0..parts).map(one_of).collect();
        self.drawn.insert(Reverse(priority.to_bits()), Drawn { key, weight, tids });
        if self.drawn.len() > self.most_drawn
            && let Some((Reverse(lowest), _)) = self.drawn.pop_last()
        {
            self.threshold = f64::from_bits(lowest);
        }
    }

    /// The rows to look up, in the heap's order.
    pub fn lookups(&self) -> Vec<Tid> {
        let mut tids = Vec::from_iter(self.drawn.values().flat_map(|key| &key.tids).copied());
        tids.sort_unstable();
        tids
    }

    fn live(&self, live: &HashSet<Tid>) -> Totals {
        let mut totals = if self.most_drawn == 0 { self.all } else { Totals::default() };
        for Drawn { key, weight, tids } in self.drawn.values() {
            let found = tids.iter().filter(|tid| live.contains(tid)).count();
            let rows = (key.rows * found) as f64 / tids.len() as f64;
            let weight = f64::from(*weight).max(self.threshold / key.rows as f64);
            totals.leaves += weight * self.method.leaves(*key, rows);
            totals.rows += weight * rows;
        }
        totals
    }

    /// The pages after a rebuild, of an index that has `pages` now. `live` are those of the
    /// lookups that found a row. `None` if too much of it is unsorted to tell.
    pub fn needed(&self, pages: Block, table: Table, live: &HashSet<Tid>) -> Option<Block> {
        let live = self.live(live);
        let share = live.rows / self.all.rows.max(1.0);
        // The heap's sample counts rows far better than the lookups do.
        let per_row = [live, self.all].into_iter().find(|totals| totals.rows > 0.0);
        let leaves = match per_row.filter(|_| table.is_covered) {
            Some(totals) => totals.leaves / totals.rows * table.rows,
            None => live.leaves,
        };
        let reinsert = |kept: f64| (leaves * kept - LAST_LEAF_EXTRA).max((leaves * kept).min(1.0));
        let leaves = table.reinserted.map_or(leaves, reinsert);
        let roots = self.posting_roots.min(self.posting_leaves * share);
        let pivot = self.pivots.0 as f64 / self.pivots.1.max(1) as f64;
        let sorted = self.method.pages(leaves, pivot, table.rows) + roots;
        if self.unsorted > sorted / 2.0 {
            return None;
        }
        let needed = sorted + self.unsorted * MERGED_SHARE;
        let looks_fresh = (needed..=self.method.largest_fresh(needed)).contains(&pages.into());
        Some(if looks_fresh { pages } else { needed as Block })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_few_lookups_give_the_live_rows_of_huge_and_small_keys() {
        let mut sample =
            IndexSample::new(Method::Btree { fillfactor: 90, deduplicates: true }, 2000);
        let is_live = |&(block, offset): &Tid| block % 500 == 0 || offset % 2 == 0;
        let mut truth = 0;
        for block in 0..50_000 {
            let tids =
                Vec::from_iter((0..if block % 500 == 0 { 900 } else { 4 }).map(|n| (block, n)));
            truth += 3 * tids.iter().filter(|tid| is_live(tid)).count();
            sample.add_key(Key { bytes: 16, rows: tids.len(), ..Key::default() }, &tids, 3);
        }
        let lookups = sample.lookups();
        assert!(lookups.len() <= 2000 * LOOKUPS_PER_KEY);
        let rows = sample.live(&lookups.into_iter().filter(is_live).collect()).rows;
        assert!((rows / truth as f64 - 1.0).abs() < 0.05, "{rows} {truth}");
    }
}
