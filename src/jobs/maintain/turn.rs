//! One table's turn in a job: judge it again, vacuum it, analyze it.

use super::job::Job;
use super::record::Ending;
use super::{OWN, SAMPLE_PAGES};
use crate::engine::report::{Outcome, Report};
use crate::inspect::advice::Advice;
use crate::inspect::blockers::Purpose;
use crate::inspect::changes;
use crate::jobs::analysis::{self, Undone};
use crate::jobs::history::state::{State, States};
use crate::jobs::messages::skipped;
use crate::jobs::one_heap;
use crate::pg::Oid;
use crate::pg::catalog::{Class, Target};
use crate::pg::process::server::Server;
use crate::pg::process::watch::Stop;
use crate::pg::runtime::error::{Code, Error};
use crate::pg::runtime::transaction::attempt;
use crate::pg::sql::store;
use model::inspect::sample::Sampling;
use model::policy::staleness::Staleness;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Turn {
    First,
    /// An old transaction kept the first from doing anything, and may have ended since.
    AfterBlocked,
    /// The first has left work: the blocks of earlier windows, or rows that a standby held.
    AfterVacuum,
}

/// A table to come back to at the end of the job.
pub struct Again {
    pub advice: Advice,
    pub turn: Turn,
}

impl Job {
    pub(super) fn take_turn(&mut self, target: Target, last: Advice, turn: Turn) -> Option<Again> {
        let mut states = OWN.each(|| States::of([target.oid]));
        // Hours may have passed, and somebody else may have done the work.
        let advice = match self.is_late() {
            true if turn == Turn::AfterVacuum => return None,
            true => last,
            false => self.advise(target, &states, SAMPLE_PAGES)?,
        };
        let state = states.take(target.oid);
        if advice.strategy.is_none() && state.next_block().is_none() {
            return self.pass_over(target, advice, state, turn);
        }
        if self.is_late() {
            let report = unstarted(target, &state, one_heap::TOO_LATE.into());
            self.record.add(target, &report, Ending::NotReached, Some(&advice));
            return None;
        }
        self.vacuum(target, advice, state).filter(|_| turn == Turn::First)
    }

    fn pass_over(
        &mut self,
        target: Target,
        advice: Advice,
        mut state: State,
        turn: Turn,
    ) -> Option<Again> {
        if turn == Turn::First && self.wants_analysis(&advice, false) {
            self.analyze_alone(target);
        }
        match (turn, &advice.horizon_holder) {
            (Turn::AfterVacuum, _) => return None,
            (Turn::First, Some(_)) => return Some(Again { advice, turn: Turn::AfterBlocked }),
            (Turn::AfterBlocked, Some(_)) => {
                let report = unstarted(target, &state, advice.reason.clone());
                self.record.add(target, &report, Ending::Blocked, Some(&advice));
            }
            (_, None) => {}
        }
        advice.puts_off.inspect(|&filenode| state.put_off(filenode));
        self.record.journal.keep(target.oid, state);
        None
    }

    fn vacuum(&mut self, target: Target, advice: Advice, mut state: State) -> Option<Again> {
        let began =
            Report { started_at: Some(store::clock()), ..unstarted(target, &state, String::new()) };
        let analyzes = target.oid == target.right_on && self.wants_analysis(&advice, true);
        let mut request = self.request;
        request.options.recounts = !analyzes && target.oid == target.right_on;
        let result = OWN.each_vacuum(|| {
            attempt(|| match claim(target) {
                true => one_heap::vacuum_here(target, &request, OWN, &mut state),
                false => {
                    let reason = "Another maintain job is at work on it.".into();
                    Ok(Report::untouched(target.oid, Outcome::Locked, 0, reason))
                }
            })
        });
        self.record.journal.keep(target.oid, state);
        let mut report = match result {
            Ok(Ok(report)) => report,
            Ok(Err(refusal)) => {
                skipped(refusal);
                return None;
            }
            Err(error) if error.is_about_a_lock() => {
                let reason = format!("It gave up waiting for a lock: {}.", error.message);
                Report { outcome: Outcome::Locked, reason, ..began.clone() }
            }
            Err(error) => {
                self.record.fail(target, began, error);
                return None;
            }
        };
        one_heap::name_holder(target, &mut report, OWN);
        if report.outcome == Outcome::Locked {
            report.next_block = None;
        }
        advice.horizon_holder.as_ref().inspect(|holder| report.remark(&holder.clause("")));
        let is_done = report.outcome == Outcome::Done;
        let mut ending = Ending::AsReported;
        if is_done && analyzes {
            match self.analyze(target) {
                Ok(Ok(())) => report.remark("it was analyzed"),
                Ok(Err(why)) => {
                    report.remark(&format!("it was left unanalyzed, because {why}"));
                    ending = Ending::Unanalyzed;
                }
                Err(error) => {
                    self.record.fail(target, report, error);
                    return None;
                }
            }
        }
        self.record.add(target, &report, ending, Some(&advice));

        let was_resumed = began.next_block.is_some_and(|block| block > 0);
        let was_held = advice.is_held_by_feedback() && report.tuples_recently_dead > 0;
        (is_done && (was_resumed || was_held)).then(|| {
            // The next turn must find the state that this one has left.
            self.record.journal.write();
            Again { advice, turn: Turn::AfterVacuum }
        })
    }

