//! `vacuum` and `run`: one table, with its partitions and TOAST tables.

use super::analysis;
use super::arguments::Request;
use super::history::{Journal, States};
use super::one_heap::{self, Target};
use crate::engine::{Outcome, Report};
use crate::pg::Oid;
use crate::pg::call::Call;
use crate::pg::catalog::{Class, Kind};
use crate::pg::error::{Code, Error};
use crate::pg::relation::Wait;
use crate::pg::settings::Server;
use crate::pg::transaction::{self, Permit, Transactions};
use crate::pg::{citus, heap, security};

crate::sql_function!("vacuum_ext_vacuum", vacuum);
crate::sql_function!("vacuum_ext_run", run);

fn vacuum(call: &Call) {
    let permit = Permit::request("vacuum_ext.vacuum");
    let (request, mut rows) = (Request::parse(call), call.rows());
    for mut report in vacuum_table(call.relation(), &request, &permit, Transactions::Callers) {
        report.details = report.details.filter(|_| request.options.verbose);
        rows.push(&report);
    }
}

fn run(call: &Call) {
    let permit = permit_to_commit(call, "vacuum_ext.run");
    let request = Request::parse(call);
    let reports = vacuum_table(call.relation(), &request, &permit, Transactions::Procedure);
    // A procedure returns no rows, so say what a report would have shown.
    let mut undone = reports.iter().filter(|report| report.outcome != Outcome::Done);
    if let Some(first) = undone.next() {
        let name = name_of(first.relation.into());
        let others =
            Some(undone.count()).filter(|&n| n > 0).map(|n| format!(", nor {n} more heaps"));
        Error::new(
            Code::ERRCODE_WARNING,
            format!("vacuum_ext.run did not finish {name}{}", others.unwrap_or_default()),
            match first.next_block {
                Some(block @ 1..) if first.relation == call.relation().to_u32() => {
                    format!("Go on with first_block => {block}.")
                }
                _ => "Run it again, or use vacuum_ext.maintain, which goes on by itself.".into(),
            },
        )
        .detail(&first.reason)
        .notice();
    }
    if let Some(first) = reports.iter().find(|report| report.is_untruncated) {
        let message = format!("vacuum_ext.run did not truncate {}", name_of(first.relation.into()));
        let hint = "Run it again when the table is idle. vacuum_ext.maintain does so by itself.";
        Error::new(Code::ERRCODE_WARNING, message, hint).detail(&first.reason).notice();
    }
}

pub fn name_of(relation: Oid) -> String {
    let class = transaction::in_scratch_memory(|| Class::find(relation));
    class.map_or("a table".into(), |class| class.name)
}

pub fn permit_to_commit(call: &Call, procedure: &str) -> Permit {
    let permit = Permit::request(procedure);
    if !call.may_commit() {
        Error::new(
            Code::ERRCODE_ACTIVE_SQL_TRANSACTION,
            format!("{procedure} cannot run where a procedure may not commit"),
            "CALL it as a statement of its own, or from a DO block. In a function, use vacuum_ext.vacuum.",
        )
        .raise();
    }
    permit
}

pub fn vacuum_table(
    root: Oid,
    request: &Request,
    permit: &Permit,
    transactions: Transactions,
) -> Vec<Report> {
    let members = members(root, request, transactions);
    transactions.enter(permit, || {
        let mut journal = Journal::new(transactions);
        let done =
            vacuum_members(&members, request, transactions, &mut journal, |target, refusal| {
                if target.oid == root { refusal.raise() } else { skipped(refusal) }
            });
        transactions.each(|| heap::update_database_horizon(Wait::Yes));
        journal.write();
        done
    })
}

