//! The server's B-tree routines that a scan by block ranges is made of.

use super::{Index, Pass, Stats};
use crate::pg::heap::VacuumHeap;
use crate::pg::heap::reapable::Receipt;
use crate::pg::runtime::ffi::{self, guarded};
use crate::pg::runtime::memory::in_scratch_memory;
use crate::pg::runtime::settings;
use crate::pg::storage::buffer::{Cleanup, Locked, Pinned, ReadWrite, Ring, Source};
use crate::pg::storage::relation::Relation;
use crate::pg::storage::space_map::{SLOTS, SpaceMap};
use crate::pg::{check_for_interrupts, compat};
use model::Block;
use model::layout::btree_page::{BtreePage, CYCLE_AT, Deletions, Kind, SPECIAL_SIZE};
use model::layout::dead_set::DeadSet;
use model::layout::page::{HEADER_SIZE, PAGE_SIZE};
use pgrx::pg_sys::{self, Datum};
use std::mem::offset_of;

/// The least free space that the map can record. An insert asks it for half a page, so it never
/// gets a page with this value.
const REMINDER_BYTES: usize = 32;

/// What the metapage says.
#[derive(Clone, Copy)]
pub struct Meta {
    pub root: Block,
    /// Deleted pages that the last vacuum could not yet offer for reuse.
    pub waiting_pages: u32,
}

#[derive(Clone, Copy)]
pub struct Btree<'a> {
    pub heap: &'a VacuumHeap,
    pub index: &'a Index,
}

// SAFETY: it has the vacuum's lock on its table.
unsafe impl Source for Btree<'_> {
    type Access = ReadWrite;

    fn relation(&self) -> &Relation {
        self.index
    }
}

impl<'a> Btree<'a> {
    pub fn new(heap: &'a VacuumHeap, index: &'a Index) -> Self {
        assert!(index.is_btree() && heap.has_index(index.oid()));
        Self { heap, index }
    }

