//! One table's turn: see whether it still needs anything, vacuum it, analyze it, and say what is left.
//! Its indexes are rebuilt in a turn of their own.

use super::task::{Context, Due, Finding};
use super::{OWN, rebuilds, survey};
use crate::engine::report::Report;
use crate::inspect::blockers::Purpose;
use crate::inspect::damage::Damage;
use crate::inspect::heaps;
use crate::jobs::analysis::{self, Undone};
use crate::jobs::heap;
use crate::jobs::history::bill::Bill;
use crate::jobs::history::state::States;
use crate::jobs::messages::skipped;
use crate::jobs::request::Request;
use crate::pg::catalog::Class;
use crate::pg::process::background::worker;
use crate::pg::process::lock::{self, Lock, Wait};
use crate::pg::process::usage::Usage;
use crate::pg::process::watch::{self, Stop};
use crate::pg::runtime::error::{Code, Error};
use crate::pg::runtime::memory::in_scratch_memory;
use crate::pg::runtime::text::sentence;
use crate::pg::runtime::transaction::attempt;
use crate::pg::sql::store;
use crate::pg::stats::{aging, counts};
use crate::pg::storage::buffer::pinned_blocks;
use crate::pg::storage::relation::Relation;
use model::outcome::Outcome;
use model::policy::memory::Memory;
use model::policy::staleness::NOTABLE_BUFFERS;
use model::policy::strategy::Strategy;
use model::schedule::outcome::{Need, Turned, Vacuumed};
use model::schedule::scheduler::Turn;
use std::time::Instant;

struct Table<'a> {
    context: &'a mut Context,
    due: Due,
    memory: Memory,
    turn: Turn,
}

fn looked(need: Need) -> Turned {
    Turned { outcome: None, need }
}

/// A cancel or a timeout is recorded and raised again.
pub fn take(context: &mut Context, due: Due, turn: Turn, memory: Option<Box<Memory>>) {
    let memory = memory.map(|memory| memory.imported(store::origin())).unwrap_or_default();
    let mut table = Table { context, due, memory, turn };
    let turned = table.take_turn();
    let turned = table.look_at_indexes(turned);
    let Table { due, memory, .. } = table;
    let goes_on = turned.need != Need::Nothing || due.has_twin;
    if goes_on {
        // Another process may have the next turn, and its records must come after these.
        context.journal.write();
        context.hand_on(due.target.oid, &memory);
    }
    context.reply.turned = Some((turned, goes_on.then(|| due.into())));
}

