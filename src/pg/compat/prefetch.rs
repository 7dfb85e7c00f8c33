//! Read-ahead on 15 and 16: advice to the kernel.

use crate::model::Block;
use crate::pg::buffer::{Pinned, Ring};
use crate::pg::relation::Relation;
use pgrx::pg_sys;

/// Pins the given blocks one after the other, reading ahead.
pub struct Reader<'a> {
    relation: &'a Relation,
    ring: &'a Ring,
    blocks: &'a [Block],
    next: usize,
    advised: usize,
    distance: usize,
}

impl<'a> Reader<'a> {
    pub fn new(relation: &'a Relation, ring: &'a Ring, blocks: &'a [Block]) -> Self {
        // The tablespace's own value would take a catalog lookup, and we may be vacuuming that.
        // SAFETY: reads a setting.
        let distance = unsafe { pg_sys::maintenance_io_concurrency } as usize;
        Self { relation, ring, blocks, next: 0, advised: 1, distance }
    }
}

impl Iterator for Reader<'_> {
    type Item = Pinned;

    fn next(&mut self) -> Option<Pinned> {
        let block = *self.blocks.get(self.next)?;
        self.next += 1;
        while self.advised < self.blocks.len().min(self.next + self.distance) {
            let (before, ahead) = (self.blocks[self.advised - 1], self.blocks[self.advised]);
            self.advised += 1;
            // The kernel sees a sequential read coming, and advice would only get in its way.
            if ahead != before + 1 {
                let fork = pg_sys::ForkNumber::MAIN_FORKNUM;
                // SAFETY: the relation is open.
                unsafe { pg_sys::PrefetchBuffer(self.relation.raw(), fork, ahead) };
            }
        }
        Some(Pinned::read(self.relation, block, self.ring))
    }
}
