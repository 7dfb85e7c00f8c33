//! GiST's deleted pages. Only the vacuum after the one that deleted them makes them reusable, and
//! unlike a B-tree it keeps no count of them.

use crate::pg::storage::buffer::{Pinned, ReadOnly, Ring, Source};
use crate::pg::storage::relation::Relation;
use model::inspect::bloat::entries::is_deleted_in_gist;
use pgrx::pg_sys;

/// Two of these are about the twentieth for which the server would scan a B-tree.
const SAMPLE_PAGES: u32 = 32;

struct Gist<'a>(&'a Relation);

// SAFETY: its pages can only be read.
unsafe impl Source for Gist<'_> {
    type Access = ReadOnly;

    fn relation(&self) -> &Relation {
        self.0
    }
}

/// Whether many are not in the free space map.
pub(super) fn hides_deleted_pages(index: &Relation) -> bool {
    let (pages, ring) = (index.pages(), Ring::new(0));
    let sample = (0..pages).step_by(pages.div_ceil(SAMPLE_PAGES).max(1) as usize);
    let hidden = sample.filter(|&block| {
        let is_deleted =
            is_deleted_in_gist(Pinned::read(&Gist(index), block, &ring).share().page());
        // SAFETY: the index is open.
        is_deleted && unsafe { pg_sys::GetRecordedFreeSpace(index.raw(), block) } == 0
    });
    hidden.count() >= 2
}
