//! The last thing that Scan and Reap do to a page: its map bits and its hints.

use super::Hints;
use crate::model::page::PAGE_ALL_VISIBLE;
use crate::pg::buffer::{Locked, Writable};
use crate::pg::error::{Code, Error};
use crate::pg::heap::Heap;
use crate::pg::inject;
use crate::pg::map::{Bits, MapPin};
use crate::pg::prune::Pruner;

/// The pruner's survey describes the page as it is now.
pub fn settle(
    heap: &Heap,
    page: &mut Locked<impl Writable>,
    pruner: &Pruner,
    map: &MapPin,
    hints: Hints,
) {
    let (survey, mut bits) = (&pruner.survey, map.bits(page));
    // A marked page with young rows is no fault: the horizon can move back a little.
    let is_marked = page.page().has_flag(PAGE_ALL_VISIBLE);
    let has_ids = survey.found.has_xmax || survey.found.newest_xmin.is_normal();
    if (bits != Bits::default() && !is_marked)
        || (is_marked && !survey.stubs.is_empty())
        || (bits.frozen && has_ids)
    {
        let (block, name) = (page.block(), heap.name());
        Error::new(
            Code::ERRCODE_DATA_CORRUPTED,
            format!("the visibility map was wrong about block {block} of {name}, and is corrected"),
            "Look for more with vacuum_ext.vm_check, and mend them with disable_page_skipping.",
        )
        .warn();
        map.clear(page);
        bits = Bits::default();
    }

    let frozen = survey.all_frozen();
    let visible = survey.all_visible() || inject::is_on("bug_early_map_bit");
    if visible && (!bits.visible || (frozen && !bits.frozen)) {
        pruner.set_hints(page);
        map.set(page, frozen, survey.found.newest_xmin);
    } else if (hints == Hints::Always || page.is_dirty()) && pruner.set_hints(page) {
        page.dirty_for_hints();
    }
}
