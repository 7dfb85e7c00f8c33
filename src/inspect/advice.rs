//! What a run would do to a heap, and whether one is due. It never waits for a lock.

use super::blockers::{self, Blocker, Purpose};
use super::changes::{self, Changes};
use super::pressure::Sample;
use super::{bloat, heaps, upkeep};
use crate::engine::options::Options;
use crate::engine::plan::Plan;
use crate::engine::steps::choose;
use crate::pg::catalog::{self, Class, Target, security};
use crate::pg::heap::{Heap, visibility_map};
use crate::pg::process::lock::{self, Wait};
use crate::pg::process::proc_array;
use crate::pg::runtime::error::{Code, Error};
use crate::pg::runtime::memory::in_scratch_memory;
use crate::pg::runtime::text::sentence;
use crate::pg::runtime::transaction::attempt;
use crate::pg::stats::aging;
use crate::pg::{Oid, check_for_interrupts};
use model::inspect::sample::Sampling;
use model::layout::page::PAGE_SIZE;
use model::layout::xid::Xid;
use model::policy::aging::Age;
use model::policy::past::Past;
use model::policy::staleness::Staleness;
use model::policy::strategy::{self, Decision, IndexCleanup, Strategy};
use model::policy::worth::{self, Gain};
use serde::{Serialize, Serializer};
use std::cell::OnceCell;
use std::cmp::Reverse;

/// The columns of `vacuum_ext.advice`, which include those of `vacuum_ext.explanation`.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Advice {
    pub relation: u32,
    /// `None` if no vacuum is due.
    #[serde(serialize_with = "or_none")]
    pub strategy: Option<Strategy>,
    pub reason: String,
    /// `None` if the pages could not be read.
    #[serde(flatten)]
    pub work: Option<Work>,
    /// Who holds the table's lock, or else the horizon.
    pub blocked_by: Option<String>,
    pub parent: Option<u32>,
    pub urgency: f64,
    pub xid_age: u32,
    pub mxid_age: u32,
    pub needs_analyze: bool,

    // The rest has no column.
    pub age: Age,
    pub changes: Changes,
    /// The server's or the extension's own.
    pub is_catalog: bool,
    /// Who keeps many of its rows from being removed, or the table from becoming young.
    pub horizon_holder: Option<Holder>,
    /// The heap's file, if no run is due and one might have found something all the same.
    pub puts_off: Option<u32>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Holder {
    /// `None` if no view shows it.
    pub blocker: Option<Blocker>,
    /// Where it keeps the table's horizon.
    pub xid: u32,
}

impl Holder {
    pub fn name(&self) -> String {
        self.blocker.as_ref().map_or("this or a recent transaction".into(), Blocker::name)
    }

    /// For a reason. `kept` is what the holder keeps, as a clause of its own. It has no remedy, because
    /// reasons are stored, and outlast the process that they name.
    pub fn clause(&self, kept: &str) -> String {
        let name = self.name();
        match &self.blocker {
            Some(blocker) if blocker.is_feedback() => format!(
                "{name} has not reported a newer horizon{kept}, as it soon will unless a query there is old"
            ),
            Some(_) => {
                format!("{name} holds the horizon{kept}, and vacuum_ext.blockers() has the remedy")
            }
            None => format!("{name} holds the horizon{kept}"),
        }
    }
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct Work {
    pub aggressive: bool,
    pub workers: u32,
    pub pages_to_scan: u32,
    pub lp_dead_after_prune: u64,
    pub max_lp_dead_per_page: u32,
    pub lp_dead_capacity: u32,
    pub indexes_to_vacuum: Vec<u32>,
    pub indexes_to_skip: Vec<u32>,
    pub bytes: u64,
    pub removable_bytes: u64,
    pub removable_percent: f64,
}

fn or_none<S: Serializer>(strategy: &Option<Strategy>, to: S) -> Result<S::Ok, S::Error> {
    match strategy {
        Some(strategy) => strategy.serialize(to),
        None => to.serialize_str("none"),
    }
}

/// Finds what earlier runs on a heap have left.
pub type Recall<'a> = &'a dyn Fn(&Heap) -> Past;

/// Judges heaps as if a run had `options`. It needs an active snapshot, and looks the horizon's
/// holders up only once, so make a new one after a pause.
pub struct Advisor<'a> {
    options: &'a Options,
    sampling: Sampling,
    past: Recall<'a>,
    blockers: OnceCell<Vec<Blocker>>,
    /// Without this, no table needs `ANALYZE`.
    pub counts_changes: bool,
    /// Once every older transaction has ended, a tiny heap whose case is plain gets no figures.
    pub glances_after: Option<Xid>,
    /// Whether a reason goes on to say why the engine would choose that strategy.
    pub tells_grounds: bool,
}

