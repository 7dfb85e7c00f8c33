//! Chooses how much index work is worth doing. Pure, so that `explain` and a run agree.

use super::past::{IndexNow, IndexReads, LastRun, Spread, is_dear};
use crate::layout::offsets::MAX_HEAP_ITEMS;
use crate::layout::page::{HEADER_SIZE, ITEM_SIZE, PAGE_SIZE};
use serde::Serialize;

/// Core's bypass: stubs on fewer than this share of the pages are not worth an index pass,
const BYPASS_PAGE_SHARE: f64 = 0.02;
/// unless they would fill 32 MB at 6 bytes each.
const BYPASS_STUBS: u64 = 32 * 1024 * 1024 / 6;
/// Fewer dead entries than a leaf holds cost a scan next to nothing, wherever they lie.
const HARMLESS_STUBS: u64 = 256;
/// An index pass that reads less than this part of the indexes is not worth bypassing.
const CHEAP_FRACTION: u64 = 10;
/// A dead entry is worth this many buffers of a pass over an index that is no B-tree,
const BUFFERS_PER_STUB: u64 = 4;
/// until the stubs are this share of the rows, or `DELETED_SHARE` if the pass is dear. Autovacuum
/// waits for a fifth.
const COSTLY_SHARE: f64 = 0.02;
/// Reap waits only while the fullest page is within this share of its capacity.
const CAPACITY_SHARE: f64 = 0.75;
/// Once fewer than this share of the stubs are new, rereading the old ones costs more than
/// waiting saves. Under steady churn this also bounds the runs between two Reaps.
const FRESH_SHARE: f64 = 0.125;
/// Nothing but a bulk delete removes a deleted row's entries, so tolerate only this share.
const DELETED_SHARE: f64 = 0.1;
/// Even an index whose columns do not change splits a page now and then.
const GROWTH_SHARE: f64 = 0.02;
/// Bottom-up deletion looks at no more than six heap pages to save a leaf. An index whose leaves
/// each point to many more grows in a leap when it is skipped, and is cheap to vacuum besides.
const HEAP_PAGES_PER_LEAF: u64 = 8;
/// Bottom-up deletion tells a heap page with old versions from one without only if it has more.
const UNNOTICED_VERSIONS: u64 = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Strategy {
    /// Every index, then Reap.
    Complete,
    /// Only the indexes under pressure. The stubs stay.
    Selective,
    HeapOnly,
}

/// The table's `vacuum_index_cleanup`, or `VACUUM`'s option of that name.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum IndexCleanup {
    #[default]
    Auto,
    On,
    Off,
}

#[derive(Clone, Debug, Default)]
pub struct Facts<'a> {
    pub requested: Option<Strategy>,
    pub index_cleanup: IndexCleanup,
    pub failsafe: bool,
    /// The dead set is full, or the run covers only part of the table.
    pub partial: bool,
    pub pages: u32,
    pub stubs: u64,
    pub stub_pages: u64,
    /// Pages on which nothing but stubs is left.
    pub stub_only_pages: u64,
    pub fullest_page: u32,
    pub capacity: u32,
    pub live_rows: u64,
    pub deletes: u64,
    /// `None` if the server does not count them.
    pub reads: Option<IndexReads>,
    pub indexes: &'a [IndexNow],
    pub last_run: Option<&'a LastRun>,
    /// The sum of their `Past::index_costs`.
    pub costly_buffers: u64,
    /// The stubs have been put off as long as they may be.
    pub has_waited_enough: bool,
    /// The scan has left pages for Reap to prune.
    pub has_postponed: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Decision {
    pub strategy: Strategy,
    /// For each of `Facts::indexes`, whether to bulk-delete.
    pub indexes: Vec<bool>,
    /// Whether the access methods' cleanup runs.
    pub cleanup: bool,
    pub reason: String,
}

/// How many stubs a page can carry before it holds fewer rows: half of the fillfactor's reserve
/// (updates need the other half), plus the space too small for another row.
pub fn lp_dead_capacity(row_bytes: u32, fillfactor: u32) -> u32 {
    let usable = (PAGE_SIZE - HEADER_SIZE) as u32;
    let reserve = PAGE_SIZE as u32 * (100 - fillfactor.clamp(10, 100)) / 100;
    let slot = row_bytes.clamp(24, usable).next_multiple_of(8) + ITEM_SIZE as u32;
    let rows = ((usable - reserve) / slot).max(1);
    let spare = usable.saturating_sub(rows * slot + reserve / 2);
    (spare / ITEM_SIZE as u32).min((MAX_HEAP_ITEMS as u32).saturating_sub(rows))
}