/// Vacuums and, if asked, analyzes `members`, with their TOAST tables. Call it inside
/// `Transactions::enter`.
pub fn vacuum_members(
    members: &[Class],
    request: &Request,
    transactions: Transactions,
    journal: &mut Journal,
    refused: impl Fn(Target, Error),
) -> Vec<Report> {
    let tables = || members.iter().filter(|member| member.kind != Kind::Partitioned);
    let heaps = tables().flat_map(|table| [Some(table.oid), table.toast]).flatten();
    let mut states = transactions.each(|| States::of(heaps));
    let (mut done, mut to_truncate) = (Vec::<Report>::new(), Vec::new());
    for table in tables() {
        let parent = transaction::in_scratch_memory(|| table.partition_of());
        let mut next = Some(Target::table(table.oid, parent));
        while let Some(target) = next.take() {
            let mut state = states.take(target.oid);
            match one_heap::vacuum(target, request, transactions, &mut state) {
                Ok(mut report) => {
                    one_heap::name_holder(target, &mut report, transactions);
                    if target.oid == table.oid {
                        mention_children(table, &mut report);
                    }
                    next = transaction::in_scratch_memory(|| toast_after(&report, request));
                    journal.keep(target.oid, state);
                    match report.truncation {
                        Some(_) => to_truncate.push((done.len(), target)),
                        None => journal.add(target, &report),
                    }
                    done.push(report);
                }
                Err(refusal) => refused(target, refusal),
            }
        }
    }
    let gave_way = done.iter().any(|report| report.outcome == Outcome::Yielded);
    for member in members.iter().filter(|_| request.and_analyze && !gave_way) {
        analysis::analyze(member, request, transactions);
    }
    for (at, target) in to_truncate {
        transactions.each(|| one_heap::truncate(target, &request.options, &mut done[at]));
        one_heap::name_holder(target, &mut done[at], transactions);
        journal.add(target, &done[at]);
    }
    done
}

/// A table's rows may all be in its inheritance children, as a TimescaleDB hypertable's are.
fn mention_children(table: &Class, report: &mut Report) {
    if let count @ 1.. = transaction::in_scratch_memory(|| table.descendants().len()) {
        report.remark(&format!("its {count} inheritance children were left out"));
        Error::new(
            Code::ERRCODE_WARNING,
            format!("vacuum_ext left out the {count} inheritance children of {}", table.name),
            "vacuum_ext.maintain does them too, if its argument tables names their parent.",
        )
        .notice();
    }
}

/// A table that has been dropped meanwhile needs no word.
pub fn skipped(refusal: Error) {
    if refusal.code != Code::ERRCODE_UNDEFINED_TABLE {
        Error { message: format!("{}, so it is skipped", refusal.message), ..refusal }.warn();
    }
}

/// Whoever kept us from the table, or waits for it, would want its TOAST table too.
fn toast_after(report: &Report, request: &Request) -> Option<Target> {
    let is_free = matches!(report.outcome, Outcome::Done | Outcome::OutOfTime);
    let class = Class::find(report.relation.into())?;
    let wanted = is_free && request.process_toast && !request.has_block_range();
    class.toast.filter(|_| wanted).map(|toast| Target::toast(toast, class.oid))
}

/// The table and, if it is partitioned, its whole tree. Refuses what cannot be done at all.
fn members(root: Oid, request: &Request, transactions: Transactions) -> Vec<Class> {
    let class = Class::require(root);
    if class.kind != Kind::Partitioned || class.is_others_temp {
        class.check_is_heap().unwrap_or_else(|refusal| refusal.raise());
    }
    security::check_may_vacuum(&class).unwrap_or_else(|refusal| refusal.raise());
    citus::refuse_if_distributed(&class);
    if class.kind != Kind::Partitioned {
        return vec![class];
    }
    request.check_fits_partitioned(&class);
    let members: Vec<Class> = class.family().into_iter().filter_map(Class::find).collect();
    // ANALYZE keeps its locks, on each table and its indexes, until the transaction ends.
    let shares_locks = transactions == Transactions::Callers && request.and_analyze;
    if shares_locks && members.len() as u64 > Server::now().locks / 4 {
        Error::new(
            Code::ERRCODE_PROGRAM_LIMIT_EXCEEDED,
            format!("{} has too many partitions to analyze in one transaction", class.name),
            "Use CALL vacuum_ext.run, which takes a transaction for each.",
        )
        .raise();
    }
    members
}
