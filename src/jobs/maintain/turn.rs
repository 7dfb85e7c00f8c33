//! One task of a job. Most are a table's turn: judge it again, vacuum it, analyze it.

use super::damage::Damage;
use super::job::Job;
use super::record::Ending;
use super::task::{Due, Fate, Reply, Task, Turn};
use super::{OWN, SAMPLE_PAGES};
use crate::engine::report::{Outcome, Report};
use crate::inspect::advice::Advice;
use crate::inspect::blockers::Purpose;
use crate::inspect::changes;
use crate::jobs::analysis::{self, Undone};
use crate::jobs::history::state::{State, States};
use crate::jobs::messages::skipped;
use crate::jobs::one_heap;
use crate::jobs::request::Request;
use crate::pg::Oid;
use crate::pg::catalog::{Class, Target};
use crate::pg::process::lock;
use crate::pg::process::server::Server;
use crate::pg::process::watch::{self, Stop};
use crate::pg::runtime::error::{Code, Error};
use crate::pg::runtime::memory::in_scratch_memory;
use crate::pg::runtime::transaction::attempt;
use crate::pg::sql::store;
use crate::pg::stats::staleness;
use model::inspect::sample::Sampling;
use model::policy::staleness::Staleness;
use model::policy::strategy::Strategy;
use std::time::Instant;

/// After this many turns that a lock has ended, a table waits for the next job. Each has kept
/// somebody waiting, or has waited itself.
const MOST_SETBACKS: u32 = 4;

impl Job {
    /// A cancel is raised, and leaves what there is of the reply in `record`.
    pub fn perform(&mut self, task: &Task) -> Reply {
        match task {
            Task::Select(selection) => self.select(selection),
            Task::Survey(heaps) => self.survey(heaps),
            Task::Turn(due) => {
                let again = self.take_turn(due);
                // The next turn must find the state that this one has left, whoever takes it.
                if again.is_some() || has_children(due.target.oid) {
                    self.record.journal.write();
                }
                self.record.reply.due.extend(again);
            }
            Task::Parent(_) if self.is_late() => self.record.reply.unseen = 1,
            Task::Parent(parent) => {
                self.analyze_parent(*parent);
                self.record.journal.write();
            }
            Task::Close => self.update_database_horizon(),
        }
        std::mem::take(&mut self.record.reply)
    }

    /// Returns the table if it is to have another turn.
    fn take_turn(&mut self, due: &Due) -> Option<Due> {
        let Due { target, turn, .. } = *due;
        let is_recorded = !matches!(turn, Turn::First | Turn::AfterBlocked);
        match turn {
            _ if is_recorded && self.is_late() => return None,
            Turn::AfterBlocked | Turn::AfterVacuum => self.await_feedback(due),
            Turn::AfterLock if OWN.each(|| is_locked(target)) => return Some(due.clone()),
            Turn::First | Turn::AfterLock | Turn::AfterStop => {}
        }
        let (mut states, visits) =
            OWN.each(|| (States::of([target.oid]), staleness::visits(target.oid)));
        // Hours may have passed, and somebody else may have done the work.
        let is_plain = due.advice.strategy.is_some() && due.advice.horizon_holder.is_none();
        let is_still_due = due.is_light() && is_plain && visits == due.visits;
        let advice = match is_still_due || self.is_late() {
            true => due.advice.clone(),
            false => self.advise(target, &states, SAMPLE_PAGES)?,
        };
        let (state, due) = (states.take(target.oid), Due { advice, ..due.clone() });
        if due.advice.strategy.is_none() && state.next_block().is_none() {
            return self.pass_over(due, state);
        }
        if self.is_late() {
            if !is_recorded {
                let report = unstarted(target, &state, one_heap::TOO_LATE.into());
                self.record.add(target, &report, Ending::NotReached, Some(&due.advice));
            }
            return None;
        }
        self.vacuum(due, state)
    }

    fn pass_over(&mut self, due: Due, mut state: State) -> Option<Due> {
        let Due { target, turn, ref advice, .. } = due;
        if turn == Turn::First && self.wants_analysis(advice, false) {
            self.analyze_alone(target);
        }
        match (turn, &advice.horizon_holder) {
            (Turn::AfterVacuum, _) => return None,
            (Turn::First, Some(_)) => return Some(Due { turn: Turn::AfterBlocked, ..due }),
            (_, Some(_)) => {
                let report = unstarted(target, &state, advice.reason.clone());
                self.record.add(target, &report, Ending::Blocked, Some(advice));
            }
            // Somebody else has done what the last turn left.
            (Turn::AfterLock | Turn::AfterStop, None) => self.record.reply.fate = Some(Fate::Done),
            (Turn::First | Turn::AfterBlocked, None) => {}
        }
        advice.puts_off.inspect(|&filenode| state.put_off(filenode));
        self.record.journal.keep(target.oid, state);
        None
    }