/// Whether the run will leave its indexes alone, whatever the scan finds.
pub fn skips_indexes(requested: Option<Strategy>, index_cleanup: IndexCleanup) -> bool {
    requested.map_or(index_cleanup == IndexCleanup::Off, |asked| asked == Strategy::HeapOnly)
}

pub fn choose(facts: &Facts) -> Decision {
    let Facts { stubs, stub_pages, pages, .. } = *facts;
    let found = format!("{stubs} stubs on {stub_pages} of {pages} pages");
    let none = |cleanup: bool, reason: String| Decision {
        strategy: Strategy::HeapOnly,
        indexes: vec![false; facts.indexes.len()],
        cleanup,
        reason,
    };
    let all = |reason: String| Decision {
        strategy: Strategy::Complete,
        indexes: vec![true; facts.indexes.len()],
        cleanup: true,
        reason,
    };
    if facts.failsafe {
        return none(false, format!("Wraparound is near, so the failsafe leaves {found}."));
    }
    match (facts.requested, facts.index_cleanup) {
        (Some(Strategy::Complete), _) => return all(format!("Complete was asked for: {found}.")),
        (Some(Strategy::HeapOnly), _) => {
            return none(false, format!("Heap only was asked for, which leaves {found}."));
        }
        (None, IndexCleanup::Off) => {
            return none(false, format!("Index cleanup is off, which leaves {found}."));
        }
        (None, IndexCleanup::On) => return all(format!("Index cleanup is on: {found}.")),
        _ => {}
    }
    if facts.indexes.is_empty() {
        return all("The table has no index, so line pointers are freed at once.".into());
    }
    if stubs == 0 {
        return all(format!("There are {found}, so the indexes need only their cleanup."));
    }
    let is_due = |&now: &IndexNow| is_pressed(now, facts) || would_split(now, facts);
    let chosen: Vec<bool> = facts.indexes.iter().map(is_due).collect();
    let (pressed, total) = (chosen.iter().filter(|&&chosen| chosen).count(), chosen.len());
    if facts.requested.is_none() {
        let few = stub_pages < fewest_stub_pages(pages);
        if facts.has_waited_enough {
            return all(format!("There are {found}, and they have been put off long enough."));
        }
        if facts.has_postponed {
            return all(format!("There are {found}, which are pruned and freed in one write."));
        }
        if few && stubs < BYPASS_STUBS && !facts.partial {
            if stubs > HARMLESS_STUBS && is_cheap_to_search(facts) {
                return all(format!(
                    "There are {found}, and a search finds their entries cheaply."
                ));
            }
            return match stubs > HARMLESS_STUBS && dies_in_runs(facts) {
                true => all(format!("There are {found}, and their index entries lie in runs.")),
                false => {
                    none(true, format!("{found} are under 2%: too few to pay for an index pass."))
                }
            };
        }
        if is_too_costly(facts) {
            let cost = facts.costly_buffers;
            return none(
                true,
                format!("{found} are too few to pay for {cost} buffers of indexes."),
            );
        }
        if let Some(why) = why_reap(facts) {
            return all(format!("There are {found}, and {why}."));
        }
        if pressed == total && !is_reap_in_vain(facts) {
            return all(format!("There are {found}, and every index is under pressure."));
        }
    }
    let reason = format!(
        "The fullest page has {} stubs and room for {}, so {found} stay; \
         {pressed} of {total} indexes are under pressure.",
        facts.fullest_page, facts.capacity
    );
    if pressed == 0 && facts.requested.is_none() {
        return none(true, reason);
    }
    Decision { strategy: Strategy::Selective, indexes: chosen, cleanup: true, reason }
}

/// Stubs on fewer pages than this may be bypassed.
pub fn fewest_stub_pages(pages: u32) -> u64 {
    (f64::from(pages) * BYPASS_PAGE_SHARE).ceil() as u64
}

/// Each scattered stub would take a search of its own, so most pages must have been purged whole.
fn is_cheap_to_search(facts: &Facts) -> bool {
    let to_read = |index: &IndexNow| index.pages_to_read(facts.stub_pages, facts.pages);
    let all: u64 = facts.indexes.iter().map(|index| u64::from(index.pages)).sum();
    facts.stub_only_pages * 2 >= facts.stub_pages
        && facts.indexes.iter().map(to_read).sum::<u64>() * CHEAP_FRACTION < all
}

/// A graph such as HNSW is read several times and mended, which costs far less for each dead entry
/// if there are many.
fn is_too_costly(facts: &Facts) -> bool {
    let share =
        if is_dear(facts.costly_buffers, facts.stubs) { DELETED_SHARE } else { COSTLY_SHARE };
    !facts.partial
        && facts.stubs * BUFFERS_PER_STUB < facts.costly_buffers
        && (facts.stubs as f64) < facts.live_rows as f64 * share
        && !dies_in_runs(facts)
        && facts.last_run.is_some_and(|last_run| why_queries_pay(facts, last_run).is_none())
}

