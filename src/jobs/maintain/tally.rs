//! The accounts of a job: what was due, what is left, and what to tell the caller of that.

use super::crew::site::{Item, Loss, Site};
use super::databases::Databases;
use super::selection::Selection;
use super::task::{Due, Fate, Left, Overdue, Reply, Task, Turn};
use crate::jobs::history::job_log::{Counts, Ending, InDatabase, Summary};
use crate::pg::runtime::error::{Code, Error};
use crate::pg::runtime::text::{self, sentence};
use crate::pg::{Oid, catalog};
use std::collections::HashMap;

/// One old transaction makes every table overdue, and the oldest few tell that story.
const MOST_WARNINGS: usize = 10;
/// A job's reason names this many of its troubles, and counts the rest.
const MOST_CLAUSES: usize = 5;
const SEE_HISTORY: &str = "See outcome and reason in vacuum_ext.history.";

/// How a job has ended.
pub struct Verdict {
    pub summary: Summary,
    /// Of the tables that failed.
    pub failures: Vec<Error>,
    /// Why wraparound is not being held off, if it is not.
    pub danger: Option<String>,
}

struct Entry {
    /// Its place among the job's tables.
    order: usize,
    /// `None` if it needed nothing.
    fate: Option<Fate>,
    /// `fate` is only what holds until its turn says otherwise.
    is_expected: bool,
    is_promoted: bool,
}

#[derive(Default)]
struct Account {
    heaps: usize,
    is_selected: bool,
    has_no_right: bool,
    unseen_heaps: usize,
    unseen_parents: usize,
    wal_bytes: u64,
    has_worked: bool,
    loss: Option<Loss>,
}

impl Account {
    /// Why the job cannot vouch for the database's tables, if it cannot.
    fn blind_spot(&self) -> Option<&'static str> {
        match self.loss {
            Some(Loss::Gone) => None,
            _ if !self.is_selected => Some("was not looked at"),
            _ if self.has_no_right => Some("the role may vacuum no table in it"),
            Some(_) => Some("is left"),
            None => (self.unseen_heaps > 0).then_some("was looked at only in part"),
        }
    }
}

pub struct Tally {
    accounts: Vec<Account>,
    tables: HashMap<(usize, Oid), Entry>,
    /// Each with its argument's name, and whether it has matched in some database.
    patterns: Vec<(&'static str, String, bool)>,
    failures: Vec<Error>,
    /// Why the job is incomplete, other than by a table or a database.
    troubles: Vec<String>,
}

impl Tally {
    pub fn new(databases: &Databases, selection: &Selection) -> Self {
        let arguments = [("tables", &selection.tables), ("exclude", &selection.exclude)];
        let patterns = arguments.into_iter().flat_map(|(argument, patterns)| {
            patterns.0.iter().map(move |pattern| (argument, text::shorten(pattern), false))
        });
        let mut tally = Self {
            accounts: databases.list.iter().map(|_| Account::default()).collect(),
            tables: HashMap::new(),
            patterns: patterns.collect(),
            failures: Vec::new(),
            troubles: Vec::new(),
        };
        databases.complaints.iter().for_each(|complaint| tally.complain(complaint.clone()));
        if selection.tables.0.is_empty() {
            let message = "tables is empty, so there is nothing to do";
            let hint = "Leave the argument out for all tables.";
            tally.complain(Error::new(Code::ERRCODE_WARNING, message, hint));
        }
        tally
    }

    fn complain(&mut self, warning: Error) {
        self.troubles.push(warning.message.clone());
        warning.warn();
    }

    /// The table is in the queue, and is left unless its turn comes.
    pub fn expect(&mut self, site: usize, due: &Due, is_promoted: bool) {
        let Due { target, name, advice, .. } = due;
        let fate = advice.strategy.map(|_| {
            let (name, reason) = (name.clone(), "The job did not get through it.".into());
            let overdue = Overdue::new(advice, &advice.age, false);
            Fate::Left(Left { name, reason, had_turn: false, overdue, hint: None })
        });
        let entry = Entry { order: self.tables.len(), fate, is_expected: true, is_promoted };
        self.tables.insert((site, target.oid), entry);
    }

