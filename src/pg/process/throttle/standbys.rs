//! How far the physical standbys have replayed, as `pg_stat_replication` would say.

use crate::pg::process::proc_array;
use pgrx::pg_sys::{self, WalSndState};

/// The WAL sender of a standby that has more than `limit` bytes to replay.
pub fn behind_by(limit: u64) -> Option<u32> {
    // SAFETY: the array has `max_wal_senders` entries, and is fixed when the server starts. Each
    // field is one aligned word, and a stale one costs one needless or one late pause.
    unsafe {
        let end = pg_sys::GetXLogInsertRecPtr();
        let senders = (&raw const (*pg_sys::WalSndCtl).walsnds).cast::<pg_sys::WalSnd>();
        (0..pg_sys::max_wal_senders as usize).map(|at| senders.add(at)).find_map(|sender| {
            let pid = (&raw const (*sender).pid).read_volatile();
            let state = (&raw const (*sender).state).read_volatile();
            let replayed = (&raw const (*sender).apply).read_volatile();
            let streams = [WalSndState::WALSNDSTATE_CATCHUP, WalSndState::WALSNDSTATE_STREAMING];
            // A backup or `pg_receivewal` reports no position of replay.
            let is_behind = replayed != 0 && end.saturating_sub(replayed) > limit;
            (pid != 0 && streams.contains(&state) && is_behind && is_physical(pid))
                .then_some(pid.cast_unsigned())
        })
    }
}

/// A logical sender is connected to a database. Its subscriber replays nothing of a vacuum.
fn is_physical(pid: i32) -> bool {
    // SAFETY: as above, for the array of processes.
    proc_array::entries().any(|process| unsafe {
        (&raw const (*process).pid).read_volatile() == pid
            && (&raw const (*process).databaseId).read_volatile() == pg_sys::InvalidOid
    })
}

/// Only flushed WAL is sent, and an idle WAL writer can take seconds to come to ours.
pub fn send_our_wal() {
    // SAFETY: the end of this process's last record, or zero.
    unsafe { pg_sys::XLogFlush(pg_sys::XactLastRecEnd) }
}
