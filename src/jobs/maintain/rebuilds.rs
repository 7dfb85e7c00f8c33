//! The part of a turn that `reindex` adds.

use super::task::{Context, Due};
use crate::engine::report::Report;
use crate::jobs::history::bill::Bill;
use crate::jobs::request::Request;
use crate::jobs::shrink::unattended::Choice;
use crate::pg::runtime::error::{Code, Error};
use model::policy::strategy::Strategy;
use model::schedule::launcher::heap::Reindex;
use std::time::Instant;

/// A job looks after whatever else it had to do, and the launcher when it says so.
pub fn are_due(context: &Context, due: &Due) -> bool {
    context.orders.request.reindex
        && due.summons.is_none_or(|summons| summons.reindex == Reindex::Look)
        && !due.is_parent
        && Choice::Wasteful.is_due(due.target)
}

/// As `Choice::rebuild`.
pub fn of_waste(context: &mut Context, due: &Due) -> Option<Report> {
    billed(context, Choice::Wasteful.rebuild(due.target, context.orders.request))
}

fn billed(context: &mut Context, report: Option<Report>) -> Option<Report> {
    let bill = |report: &Report| Bill { delay_ms: report.delay_ms, ..Bill::of_usage(report.usage) };
    report.inspect(|report| context.reply.bill += bill(report))
}

/// Returns a clause for the reason. However that ends, the vacuum follows, with half of the time.
pub fn before_vacuum(context: &mut Context, due: &Due, mut request: Request) -> Option<String> {
    let (finding, choice) = (&due.finding, Choice::Graphs);
    let passes = finding.passes_indexes || request.options.strategy == Some(Strategy::Complete);
    let can_wait = !finding.age.is_old && finding.hold.is_none();
    let is_due = request.reindex && passes && can_wait && choice.is_due(due.target);
    request.options.deadline = request.time_left().map(|left| Instant::now() + left / 2);
    let report = billed(context, is_due.then(|| choice.rebuild(due.target, request))?)?;
    match report.error {
        None => Some(format!("before that {}", report.reason)),
        Some(error) if error.code == Code::ERRCODE_QUERY_CANCELED => error.raise(),
        Some(error) => {
            let message = format!("an index of {} is not rebuilt: {}", due.names.0, error.message);
            context.reply.failure.insert(Error { message, ..error }).clone().warn();
            Some("a rebuild has failed, as the server's log says".into())
        }
    }
}