    /// Whether it goes first for having waited.
    pub fn is_promoted(&self, site: usize, table: Oid) -> bool {
        self.tables.get(&(site, table)).is_some_and(|entry| entry.is_promoted && entry.is_expected)
    }

    /// Whether a table there has had a turn since this was last asked.
    pub fn take_has_worked(&mut self, site: usize) -> bool {
        std::mem::take(&mut self.accounts[site].has_worked)
    }

    pub fn take(&mut self, site: &Site, item: &Item, result: &Result<Reply, Loss>) {
        match result {
            Ok(reply) => self.take_reply(site, item, reply),
            Err(Loss::Failed(error)) => {
                let what = match &item.task {
                    Task::Turn(due) => format!(" on {}", due.name),
                    _ => String::new(),
                };
                let message = format!("vacuum_ext.maintain failed{what}: {}", error.message);
                let failure = site.attribute(Error { message, ..error.clone() });
                failure.clone().warn();
                self.failures.push(failure);
            }
            Err(loss) => {
                self.accounts[item.site].loss = Some(loss.clone());
                if let (Loss::Gone, Some(table)) = (loss, item.task.table()) {
                    self.set(item.site, table, None);
                }
            }
        }
    }

    fn take_reply(&mut self, site: &Site, item: &Item, reply: &Reply) {
        self.failures.extend(reply.failure.clone().map(|failure| site.attribute(failure)));
        let account = &mut self.accounts[item.site];
        account.wal_bytes += reply.wal_bytes;
        if let Some(selected) = &reply.selected {
            (account.heaps, account.is_selected) = (selected.heaps.len(), true);
            account.has_no_right = selected.has_no_right;
            self.patterns.iter_mut().zip(&selected.matched).for_each(|(p, &is)| p.2 |= is);
        }
        match &item.task {
            Task::Select(_) | Task::Close => {}
            Task::Survey(_) => account.unseen_heaps += reply.unseen,
            Task::Turn(due) => {
                account.has_worked |= reply.fate.is_some();
                if reply.fate.is_some() || due.turn == Turn::First {
                    self.set(item.site, due.target.oid, reply.fate.clone());
                }
            }
            Task::Parent(table) => {
                account.unseen_parents += reply.unseen;
                // An `ANALYZE` that is left must not hide that the table is overdue.
                let known = self.tables.get(&(item.site, *table));
                let is_left = known.is_some_and(|entry| matches!(entry.fate, Some(Fate::Left(_))));
                if reply.fate.is_some() && !is_left {
                    self.set(item.site, *table, reply.fate.clone());
                }
            }
        }
    }

    fn set(&mut self, site: usize, table: Oid, fate: Option<Fate>) {
        let new =
            Entry { order: self.tables.len(), fate: None, is_expected: false, is_promoted: false };
        let entry = self.tables.entry((site, table)).or_insert(new);
        (entry.fate, entry.is_expected) = (fate, false);
    }

    /// Warns of what is known once the work has been looked for.
    pub fn end_survey(&mut self) {
        let reached = || self.accounts.iter().filter(|account| account.loss.is_none());
        let (heaps, unseen) =
            reached().fold((0, 0), |(all, unseen), of| (all + of.heaps, unseen + of.unseen_heaps));
        if reached().any(|account| !account.is_selected) && self.failures.is_empty() {
            self.complain(ran_out("before the patterns were matched"));
        } else if unseen > 0 {
            self.complain(ran_out(&format!("with {} of {heaps} heaps looked at", heaps - unseen)));
        }
        // A database that was not looked at may have what a pattern is meant for.
        let is_known = |of: &Account| of.is_selected || matches!(of.loss, Some(Loss::Gone));
        // And with no database at all, the patterns are not to blame.
        if !self.accounts.iter().all(is_known) || !self.accounts.iter().any(|of| of.is_selected) {
            return;
        }
        for (argument, pattern, _) in
            std::mem::take(&mut self.patterns).into_iter().filter(|p| !p.2)
        {
            let warning = Error::new(
                Code::ERRCODE_UNDEFINED_TABLE,
                format!("\"{pattern}\" in {argument} matches no table that you may vacuum"),
                "A name without a schema is looked for on the search path, and only the \
                 databases of the argument databases are looked at.",
            );
            // An exclusion that is of no use leaves nothing undone.
            if argument == "tables" { self.complain(warning) } else { warning.warn() }
        }
    }

