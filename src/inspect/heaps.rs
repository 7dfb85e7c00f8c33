//! Finds the heaps to look at, and opens one: check the right, lock, check again.

use crate::pg::catalog::{self, Class, Kind, Target, security};
use crate::pg::check_for_interrupts;
use crate::pg::heap::Heap;
use crate::pg::process::lock::{Lock, Wait};
use crate::pg::runtime::error::{Code, Error};
use crate::pg::runtime::memory::in_scratch_memory;
use crate::pg::runtime::transaction;
use crate::pg::storage::relation::{Relation, Unavailable};

/// The heap's row of `pg_class`, if the caller may read its pages.
pub fn class(target: Target) -> Result<Class, Error> {
    let find = |oid| Class::find(oid).ok_or_else(|| catalog::dropped(target.oid));
    let class = find(target.oid)?;
    check_is_readable(&class)?;
    match target.right_on == target.oid {
        true => security::check_may_inspect(&class)?,
        false => security::check_may_inspect(&find(target.right_on)?)?,
    }
    Ok(class)
}

/// `None` if the lock is not to be had.
pub fn open(target: Target, wait: Wait) -> Result<Option<Heap>, Error> {
    // Also before the lock, so that nobody can queue for a table that is not theirs.
    class(target)?;
    match Relation::open(target.oid, Lock::Inspect, wait) {
        Ok(relation) => class(target).and_then(|_| Heap::new(relation)).map(Some),
        Err(Unavailable::Dropped) => Err(catalog::dropped(target.oid)),
        Err(Unavailable::Locked) => Ok(None),
    }
}

/// Waits for the lock, and holds it only while `body` runs.
pub fn with_heap<R: Send>(target: Target, body: impl FnOnce(&Heap) -> R) -> Result<R, Error> {
    in_scratch_memory(|| Ok(body(&open(target, Wait::Yes)?.expect("the lock was waited for"))))
}

pub(super) fn check_is_readable(class: &Class) -> Result<(), Error> {
    class.check_is_heap()?;
    if class.is_unlogged && transaction::is_standby() {
        let message = format!("{} is unlogged, and a standby does not have its pages", class.name);
        return Err(Error::new(Code::ERRCODE_FEATURE_NOT_SUPPORTED, message, "Ask the primary."));
    }
    Ok(())
}

pub fn with_toast(class: Class, wanted: bool) -> impl Iterator<Item = Target> {
    let toast = class.toast.filter(|_| wanted).map(|toast| Target::toast(toast, class.oid));
    [Target::table(class.oid, class.partition_of())].into_iter().chain(toast)
}

/// The table or its leaf partitions, each followed by its TOAST table if `toast`.
pub fn of_table(root: Class, toast: bool) -> Vec<Target> {
    if root.kind != Kind::Partitioned || root.is_others_temp {
        return with_toast(root, toast).collect();
    }
    security::check_may_inspect(&root).unwrap_or_else(|refusal| refusal.raise());
    let members = root.family().into_iter().filter_map(Class::find);
    members.filter(|c| c.kind != Kind::Partitioned).flat_map(|c| with_toast(c, toast)).collect()
}

/// Every table and materialized view of this database on which the caller has a right.
pub fn tables(has_right: fn(&Class) -> bool) -> Vec<Class> {
    let all = in_scratch_memory(catalog::tables).into_iter().inspect(|_| check_for_interrupts());
    all.filter_map(|oid| in_scratch_memory(|| Class::find(oid).filter(has_right))).collect()
}

/// Those that are heaps which we can read, catalogs included, with their TOAST tables.
pub fn of_database(has_right: fn(&Class) -> bool) -> Vec<Target> {
    let readable = tables(has_right).into_iter().filter(|class| check_is_readable(class).is_ok());
    in_scratch_memory(|| readable.flat_map(|class| with_toast(class, true)).collect())
}
