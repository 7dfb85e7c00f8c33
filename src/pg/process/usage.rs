//! This process's counters of buffer accesses and WAL.

use pgrx::pg_sys;
use serde::Serialize;

#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Usage {
    pub buffer_hits: u64,
    pub buffer_reads: u64,
    pub buffer_dirtied: u64,
    pub wal_bytes: u64,
}

impl Usage {
    pub fn now() -> Self {
        // SAFETY: copies counters of this process.
        let (buffers, wal) = unsafe { (pg_sys::pgBufferUsage, pg_sys::pgWalUsage) };
        Self {
            buffer_hits: (buffers.shared_blks_hit + buffers.local_blks_hit) as u64,
            buffer_reads: (buffers.shared_blks_read + buffers.local_blks_read) as u64,
            buffer_dirtied: (buffers.shared_blks_dirtied + buffers.local_blks_dirtied) as u64,
            wal_bytes: wal.wal_bytes,
        }
    }

    /// What has been used since `self` was taken.
    pub fn elapsed(self) -> Self {
        Self::now().combine(self, u64::wrapping_sub)
    }

    pub fn plus(self, other: Self) -> Self {
        self.combine(other, u64::wrapping_add)
    }

    fn combine(self, other: Self, with: fn(u64, u64) -> u64) -> Self {
        Self {
            buffer_hits: with(self.buffer_hits, other.buffer_hits),
            buffer_reads: with(self.buffer_reads, other.buffer_reads),
            buffer_dirtied: with(self.buffer_dirtied, other.buffer_dirtied),
            wal_bytes: with(self.wal_bytes, other.wal_bytes),
        }
    }

    /// In the throttle's units.
    pub fn cost(self) -> f64 {
        // SAFETY: reads settings.
        let (hit, read, dirty) = unsafe {
            (pg_sys::VacuumCostPageHit, pg_sys::VacuumCostPageMiss, pg_sys::VacuumCostPageDirty)
        };
        self.buffer_hits as f64 * f64::from(hit)
            + self.buffer_reads as f64 * f64::from(read)
            + self.buffer_dirtied as f64 * f64::from(dirty)
    }
}