impl<'a> Advisor<'a> {
    pub fn new(options: &'a Options, sampling: Sampling, past: Recall<'a>) -> Self {
        let blockers = OnceCell::new();
        Self {
            options,
            sampling,
            past,
            blockers,
            counts_changes: true,
            glances_after: None,
            tells_grounds: false,
        }
    }

    /// Every heap of the database that the caller may inspect, most urgent first.
    pub fn advise_all(&self) -> Vec<(Target, Advice)> {
        let heaps = heaps::of_database(|class| security::check_may_inspect(class).is_ok());
        let advise = |target: Target| Some((target, self.advise(target)?));
        let mut all: Vec<_> = heaps.into_iter().filter_map(advise).collect();
        // Urgency is never negative, so its bits sort as it does.
        all.sort_by_key(|(_, of)| {
            let is_held = of.horizon_holder.is_some();
            (Reverse(of.urgency.to_bits()), of.is_catalog, !is_held, Reverse(of.xid_age))
        });
        all
    }

    /// As `explain`, but a heap that cannot be read is due, with the error as the reason.
    /// `None` if it has been dropped, or is no longer the caller's to look at.
    pub fn advise(&self, target: Target) -> Option<Advice> {
        check_for_interrupts();
        match attempt(|| self.explain(target)) {
            Ok(advice) => advice.ok(),
            Err(error) if error.code == Code::ERRCODE_QUERY_CANCELED => error.raise(),
            Err(error) => in_scratch_memory(|| {
                let reason = format!("Its pages cannot be read: {}.", error.message);
                Some(self.unseen(target, &heaps::class(target).ok()?, reason))
            }),
        }
    }

    /// `Err` is a refusal: the heap is gone, is no heap, or is not the caller's.
    pub fn explain(&self, target: Target) -> Result<Advice, Error> {
        in_scratch_memory(|| {
            let heap = heaps::open(target, Wait::No)?;
            let options = Options { own_ages: aging::own_ages(target), ..*self.options };
            let past = heap.as_ref().map(self.past).unwrap_or_default();
            if let Some(advice) = heap.as_ref().and_then(|it| self.glance(target, it, &past)) {
                return Ok(advice);
            }
            let plan = heap.as_ref().and_then(|heap| Plan::preview(heap, &options, &past));
            let Some(plan) = plan else {
                let reason = "It is locked, so its pages cannot be judged.".into();
                let blocked_by = blockers::of_lock(target.oid, Purpose::Vacuum);
                return Ok(Advice {
                    blocked_by,
                    ..self.unseen(target, &heaps::class(target)?, reason)
                });
            };
            let mut advice = self.judge(target, &plan);
            if lock::would_block_vacuum(&plan.heap.class) {
                advice.blocked_by =
                    blockers::of_lock(target.oid, Purpose::Vacuum).or(advice.blocked_by);
            }
            Ok(advice)
        })
    }

