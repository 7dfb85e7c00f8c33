//! The read-only page classifier: what a vacuum would find on a heap page.
//!
//! The scan, Reap and the inspection functions all judge pages here. Unlike the server's
//! visibility routines it sets no hint bit; it lists the hints that could be set.

mod forecast;
#[cfg(test)]
mod tests;

pub use forecast::Forecast;

use super::heap_page::*;
use super::offsets::{MAX_HEAP_ITEMS, Offset, Offsets, SLOTS};
use super::page::{ItemState, Malformed, Page};
use super::xid::{Cutoffs, Horizon, Xid};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    Running,
    Aborted,
    Committed,
    /// Committed, but the commit record may not be on disk, so no hint may say so yet.
    Unflushed,
}

pub struct Multixact {
    /// The member that updated or deleted the row, if one did.
    pub updater: Option<Xid>,
    /// Covers the multixact and its members.
    pub horizon: Horizon,
    pub must_freeze: bool,
}

/// What the survey asks of the server.
pub trait Transactions {
    fn status(&mut self, xid: Xid) -> Status;
    fn multixact(&mut self, tuple: Tuple, cutoffs: &Cutoffs) -> Multixact;
    /// A new page begins: forget every answer that may change.
    fn refresh(&mut self) {}
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    Live,
    Inserting,
    Deleting,
    RecentlyDead,
    Dead,
}

#[derive(Clone, Copy)]
struct Verdict {
    fate: Fate,
    freezable: bool,
    hint: u16,
    /// Who deleted or updated the tuple, unless they aborted.
    deleter: Xid,
}

const NO_VERDICT: Verdict =
    Verdict { fate: Fate::Live, freezable: false, hint: 0, deleter: Xid::INVALID };

/// What holds for the page as a whole. A survivor is a tuple that is not dead.
#[derive(Clone, Copy, Debug, Default)]
pub struct Findings {
    /// Dead ones included.
    pub tuples: u32,
    pub live: u32,
    pub recently_dead: u32,
    /// Tuples that lack a hint bit which could be set.
    pub unhinted: u32,
    /// Whether a tuple survives.
    pub has_rows: bool,
    /// Some snapshot, now or later, cannot see one of the survivors.
    pub has_invisible: bool,
    /// A survivor has an xmax, even if only a locker's or an aborted one.
    pub has_xmax: bool,
    /// A survivor holds an ID from before the freeze limit.
    pub must_freeze: bool,
    /// Pruning has a HOT chain to mend.
    pub mends_chains: bool,
    /// Corrupt or antique: the server's routines must judge the page, and complain if they will.
    pub odd: bool,
    /// The newest unfrozen inserter that everyone sees: the horizon for a standby's conflicts.
    pub newest_xmin: Xid,
    /// The newest deleter of a dead tuple that was ever visible: the same for pruning.
    pub newest_deleter: Xid,
    /// The oldest deleter of a survivor, for `pd_prune_xid`.
    pub next_prunable: Xid,
    /// Covers the survivors.
    pub horizon: Horizon,
    /// Covers the dead tuples, which matters when they cannot be pruned.
    pub dead_horizon: Horizon,
}

/// Made once and reused for every page.
pub struct Survey {
    pub cutoffs: Cutoffs,
    freezable_before: Xid,
    verdicts: [Verdict; SLOTS],
    pub found: Findings,
    /// Tuples that pruning would remove.
    pub dead: Offsets,
    /// Line pointers that are LP_DEAD already.
    pub stubs: Offsets,
    /// Survivors whose xmin would be frozen if the page were.
    pub freezable: Offsets,
}

