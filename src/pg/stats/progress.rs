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
/// An index build uses some of those, so its row has these instead.
const BUILD_STARTED_AT_SLOT: u32 = 17;
const BUILD_RUN_ID_SLOT: u32 = 18;
const BUILD_MARK_SLOT: u32 = 19;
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
    /// These three are `shrink`'s.
    Move = 7,
    Wait = 8,
    Rebuild = 9,
}

/// The phases of `pg_stat_progress_create_index`.
#[derive(Clone, Copy)]
#[repr(u32)]
pub enum BuildPhase {
    AwaitWriters = pg_sys::PROGRESS_CREATEIDX_PHASE_WAIT_1,
    Build = pg_sys::PROGRESS_CREATEIDX_PHASE_BUILD,
    AwaitWritersAgain = pg_sys::PROGRESS_CREATEIDX_PHASE_WAIT_2,
    Complete = pg_sys::PROGRESS_CREATEIDX_PHASE_VALIDATE_IDXSCAN,
    AwaitSnapshots = pg_sys::PROGRESS_CREATEIDX_PHASE_WAIT_3,
    AwaitReaders = pg_sys::PROGRESS_CREATEIDX_PHASE_WAIT_4,
    AwaitReadersAgain = pg_sys::PROGRESS_CREATEIDX_PHASE_WAIT_5,
}

thread_local! {
    static RUN_ID: Cell<i64> = const { Cell::new(0) };
    static BACKDROP: Cell<Option<Backdrop>> = const { Cell::new(None) };
}

/// What a shrink shows whenever no vacuum of its own has the row.
#[derive(Clone, Copy)]
pub struct Backdrop {
    pub heap: Oid,
    pub phase: Phase,
    pub started_at: i64,
    pub permille: Option<u64>,
}

impl Backdrop {
    /// It stays until the call's `Numbered` goes. Any abort hides it until the next `show`.
    pub fn show(self) {
        BACKDROP.set(Some(self));
        start(self.heap, self.started_at);
        set(pg_sys::PROGRESS_VACUUM_PHASE, self.phase as u64);
        set(PERMILLE_SLOT, self.permille.unwrap_or(u64::MAX));
    }

    pub fn hide() {
        if BACKDROP.take().is_some() {
            end();
        }
    }

    /// As a row of `pg_stat_progress_create_index`, which the server's routines then fill.
    pub fn show_rebuild(self, index: Oid, method: Oid, phase: BuildPhase) {
        let command = pg_sys::ProgressCommandType::PROGRESS_COMMAND_CREATE_INDEX;
        // SAFETY: writes this backend's own entry.
        unsafe { pg_sys::pgstat_progress_start_command(command, self.heap) };
        let kind = pg_sys::PROGRESS_CREATEIDX_COMMAND_REINDEX_CONCURRENTLY;
        set(pg_sys::PROGRESS_CREATEIDX_COMMAND, kind.into());
        set(pg_sys::PROGRESS_CREATEIDX_PHASE, phase as u64);
        set(pg_sys::PROGRESS_CREATEIDX_INDEX_OID.to_u32(), index.to_u32().into());
        set(pg_sys::PROGRESS_CREATEIDX_ACCESS_METHOD_OID.to_u32(), method.to_u32().into());
        set(BUILD_STARTED_AT_SLOT, self.started_at.cast_unsigned());
        set(BUILD_RUN_ID_SLOT, RUN_ID.get().cast_unsigned());
        set(BUILD_MARK_SLOT, MARK);
    }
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
        Backdrop::hide();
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

fn start(heap: Oid, started_at: i64) {
    let command = pg_sys::ProgressCommandType::PROGRESS_COMMAND_VACUUM;
    // SAFETY: writes this backend's own entry.
    unsafe { pg_sys::pgstat_progress_start_command(command, heap) };
    set(STARTED_AT_SLOT, started_at.cast_unsigned());
    set(RUN_ID_SLOT, RUN_ID.get().cast_unsigned());
    set(REMAINING_MS_SLOT, u64::MAX);
    set(MARK_SLOT, MARK);
}

fn end() {
    if std::thread::panicking() {
        return;
    }
    match BACKDROP.get() {
        Some(backdrop) => backdrop.show(),
        // SAFETY: writes this backend's own entry.
        None => unsafe { pg_sys::pgstat_progress_end_command() },
    }
}

impl Progress {
    pub fn start(heap: Oid) -> Self {
        // SAFETY: reads the clock.
        start(heap, unsafe { pg_sys::GetCurrentTimestamp() });
        Self { slow_standby: Cell::default() }
    }

    /// For adding to the row of a backdrop.
    pub fn over(backdrop: Backdrop) -> Self {
        backdrop.show();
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
        end();
    }
}
