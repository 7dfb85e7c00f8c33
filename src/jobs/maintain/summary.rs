//! What a job tells its caller and `job_history`.

use super::ledger::Ledger;
use super::task::Due;
use crate::inspect::advice::age_clause;
use crate::inspect::selection::databases::Database;
use crate::inspect::selection::tables::Selection;
use crate::jobs::history::job_log::{Counts, Ending, InDatabase, Summary};
use crate::pg::catalog;
use crate::pg::runtime::error::{Code, Error};
use crate::pg::runtime::text::{self, sentence};
use model::schedule::outcome::Need;
use model::schedule::state::{Access, Table};
use std::cmp::Reverse;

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

fn warning(message: impl Into<String>, hint: &str) -> Error {
    Error::new(Code::ERRCODE_WARNING, message, hint)
}

/// Returns the message, for the job's reason.
fn complain(warning: Error) -> String {
    warning.clone().warn();
    warning.message
}

pub fn warn_of_arguments(of_databases: Vec<Error>, selection: &Selection) -> Vec<String> {
    let hint = "Leave the argument out for all tables.";
    let empty = selection
        .tables
        .0
        .is_empty()
        .then(|| warning("tables is empty, so there is nothing to do", hint));
    of_databases.into_iter().chain(empty).map(complain).collect()
}

/// Once every database has been listed, since any may have what a pattern is meant for.
pub fn warn_of_patterns(ledger: &Ledger) -> Vec<String> {
    let is_known =
        |it: &model::schedule::state::Database| it.unseen.is_some() || it.access == Access::Gone;
    if ledger.scheduler.databases.iter().rev().all(is_known) {
        warn_of_unmatched(ledger)
    } else {
        Vec::new()
    }
}

/// With no database at all, the patterns are not to blame.
pub fn warn_of_unmatched(ledger: &Ledger) -> Vec<String> {
    let Selection { tables, exclude, .. } = &ledger.selection;
    let selected = || ledger.accounts.iter().filter_map(|account| account.selected.as_ref());
    if selected().next().is_none() {
        return Vec::new();
    }
    let patterns =
        tables.0.iter().map(|it| ("tables", it)).chain(exclude.0.iter().map(|it| ("exclude", it)));
    let unmatched = patterns.enumerate().filter(|(at, _)| !selected().any(|it| it.matched[*at]));
    let complaints = unmatched.filter_map(|(_, (argument, pattern))| {
        let message = complain(Error::new(
            Code::ERRCODE_UNDEFINED_TABLE,
            format!(
                "\"{}\" in {argument} matches no table that you may vacuum",
                text::shorten(pattern)
            ),
            "A name without a schema is looked for on the search path, and only the databases of \
             the argument databases are looked at.",
        ));
        // An exclusion that is of no use leaves nothing undone.
        (argument == "tables").then_some(message)
    });
    complaints.collect()
}

/// A parent that has not been looked at may need nothing.
fn is_left(table: &Table) -> bool {
    table.need.is_left() && !(table.claim.is_parent && table.need == Need::Turn)
}

/// Each with a name that says which database it is in. The overdue come first, oldest first.
fn left<'a>(ledger: &'a Ledger, databases: &[Database]) -> Vec<(String, &'a Due)> {
    let mut left =
        Vec::from_iter(ledger.scheduler.tables.iter().zip(&ledger.dues).filter(|it| is_left(it.0)));
    // Neither is ever negative, so their bits sort as they do.
    left.sort_by_key(|(table, due)| {
        Reverse((due.overdue.map(|age| age.share.to_bits()), table.claim.urgency.to_bits()))
    });
    let named = |(table, due): (&Table, &'a Due)| match &databases[table.claim.database] {
        Database { is_here: true, .. } => (due.names.0.clone(), due),
        Database { name, .. } => (format!("{} in database {name}", due.names.0), due),
    };
    left.into_iter().map(named).collect()
}

fn overdue_clause(due: &Due) -> Option<String> {
    let age = due.overdue?;
    let (ids, kind) = if age.is_by_multixacts { (age.mxids, "multixact ") } else { (age.xids, "") };
    let holder = due.finding.blocked_by.as_ref().map(|who| format!("; in the way: {who}"));
    Some(format!("its {kind}age of {ids} is {}{}", age_clause(&age), holder.unwrap_or_default()))
}

