//! How the work on a table has ended, and what the table still needs.

use crate::outcome::Outcome;
use serde::{Deserialize, Serialize};

/// What a table still needs of the job.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub enum Need {
    Nothing,
    /// No work on it has begun.
    Turn,
    /// A pass of several windows has ended, and the blocks of the earlier ones may have new work.
    Pass,
    /// It has stopped halfway, and can go on from there.
    Time,
    /// Somebody else must let go of it.
    Release,
    Horizon(Hold),
    /// It has had all else, and some of its indexes are mostly waste.
    Rebuild,
    /// Another turn in this job would end as the last one did.
    NextJob,
}

/// An old transaction keeps rows from being removed or frozen.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct Hold {
    /// A busy server always has some transaction that cannot see the newest rows. This is more.
    pub matters: bool,
    /// It is a standby's, which may have moved on without having said so yet.
    pub is_feedback: bool,
}

impl Hold {
    /// What is left of it after a vacuum that has kept `kept` dead rows beside `live` others. A few
    /// can wait for the next job: 50 and a hundredth of the rest, far less than autovacuum leaves.
    pub fn after_vacuum(self, kept: u64, live: u64, stays_old: bool) -> Option<Self> {
        let matters = self.matters && (stays_old || kept > 50 + live / 100);
        (matters || (self.is_feedback && kept > 0)).then_some(Self { matters, ..self })
    }
}

impl Need {
    /// Whether a job that ends now has left the table.
    pub fn is_left(self) -> bool {
        !matches!(self, Need::Nothing | Need::Horizon(Hold { matters: false, .. }))
    }
}

/// What came of a turn.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct Turned {
    /// `None` if it only looked, and `history` has no row of it.
    pub outcome: Option<Outcome>,
    pub need: Need,
}

/// The facts of a vacuum from which its table's need follows.
#[derive(Clone, Copy, Debug, Default)]
pub struct Vacuumed {
    pub outcome: Outcome,
    pub has_begun: bool,
    /// It went on from where an earlier one had stopped.
    pub has_resumed: bool,
    /// Another turn would not only repeat it: it has moved the position, or had only a share.
    pub can_go_on: bool,
    pub hold: Option<Hold>,
    /// No window is long enough for its indexes, so it has called for autovacuum.
    pub has_handed_over: bool,
    /// It has left the table's empty end, or the table as old as it was.
    pub is_short: bool,
}

impl Vacuumed {
    pub fn turned(self) -> Turned {
        let need = match (self.outcome, self.hold) {
            _ if self.has_handed_over => Need::NextJob,
            (Outcome::Done, _) if self.has_resumed => Need::Pass,
            (Outcome::Done, Some(hold)) if hold.matters || !self.is_short => Need::Horizon(hold),
            (Outcome::Done, _) if !self.is_short => Need::Nothing,
            (Outcome::Locked | Outcome::Yielded, _) => Need::Release,
            (Outcome::OutOfTime, _) if !self.has_begun => Need::Turn,
            (Outcome::OutOfTime, _) if self.can_go_on => Need::Time,
            _ => Need::NextJob,
        };
        Turned { outcome: Some(self.outcome), need }
    }
}
