//! Eager freezing: how many all-visible pages an ordinary run reads in the hope of freezing them,
//! so that an aggressive one finds little left. The limits are those of `VACUUM` on 18.

use crate::Block;
use crate::layout::xid::Cutoffs;
use std::ops::Range;

/// Failures are counted by region, since a table's old rows may lie anywhere in it.
pub const REGION_BLOCKS: Block = 4096;
/// One run freezes at most this part of the unfrozen pages.
const SUCCESS_FRACTION: u32 = 5;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Allowance {
    /// In the whole run. 0 means no eager freezing.
    pub successes: u32,
    pub failures_per_region: u32,
}

impl Allowance {
    /// `unfrozen` is the number of all-visible pages that the scan skips, and that are not frozen.
    pub fn new(failure_rate: f64, pages: Block, unfrozen: u32, cutoffs: &Cutoffs) -> Self {
        let failures_per_region = (failure_rate * f64::from(REGION_BLOCKS)) as u32;
        let has_old_ids = cutoffs.table.precedes(cutoffs.freeze);
        match failures_per_region > 0 && pages >= 2 * REGION_BLOCKS && has_old_ids {
            true => Self { successes: unfrozen / SUCCESS_FRACTION, failures_per_region },
            false => Self::default(),
        }
    }
}

/// The `number`th region of `blocks`, if there are that many.
pub fn region(blocks: Range<Block>, number: u32) -> Option<Range<Block>> {
    let start = blocks.start.checked_add(number.checked_mul(REGION_BLOCKS)?)?;
    Some(start..start.saturating_add(REGION_BLOCKS).min(blocks.end)).filter(|r| !r.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn the_regions_hold_each_block_once(
            start in prop_oneof![0u32..9000, u32::MAX - 9000..u32::MAX], length in 0u32..20_000,
        ) {
            let blocks = start..start.saturating_add(length);
            prop_assert!((0..).map_while(|n| region(blocks.clone(), n)).flatten().eq(blocks.clone()));
        }
    }
}