fn and_more(count: usize, words: &str) -> String {
    if count > 1 { format!("{words} {} more", count - 1) } else { String::new() }
}

/// What the time was too short to look at, and the databases in which no worker could work.
fn unseen(ledger: &Ledger, databases: &[Database]) -> Vec<Error> {
    let all = || ledger.scheduler.databases.iter().zip(&ledger.accounts);
    let open = || {
        all().filter(|(it, _)| !it.is_left && it.access != Access::Gone).map(|(_, account)| account)
    };
    let (listed, heaps) = (
        open().filter(|it| it.selected.is_some()).count(),
        open().map(|it| it.heaps).sum::<usize>(),
    );
    let unseen = open().flat_map(|account| &account.batches).map(Vec::len).sum::<usize>();
    let parents =
        ledger.scheduler.tables.iter().filter(|it| it.need.is_left() && !is_left(it)).count();
    let when = match open().count() {
        _ if !ledger.scheduler.has_expired => None,
        count if listed == 0 && count > 0 => Some("before the patterns were matched".into()),
        count if listed < count => Some(format!("with {listed} of {count} databases looked at")),
        _ if unseen > 0 => Some(format!("with {} of {heaps} heaps looked at", heaps - unseen)),
        _ => (parents > 0)
            .then(|| format!("before the statistics of {parents} parent tables were looked at")),
    };
    let late = when.map(|when| {
        warning(
            format!("time_budget ran out {when}"),
            "Give a longer time_budget, or fewer tables.",
        )
    });
    let unreachable =
        all().zip(databases).filter(|((it, _), _)| it.is_left).map(|((_, account), database)| {
            let message =
                format!("database {} is left, because {}", database.name, account.obstacle);
            warning(message, "The next job goes on. See databases in vacuum_ext.job_history.")
        });
    late.into_iter().chain(unreachable).collect()
}

/// A job answers for the age of a database unless it was asked to leave some of its tables out.
fn old_database(ledger: &Ledger, databases: &[Database]) -> Option<String> {
    let all = ledger.scheduler.databases.iter().zip(&ledger.accounts).zip(databases);
    all.filter(|(_, database)| database.age().share >= 1.0).find_map(
        |((state, account), database)| {
            let why = match &account.selected {
                _ if state.access == Access::Gone => return None,
                None => "was not looked at",
                Some(selected) if selected.has_no_right => "the role may vacuum no table in it",
                _ if state.is_left => "is left",
                _ if !state.is_seen() => "was looked at only in part",
                _ => ledger.selection.is_everything().then_some("stays so")?,
            };
            Some(format!("database {} is past its forced age, and {why}", database.name))
        },
    )
}

pub fn verdict(
    ledger: &Ledger,
    databases: &[Database],
    troubles: &[String],
    ended_by: Option<&Error>,
) -> Verdict {
    let left = left(ledger, databases);
    let no_table = (ended_by.is_none() && ledger.accounts.iter().all(|it| it.heaps == 0))
        .then(|| "it selected no table".to_owned());
    let first_left = left.first().map(|(name, due)| {
        let why = overdue_clause(due).unwrap_or(due.reason.trim_end_matches('.').into());
        format!("it left {name}{} ({why})", and_more(left.len(), " and"))
    });
    // An error can quote a row, which those who watch jobs may not see.
    let failed = match (ended_by, ledger.failures.len()) {
        (Some(error), _) => Some(format!("an error ended it: {}", error.message)),
        (None, 0) => None,
        (None, count) => Some(format!("it met errors: {count}, which the server's log has")),
    };
    let old_database = old_database(ledger, databases);
    let gravest = [&failed, &no_table, &first_left, &old_database].into_iter().flatten();
    let unseen = unseen(ledger, databases).into_iter().map(|warning| warning.message);
    let mut clauses = Vec::from_iter(gravest.chain(troubles).cloned().chain(unseen));
    let outcome = match failed {
        Some(_) => Ending::Failed,
        None if clauses.is_empty() && ledger.scheduler.is_done() => Ending::Done,
        None => Ending::Incomplete,
    };
    if clauses.len() > MOST_CLAUSES {
        let untold = clauses.split_off(MOST_CLAUSES).len();
        clauses.push(format!("and {untold} more"));
    }
    let is_forced =
        left.first().and_then(|(_, due)| due.overdue).is_some_and(|age| age.share >= 1.0);
    let reason = (!clauses.is_empty()).then(|| sentence(&clauses.join("; ")));
    Verdict {
        summary: Summary::new(outcome, reason, by_database(ledger, databases)),
        failures: ledger.failures.clone(),
        danger: first_left.filter(|_| is_forced).or(old_database).or(no_table),
    }
}

