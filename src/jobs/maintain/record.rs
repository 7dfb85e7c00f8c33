//! What became of each table of a job, for history and for the caller.

use super::OWN;
use super::leftovers::Leftovers;
use crate::engine::report::{Outcome, Report};
use crate::inspect::advice::Advice;
use crate::jobs::history::journal::Journal;
use crate::jobs::messages::name_of;
use crate::pg::catalog::Target;
use crate::pg::runtime::error::{Code, Error};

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
    leftovers: Leftovers,
    failures: Vec<Error>,
}

impl Record {
    pub fn new() -> Self {
        Self { journal: Journal::new(OWN), leftovers: Leftovers::default(), failures: Vec::new() }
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
        let is_done = ending == Ending::AsReported
            && report.outcome == Outcome::Done
            && !report.is_untruncated;
        self.leftovers.note(target.oid, is_done, &report.reason, advice);
    }

    /// A cancel or a timeout ends the job.
    pub fn fail(&mut self, target: Target, report: Report, error: Error) {
        self.journal.add_failure(target, report, &error);
        if error.code == Code::ERRCODE_QUERY_CANCELED {
            self.abandon(error);
        }
        let name = name_of(target.oid);
        let message = format!("vacuum_ext.maintain failed on {name}: {}", error.message);
        let failure = Error { message, ..error };
        failure.clone().warn();
        self.failures.push(failure);
    }

    /// Ends the job, once the history is written.
    pub fn abandon(&mut self, error: Error) -> ! {
        self.journal.write();
        error.raise()
    }

    /// Returns the errors of the tables that failed.
    pub fn close(mut self) -> Vec<Error> {
        self.journal.write();
        self.leftovers.tell();
        self.failures
    }
}
