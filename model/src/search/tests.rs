use super::*;
use crate::layout::btree_entries::Key;
use proptest::prelude::*;
use std::collections::{BTreeSet, HashSet};

const PER_LEAF: usize = 50;
const FANOUT: usize = 40;
const PER_HEAP_PAGE: u32 = 20;
const ROWS: u32 = 200_000;

/// An index over rows that lie in the heap in the order of their numbers.
struct Index {
    /// A prefix and a row for each entry, in key order.
    entries: Vec<(u32, u32)>,
    /// Each page's entries, and its children if it has any. The root is last.
    pages: Vec<(Range<usize>, Vec<Block>)>,
    dead: BTreeSet<u32>,
    visited: HashSet<Block>,
    prefetched: HashSet<Block>,
    /// On a slow disk, the reads that are neither prefetched nor next to the one before.
    stalls: Option<u32>,
}

impl Index {
    fn new(entries: Vec<(u32, u32)>, is_dead: impl Fn(u32) -> bool) -> Self {
        let leaf = |start: usize| (start..entries.len().min(start + PER_LEAF), Vec::new());
        let mut pages: Vec<_> = (0..entries.len()).step_by(PER_LEAF).map(leaf).collect();
        let mut level: Vec<Block> = (0..pages.len() as Block).collect();
        while level.len() > 1 {
            let start = pages.len() as Block;
            for children in level.chunks(FANOUT) {
                pages.push((pages[children[0] as usize].0.clone(), children.to_vec()));
            }
            level = (start..pages.len() as Block).collect();
        }
        let dead = (0..ROWS).filter(|&row| is_dead(row)).collect();
        Self {
            entries,
            pages,
            dead,
            visited: HashSet::new(),
            prefetched: HashSet::new(),
            stalls: None,
        }
    }

    fn end(&self, entry: usize) -> End {
        let ((prefix, row), mut key): (_, Key) = (self.entries[entry], [0; KEY_BYTES]);
        key[..4].copy_from_slice(&prefix.to_le_bytes());
        key[4..8].copy_from_slice(&row.to_le_bytes());
        End { key, block: row / PER_HEAP_PAGE }
    }

    /// Whether it found everything, and the share of the index that it read.
    fn search(&mut self, is_tireless: bool) -> (bool, f64) {
        let blocks: BTreeSet<_> = self.dead.iter().map(|row| row / PER_HEAP_PAGE).collect();
        let dead_blocks: Vec<_> = blocks.into_iter().map(|block| block..block + 1).collect();
        let index_pages = self.pages.len() as Block;
        let quest = Quest {
            root: index_pages - 1,
            index_pages,
            heap_pages: ROWS / PER_HEAP_PAGE,
            dead_blocks: &dead_blocks,
            memory_bytes: 1 << 20,
            is_tireless,
        };
        search(self, &quest);
        (self.dead.is_empty(), self.visited.len() as f64 / f64::from(index_pages))
    }
}

impl Tree for Index {
    fn visit(&mut self, block: Block) -> Visit {
        assert!(self.visited.insert(block), "block {block} is read twice");
        let is_ahead =
            self.prefetched.contains(&block) || self.visited.contains(&block.wrapping_sub(1));
        self.stalls.iter_mut().for_each(|stalls| *stalls += u32::from(!is_ahead));
        let (entries, children) = self.pages[block as usize].clone();
        if !children.is_empty() {
            let child = |(at, block): (usize, Block)| {
                let low = self.end(self.pages[block as usize].0.start).key;
                Child { block, low: (at > 0).then_some(low) }
            };
            return Visit::Branch(children.into_iter().enumerate().map(child).collect());
        }
        let rows = || self.entries[entries.clone()].iter().map(|entry| entry.1);
        let span = (rows().max().unwrap() - rows().min().unwrap()) / PER_HEAP_PAGE;
        let dead_tids = rows().filter(|row| self.dead.remove(row)).count() as u32;
        let (first, last) = (self.end(entries.start), self.end(entries.end - 1));
        Visit::Leaf(Leaf {
            first,
            last,
            span,
            dead_tids,
            live_tids: entries.len() as u32 - dead_tids,
        })
    }

    fn prefetch(&mut self, block: Block) {
        assert!(!self.visited.contains(&block));
        self.prefetched.insert(block);
    }