    fn vacuum(&mut self, due: Due, mut state: State) -> Option<Due> {
        let Due { target, ref advice, .. } = due;
        let began =
            Report { started_at: Some(store::clock()), ..unstarted(target, &state, String::new()) };
        let analyzes = target.oid == target.right_on && self.wants_analysis(advice, true);
        let (mut request, mut is_claimed) = (self.orders.request, true);
        if due.parts > 1 {
            request.options.deadline =
                request.time_left().map(|left| Instant::now() + left / due.parts);
        }
        request.options.recounts = !analyzes && target.oid == target.right_on;
        let result = OWN.each_vacuum(|| {
            attempt(|| match claim(target) {
                true => one_heap::vacuum_here(target, &request, OWN, &mut state),
                false => {
                    is_claimed = false;
                    let reason = "Another maintain job is at work on it.".into();
                    Ok(Report::untouched(target.oid, Outcome::Locked, 0, reason))
                }
            })
        });
        if let Err(error) = &result
            && advice.age.share >= 1.0
            && let Some(Damage::Index(_)) = Damage::behind(error, target)
        {
            self.freeze_and_fail(&due, request, state, began, error.clone());
            return None;
        }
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
                self.record.fail(target, began, error, Some(advice));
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
                    self.record.fail(target, report, error, None);
                    return None;
                }
            }
        }
        self.record.add(target, &report, ending, Some(advice));

        let from = began.next_block.unwrap_or(0);
        let was_held = advice.is_held_by_feedback() && report.tuples_recently_dead > 0;
        let has_time =
            self.orders.request.options.deadline.is_some_and(|at| !watch::has_passed(at));
        let turn = match report.outcome {
            Outcome::Done if matches!(due.turn, Turn::AfterBlocked | Turn::AfterVacuum) => {
                return None;
            }
            Outcome::Done => (from > 0 || was_held).then_some(Turn::AfterVacuum)?,
            _ if !has_time => return None,
            Outcome::Locked | Outcome::Yielded => {
                (is_claimed && due.setbacks < MOST_SETBACKS).then_some(Turn::AfterLock)?
            }
            // The scan ends early by a cautious estimate of the indexes, which often leaves time.
            Outcome::OutOfTime => {
                (due.parts > 1 || report.next_block > Some(from)).then_some(Turn::AfterStop)?
            }
        };
        let setbacks = due.setbacks + u32::from(turn == Turn::AfterLock);
        Some(Due { turn, parts: 1, setbacks, ..due })
    }

    /// Freezing needs no index, and wraparound does not wait for a `REINDEX`.
    fn freeze_and_fail(
        &mut self,
        due: &Due,
        mut request: Request,
        mut state: State,
        began: Report,
        mut error: Error,
    ) {
        let Due { target, ref advice, .. } = *due;
        request.options.strategy = Some(Strategy::HeapOnly);
        let freeze = || {
            claim(target).then(|| one_heap::vacuum_here(target, &request, OWN, &mut state).ok())?
        };
        let frozen = OWN.each_vacuum(|| attempt(freeze)).unwrap_or_else(|second| {
            if second.code == Code::ERRCODE_QUERY_CANCELED {
                error = second;
            } else {
                let message = format!("{} is not frozen either: {}", due.name, second.message);
                let hint = Damage::behind(&second, target).map(|damage| damage.remedy());
                Error { message, hint: hint.or(second.hint), ..second }.warn();
            }
            None
        });
        // The indexes are still owed their pass.
        state.begin();
        self.record.journal.keep(target.oid, state);
        let report = frozen
            .map_or(began.clone(), |report| Report { started_at: began.started_at, ..report });
        self.record.reply.wal_bytes += report.usage.wal_bytes;
        let is_young = report.relfrozenxid_advanced && !advice.age.is_held;
        self.record.fail(target, report, error, Some(advice).filter(|_| !is_young));
    }

    /// With no count of its changes, a table that needed a vacuum may need anything.
    fn wants_analysis(&self, advice: &Advice, was_vacuumed: bool) -> bool {
        let is_in_doubt = self.orders.analyzes == Some(true) || !advice.changes.are_counted;
        self.orders.analyzes != Some(false)
            && (advice.changes.staleness != Staleness::Fresh || (was_vacuumed && is_in_doubt))
    }

    /// Nothing else ever analyzes a table for changes to its partitions or children.
    fn analyze_parent(&mut self, parent: Oid) {
        let (target, sampling) =
            (Target::table(parent, None), Sampling { pages: None, seed: None });
        let least =
            if self.orders.analyzes == Some(true) { Staleness::Changed } else { Staleness::Stale };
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
            Err(error) => self.record.fail(target, Report::default(), error, None),
        }
    }

    /// History is about vacuums, so this is in it only if it could not be done. True if it was.
    fn analyze_alone(&mut self, target: Target) -> bool {
        let mut report = Report { relation: target.oid.to_u32(), ..Report::default() };
        let why = match self.analyze(target) {
            Ok(Ok(())) => return true,
            Ok(Err(why)) => why,
            Err(error) => {
                self.record.fail(target, report, error, None);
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
            true => analysis::analyze_here(target.oid, &self.orders.request),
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

fn has_children(table: Oid) -> bool {
    in_scratch_memory(|| Class::find(table).is_some_and(|class| class.may_have_children))
}

/// A look that neither waits nor leaves a row in history.
fn is_locked(target: Target) -> bool {
    Class::find(target.oid).is_some_and(|class| lock::would_block_vacuum(&class))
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
