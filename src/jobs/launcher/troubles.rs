//! What holds the launcher up, for the column `reason` and the server's log.

use crate::pg::runtime::error::{Code, Error};
use crate::pg::runtime::text;
use model::schedule::launcher::governor::Cause;
use std::collections::BTreeMap;

/// In place of a database.
const CHARTER: u32 = 0;

#[derive(Default)]
pub struct Troubles {
    /// Clauses, by the database that they are about.
    lasting: BTreeMap<u32, String>,
    /// These are as of the last tick.
    pub of_tables: Vec<String>,
    pub rate: Option<Cause>,
    pub lacks_counts: bool,
    pub has_failures: bool,
}

impl Troubles {
    pub fn store_fails(&mut self, error: &Error) {
        self.report(CHARTER, format!("it cannot use its store or its role: {}", error.message));
    }

    /// The charter has been checked, and this is all that is wrong with its databases.
    pub fn charter_holds(&mut self, complaints: &[String]) {
        self.lasting.remove(&CHARTER);
        self.lasting.extend((!complaints.is_empty()).then(|| (CHARTER, complaints.join("; "))));
    }

    pub fn is_unreachable(&mut self, (database, name): (u32, &str), error: &Error) {
        self.report(database, format!("it cannot work in {name}: {}", error.message));
    }

    /// The error of a turn can quote a row, and `reason` is for everybody.
    pub fn worker_fails(&mut self, (database, name): (u32, &str), error: Error) {
        let message = format!("a worker of the launcher in {name} ended: {}", error.message);
        Error { message, ..error }.warn();
        let clause = format!("a worker in {name} has failed, as the server's log says");
        self.lasting.insert(database, clause);
    }

    pub fn forget(&mut self, is_over: impl Fn(u32) -> bool) {
        self.lasting.retain(|&database, _| database == CHARTER || !is_over(database));
    }

    /// The log gets each trouble once.
    fn report(&mut self, database: u32, clause: String) {
        if self.lasting.insert(database, clause.clone()).as_ref() != Some(&clause) {
            let message = format!("the launcher is held up: {clause}");
            Error::new(Code::ERRCODE_WARNING, message, "It keeps trying. See vacuum_ext.launcher.")
                .warn();
        }
    }

    /// Whether some of its work does not get done.
    pub fn hinder(&self) -> bool {
        self.has_failures || !self.lasting.is_empty()
    }

    pub fn reason(&self, lacks_slot: bool) -> Option<String> {
        let own = [
            self.rate.map(|cause| match cause {
                Cause::Backlog => "the rate is raised, because the backlog has grown",
                Cause::Age => "the rate is raised, because a table nears its forced age",
            }),
            lacks_slot.then_some("no slot of max_worker_processes is free"),
            self.lacks_counts.then_some("track_counts is off, so it only freezes"),
        ];
        let others = self.lasting.values().chain(&self.of_tables).map(String::as_str);
        let clauses = Vec::from_iter(own.into_iter().flatten().chain(others));
        (!clauses.is_empty()).then(|| text::sentence(&clauses.join("; ")))
    }
}
