//! The calling backend's way through a heap, which stands in for `heap_vacuum_rel`.

use super::options::Options;
use super::plan::Plan;
use super::report::Report;
use super::steps::horizon::second_look;
use super::steps::scan::{self, Scanned};
use super::steps::unread::Unread;
use super::steps::{choose, finish, freeze, indexes, reap};
use super::team::run::{Leader, Run};
use crate::pg::heap::VacuumHeap;
use crate::pg::index::Index;
use crate::pg::process::watch::Stop;
use model::policy::past::Past;

/// The caller has opened every ready index, has a snapshot, and acts as the table's owner.
/// Truncation is left to it, as `Report::truncation`.
pub fn vacuum(heap: &VacuumHeap, indexes: Vec<Index>, options: &Options, past: &Past) -> Report {
    let plan = Plan::new(heap, indexes, options, past);
    let unread = Unread::draw(&plan);
    let (totals, progress) = Run::lead(heap, &plan, |run| {
        run.with_team(plan.workers(), rounds);
        if run.totals.cleanup_postponed {
            run.with_team(0, indexes::lead_cleanup);
        }
    });
    let finished = finish::finish(heap, &plan, (&totals, unread), &progress);
    Report::new(&plan, &totals, finished)
}

/// A round ends when the dead set is full, or the scan is over.
fn rounds(leader: &mut Leader) -> Result<(), Stop> {
    loop {
        choose::lead_postponement(leader);
        let scanned = scan::lead(leader);
        let decision = choose::lead(leader, scanned);
        if let Some(proof) = indexes::lead_deletion(leader, &decision)? {
            reap::lead(leader, proof)?;
        }
        leader.end_round();
        if scanned != Scanned::UntilFull {
            second_look::lead(leader);
            indexes::lead_cleanup(leader)?;
            freeze::lead(leader);
            return Ok(());
        }
    }
}
