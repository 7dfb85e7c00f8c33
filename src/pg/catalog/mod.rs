//! What `pg_class` says about a relation that is not open.

pub mod citus;
pub mod extension;
pub mod names;
pub mod replication;
pub mod security;

use super::Oid;
use super::runtime::error::{Code, Error};
use super::runtime::{ffi, text};
use model::layout::xid::{Horizon, Mxid, Xid};
use pgrx::{PgList, pg_sys};
use serde::{Deserialize, Serialize};
use std::ptr::null_mut;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// A table, materialized view or TOAST table stored by the heap access method.
    Heap,
    /// One of those, stored by another access method.
    OtherStorage,
    Partitioned,
    /// Nothing to vacuum. Holds what to call it.
    Other(&'static str),
}

#[derive(Clone, Debug)]
pub struct Class {
    pub oid: Oid,
    /// With its schema, and quoted as SQL needs it.
    pub name: String,
    pub kind: Kind,
    pub owner: Oid,
    pub schema: Oid,
    pub is_shared: bool,
    pub is_temp: bool,
    pub is_others_temp: bool,
    pub is_unlogged: bool,
    pub is_toast: bool,
    /// `relfrozenxid` and `relminmxid`.
    pub frozen: Horizon,
    pub toast: Option<Oid>,
    /// It has, or once had, partitions or inheritance children.
    pub may_have_children: bool,
    /// `reltuples`: negative until they have been counted.
    pub rows: f64,
    is_partition: bool,
}

/// A heap, and the way by which the caller came to it.
#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
pub struct Target {
    pub oid: Oid,
    /// The table whose TOAST table or partition it is.
    pub parent: Option<Oid>,
    /// The relation on which the caller needs the right: a TOAST table's is its parent.
    pub right_on: Oid,
}

impl Target {
    pub fn table(oid: Oid, parent: Option<Oid>) -> Self {
        Self { oid, parent, right_on: oid }
    }

    pub fn toast(oid: Oid, parent: Oid) -> Self {
        Self { oid, parent: Some(parent), right_on: parent }
    }
}

impl Class {
    /// `None` if there is no such relation. Without a lock the answer can be stale at once.
    pub fn find(oid: Oid) -> Option<Class> {
        let form = form(oid)?;
        // SAFETY: plain catalog lookups; both names are C strings, and a missing schema is null.
        unsafe {
            let schema = pg_sys::get_namespace_name(form.relnamespace).as_ref()?;
            let name = pg_sys::quote_qualified_identifier(schema, form.relname.data.as_ptr());
            Some(Class {
                oid,
                name: text::from_server(name),
                kind: kind(&form),
                owner: form.relowner,
                schema: form.relnamespace,
                is_shared: form.relisshared,
                is_temp: form.relpersistence as u8 == pg_sys::RELPERSISTENCE_TEMP,
                is_others_temp: pg_sys::isOtherTempNamespace(form.relnamespace),
                is_unlogged: form.relpersistence as u8 == pg_sys::RELPERSISTENCE_UNLOGGED,
                is_toast: form.relkind as u8 == pg_sys::RELKIND_TOASTVALUE,
                frozen: frozen_horizon(&form),
                may_have_children: form.relhassubclass,
                rows: form.reltuples.into(),
                is_partition: form.relispartition,
                toast: Some(form.reltoastrelid).filter(|&toast| toast != pg_sys::InvalidOid),
            })
        }
    }

    pub fn require(oid: Oid) -> Class {
        Self::find(oid).unwrap_or_else(|| dropped(oid).raise())
    }

    /// Not a field, because it takes a catalog scan.
    pub fn partition_of(&self) -> Option<Oid> {
        self.is_partition.then(|| partition_parent(self.oid)).flatten()
    }

    pub fn is_catalog(&self) -> bool {
        // SAFETY: compares a number.
        unsafe { pg_sys::IsCatalogRelationOid(self.oid) }
    }

