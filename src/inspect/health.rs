//! The checks behind `health()`. They read catalogs and shared memory, and no user's pages.

use super::blockers::{self, Blocker};
use crate::pg::catalog::extension;
use crate::pg::sql::store::{self, Flaw};
use crate::pg::sql::views;
use crate::pg::stats::aging;
use model::policy::aging::OwnAges;
use serde::Serialize;
use serde_json::Value;

/// What `health.sql` cannot find out by itself.
#[derive(Serialize)]
struct Facts {
    /// The server lowers it as multixact members run out.
    forced_mxid_age: u32,
    /// From this age a run is aggressive.
    table_age: u32,
    members_used: Option<f64>,
    holders: Vec<Blocker>,
    /// Null while the view cannot be read.
    jobs: Option<Vec<Value>>,
    flaws: Vec<Flaw>,
    older_version: Option<String>,
}

/// Rows of `vacuum_ext.finding`, worst first.
pub fn check() -> Vec<Value> {
    const JOBS: &str = "
        SELECT run_id, extract(epoch FROM clock_timestamp() - started_at) AS seconds_ago, outcome, reason
        FROM vacuum_ext.job_history WHERE name IS NULL ORDER BY run_id DESC LIMIT 100";
    let clock = aging::clock(None, OwnAges::default());
    let older_version = extension::older_version();
    // Until the update no job is recorded, which `recording` says.
    let jobs = || if older_version.is_some() { Vec::new() } else { views::select(JOBS, &()) };
    let facts = Facts {
        forced_mxid_age: clock.mxids.freeze_max_age,
        table_age: clock.xids.table_age(),
        members_used: aging::members_used(),
        holders: blockers::all(),
        jobs: store::jobs_are_readable().then(jobs),
        flaws: store::flaws(),
        older_version,
    };
    views::select(include_str!("health.sql"), &facts)
}
