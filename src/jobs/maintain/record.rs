//! What became of a task's table, for history and for the job's leader.

use super::damage::Damage;
use super::task::{Fate, Left, Overdue, Reply};
use crate::engine::report::{Outcome, Report};
use crate::inspect::advice::Advice;
use crate::jobs::history::journal::Journal;
use crate::jobs::messages::name_of;
use crate::pg::catalog::{Class, Target};
use crate::pg::process::background::worker;
use crate::pg::runtime::error::{Code, Error};
use crate::pg::runtime::memory::in_scratch_memory;
use crate::pg::stats::aging;
use model::layout::xid::Xid;
use model::policy::aging::Age;

/// Of a catalog's pages that are held back.
const SLIGHT_PAGES: u32 = 128;

/// A job has outcomes that a single run has not.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Ending {
    AsReported,
    /// The vacuum is done, and the `ANALYZE` that was to follow is not.
    Unanalyzed,
    Blocked,
    NotReached,
}

pub struct Record {
    pub journal: Journal,
    /// To the task at hand.
    pub reply: Reply,
    first_xid: Xid,
}

impl Record {
    pub fn new(journal: Journal, first_xid: Xid) -> Self {
        Self { journal, reply: Reply::default(), first_xid }
    }

    /// `advice` is what the table's turn began with, unless that was only about `ANALYZE`.
    pub fn add(
        &mut self,
        target: Target,
        report: &Report,
        ending: Ending,
        advice: Option<&Advice>,
    ) {
        self.journal.add_as(target, report, |row| match ending {
            Ending::AsReported | Ending::Unanalyzed => {}
            Ending::Blocked => row["outcome"] = "blocked".into(),
            Ending::NotReached => row["outcome"] = "not_reached".into(),
        });
        self.reply.wal_bytes += report.usage.wal_bytes;
        let is_done = ending == Ending::AsReported
            && report.outcome == Outcome::Done
            && !report.is_untruncated;
        let overdue = advice.and_then(|advice| overdue(target, advice, is_done));
        let is_passing =
            ending == Ending::Blocked && advice.is_some_and(|advice| self.is_no_news(advice));
        self.reply.fate = match overdue {
            None if is_done => Some(Fate::Done),
            None if is_passing => return,
            overdue => {
                let never_began = report.outcome == Outcome::OutOfTime && report.pages_scanned == 0;
                let had_turn = ending != Ending::NotReached && !never_began;
                let (name, reason) = (name_of(target.oid), report.reason.clone());
                Some(Fate::Left(Left { name, reason, had_turn, overdue, hint: None }))
            }
        };
    }

    /// A busy server always has a transaction that cannot see the newest rows, which may be one of
    /// the job's own. And a logical slot always holds the last few changes to the catalogs.
    fn is_no_news(&self, advice: &Advice) -> bool {
        let blocker = advice.horizon_holder.as_ref().and_then(|holder| holder.blocker.as_ref());
        let is_slight = advice.work.as_ref().is_some_and(|w| w.pages_to_scan < SLIGHT_PAGES);
        blocker.is_none_or(|blocker| !blocker.holds_before(self.first_xid))
            || (advice.is_catalog && is_slight)
    }

    /// A cancel or a timeout is raised again, and ends this process's part of the job.
    pub fn fail(&mut self, target: Target, report: Report, error: Error, advice: Option<&Advice>) {
        let is_cancel = error.code == Code::ERRCODE_QUERY_CANCELED;
        if is_cancel && worker::is_in_the_way() {
            let reason = format!("It let go because {}.", worker::gave_way().message);
            let (relation, outcome) = (target.oid.to_u32(), Outcome::Yielded);
            self.journal.add(target, &Report { relation, outcome, reason, ..report });
            error.raise();
        }
        self.journal.add_failure(target, report, &error);
        let (name, overdue) =
            (name_of(target.oid), advice.and_then(|advice| overdue(target, advice, false)));
        let message = format!("vacuum_ext.maintain failed on {name}: {}", error.message);
        let reason = "An error ended the work on it.".into();
        let remedy = Damage::behind(&error, target).map(|damage| damage.remedy());
        let error = Error { hint: remedy.or(error.hint), ..error };
        let see = "Mend what the column error of vacuum_ext.history names.";
        let hint = error.hint.clone().or(Some(see.into()));
        self.reply.fate = Some(Fate::Left(Left { name, reason, had_turn: true, overdue, hint }));
        if is_cancel {
            error.raise();
        }
        let failure = Error { message, ..error };
        failure.clone().warn();
        self.reply.failure = Some(failure);
    }
}

/// A run that is held back may still have made the table younger.
fn overdue(target: Target, advice: &Advice, is_done: bool) -> Option<Overdue> {
    let age_now = || -> Option<Age> {
        let class = Class::find(target.oid)?;
        Some(aging::clock(None, aging::own_ages(target)).age(class.frozen))
    };
    Overdue::new(advice, &advice.age.is_old.then(|| in_scratch_memory(age_now))??, is_done)
}
