//! One table, with its partitions and TOAST tables. Stands in for `vacuum` and `expand_vacuum_rel`.

use super::history::journal::Journal;
use super::history::state::States;
use super::messages::skipped;
use super::request::Request;
use super::{analysis, heap};
use crate::engine::report::Report;
use crate::pg::Oid;
use crate::pg::catalog::{self, Class, Kind, Target, citus, security};
use crate::pg::process::lock::Wait;
use crate::pg::process::server::Server;
use crate::pg::runtime::error::{Code, Error};
use crate::pg::runtime::memory::in_scratch_memory;
use crate::pg::runtime::transaction::{Permit, Transactions};
use crate::pg::stats::progress::Numbered;
use crate::pg::stats::relstats;
use model::outcome::Outcome;
use std::collections::HashMap;

const MANY_PARTITIONS: usize = 100;

pub fn vacuum_table(
    root: Oid,
    request: &Request,
    permit: &Permit,
    transactions: Transactions,
) -> Vec<Report> {
    let members = members(root, request, transactions);
    transactions.enter(permit, || {
        let mut journal = Journal::new(transactions);
        let run_id = (transactions == Transactions::Procedure).then(|| journal.begin(0));
        let _numbered = Numbered::new(run_id.flatten());
        let done =
            vacuum_members(&members, request, transactions, &mut journal, |target, refusal| {
                if target.oid == root { refusal.raise() } else { skipped(refusal) }
            });
        transactions.each(|| relstats::update_database_horizon(Wait::Yes));
        journal.write();
        done
    })
}

/// Vacuums and, if asked, analyzes `members`, with their TOAST tables. Call it inside
/// `Transactions::enter`.
fn vacuum_members(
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
    // One scan of the catalog is cheaper than a search for each of many partitions.
    let parents =
        (members.len() > MANY_PARTITIONS).then(|| transactions.each(catalog::inheritance));
    let parents = HashMap::<Oid, Oid>::from_iter(parents.into_iter().flatten());
    for table in tables() {
        let known = parents.get(&table.oid).copied();
        let parent = known.or_else(|| in_scratch_memory(|| table.partition_of()));
        let mut next = Some(Target::table(table.oid, parent));
        while let Some(target) = next.take() {
            match heap::vacuum(target, request, journal, &mut states.take(target.oid)) {
                Ok(ref report @ Report { error: Some(ref error), .. }) => {
                    journal.add(target, report);
                    journal.write();
                    error.clone().raise()
                }
                Ok(mut report) => {
                    if target.oid == table.oid {
                        mention_children(table, &mut report);
                        let toast = |_| in_scratch_memory(|| toast_after(&report, request));
                        next = table.toast.and_then(toast);
                    }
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
        transactions.each(|| heap::truncate(target, &request.options, &mut done[at]));
        heap::name_holder(target, &mut done[at], transactions);
        journal.add(target, &done[at]);
    }
    done
}

/// A table's rows may all be in its inheritance children, as a TimescaleDB hypertable's are.
fn mention_children(table: &Class, report: &mut Report) {
    if let count @ 1.. = in_scratch_memory(|| table.descendants().len()) {
        report.remark(&format!("its {count} inheritance children were left out"));
        Error::new(
            Code::ERRCODE_WARNING,
            format!("vacuum_ext left out the {count} inheritance children of {}", table.name),
            "vacuum_ext.maintain does them too, if its argument tables names their parent.",
        )
        .notice();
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
