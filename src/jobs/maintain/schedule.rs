//! The order of a job: find the work, give each table its turn, and come back to some.

use super::job::Job;
use super::record::Record;
use super::selection::{Selected, Selection};
use super::turn::{Again, Turn};
use super::{OWN, SAMPLE_PAGES};
use crate::inspect::advice::Advice;
use crate::jobs::history::state::{State, States};
use crate::jobs::request::Request;
use crate::pg::Oid;
use crate::pg::catalog::Target;
use crate::pg::process::throttle::{Awaiting, nap};
use crate::pg::runtime::error::{Code, Error};
use crate::pg::runtime::settings;
use crate::pg::runtime::transaction::{Permit, attempt};
use crate::pg::stats::relstats;
use model::policy::staleness::Staleness;
use std::cmp::Reverse;
use std::time::{Duration, Instant};

/// Once finding the work has taken this share of the budget, the other heaps get a glance.
const SURVEY_SHARE: f64 = 0.25;
const GLANCE_PAGES: u32 = 10;
const FEEDBACK_POLL: Duration = Duration::from_millis(250);

/// Returns the errors of the tables that failed. `analyzes` is the argument `and_analyze`.
pub fn run(
    permit: &Permit,
    request: Request,
    analyzes: Option<bool>,
    selection: &Selection,
) -> Vec<Error> {
    OWN.enter(permit, || {
        let mut job = Job { request, analyzes, started: Instant::now(), record: Record::new() };
        job.run(selection);
        job.record.close()
    })
}

impl Job {
    fn run(&mut self, selection: &Selection) {
        let hurry_at = self.request.time_left().map(|budget| budget.mul_f64(1.0 - SURVEY_SHARE));
        let selected = OWN.each(|| selection.select(&|| self.is_late()));
        let Selected { heaps, parents } = selected.unwrap_or_else(|| {
            ran_out("before the patterns were matched");
            Selected::default()
        });
        let (due, mut later) = (self.survey(heaps, hurry_at), Vec::new());
        let (old, young): (Vec<_>, Vec<_>) = due.into_iter().partition(|(_, due)| due.age.is_old);
        later.extend(self.take_first_turns(old));
        // One large table can take every window, and must not keep the parents waiting for ever.
        if self.request.time_left().is_some() && !young.is_empty() {
            self.analyze_parents(&parents);
        }
        later.extend(self.take_first_turns(young));
        if let left @ 1.. = self.analyze_parents(&parents) {
            ran_out(&format!("before the statistics of {left} parent tables were looked at"));
        }
        let feedback_by = self.feedback_deadline();
        for (target, Again { advice, turn }) in later {
            self.await_feedback(target, &advice, feedback_by);
            self.take_turn(target, advice, turn);
        }
        self.update_database_horizon();
    }

    fn take_first_turns(&mut self, due: Vec<(Target, Advice)>) -> Vec<(Target, Again)> {
        let take = |(target, advice): (Target, Advice)| {
            let target = Target { resumes: true, ..target };
            Some((target, self.take_turn(target, advice, Turn::First)?))
        };
        due.into_iter().filter_map(take).collect()
    }

    /// Returns how many of them the time was too short for.
    fn analyze_parents(&mut self, parents: &[Oid]) -> usize {
        if self.analyzes == Some(false) || parents.is_empty() {
            return 0;
        }
        // A parent may have had a turn as a heap, and each turn must find the state of the last.
        self.record.journal.write();
        let mut left = parents.iter();
        while !self.is_late()
            && let Some(&parent) = left.next()
        {
            self.analyze_parent(parent);
        }
        self.record.journal.write();
        left.len()
    }

    /// The heaps that may need something, most urgent first.
    fn survey(&self, mut heaps: Vec<Target>, hurry_at: Option<Duration>) -> Vec<(Target, Advice)> {
        let states = OWN.each(States::all);
        heaps.retain(|heap| self.request.process_toast || heap.oid == heap.right_on);
        let mut found = Vec::new();
        for (judged, &target) in heaps.iter().enumerate() {
            if self.is_late() {
                ran_out(&format!("with {judged} of {} heaps looked at", heaps.len()));
                break;
            }
            let pages =
                if self.request.time_left() < hurry_at { GLANCE_PAGES } else { SAMPLE_PAGES };
            let Some(advice) = self.advise(target, &states, pages) else { continue };
            let is_unfinished = states.get(target.oid).and_then(State::next_block).is_some();
            if advice.strategy.is_some()
                || is_unfinished
                || advice.horizon_holder.is_some()
                || advice.puts_off.is_some()
                || advice.changes.staleness != Staleness::Fresh
            {
                found.push((target, advice));
            }
        }
        // Urgency is never negative, so its bits sort as it does.
        found.sort_by_key(|(_, advice)| Reverse((advice.urgency.to_bits(), advice.xid_age)));
        found
    }

    /// A standby reports its horizon only at intervals, so rows that were deleted just before the
    /// job look held even if it is idle. By this time it has been able to say otherwise.
    fn feedback_deadline(&self) -> Instant {
        let until = self.started + settings::feedback_interval() + Duration::from_secs(1);
        // Half of a short budget is kept for the work that the wait is for.
        self.request.time_left().map_or(until, |left| until.min(Instant::now() + left / 2))
    }

    fn await_feedback(&self, target: Target, advice: &Advice, until: Instant) {
        let mut is_held = advice.is_held_by_feedback();
        while is_held && Instant::now() < until {
            nap(FEEDBACK_POLL, Awaiting::Neighbour);
            let advice = self.advise(target, &States::default(), SAMPLE_PAGES);
            is_held = advice.is_some_and(|advice| advice.is_held_by_feedback());
        }
    }

    fn update_database_horizon(&mut self) {
        let wait = self.request.options.lock_wait;
        match OWN.each(|| attempt(|| relstats::update_database_horizon(wait))) {
            Err(error) if error.is_about_a_lock() => {
                let message = format!("datfrozenxid is not brought up to date: {}", error.message);
                Error::new(error.code, message, "The next vacuum of any table does it.").warn();
            }
            Err(error) => self.record.abandon(error),
            Ok(()) => {}
        }
    }
}

fn ran_out(when: &str) {
    let hint = "Give a longer time_budget, or fewer tables.";
    Error::new(Code::ERRCODE_WARNING, format!("time_budget ran out {when}"), hint).warn();
}
