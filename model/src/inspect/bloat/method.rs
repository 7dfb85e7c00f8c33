//! How each index access method fills its pages in a build.

use crate::layout::page::{HEADER_SIZE, ITEM_SIZE, PAGE_SIZE};

/// What lies between a page's header and its special space.
const ROOM: usize = PAGE_SIZE - HEADER_SIZE - 16;
const TID_SIZE: usize = 6;
/// A build's posting lists take a tenth of a page at most.
const LONGEST_POSTING: usize = PAGE_SIZE / 10 / 8 * 8 - ITEM_SIZE;
const INNER_FILLFACTOR: usize = 70;
/// `GinMaxItemSize`: a longer list gets a tree of its own.
const LONGEST_GIN_LIST: f64 = 2712.0;
/// These builds split pages as they go, which leaves them about this full.
const GIN_FILL: f64 = 0.55;
const GIST_FILL: f64 = 0.7;
const HASH_ENTRY: usize = 16 + ITEM_SIZE;
/// A bucket's page has room for this many duplicates beside its fair share of entries.
const HASH_SLACK: f64 = 100.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Method {
    Btree { fillfactor: usize, deduplicates: bool },
    Gin,
    Gist { fillfactor: usize },
    Hash { fillfactor: usize },
}

/// The entries with one key on one leaf.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Key {
    /// An entry without its list of rows. 0 on the leaves of GIN's posting trees.
    pub bytes: usize,
    pub rows: usize,
    /// GIN's compressed list.
    pub list_bytes: usize,
    /// The next leaf has more of them.
    pub goes_on: bool,
}

impl Method {
    /// The leaves that the key takes after a build, if `live` of its rows are left.
    pub fn leaves(self, key: Key, live: f64) -> f64 {
        let share = live / key.rows as f64;
        match self {
            Self::Btree { fillfactor, deduplicates } => {
                btree_leaves(key, live.round() as usize, fillfactor, deduplicates)
            }
            Self::Gin => match key.list_bytes as f64 * share {
                0.0 => 0.0,
                list if key.goes_on => list / ROOM as f64,
                list if list > LONGEST_GIN_LIST => 1.0,
                list => ((key.bytes + ITEM_SIZE) as f64 + list) / (ROOM as f64 * GIN_FILL),
            },
            Self::Gist { fillfactor } => {
                let room = (ROOM * fillfactor / 100) as f64 * GIST_FILL;
                live * (key.bytes + ITEM_SIZE) as f64 / room
            }
            Self::Hash { .. } if live > HASH_SLACK => live / (ROOM / HASH_ENTRY) as f64,
            Self::Hash { .. } => 0.0,
        }
    }

    /// The whole index. `pivot` is the mean size of a key on the upper levels.
    pub fn pages(self, leaves: f64, pivot: f64, table_rows: f64) -> f64 {
        match self {
            Self::Btree { .. } => {
                let room = ROOM - PAGE_SIZE * (100 - INNER_FILLFACTOR) / 100;
                let fanout = (room as f64 / (pivot + ITEM_SIZE as f64)).floor().max(2.0);
                let above = |&level: &f64| (level > 1.0).then(|| (level / fanout).ceil());
                1.0 + std::iter::successors(Some(leaves.ceil()), above).sum::<f64>()
            }
            Self::Gin => 2.0 + leaves.floor(),
            Self::Gist { .. } => 1.0 + leaves.floor(),
            Self::Hash { fillfactor } => 2.0 + hash_buckets(table_rows, fillfactor) + leaves,
        }
    }

    /// The most pages that a build can give, if we expect `pages`.
    pub fn largest_fresh(self, pages: f64) -> f64 {
        match self {
            Self::Btree { .. } => pages,
            // Their size depends on the order of the entries too.
            Self::Gin | Self::Gist { .. } => pages * 1.6,
            // The server only estimates the rows, and may double the buckets once more.
            Self::Hash { .. } => pages * 2.0 - 2.0,
        }
    }
}

/// Stands in for `_bt_load` and `_bt_buildadd`.
fn btree_leaves(key: Key, rows: usize, fillfactor: usize, deduplicates: bool) -> f64 {
    let entry = |rows: usize| {
        let list = if rows > 1 { (rows * TID_SIZE).next_multiple_of(8) } else { 0 };
        let size = key.bytes + list + ITEM_SIZE;
        // A leaf's last entry moves on, and leaves a high key without the list.
        let room = ROOM - 2 * ITEM_SIZE;
        let by_fillfactor = (room + list - PAGE_SIZE * (100 - fillfactor) / 100) / size;
        1.0 / by_fillfactor.min((room / size).saturating_sub(1)).max(1) as f64
    };
    let longest = LONGEST_POSTING.saturating_sub(key.bytes) / 8 * 8 / TID_SIZE;
    let longest = if deduplicates { longest.max(1) } else { 1 };
    match rows % longest {
        rest if rest == 0 || key.goes_on => rows as f64 / longest as f64 * entry(longest),
        rest => (rows / longest) as f64 * entry(longest) + entry(rest),
    }
}

/// A build goes by the table's rows, also for a partial index. It doubles the buckets up to 512,
/// and then adds them in quarters of a doubling.
fn hash_buckets(rows: f64, fillfactor: usize) -> f64 {
    let wanted = rows as u64 / (PAGE_SIZE * fillfactor / 100 / HASH_ENTRY).max(10) as u64;
    let doubled = wanted.max(2).next_power_of_two();
    (if doubled <= 512 { doubled } else { wanted.next_multiple_of(doubled / 8) }) as f64
}
