//! Remembers the heaps on which a run has put pruning off, and has not come to Reap.
//!
//! The saved state cannot: an error under `SELECT` rolls it back, and a job visits databases that
//! have none. This is a hint. If it is wrong, one run writes its pages twice, or puts them off again.

use crate::pg::heap::Heap;
use crate::pg::process::shared;
use crate::pg::runtime::transaction::attempt;
use once_cell::sync::OnceCell;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

type Digests = [AtomicU32; 1024];

/// `None` if the server's spare memory is used up, as it is for good once the lock table has overflowed.
static DIGESTS: OnceCell<Option<&Digests>> = OnceCell::new();

fn attach() -> &'static Digests {
    // SAFETY: numbers, as many in every release.
    unsafe { shared::named(c"vacuum_ext unreaped heaps") }
}

pub struct Unreaped(&'static AtomicU32, u32);

impl Unreaped {
    /// Not for parallel mode.
    pub fn of(heap: &Heap) -> Option<Self> {
        let digests = (*DIGESTS.get_or_init(|| attempt(attach).ok()))?;
        let digest = heap.digest();
        Some(Self(&digests[digest as usize % digests.len()], (digest >> 32) as u32 | 1))
    }

    pub fn is_set(&self) -> bool {
        self.0.load(Relaxed) == self.1
    }

    pub fn set(&self) {
        self.0.store(self.1, Relaxed);
    }

    pub fn clear(&self) {
        let _ = self.0.compare_exchange(self.1, 0, Relaxed, Relaxed);
    }
}