    /// For a table whose pages are not ours to read, if it is so old that somebody must act: one of
    /// another access method, or another connection's temporary table.
    pub fn advise_unreadable(&self, target: Target) -> Option<Advice> {
        let class = Class::find(target.oid).filter(|class| class.check_is_heap().is_err())?;
        let mut advice = self.unseen(target, &class, "It is old.".into());
        if class.is_others_temp {
            let owner = proc_array::owner_of(class.schema);
            advice.blocked_by =
                owner.map(|pid| format!("backend {pid}, whose temporary table it is"));
        }
        let is_old =
            if class.is_others_temp { advice.age.share >= 1.0 } else { advice.age.can_advance };
        (class.frozen.xid.is_normal() && is_old).then_some(advice)
    }

    /// In doubt a run is due, and will find out.
    fn unseen(&self, target: Target, class: &Class, reason: String) -> Advice {
        let one_page = Gain { modified_pages: 1, improved_pages: 1, ..Gain::default() };
        let strategy = self.options.strategy.or(Some(Strategy::Complete));
        let age = aging::clock(None, aging::own_ages(target)).age(class.frozen);
        Advice { strategy, reason, ..outline(target, &age, &one_page) }
    }

    /// For a tiny heap, to open its indexes and read its pages would cost half as much as a vacuum.
    fn glance(&self, target: Target, heap: &Heap, past: &Past) -> Option<Advice> {
        let (after, pages, dead_rows) = (self.glances_after?, heap.pages(), heap.dead_rows());
        let is_asked_for = self.options.freeze || self.options.disable_page_skipping;
        // Such as most TOAST tables.
        let is_unused = pages == 0 && heap.class.rows < 0.0 && !is_asked_for;
        let is_due = worth::is_due_at_a_glance(pages, is_settled(heap).then_some(dead_rows));
        if !(is_unused || is_due) || *past != Past::default() || catalog::is_for_the_system(target)
        {
            return None;
        }
        let clock = aging::clock(Some(heap), aging::own_ages(target));
        let age = clock.age(heap.frozen_horizon());
        let pages_to_scan = pages - visibility_map::count(heap, 0..pages).visible;
        let may_be_held = Xid(clock.xids.oldest).precedes(after);
        if age.is_old || (is_due && (may_be_held || pages_to_scan == 0)) {
            return None;
        }
        let (modified_pages, bytes) = (pages_to_scan.into(), u64::from(pages) * PAGE_SIZE as u64);
        let gain = Gain { modified_pages, improved_pages: modified_pages, ..Gain::default() };
        Some(Advice {
            strategy: is_due.then_some(self.options.strategy.unwrap_or(Strategy::Complete)),
            work: Some(Work { pages_to_scan, bytes, ..Work::default() }),
            changes: self.changes(heap, past, dead_rows),
            ..outline(target, &age, &gain)
        })
    }

    fn changes(&self, heap: &Heap, past: &Past, dead_rows: u64) -> Changes {
        let count = || changes::of_heap(heap, past, dead_rows, self.sampling);
        self.counts_changes.then(count).unwrap_or_default()
    }