fn by_database(ledger: &Ledger, databases: &[Database]) -> Vec<InDatabase> {
    let all = ledger.scheduler.databases.iter().zip(&ledger.accounts).zip(databases);
    let mut all = Vec::from_iter(all.map(|((state, account), database)| InDatabase {
        database: database.name.clone(),
        counts: Counts { bill: account.bill, ..Counts::default() },
        reason: match &account.selected {
            _ if state.is_left || state.access == Access::Gone => Some(sentence(&account.obstacle)),
            Some(selected) if selected.has_no_right => {
                Some("The role may vacuum no table in it.".into())
            }
            _ => (!state.is_seen()).then(|| "Not all of its tables were looked at.".into()),
        },
    }));
    for (table, due) in ledger.scheduler.tables.iter().zip(&ledger.dues) {
        let InDatabase { counts, reason, .. } = &mut all[table.claim.database];
        counts.tables_due += u64::from(table.was_vacuumed || is_left(table));
        counts.tables_done += u64::from(table.was_vacuumed && !is_left(table));
        if is_left(table) {
            counts.tables_left += 1;
            reason.get_or_insert_with(|| format!("{}: {}", due.names.0, due.reason));
        }
    }
    all
}

pub fn tell_of_wait(ledger: &Ledger, databases: &[Database]) {
    let mut delayed = ledger.scheduler.databases.iter().zip(&ledger.accounts).zip(databases);
    let delayed = delayed.find(|((it, _), _)| matches!(it.access, Access::Delayed { .. }));
    let database = delayed
        .map(|((_, account), it)| (format!("database {}", it.name), sentence(&account.obstacle)));
    let table =
        || left(ledger, databases).into_iter().next().map(|(name, due)| (name, due.reason.clone()));
    if let Some((name, why)) = database.or_else(table) {
        let hint =
            "It comes back while its time_budget lasts. A cancel keeps the work that is done.";
        warning(format!("vacuum_ext.maintain waits for {name}"), hint).detail(why).notice();
    }
}

/// A procedure returns no rows, so say what is left.
pub fn tell(ledger: &Ledger, databases: &[Database]) {
    unseen(ledger, databases).into_iter().for_each(Error::warn);
    let (overdue, others): (Vec<_>, Vec<_>) =
        left(ledger, databases).into_iter().partition(|(_, due)| due.overdue.is_some());
    let (users, catalogs): (Vec<_>, Vec<_>) =
        overdue.iter().partition(|(_, due)| !catalog::is_built_in(due.target.oid));
    let told = Vec::from_iter(users.iter().take(MOST_WARNINGS).chain(catalogs.iter().take(1)));
    for (name, due) in &told {
        let message = format!(
            "{name} stays overdue for freezing: {}",
            overdue_clause(due).unwrap_or_default()
        );
        let usual = "End what is in the way, or give the job more time. vacuum_ext.blockers() has remedies.";
        warning(message, due.hint.as_deref().unwrap_or(usual)).detail(&due.reason).warn();
    }
    if let untold @ 1.. = overdue.len() - told.len() {
        warning(format!("{untold} more tables stay overdue for freezing"), SEE_HISTORY).warn();
    }
    if let Some((name, due)) = others.first() {
        let message =
            format!("vacuum_ext.maintain did not finish {name}{}", and_more(others.len(), ", nor"));
        warning(message, due.hint.as_deref().unwrap_or(SEE_HISTORY)).detail(&due.reason).notice();
    }
}