    /// The parents are about to be looked at again.
    pub fn forget_unseen_parents(&mut self) {
        self.accounts.iter_mut().for_each(|account| account.unseen_parents = 0);
    }

    /// In the order of their turns, each with its database's index.
    fn in_order(&self) -> Vec<(usize, Oid, Option<&Fate>)> {
        let mut all = Vec::from_iter(&self.tables);
        all.sort_by_key(|(_, entry)| entry.order);
        all.into_iter().map(|(&(site, table), entry)| (site, table, entry.fate.as_ref())).collect()
    }

    /// With a name that says which database it is in. The overdue come first, oldest first.
    fn left(&self, sites: &[Site]) -> Vec<(Oid, Left)> {
        let left = |(site, table, fate): (usize, Oid, Option<&Fate>)| {
            let Fate::Left(mut left) = fate?.clone() else { return None };
            if !sites[site].is_here {
                left.name = format!("{} in database {}", left.name, sites[site].database.name);
            }
            Some((table, left))
        };
        let mut left: Vec<_> = self.in_order().into_iter().filter_map(left).collect();
        // A share is never negative, so its bits sort as it does.
        let share = |left: &Left| left.overdue.as_ref().map(|overdue| overdue.share.to_bits());
        left.sort_by_key(|(_, left)| std::cmp::Reverse(share(left)));
        left
    }

    /// The tables that have had a turn and those that have not, each with its database.
    pub fn turns(&self, sites: &[Site]) -> [Vec<(Oid, Oid)>; 2] {
        let mut turns = [Vec::new(), Vec::new()];
        for (site, table, fate) in self.in_order() {
            let waits = matches!(fate, Some(Fate::Left(Left { had_turn: false, .. })));
            turns[usize::from(waits)].push((sites[site].database.oid, table));
        }
        turns
    }

    fn unreachable<'a>(&'a self, sites: &'a [Site]) -> impl Iterator<Item = (&'a Site, String)> {
        sites.iter().zip(&self.accounts).filter_map(|(site, account)| match &account.loss {
            Some(Loss::Unreachable(why)) => {
                Some((site, format!("database {} is left, because {why}", site.database.name)))
            }
            _ => None,
        })
    }

    fn unseen_parents(&self) -> Option<Error> {
        let count: usize = self.accounts.iter().map(|account| account.unseen_parents).sum();
        let when = format!("before the statistics of {count} parent tables were looked at");
        (count > 0).then(|| ran_out(&when))
    }

    pub fn verdict(&self, sites: &[Site], ended_by: Option<&Error>) -> Verdict {
        let left = self.left(sites);
        let no_table = (ended_by.is_none() && self.accounts.iter().all(|of| of.heaps == 0))
            .then(|| "it selected no table".to_owned());
        let first_left = left.first().map(|(_, first)| {
            let more = Some(left.len() - 1).filter(|&n| n > 0).map(|n| format!(" and {n} more"));
            let why = match &first.overdue {
                Some(overdue) => &overdue.clause,
                None => first.reason.trim_end_matches('.'),
            };
            format!("it left {}{} ({why})", first.name, more.unwrap_or_default())
        });
        // An error can quote a row, which those who watch jobs may not see.
        let failed = match (ended_by, self.failures.len()) {
            (Some(error), _) => Some(format!("an error ended it: {}", error.message)),
            (None, 0) => None,
            (None, count) => Some(format!("it met errors: {count}, which the server's log has")),
        };
        let old_database = sites.iter().zip(&self.accounts).find_map(|(site, account)| {
            let (name, why) = (&site.database.name, account.blind_spot()?);
            let is_old = site.database.is_past_forced_age();
            is_old.then(|| format!("database {name} is past its forced age, and {why}"))
        });
        let gravest = [&failed, &no_table, &first_left, &old_database];
        let mut clauses: Vec<String> = (gravest.into_iter().flatten().cloned())
            .chain(self.troubles.iter().cloned())
            .chain(self.unreachable(sites).map(|(_, clause)| clause))
            .chain(self.unseen_parents().map(|warning| warning.message))
            .collect();
        let outcome = match failed {
            Some(_) => Ending::Failed,
            None if clauses.is_empty() => Ending::Done,
            None => Ending::Incomplete,
        };
        if clauses.len() > MOST_CLAUSES {
            let untold = clauses.split_off(MOST_CLAUSES).len();
            clauses.push(format!("and {untold} more"));
        }

        let is_past_forced_age = left.first().and_then(|(_, first)| first.overdue.as_ref());
        let old_table = first_left.filter(|_| is_past_forced_age.is_some_and(|o| o.share >= 1.0));
        let reason = (!clauses.is_empty()).then(|| sentence(&clauses.join("; ")));
        Verdict {
            summary: Summary::new(outcome, reason, self.by_database(sites)),
            failures: self.failures.clone(),
            danger: old_table.or(old_database).or(no_table),
        }
    }

