//! The leader's row in `pg_stat_progress_vacuum`.

use crate::pg::process::throttle::wal::Hold;
use crate::pg::{Oid, compat};
use model::statistics::Amounts;
use pgrx::pg_sys;
use std::cell::Cell;

/// Slots that the server does not use. The view `vacuum_ext.progress` reads them, numbered from 1.
const RUN_ID_SLOT: u32 = 12;
const STARTED_AT_SLOT: u32 = 13;
/// A standby's WAL sender, or -1 for `max_wal_rate`.
const HOLD_SLOT: u32 = 14;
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

thread_local! {
    static RUN_ID: Cell<i64> = const { Cell::new(0) };
}

/// While it lives, this process's rows have its `run_id`.
pub struct Numbered(());

impl Numbered {
    pub fn new(run_id: Option<i64>) -> Self {
        RUN_ID.set(run_id.unwrap_or(0));
        Self(())
    }
}

impl Drop for Numbered {
    fn drop(&mut self) {
        RUN_ID.set(0);
    }
}

/// After an error the abort removes the row.
pub struct Progress {
    slow_standby: Cell<Option<u32>>,
}

fn set(slot: u32, value: u64) {
    // SAFETY: writes this backend's own entry; the slots are within its array.
    unsafe { pg_sys::pgstat_progress_update_param(slot as i32, value.cast_signed()) }
}

impl Progress {
    pub fn start(heap: Oid) -> Self {
        let command = pg_sys::ProgressCommandType::PROGRESS_COMMAND_VACUUM;
        // SAFETY: writes this backend's own entry.
        unsafe { pg_sys::pgstat_progress_start_command(command, heap) };
        // SAFETY: reads the clock.
        set(STARTED_AT_SLOT, unsafe { pg_sys::GetCurrentTimestamp() }.cast_unsigned());
        set(RUN_ID_SLOT, RUN_ID.get().cast_unsigned());
        set(REMAINING_MS_SLOT, u64::MAX);
        set(MARK_SLOT, MARK);
        Self { slow_standby: Cell::default() }
    }

    pub fn hold(&self, hold: Option<Hold>) {
        let shown = match hold {
            None => 0,
            Some(Hold::Rate) => u64::MAX,
            Some(Hold::Standby { sender }) => {
                self.slow_standby.set(Some(sender));
                sender.into()
            }
        };
        set(HOLD_SLOT, shown);
    }

    /// The WAL sender of the last standby that `hold` was told of.
    pub fn slow_standby(&self) -> Option<u32> {
        self.slow_standby.get()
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