    fn missing(&self) -> u64 {
        self.dead.len() as u64
    }

    fn stalls(&self) -> u32 {
        self.stalls.unwrap_or(0)
    }
}

fn shuffle(row: u32) -> u32 {
    (row.wrapping_mul(0x9e37_79b1) ^ row.wrapping_mul(0x85eb_ca6b) >> 13).wrapping_mul(0xc2b2_ae35)
        >> 8
}

fn ordered_by<K: Ord>(prefix: impl Fn(u32) -> u32, key: impl Fn(u32) -> K) -> Vec<(u32, u32)> {
    let mut entries: Vec<_> = (0..ROWS).map(|row| (prefix(row), row)).collect();
    entries.sort_by_key(|&(prefix, row)| (prefix, key(row)));
    entries
}

/// Up to three stretches of rows, of 1% of the table each at most.
fn purges() -> impl Strategy<Value = Vec<Range<u32>>> {
    let start = prop_oneof![Just(0), 0..ROWS, Just(ROWS - 1000)];
    let stretch = (start, 1..ROWS / 100).prop_map(|(start, rows)| start..start + rows);
    prop::collection::vec(stretch, 1..4)
}

fn within(purge: &[Range<u32>]) -> impl Fn(u32) -> bool {
    |row| purge.iter().any(|rows| rows.contains(&row))
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 24, ..crate::seeded() })]

    #[test]
    fn a_purge_is_found_in_a_twentieth_of_an_index_that_follows_the_heap(
        purge in purges(), is_descending: bool, wrap in prop_oneof![Just(0), 0..ROWS],
    ) {
        // After a rolling purge the newest rows are at the start of the heap.
        let key = |row| i64::from((row + wrap) % ROWS) * if is_descending { -1 } else { 1 };
        let (is_complete, share) = Index::new(ordered_by(|_| 0, key), within(&purge)).search(false);
        prop_assert!(is_complete && share < 0.05, "{is_complete} after {share}");
    }

    #[test]
    fn a_purge_is_found_under_each_prefix(purge in purges(), tenants in 2u32..24) {
        let entries = ordered_by(|row| shuffle(row) % tenants, |row| row);
        let (is_complete, share) = Index::new(entries, within(&purge)).search(false);
        prop_assert!(is_complete && share < 0.25, "{is_complete} after {share}");
    }

    #[test]
    fn it_gives_up_early_on_an_index_in_random_order(purge in purges()) {
        let (_, share) = Index::new(ordered_by(|_| 0, shuffle), within(&purge)).search(false);
        prop_assert!(share < 0.01, "{share}");
    }

    #[test]
    fn it_gives_up_soon_after_the_last_find_if_an_entry_is_missing(purge in purges()) {
        let mut entries = ordered_by(|_| 0, |row| row);
        entries.remove(purge[0].start as usize);
        let (is_complete, share) = Index::new(entries, within(&purge)).search(false);
        prop_assert!(!is_complete && share < 0.07, "{is_complete} after {share}");
    }

    #[test]
    fn every_leaf_can_be_reached(purge in purges()) {
        prop_assert!(Index::new(ordered_by(|_| 0, shuffle), within(&purge)).search(true).0);
    }
}

#[test]
fn most_of_a_long_run_is_asked_for_ahead_unless_its_blocks_ascend() {
    let [ascending, descending] = [1, -1].map(|sign| {
        let mut index =
            Index::new(ordered_by(|_| 0, |row| i64::from(row) * sign), |row| row < 40_000);
        assert!(index.search(false).0);
        assert!(index.prefetched.difference(&index.visited).count() <= MOST_AHEAD);
        index.prefetched.intersection(&index.visited).count()
    });
    assert!(ascending < 50, "the kernel reads those ahead by itself");
    assert!(descending > 750);
}

#[test]
fn on_a_slow_disk_a_purge_is_found_and_scattered_rows_are_soon_left_to_the_full_pass() {
    let search = |is_dead: fn(u32) -> bool| {
        let mut index =
            Index { stalls: Some(0), ..Index::new(ordered_by(|_| 0, |row| row), is_dead) };
        (index.search(false).0, index.stalls() <= 16)
    };
    assert_eq!(search(|row| row < ROWS / 30), (true, true));
    assert_eq!(search(|row| shuffle(row).is_multiple_of(1000)), (false, true));
}
