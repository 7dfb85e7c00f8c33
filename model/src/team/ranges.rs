//! Which blocks a run reads, and how they are cut into ranges.

use crate::Block;
use crate::layout::dead_set::REGION_GROUPS;
use crate::layout::visibility_map::{Counts, GROUP_BLOCKS, Stretch, bits};

/// Core reads all-visible runs shorter than this, and so keeps its chance to advance
/// `relfrozenxid`. We must advance whenever it would.
const CORE_SKIP_THRESHOLD: u32 = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Skipping {
    Nothing,
    /// All-frozen pages only: an aggressive run.
    Frozen,
    /// All-visible pages too, if `relfrozenxid` would not advance under core either.
    Visible,
}

/// Consecutive groups in which the same blocks are to be read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Span {
    pub group: u32,
    pub groups: u32,
    pub mask: u32,
}

impl Span {
    pub fn blocks(self) -> impl Iterator<Item = Block> {
        (self.group..self.group + self.groups)
            .flat_map(move |group| bits(self.mask).map(move |bit| group * GROUP_BLOCKS + bit))
    }
}

/// Takes the map's stretches in order, in one pass.
pub struct Planner {
    skipping: Skipping,
    last_block: Block,
    counts: Counts,
    /// Where there is something to read: the stretch's modified and unfrozen blocks.
    wanted: Vec<(Span, u32)>,
    /// The all-visible run that reaches the current position.
    run: u32,
    run_has_unfrozen: bool,
    skips_unfrozen: bool,
}

impl Planner {
    pub fn new(skipping: Skipping, table_pages: Block) -> Self {
        Self {
            skipping,
            last_block: table_pages.saturating_sub(1),
            counts: Counts::default(),
            wanted: Vec::new(),
            run: 0,
            run_has_unfrozen: false,
            skips_unfrozen: false,
        }
    }

    pub fn add(&mut self, stretch: Stretch) {
        let Stretch { group, groups, present, visible, frozen } = stretch;
        self.counts.add(stretch);
        let (modified, unfrozen) = match self.skipping {
            Skipping::Nothing => (present, 0),
            Skipping::Frozen => (present & !frozen, 0),
            Skipping::Visible => (present & !visible, visible & !frozen),
        };
        if modified | unfrozen != 0 {
            self.wanted.push((Span { group, groups, mask: modified }, unfrozen));
        }
        if self.skipping == Skipping::Visible && !self.skips_unfrozen {
            // Core always reads the table's last page, so it ends a run.
            let is_last = group == self.last_block / GROUP_BLOCKS;
            let visible = visible & !(u32::from(is_last) << (self.last_block % GROUP_BLOCKS));
            if visible == u32::MAX {
                self.extend_run(groups * GROUP_BLOCKS, unfrozen != 0);
            } else {
                // A run that lies inside one group is under core's `SKIP_PAGES_THRESHOLD`, so only
                // the runs at a group's two ends count. All groups of a stretch have the same bits:
                // the first joins the run before it, and the second shows the run between two.
                for _ in 0..groups.min(2) {
                    let (head, tail) = (visible.trailing_ones(), visible.leading_ones());
                    self.extend_run(head, unfrozen.trailing_zeros() < head);
                    (self.run, self.run_has_unfrozen) = (tail, unfrozen.leading_zeros() < tail);
                }
            }
        }
    }

    fn extend_run(&mut self, blocks: u32, has_unfrozen: bool) {
        self.run += blocks;
        self.run_has_unfrozen |= has_unfrozen;
        self.skips_unfrozen |= self.run >= CORE_SKIP_THRESHOLD && self.run_has_unfrozen;
    }

    pub fn finish(self) -> Reads {
        let mut plan = Reads { map: self.counts, ..Reads::default() };
        for (mut span, unfrozen) in self.wanted {
            if self.skips_unfrozen {
                plan.skipped_visible += unfrozen.count_ones() * span.groups;
            } else {
                span.mask |= unfrozen;
            }
            if span.mask != 0 {
                plan.to_scan += span.mask.count_ones() * span.groups;
                plan.spans.push(span);
            }
        }
        plan.skipped_frozen = plan.map.pages - plan.to_scan - plan.skipped_visible;
        plan
    }
}

