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
mod unread;
mod worker;

pub use options::{Hints, Options};
pub use report::{Outcome, Report};
pub use truncate::{Truncation, empty_tail};

use crate::model::past::Past;
use crate::pg::heap::Heap;
use crate::pg::index::Index;
use plan::Plan;
use scan::Scanned;

/// The caller holds the vacuum's lock, has opened every ready index, has a snapshot, and acts as the table's owner.
/// Truncation is left to it, as `Report::truncation`.
pub fn vacuum(heap: &Heap, indexes: Vec<Index>, options: &Options, past: &Past) -> Report {
    let plan = Plan::new(heap, indexes, options, past);
    let (ledger, progress) = leader::lead(&plan, |leader| {
        loop {
            let scanned = scan::lead(leader);
            let decision = choose::lead(leader, scanned);
            if indexes::lead_deletion(leader, &decision)? {
                reap::lead(leader)?;
            }
            leader.end_round();
            if scanned != Scanned::UntilFull {
                return indexes::lead_cleanup(leader);
            }
        }
    });
    finish::finish(&plan, ledger, &progress)
}