impl Table<'_> {
    fn take_turn(&mut self) -> Turned {
        let (target, Turn { need, is_first, .. }) = (self.due.target, self.turn);
        if self.context.orders.is_late() {
            return looked(need);
        }
        if need == Need::Rebuild {
            return self.rebuild();
        }
        if !is_first && OWN.each(|| self.is_still_obstructed()) {
            return self.stay(need);
        }
        // Hours may have passed, and somebody else may have done the work.
        let Finding { is_due, was_seen, ref hold, visits, .. } = self.due.finding;
        let is_plain = is_first && is_due && was_seen && hold.is_none();
        if !is_plain || visits != in_scratch_memory(|| counts::visits(target.oid)) {
            let mut states = OWN.each(|| States::of([target.oid]));
            states.offer(target.oid, std::mem::take(&mut self.memory));
            self.memory = states.take(target.oid);
            if self.due.is_parent {
                return self.analyze_parent();
            }
            let judged =
                survey::judge(self.context, target, &mut self.memory, survey::SAMPLE_PAGES);
            let Some((advice, finding)) = judged else { return looked(Need::Nothing) };
            self.due.overdue = Some(finding.age).filter(|age| age.is_held || age.can_advance);
            (self.due.finding, self.due.reason) = (finding, advice.reason);
            self.due.obey_summons();
        }
        if self.due.finding.is_due {
            return self.vacuum();
        }
        let analyzes = (is_first || need == Need::Release) && self.wants_analysis(false);
        let undone = analyzes.then(|| self.analyze_alone()).flatten();
        let hold = self.due.finding.hold.as_ref().map(|hold| Need::Horizon(hold.0));
        undone.unwrap_or_else(|| self.stay(hold.unwrap_or(Need::Nothing)))
    }

    /// A look that neither waits nor reads a page.
    fn is_still_obstructed(&self) -> bool {
        let Due { target, pin, ref finding, .. } = self.due;
        let is_pinned = |(oid, block)| {
            Relation::open(oid, Lock::Inspect, Wait::No)
                .is_ok_and(|it| pinned_blocks(&it).contains(&block))
        };
        let is_locked = |class: Class| {
            let is_replaced = self.context.orders.request.replaces_autovacuum
                && lock::autovacuum_at(&class).is_some();
            lock::would_block_vacuum(&class) && !is_replaced
        };
        match (self.turn.need, &finding.hold) {
            (Need::Release, _) => {
                Class::find(target.oid).is_some_and(is_locked) || pin.is_some_and(is_pinned)
            }
            (Need::Horizon(_), Some((_, horizon, _))) => {
                (heaps::open(target, Wait::No).ok().flatten()).is_some_and(|heap| {
                    aging::clock(Some(&heap), Default::default()).xids.oldest == *horizon
                })
            }
            _ => false,
        }
    }

    /// The turn can do nothing.
    fn stay(&mut self, need: Need) -> Turned {
        if !(self.turn.tells && matches!(need, Need::Horizon(_))) {
            return looked(need);
        }
        self.record(&self.unstarted(Outcome::Blocked, self.due.reason.clone()));
        Turned { outcome: Some(Outcome::Blocked), need }
    }

    fn unstarted(&self, outcome: Outcome, reason: String) -> Report {
        let (relation, next_block) = (self.due.target.oid.to_u32(), self.memory.next_block());
        Report { relation, outcome, next_block, reason, ..Report::default() }
    }

    fn record(&mut self, report: &Report) {
        self.context.journal.add(self.due.target, report);
        let reply = &mut self.context.reply;
        reply.rows_removed += report.tuples_removed.max(report.lp_dead_freed);
        reply.pages_read += u64::from(report.pages_scanned) + report.index_pages_read;
        (self.due.reason, self.due.pin) = (report.reason.clone(), report.pin);
    }

    fn look_at_indexes(&mut self, turned: Turned) -> Turned {
        let is_through = !turned.need.is_left() && self.turn.need != Need::Rebuild;
        if !(is_through && rebuilds::are_due(self.context, &self.due)) {
            return turned;
        }
        self.due.reason = "The time budget ran out before its indexes were rebuilt.".into();
        Turned { need: Need::Rebuild, ..turned }
    }

    fn rebuild(&mut self) -> Turned {
        let Some(mut report) = rebuilds::of_waste(self.context, &self.due) else {
            return looked(Need::Nothing);
        };
        if let Some(error) = report.error.take() {
            return self.fail(report, error);
        }
        report.reason = sentence(&report.reason);
        self.record(&report);
        let need = match report.outcome {
            Outcome::Done => Need::Nothing,
            Outcome::Locked => Need::Release,
            _ => Need::NextJob,
        };
        Turned { outcome: Some(report.outcome), need }
    }

    fn vacuum_heap(&mut self, request: &Request) -> Result<Report, Error> {
        let Context { journal, reply, .. } = &mut *self.context;
        let result = heap::vacuum(self.due.target, request, journal, &mut self.memory);
        result.inspect(|report| reply.bill += Bill::of_vacuum(report))
    }

    fn vacuum(&mut self) -> Turned {
        let (target, orders, from) =
            (self.due.target, self.context.orders, self.memory.next_block());
        let is_table = target.oid == target.right_on;
        let (analyzes, mut request) = (is_table && self.wants_analysis(true), orders.request);
        request.options.deadline =
            self.turn.until.map(|until| orders.started + until).or(request.options.deadline);
        request.options.recounts = is_table && !analyzes;
        let most_stubs = self.due.summons.and_then(|summons| summons.most_stubs);
        if most_stubs.is_some_and(|most| self.due.finding.stubs >= most) {
            request.options.strategy = Some(Strategy::Complete);
        }
        // The dead rows stay until a vacuum gets through, and must not bring a rebuild at each try.
        let is_first_try = matches!(self.turn.need, Need::Turn | Need::Horizon(_));
        let rebuilt = is_first_try
            .then(|| rebuilds::before_vacuum(self.context, &self.due, request))
            .flatten();
        let mut report = match self.vacuum_heap(&request) {
            Ok(report) => report,
            // Another connection's temporary table.
            Err(refusal) if refusal.code == Code::ERRCODE_FEATURE_NOT_SUPPORTED => {
                let reason = "Only its own connection can vacuum it, or drop it.".into();
                self.due.hint = Some("End that connection, or have it run DISCARD TEMP.".into());
                self.unstarted(Outcome::Blocked, reason)
            }
            Err(refusal) => {
                skipped(refusal);
                return looked(Need::Nothing);
            }
        };
        rebuilt.inspect(|clause| report.remark(clause));
        if let Some(error) = report.error.take_if(|error| error.is_about_a_lock()) {
            report.reason = format!("It gave up waiting for a lock: {}.", error.message);
            report.outcome = Outcome::Locked;
            heap::name_holder(target, &mut report, OWN);
        }
        if let Some(error) = report.error.take() {
            let (report, error) = self.freeze_without_indexes(request, report, error);
            self.judge_age(&report);
            return self.fail(report, error);
        }
        self.judge_age(&report);
        let hold = self.due.finding.hold.as_ref().and_then(|(hold, _, clause)| {
            report.remark(clause);
            hold.after_vacuum(
                report.tuples_recently_dead,
                report.tuples_live,
                self.due.finding.age.is_held,
            )
        });
        let has_time = !orders.request.options.deadline.is_some_and(watch::has_passed);
        let mut turned = Vacuumed {
            outcome: report.outcome,
            has_begun: report.pages_scanned > 0 || has_time,
            has_resumed: report.has_resumed,
            // The scan ends early by a cautious estimate of the indexes, which often leaves time.
            can_go_on: has_time
                && (self.turn.until.is_some() || self.memory.next_block() > from.or(Some(0))),
            hold,
            has_handed_over: report.has_handed_over,
            is_short: report.is_untruncated || self.due.overdue.is_some(),
        }
        .turned();
        // An `ANALYZE` would put the true count of dead rows back.
        if report.outcome == Outcome::Done && analyzes && !report.has_handed_over {
            match self.analyze(&mut report) {
                Ok(Ok(())) => report.remark("it was analyzed"),
                Ok(Err(why)) => {
                    report.remark(&format!("it was left unanalyzed, because {why}"));
                    turned.need = why.need();
                }
                Err(error) => return self.fail(report, error),
            }
        }
        self.record(&report);
        turned
    }

    /// A job is judged by the ages that it leaves, and a run that is held back may still have made
    /// the table younger.
    fn judge_age(&mut self, report: &Report) {
        let (target, before) = (self.due.target, self.due.finding.age);
        let now = || {
            Some(aging::clock(None, aging::own_ages(target)).age(Class::find(target.oid)?.frozen))
        };
        self.due.overdue = before.is_old.then(|| in_scratch_memory(now)).flatten().filter(|now| {
            let is_as_old = before.can_advance && now.can_advance && !report.relfrozenxid_advanced;
            now.share >= 1.0 || before.is_held || is_as_old
        });
    }

    /// Freezing needs no index, and wraparound does not wait for a `REINDEX`.
    fn freeze_without_indexes(
        &mut self,
        mut request: Request,
        began: Report,
        error: Error,
    ) -> (Report, Error) {
        let target = self.due.target;
        if self.due.finding.age.share < 1.0
            || !matches!(Damage::behind(&error, target), Some(Damage::Index(_)))
        {
            return (began, error);
        }
        request.options.strategy = Some(Strategy::HeapOnly);
        let frozen = self.vacuum_heap(&request);
        // The indexes are still owed their pass.
        self.context.journal.changing(target.oid, &mut self.memory, Memory::begin);
        match frozen.and_then(|mut report| report.error.take().map_or(Ok(report), Err)) {
            Ok(report) => (Report { started_at: began.started_at, ..report }, error),
            Err(second) if second.code == Code::ERRCODE_QUERY_CANCELED => (began, second),
            Err(second) => {
                let message =
                    format!("{} is not frozen either: {}", self.due.names.0, second.message);
                let hint = Damage::behind(&second, target).map(|damage| damage.remedy());
                Error { message, hint: hint.or(second.hint), ..second }.warn();
                (began, error)
            }
        }
    }

    fn fail(&mut self, report: Report, error: Error) -> Turned {
        let is_cancel = error.code == Code::ERRCODE_QUERY_CANCELED;
        if is_cancel && worker::is_in_the_way() {
            let reason = format!("It let go because {}.", worker::gave_way().message);
            self.record(&Report { outcome: Outcome::Yielded, reason, ..report });
            error.raise();
        }
        self.record(&report.failed(error.clone()));
        if is_cancel {
            error.raise();
        }
        let message =
            format!("vacuum_ext.maintain failed on {}: {}", self.due.names.0, error.message);
        let hint =
            Damage::behind(&error, self.due.target).map(|damage| damage.remedy()).or(error.hint);
        let see = "Mend what the column error of vacuum_ext.history names.";
        self.due.hint = hint.clone().or(Some(see.into()));
        self.context.reply.failure.insert(Error { message, hint, ..error }).clone().warn();
        Turned { outcome: Some(Outcome::Failed), need: Need::NextJob }
    }

    fn wants_analysis(&self, was_vacuumed: bool) -> bool {
        self.due.wants_analysis(self.context.orders.analyzes, was_vacuumed)
    }

    /// Nothing else ever analyzes a table for changes to its partitions or children.
    fn analyze_parent(&mut self) -> Turned {
        let (parent, earlier_rows) = (self.due.target.oid, self.memory.family_rows());
        let judge = || survey::judge_parent(parent, self.context.orders.analyzes, earlier_rows);
        let (is_due, rows) = match OWN.each(|| attempt(judge)) {
            Ok(Some(judged)) => judged,
            Ok(None) => return looked(Need::Nothing),
            Err(error) => return self.fail(self.unstarted(Outcome::Failed, String::new()), error),
        };
        let undone = is_due.then(|| self.analyze_alone()).flatten();
        if undone.is_none() && (is_due || earlier_rows.is_none()) {
            self.context.journal.changing(parent, &mut self.memory, |it| it.note_family_rows(rows));
        }
        undone.unwrap_or(looked(Need::Nothing))
    }

    /// History is about vacuums, so this is in it only if it could not be done, and then says so.
    fn analyze_alone(&mut self) -> Option<Turned> {
        let mut report = self.unstarted(Outcome::Done, String::new());
        let why = match self.analyze(&mut report) {
            Ok(result) => result.err()?,
            Err(error) => return Some(self.fail(report, error)),
        };
        report.reason = format!("It needs only ANALYZE, which is left undone because {why}.");
        report.outcome = match why {
            Undone::Locked(relation) => {
                heap::lock_holder(relation, Purpose::Vacuum, OWN).inspect(|it| report.remark(it));
                Outcome::Locked
            }
            Undone::Stopped(Stop::Deadline) => Outcome::NotReached,
            Undone::Stopped(stop) => stop.outcome(),
            Undone::NoXid => return Some(looked(why.need())),
        };
        self.record(&report);
        Some(Turned { outcome: Some(report.outcome), need: why.need() })
    }

    /// Adds its cost to `report`, and remembers a high one.
    fn analyze(&mut self, report: &mut Report) -> Result<Result<(), Undone>, Error> {
        let (oid, usage, started) = (self.due.target.oid, Usage::now(), Instant::now());
        if self.due.summons.is_some() {
            analysis::let_short_runs_pass(oid);
        }
        let analyze = || match heap::claim(oid) {
            true => analysis::analyze_here(oid, &self.context.orders.request),
            false => Err(Undone::Locked(oid)),
        };
        let result = OWN.each(|| attempt(analyze));
        let used = usage.elapsed();
        let analyzed = matches!(result, Ok(Ok(()))).into();
        self.context.reply.bill += Bill { analyzed, ..Bill::of_usage(used) };
        report.usage = report.usage.plus(used);
        report.elapsed_ms += started.elapsed().as_millis() as u64;
        let buffers = used.buffer_hits + used.buffer_reads;
        let filenode = || Some(Relation::open(oid, Lock::Inspect, Wait::No).ok()?.filenode());
        match result {
            Ok(Ok(())) if buffers >= NOTABLE_BUFFERS && !self.due.is_parent => {
                let file = OWN.each(filenode).map(store::file);
                let note = |it: &mut Memory| file.map(|file| it.note_analysis(file, buffers));
                self.context.journal.changing(oid, &mut self.memory, note);
                Ok(Ok(()))
            }
            Err(error) if error.is_about_a_lock() => Ok(Err(Undone::Locked(oid))),
            // Vacuuming is what ends that.
            Err(error) if error.code == Code::ERRCODE_PROGRAM_LIMIT_EXCEEDED => {
                Error { message: format!("a table is not analyzed: {}", error.message), ..error }
                    .warn();
                Ok(Err(Undone::NoXid))
            }
            result => result,
        }
    }
}
