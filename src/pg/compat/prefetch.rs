//! Read-ahead on 15 and 16: advice to the kernel.

use model::Block;
use pgrx::pg_sys::{self, ForkNumber::MAIN_FORKNUM, ReadBufferMode::RBM_NORMAL};

pub struct ReadAhead<'a> {
    relation: pg_sys::Relation,
    ring: pg_sys::BufferAccessStrategy,
    blocks: &'a [Block],
    next: usize,
    advised: usize,
    distance: usize,
}

impl<'a> ReadAhead<'a> {
    /// # Safety
    /// The relation and the ring outlive it.
    pub unsafe fn new(
        relation: pg_sys::Relation,
        ring: pg_sys::BufferAccessStrategy,
        blocks: &'a [Block],
    ) -> Self {
        // The tablespace's own value would take a catalog lookup, and we may be vacuuming that.
        // SAFETY: reads a setting.
        let distance = unsafe { pg_sys::maintenance_io_concurrency } as usize;
        Self { relation, ring, blocks, next: 0, advised: 1, distance }
    }

    /// Call it once for each block.
    pub fn pin_next(&mut self) -> pg_sys::Buffer {
        let block = self.blocks[self.next];
        assert_ne!(block, pg_sys::InvalidBlockNumber, "that would extend the relation");
        self.next += 1;
        while self.advised < self.blocks.len().min(self.next + self.distance) {
            let (before, ahead) = (self.blocks[self.advised - 1], self.blocks[self.advised]);
            self.advised += 1;
            // The kernel sees a sequential read coming, and advice would only get in its way.
            if ahead != before + 1 {
                // SAFETY: the relation is open.
                unsafe { pg_sys::PrefetchBuffer(self.relation, MAIN_FORKNUM, ahead) };
            }
        }
        // SAFETY: the relation is open. A block past its end is an ERROR.
        unsafe {
            pg_sys::ReadBufferExtended(self.relation, MAIN_FORKNUM, block, RBM_NORMAL, self.ring)
        }
    }
}