    /// Why this relation's pages are not ours to read, if they are not.
    pub fn check_is_heap(&self) -> Result<(), Error> {
        let name = &self.name;
        let wrong_type = |what: &str, hint| {
            Error::new(Code::ERRCODE_WRONG_OBJECT_TYPE, format!("{name} is {what}"), hint)
        };
        let unsupported = |why: &str, hint| {
            Error::new(Code::ERRCODE_FEATURE_NOT_SUPPORTED, format!("{name} {why}"), hint)
        };
        Err(match self.kind {
            Kind::Other(what) => wrong_type(what, "Name a table or a materialized view."),
            _ if self.is_others_temp => unsupported(
                "is a temporary table of another connection",
                "Only the connection that created it can read it.",
            ),
            Kind::Heap => return Ok(()),
            Kind::Partitioned => wrong_type("a partitioned table", "Name one of its partitions."),
            Kind::OtherStorage => unsupported(
                "is not stored as a heap",
                "Use VACUUM, which leaves the work to the table's access method.",
            ),
        })
    }

    /// Its partitions or inheritance children, and theirs.
    pub fn descendants(&self) -> Vec<Oid> {
        if self.may_have_children { self.family().split_off(1) } else { Vec::new() }
    }

    /// This table and all that inherit from it or are its partitions, parents first.
    pub fn family(&self) -> Vec<Oid> {
        // SAFETY: returns a list of OIDs that is never empty. Each is checked again under a lock.
        unsafe {
            let (lock, no_counts) = (pg_sys::NoLock as i32, std::ptr::null_mut());
            let list = ffi::guarded(|| ffi::find_all_inheritors(self.oid, lock, no_counts));
            PgList::<Oid>::from_pg(list).iter_oid().collect()
        }
    }
}

/// The fixed part of a relation's row in `pg_class`.
pub(in crate::pg) fn form(oid: Oid) -> Option<pg_sys::FormData_pg_class> {
    // SAFETY: the cache row is pinned while its fixed part is copied.
    unsafe {
        let row = pg_sys::SearchSysCache1(pg_sys::SysCacheIdentifier::RELOID as _, oid.into());
        let data = row.as_ref()?.t_data;
        let start = data.cast::<u8>().add(usize::from((*data).t_hoff));
        let form = start.cast::<pg_sys::FormData_pg_class>().read();
        pg_sys::ReleaseSysCache(row);
        Some(form)
    }
}

/// The relation's indexes, ready or not.
///
/// # Safety
/// The relation is open.
pub(in crate::pg) unsafe fn index_oids(relation: pg_sys::Relation) -> Vec<Oid> {
    // SAFETY: returns our own copy of a list of OIDs.
    unsafe { PgList::<Oid>::from_pg(pg_sys::RelationGetIndexList(relation)) }.iter_oid().collect()
}

/// With the dead ones, which the server's list leaves out. The table need not be locked.
pub fn every_index(table: Oid) -> Vec<Class> {
    const INDRELID: i16 = 2;
    let (by_table, mut indexes) = (pg_sys::IndexIndrelidIndexId.into(), Vec::new());
    scan_rows(pg_sys::IndexRelationId, Some((by_table, INDRELID, table)), |row, _| {
        // SAFETY: that is the catalog's row.
        let form: &pg_sys::FormData_pg_index = unsafe { &*pg_sys::heap_tuple_get_struct(row) };
        indexes.push(form.indexrelid);
    });
    indexes.into_iter().filter_map(Class::find).collect()
}

/// Whether inserts maintain the index. False if there is no such index.
pub(in crate::pg) fn is_ready(index: Oid) -> bool {
    let cache = pg_sys::SysCacheIdentifier::INDEXRELID as i32;
    // SAFETY: the cache row is pinned while it is read.
    unsafe {
        let Some(row) = pg_sys::SearchSysCache1(cache, index.into()).as_mut() else { return false };
        let is_ready =
            (*pg_sys::heap_tuple_get_struct::<pg_sys::FormData_pg_index>(row)).indisready;
        pg_sys::ReleaseSysCache(row);
        is_ready
    }
}

/// This database's tables and materialized views.
pub fn tables() -> Vec<Oid> {
    let mut tables = Vec::new();
    each_relation(|form| {
        if matches!(form.relkind as u8, pg_sys::RELKIND_RELATION | pg_sys::RELKIND_MATVIEW) {
            tables.push(form.oid);
        }
    });
    tables
}

