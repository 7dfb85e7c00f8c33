//! The last thing that Scan and Reap do to a page: its map bits and its hints.
//!
//! Stands in for `heap_page_is_all_visible` and the map updates of `lazy_scan_prune`.

use crate::engine::options::Hints;
use crate::pg::heap::Heap;
use crate::pg::heap::prune::Surveyed;
use crate::pg::heap::visibility_map::{Bits, MapPin};
use crate::pg::runtime::error::{Code, Error};
use crate::pg::storage::buffer::Writable;
use model::layout::page::PAGE_ALL_VISIBLE;

pub fn update_map(heap: &Heap, page: &mut Surveyed<impl Writable>, map: &MapPin, hints: Hints) {
    let (survey, mut bits) = (page.survey(), map.bits(page.locked()));
    // A marked page with young rows is no fault: the horizon can move back a little.
    let is_marked = page.locked().page().has_flag(PAGE_ALL_VISIBLE);
    let has_ids = survey.found.has_xmax || survey.found.newest_xmin.is_normal();
    if (bits != Bits::default() && !is_marked)
        || (is_marked && !survey.stubs.is_empty())
        || (bits.frozen && has_ids)
    {
        let (block, name) = (page.locked().block(), heap.name());
        Error::new(
            Code::ERRCODE_DATA_CORRUPTED,
            format!("the visibility map was wrong about block {block} of {name}, and is corrected"),
            "Look for more with vacuum_ext.vm_check, and mend them with disable_page_skipping.",
        )
        .warn();
        map.clear(page);
        bits = Bits::default();
    }

    let (visible, frozen) = (page.survey().all_visible(), page.survey().all_frozen());
    if visible && (!bits.visible || (frozen && !bits.frozen)) {
        map.set(page);
    } else if hints == Hints::Always || page.locked().is_dirty() {
        page.save_hints();
    }
}
