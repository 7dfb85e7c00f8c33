//! Reads `ProcGlobal`, for what other processes hold that the server's views do not tell.

use crate::pg::Oid;
use pgrx::pg_sys;
use serde::Serialize;

#[derive(Serialize)]
pub struct Process {
    pid: i32,
    /// A vacuum or a logical decoder, whose snapshot holds back no cleanup.
    is_ignored: bool,
    pub database: Oid,
    /// Its schema for temporary tables, if it has one.
    pub temp_schema: Option<u32>,
}

/// Every slot of the process array, used or not. It takes no lock and allocates nothing, since
/// signal handlers call it.
pub(in crate::pg) fn entries() -> impl Iterator<Item = *mut pg_sys::PGPROC> {
    // SAFETY: the array is fixed when the server starts.
    unsafe {
        let all = pg_sys::ProcGlobal;
        (0..(*all).allProcCount as usize).map(move |at| (*all).allProcs.add(at))
    }
}

/// The lock for which a process is queued. As `entries`, it is safe in a signal handler.
pub(in crate::pg) fn awaited_lock(process: *mut pg_sys::PGPROC) -> Option<pg_sys::LOCKTAG> {
    // SAFETY: the array of processes and the table of locks stay mapped for good, so even a
    // stale pointer into them can be read.
    unsafe {
        let lock = (&raw const (*process).waitLock).read_volatile();
        (!lock.is_null()).then(|| (&raw const (*lock).tag).read_volatile())
    }
}

/// The processes of which there is something to tell.
pub fn notable() -> Vec<Process> {
    const IGNORED: u8 = (pg_sys::PROC_IN_VACUUM | pg_sys::PROC_IN_LOGICAL_DECODING) as u8;
    // SAFETY: the array is fixed in shared memory. Each field is one aligned word, read without
    // a lock, since the answer is stale by the time that anybody sees it.
    let describe = |process: *mut pg_sys::PGPROC| unsafe {
        let schema: Oid = (&raw const (*process).tempNamespaceId).read_volatile();
        Process {
            pid: (&raw const (*process).pid).read_volatile(),
            is_ignored: (&raw const (*process).statusFlags).read_volatile() & IGNORED != 0,
            database: (&raw const (*process).databaseId).read_volatile(),
            temp_schema: Some(schema.to_u32()).filter(|&schema| schema != 0),
        }
    };
    entries().map(describe).filter(|p| p.is_ignored || p.temp_schema.is_some()).collect()
}

/// The connection to this database whose temporary tables are in `schema`.
pub fn owner_of(schema: Oid) -> Option<i32> {
    // SAFETY: set when the process connects.
    let here = unsafe { pg_sys::MyDatabaseId };
    let is_it =
        |it: &Process| it.pid > 0 && it.database == here && it.temp_schema == Some(schema.to_u32());
    notable().into_iter().find(is_it).map(|process| process.pid)
}