fn dies_in_runs(facts: &Facts) -> bool {
    let spread = |&now: &IndexNow| facts.last_run?.spread(now);
    facts.indexes.iter().any(|index| spread(index) == Some(Spread::InRuns))
}

/// Whoever asks for `selective` gets exactly the indexes that have grown.
fn is_pressed(now: IndexNow, facts: &Facts) -> bool {
    facts.last_run.is_none_or(|last_run| match facts.requested {
        Some(_) => last_run.has_grown(now, 0.0),
        None => {
            !now.is_plain_btree
                || last_run.spread(now) != Some(Spread::Scattered)
                || last_run.has_grown(now, GROWTH_SHARE)
                || u64::from(now.pages) * HEAP_PAGES_PER_LEAF < facts.stub_pages
        }
    })
}

/// A full leaf tries the heap page that looks best, and splits if nothing there is dead. That
/// happens only if its room is so small that the old versions in it can go unnoticed on the other
/// heap pages. A split is for good, so such an index is vacuumed before its leaves fill.
fn would_split(now: IndexNow, facts: &Facts) -> bool {
    let leaves = u64::from(now.pages.max(1));
    let fill = u64::from(now.fillfactor.clamp(10, 100));
    let room = facts.live_rows / leaves * (100 - fill) / fill;
    let other_heap_pages = u64::from(facts.pages).div_ceil(leaves);
    // By the next run there may be twice the stubs. This bounds Poisson's tail from above.
    let mean = 2.0 * facts.stubs as f64 / leaves as f64;
    let overfull = || (1..=room + 1).fold(leaves as f64, |count, nth| count * mean / nth as f64);
    facts.requested.is_none() && room <= UNNOTICED_VERSIONS * other_heap_pages && overfull() >= 1.0
}

/// Whether stubs should stay although every index is vacuumed, some only lest they split. At a new
/// stub for each page, the next run has most pages to read again anyway.
fn is_reap_in_vain(facts: &Facts) -> bool {
    let fresh = facts.last_run.map_or(0, |last| facts.stubs.saturating_sub(last.stubs_left));
    fresh >= facts.pages.into() && !facts.indexes.iter().all(|&now| is_pressed(now, facts))
}

/// Why the stubs cannot wait, if they cannot.
fn why_reap(facts: &Facts) -> Option<String> {
    let Facts { stubs, fullest_page, capacity, stub_only_pages, .. } = *facts;
    if facts.partial {
        return Some("they are only part of the table's".into());
    }
    if f64::from(fullest_page) > f64::from(capacity) * CAPACITY_SHARE {
        return Some(format!("the fullest page has {fullest_page} against room for {capacity}"));
    }
    if stub_only_pages as f64 > facts.stub_pages as f64 * DELETED_SHARE {
        return Some(format!("{stub_only_pages} pages hold nothing else"));
    }
    let Some(last_run) = facts.last_run else {
        return Some("there is no earlier run to compare with".into());
    };
    let deleted = (facts.deletes.saturating_sub(last_run.deletes))
        .max(last_run.live_rows.saturating_sub(facts.live_rows));
    if deleted as f64 > stubs as f64 * DELETED_SHARE {
        return Some(format!("{deleted} deleted rows still have index entries"));
    }
    let fresh = stubs.saturating_sub(last_run.stubs_left);
    if (fresh as f64) < stubs as f64 * FRESH_SHARE {
        return Some(format!("only {fresh} are new since the last run, so waiting no longer pays"));
    }
    // Updates that hit rows at random do not stray six standard deviations from their mean.
    let mean = stubs as f64 / f64::from(facts.pages.max(1));
    if f64::from(fullest_page) > mean + 6.0 * (mean.sqrt() + 1.0) {
        return Some(format!("they lie together, up to {fullest_page} on a page"));
    }
    why_queries_pay(facts, last_run)
}

/// Entries are read without their rows by index-only scans, which pay for every page with a stub,
/// by bitmap scans, which visit it, and by scans that start among the dead.
fn why_queries_pay(facts: &Facts, last_run: &LastRun) -> Option<String> {
    let reads = facts.reads.filter(|_| facts.deletes >= last_run.deletes);
    match reads.and_then(|reads| last_run.unfetched(reads, facts.stubs, facts.live_rows)) {
        None => Some("no statistics say how the indexes are read".into()),
        Some(0) => (last_run.unfetched_for > 0)
            .then(|| "earlier queries have read index entries without fetching a row".into()),
        Some(count) => {
            Some(format!("queries have read {count} index entries without fetching a row"))
        }
    }
}

#[cfg(test)]
mod tests;