    /// Raises an error if the page is neither zero nor a B-tree page.
    pub fn view<'p, Mode>(self, page: &'p Locked<Mode>) -> BtreePage<'p> {
        if !page.page().is_new() {
            // SAFETY: only reads the locked page.
            unsafe { guarded(|| ffi::_bt_checkpage(self.index.raw(), page.buffer())) };
        }
        BtreePage(page.page())
    }

    /// Whether no scan can still be on its way to a page that was deleted at `safe_xid`.
    pub fn is_reusable(self, safe_xid: Option<u64>) -> bool {
        // SAFETY: compares with this process's horizons.
        safe_xid.is_none_or(|value| unsafe {
            let heap = compat::horizon_of_index(self.heap.raw());
            pg_sys::GlobalVisCheckRemovableFullXid(heap, pg_sys::FullTransactionId { value })
        })
    }

    /// Notes a deleted page in the free space map without offering it, so that a run which does
    /// not read the whole index can come back to it.
    pub fn remind_of(self, block: Block) {
        // SAFETY: the index is open.
        unsafe { pg_sys::RecordPageWithFreeSpace(self.index.raw(), block, REMINDER_BYTES) }
    }

    pub fn forget(self, block: Block) {
        // SAFETY: the index is open.
        unsafe { pg_sys::RecordUsedIndexPage(self.index.raw(), block) }
    }

    /// The blocks of `remind_of`. The map is not logged, so any may be missing or out of date.
    pub fn reminders(self, ring: &Ring) -> Vec<Block> {
        let (map, mut blocks) = (SpaceMap::open(self.index, ring), Vec::new());
        for number in 0..map.bottom_pages {
            check_for_interrupts();
            if let Some(page) = map.bottom(number).filter(|page| page.largest() > 0) {
                let slots = (0..SLOTS).filter(|&slot| page.value(slot) == 1);
                blocks.extend(slots.filter_map(|slot| (number * SLOTS).checked_add(slot)));
            }
        }
        let length = self.index.length();
        blocks.retain(|block| (1..length).contains(block));
        blocks
    }

    /// `None` if the index is empty, or in the format from before 12.
    pub fn meta(self, ring: &Ring) -> Option<Meta> {
        let mut pin = Pinned::read(&self, 0, ring);
        let page = pin.share();
        // SAFETY: the page is locked and aligned, and the fields that are read are numbers.
        unsafe {
            let meta = page.raw_page().add(HEADER_SIZE).cast::<ffi::BTMetaPageData>();
            let (root, waiting_pages) = ((*meta).btm_root, (*meta).btm_last_cleanup_num_delpages);
            ((*meta).btm_version == 4 && root != 0).then_some(Meta { root, waiting_pages })
        }
    }

    /// Finds the leaf's entries that point into `dead`.
    pub fn search<'l>(
        self,
        page: Locked<'l, Cleanup>,
        dead: DeadSet,
        scratch: &'l mut Scratch,
    ) -> Leaf<'l>
    where
        'a: 'l,
    {
        let result = scratch.found.find(BtreePage(page.page()), dead);
        result.unwrap_or_else(|why| page.malformed(self.index, why));
        Leaf { index: self.index, page, scratch }
    }

    /// Takes empty leaves out of the tree, and adds them to `stats`. Only one process at a time
    /// may do so. `candidates` hands each leaf to the function that it is given. With `reminds`,
    /// those that cannot be reused yet get a reminder.
    pub fn delete_pages(
        self,
        pass: Pass,
        (stats, reminds): (&mut Stats, bool),
        candidates: impl FnOnce(&mut dyn FnMut(Pinned<ReadWrite>)),
    ) {
        let (index, mut info, mut own) =
            (self.index.raw(), self.index.info(pass), Stats::default());
        // SAFETY: all zeroes is the state's empty value.
        let mut state: ffi::BTVacState = unsafe { std::mem::zeroed() };
        (state.info, state.stats) = (&raw mut info, &raw mut own);
        let state = &raw mut state;
        // SAFETY: `state` and what it points to outlive these calls.
        unsafe { guarded(|| ffi::_bt_pendingfsm_init(index, state, false)) };
        candidates(&mut |mut pin| {
            let leaf = pin.exclusive();
            let view = self.view(&leaf);
            // An insert may have refilled it, or it went together with its left sibling.
            let is_due = match view.kind() {
                Kind::HalfDead => self.may_finish_deletion(view, pass.ring),
                kind => kind == Kind::Leaf && view.is_empty(),
            };
            if is_due {
                let buffer = leaf.buffer();
                std::mem::forget(leaf);
                std::mem::forget(pin);
                // SAFETY: the routine takes over the lock and the pin. What it leaks is scratch.
                in_scratch_memory(|| unsafe {
                    guarded(|| ffi::_bt_pagedel(index, buffer, state));
                });
            }
        });
        // SAFETY: as above, and the server has filled that many entries of its list.
        unsafe {
            for at in (0..(*state).npendingpages as usize).filter(|_| reminds) {
                self.remind_of((*(*state).pendingpages.add(at)).target);
            }
            guarded(|| ffi::_bt_pendingfsm_finalize(index, state));
        }
        // The server's own count of deleted pages assumes that its scan is still to meet some.
        stats.pages_newly_deleted += own.pages_newly_deleted;
        stats.pages_deleted += own.pages_newly_deleted;
        stats.pages_free += own.pages_free;
        if stats.pages_free > 0 {
            // SAFETY: the index is open.
            unsafe { pg_sys::IndexFreeSpaceMapVacuum(index) };
        }
    }

    /// A crash between the two stages of `_bt_pagedel` leaves a half-dead leaf. Given that leaf, the
    /// routine unlinks it, and then goes on to delete its right sibling too if that is empty. That is
    /// correct, but on the way it trips one of its own assertions. So a server with assertions
    /// leaves the leaf to a later pass, by which time the sibling has been deleted by itself.
    fn may_finish_deletion(self, leaf: BtreePage, ring: &Ring) -> bool {
        let is_empty =
            |block| BtreePage(Pinned::read(&self, block, ring).share().page()).is_empty();
        !(settings::has_assertions() && leaf.right_sibling().is_some_and(is_empty))
    }

    /// From now until the cycle is dropped, every page split writes `id` into both halves.
    pub fn start_cycle(self) -> Cycle<'a> {
        // The slot is in shared memory. If it leaked, nobody could vacuum this index again.
        // SAFETY: `Cycle` withdraws the callback, and the index stays open until then.
        unsafe { pg_sys::before_shmem_exit(Some(ffi::_bt_end_vacuum_callback), self.datum()) };
        let mut cycle = Cycle { tree: self, id: 0 };
        // SAFETY: the index is open, and the table's lock keeps other vacuums away.
        cycle.id = unsafe { guarded(|| ffi::_bt_start_vacuum(self.index.raw())) };
        cycle
    }

    fn datum(self) -> Datum {
        Datum::from(self.index.raw())
    }
}

