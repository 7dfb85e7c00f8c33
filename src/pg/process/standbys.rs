//! The physical standbys that are connected, as `pg_stat_replication` would show them.
//!
//! Nothing here takes a lock. Each field is one aligned word, and a stale one costs one needless or
//! one late pause.

use super::proc_array;
use pgrx::pg_sys::{self, WalSndState};

/// Each one's WAL sender, and how far it has replayed.
fn connected() -> impl Iterator<Item = (*mut pg_sys::PGPROC, i32, pg_sys::XLogRecPtr)> {
    // SAFETY: the arrays are fixed when the server starts, and ours has `max_wal_senders` entries.
    let describe = |at: usize| unsafe {
        let sender = (&raw const (*pg_sys::WalSndCtl).walsnds).cast::<pg_sys::WalSnd>().add(at);
        let pid = (&raw const (*sender).pid).read_volatile();
        let state = (&raw const (*sender).state).read_volatile();
        let replayed = (&raw const (*sender).apply).read_volatile();
        let streams = [WalSndState::WALSNDSTATE_CATCHUP, WalSndState::WALSNDSTATE_STREAMING];
        // A backup or `pg_receivewal` reports no position of replay.
        let pid = (pid != 0 && streams.contains(&state) && replayed != 0).then_some(pid)?;
        // A logical sender is connected to a database. Its subscriber replays nothing of a vacuum.
        let process = proc_array::entries().find(|&process| {
            (&raw const (*process).pid).read_volatile() == pid
                && (&raw const (*process).databaseId).read_volatile() == pg_sys::InvalidOid
        });
        Some((process?, pid, replayed))
    };
    // SAFETY: reads a setting.
    (0..unsafe { pg_sys::max_wal_senders } as usize).filter_map(describe)
}

/// The WAL sender of a standby that has more than `limit` bytes to replay.
pub fn behind_by(limit: u64) -> Option<u32> {
    // SAFETY: reads a shared position.
    let end = unsafe { pg_sys::GetXLogInsertRecPtr() };
    let behind = connected().find(|&(.., replayed)| end.saturating_sub(replayed) > limit);
    behind.map(|(_, pid, _)| pid.cast_unsigned())
}

/// Whether each of them holds the horizon for its queries: in its sender, or in its slot.
pub fn all_give_feedback() -> bool {
    let none = pg_sys::InvalidTransactionId;
    // SAFETY: the array of slots is fixed when the server starts, and has that many entries.
    connected().all(|(process, pid, _)| unsafe {
        let holds = |at: usize| {
            let slots = &raw const (*pg_sys::ReplicationSlotCtl).replication_slots;
            let slot = slots.cast::<pg_sys::ReplicationSlot>().add(at);
            (&raw const (*slot).active_pid).read_volatile() == pid
                && (&raw const (*slot).effective_xmin).read_volatile() != none
        };
        (&raw const (*process).xmin).read_volatile() != none
            || (0..pg_sys::max_replication_slots as usize).any(holds)
    })
}

/// Only flushed WAL is sent, and an idle WAL writer can take seconds to come to ours.
pub fn send_our_wal() {
    // SAFETY: the end of this process's last record, or zero.
    unsafe { pg_sys::XLogFlush(pg_sys::XactLastRecEnd) }
}
