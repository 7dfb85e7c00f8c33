//! The rules of visibility: what becomes of a tuple with a given xmin, xmax and infomask.

use super::findings::{Fate, Findings, Status, Transactions};
use crate::layout::heap_page::*;
use crate::layout::xid::{Cutoffs, Horizon, Mxid, Xid};

/// Aligned so that it is copied as one word.
#[derive(Clone, Copy)]
#[repr(align(8))]
pub struct Verdict {
    pub fate: Fate,
    pub freezable: bool,
    pub hint: u16,
    /// Who deleted or updated the tuple, unless they aborted.
    pub deleter: Xid,
}

impl Verdict {
    pub const NONE: Verdict =
        Verdict { fate: Fate::Live, freezable: false, hint: 0, deleter: Xid::INVALID };
}

/// Judges the tuples of one page.
pub struct Judge {
    cutoffs: Cutoffs,
    freezable_before: Xid,
    pub found: Findings,
    /// `horizon` and `newest_xmin` over the survivors that freezing would leave as they are.
    pub young: (Horizon, Xid),
}

impl Judge {
    pub fn new(cutoffs: Cutoffs, freezable_before: Xid) -> Self {
        let oldest = cutoffs.oldest;
        let found = Findings { horizon: oldest, dead_horizon: oldest, ..Findings::default() };
        Self { cutoffs, freezable_before, found, young: (oldest, Xid::INVALID) }
    }

    /// Judges one set of XIDs and flags, and adds to the findings whatever does not depend on how many bear it.
    #[inline(never)]
    pub fn judge(&mut self, tuple: Tuple, server: &mut impl Transactions) -> Verdict {
        let (xact, mut verdict) = (tuple.xact_fields(), Verdict::NONE);
        let mut horizon = self.cutoffs.oldest;
        let mut must_freeze = false;
        let mut xmax = Xid(xact.xmax);
        if xact.has(XMAX_IS_MULTI) {
            let multixact = server.multixact(tuple, &self.cutoffs);
            (horizon, must_freeze) = (multixact.horizon, multixact.must_freeze);
            xmax = multixact.updater.unwrap_or(Xid::INVALID);
        }
        horizon.include(xmax);
        let xmax_age = horizon.xid;
        horizon.include(xact.unfrozen_xmin().unwrap_or(Xid::INVALID));

        let inserter = inserter_status(xact, server, &mut verdict.hint);
        verdict.fate = match inserter {
            Status::Running => Fate::Inserting,
            Status::Aborted => Fate::Dead,
            _ => match deleter_status(xact, xmax, server, &mut verdict.hint) {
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
        found.odd |= xact.has(MOVED) && !xact.has(XMIN_FROZEN);
        if verdict.fate == Fate::Dead {
            found.mends_chains |= tuple.infomask2() & (HOT_UPDATED | HEAP_ONLY) != 0;
            found.dead_horizon.merge(horizon);
            if Some(verdict.deleter) != xact.unfrozen_xmin() {
                found.newest_deleter = found.newest_deleter.newer(verdict.deleter);
            }
            return verdict;
        }
        if let Some(xvac) = tuple.mover() {
            horizon.include(xvac);
            found.odd = true;
        }
        if xact.has(XMAX_IS_MULTI) {
            if !Mxid(xact.xmax).precedes(cutoffs.oldest.mxid) {
                found.roam(xmax_age);
                found.has_roamed |= !xmax.precedes(cutoffs.oldest.xid);
            }
        } else if xact.xmax_only_locks() && xmax.is_normal() && !xact.has(XMAX_INVALID) {
            // A transaction that updates its own version copies the locker without asking about it.
            if xact.unfrozen_xmin().is_some_and(|xmin| !xmin.precedes(cutoffs.oldest.xid)) {
                found.roam(xmax_age);
            }
        }
        found.has_rows = true;
        found.has_xmax |= xact.xmax != 0;
        found.horizon.merge(horizon);
        found.must_freeze |= must_freeze || horizon.xid.precedes(cutoffs.freeze.xid);
        found.odd |= horizon.xid != cutoffs.oldest.xid && horizon.xid.precedes(cutoffs.table.xid);
        if verdict.deleter.is_normal() {
            found.next_prunable = match found.next_prunable {
                Xid::INVALID => verdict.deleter,
                other => other.older(verdict.deleter),
            };
        }
        let xmin = xact.unfrozen_xmin().unwrap_or(Xid::INVALID);
        let seen_by_all = inserter == Status::Committed && xmin.precedes(cutoffs.oldest.xid);
        found.has_invisible |= verdict.fate != Fate::Live || !seen_by_all;
        found.awaits_flush |= inserter == Status::Unflushed && xmin.precedes(cutoffs.oldest.xid);
        let old_xmin = if xmin.precedes(cutoffs.oldest.xid) { xmin } else { Xid::INVALID };
        found.newest_xmin = found.newest_xmin.newer(old_xmin);
        verdict.freezable = xmin.is_normal() && xmin.precedes(self.freezable_before);
        if !verdict.freezable {
            self.young.0.merge(horizon);
            self.young.1 = self.young.1.newer(old_xmin);
        }
        verdict
    }
}

fn inserter_status(xact: XactFields, server: &mut impl Transactions, hint: &mut u16) -> Status {
    if xact.has(XMIN_COMMITTED) {
        return Status::Committed;
    }
    if xact.has(XMIN_INVALID) {
        return Status::Aborted;
    }
    if xact.has(MOVED) {
        // Its xmin says nothing. Running is the answer under which nothing happens to it.
        return Status::Running;
    }
    let status = server.status(xact.xmin);
    *hint |= hint_for(status, XMIN_COMMITTED, XMIN_INVALID);
    status
}

/// A row that nobody deleted counts as one whose deleter aborted.
fn deleter_status(
    xact: XactFields,
    xmax: Xid,
    server: &mut impl Transactions,
    hint: &mut u16,
) -> Status {
    if xact.has(XMAX_INVALID) {
        return Status::Aborted;
    }
    if xact.has(XMAX_IS_MULTI) {
        // No hint: it would speak for the multixact's other members too.
        return if xact.xmax_only_locks() { Status::Aborted } else { server.status(xmax) };
    }
    if xact.xmax_only_locks() {
        if !xact.has(XMAX_COMMITTED) && server.status(xmax) != Status::Running {
            *hint |= XMAX_INVALID;
        }
        return Status::Aborted;
    }
    if xact.has(XMAX_COMMITTED) {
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