/// Visits every row of `pg_class`. Not through SQL, from which Citus hides shards.
pub(in crate::pg) fn each_relation(mut visit: impl FnMut(&pg_sys::FormData_pg_class)) {
    // SAFETY: that is the catalog's row.
    let each = |row| unsafe { visit(&*pg_sys::heap_tuple_get_struct(row)) };
    scan(pg_sys::RelationRelationId, None, each);
}

/// Each partition or inheritance child with its parent, once for each parent.
pub fn inheritance() -> Vec<(Oid, Oid)> {
    let mut pairs = Vec::new();
    scan(ffi::InheritsRelationId.into(), None, |row| {
        // SAFETY: that is the catalog's row.
        let row: &ffi::FormData_pg_inherits = unsafe { &*pg_sys::heap_tuple_get_struct(row) };
        pairs.push((row.inhrelid, row.inhparent));
    });
    pairs
}

/// Visits a catalog's rows. `by` is an index, and the OID that the catalog's first column holds.
pub(in crate::pg) fn scan(
    catalog: Oid,
    by: Option<(Oid, Oid)>,
    mut visit: impl FnMut(pg_sys::HeapTuple),
) {
    let by = by.map(|(index, value)| (index, 1, value));
    scan_rows(catalog, by, |row, _| visit(row));
}

/// The same by any column, and with the rows' shape.
fn scan_rows(
    catalog: Oid,
    by: Option<(Oid, i16, Oid)>,
    mut visit: impl FnMut(pg_sys::HeapTuple, pg_sys::TupleDesc),
) {
    let (lock, mut key) = (pg_sys::AccessShareLock as pg_sys::LOCKMODE, Default::default());
    let (index, column, value) = by.unwrap_or((pg_sys::InvalidOid, 1, pg_sys::InvalidOid));
    // SAFETY: a scan under a catalog snapshot. A row is read before the next is fetched.
    unsafe {
        let (equal, oid_equal) = (pg_sys::BTEqualStrategyNumber as _, pg_sys::F_OIDEQ.into());
        pg_sys::ScanKeyInit(&mut key, column, equal, oid_equal, value.into());
        let (catalog, keys) = (pg_sys::table_open(catalog, lock), i32::from(by.is_some()));
        let scan = pg_sys::systable_beginscan(catalog, index, keys > 0, null_mut(), keys, &mut key);
        while let Some(row) = pg_sys::systable_getnext(scan).as_mut() {
            visit(row, (*catalog).rd_att);
        }
        pg_sys::systable_endscan(scan);
        pg_sys::table_close(catalog, lock);
    }
}

/// A heap's storage parameters, if it has any. It need not be locked.
pub(in crate::pg) fn storage_options(oid: Oid) -> Option<pg_sys::StdRdOptions> {
    let (cache, mut is_null) = (pg_sys::SysCacheIdentifier::RELOID as i32, false);
    // SAFETY: the cache row is pinned while it is read. A heap's options are this struct.
    unsafe {
        let row = pg_sys::SearchSysCache1(cache, oid.into()).as_mut()?;
        let kind = (*pg_sys::heap_tuple_get_struct::<pg_sys::FormData_pg_class>(row)).relkind;
        let column = pg_sys::Anum_pg_class_reloptions as _;
        let text = pg_sys::SysCacheGetAttr(cache, row, column, &mut is_null);
        let options = (!is_null).then(|| pg_sys::heap_reloptions(kind, text, false));
        pg_sys::ReleaseSysCache(row);
        options?.cast::<pg_sys::StdRdOptions>().as_ref().copied()
    }
}

pub(in crate::pg) fn frozen_horizon(form: &pg_sys::FormData_pg_class) -> Horizon {
    Horizon { xid: Xid(form.relfrozenxid.into()), mxid: Mxid(form.relminmxid.into()) }
}

/// The server's `get_partition_parent` fails if the partition has just been dropped or detached.
fn partition_parent(oid: Oid) -> Option<Oid> {
    // SAFETY: returns a list of OIDs, nearest first, or null for none.
    unsafe {
        let ancestors = ffi::guarded(|| ffi::get_partition_ancestors(oid));
        PgList::<Oid>::from_pg(ancestors).iter_oid().next()
    }
}

