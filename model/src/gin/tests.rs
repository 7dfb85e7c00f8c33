use super::lists::{Sieve, encode};
use super::outline::Outline;
use super::page::{COMPRESSED, CONTENT_AT, DATA, GinPage, LEAF};
use super::tid::{Tid, block_at};
use super::trail::{Link, Trail};
use crate::Block;
use crate::layout::dead_set::{DeadSet, Extent};
use crate::layout::page::{Builder, Bytes, LOWER_AT, Page, u16_at};
use proptest::prelude::*;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::AtomicU32;

fn with_dead<R>(dead: &BTreeSet<Tid>, body: impl FnOnce(DeadSet) -> R) -> R {
    let words: Vec<_> = (0..400_000).map(|_| AtomicU32::new(0)).collect();
    let set = DeadSet::create(&words, Extent::new(0, 100_000));
    for tid in dead {
        let mut writer = set.writer(32).unwrap();
        writer.add(tid.block(), &[tid.offset()]);
        writer.finish();
    }
    body(set)
}

/// The TIDs of lists that follow each other, and at most of so many.
fn decode(mut bytes: &[u8], mut most: usize) -> Vec<Tid> {
    let mut tids = Vec::new();
    while !bytes.is_empty() && most > 0 {
        let length = usize::from(u16_at(bytes, 6));
        tids.push(Tid::at(bytes, 0));
        for gap in bytes[8..8 + length].split_inclusive(|&byte| byte < 0x80) {
            let gap = gap.iter().rev().fold(0, |sum, &byte| sum * 128 + u64::from(byte % 128));
            tids.push(Tid(tids[tids.len() - 1].0 + gap));
        }
        (bytes, most) = (&bytes[8 + length + length % 2..], most - 1);
    }
    tids
}

fn special(flags: u16) -> Vec<u8> {
    [&[0xff; 4][..], &[0; 2], &flags.to_ne_bytes()].concat()
}

fn posting_leaf(tids: &[Tid], list_length: usize) -> Box<Bytes> {
    let (mut page, mut lists) = (Builder::new(&special(DATA | LEAF | COMPRESSED)), Vec::new());
    page.tuple(&[]);
    tids.chunks(list_length).for_each(|list| encode(list, &mut lists));
    page.bytes[CONTENT_AT..][..lists.len()].copy_from_slice(&lists);
    page.bytes[LOWER_AT..][..2].copy_from_slice(&((CONTENT_AT + lists.len()) as u16).to_ne_bytes());
    page.bytes
}

fn entry(key: u64, tids: &[Tid]) -> Vec<u8> {
    let mut entry = [0x8000, 16, tids.len() as u16, 0].map(u16::to_ne_bytes).concat();
    entry.extend(key.to_ne_bytes());
    if !tids.is_empty() {
        encode(tids, &mut entry);
    }
    entry.resize(entry.len().next_multiple_of(8), 0);
    let info = 0x4000 | entry.len() as u16;
    entry[6..8].copy_from_slice(&info.to_ne_bytes());
    entry
}

/// Rows, and the dead among them. None beyond the dead set's blocks is dead.
fn rows() -> impl Strategy<Value = (Vec<Tid>, BTreeSet<Tid>)> {
    let block = prop_oneof![0u32..4, 0u32..100_000, 100_000..u32::MAX];
    let tid = (block, 1u16..=291).prop_map(|(block, offset)| Tid::new(block, offset));
    (prop::collection::btree_map(tid, 0u8..10, 0..300), 0u8..=10).prop_map(|(rows, share)| {
        let dead = rows.iter().filter(|(tid, lot)| **lot < share && tid.block() < 100_000);
        (rows.keys().copied().collect(), dead.map(|(tid, _)| *tid).collect())
    })
}

