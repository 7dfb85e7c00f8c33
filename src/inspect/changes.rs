//! How much of a table has changed since it was analyzed.
//!
//! The server's count arrives late, and is lost in a crash or a failover. The pages do not forget:
//! a row is new to the statistics if its transaction is younger than the one that wrote them.

use super::heaps;
use crate::pg::catalog::{Class, Kind};
use crate::pg::heap::{Heap, visibility_map};
use crate::pg::process::lock::{Lock, Wait};
use crate::pg::runtime::memory::in_scratch_memory;
use crate::pg::sql::store;
use crate::pg::stats::staleness;
use crate::pg::storage::relation::Relation;
use crate::pg::{Oid, check_for_interrupts};
use model::inspect::sample::{Candidates, Sampling};
use model::layout::page::ItemState;
use model::layout::xid::Xid;
use model::policy::past::{LONGEST_WAIT_MICROS, Past};
use model::policy::staleness::{self as rules, Analysis, Staleness};
use serde::{Deserialize, Serialize};

/// Enough to see a change of a few percent. The server's count sees smaller ones.
const SAMPLE_PAGES: u32 = 30;

#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
pub struct Changes {
    pub staleness: Staleness,
    /// The server has counted them since the last `ANALYZE`.
    pub are_counted: bool,
}

/// `dead_rows` stand in for deletions if the server has lost its count.
pub fn of_heap(heap: &Heap, past: &Past, dead_rows: u64, sampling: Sampling) -> Changes {
    if !staleness::can_be_analyzed(heap) {
        return Changes { staleness: Staleness::Fresh, are_counted: true };
    }
    let (rows, (counted, are_counted)) =
        (heap.recorded_size().rows, staleness::counted_changes(heap));
    if rows < 0.0 && heap.pages() > 0 {
        return Changes { staleness: Staleness::Stale, are_counted };
    }
    let is_unchanged = match are_counted {
        true => visibility_map::count(heap, 0..heap.pages()).visible == heap.pages(),
        false => heap.pages() == 0,
    };
    let since = (!is_unchanged).then(|| staleness::analyzed_by(heap.oid(), false)).flatten();
    let seen = match (since, are_counted) {
        (None, true) => Seen::default(),
        (since, true) => look(heap, since, Pages::Modified, sampling),
        (since, false) => look(heap, since, Pages::All, sampling),
    };
    let changes = counted.max(seen.new_rows).max(if are_counted { 0 } else { dead_rows });
    let can_wait =
        are_counted && store::clock() - staleness::analyzed_at(heap) < LONGEST_WAIT_MICROS;
    let analysis =
        Analysis { sample_rows: staleness::sample_rows(), buffers: past.analysis_buffers };
    let least = if can_wait { analysis.least_changes(rows) } else { 0.0 };
    let staleness = staleness::rule(Some(heap)).judge(changes as f64, rows, least);
    // Rows that have been vacuumed away leave only their holes, which do not say since when.
    let least = if seen.has_holes && !are_counted { Staleness::Changed } else { Staleness::Fresh };
    Changes { staleness: staleness.max(least), are_counted }
}

/// For the statistics of a table together with its partitions or inheritance children. Also returns
/// the rows of them all, to be given as `earlier_rows` once they have been analyzed.
pub fn of_family(
    parent: &Class,
    earlier_rows: Option<u64>,
    sampling: Sampling,
) -> (Staleness, u64) {
    let (since, mut rows, mut new) = (staleness::analyzed_by(parent.oid, true), 0.0, 0);
    for member in parent.family() {
        check_for_interrupts();
        let (its_rows, its_new) = in_scratch_memory(|| of_member(member, since, sampling));
        (rows, new) = (rows + its_rows, new + its_new);
    }
    // Only a partitioned table's `reltuples` is that of the family.
    let recorded = if parent.kind == Kind::Partitioned { parent.rows.max(0.0) } else { rows };
    let before = earlier_rows.map_or(recorded, |rows| rows as f64);
    let staleness = match since {
        None if rows > 0.0 => Staleness::Stale,
        None => Staleness::Fresh,
        Some(_) => {
            staleness::rule(None).judge((new as f64).max((rows - before).abs()), before, 0.0)
        }
    };
    (staleness, rows as u64)
}

/// Its rows, and those of them that were written after `since`.
fn of_member(oid: Oid, since: Option<Xid>, sampling: Sampling) -> (f64, u64) {
    let Some(class) = Class::find(oid).filter(|class| class.kind != Kind::Partitioned) else {
        return (0.0, 0);
    };
    let relation = heaps::check_is_readable(&class).ok();
    let relation = relation.and_then(|()| Relation::open(oid, Lock::Inspect, Wait::No).ok());
    let Some(heap) = relation.and_then(|relation| Heap::new(relation).ok()) else {
        return (class.rows.max(0.0), 0);
    };
    let own_are_older = staleness::analyzed_by(oid, false)
        .zip(since)
        .is_some_and(|(own, since)| !since.precedes(own));
    let is_unchanged = own_are_older && staleness::counted_changes(&heap) == (0, true);
    let pages = if is_unchanged { Pages::Modified } else { Pages::All };
    let new = look(&heap, since, pages, sampling).new_rows;
    let size = heap.recorded_size();
    match size.pages > 0 && size.rows >= 0.0 {
        true => (size.rows / f64::from(size.pages) * f64::from(heap.pages()), new),
        false => (look(&heap, None, Pages::All, sampling).new_rows as f64, new),
    }
}

#[derive(Clone, Copy)]
enum Pages {
    Modified,
    All,
}

#[derive(Default)]
struct Seen {
    new_rows: u64,
    has_holes: bool,
}

fn look(heap: &Heap, since: Option<Xid>, pages: Pages, sampling: Sampling) -> Seen {
    let (mut candidates, mut seen, next) =
        (Candidates::default(), Seen::default(), staleness::next_xid());
    visibility_map::read(heap, 0..heap.pages(), |stretch| match pages {
        Pages::Modified => candidates.add(stretch),
        Pages::All => candidates.add_masked(stretch, stretch.present),
    });
    let most = sampling.pages.map_or(SAMPLE_PAGES, |pages| pages.min(SAMPLE_PAGES));
    let drawn = candidates.draw(Sampling { pages: Some(most), ..sampling });
    super::read_pages(heap, drawn, |mut pin, weight| {
        let page = pin.share();
        let written = rules::written_between(page.page(), since, next);
        seen.new_rows += u64::from(written) * u64::from(weight);
        seen.has_holes |= page.page().items().any(|(_, item)| item.state() == ItemState::Unused);
    });
    seen
}
