//! The checks behind `health()`. They need no worker, and wait for no lock.
//!
//! Each is a query that gets, as `$1`, the facts that SQL cannot find out by itself.

mod backlog;

use crate::inspect::blockers::{self, Blocker};
use crate::jobs::launcher::control;
use crate::pg::catalog::extension;
use crate::pg::sql::store::{self, Flaw};
use crate::pg::sql::{cron, views};
use crate::pg::stats::{aging, lookout};
use model::policy::aging::OwnAges;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

/// The columns of `vacuum_ext.finding`.
#[derive(Deserialize, Serialize)]
pub struct Finding {
    /// 0 is ok, 1 a warning, and 2 critical.
    level: usize,
    #[serde(skip_deserializing)]
    severity: &'static str,
    check_name: String,
    database: Option<String>,
    subject: String,
    value: Option<f64>,
    threshold: Option<f64>,
    problem: Option<String>,
    remedy: Option<String>,
    time_left: Option<String>,
}

/// The IDs that have been used since some earlier time.
#[derive(Serialize)]
struct Span {
    seconds: f64,
    xids: u64,
    mxids: u32,
}

#[derive(Serialize)]
struct Horizons {
    /// The server lowers it as multixact members run out.
    forced_mxid_age: u32,
    /// From this age a run is aggressive.
    table_age: u32,
    members_used: Option<f64>,
    holders: Vec<Blocker>,
    spans: Vec<Span>,
    backlogs: Vec<backlog::Backlog>,
}

#[derive(Serialize)]
struct Setup {
    flaws: Vec<Flaw>,
    older_version: Option<String>,
    launcher: Option<control::Row>,
    now: i64,
}

/// Worst first.
pub fn check() -> Vec<Finding> {
    let (horizons, setup) = (horizons(), setup());
    let mut all: Vec<Finding> = views::select(include_str!("ages.sql"), &horizons);
    all.extend(views::select(include_str!("backlog.sql"), &horizons));
    all.extend(views::select(include_str!("setup.sql"), &setup));
    all.extend(jobs(setup.older_version.is_some()));
    for finding in &mut all {
        finding.severity = ["ok", "warning", "critical"][finding.level];
        if finding.level == 0 {
            (finding.problem, finding.remedy) = (None, None);
        }
    }
    all.sort_by(|a, b| {
        let values = b.value.unwrap_or(0.0).total_cmp(&a.value.unwrap_or(0.0));
        (b.level, &a.check_name)
            .cmp(&(a.level, &b.check_name))
            .then(values)
            .then(a.subject.cmp(&b.subject))
    });
    all
}

fn horizons() -> Horizons {
    let (clock, now) =
        (aging::clock(None, OwnAges::default()), lookout::take_reading(store::clock()));
    let earlier =
        lookout::get().into_iter().flat_map(|lookout| Vec::from_iter(lookout.get().readings()));
    let spans = earlier.map(|then| Span {
        seconds: (now.at - then.at) as f64 / 1e6,
        xids: now.next_xid.saturating_sub(then.next_xid),
        mxids: now.next_mxid.wrapping_sub(then.next_mxid).cast_signed().max(0) as u32,
    });
    Horizons {
        forced_mxid_age: clock.mxids.freeze_max_age,
        table_age: clock.xids.table_age(),
        members_used: aging::members_used(),
        holders: blockers::of_age(),
        spans: spans.collect(),
        backlogs: backlog::find(now),
    }
}

fn setup() -> Setup {
    let flaws = store::flaws();
    let launcher = flaws.is_empty().then(control::row);
    Setup { flaws, older_version: extension::older_version(), launcher, now: store::clock() }
}

fn jobs(is_older: bool) -> Vec<Finding> {
    const JOBS: &str = "
        SELECT run_id, started_at, finished_at, role, outcome, reason, name, every, patterns, command
        FROM vacuum_ext.job_history WHERE name IS DISTINCT FROM 'launcher'";
    // Until the update no job is recorded, which `recording` says.
    let read = || if is_older { Vec::new() } else { views::select::<Value>(JOBS, &()) };
    let jobs = store::jobs_are_readable().then(read);
    let failures: Vec<Value> = cron::select(include_str!("cron.sql"), &jobs);
    views::select(include_str!("jobs.sql"), &json!({ "jobs": jobs, "failures": failures }))
}
