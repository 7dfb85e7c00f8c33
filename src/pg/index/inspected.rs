//! An index whose pages are only read.

use super::Index;
use crate::pg::Oid;
use crate::pg::process::lock::{Lock, Wait};
use crate::pg::runtime::ffi;
use crate::pg::storage::buffer::{ReadOnly, Source};
use crate::pg::storage::relation::{Relation, Unavailable};
use model::inspect::bloat::method::Method;
use pgrx::pg_sys;
use std::ops::Deref;

pub struct Inspected(Index);

impl Deref for Inspected {
    type Target = Index;

    fn deref(&self) -> &Index {
        &self.0
    }
}

// SAFETY: its pages can only be read.
unsafe impl Source for Inspected {
    type Access = ReadOnly;

    fn relation(&self) -> &Relation {
        self
    }
}

impl Inspected {
    /// Lock its table first.
    pub fn open(oid: Oid, wait: Wait) -> Result<Self, Unavailable> {
        Relation::open(oid, Lock::Inspect, wait).map(Index::new).map(Self)
    }

    /// Without those that are locked.
    pub fn of(table: &Relation) -> impl Iterator<Item = Self> + use<> {
        Index::oids(table).into_iter().filter_map(|oid| Self::open(oid, Wait::No).ok())
    }

    fn has(&self, flag: fn(&pg_sys::FormData_pg_index) -> bool) -> bool {
        // SAFETY: an open index has its `pg_index` row.
        flag(unsafe { &*self.read(|entry| entry.rd_index) })
    }

    pub fn is_valid(&self) -> bool {
        self.has(|index| index.indisvalid)
    }

    pub fn is_unique(&self) -> bool {
        self.has(|index| index.indisunique)
    }

    /// Whether an apply worker finds a row by it alone. By any other index it compares whole rows,
    /// which fails for a type without equality.
    pub fn is_key_for_apply(&self) -> bool {
        self.has(|index| index.indisreplident || (index.indisprimary && index.indimmediate))
    }

    /// Its constraint is `DEFERRABLE`.
    pub fn is_deferrable(&self) -> bool {
        !self.has(|index| index.indimmediate)
    }

    /// The server cannot rebuild such an index concurrently.
    pub fn is_exclusion(&self) -> bool {
        self.has(|index| index.indisexclusion)
    }

    pub fn is_clustered(&self) -> bool {
        self.has(|index| index.indisclustered)
    }

    /// `None` for a method whose pages we cannot read.
    pub fn build_method(&self) -> Option<Method> {
        let options = self.read(|entry| entry.rd_options);
        // SAFETY: the options of B-tree, GiST and hash all begin with a length and the fillfactor.
        let fillfactor = |default| unsafe {
            options.cast::<[i32; 2]>().as_ref().map_or(default, |start| start[1] as usize)
        };
        Some(match self.form().relam {
            pg_sys::BTREE_AM_OID => {
                let fillfactor = fillfactor(90);
                // SAFETY: these are a B-tree's options, read before the call can rebuild them.
                let deduplicates = unsafe {
                    options
                        .cast::<ffi::BTOptions>()
                        .as_ref()
                        .is_none_or(|set| set.deduplicate_items)
                        && !self.has(|index| index.indisunique)
                        && ffi::guarded(|| ffi::_bt_allequalimage(self.raw(), false))
                };
                Method::Btree { fillfactor, deduplicates }
            }
            pg_sys::GIN_AM_OID => Method::Gin,
            pg_sys::GIST_AM_OID => Method::Gist { fillfactor: fillfactor(90) },
            pg_sys::HASH_AM_OID => Method::Hash { fillfactor: fillfactor(75) },
            _ => return None,
        })
    }
}