    fn judge(&self, target: Target, plan: &Plan) -> Advice {
        let (heap, cutoffs) = (plan.heap, plan.cutoffs);
        let sample = Sample::take(heap, cutoffs, plan.blocks.clone(), self.sampling);
        let (scan_counts, failsafe) = (&sample.scan_counts, aging::failsafe_is_due(&cutoffs));
        let decision = choose::decide(plan, scan_counts, (failsafe, false));
        let age = aging::clock(Some(heap), plan.options.own_ages).age(cutoffs.table);

        let mut chores = upkeep::owed(plan, decision.cleanup);
        let may_reap = !strategy::skips_indexes(plan.options.strategy, plan.index_cleanup);
        let may_have_work = sample.improved_pages > 0
            || sample.pages_read < scan_counts.pages
            || (may_reap && scan_counts.stubs > 0);
        let has_waited_enough = plan.has_waited_enough();
        if may_have_work && has_waited_enough {
            let clause = "it has been put off for a week".into();
            chores.push(upkeep::Chore { pages: 1, clause });
        }
        let upkeep_pages = chores.iter().map(|chore| chore.pages).sum();
        let is_catalog = catalog::is_for_the_system(target);
        // Whoever asks for a strategy gets it, however little there is to do.
        let is_settled = is_settled(heap)
            && plan.options.strategy.is_none()
            && plan.index_cleanup != IndexCleanup::On;
        let gain = Gain {
            upkeep_pages,
            can_wait: is_catalog && !has_waited_enough,
            settled_rows: is_settled.then(|| heap.recorded_size().rows as u64),
            ..gain(&sample, &decision)
        };

        let asked_to_freeze = self.options.freeze && cutoffs.table.precedes(cutoffs.freeze);
        let is_due = gain.is_worthwhile()
            || age.can_advance
            || asked_to_freeze
            || self.options.disable_page_skipping;
        let is_held = worth::is_worthwhile(sample.held_pages, gain.modified_pages) || age.is_held;
        let holder = is_held.then(|| self.holder(heap, plan));

        let work = work(plan, &sample, &decision, is_due);
        let mut troubles = Vec::from_iter(garbage_clause(&sample, &work));
        troubles.extend(chores.into_iter().map(|chore| chore.clause));
        if age.can_advance || age.is_held {
            troubles.insert(0, format!("it needs freezing, being {}", age_clause(&age)));
        }
        troubles.extend(holder.as_ref().map(|holder| {
            let kept = Some(scan_counts.recently_dead).filter(|&rows| rows > 0);
            let percent = sample.pages_filled_by(scan_counts.recently_dead)
                / f64::from(plan.pages.max(1))
                * 100.0;
            let kept = kept.map_or(String::new(), |n| {
                format!(", which keeps {n} deleted rows, {percent:.1}% of its size")
            });
            format!("it is held back: {}", holder.clause(&kept))
        }));
        troubles.extend(bloat::signs::clause(plan));
        let remedy = match is_due {
            true => {
                let search = choose::search_clause(plan, scan_counts, &decision);
                let grounds = self.tells_grounds.then(|| decision.reason.trim_end_matches('.'));
                [run_clause(&work, grounds)].into_iter().chain(search).collect()
            }
            false if troubles.is_empty() => vec!["no run is due".into()],
            false => vec!["a run would achieve too little, so none is due".into()],
        };
        if troubles.is_empty() {
            troubles.push("nothing is wrong with it".into());
        }
        let changes = self.changes(heap, plan.past, scan_counts.removed + sample.stubs_now);
        Advice {
            strategy: is_due.then_some(decision.strategy),
            reason: [troubles, remedy].map(|clauses| sentence(&clauses.join("; "))).join(" "),
            work: Some(work),
            is_catalog,
            blocked_by: holder.as_ref().map(Holder::name),
            needs_analyze: changes.staleness != Staleness::Fresh,
            changes,
            horizon_holder: holder,
            puts_off: (may_have_work && !is_due).then(|| heap.filenode()),
            ..outline(target, &age, &gain)
        }
    }

    fn holder(&self, heap: &Heap, plan: &Plan) -> Holder {
        let all = self.blockers.get_or_init(blockers::of_cleanup);
        let horizon = plan.cutoffs.oldest.xid;
        Holder { blocker: blockers::of_horizon(all, &heap.class, horizon).cloned(), xid: horizon.0 }
    }
}

/// Whether it has been vacuumed before.
fn is_settled(heap: &Heap) -> bool {
    heap.vacuums() > 0 || heap.recorded_visible() > 0
}

/// How near the table is to a forced autovacuum, and why.
pub fn age_clause(age: &Age) -> String {
    let members = age.is_by_multixacts.then(aging::scarce_members).flatten().map(|share| {
        format!(", which is lowered because multixact members are {:.0}% used", share * 100.0)
    });
    // With the members nearly gone the forced age is zero, and a share of it says nothing.
    let share = if age.share > 10.0 {
        "far past".into()
    } else {
        format!("at {:.0}% of", age.share * 100.0)
    };
    format!("{share} the forced age{}", members.unwrap_or_default())
}

