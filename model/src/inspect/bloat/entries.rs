//! Reads the keys and the row addresses on an index's leaves.

use super::method::{Key, Method};
use crate::Block;
use crate::layout::btree_page::{self, ALT_TID, BtreePage, Kind, block_of};
use crate::layout::offsets::Offset;
use crate::layout::page::{HEADER_SIZE, Item, LOWER_AT, Malformed, PAGE_SIZE, Page};
use crate::layout::page::{u16_at, u32_at};

pub type Tid = (Block, Offset);

/// The address of a row, and then the flags and the size.
const ENTRY_HEADER: usize = 8;
/// Where GiST and hash keep a page's flags.
const FLAGS_AT: usize = PAGE_SIZE - 4;
const GIST_LEAF: u16 = 0x1;
const GIST_DELETED: u16 = 0x2;
const HASH_BUCKET_OR_OVERFLOW: u16 = 0x3;
/// A B-tree's high key has this if the leaf was split between equal keys.
const PIVOT_HAS_TID: u16 = 0x1000;

const GIN_RIGHT_AT: usize = PAGE_SIZE - 8;
const GIN_FLAGS_AT: usize = PAGE_SIZE - 2;
const GIN_DATA: u16 = 0x01;
const GIN_LEAF: u16 = 0x02;
const GIN_DELETED: u16 = 0x04;
const GIN_PENDING: u16 = 0x10;
const GIN_COMPRESSED: u16 = 0x80;
const GIN_HAS_TREE: u16 = 0xffff;
const GIN_LIST_IS_COMPRESSED: u32 = 1 << 31;
const GIN_OFFSET_BITS: u32 = 11;

/// What a page is, apart from its entries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// A B-tree's leaf, with the size of its high key.
    Bounded(usize),
    /// In GIN's pending list, or in a format from before 9.4: what it becomes is unknown.
    Unsorted,
    /// An inner page of one of GIN's posting trees.
    PostingRoot,
    Other,
}

/// Calls `each` for every key on the page. No page makes it panic.
pub fn read(
    method: Method,
    page: Page,
    each: &mut impl FnMut(Key, &[Tid]),
) -> Result<Role, Malformed> {
    let flags = u16_at(page.0, FLAGS_AT);
    match method {
        _ if page.is_new() => {}
        Method::Btree { .. } if BtreePage(page).kind() == Kind::Leaf => return btree(page, each),
        Method::Gin => return gin(page, each),
        Method::Gist { .. } if flags & (GIST_LEAF | GIST_DELETED) == GIST_LEAF => {
            for (_, item) in page.items() {
                let entry = entry(page, item)?;
                each(Key { bytes: entry.len(), rows: 1, ..Key::default() }, &[tid(entry)]);
            }
        }
        Method::Hash { .. } if flags & HASH_BUCKET_OR_OVERFLOW != 0 => {
            let entries = page.items().map(|(_, item)| entry(page, item));
            let entries = entries.collect::<Result<Vec<_>, _>>()?;
            for equal in entries.chunk_by(|a, b| a[ENTRY_HEADER..] == b[ENTRY_HEADER..]) {
                let tids: Vec<Tid> = equal.iter().map(|entry| tid(entry)).collect();
                each(Key { bytes: equal[0].len(), rows: tids.len(), ..Key::default() }, &tids);
            }
        }
        _ => {}
    }
    Ok(Role::Other)
}

fn entry(page: Page<'_>, item: Item) -> Result<&[u8], Malformed> {
    (page.0.get(item.position()..item.position() + item.length()))
        .filter(|entry| entry.len() >= ENTRY_HEADER)
        .ok_or(Malformed("a line pointer leads to no index entry"))
}

fn tid(bytes: &[u8]) -> Tid {
    (block_of(bytes), u16_at(bytes, 4))
}

fn btree(page: Page, each: &mut impl FnMut(Key, &[Tid])) -> Result<Role, Malformed> {
    let mut items = page.items().map(|(_, item)| item);
    let high_key = BtreePage(page).right_sibling().and_then(|_| items.next());
    let high_key = high_key.map(|item| entry(page, item)).transpose()?;
    let (mut value, mut tids): (&[u8], Vec<Tid>) = (&[], Vec::new());
    let key =
        |value: &[u8], rows| Key { bytes: ENTRY_HEADER + value.len(), rows, ..Key::default() };
    for item in items {
        let entry = entry(page, item)?;
        let (list, key_end) = match u16_at(entry, 6) & ALT_TID {
            0 => (entry[..6].as_chunks().0, entry.len()),
            _ => (btree_page::posting_list(page, item, entry)?, block_of(entry) as usize),
        };
        let next = entry.get(ENTRY_HEADER..key_end).ok_or(Malformed("an entry has no key"))?;
        if next != value && !tids.is_empty() {
            each(key(value, tids.len()), &tids);
            tids.clear();
        }
        value = next;
        tids.extend(list.iter().map(|bytes| tid(bytes)));
    }
    if !tids.is_empty() {
        let goes_on = high_key.is_some_and(|high| {
            u16_at(high, 4) & PIVOT_HAS_TID != 0 && high[ENTRY_HEADER..].starts_with(value)
        });
        each(Key { goes_on, ..key(value, tids.len()) }, &tids);
    }
    Ok(high_key.map_or(Role::Other, |high| Role::Bounded(high.len())))
}