/// The OID, the name and the encoding of the database that this process is connected to.
pub fn this_database() -> (Oid, String, i32) {
    // SAFETY: variables of this process, and a catalog lookup that returns a C string.
    unsafe {
        let name = text::from_server(pg_sys::get_database_name(pg_sys::MyDatabaseId));
        (pg_sys::MyDatabaseId, name, pg_sys::GetDatabaseEncoding())
    }
}

pub fn database_name(oid: Oid) -> Option<String> {
    // SAFETY: a catalog lookup that returns a C string, or null.
    unsafe { pg_sys::get_database_name(oid).as_ref().map(|name| text::from_server(name)) }
}

/// `datfrozenxid` and `datminmxid` as they are now. `None` if there is no such database.
pub fn database_horizon(oid: Oid) -> Option<Horizon> {
    // SAFETY: the cache row is pinned while two fields of its fixed part are read.
    unsafe {
        pg_sys::AcceptInvalidationMessages();
        let row = pg_sys::SearchSysCache1(pg_sys::SysCacheIdentifier::DATABASEOID as _, oid.into());
        let data = row.as_ref()?.t_data;
        let form =
            data.byte_add(usize::from((*data).t_hoff)).cast::<pg_sys::FormData_pg_database>();
        let (xid, mxid) = ((*form).datfrozenxid, (*form).datminmxid);
        pg_sys::ReleaseSysCache(row);
        Some(Horizon { xid: Xid(xid.into()), mxid: Mxid(mxid.into()) })
    }
}

/// Whether `initdb` made it.
pub fn is_built_in(oid: Oid) -> bool {
    oid.to_u32() < pg_sys::FirstNormalObjectId
}

/// Whether it is, or belongs to, one of the server's catalogs or the extension's store.
pub fn is_for_the_system(heap: Target) -> bool {
    is_built_in(heap.right_on)
        || Class::find(heap.right_on).is_some_and(|class| class.name.starts_with("vacuum_ext."))
}

pub fn dropped(oid: Oid) -> Error {
    let message = format!("the relation with OID {} does not exist", oid.to_u32());
    Error::new(Code::ERRCODE_UNDEFINED_TABLE, message, "It may have been dropped. Check its name.")
}

fn kind(form: &pg_sys::FormData_pg_class) -> Kind {
    match form.relkind as u8 {
        pg_sys::RELKIND_RELATION | pg_sys::RELKIND_MATVIEW | pg_sys::RELKIND_TOASTVALUE => {
            if is_heap_method(form.relam) {
                Kind::Heap
            } else {
                Kind::OtherStorage
            }
        }
        pg_sys::RELKIND_PARTITIONED_TABLE => Kind::Partitioned,
        pg_sys::RELKIND_INDEX | pg_sys::RELKIND_PARTITIONED_INDEX => Kind::Other("an index"),
        pg_sys::RELKIND_VIEW => Kind::Other("a view"),
        pg_sys::RELKIND_SEQUENCE => Kind::Other("a sequence"),
        pg_sys::RELKIND_FOREIGN_TABLE => Kind::Other("a foreign table"),
        _ => Kind::Other("not a table"),
    }
}

/// Another name for the heap's handler might be a heap too, but nothing promises it.
fn is_heap_method(method: Oid) -> bool {
    method == pg_sys::HEAP_TABLE_AM_OID
}

/// Each database of the cluster, with its `datfrozenxid`.
pub fn databases() -> Vec<(Oid, Xid)> {
    let mut all = Vec::new();
    scan(pg_sys::DatabaseRelationId, None, |row| {
        // SAFETY: that is the catalog's row.
        let row: &pg_sys::FormData_pg_database = unsafe { &*pg_sys::heap_tuple_get_struct(row) };
        all.push((row.oid, Xid(row.datfrozenxid.into())));
    });
    all
}

/// Dropped ones included.
pub fn columns(table: Oid) -> i16 {
    form(table).map_or(0, |form| form.relnatts)
}
