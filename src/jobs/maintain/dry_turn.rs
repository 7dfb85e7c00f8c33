//! What a table's turn would do. The survey has decided that, and this adds the words and the figures.

use super::survey::{self, SAMPLE_PAGES};
use super::task::{Context, Due, Prospect};
use crate::engine::options::Options;
use crate::inspect::advice::Advisor;
use crate::inspect::forecast;
use crate::jobs::history::state::States;
use crate::jobs::shrink::unattended::Choice;
use crate::pg::heap::Heap;
use crate::pg::runtime::error::Code;
use crate::pg::runtime::transaction::attempt;
use crate::pg::sql::store;
use model::inspect::forecast::Load;
use model::inspect::sample::Sampling;
use model::policy::memory::Memory;

const SAMPLING: Sampling = Sampling { pages: Some(SAMPLE_PAGES), seed: None };

pub fn take(context: &mut Context, due: &Due, kept: Option<Box<Memory>>) {
    let (heap, transactions) = (due.target.oid, context.journal.transactions);
    let mut states = transactions.each(|| States::of([heap]));
    kept.into_iter().for_each(|kept| states.offer(heap, kept.imported(store::origin())));
    let memory = states.take(heap);
    let foresee = || {
        if due.is_parent {
            of_parent(context, due, &memory)
        } else {
            of_heap(context, due, &memory)
        }
    };
    context.reply.prospect = transactions.each(foresee);
}

/// A table that cannot be read has a reason that says so, and no figures.
fn quietly<R>(body: impl FnOnce() -> Option<R>) -> Option<R> {
    attempt(body).unwrap_or_else(|error| {
        if error.code == Code::ERRCODE_QUERY_CANCELED { error.raise() } else { None }
    })
}

fn of_parent(context: &Context, due: &Due, memory: &Memory) -> Option<Prospect> {
    let judge =
        || survey::judge_parent(due.target.oid, context.orders.analyzes, memory.family_rows());
    quietly(judge).filter(|&(is_due, _)| is_due)?;
    let (vacuum, analysis) = (Some(Load::default()), forecast::of_analysis(due.target.oid, true));
    let reason = "Its statistics are behind its partitions or children.".into();
    Some(Prospect { action: "analyze".into(), vacuum, analysis, reason, ..Prospect::default() })
}

fn of_heap(context: &Context, due: &Due, memory: &Memory) -> Option<Prospect> {
    let (target, request, is_due) = (due.target, &context.orders.request, due.finding.is_due);
    let past = |heap: &Heap| memory.past(store::file(heap.filenode()));
    let advisor = Advisor::new(&request.options, SAMPLING, &past);
    let advice = advisor.advise(target).or_else(|| advisor.advise_unreadable(target))?;
    let analyzes =
        target.oid == target.right_on && due.wants_analysis(context.orders.analyzes, is_due);
    let rebuilds = request.reindex && due.finding.hold.is_none() && Choice::Wasteful.is_due(target);
    let freezes = advice.work.as_ref().is_some_and(|work| work.aggressive);
    let steps = [
        (is_due, if freezes { "freeze" } else { "vacuum" }),
        (analyzes, "analyze"),
        (rebuilds, "reindex"),
        (!is_due && due.finding.hold.is_some(), "wait"),
    ];
    let steps =
        Vec::from_iter(steps.into_iter().filter_map(|(is_taken, step)| is_taken.then_some(step)));

    let options = Options { first_block: memory.next_block().unwrap_or(0), ..request.options };
    let vacuum = match is_due {
        true => quietly(|| forecast::of_vacuum(target, &options, &past, SAMPLING)),
        false => Some(Load::default()),
    };
    let analysis =
        if analyzes { forecast::of_analysis(target.oid, false) } else { Load::default() };
    // The advice comes from another sample, and does not know of a run that is half done.
    let why = match (is_due, advice.strategy.is_some()) {
        (true, false) if memory.next_block().is_some() => "Its last run did not reach the end.",
        (true, false) => "It has only just become due.",
        (false, true) => "An old horizon keeps most of its dead rows.",
        _ => &advice.reason,
    };
    let sentences = [
        (is_due || due.finding.hold.is_some()).then_some(why),
        analyzes.then_some("Its statistics are out of date."),
        rebuilds.then_some("An index is mostly waste, and the figures leave its rebuild out."),
    ];
    (!steps.is_empty()).then(|| Prospect {
        action: steps.join(", "),
        removable_bytes: advice.work.as_ref().map(|work| work.removable_bytes),
        vacuum,
        analysis,
        reason: Vec::from_iter(sentences.into_iter().flatten()).join(" "),
        blocked_by: advice.blocked_by.clone(),
    })
}