fn live(tids: &[Tid], dead: &BTreeSet<Tid>) -> Vec<Tid> {
    tids.iter().filter(|tid| !dead.contains(tid)).copied().collect()
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 64, ..crate::seeded() })]

    #[test]
    fn a_posting_leaf_keeps_its_live_tids_and_never_grows((tids, dead) in rows(), length in 1usize..40) {
        let bytes = posting_leaf(&tids, length);
        let page = GinPage(Page(&bytes));
        with_dead(&dead, |set| match Sieve::new(set).posting_leaf(page).unwrap() {
            None => assert!(dead.is_empty()),
            Some(thinned) => {
                assert_eq!(decode(thinned.lists, usize::MAX), live(&tids, &dead));
                assert!(thinned.lists.len() <= page.lists().unwrap().len());
                let last = tids.iter().rposition(|tid| dead.contains(tid)).unwrap();
                assert_eq!(thinned.record.is_some(), last / length < 256);
            }
        });
    }

    #[test]
    fn an_entry_leaf_keeps_its_keys_and_its_live_tids((tids, dead) in rows(), length in 3usize..40) {
        let mut page = Builder::new(&special(LEAF));
        let tree = [0, 77, 0xffff, 8].map(u16::to_ne_bytes).concat();
        page.tuple(&tree);
        (0..).zip(tids.chunks(length)).for_each(|(key, list)| page.tuple(&entry(key, list)));
        with_dead(&dead, |set| {
            let (mut sieve, mut roots) = (Sieve::new(set), Vec::new());
            let new = sieve.entry_leaf(GinPage(Page(&page.bytes)), &mut roots).unwrap();
            assert_eq!((new.is_some(), roots), (!dead.is_empty(), vec![77]));
            let new = Page(new.unwrap_or(&page.bytes));
            let entries = Vec::from_iter(new.items().map(|(_, it)| &new.0[it.position()..][..it.length()]));
            assert_eq!((block_at(entries[0], 0), entries.len()), (77, 1 + tids.chunks(length).len()));
            for ((key, list), found) in (0..).zip(tids.chunks(length)).zip(&entries[1..]) {
                let list = live(list, &dead);
                assert_eq!(*found, entry(key, &list));
                assert_eq!(decode(&found[16..], 1), list);
            }
        });
    }

    #[test]
    fn a_spoilt_page_is_refused_or_read_but_never_panics(
        (tids, dead) in rows(),
        blots in prop::collection::vec((prop_oneof![0usize..200, 7900usize..8192], any::<u8>()), 1..30),
    ) {
        let mut entries = Builder::new(&special(LEAF));
        tids.chunks(9).for_each(|list| entries.tuple(&entry(1, list)));
        with_dead(&dead, |set| for mut bytes in [posting_leaf(&tids, 9), entries.bytes] {
            blots.iter().for_each(|&(at, byte)| bytes[at] = byte);
            let (page, mut sieve) = (GinPage(Page(&bytes)), Sieve::new(set));
            if let Ok(Some(thinned)) = sieve.posting_leaf(page) {
                assert!(thinned.lists.len() <= page.lists().unwrap().len());
            }
            let _ = (sieve.entry_leaf(page, &mut Vec::new()), page.downlinks(), page.entry_children());
        });
    }

    /// The parent knows only some of the leaves, and its keys may be too high, as after deletions.
    #[test]
    fn a_trail_meets_every_leaf_with_a_dead_tid(
        (tids, dead) in rows(),
        length in 1usize..9,
        lots in prop::collection::vec((any::<bool>(), prop_oneof![Just(0u64), 0u64..9_999_999]), 300),
    ) {
        prop_assume!(!tids.is_empty());
        let leaves = Vec::from_iter(tids.chunks(length));
        let right = |leaf: usize| (leaf + 1 < leaves.len()).then_some(leaf as Block + 1);
        let bound = |leaf: usize| right(leaf).map_or(Tid::MAX, |_| *leaves[leaf].last().unwrap());
        let mut downlinks: Vec<(Block, Tid)> = Vec::new();
        for (leaf, &(is_known, excess)) in lots.iter().enumerate().take(leaves.len()) {
            let key = Tid(bound(leaf).0.saturating_add(excess));
            match downlinks.last_mut() {
                Some(last) if !is_known => last.1 = key,
                _ => downlinks.push((leaf as Block, key)),
            }
        }
        let mut met = BTreeSet::new();
        with_dead(&dead, |set| {
            let mut trail = Trail::new(set);
            let links = Vec::from_iter(Link::root(0).children(&downlinks).filter(|&it| trail.wants(it)));
            for link in links.into_iter().map(Some).chain([None]) {
                let mut jump = link.map(|link| link.block);
                loop {
                    let owes = trail.owes(link.map_or(Tid::MAX, |link| link.after));
                    let Some(leaf) = (if owes { Some(trail.next.unwrap_or(0)) } else { jump.take() }) else { break };
                    met.insert(leaf as usize);
                    trail.pass(bound(leaf as usize), right(leaf as usize));
                }
            }
        });
        for (leaf, tids) in leaves.iter().enumerate() {
            prop_assert!(met.contains(&leaf) || tids.iter().all(|tid| !dead.contains(tid)));
        }
        prop_assert!(!dead.is_empty() || met.is_empty());
    }

    #[test]
    fn pruning_leaves_a_tree_with_no_childless_parent(
        sizes in prop::collection::vec(0usize..4, 40),
        fates in prop::collection::vec(0u8..8, 200),
    ) {
        let (mut outline, mut sizes, mut last) = (Outline::new(0), sizes.into_iter(), 0);
        let (mut children, mut levels) = (BTreeMap::new(), Vec::new());
        for _ in 0..3 {
            let parents = outline.lowest();
            let families = Vec::from_iter((0..parents.len()).map(|at| {
                let size = sizes.next().unwrap().max(usize::from(at == 0));
                Vec::from_iter((0..size).map(|_| { last += 1; last }))
            }));
            outline.deepen(&families);
            levels.push(families.concat());
            children.extend(parents.into_iter().zip(families));
        }
        // 0 is a leaf with rows, and 1 is one that is refused. Some parents have been left childless.
        let fate = |page: Block| fates[page as usize];
        let empty = BTreeSet::from_iter(levels.concat().into_iter().filter(|page| {
            children.get(page).map_or(fate(*page) > 0, Vec::is_empty)
        }));
        let first = levels[2][0];
        let goes = |page| fate(page) > 1 || page < first;
        outline.prune(|page| empty.contains(&page), |cuts| {
            for cut in cuts.iter().filter(|_| goes(cuts[0].page)) {
                let level = levels.iter_mut().find(|level| level.contains(&cut.page)).unwrap();
                let at = level.iter().position(|&page| page == cut.page).unwrap();
                assert_eq!(level[at - 1], cut.left);
                level.remove(at);
                assert_eq!(children.remove(&cut.page).unwrap_or_default(), []);
                children.get_mut(&cut.parent).unwrap().retain(|&child| child != cut.page);
            }
            goes(cuts[0].page)
        });
        prop_assert!(children.values().all(|family| !family.is_empty()));
        prop_assert_eq!(levels[2][0], first);
        prop_assert!(levels[2][1..].iter().all(|&leaf| fate(leaf) <= 1));
    }
}
