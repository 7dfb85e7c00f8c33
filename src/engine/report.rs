//! The row that tells what a run did. Its fields are the columns of `vacuum_ext.report`.

use super::plan::Plan;
use super::steps::choose;
use super::steps::finish::Finished;
use super::steps::truncate::Truncation;
use super::team::step::STEP_NAMES;
use super::team::totals::{Effort, RunTotals, tenths};
use crate::pg::Oid;
use crate::pg::process::usage::Usage;
use crate::pg::process::watch::Stop;
use crate::pg::runtime::error::Error;
use crate::pg::sql::store;
use model::Block;
use model::outcome::Outcome;
use model::policy::budget;
use model::policy::memory::Learned;
use model::policy::strategy::{IndexCleanup, Strategy};
use serde::Serialize;
use std::collections::BTreeMap;
use std::num::NonZero;

/// An index is named in the reason if it took this share of a run that was long enough to matter.
const DOMINANT_SHARE: f64 = 0.5;
const NOTICEABLE_MS: f64 = 100.0;
const NOTICEABLE_PAGES: u64 = 100;

#[derive(Clone, Debug, Default, Serialize)]
pub struct Report {
    pub relation: u32,
    pub outcome: Outcome,
    pub strategy: Option<Strategy>,
    pub workers: u32,
    pub pages_scanned: u32,
    pub tuples_removed: u64,
    pub elapsed_ms: u64,
    pub parent: Option<u32>,
    pub next_block: Option<Block>,
    pub pages: u32,
    pub pages_skipped_visible: u32,
    pub pages_skipped_frozen: u32,
    pub pages_truncated: u32,
    pub tuples_frozen: u64,
    pub tuples_live: u64,
    pub tuples_recently_dead: u64,
    pub lp_dead_left: u64,
    pub index_rounds: u32,
    pub indexes_vacuumed: Vec<u32>,
    pub relfrozenxid_advanced: bool,
    #[serde(flatten)]
    pub usage: Usage,
    pub delay_ms: u64,
    pub reason: String,
    pub details: Option<Details>,
    pub lp_dead_freed: u64,
    pub index_pages_read: u64,

    /// For history, by the server's clock. `None` if no work began.
    #[serde(skip)]
    pub started_at: Option<i64>,
    /// Left to the caller, which knows when the exclusive lock does the least harm.
    #[serde(skip)]
    pub truncation: Option<Truncation>,
    /// An empty tail is still there, because its lock was not to be had in time.
    #[serde(skip)]
    pub is_untruncated: bool,
    /// The page of the heap or of an index whose pin has stopped it.
    #[serde(skip)]
    pub pin: Option<(Oid, Block)>,
    /// It went on from where an earlier job had stopped.
    #[serde(skip)]
    pub has_resumed: bool,
    /// No window is long enough for its indexes, so it has called for autovacuum.
    #[serde(skip)]
    pub has_handed_over: bool,
    /// With the outcome `failed`.
    #[serde(skip)]
    pub error: Option<Error>,
    #[serde(skip)]
    pub learned: Option<Learned>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Details {
    /// Why it chose its strategy.
    grounds: Option<String>,
    aggressive: bool,
    failsafe: bool,
    dead_set_bytes: usize,
    /// Heap pages that Scan left for Reap to prune.
    pages_postponed: u64,
    steps: BTreeMap<&'static str, StepDetails>,
    /// Slowest first.
    indexes: Vec<IndexDetails>,
}

#[derive(Clone, Debug, Serialize)]
struct StepDetails {
    #[serde(serialize_with = "tenths")]
    elapsed_ms: f64,
    #[serde(flatten)]
    total: Effort,
    /// The leader first.
    participants: Vec<Effort>,
}

#[derive(Clone, Debug, Serialize)]
struct IndexDetails {
    name: String,
    #[serde(serialize_with = "tenths")]
    elapsed_ms: f64,
    pages: u32,
    pages_read: u64,
    bulk_deletes: u32,
    searches: u32,
    failed_searches: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    gin_passes: Option<NonZero<u32>>,
    tuples_removed: u64,
    pages_deleted: u32,
}

impl Report {
    /// For a heap on which no work began.
    pub fn untouched(relation: Oid, outcome: Outcome, first_block: Block, reason: String) -> Self {
        let (relation, next_block) = (relation.to_u32(), Some(first_block));
        Self { relation, outcome, next_block, reason, ..Self::default() }
    }

