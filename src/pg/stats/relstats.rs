//! The in-place updates of `pg_class` and `pg_database` that end a vacuum.

use crate::pg::heap::VacuumHeap;
use crate::pg::index::Index;
use crate::pg::process::deadlock::Pace;
use crate::pg::process::lock::Wait;
use crate::pg::process::lock_tag;
use crate::pg::storage::relation::Relation;
use crate::pg::{catalog, compat};
use model::layout::visibility_map::Counts;
use model::statistics::{Size, Statistics};
use pgrx::pg_sys;

/// Returns whether `relfrozenxid` moved. Not for parallel mode.
pub fn write(heap: &VacuumHeap, new: &Statistics, wait: Wait) -> bool {
    write_row(heap, new, wait, new.has_index.is_some())
}

/// For one of the heap's indexes. `keeps_lock` if the heap's lock stays until the commit.
pub fn write_index(heap: &VacuumHeap, index: &Index, size: Size, wait: Wait, keeps_lock: bool) {
    assert!(heap.has_index(index.oid()));
    let new = Statistics { size, map: Counts::default(), has_index: None, horizon: None };
    write_row(index, &new, wait, keeps_lock);
}

fn write_row(relation: &Relation, new: &Statistics, wait: Wait, keeps_lock: bool) -> bool {
    let facts = || {
        let form = relation.form();
        (form.relpages, form.reltuples, form.relallvisible, catalog::frozen_horizon(&form))
    };
    let before = facts();
    // SAFETY: the relation is open, and the callers have shown the lock on its table.
    let write = || unsafe { compat::write_statistics(relation.raw(), new) };
    let advanced = wait.bound(Pace::Brisk, write);
    // SAFETY: before 15.16 and its contemporaries, our own cache sees the row only after this.
    unsafe { pg_sys::CommandCounterIncrement() };
    if !keeps_lock && facts() != before {
        announce(relation);
    }
    advanced
}

/// Makes every backend drop its copies of the relation's `pg_class` row now.
///
/// Before 15.16 and its contemporaries, an in-place update says so only at the commit, and never
/// after a rollback. In the caller's transaction our lock goes before that. The next holder could
/// then write its stale copy back, and put `relfrozenxid` behind `datfrozenxid`.
fn announce(relation: &Relation) {
    use pg_sys::SysCacheIdentifier::{RELNAMENSP, RELOID};
    use pg_sys::{
        Datum, SharedInvalCatcacheMsg, SharedInvalRelcacheMsg, SharedInvalidationMessage,
    };
    let (form, none) = (relation.form(), Datum::from(0));
    // SAFETY: each cache gets the keys that it is declared with. A needless message is harmless.
    unsafe {
        let row = |cache: u32, [first, second]: [Datum; 2]| SharedInvalidationMessage {
            cc: SharedInvalCatcacheMsg {
                id: cache as i8,
                dbId: pg_sys::MyDatabaseId,
                hashValue: pg_sys::GetSysCacheHashValue(cache as i32, first, second, none, none),
            },
        };
        let entry = SharedInvalRelcacheMsg {
            id: pg_sys::SHAREDINVALRELCACHE_ID as i8,
            dbId: relation.read(|entry| entry.rd_lockInfo.lockRelId.dbId),
            relId: relation.oid(),
        };
        let messages = [
            row(RELOID, [relation.oid().into(), none]),
            row(RELNAMENSP, [form.relname.data.as_ptr().into(), form.relnamespace.into()]),
            SharedInvalidationMessage { rc: entry },
        ];
        pg_sys::SendSharedInvalidMessages(messages.as_ptr(), messages.len() as i32);
    }
}

/// Advances `datfrozenxid`, which lets the server cut its commit log.
pub fn update_database_horizon(wait: Wait) {
    // SAFETY: the server takes this lock and leaves it to the commit. Other vacuums wait for it,
    // and it guards only the function's own work, so it goes at once.
    wait.bound(Pace::Brisk, || unsafe {
        pg_sys::vac_update_datfrozenxid();
        pg_sys::LockRelease(&lock_tag::database_horizon(), pg_sys::ExclusiveLock as _, false);
    });
}
