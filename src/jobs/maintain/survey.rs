//! Finds the work in one database: lists its heaps, and judges each as `advise` does.

use super::task::{Context, Due, Finding, Orders};
use crate::inspect::advice::{Advice, Advisor};
use crate::inspect::changes;
use crate::inspect::selection::tables::Selection;
use crate::jobs::history::journal;
use crate::jobs::history::state::States;
use crate::jobs::shrink::unattended::Choice;
use crate::pg::Oid;
use crate::pg::catalog::{self, Class, Target};
use crate::pg::heap::Heap;
use crate::pg::process::server::Server;
use crate::pg::runtime::error::{Code, Error};
use crate::pg::runtime::memory::in_scratch_memory;
use crate::pg::sql::store;
use crate::pg::stats::counts;
use model::inspect::sample::Sampling;
use model::layout::xid::Xid;
use model::policy::memory::Memory;
use model::policy::staleness::Staleness;
use model::schedule::outcome::Hold;
use model::schedule::state::Claim;

/// As `advise` samples.
pub const SAMPLE_PAGES: u32 = 300;
const GLANCE_PAGES: u32 = 10;
const FIRST_LOOK_PAGES: u32 = 16;
/// From this many modified pages for each of a sample's, the sample is a negligible cost.
const LEAST_PAGES_PER_SAMPLE: u32 = 50;
/// A logical slot always holds the last few changes to the catalogs.
const SLIGHT_CATALOG_PAGES: u32 = 128;
const LIGHT_BYTES: u64 = 256 * 1024;

pub fn select(
    context: &mut Context,
    selection: &Selection,
    job_id: Option<i64>,
    next_heap: u32,
    known: &[Oid],
) {
    let orders = context.orders;
    let Some(mut selected) =
        context.journal.transactions.each(|| selection.select(next_heap, &|| orders.is_late()))
    else {
        return;
    };
    selected.heaps.retain(|heap| orders.request.process_toast || heap.oid == heap.right_on);
    for &oid in selected.parents.iter().filter(|_| orders.analyzes != Some(false)) {
        let target = Target::table(oid, None);
        let Some(names) = journal::names(target) else { continue };
        let claim = Claim { oid: oid.to_u32(), is_parent: true, ..Claim::default() };
        context.reply.found.push((claim, Due { target, names, is_parent: true, ..Due::default() }));
    }
    if context.journal.exports.is_some() {
        catalog::extension::warn_if_update_is_due();
    }
    let dropped = known.iter().filter(|&&heap| in_scratch_memory(|| Class::find(heap)).is_none());
    context.reply.selected =
        Some((selected, context.journal.begin(job_id.unwrap_or(0)), dropped.copied().collect()));
}

pub fn survey(context: &mut Context, heaps: Vec<(Target, Option<Memory>)>) {
    let (orders, budget, count) = (context.orders, context.orders.budget(), heaps.len());
    let mut states =
        context.journal.transactions.each(|| States::of(heaps.iter().map(|(heap, _)| heap.oid)));
    for (judged, (target, kept)) in heaps.into_iter().enumerate() {
        if orders.is_late() {
            context.reply.unseen = count - judged;
            break;
        }
        kept.into_iter().for_each(|kept| states.offer(target.oid, kept.imported(store::origin())));
        let pages =
            if budget.hurries(orders.started.elapsed()) { GLANCE_PAGES } else { SAMPLE_PAGES };
        let mut memory = states.take(target.oid);
        let Some((advice, finding)) = judge(context, target, &mut memory, pages) else { continue };
        if !memory.is_empty() {
            context.hand_on(target.oid, &memory);
        }
        let has_work = finding.is_due
            || finding.changes.staleness != Staleness::Fresh
            || (orders.request.reindex
                && finding.hold.is_none()
                && Choice::Wasteful.is_due(target));
        let Some(names) =
            (has_work || finding.hold.is_some()).then(|| journal::names(target)).flatten()
        else {
            continue;
        };
        let claim = Claim {
            oid: target.oid.to_u32(),
            is_shared: catalog::is_built_in(target.oid),
            urgency: advice.urgency,
            xid_age: advice.xid_age,
            is_past_forced_age: advice.age.share >= 1.0,
            pages_to_scan: advice.work.as_ref().map_or(0, |work| work.pages_to_scan),
            is_light: advice.work.is_some_and(|work| work.bytes <= LIGHT_BYTES),
            hold: finding.hold.as_ref().filter(|_| !has_work).map(|hold| hold.0),
            ..Claim::default()
        };
        let reason = claim.hold.map_or("The job did not get through it.".into(), |_| advice.reason);
        let overdue = Some(finding.age).filter(|age| age.is_held || age.can_advance);
        let due = Due { target, names, finding, reason, overdue, ..Due::default() };
        context.reply.found.push((claim, due));
    }
    // Another process may have their turns, and its records must come after these.
    if context.journal.has_states() {
        context.journal.write();
    }
}