    pub(in crate::engine) fn new(plan: &Plan, totals: &RunTotals, finished: Finished) -> Self {
        let (scan_counts, details) = (&totals.scan_counts, Details::new(plan, totals));
        let mut total = Effort::default();
        details.steps.values().for_each(|step| total.add(&step.total));
        let vacuumed = plan.indexes.iter().zip(&totals.indexes).filter(|(_, r)| r.bulk_deletes > 0);
        let mut indexes_vacuumed: Vec<_> =
            vacuumed.map(|((index, _), _)| index.oid().to_u32()).collect();
        indexes_vacuumed.sort_unstable();
        let decision = totals.decision.as_ref();
        let mut report = Self {
            relation: plan.heap.oid().to_u32(),
            outcome: totals.stop.map_or(Outcome::Done, Stop::outcome),
            strategy: decision.map(|decision| decision.strategy),
            workers: totals.workers,
            pages_scanned: scan_counts.pages + scan_counts.eager_pages,
            tuples_removed: scan_counts.removed,
            elapsed_ms: (plan.started.elapsed().as_secs_f64() * 1e3).round() as u64,
            next_block: Some(totals.done_to).filter(|&block| block < plan.blocks.end),
            pages: plan.pages,
            pages_skipped_visible: plan
                .reads
                .skipped_visible
                .saturating_sub(scan_counts.eager_pages),
            pages_skipped_frozen: plan.reads.skipped_frozen,
            tuples_frozen: scan_counts.frozen,
            tuples_live: scan_counts.live,
            tuples_recently_dead: scan_counts.recently_dead,
            lp_dead_left: totals.stubs_left(),
            lp_dead_freed: totals.reaped + scan_counts.freed,
            index_pages_read: details.steps.get("indexes").map_or(0, |step| step.total.pages),
            index_rounds: totals.index_rounds,
            indexes_vacuumed,
            relfrozenxid_advanced: finished.relfrozenxid_advanced,
            truncation: finished.truncation,
            has_handed_over: finished.has_handed_over,
            pin: match (totals.pinned_block, totals.pinned_leaf) {
                (_, Some((at, block))) => Some((plan.indexes[at].0.oid(), block)),
                (block, None) => block.map(|block| (plan.heap.oid(), block)),
            },
            usage: total.usage,
            delay_ms: total.delay_ms.round() as u64,
            reason: achievement(plan, totals),
            ..Self::default()
        };
        report.learned = Some(Learned {
            outcome: report.outcome,
            pages: plan.pages,
            next_block: report.next_block,
            scanned_to: totals.scanned_to,
            has_unpruned: scan_counts.postponed_horizon.is_some(),
            evidence: finished.evidence.map(store::widen_horizon),
            ends_pass: finished.ends_pass,
            stubs_left: report.lp_dead_left,
            last_run: finished.last_run,
            index_pages_to_recycle: finished.index_pages_to_recycle,
            searches: choose::remember_searches(plan, totals),
            settling: plan.settled.settling,
            index_costs: choose::remember_costs(plan, totals),
        });
        for clause in remarks(plan, totals, &details) {
            report.remark(&clause);
        }
        if report.has_handed_over {
            report.remark(
                "it has raised the count of dead rows, so that autovacuum does the indexes",
            );
        }
        report.details = Some(details);
        report
    }

    /// What is known of the work before the error stays.
    pub fn failed(self, error: Error) -> Self {
        let reason = "An error ended the work on it.".into();
        Self { outcome: Outcome::Failed, reason, error: Some(error), ..self }
    }

    /// For a run that did so little that its steps tell nothing, and would be most of its record.
    pub fn abridge(&mut self) {
        let pages = u64::from(self.pages_scanned) + self.index_pages_read;
        let is_slight = pages < NOTICEABLE_PAGES && (self.elapsed_ms as f64) < NOTICEABLE_MS;
        if let Some(details) = self.details.as_mut().filter(|_| is_slight) {
            (details.steps, details.indexes) = Default::default();
        }
    }

    pub fn refuse_truncation(&mut self) {
        self.is_untruncated = true;
        self.remark("it did not get the lock to truncate its empty tail");
    }