    /// With no count of its changes, a table that needed a vacuum may need anything.
    fn wants_analysis(&self, advice: &Advice, was_vacuumed: bool) -> bool {
        let is_in_doubt = self.analyzes == Some(true) || !advice.changes.are_counted;
        self.analyzes != Some(false)
            && (advice.changes.staleness != Staleness::Fresh || (was_vacuumed && is_in_doubt))
    }

    /// Nothing else ever analyzes a table for changes to its partitions or children.
    pub(super) fn analyze_parent(&mut self, parent: Oid) {
        let (target, sampling) =
            (Target::table(parent, None), Sampling { pages: None, seed: None });
        let least = if self.analyzes == Some(true) { Staleness::Changed } else { Staleness::Stale };
        let mut state = OWN.each(|| States::of([parent])).take(parent);
        let judge = || {
            let class = Class::find(parent)?;
            let (staleness, rows) = changes::of_family(&class, state.family_rows(), sampling);
            let is_due = staleness >= least;
            (!is_due || fits_lock_table(&class)).then_some((is_due, rows))
        };
        match OWN.each(|| attempt(judge)) {
            Ok(Some((is_due, rows))) => {
                let is_new = !is_due && state.family_rows().is_none();
                if is_new || (is_due && self.analyze_alone(target)) {
                    state.note_family_rows(rows);
                    self.record.journal.keep(parent, state);
                }
            }
            Ok(None) => {}
            Err(error) => self.record.fail(target, Report::default(), error),
        }
    }

    /// History is about vacuums, so this is in it only if it could not be done. True if it was.
    fn analyze_alone(&mut self, target: Target) -> bool {
        let mut report = Report { relation: target.oid.to_u32(), ..Report::default() };
        let why = match self.analyze(target) {
            Ok(Ok(())) => return true,
            Ok(Err(why)) => why,
            Err(error) => {
                self.record.fail(target, report, error);
                return false;
            }
        };
        report.reason = format!("It needs only ANALYZE, which is left undone because {why}.");
        report.outcome = match why {
            Undone::Locked(relation) => {
                let holder = one_heap::lock_holder(relation, Purpose::Vacuum, OWN);
                holder.inspect(|holder| report.remark(holder));
                Outcome::Locked
            }
            Undone::Stopped(stop) => stop.into(),
            Undone::NoXid => return false,
        };
        let is_unreached = why == Undone::Stopped(Stop::Deadline);
        let ending = if is_unreached { Ending::NotReached } else { Ending::AsReported };
        self.record.add(target, &report, ending, None);
        false
    }

    fn analyze(&self, target: Target) -> Result<Result<(), Undone>, Error> {
        let analyze = || match claim(target) {
            true => analysis::analyze_here(target.oid, &self.request),
            false => Err(Undone::Locked(target.oid)),
        };
        match OWN.each(|| attempt(analyze)) {
            Err(error) if error.is_about_a_lock() => Ok(Err(Undone::Locked(target.oid))),
            // Vacuuming is what ends that.
            Err(error) if error.code == Code::ERRCODE_PROGRAM_LIMIT_EXCEEDED => {
                let message = format!("a table is not analyzed: {}", error.message);
                Error { message, ..error }.warn();
                Ok(Err(Undone::NoXid))
            }
            result => result,
        }
    }
}

fn unstarted(target: Target, state: &State, reason: String) -> Report {
    let (relation, next_block) = (target.oid.to_u32(), state.next_block());
    Report { relation, next_block, reason, ..Report::default() }
}

/// A job that waited for another's lock would make it yield. A dropped heap is anybody's.
fn claim(target: Target) -> bool {
    Class::find(target.oid).is_none_or(|class| store::try_claim(&class))
}

/// `ANALYZE` locks a whole family at once, and a full lock table fails the application too.
fn fits_lock_table(parent: &Class) -> bool {
    let members = parent.family().len() as u64;
    let fits = members <= Server::now().locks / 2;
    if !fits {
        Error::new(
            Code::ERRCODE_PROGRAM_LIMIT_EXCEEDED,
            format!("{} is not analyzed, because that needs {members} locks", parent.name),
            "Raise max_locks_per_transaction.",
        )
        .warn();
    }
    fits
}
