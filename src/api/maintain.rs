//! The procedure `maintain`, and the functions that go with it.

use super::arguments::{choice, common_request, jobs, replaces_autovacuum};
use super::identity;
use super::vacuum::permit_to_commit;
use crate::health;
use crate::inspect::selection::databases::{self, Databases};
use crate::inspect::selection::tables::Selection;
use crate::inspect::upkeep;
use crate::jobs::history::job_log::Ending;
use crate::jobs::maintain::leader::{self, Assignment};
use crate::jobs::maintain::preview;
use crate::jobs::maintain::summary::Verdict;
use crate::pg::catalog::security;
use crate::pg::heap::remote;
use crate::pg::process::lock::Wait;
use crate::pg::runtime::error::{Code, Error};
use crate::pg::runtime::transaction::{Transactions, attempt, is_standby};
use crate::pg::sql::call::{Call, sql_function};
use std::time::Duration;

sql_function!("vacuum_ext_maintain", maintain);
sql_function!("vacuum_ext_preview", preview);
sql_function!("vacuum_ext_relation_name", relation_name);
sql_function!("vacuum_ext_databases", databases);
sql_function!("vacuum_ext_health", health);

/// Each includes those before it.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum FailOn {
    Error,
    Danger,
    Incomplete,
}

fn maintain(call: &Call) {
    let permit = permit_to_commit(call, "vacuum_ext.maintain");
    let read = || (identity::of(call), assignment(call), fail_on(call));
    let (identity, assignment, fail_on) =
        attempt(read).unwrap_or_else(|error| identity::refuse(call, &permit, error));
    // Only an error marks a run as failed in pg_cron.
    if let Some(error) = failure(leader::run(&permit, assignment, identity), fail_on) {
        error.raise();
    }
}

fn preview(call: &Call) {
    if is_standby() {
        let hint = "Run it on the primary, where the job would run.";
        let message = "vacuum_ext.preview cannot run on a standby";
        Error::new(Code::ERRCODE_READ_ONLY_SQL_TRANSACTION, message, hint).raise();
    }
    let (_, assignment, _) = (identity::of(call), assignment(call), fail_on(call));
    let mut rows = call.rows();
    preview::rows(assignment).iter().for_each(|row| rows.push(row));
}

fn assignment(call: &Call) -> Assignment {
    let mut request = common_request(call);
    (request.is_job, request.options.lock_wait) = (true, lock_wait(call));
    request.replaces_autovacuum = replaces_autovacuum(call);
    request.reindex = call.bool("reindex").unwrap_or(false);
    request.options.yield_to_locks = call.bool("yield_to_locks").unwrap_or(true);
    if request.options.truncate.is_none() {
        request.options.least_truncation = upkeep::LEAST_UNATTENDED_TRUNCATION;
    }
    let selection = Selection::new(call.texts("tables"), call.texts("exclude"));
    let jobs = jobs(call).unwrap_or(1);
    let databases = call.texts("databases").map_or_else(Databases::this, |patterns| {
        Transactions::Callers.each(|| Databases::matching(Some(patterns)))
    });
    Assignment { request, analyzes: call.bool("and_analyze"), selection, databases, jobs }
}

fn fail_on(call: &Call) -> FailOn {
    let levels =
        [("error", FailOn::Error), ("danger", FailOn::Danger), ("incomplete", FailOn::Incomplete)];
    choice(call, "fail_on", &levels)
}

fn failure(Verdict { summary, failures, danger }: Verdict, fail_on: FailOn) -> Option<Error> {
    if let Some(first) = failures.first() {
        let others =
            Some(failures.len() - 1).filter(|&n| n > 0).map(|n| format!(" (and {n} more)"));
        let rest = "The other tables were done. See the column error of vacuum_ext.history.";
        return Some(Error {
            message: format!("{}{}", first.message, others.unwrap_or_default()),
            hint: Some(first.hint.as_ref().map_or(rest.into(), |own| format!("{own} {rest}"))),
            ..first.clone()
        });
    }
    let reason = summary.reason.unwrap_or_default();
    let error = |message: String| {
        let hint =
            "See vacuum_ext.health() and vacuum_ext.job_history. The work that was done is kept.";
        Error::new(Code::ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE, message, hint)
    };
    match danger {
        Some(danger) if fail_on >= FailOn::Danger => {
            Some(error(format!("vacuum_ext.maintain leaves a danger: {danger}")).detail(reason))
        }
        _ => (fail_on == FailOn::Incomplete && summary.outcome != Ending::Done)
            .then(|| error(format!("vacuum_ext.maintain is incomplete: {reason}"))),
    }
}

fn lock_wait(call: &Call) -> Wait {
    match call.seconds("lock_timeout").map(Duration::try_from_secs_f64) {
        None => Wait::Yes,
        Some(Ok(time)) => Wait::AtMost(time),
        Some(Err(_)) => {
            let hint = "Write lock_timeout => '5s', say, or '0' not to wait at all.";
            Error::bad_argument("lock_timeout cannot be negative", hint).raise()
        }
    }
}

fn databases(call: &Call) {
    let patterns = call.texts("databases");
    let found = patterns.map_or_else(Databases::this, |given| Databases::matching(Some(given)));
    call.lines(found.list.into_iter().map(|database| database.name).collect());
}

fn health(call: &Call) {
    let mut rows = call.rows();
    health::check().iter().for_each(|finding| rows.push(finding));
}

/// For the view `progress`. It has no row unless the caller may know.
fn relation_name(call: &Call) {
    let find = || {
        let (database, relation) = (call.oid("datid")?, call.oid("relid")?);
        let is_open =
            || databases::has_right() && !databases::open_to_role(Some(database)).is_empty();
        (security::may_read_all_stats() || is_open()).then_some(())?;
        Some(remote::Database::open(database)?.tables(|it| it.oid == relation)?.pop()?.name)
    };
    call.lines(find().into_iter().collect());
}