fn garbage_clause(sample: &Sample, work: &Work) -> Option<String> {
    let counts = [(sample.scan_counts.removed, "dead rows"), (sample.stubs_now, "stubs")];
    let found =
        counts.iter().filter(|(count, _)| *count > 0).map(|(n, what)| format!("{n} {what}"));
    match (Vec::from_iter(found).join(" and "), sample.improved_pages) {
        (found, _) if !found.is_empty() => {
            Some(format!("it has {found}, {:.1}% of its size", work.removable_percent))
        }
        (_, 0) => None,
        (_, pages) => Some(format!("{pages} of its pages are yet to be marked all-visible")),
    }
}

fn run_clause(work: &Work, grounds: Option<&str>) -> String {
    let indexes = match (work.indexes_to_vacuum.len(), work.indexes_to_skip.len()) {
        (0, _) => String::new(),
        (_, 0) => " and vacuum every index".into(),
        (some, others) => format!(" and vacuum {some} of {} indexes", some + others),
    };
    let grounds = grounds.map(|grounds| format!(". {grounds}")).unwrap_or_default();
    format!("a run would read {} pages{indexes}{grounds}", work.pages_to_scan)
}

fn outline(target: Target, age: &Age, gain: &Gain) -> Advice {
    Advice {
        relation: target.oid.to_u32(),
        parent: target.parent.map(Oid::to_u32),
        urgency: worth::urgency(age, gain),
        xid_age: age.xids,
        mxid_age: age.mxids,
        age: *age,
        ..Advice::default()
    }
}

fn gain(sample: &Sample, decision: &Decision) -> Gain {
    let scan_counts = &sample.scan_counts;
    let treats_stubs = decision.strategy == Strategy::Complete || decision.indexes.contains(&true);
    let (stubs, stub_pages) =
        if treats_stubs { (sample.stubs_now, sample.waiting_pages) } else { (0, 0) };
    Gain {
        modified_pages: scan_counts.pages.into(),
        improved_pages: sample.improved_pages + stub_pages,
        dead_pages: sample.pages_filled_by(scan_counts.removed + stubs),
        dead_rows: scan_counts.removed,
        ..Gain::default()
    }
}

fn work(plan: &Plan, sample: &Sample, decision: &Decision, is_due: bool) -> Work {
    let scan_counts = &sample.scan_counts;
    let (mut to_vacuum, mut to_skip, mut index_pages) = (Vec::new(), Vec::new(), 0);
    for ((index, size), &wanted) in plan.indexes.iter().zip(&decision.indexes) {
        if is_due && wanted && scan_counts.stubs > 0 {
            to_vacuum.push(index.oid().to_u32());
            index_pages += u64::from(size.pages);
        } else {
            to_skip.push(index.oid().to_u32());
        }
    }
    to_vacuum.sort_unstable();
    to_skip.sort_unstable();
    // The workers start together, before the first step that is large enough for one.
    let recruits = is_due && plan.workers_for(index_pages.max(plan.reads.to_scan.into())) > 0;
    let dead_pages = sample.pages_filled_by(scan_counts.removed + sample.stubs_now);
    Work {
        bytes: u64::from(plan.pages) * PAGE_SIZE as u64,
        removable_bytes: (dead_pages * PAGE_SIZE as f64) as u64,
        removable_percent: (dead_pages / f64::from(plan.pages.max(1)) * 1e3).round() / 10.0,
        aggressive: plan.aggressive,
        workers: if recruits { plan.workers() } else { 0 },
        pages_to_scan: plan.reads.to_scan,
        lp_dead_after_prune: scan_counts.stubs,
        max_lp_dead_per_page: scan_counts.fullest_page,
        lp_dead_capacity: sample.capacity(plan.heap),
        indexes_to_vacuum: to_vacuum,
        indexes_to_skip: to_skip,
    }
}
