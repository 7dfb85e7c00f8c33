//! Transaction and multixact IDs. They wrap around, so neither is `Ord`.

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Xid(pub u32);

impl Xid {
    pub const INVALID: Xid = Xid(0);
    const FIRST_NORMAL: u32 = 3;

    pub fn is_normal(self) -> bool {
        self.0 >= Self::FIRST_NORMAL
    }

    /// The special IDs (invalid, bootstrap, frozen) come before every normal one.
    pub fn precedes(self, other: Xid) -> bool {
        if self.is_normal() && other.is_normal() {
            self.0.wrapping_sub(other.0).cast_signed() < 0
        } else {
            self.0 < other.0
        }
    }

    pub fn older(self, other: Xid) -> Xid {
        if other.precedes(self) { other } else { self }
    }

    pub fn newer(self, other: Xid) -> Xid {
        if self.precedes(other) { other } else { self }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Mxid(pub u32);

impl Mxid {
    pub fn precedes(self, other: Mxid) -> bool {
        self.0.wrapping_sub(other.0).cast_signed() < 0
    }
}

/// No ID older than these is present: the meaning of `relfrozenxid` and `relminmxid`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Horizon {
    pub xid: Xid,
    pub mxid: Mxid,
}

impl Horizon {
    pub fn include(&mut self, xid: Xid) {
        if xid.is_normal() {
            self.xid = self.xid.older(xid);
        }
    }

    /// Whether it reaches back before `limit`, in either of its IDs.
    pub fn precedes(self, limit: Horizon) -> bool {
        self.xid.precedes(limit.xid) || self.mxid.precedes(limit.mxid)
    }

    pub fn merge(&mut self, other: Horizon) {
        self.include(other.xid);
        if other.mxid.precedes(self.mxid) {
            self.mxid = other.mxid;
        }
    }
}

/// The limits of one run. Only the leader computes them.
#[derive(Clone, Copy, Debug, Default)]
pub struct Cutoffs {
    /// The table's `relfrozenxid` and `relminmxid`. An older ID on a page is corruption.
    pub table: Horizon,
    /// Every transaction older than this has ended, and all snapshots see it so.
    pub oldest: Horizon,
    /// IDs older than this must be frozen.
    pub freeze: Horizon,
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn order_follows_the_64_bit_counter(start in 0u64..1 << 34, gap in 1u64..1 << 31) {
            let (early, late) = (Xid(start as u32), Xid((start + gap) as u32));
            prop_assume!(early.is_normal() && late.is_normal());
            prop_assert!(early.precedes(late) && !late.precedes(early));
            prop_assert_eq!((late.older(early), early.newer(late)), (early, late));
        }
    }

    #[test]
    fn a_horizon_ignores_special_ids_and_merges_across_the_wrap() {
        let mut horizon = Horizon { xid: Xid(5), mxid: Mxid(5) };
        horizon.include(Xid(2));
        assert_eq!(horizon.xid, Xid(5));
        let before_wrap = Horizon { xid: Xid(u32::MAX), mxid: Mxid(u32::MAX) };
        horizon.merge(before_wrap);
        assert_eq!(horizon, before_wrap);
    }
}
