//! The size that an index needs, from a sample of its pages and of the rows that they point to.

use super::heap::{HeapSize, survey_pages};
use crate::inspect::read_pages;
use crate::pg::heap::Heap;
use crate::pg::index::inspected::Inspected;
use model::Block;
use model::inspect::bloat::heap::leads_to_live_row;
use model::inspect::bloat::index::{IndexSample, Table};
use model::inspect::bloat::method::Method;
use model::inspect::sample::{Candidates, Sampling};
use std::collections::HashSet;

/// With fewer dead rows than this share, it is not worth finding out which entries are theirs.
const NEGLIGIBLE: f64 = 0.005;
/// Bounds the memory, however large the sample is.
const MOST_KEYS: u32 = 100_000;

#[derive(Clone, Copy)]
pub struct Needed {
    /// After `REINDEX`.
    pub rebuilt: Block,
    /// After `VACUUM FULL`.
    pub rewritten: Block,
}

/// `None` if it cannot be known. `kept` is the share of a TOAST table that a rewrite keeps.
pub fn needed(
    index: &Inspected,
    (heap, size): (&Heap, &HeapSize),
    kept: f64,
    sampling: Sampling,
) -> Option<Needed> {
    let method = index.build_method().filter(|_| index.is_valid())?;
    // A partial index may hold just the few rows that have died.
    let has_dead = index.is_partial() || size.dead > size.rows * NEGLIGIBLE;
    let keys = if has_dead { sampling.pages.unwrap_or(MOST_KEYS).min(MOST_KEYS) } else { 0 };
    let (pages, mut sample) = (index.pages(), IndexSample::new(method, keys as usize));
    read_pages(index, Candidates::all(pages).draw(sampling), |mut pin, weight| {
        let page = pin.share();
        sample.add(page.page(), weight).unwrap_or_else(|why| page.malformed(index, why));
    });

    let (lookups, end, mut live) = (sample.lookups(), heap.pages(), HashSet::new());
    let by_block = lookups.chunk_by(|a, b| a.0 == b.0).map(|tids| (tids[0].0, tids));
    survey_pages(heap, by_block.filter(|&(block, _)| block < end), |page, survey, tids| {
        live.extend(tids.iter().filter(|tid| leads_to_live_row(page.page(), survey, tid.1)));
    });
    // GIN has any number of entries for a row, and hash has none for a NULL.
    let has_one_per_row = matches!(method, Method::Btree { .. } | Method::Gist { .. });
    let is_covered = has_one_per_row && has_dead && !index.is_partial();
    let after =
        |reinserted| sample.needed(pages, Table { rows: size.rows, is_covered, reinserted }, &live);
    Some(Needed { rebuilt: after(None)?, rewritten: after(heap.class.is_toast.then_some(kept))? })
}

/// Logical decoding reads a user's catalog with snapshots that no rebuild waits for.
pub fn can_rebuild_concurrently(index: &Inspected, heap: &Heap) -> bool {
    !index.is_exclusion() && !heap.class.is_catalog() && !heap.is_user_catalog()
}