/// A leaf with the dead entries that were found on it under the lock that it still has.
pub struct Leaf<'l> {
    index: &'l Index,
    page: Locked<'l, Cleanup>,
    scratch: &'l mut Scratch,
}

impl Leaf<'_> {
    pub fn view(&self) -> BtreePage<'_> {
        BtreePage(self.page.page())
    }

    pub fn found(&self) -> &Deletions {
        &self.scratch.found
    }

    /// Deletes the dead entries, and clears the leaf's cycle ID if that is `cycle`.
    pub fn clean(mut self, cycle: u16) {
        if self.found().dead_tids > 0 {
            self.delete();
        } else if self.view().was_split_in(cycle) {
            // The ID is a hint: it means something only while this cycle lasts.
            self.page.bytes_mut()[PAGE_SIZE - SPECIAL_SIZE + CYCLE_AT..].fill(0);
            self.page.dirty_for_hints();
        }
    }

    /// `_bt_delitems_vacuum` clears the cycle ID too.
    pub(super) fn delete(&mut self) {
        let (leaf, scratch) = (&self.page, &mut *self.scratch);
        let found = &scratch.found;
        const HEADER: usize = offset_of!(ffi::BTVacuumPostingData, deletetids);
        let words = |count: usize| (HEADER + count * 2).div_ceil(8).max(2);
        scratch.words.resize(found.thinned.iter().map(|list| words(list.count)).sum(), 0);
        scratch.lists.clear();
        let mut free = scratch.words.as_mut_ptr();
        // SAFETY: `words` has room for each description. The offsets were found under the
        // cleanup lock that we hold, and the server only reads their array.
        unsafe {
            for thinned in &found.thinned {
                let item = leaf.page().item(thinned.offset).expect("it was found on this page");
                let positions = &found.positions[thinned.start..][..thinned.count];
                let list = free.cast::<ffi::BTVacuumPostingData>();
                (*list).itup = leaf.raw_page().add(item.position()).cast();
                (*list).updatedoffset = thinned.offset;
                (*list).ndeletedtids = positions.len() as u16;
                let tids = free.byte_add(HEADER).cast::<u16>();
                tids.copy_from_nonoverlapping(positions.as_ptr(), positions.len());
                scratch.lists.push(list);
                free = free.add(words(thinned.count));
            }
            let (whole, lists) = (&found.whole, &mut scratch.lists);
            let (whole, whole_count) = (whole.as_ptr().cast_mut(), whole.len() as i32);
            let (lists, list_count) = (lists.as_mut_ptr(), lists.len() as i32);
            let (index, buffer) = (self.index.raw(), leaf.buffer());
            guarded(|| {
                ffi::_bt_delitems_vacuum(index, buffer, whole, whole_count, lists, list_count)
            });
        }
    }
}

/// Memory that is reused from leaf to leaf.
#[derive(Default)]
pub struct Scratch {
    found: Box<Deletions>,
    /// The descriptions of the posting lists that are thinned.
    words: Vec<u64>,
    lists: Vec<ffi::BTVacuumPosting>,
}

pub struct Cycle<'a> {
    tree: Btree<'a>,
    pub id: u16,
}

impl Cycle<'_> {
    /// Call it once every leaf has been cleaned of `dead`, the splits of this cycle included.
    pub fn finish(self, dead: DeadSet, stats: &Stats) -> Receipt {
        self.tree.index.note_deleted_pages(stats);
        Receipt::new(self.tree.index.oid(), dead)
    }
}

impl Drop for Cycle<'_> {
    fn drop(&mut self) {
        // SAFETY: no abort frees the slot, so this runs after an error too. It takes and
        // releases one lock of its own, which leaves the server's counters as they were.
        unsafe {
            ffi::_bt_end_vacuum(self.tree.index.raw());
            pg_sys::cancel_before_shmem_exit(Some(ffi::_bt_end_vacuum_callback), self.tree.datum());
        }
    }
}