    /// Adds a clause to the reason, which stays one sentence.
    pub fn remark(&mut self, clause: &str) {
        self.reason = format!("{}; {clause}.", self.reason.trim_end_matches('.'));
    }
}

/// The start of the reason. The engine's own grounds are in the details.
fn achievement(plan: &Plan, totals: &RunTotals) -> String {
    let counts = &totals.scan_counts;
    let removed = match counts.removed.max(totals.reaped + counts.freed) {
        0 => "It removed no dead rows".into(),
        rows => format!("It removed {rows} dead rows"),
    };
    let decision = totals.decision.as_ref().filter(|it| it.strategy != Strategy::Complete);
    let is_asked = plan.options.strategy.is_some() || plan.index_cleanup == IndexCleanup::Off;
    let why = match decision.filter(|_| totals.stubs_left() > 0 || totals.failsafe) {
        None => return format!("{removed}."),
        Some(_) if totals.failsafe => "wraparound is near, and the failsafe leaves the indexes",
        Some(_) if is_asked => "that was asked for",
        Some(_) => "a pass over all indexes does not pay yet",
    };
    format!(
        "{removed}, and {} line pointers wait for a later run, because {why}.",
        totals.stubs_left()
    )
}

fn remarks(plan: &Plan, totals: &RunTotals, details: &Details) -> impl Iterator<Item = String> {
    let stop = totals.stop.map(|stop| match stop {
        Stop::Waiter(_) | Stop::Pin => format!("it let go because {stop}"),
        Stop::Deadline if totals.is_stalled() => format!(
            "one index pass, over {} pages, does not fit in the time budget, and a time_budget of \
             {} for this table should do",
            plan.index_pages(),
            as_interval(budget::for_one_round(totals.round_ms))
        ),
        Stop::Deadline => stop.to_string(),
    });
    let leaf = totals.pinned_leaf.map(|(at, block)| {
        format!("block {block} of index {} is pinned", plan.indexes[at].0.name())
    });
    let pin = totals.pinned_block.map(|block| format!("block {block} is pinned, so not frozen"));
    let standby = totals.slow_standby.map(|sender| {
        format!("it paused for standby {sender}, which was more than max_standby_lag behind")
    });
    let had_started = totals.decision.as_ref().is_some_and(|decision| decision.cleanup);
    let failsafe =
        (totals.failsafe && had_started).then(|| "the failsafe ended the index work".into());
    let held = (totals.scan_counts.recently_dead > 0).then(|| {
        let own = if plan.options.owns_transaction { "" } else {
            ", and under SELECT a writer in any database counts, which CALL vacuum_ext.run avoids"
        };
        format!(
            "{} deleted rows are kept for an older transaction, which vacuum_ext.blockers() names{own}",
            totals.scan_counts.recently_dead
        )
    });
    let run_ms = plan.started.elapsed().as_secs_f64() * 1e3;
    let slowest = details
        .indexes
        .first()
        .filter(|index| index.elapsed_ms >= NOTICEABLE_MS.max(run_ms * DOMINANT_SHARE));
    let slowest = slowest.map(|index| {
        format!("index {} took {:.0}% of the time", index.name, index.elapsed_ms / run_ms * 100.0)
    });
    let asked_for_workers = plan.options.workers.is_some_and(|workers| workers > 0);
    let serial = asked_for_workers.then(|| plan.serial_index()).flatten().map(|index| {
        format!("it had no workers, since index {} calls a parallel unsafe function", index.name())
    });
    let names = |is_named: fn(&IndexDetails) -> bool| {
        let named = details.indexes.iter().filter(|index| is_named(index));
        let mut names: Vec<_> = named.map(|index| index.name.as_str()).collect();
        names.sort_unstable();
        (!names.is_empty()).then(|| names.join(", "))
    };
    let searched = names(|index| index.searches > 0)
        .map(|names| format!("it found the entries in {names} by a search"));
    let fell_short = names(|index| index.failed_searches > 0)
        .map(|names| format!("it read all of {names} after a search fell short"));
    let eager = (totals.scan_counts.eager_pages > 0).then(|| {
        format!("it read {} all-visible pages to freeze them early", totals.scan_counts.eager_pages)
    });
    [stop, standby, leaf, pin, failsafe, held, searched, fell_short, eager, serial, slowest]
        .into_iter()
        .flatten()
}

fn as_interval(ms: f64) -> String {
    match (ms / 1e3).ceil() {
        seconds @ ..=180.0 => format!("'{seconds} s'"),
        seconds => format!("'{} min'", (seconds / 60.0).ceil()),
    }
}

impl Details {
    fn new(plan: &Plan, totals: &RunTotals) -> Self {
        let ran =
            STEP_NAMES.into_iter().zip(&totals.steps).filter(|(_, s)| !s.participants.is_empty());
        let steps = ran.map(|(name, step)| {
            let mut total = Effort::default();
            step.participants.iter().for_each(|effort| total.add(effort));
            let participants = step.participants.clone();
            (name, StepDetails { elapsed_ms: step.elapsed_ms, total, participants })
        });
        let mut indexes: Vec<_> = (plan.indexes.iter().zip(&totals.indexes))
            .map(|((index, size), result)| IndexDetails {
                name: index.name().into(),
                elapsed_ms: result.elapsed_ms,
                pages: size.pages,
                pages_read: result.pages_read,
                bulk_deletes: result.bulk_deletes,
                searches: result.searches,
                failed_searches: result.failed_searches,
                gin_passes: NonZero::new(result.gin_passes),
                tuples_removed: result.stats.map_or(0, |stats| stats.tuples_removed as u64),
                pages_deleted: result.stats.map_or(0, |stats| stats.pages_newly_deleted),
            })
            .collect();
        indexes.sort_by(|a, b| b.elapsed_ms.total_cmp(&a.elapsed_ms));
        Self {
            grounds: totals.decision.as_ref().map(|decision| decision.reason.clone()),
            aggressive: plan.aggressive,
            failsafe: totals.failsafe,
            dead_set_bytes: totals.dead_set_bytes,
            pages_postponed: totals.scan_counts.postponed_pages,
            steps: steps.collect(),
            indexes,
        }
    }
}
