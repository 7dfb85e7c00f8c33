//! Whether logical replication writes to a table.

use super::Class;
use crate::pg::Oid;
use crate::pg::runtime::{ffi, text};
use pgrx::{PgList, pg_sys};

/// `pg_subscription_rel`, and its index by table.
const SUBSCRIBED_TABLES: (u32, u32) = (6102, 6117);

#[derive(Clone, Copy, Debug, Default)]
pub struct Incoming {
    /// A subscription lists it or a table that it is a partition of, enabled or not.
    pub is_subscribed: bool,
    /// Some other tool applies changes in this cluster. Which tables it writes, only it knows.
    pub has_other_origin: bool,
}

impl Incoming {
    /// As of now, whatever the transaction has seen before.
    pub fn of(table: &Class) -> Self {
        // SAFETY: the next scan of a catalog takes a new one.
        unsafe { pg_sys::InvalidateCatalogSnapshot() };
        let ancestors = table.partition_of().map(|_| {
            // SAFETY: a catalog scan by value, whose list is copied.
            let list = unsafe { ffi::guarded(|| ffi::get_partition_ancestors(table.oid)) };
            // SAFETY: it is a list of OIDs.
            Vec::from_iter(unsafe { PgList::<Oid>::from_pg(list) }.iter_oid())
        });
        let mut family = ancestors.into_iter().flatten().chain([table.oid]);
        let is_subscribed = family.any(is_listed);
        Self { is_subscribed, has_other_origin: has_other_origin() }
    }

    /// Whether an apply worker may look for the table's rows.
    pub fn is_possible(self) -> bool {
        self.is_subscribed || self.has_other_origin
    }
}

fn is_listed(table: Oid) -> bool {
    const SRRELID: i16 = 2;
    let (catalog, index, mut is_found) = (SUBSCRIBED_TABLES.0, SUBSCRIBED_TABLES.1, false);
    let by = Some((index.into(), SRRELID, table));
    super::scan_rows(catalog.into(), by, |_, _| is_found = true);
    is_found
}

/// Names that begin with `pg_` are reserved, and are the subscriptions'.
fn has_other_origin() -> bool {
    const RONAME: i32 = 2;
    let mut is_found = false;
    super::scan_rows(pg_sys::ReplicationOriginRelationId, None, |row, shape| {
        // SAFETY: the row is of this shape, and its name is text and never null.
        let name = unsafe {
            let datum = pg_sys::heap_getattr(row, RONAME, shape, &mut false);
            text::from_server(pg_sys::text_to_cstring(datum.cast_mut_ptr()))
        };
        is_found |= !name.starts_with("pg_");
    });
    is_found
}

/// Whether an apply worker can tell when a row was last written.
pub fn tracks_commit_times() -> bool {
    // SAFETY: reads a setting.
    unsafe { pg_sys::track_commit_timestamp }
}
