//! What a survey asks of the server, and what it finds.

use crate::layout::heap_page::Tuple;
use crate::layout::xid::{Cutoffs, Horizon, Xid};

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

/// What holds for the page as a whole. A survivor is a tuple that is not dead.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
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
    /// An inserter from before the horizon has a commit that may not be on disk yet.
    pub awaits_flush: bool,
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
    /// The oldest locker or member of a multixact that an `UPDATE` may yet copy to another page.
    pub roaming: Option<Xid>,
    /// A locked row has been updated since the cutoffs, and may have taken such a copy elsewhere.
    pub has_roamed: bool,
}

impl Findings {
    pub(super) fn roam(&mut self, xid: Xid) {
        self.roaming = Some(self.roaming.map_or(xid, |oldest| oldest.older(xid)));
    }
}