    fn by_database(&self, sites: &[Site]) -> Vec<InDatabase> {
        let begin = |(site, account): (&Site, &Account)| InDatabase {
            database: site.database.name.clone(),
            counts: Counts { wal_bytes: account.wal_bytes, ..Counts::default() },
            reason: match &account.loss {
                Some(Loss::Unreachable(why)) => Some(sentence(why)),
                Some(_) => Some("It has been dropped, or allows no more connections.".into()),
                None => account.has_no_right.then(|| "The role may vacuum no table in it.".into()),
            },
        };
        let mut all: Vec<_> = sites.iter().zip(&self.accounts).map(begin).collect();
        for (site, _, fate) in self.in_order() {
            let InDatabase { counts, reason, .. } = &mut all[site];
            counts.tables_due += u64::from(fate.is_some());
            counts.tables_done += u64::from(matches!(fate, Some(Fate::Done)));
            if let Some(Fate::Left(left)) = fate {
                counts.tables_left += 1;
                reason.get_or_insert_with(|| format!("{}: {}", left.name, left.reason));
            }
        }
        all
    }

    /// A procedure returns no rows, so say what is left.
    pub fn tell(&self, sites: &[Site]) {
        self.unseen_parents().into_iter().for_each(Error::warn);
        for (_, message) in self.unreachable(sites) {
            let hint = "The next job goes on. See databases in vacuum_ext.job_history.";
            Error::new(Code::ERRCODE_WARNING, message, hint).warn();
        }
        let (overdue, others): (Vec<_>, Vec<_>) =
            self.left(sites).into_iter().partition(|(_, left)| left.overdue.is_some());
        let (users, catalogs): (Vec<_>, Vec<_>) =
            overdue.iter().partition(|(table, _)| !catalog::is_built_in(*table));
        let told = users.iter().take(MOST_WARNINGS).chain(catalogs.iter().take(1));
        let untold = overdue.len() - told.map(|(_, left)| warn_of_age(left)).count();
        if untold > 0 {
            let message = format!("{untold} more tables stay overdue for freezing");
            Error::new(Code::ERRCODE_WARNING, message, SEE_HISTORY).warn();
        }
        if let Some((_, first)) = others.first() {
            let more = Some(others.len() - 1).filter(|&n| n > 0).map(|n| format!(", nor {n} more"));
            let message = format!(
                "vacuum_ext.maintain did not finish {}{}",
                first.name,
                more.unwrap_or_default()
            );
            let hint = first.hint.as_deref().unwrap_or(SEE_HISTORY);
            Error::new(Code::ERRCODE_WARNING, message, hint).detail(&first.reason).notice();
        }
    }
}

fn warn_of_age(left: &Left) {
    let Some(overdue) = &left.overdue else { return };
    let message = format!("{} stays overdue for freezing: {}", left.name, overdue.clause);
    let hint = left.hint.as_deref().unwrap_or(
        "End what is in the way, or give the job more time. vacuum_ext.blockers() has remedies.",
    );
    Error::new(Code::ERRCODE_WARNING, message, hint).detail(&left.reason).warn();
}

fn ran_out(when: &str) -> Error {
    let hint = "Give a longer time_budget, or fewer tables.";
    Error::new(Code::ERRCODE_WARNING, format!("time_budget ran out {when}"), hint)
}