fn gin(page: Page, each: &mut impl FnMut(Key, &[Tid])) -> Result<Role, Malformed> {
    let has = |flag: u16| u16_at(page.0, GIN_FLAGS_AT) & flag != 0;
    let mut list = |bytes: usize, list: &[u8], goes_on: bool| {
        let tids = gin_list(list)?;
        if !tids.is_empty() {
            each(Key { bytes, rows: tids.len(), list_bytes: list.len(), goes_on }, &tids);
        }
        Ok(())
    };
    match (has(GIN_DATA), has(GIN_LEAF)) {
        _ if has(GIN_DELETED) => {}
        _ if has(GIN_PENDING) => return Ok(Role::Unsorted),
        (true, false) => return Ok(Role::PostingRoot),
        (true, true) if !has(GIN_COMPRESSED) => return Ok(Role::Unsorted),
        (true, true) => {
            // The page's upper bound comes first.
            let lists = page.0.get(HEADER_SIZE + 8..u16_at(page.0, LOWER_AT).into());
            list(0, lists.unwrap_or_default(), u32_at(page.0, GIN_RIGHT_AT) != Block::MAX)?;
        }
        (false, true) => {
            for (_, item) in page.items() {
                let entry = entry(page, item)?;
                match tid(entry) {
                    (_, 0 | GIN_HAS_TREE) => {}
                    (start, _) if start & GIN_LIST_IS_COMPRESSED == 0 => return Ok(Role::Unsorted),
                    (start, _) => {
                        let start = entry.len().min((start & !GIN_LIST_IS_COMPRESSED) as usize);
                        list(start, &entry[start..], false)?;
                    }
                }
            }
        }
        (false, false) => {}
    }
    Ok(Role::Other)
}

/// Segments, each of an address, a length, and the steps to the next addresses in base 128.
fn gin_list(mut list: &[u8]) -> Result<Vec<Tid>, Malformed> {
    let mut tids = Vec::new();
    while let Some((head, rest)) = list.split_first_chunk::<8>() {
        let length = usize::from(u16_at(head, 6));
        let steps = rest.get(..length).ok_or(Malformed("a posting list is too long"))?;
        let (block, offset) = tid(head);
        let mut number = u64::from(block) << GIN_OFFSET_BITS | u64::from(offset);
        tids.push((block, offset));
        for digits in steps.split_inclusive(|digit| digit & 0x80 == 0) {
            let step = digits.iter().rev().fold(0, |sum, digit| sum << 7 | u64::from(digit & 0x7f));
            number = number.wrapping_add(step);
            let offset = number % (1 << GIN_OFFSET_BITS);
            tids.push(((number >> GIN_OFFSET_BITS) as Block, offset as Offset));
        }
        list = rest.get(length.next_multiple_of(2)..).unwrap_or_default();
    }
    Ok(tids)
}

pub fn is_deleted_in_gist(page: Page) -> bool {
    u16_at(page.0, FLAGS_AT) & GIST_DELETED != 0
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::layout::page::Builder;
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn no_page_makes_it_panic(
            entries in prop::collection::vec(prop::collection::vec(prop_oneof![Just(0u8), any::<u8>()], 1..60), 0..6),
            special in prop::collection::vec(0u8..4, 16),
        ) {
            let mut page = Builder::new(&special);
            entries.iter().for_each(|entry| page.tuple(entry));
            let btree = Method::Btree { fillfactor: 10, deduplicates: true };
            let (gist, hash) = (Method::Gist { fillfactor: 90 }, Method::Hash { fillfactor: 75 });
            for method in [btree, Method::Gin, gist, hash] {
                let mut each = |key: Key, tids: &[Tid]| {
                    assert_eq!(key.rows, tids.len());
                    assert!(method.leaves(key, key.rows as f64).is_finite());
                };
                _ = read(method, Page(&page.bytes), &mut each);
            }
        }

        #[test]
        fn a_gin_list_reads_back(numbers in prop::collection::btree_set(0u64..1 << 43, 1..40)) {
            let tids = Vec::from_iter(numbers.iter().map(|n| ((n >> 11) as u32, (n % 2048) as u16)));
            let mut steps = Vec::new();
            for (before, after) in numbers.iter().zip(numbers.iter().skip(1)) {
                let digits = (after - before).ilog2() / 7 + 1;
                let digit = |at| ((after - before) >> (7 * at) & 0x7f) as u8;
                steps.extend((0..digits).map(|at| digit(at) | u8::from(at + 1 < digits) << 7));
            }
            let head = [(tids[0].0 >> 16) as u16, tids[0].0 as u16, tids[0].1, steps.len() as u16];
            let list = [head.map(u16::to_ne_bytes).concat(), steps].concat();
            prop_assert_eq!(gin_list(&list), Ok(tids));
        }
    }
}
