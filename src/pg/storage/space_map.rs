//! The pages of a relation's free space map, pinned without ever extending it.

use super::buffer::{Pinned, Ring, Source};
use super::relation::Relation;
use crate::pg::runtime::ffi;
use model::Block;
use model::layout::page::{HEADER_SIZE, PAGE_SIZE};
use pgrx::pg_sys::{self, ForkNumber::FSM_FORKNUM, ReadBufferMode::RBM_ZERO_ON_ERROR};
use std::mem::offset_of;

/// The leaves of the binary tree that fills a page of the map: `SlotsPerFSMPage`.
pub const SLOTS: Block =
    (PAGE_SIZE - HEADER_SIZE - offset_of!(ffi::FSMPageData, fp_nodes) - (PAGE_SIZE / 2 - 1)) as _;

/// The file holds the tree depth first: the root, a middle page, its children, the next one.
pub struct SpaceMap<'a> {
    relation: &'a Relation,
    ring: &'a Ring,
    length: Block,
    /// How many pages of the bottom level cover the relation.
    pub bottom_pages: u32,
}

/// Its values are in units of 32 bytes. The server reads them without a lock too.
pub struct MapPage(Pinned);

impl<'a> SpaceMap<'a> {
    pub fn open(relation: &'a Relation, ring: &'a Ring) -> Self {
        let bottom_pages = relation.pages().div_ceil(SLOTS);
        // SAFETY: asking for the size has just opened the relation's files.
        let length = unsafe {
            match bottom_pages > 0
                && pg_sys::smgrexists(relation.read(|entry| entry.rd_smgr), FSM_FORKNUM)
            {
                true => pg_sys::RelationGetNumberOfBlocksInFork(relation.raw(), FSM_FORKNUM),
                false => 0,
            }
        };
        Self { relation, ring, length, bottom_pages }
    }

    pub fn root(&self) -> Option<MapPage> {
        self.pin(0).map(MapPage)
    }

    pub fn middle(&self, number: u32) -> Option<MapPage> {
        self.pin(1 + number * (SLOTS + 1)).map(MapPage)
    }

    pub fn bottom(&self, number: u32) -> Option<MapPage> {
        self.pin(bottom_block(number)).map(MapPage)
    }

    fn pin<Access>(&self, block: Block) -> Option<Pinned<Access>> {
        let (relation, ring) = (self.relation.raw(), self.ring.raw());
        // SAFETY: the block exists, and the pin is handed over. The map is not logged, so a page
        // may be torn, and then counts as empty.
        (block < self.length).then(|| unsafe {
            let buffer =
                pg_sys::ReadBufferExtended(relation, FSM_FORKNUM, block, RBM_ZERO_ON_ERROR, ring);
            Pinned::adopt(buffer, block)
        })
    }
}

fn bottom_block(number: u32) -> Block {
    2 + number + number / SLOTS
}

/// A page of the bottom level, which may be written if the relation's own pages may.
pub fn pin_bottom<S: Source>(source: &S, number: u32) -> Option<Pinned<S::Access>> {
    SpaceMap::open(source.relation(), &Ring::new(0)).pin(bottom_block(number))
}

impl MapPage {
    pub fn value(&self, slot: u32) -> u8 {
        assert!(slot < SLOTS);
        // SAFETY: the page is pinned, and the slot lies on it.
        unsafe { ffi::fsm_get_avail(self.0.address().cast(), slot as i32) }
    }

    pub fn largest(&self) -> u8 {
        // SAFETY: the page is pinned.
        unsafe { ffi::fsm_get_max_avail(self.0.address().cast()) }
    }
}