#[derive(Debug, Default)]
pub struct Reads {
    pub spans: Vec<Span>,
    pub map: Counts,
    pub to_scan: u32,
    /// All-visible but not frozen. Skipping one keeps `relfrozenxid` where it is.
    pub skipped_visible: u32,
    pub skipped_frozen: u32,
}

/// Units of work. Range `n` is `spans[bounds[n]..bounds[n + 1]]`.
pub struct Ranges {
    pub spans: Vec<Span>,
    pub bounds: Vec<u32>,
}

impl Reads {
    /// Cuts by pages to read, not by address. A range holds whole groups of one region of the
    /// dead set, and at most `max_pages` pages, or one group's if that is more.
    pub fn cut(&self, max_pages: u32) -> Ranges {
        let max_pages = max_pages.max(GROUP_BLOCKS);
        let mut ranges = Ranges { spans: Vec::new(), bounds: Vec::new() };
        let (mut room, mut region) = (0, u32::MAX);
        for &Span { mut group, groups, mask } in &self.spans {
            let (end, per_group) = (group + groups, mask.count_ones());
            while group < end {
                if room < per_group || group / REGION_GROUPS != region {
                    ranges.bounds.push(ranges.spans.len() as u32);
                    (room, region) = (max_pages, group / REGION_GROUPS);
                }
                let groups = (end.min((region + 1) * REGION_GROUPS) - group).min(room / per_group);
                ranges.spans.push(Span { group, groups, mask });
                room -= groups * per_group;
                group += groups;
            }
        }
        ranges.bounds.push(ranges.spans.len() as u32);
        ranges
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::layout::visibility_map::tests::{map_bits, read};
    use proptest::prelude::*;

    fn plan(map: &[u8], skipping: Skipping) -> Reads {
        let mut planner = Planner::new(skipping, map.len() as u32);
        read(map, (0, map.len() as u32), |stretch| planner.add(stretch));
        planner.finish()
    }

    fn blocks(spans: &[Span]) -> Vec<Block> {
        spans.iter().flat_map(|span| span.blocks()).collect()
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn unfrozen_pages_are_skipped_exactly_when_core_skips_one(map in map_bits()) {
            let core_skips = map[..map.len().saturating_sub(1)]
                .split(|bits| bits & 1 == 0)
                .any(|run| run.len() >= 32 && run.contains(&1));
            let wanted = |bits: u8| bits & 1 == 0 || (bits == 1 && !core_skips);
            let expected: Vec<_> = (0..).zip(&map).filter(|b| wanted(*b.1)).map(|b| b.0).collect();
            let plan = plan(&map, Skipping::Visible);
            prop_assert_eq!(blocks(&plan.spans), expected);
            prop_assert_eq!(plan.skipped_visible > 0, core_skips);
            let frozen = map.iter().filter(|&&bits| bits == 3).count();
            prop_assert_eq!(plan.skipped_frozen as usize, frozen);
        }

        #[test]
        fn ranges_hold_every_block_once(map in map_bits(), max in 32u32..200) {
            let plan = plan(&map, Skipping::Frozen);
            let ranges = plan.cut(max);
            prop_assert_eq!(blocks(&ranges.spans), blocks(&plan.spans));
            for pair in ranges.bounds.windows(2) {
                let range = blocks(&ranges.spans[pair[0] as usize..pair[1] as usize]);
                prop_assert!((1..=max as usize).contains(&range.len()));
            }
        }
    }

    #[test]
    fn ranges_end_at_regions_up_to_the_last_block_number() {
        let last_group = (u32::MAX - 1) / GROUP_BLOCKS;
        let span = Span { group: last_group - REGION_GROUPS, groups: REGION_GROUPS + 1, mask: 1 };
        let ranges = Reads { spans: vec![span], ..Reads::default() }.cut(5000);
        assert_eq!(ranges.bounds, [0, 1, 2]);
        assert_eq!(blocks(&ranges.spans).last(), Some(&(u32::MAX - 31)));
    }
}