impl Survey {
    pub fn new(cutoffs: Cutoffs, freezable_before: Xid) -> Box<Self> {
        Box::new(Self {
            cutoffs,
            freezable_before,
            verdicts: [NO_VERDICT; SLOTS],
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
        let oldest = self.cutoffs.oldest;
        self.found = Findings { horizon: oldest, dead_horizon: oldest, ..Findings::default() };
        self.dead.clear();
        self.stubs.clear();
        self.freezable.clear();

        // Most pages hold one or two distinct stamps, so remember the last two verdicts.
        let mut recent: [Option<(Stamp, Verdict)>; 2] = [None; 2];
        let (mut tuples, mut live, mut recently_dead, mut unhinted) = (0, 0, 0, 0);
        let mut dead_flags = 0;
        for (offset, item) in page.items() {
            if item.state() != ItemState::Normal {
                self.verdicts[usize::from(offset) % SLOTS] = NO_VERDICT;
                self.stubs.push_if(item.state() == ItemState::Dead, offset);
                if item.state() == ItemState::Redirect {
                    let target = page.item(item.position() as Offset).map(|item| item.state());
                    self.found.mends_chains |= target != Some(ItemState::Normal);
                }
                continue;
            }
            let tuple = Tuple::at(page, item)?;
            let stamp = tuple.stamp();
            let verdict = match recent {
                [Some((seen, verdict)), _] if seen == stamp => verdict,
                [_, Some((seen, verdict))] if seen == stamp => verdict,
                _ => {
                    let verdict = self.judge(tuple, stamp, server);
                    recent = [Some((stamp, verdict)), recent[0]];
                    verdict
                }
            };
            let is_dead = verdict.fate == Fate::Dead;
            self.verdicts[usize::from(offset) % SLOTS] = verdict;
            self.dead.push_if(is_dead, offset);
            self.freezable.push_if(verdict.freezable, offset);
            tuples += 1;
            live += u32::from(matches!(verdict.fate, Fate::Live | Fate::Deleting));
            recently_dead += u32::from(verdict.fate == Fate::RecentlyDead);
            unhinted += u32::from(verdict.hint != 0);
            dead_flags |= if is_dead { tuple.infomask2() } else { 0 };
        }
        self.found.tuples = tuples;
        self.found.live = live;
        self.found.recently_dead = recently_dead;
        self.found.unhinted = unhinted;
        self.found.mends_chains |= dead_flags & (HOT_UPDATED | HEAP_ONLY) != 0;
        Ok(())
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

    /// The hint bits that the tuple at `offset` lacks.
    #[inline(always)]
    pub fn hint(&self, offset: Offset) -> u16 {
        self.verdicts[usize::from(offset) % SLOTS].hint
    }

    /// Judges one stamp, and adds to the findings whatever does not depend on how many bear it.
    #[inline(never)]
    fn judge(&mut self, tuple: Tuple, stamp: Stamp, server: &mut impl Transactions) -> Verdict {
        let mut verdict = NO_VERDICT;
        let mut horizon = self.cutoffs.oldest;
        let mut must_freeze = false;
        let mut xmax = Xid(stamp.xmax);
        if stamp.has(XMAX_IS_MULTI) {
            let multixact = server.multixact(tuple, &self.cutoffs);
            (horizon, must_freeze) = (multixact.horizon, multixact.must_freeze);
            xmax = multixact.updater.unwrap_or(Xid::INVALID);
        }
        horizon.include(xmax);
        horizon.include(stamp.unfrozen_xmin().unwrap_or(Xid::INVALID));

        let inserter = inserter_status(stamp, server, &mut verdict.hint);
        verdict.fate = match inserter {
            Status::Running => Fate::Inserting,
            Status::Aborted => Fate::Dead,
            _ => match deleter_status(stamp, xmax, server, &mut verdict.hint) {
                Status::Aborted => Fate::Live,
                status => {
                    verdict.deleter = xmax;
                    match status {
                        Status::Running => Fate::Deleting,
                        _ if xmax.precedes(self.cutoffs.oldest.xid) => Fate::Dead,
                        _ => Fate::RecentlyDead,
                    }
                }
            },
        };

        let (found, cutoffs) = (&mut self.found, &self.cutoffs);
        found.odd |= stamp.has(MOVED) && !stamp.has(XMIN_FROZEN);
        if verdict.fate == Fate::Dead {
            found.dead_horizon.merge(horizon);
            if Some(verdict.deleter) != stamp.unfrozen_xmin() {
                found.newest_deleter = found.newest_deleter.newer(verdict.deleter);
            }
            return verdict;
        }
        if let Some(xvac) = tuple.mover() {
            horizon.include(xvac);
            found.odd = true;
        }
        found.has_rows = true;
        found.has_xmax |= stamp.xmax != 0;
        found.horizon.merge(horizon);
        found.must_freeze |= must_freeze || horizon.xid.precedes(cutoffs.freeze.xid);
        found.odd |= horizon.xid != cutoffs.oldest.xid && horizon.xid.precedes(cutoffs.table.xid);
        if verdict.deleter.is_normal() {
            found.next_prunable = match found.next_prunable {
                Xid::INVALID => verdict.deleter,
                other => other.older(verdict.deleter),
            };
        }
        let xmin = stamp.unfrozen_xmin().unwrap_or(Xid::INVALID);
        let seen_by_all = inserter == Status::Committed && xmin.precedes(cutoffs.oldest.xid);
        found.has_invisible |= verdict.fate != Fate::Live || !seen_by_all;
        if xmin.precedes(cutoffs.oldest.xid) {
            found.newest_xmin = found.newest_xmin.newer(xmin);
        }
        verdict.freezable = xmin.is_normal() && xmin.precedes(self.freezable_before);
        verdict
    }
}

fn inserter_status(stamp: Stamp, server: &mut impl Transactions, hint: &mut u16) -> Status {
    if stamp.has(XMIN_COMMITTED) {
        return Status::Committed;
    }
    if stamp.has(XMIN_INVALID) {
        return Status::Aborted;
    }
    if stamp.has(MOVED) {
        // Its xmin says nothing. Running is the answer under which nothing happens to it.
        return Status::Running;
    }
    let status = server.status(stamp.xmin);
    *hint |= hint_for(status, XMIN_COMMITTED, XMIN_INVALID);
    status
}

/// A row that nobody deleted counts as one whose deleter aborted.
fn deleter_status(
    stamp: Stamp,
    xmax: Xid,
    server: &mut impl Transactions,
    hint: &mut u16,
) -> Status {
    if stamp.has(XMAX_INVALID) {
        return Status::Aborted;
    }
    if stamp.has(XMAX_IS_MULTI) {
        // No hint: it would speak for the multixact's other members too.
        return if stamp.xmax_only_locks() { Status::Aborted } else { server.status(xmax) };
    }
    if stamp.xmax_only_locks() {
        if !stamp.has(XMAX_COMMITTED) && server.status(xmax) != Status::Running {
            *hint |= XMAX_INVALID;
        }
        return Status::Aborted;
    }
    if stamp.has(XMAX_COMMITTED) {
        return Status::Committed;
    }
    let status = server.status(xmax);
    *hint |= hint_for(status, XMAX_COMMITTED, XMAX_INVALID);
    status
}

fn hint_for(status: Status, committed: u16, aborted: u16) -> u16 {
    match status {
        Status::Committed => committed,
        Status::Aborted => aborted,
        Status::Running | Status::Unflushed => 0,
    }
}
