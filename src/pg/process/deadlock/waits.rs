//! Who is queued for a lock, and since when.

use crate::pg::process::proc_array;
use crate::pg::runtime::ffi;
use pgrx::pg_sys::{self, TimestampTz};

pub struct Wait {
    pub is_ours: bool,
    pub lock: pg_sys::LOCKTAG,
    pub since: TimestampTz,
}

impl Wait {
    /// How long ago the server looked for a deadlock. Negative if that is still to come.
    pub fn overdue_us(&self) -> i64 {
        // SAFETY: reads the clock and a setting.
        unsafe {
            ffi::GetCurrentTimestamp() - self.since - i64::from(pg_sys::DeadlockTimeout) * 1000
        }
    }
}

/// Takes no lock, as a signal handler may not. A torn reading is put right at the next tick.
pub fn waits() -> impl Iterator<Item = Wait> {
    // SAFETY: the array of processes stays mapped, and each field is one aligned word.
    proc_array::entries().filter_map(|process| unsafe {
        let lock = proc_array::awaited_lock(process)?;
        let since = (&raw const (*process).waitStart.value).read_volatile().cast_signed();
        (since != 0).then_some(Wait { is_ours: process == pg_sys::MyProc, lock, since })
    })
}
