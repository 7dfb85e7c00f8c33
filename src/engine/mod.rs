//! Vacuums one heap. `README.md` beside this file argues why that is safe.

mod board;
mod btree;
pub mod choose;
mod dead_store;
mod finish;
mod free_space;
mod indexes;
mod leader;
mod ledger;
mod monitor;
mod options;
mod participant;
pub mod plan;
mod reap;
mod report;
mod scan;
mod settle;
mod truncate;
mod worker;

pub use options::{Hints, Options};
pub use report::{Outcome, Report};
pub use truncate::Truncation;

use crate::model::strategy::Memory;
use crate::pg::heap::Heap;
use plan::Plan;
use scan::Scanned;

/// The caller holds the vacuum's lock, has a snapshot, and acts as the table's owner.
/// Truncation is left to it, as `Report::truncation`.
pub fn vacuum(heap: &Heap, options: &Options, memory: Option<&Memory>) -> Report {
    let plan = Plan::new(heap, options);
    let (ledger, progress) = leader::lead(&plan, |leader| {
        loop {
            let scanned = scan::lead(leader);
            let decision = choose::lead(leader, memory, scanned);
            if indexes::lead_deletion(leader, &decision)? {
                reap::lead(leader)?;
            }
            leader.end_round();
            if scanned != Scanned::UntilFull {
                return indexes::lead_cleanup(leader);
            }
        }
    });
    finish::finish(&plan, ledger, &progress, memory)
}
