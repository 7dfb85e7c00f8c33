//! The server that we run in: its version, and the settings that a run goes by.

use crate::pg::compat;
use crate::pg::runtime::settings;
use model::policy::throttle::Rate;
use pgrx::pg_sys;
use std::time::Instant;

pub use compat::check_server_version as check_version;

/// The server's settings at one moment.
#[derive(Clone, Copy, Debug)]
pub struct Server {
    pub work_mem_kb: u32,
    pub shared_buffers_kb: u64,
    pub max_wal_kb: u64,
    pub writes_page_images: bool,
    /// Whether a hint bit can cost such an image.
    pub logs_hints: bool,
    /// Whether `old_snapshot_threshold` is on.
    pub snapshots_can_expire: bool,
    /// `None` unless somebody has set it.
    pub ring_kb: Option<u32>,
    pub rate: Rate,
    pub max_workers: u32,
    /// How many parallel workers the server could run at all. 0 in single-user mode.
    pub worker_slots: u32,
    pub min_parallel_table_pages: u32,
    pub min_parallel_index_pages: u32,
    /// The size of the shared lock table.
    pub locks: u64,
}

impl Server {
    pub fn now() -> Self {
        // SAFETY: reads settings, none of which is negative.
        unsafe {
            Self {
                work_mem_kb: pg_sys::maintenance_work_mem as u32,
                shared_buffers_kb: pg_sys::NBuffers as u64 * 8,
                max_wal_kb: pg_sys::max_wal_size_mb as u64 * 1024,
                writes_page_images: pg_sys::fullPageWrites,
                logs_hints: pg_sys::fullPageWrites
                    && (pg_sys::DataChecksumsEnabled() || pg_sys::wal_log_hints),
                snapshots_can_expire: compat::snapshots_can_expire(),
                ring_kb: compat::configured_ring_kilobytes(),
                rate: Rate {
                    delay_ms: pg_sys::VacuumCostDelay,
                    limit: pg_sys::VacuumCostLimit as _,
                },
                max_workers: pg_sys::max_parallel_maintenance_workers as u32,
                min_parallel_table_pages: pg_sys::min_parallel_table_scan_size as u32,
                min_parallel_index_pages: pg_sys::min_parallel_index_scan_size as u32,
                locks: pg_sys::max_locks_per_xact as u64 * pg_sys::MaxBackends as u64,
                worker_slots: pg_sys::max_worker_processes.min(pg_sys::max_parallel_workers) as u32
                    * u32::from(pg_sys::IsUnderPostmaster),
            }
        }
    }
}

/// When `statement_timeout` or `transaction_timeout` strikes, if one of them is running.
pub fn times_out_at() -> Option<Instant> {
    let left = compat::TIMEOUTS.iter().filter_map(|&timer| settings::time_left(timer)).min();
    left.map(|left| Instant::now() + left)
}
