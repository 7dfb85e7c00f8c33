//! The read-only page classifier: what a vacuum would find on a heap page.
//!
//! The scan, Reap and the inspection functions all judge pages here. Unlike the server's
//! visibility routines it sets no hint bit; it lists the hints that could be set.

pub mod findings;
mod forecast;
mod judge;
#[cfg(test)]
mod tests;

use crate::layout::heap_page::Tuple;
use crate::layout::offsets::{MAX_HEAP_ITEMS, Offset, Offsets, SLOTS};
use crate::layout::page::{ItemState, Malformed, Page};
use crate::layout::xid::{Cutoffs, Horizon, Xid};
use findings::{Fate, Findings, Transactions};
use judge::{Judge, Verdict};
use std::hint::select_unpredictable;

/// A verdict, ready for the next tuple with the same XIDs and flags.
#[derive(Clone, Copy)]
struct Memo {
    ids: u64,
    flags: u64,
    verdict: Verdict,
    /// What such a tuple adds to six counts of 10 bits, so that one addition does them all.
    counts: u64,
}

impl Memo {
    const NONE: Memo = Memo { ids: 0, flags: u64::MAX, verdict: Verdict::NONE, counts: 0 };

    fn new(tuple: Tuple, verdict: Verdict) -> Self {
        let live = matches!(verdict.fate, Fate::Live | Fate::Deleting);
        let (recent, dead) = (verdict.fate == Fate::RecentlyDead, verdict.fate == Fate::Dead);
        let ones = [true, live, recent, verdict.hint != 0, dead, verdict.freezable];
        let counts = ones.into_iter().rev().fold(0, |word, one| word << 10 | u64::from(one));
        Self { ids: tuple.ids(), flags: tuple.flags().into(), verdict, counts }
    }

    fn unpack(counts: u64) -> [u32; 6] {
        std::array::from_fn(|field| (counts >> (field * 10)) as u32 & 0x3ff)
    }

    /// Zero if the tuple has these XIDs and flags.
    #[inline(always)]
    fn differs(&self, tuple: Tuple) -> u64 {
        (self.ids ^ tuple.ids()) | (self.flags ^ u64::from(tuple.flags()))
    }
}

/// Made once and reused for every page.
pub struct Survey {
    pub cutoffs: Cutoffs,
    freezable_before: Xid,
    verdicts: [Verdict; SLOTS],
    young: (Horizon, Xid),
    pub found: Findings,
    /// Tuples that pruning would remove, in order.
    pub dead: Offsets,
    /// Line pointers that are LP_DEAD already, in no particular order.
    pub stubs: Offsets,
    /// Survivors whose xmin would be frozen if the page were.
    pub freezable: Offsets,
}

impl Survey {
    pub fn new(cutoffs: Cutoffs, freezable_before: Xid) -> Box<Self> {
        Box::new(Self {
            cutoffs,
            freezable_before,
            verdicts: [Verdict::NONE; SLOTS],
            young: Default::default(),
            found: Findings::default(),
            dead: Offsets::default(),
            stubs: Offsets::default(),
            freezable: Offsets::default(),
        })
    }

    pub fn read(&mut self, page: Page, server: &mut impl Transactions) -> Result<(), Malformed> {
        if page.item_count() > MAX_HEAP_ITEMS {
            return Err(Malformed("it has too many line pointers"));
        }
        server.refresh();
        let mut judge = Judge::new(self.cutoffs, self.freezable_before);
        self.stubs.clear();

        // Most pages hold one or two distinct sets of XIDs and flags, so remember the last two verdicts.
        let (mut last, mut before) = (Memo::NONE, Memo::NONE);
        let mut counts = 0;
        for (offset, item) in page.items() {
            let slot = &mut self.verdicts[usize::from(offset) % SLOTS];
            if item.state() != ItemState::Normal {
                *slot = Verdict::NONE;
                if item.state() == ItemState::Dead {
                    self.stubs.push(offset);
                } else if item.state() == ItemState::Redirect {
                    let target = page.item(item.position() as Offset).map(|item| item.state());
                    judge.found.mends_chains |= target != Some(ItemState::Normal);
                }
                continue;
            }
            let tuple = Tuple::at(page, item)?;
            if last.differs(tuple).min(before.differs(tuple)) != 0 {
                std::hint::cold_path();
                (last, before) = (Memo::new(tuple, judge.judge(tuple, server)), last);
            }
            let memo = select_unpredictable(last.differs(tuple) == 0, &last, &before);
            *slot = memo.verdict;
            counts += memo.counts;
        }

        let [tuples, live, recently_dead, unhinted, dead, freezable] = Memo::unpack(counts);
        let verdicts =
            |any: u32| self.verdicts[1..][..if any > 0 { page.item_count() } else { 0 }].iter();
        self.dead.select(1, verdicts(dead).map(|verdict| verdict.fate == Fate::Dead));
        self.freezable.select(1, verdicts(freezable).map(|verdict| verdict.freezable));
        self.found = Findings { tuples, live, recently_dead, unhinted, ..judge.found };
        self.young = judge.young;
        Ok(())
    }

    /// Follows the pruning of a page that had no chain to mend, which spares reading it again.
    /// Its hints were set and its dead tuples became stubs, unless all stubs were `freed`.
    /// If it was `frozen`, no survivor had an xmax.
    pub fn follow_plain_prune(&mut self, frozen: bool, freed: bool) {
        let found = &mut self.found;
        found.tuples -= self.dead.len() as u32;
        (found.unhinted, found.newest_deleter) = (0, Xid::INVALID);
        found.dead_horizon = self.cutoffs.oldest;
        self.dead.iter().for_each(|&offset| self.stubs.push(offset));
        self.dead.clear();
        if freed {
            self.stubs.clear();
        }
        if frozen {
            (found.horizon, found.newest_xmin) = self.young;
            found.must_freeze = false;
            self.freezable.clear();
        }
    }

    pub fn needs_pruning(&self) -> bool {
        !self.dead.is_empty() || self.found.mends_chains
    }

    /// Whether the page as it stands may be marked all-visible, once its hints are set.
    pub fn all_visible(&self) -> bool {
        !self.found.has_invisible && !self.needs_pruning() && self.stubs.is_empty()
    }

    pub fn all_frozen(&self) -> bool {
        self.all_visible() && !self.found.has_xmax && !self.found.newest_xmin.is_normal()
    }

    /// Of the tuple at `offset`, which must have one.
    pub fn fate(&self, offset: Offset) -> Fate {
        self.verdicts[usize::from(offset) % SLOTS].fate
    }

    /// The hint bits that the tuple at `offset` lacks, as long as `found.unhinted` is not zero.
    #[inline(always)]
    pub fn hint(&self, offset: Offset) -> u16 {
        self.verdicts[usize::from(offset) % SLOTS].hint
    }
}