/// In a transaction for each heap, so that no snapshot is held for long. `None` if it has gone.
pub fn judge(
    context: &mut Context,
    target: Target,
    memory: &mut Memory,
    pages: u32,
) -> Option<(Advice, Finding)> {
    let Orders { request, analyzes, first_xid, .. } = context.orders;
    let past = |heap: &Heap| memory.past(store::file(heap.filenode()));
    let look = |pages| {
        let mut advisor =
            Advisor::new(&request.options, Sampling { pages: Some(pages), seed: None }, &past);
        advisor.counts_changes = analyzes != Some(false);
        advisor.glances_after = Some(Xid(first_xid));
        advisor.advise(target).or_else(|| advisor.advise_unreadable(target))
    };
    // The whole sample is much of a medium table's vacuum, and only a "no" needs it.
    let (visits, advice) = context.journal.transactions.each(|| {
        let (visits, first) = (counts::visits(target.oid), look(pages.min(FIRST_LOOK_PAGES))?);
        let modified = first.work.as_ref().map_or(0, |work| work.pages_to_scan);
        let is_enough = modified.min(pages) <= FIRST_LOOK_PAGES
            || (first.strategy.is_some() && modified < pages * LEAST_PAGES_PER_SAMPLE);
        Some((visits, if is_enough { first } else { look(pages)? }))
    })?;
    if let Some(filenode) = advice.puts_off {
        let put_off = |memory: &mut Memory| memory.put_off(store::file(filenode), store::clock());
        context.journal.changing(target.oid, memory, put_off);
    }
    let hold = advice.horizon_holder.as_ref().map(|holder| {
        let blocker = holder.blocker.as_ref();
        let is_slight =
            advice.work.as_ref().is_some_and(|w| w.pages_to_scan < SLIGHT_CATALOG_PAGES)
                && advice.is_catalog;
        let is_older = blocker.is_some_and(|blocker| blocker.holds_before(Xid(first_xid)));
        let matters = advice.age.is_held || (is_older && !is_slight);
        (
            Hold { matters, is_feedback: blocker.is_some_and(|it| it.is_feedback()) },
            holder.xid,
            holder.clause(""),
        )
    });
    let is_due = advice.strategy.is_some() || memory.next_block().is_some();
    let Advice { changes, age, ref blocked_by, .. } = advice;
    let (was_seen, blocked_by) = (advice.work.is_some(), blocked_by.clone());
    let stubs = advice.work.as_ref().map_or(0, |work| work.lp_dead_after_prune);
    let passes_indexes =
        advice.work.as_ref().is_some_and(|work| !work.indexes_to_vacuum.is_empty());
    let finding =
        Finding { is_due, was_seen, changes, age, hold, blocked_by, stubs, passes_indexes, visits };
    Some((advice, finding))
}

/// Whether a parent is due for `ANALYZE`, and the rows of its family. `None` if it is to be passed by.
pub fn judge_parent(
    parent: Oid,
    asked: Option<bool>,
    earlier_rows: Option<u64>,
) -> Option<(bool, u64)> {
    let least = if asked == Some(true) { Staleness::Changed } else { Staleness::Stale };
    let class = Class::find(parent)?;
    let (staleness, rows) =
        changes::of_family(&class, earlier_rows, Sampling { pages: None, seed: None });
    (staleness < least || fits_lock_table(&class)).then_some((staleness >= least, rows))
}

/// `ANALYZE` locks a whole family at once, and a full lock table fails the application too.
fn fits_lock_table(parent: &Class) -> bool {
    let members = parent.family().len() as u64;
    let fits = members <= Server::now().locks / 2;
    if !fits {
        let message =
            format!("{} is not analyzed, because that needs {members} locks", parent.name);
        Error::new(
            Code::ERRCODE_PROGRAM_LIMIT_EXCEEDED,
            message,
            "Raise max_locks_per_transaction.",
        )
        .warn();
    }
    fits
}
