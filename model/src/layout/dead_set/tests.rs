use super::*;
use proptest::prelude::*;
use std::collections::{BTreeMap, BTreeSet};

/// Filled with ones, as memory is after an earlier round.
fn used_memory(words: usize) -> Vec<AtomicU32> {
    (0..words).map(|_| AtomicU32::new(u32::MAX)).collect()
}

fn add(set: DeadSet, block: Block, offsets: &[Offset]) -> bool {
    let Some(mut writer) = set.writer(GROUP_BLOCKS) else { return false };
    writer.add(block, offsets);
    writer.finish();
    true
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn it_holds_exactly_what_was_added_also_after_growing(
        base in prop_oneof![Just(0u32), Just((1 << 31) - 40), Just(u32::MAX - 100_000)],
        pages in prop::collection::vec(
            (prop_oneof![0u32..80, 0u32..99_999], prop::collection::vec(1u16..=291, 0..6)),
            0..40,
        ),
    ) {
        let (small, large) = (used_memory(20_000), used_memory(30_000));
        let set = DeadSet::create(&small, Extent::new(base, base + 99_999));
        let mut truth = BTreeMap::<Block, BTreeSet<Offset>>::new();
        for (block, offsets) in &pages {
            prop_assert!(add(set, base + block, offsets));
            truth.entry(base + block).or_default().extend(offsets);
        }
        set.copy_to(&large);
        let (set, mut listed) = (DeadSet::open(&large), Offsets::default());
        for block in truth.keys().flat_map(|b| [*b, b ^ 1, b ^ 32, b ^ (1 << 15), b ^ (1 << 31)]) {
            let dead = truth.get(&block).cloned().unwrap_or_default();
            set.page(block).list(&mut listed);
            prop_assert!(listed.iter().eq(&dead));
            prop_assert_eq!(set.blocks(block / 32).any(|b| b == block), !dead.is_empty());
            let next = truth.range(block..).find(|(_, dead)| !dead.is_empty());
            prop_assert_eq!(set.next_block(block), next.map(|(block, _)| *block));
            for offset in (0..330).chain([2048, u16::MAX]) {
                prop_assert_eq!(set.contains(block, offset), dead.contains(&offset));
            }
        }
    }

    #[test]
    fn growth_stays_within_the_budget(budget in 16_384usize..1 << 34, minimum in 1usize..16_384) {
        let sizes = sizes(budget, minimum);
        prop_assert!(sizes[0] >= minimum && sizes[0] <= budget.min(minimum * 5 + 5));
        prop_assert!(sizes.windows(2).all(|pair| pair[0] < pair[1] && pair[0] + pair[1] <= budget));
    }
}

#[test]
fn a_full_set_refuses_a_writer_and_loses_nothing() {
    let memory = used_memory(4000);
    let set = DeadSet::create(&memory, Extent::new(0, 30_000));
    let added = (0..30_000).step_by(32).take_while(|&block| add(set, block, &[291])).count();
    assert!((100..900).contains(&added));
    assert!((0..added as u32).all(|group| set.contains(group * 32, 291)));
}

#[test]
fn concurrent_writers_of_adjacent_groups_keep_each_others_items() {
    let memory = used_memory(200_000);
    let set = DeadSet::create(&memory, Extent::new(0, 131_071));
    std::thread::scope(|scope| {
        for first in 0..4 {
            let groups = (first..4096).step_by(4);
            scope.spawn(move || groups.for_each(|group| assert!(add(set, group * 32 + 31, &[7]))));
        }
    });
    assert!((0..4096).all(|group| set.blocks(group).eq([group * 32 + 31])));
}

#[test]
fn the_version_changes_with_the_items_and_with_nothing_else() {
    let words = || Vec::from_iter((0..4096).map(|_| AtomicU32::default()));
    let (first, second, extent) = (words(), words(), Extent::new(0, 100));
    let mut stubs = Offsets::default();
    stubs.push(1);
    let mut seen = std::collections::HashSet::new();
    for _round in 0..3 {
        let set = DeadSet::create(&first, extent);
        assert!(seen.insert(set.version()));
        for block in [7, 8] {
            let mut writer = set.writer(1).unwrap();
            writer.add(block, &stubs);
            writer.finish();
            assert!(seen.insert(set.version()));
        }
        set.copy_to(&second);
        assert_eq!(DeadSet::open(&second).version(), set.version());
    }
}
