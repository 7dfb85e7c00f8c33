//! The visibility map as maximal runs of blocks in one state.

use crate::Block;
use crate::layout::visibility_map::{GROUP_BLOCKS, Stretch};
use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    Frozen,
    Visible,
    Modified,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Run {
    pub first_block: Block,
    pub last_block: Block,
    pub state: State,
}

/// Takes the map's stretches in order, and hands on each run as soon as it has ended.
pub struct Runs<F> {
    open: Option<Run>,
    each: F,
}

impl<F: FnMut(Run)> Runs<F> {
    pub fn new(each: F) -> Self {
        Self { open: None, each }
    }

    pub fn add(&mut self, Stretch { group, groups, present, visible, frozen }: Stretch) {
        let masks = [
            (State::Frozen, frozen),
            (State::Visible, visible & !frozen),
            (State::Modified, present & !visible),
        ];
        if let Some(&(state, _)) = masks.iter().find(|(_, mask)| *mask == u32::MAX) {
            return self.extend(group * GROUP_BLOCKS, groups * GROUP_BLOCKS, state);
        }
        for group in group..group + groups {
            let mut bit = present.trailing_zeros();
            let has = |mask: u32, bit| mask.checked_shr(bit).is_some_and(|rest| rest & 1 == 1);
            while let Some(&(state, mask)) = masks.iter().find(|(_, mask)| has(*mask, bit)) {
                let blocks = (mask >> bit).trailing_ones();
                self.extend(group * GROUP_BLOCKS + bit, blocks, state);
                bit += blocks;
            }
        }
    }

    fn extend(&mut self, first_block: Block, blocks: u32, state: State) {
        let last_block = first_block + (blocks - 1);
        match &mut self.open {
            Some(run) if run.state == state => run.last_block = last_block,
            open => {
                let ended = open.replace(Run { first_block, last_block, state });
                ended.into_iter().for_each(&mut self.each);
            }
        }
    }

    pub fn finish(self) {
        self.open.into_iter().for_each(self.each);
    }
}

#[cfg(test)]
pub mod tests {
    use super::*;
    use crate::layout::visibility_map::tests::{map_bits, read};
    use proptest::prelude::*;

    pub fn runs(map: &[u8], range: (Block, Block)) -> Vec<Run> {
        let mut all = Vec::new();
        let mut runs = Runs::new(|run| all.push(run));
        read(map, range, |stretch| runs.add(stretch));
        runs.finish();
        all
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn runs_are_maximal_and_spell_out_the_map(
            map in map_bits(), start in 0u32..1000, end in 0u32..6000,
        ) {
            let end = end.min(map.len() as u32);
            let runs = runs(&map, (start, end));
            let spell = |run: &Run| (run.first_block..=run.last_block).zip([run.state].repeat(end as _));
            let states = [State::Modified, State::Visible, State::Modified, State::Frozen];
            let expected = (start..end).map(|at| (at, states[usize::from(map[at as usize])]));
            prop_assert!(runs.iter().flat_map(spell).eq(expected));
            prop_assert!(runs.windows(2).all(|pair| pair[0].state != pair[1].state));
        }
    }
}
