//! One process's part of a job: it does tasks in the database that it is connected to.

use super::record::Record;
use super::selection::Selection;
use super::task::{Due, Orders, Turn};
use super::{OWN, SAMPLE_PAGES};
use crate::inspect::advice::{Advice, Advisor};
use crate::jobs::history::journal::Journal;
use crate::jobs::history::state::{State, States};
use crate::jobs::messages::name_of;
use crate::pg::catalog::Target;
use crate::pg::heap::Heap;
use crate::pg::process::throttle::{Awaiting, nap};
use crate::pg::runtime::error::Error;
use crate::pg::runtime::settings;
use crate::pg::runtime::transaction::attempt;
use crate::pg::stats::{relstats, staleness};
use model::inspect::sample::Sampling;
use model::layout::xid::Xid;
use model::policy::staleness::Staleness;
use std::time::{Duration, Instant};

/// Once finding the work has taken this part of the budget, the other heaps get a glance.
const SURVEY_FRACTION: u32 = 4;
const GLANCE_PAGES: u32 = 10;
const FIRST_LOOK_PAGES: u32 = 16;
/// From this many modified pages for each of a sample's, the sample is a negligible cost.
const LEAST_PAGES_PER_SAMPLE: u32 = 50;
const FEEDBACK_POLL: Duration = Duration::from_millis(250);

pub struct Job {
    pub orders: Orders,
    pub record: Record,
    feedback_by: Option<Instant>,
}

impl Job {
    pub fn new(orders: Orders, journal: Journal) -> Self {
        Self { orders, record: Record::new(journal, Xid(orders.first_xid)), feedback_by: None }
    }

    pub fn is_late(&self) -> bool {
        self.orders.is_late()
    }

    /// A transaction for each heap, so that no snapshot is held for long.
    pub fn advise(&self, target: Target, states: &States, pages: u32) -> Option<Advice> {
        let past = |heap: &Heap| states.past(heap);
        let look = |pages| {
            let sampling = Sampling { pages: Some(pages), seed: None };
            let mut advisor = Advisor::new(&self.orders.request.options, sampling, &past);
            advisor.counts_changes = self.orders.analyzes != Some(false);
            advisor.advise(target)
        };
        // The whole sample is much of a medium table's vacuum, and only a "no" needs it.
        OWN.each(|| {
            let first = look(pages.min(FIRST_LOOK_PAGES))?;
            let modified = first.work.as_ref().map_or(0, |work| work.pages_to_scan);
            let is_enough = modified.min(pages) <= FIRST_LOOK_PAGES
                || (first.strategy.is_some() && modified < pages * LEAST_PAGES_PER_SAMPLE);
            if is_enough { Some(first) } else { look(pages) }
        })
    }

    pub(super) fn survey(&mut self, heaps: &[Target]) {
        let oids = || heaps.iter().map(|heap| heap.oid);
        let (states, visits) =
            OWN.each(|| (States::of(oids()), Vec::from_iter(oids().map(staleness::visits))));
        let Orders { request, started, .. } = self.orders;
        let hurry_at =
            request.options.deadline.map(|end| started + (end - started) / SURVEY_FRACTION);
        for (judged, &target) in heaps.iter().enumerate() {
            if self.is_late() {
                self.record.reply.unseen = heaps.len() - judged;
                break;
            }
            let hurries = hurry_at.is_some_and(|at| Instant::now() > at);
            let pages = if hurries { GLANCE_PAGES } else { SAMPLE_PAGES };
            let Some(advice) = self.advise(target, &states, pages) else { continue };
            let is_unfinished = states.get(target.oid).and_then(State::next_block).is_some();
            if advice.strategy.is_some()
                || is_unfinished
                || advice.horizon_holder.is_some()
                || advice.puts_off.is_some()
                || advice.changes.staleness != Staleness::Fresh
            {
                let (target, name) = (Target { resumes: true, ..target }, name_of(target.oid));
                let (turn, visits) = (Turn::First, visits[judged]);
                let due = Due { target, name, advice, turn, parts: 1, setbacks: 0, visits };
                self.record.reply.due.push(due);
            }
        }
    }

    /// A standby reports its horizon only at intervals, so rows that were deleted just before the
    /// job look held even if it is idle. This waits until it has been able to say otherwise.
    pub(super) fn await_feedback(&mut self, due: &Due) {
        let Orders { request, started, .. } = self.orders;
        let until = *self.feedback_by.get_or_insert_with(|| {
            let until = started + settings::feedback_interval() + Duration::from_secs(1);
            // Half of a short budget is kept for the work that the wait is for.
            request.time_left().map_or(until, |left| until.min(Instant::now() + left / 2))
        });
        let mut is_held = due.advice.is_held_by_feedback();
        while is_held && Instant::now() < until {
            nap(FEEDBACK_POLL, Awaiting::Neighbour);
            let advice = self.advise(due.target, &States::default(), SAMPLE_PAGES);
            is_held = advice.is_some_and(|advice| advice.is_held_by_feedback());
        }
    }

    pub(super) fn update_database_horizon(&mut self) {
        let wait = self.orders.request.options.lock_wait;
        match OWN.each(|| attempt(|| relstats::update_database_horizon(wait))) {
            Err(error) if error.is_about_a_lock() => {
                let message = format!("datfrozenxid is not brought up to date: {}", error.message);
                Error::new(error.code, message, "The next vacuum of any table does it.").warn();
            }
            Err(error) => error.raise(),
            Ok(()) => {}
        }
    }

    pub(super) fn select(&mut self, selection: &Selection) {
        let mut selected = OWN.each(|| selection.select(&|| self.is_late()));
        if let Some(selected) = &mut selected {
            let has_toast = self.orders.request.process_toast;
            selected.heaps.retain(|heap| has_toast || heap.oid == heap.right_on);
        }
        self.record.reply.selected = selected;
        self.record.reply.run_id = self.record.journal.begin();
    }
}
