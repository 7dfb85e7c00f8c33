//! Remembers when the free space map of a large heap was last brought up to date.
//!
//! The map is not logged, so this is in shared memory, which a crash or a failover clears.

use crate::pg::heap::Heap;
use crate::pg::process::shared;
use crate::pg::runtime::inject;
use crate::pg::runtime::transaction::{attempt, is_standby};
use model::Block;
use once_cell::sync::OnceCell;
use pgrx::pg_sys;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// Below a gigabyte the whole map is cheap, and such heaps would push the others out.
const LEAST_PAGES: Block = 1 << 17;

/// A vacuum of core's that reads all-visible pages and is cancelled leaves no trace. So all of the
/// map is still done once a day.
const LONGEST_TRUST_MICROS: u64 = 86_400_000_000;

/// An LSN, when all of the map was done, and both mixed with the heap's digest. Another heap's
/// entry, or a torn one, does not match.
type Slot = [AtomicU64; 3];
type Slots = [Slot; 256];

static SLOTS: OnceCell<Option<&Slots>> = OnceCell::new();

pub struct Repaired {
    slot: &'static Slot,
    digest: u64,
    /// As they were when this was made.
    entry: Option<(u64, u64)>,
}

fn now() -> u64 {
    // SAFETY: reads the clock.
    unsafe { pg_sys::GetCurrentTimestamp() }.cast_unsigned()
}

impl Repaired {
    /// `None` for a heap of which it keeps no record.
    pub fn of(heap: &Heap, pages: Block) -> Option<Self> {
        let is_large = pages >= LEAST_PAGES || inject::is_on("trust_any_map");
        // SAFETY: reads this process's state.
        (is_large && heap.needs_wal() && !is_standby() && !unsafe { pg_sys::IsInParallelMode() })
            .then_some(())?;
        // SAFETY: numbers, as many in every release.
        let attach = || unsafe { shared::named(c"vacuum_ext repaired maps") };
        let (slots, digest) =
            ((*SLOTS.get_or_init(|| attempt(attach).ok()))?, heap.digest() | 1 << 63);
        let slot = &slots[digest as usize % slots.len()];
        let [lsn, whole_at, mixed] = slot.each_ref().map(|word| word.load(Relaxed));
        let is_trusted =
            lsn ^ whole_at ^ mixed == digest && now().abs_diff(whole_at) < LONGEST_TRUST_MICROS;
        Some(Self { slot, digest, entry: is_trusted.then_some((lsn, whole_at)) })
    }

    /// The end of the WAL at that time.
    pub fn at(&self) -> Option<u64> {
        self.entry.map(|(lsn, _)| lsn)
    }

    /// For a run that begins, and may not come to its end.
    pub fn forget(&self) {
        self.entry.inspect(|_| self.slot[2].store(0, Relaxed));
    }

    /// The caller has the vacuum's lock.
    pub fn set_to_now(&self) {
        // SAFETY: reads a shared position, on a primary.
        let lsn = unsafe { pg_sys::GetXLogInsertRecPtr() };
        let whole_at = self.entry.map_or_else(now, |(_, whole_at)| whole_at);
        for (word, value) in self.slot.iter().zip([lsn, whole_at, lsn ^ whole_at ^ self.digest]) {
            word.store(value, Relaxed);
        }
    }
}
