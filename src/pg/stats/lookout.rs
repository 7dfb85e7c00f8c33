//! The cluster's `Lookout`. It is in shared memory, so a restart empties it.

use crate::pg::process::shared::{self, SharedCell};
use crate::pg::runtime::transaction::attempt;
use model::inspect::lookout::{Lookout, Reading};
use once_cell::sync::OnceCell;
use pgrx::pg_sys;

static LOOKOUT: OnceCell<Option<&SharedCell<Lookout>>> = OnceCell::new();

/// `None` if shared memory has no room for it.
pub fn get() -> Option<&'static SharedCell<Lookout>> {
    // SAFETY: numbers and a spinlock, all of which start as zeroes. Another layout needs another name.
    let attach = || unsafe { shared::named(c"vacuum_ext lookout") };
    // SAFETY: reads this process's state. Parallel mode allows no subtransaction.
    if unsafe { pg_sys::IsInParallelMode() } {
        return *LOOKOUT.get()?;
    }
    *LOOKOUT.get_or_init(|| attempt(attach).ok())
}

/// Notes the counters at this time, and returns them.
pub fn take_reading(at: i64) -> Reading {
    // SAFETY: reads shared counters under their locks.
    let (xid, mxid) =
        unsafe { (pg_sys::ReadNextFullTransactionId(), pg_sys::ReadNextMultiXactId()) };
    let now = Reading { at, next_xid: xid.value, next_mxid: mxid.into() };
    get().inspect(|lookout| lookout.update(|it| it.note(now)));
    now
}
