//! The leader's row in `pg_stat_progress_vacuum`.

use crate::pg::compat;
use crate::pg::heap::Heap;
use model::statistics::Amounts;
use pgrx::pg_sys;

/// Slots that the server does not use. The view `vacuum_ext.progress` reads them, numbered from 1.
const INDEX_SLOT: u32 = 15;
const MARK_SLOT: u32 = 16;
const WORKERS_SLOT: u32 = 17;
const PERMILLE_SLOT: u32 = 18;
const REMAINING_MS_SLOT: u32 = 19;
/// Tells our rows from the server's own vacuums.
const MARK: u64 = 0x7661_6365_7874;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum Phase {
    Scan = pg_sys::PROGRESS_VACUUM_PHASE_SCAN_HEAP,
    Indexes = pg_sys::PROGRESS_VACUUM_PHASE_VACUUM_INDEX,
    Reap = pg_sys::PROGRESS_VACUUM_PHASE_VACUUM_HEAP,
    Cleanup = pg_sys::PROGRESS_VACUUM_PHASE_INDEX_CLEANUP,
    Truncate = pg_sys::PROGRESS_VACUUM_PHASE_TRUNCATE,
    Finish = pg_sys::PROGRESS_VACUUM_PHASE_FINAL_CLEANUP,
}

/// After an error the abort removes the row.
pub struct Progress(());

fn set(slot: u32, value: u64) {
    // SAFETY: writes this backend's own entry; the slots are within its array.
    unsafe { pg_sys::pgstat_progress_update_param(slot as i32, value.cast_signed()) }
}

impl Progress {
    pub fn start(heap: &Heap) -> Self {
        let command = pg_sys::ProgressCommandType::PROGRESS_COMMAND_VACUUM;
        // SAFETY: writes this backend's own entry.
        unsafe { pg_sys::pgstat_progress_start_command(command, heap.oid()) };
        set(REMAINING_MS_SLOT, u64::MAX);
        set(MARK_SLOT, MARK);
        Self(())
    }

    pub fn phase(&self, phase: Phase) {
        set(pg_sys::PROGRESS_VACUUM_PHASE, phase as u64);
    }

    pub fn amounts(&self, amounts: &Amounts) {
        let common = [
            (pg_sys::PROGRESS_VACUUM_TOTAL_HEAP_BLKS, amounts.pages),
            (pg_sys::PROGRESS_VACUUM_HEAP_BLKS_SCANNED, amounts.pages_scanned),
            (pg_sys::PROGRESS_VACUUM_HEAP_BLKS_VACUUMED, amounts.pages_vacuumed),
            (pg_sys::PROGRESS_VACUUM_NUM_INDEX_VACUUMS, amounts.index_rounds),
            (INDEX_SLOT, amounts.index.into()),
            (WORKERS_SLOT, amounts.workers),
            (PERMILLE_SLOT, amounts.permille),
            (REMAINING_MS_SLOT, amounts.remaining_ms.unwrap_or(u64::MAX)),
        ];
        common.into_iter().chain(compat::progress_slots(amounts)).for_each(|(at, n)| set(at, n));
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            // SAFETY: writes this backend's own entry.
            unsafe { pg_sys::pgstat_progress_end_command() }
        }
    }
}
