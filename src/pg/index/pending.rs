//! The pending lists of a table's GIN indexes.
//!
//! The insert that takes a list past its limit merges all of it, which can take seconds. Whoever
//! holds row locks must not be that insert, nor fill the list for another.

use super::{Backlog, Index};
use crate::pg::heap::VacuumHeap;
use crate::pg::process::lock::{Lock, Wait};
use crate::pg::runtime::settings;
use crate::pg::storage::relation::Relation;
use model::layout::page::PAGE_SIZE;
use pgrx::pg_sys;

/// Each index with the pages at which its list is long: half of its limit, which leaves room for
/// one more row and for the inserts of others.
pub struct PendingLists(Vec<(Index, u64)>);

impl PendingLists {
    /// An index that is locked is left out. No row can be added to it either.
    pub fn of(heap: &VacuumHeap) -> Self {
        let open = |oid| Relation::open(oid, Lock::Index, Wait::No).ok().map(Index::new);
        let indexes = Index::oids(heap).into_iter().filter_map(open);
        // The server does not merge the list of an invalid index on request.
        let gins = indexes.filter(|it| it.form().relam == pg_sys::GIN_AM_OID && it.is_valid());
        let with_bar = |index| {
            let pages = limit_kb(&index) * 1024 / PAGE_SIZE as u64;
            (index, pages / 2)
        };
        Self(gins.map(with_bar).collect())
    }

    fn long(&self) -> impl Iterator<Item = &Index> {
        self.0.iter().filter_map(|(index, bar)| {
            matches!(index.backlog(0), Some(Backlog::Pending(pages)) if pages >= *bar)
                .then_some(index)
        })
    }

    pub fn is_any_long(&self) -> bool {
        self.long().next().is_some()
    }

    /// Call it as the table's owner: it runs the operator class's functions.
    pub fn merge_long(&self) {
        for index in self.long() {
            let (function, none) = (pg_sys::F_GIN_CLEAN_PENDING_LIST.into(), pg_sys::InvalidOid);
            // SAFETY: the function takes an index by value, and checks it.
            unsafe { pg_sys::OidFunctionCall1Coll(function, none, index.oid().into()) };
        }
    }
}

fn limit_kb(index: &Index) -> u64 {
    // SAFETY: GIN's options are a length, a padded flag and the limit, which is -1 if it is not set.
    let own = unsafe {
        let options = index.read(|entry| entry.rd_options).cast::<i32>();
        (!options.is_null()).then(|| options.add(2).read())
    };
    let own = own.and_then(|kilobytes| u64::try_from(kilobytes).ok());
    own.unwrap_or_else(|| settings::number(c"gin_pending_list_limit") as u64)
}
