//! Checks a heap's free space map.

use super::Heap;
use crate::pg::check_for_interrupts;
use crate::pg::storage::buffer::Ring;
use crate::pg::storage::space_map::{SLOTS, SpaceMap};

/// Whether the map knows of free space that its upper levels hide from inserts. A vacuum that was
/// cut short leaves it so, and so does WAL replay, which writes only the bottom level.
pub fn hides_space(heap: &Heap, ring: &Ring) -> bool {
    let map = SpaceMap::open(heap, ring);
    let Some(root) = map.root() else { return false };
    (0..map.bottom_pages.div_ceil(SLOTS)).any(|number| {
        let Some(middle) = map.middle(number) else { return false };
        middle.largest() > root.value(number)
            || (0..SLOTS.min(map.bottom_pages - number * SLOTS)).any(|slot| {
                check_for_interrupts();
                let bottom = map.bottom(number * SLOTS + slot);
                bottom.is_some_and(|bottom| bottom.largest() > middle.value(slot))
            })
    })
}
