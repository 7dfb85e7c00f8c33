//! What all processes of one call share, whichever heap each is at.
//!
//! The calling backend makes the segment when it first needs one, and keeps it until it exits.

use crate::pg::process::pointer_free::pointer_free;
use crate::pg::process::shared::{self, Handle, SharedCell};
use model::policy::throttle::Rate;
use std::cell::Cell;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Instant;

#[derive(Default)]
pub struct Commons {
    /// When the WAL so far will have been paid for.
    pub(super) paid_until: SharedCell<Option<Instant>>,
    /// How many tables are being worked on beside any one.
    other_jobs: AtomicU32,
    /// The launcher's, which changes while its runs are under way.
    pub rate: SharedCell<Rate>,
}
pointer_free!(Commons { paid_until, other_jobs, rate });

thread_local! {
    static SHARED: Cell<Option<(&'static Commons, Handle)>> = const { Cell::new(None) };
}

pub fn get() -> &'static Commons {
    static PRIVATE: LazyLock<Commons> = LazyLock::new(Commons::default);
    SHARED.get().map_or_else(|| &*PRIVATE, |(commons, _)| commons)
}

/// With no shared memory left it stays private, and then no worker can start either.
pub fn share() {
    SHARED.set(SHARED.get().or_else(shared::create_for_good));
}

/// What a worker gives to `join`.
pub fn handle() -> Option<Handle> {
    SHARED.get().map(|(_, handle)| handle)
}

pub fn join(handle: Option<Handle>) {
    SHARED.set(handle.and_then(|handle| Some((shared::attach_for_good(handle)?, handle))));
}

impl Commons {
    /// How many tables are being worked on.
    pub fn jobs(&self) -> u32 {
        1 + self.other_jobs.load(Relaxed)
    }

    pub fn set_jobs(&self, jobs: u32) {
        self.other_jobs.store(jobs.saturating_sub(1), Relaxed);
    }
}
