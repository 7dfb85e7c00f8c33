//! What a vacuum would do for a heap even with no row to remove.

use crate::engine::plan::Plan;
use crate::engine::steps::truncate;
use crate::pg::heap::free_space;
use crate::pg::index::Backlog;
use crate::pg::storage::buffer::Ring;

/// With nobody watching, fewer pages are not worth an exclusive lock, which can cancel the queries
/// of a standby.
pub const LEAST_UNATTENDED_TRUNCATION: u32 = 16;

pub struct Chore {
    /// How many pages it concerns, at least.
    pub pages: u64,
    /// For the reason.
    pub clause: String,
}

/// `cleans_up` says whether the run would call the access methods' cleanup.
pub fn owed(plan: &Plan, cleans_up: bool) -> Vec<Chore> {
    let (heap, ring, mut chores) = (plan.heap, Ring::new(super::RING_KB), Vec::new());
    let mut owe = |pages: u64, clause: String| chores.push(Chore { pages, clause });
    if !plan.covers_table() {
        return chores;
    }
    if let Some(pages) = truncate::empty_tail(plan, &ring) {
        owe(pages.into(), "it ends in empty pages".into());
    }
    // A run that was cancelled leaves no word of itself, but `pg_class` is then behind.
    let is_behind =
        plan.reads.map.visible > heap.recorded_visible() || heap.recorded_size().pages > plan.pages;
    if plan.past.is_unfinished || is_behind {
        owe(1, "the last vacuum did not finish".into());
    }
    if free_space::hides_space(heap, &ring, &plan.doubtful_space) {
        owe(1, "the free space map hides some of its space".into());
    }
    for (index, size) in plan.indexes.iter().filter(|_| cleans_up) {
        let name = index.name();
        match index.backlog(plan.pages) {
            Some(Backlog::Pending(pages)) => {
                owe(pages, format!("its index {name} has {pages} pending pages"))
            }
            Some(Backlog::Unsummarized(pages)) => {
                owe(pages, format!("its index {name} has no summary of {pages} pages"));
            }
            Some(Backlog::DeletedPages) => {
                owe(
                    u64::from(size.pages).div_ceil(20),
                    format!("its index {name} has pages to make reusable"),
                );
            }
            None => {}
        }
    }
    if let pages @ 1.. = plan.past.index_pages_to_recycle
        && cleans_up
    {
        owe(pages.into(), format!("its indexes have {pages} pages to make reusable"));
    }
    chores
}
