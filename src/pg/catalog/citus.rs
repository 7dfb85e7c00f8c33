//! Recognises the tables of Citus, whose rows are in shards and not in their own pages.

use super::Class;
use crate::pg::Oid;
use crate::pg::runtime::error::{Code, Error};
use pgrx::pg_sys;
use std::ffi::CStr;

fn catalog(name: &CStr) -> Option<Oid> {
    // SAFETY: a catalog lookup by a C string.
    let oid =
        unsafe { pg_sys::get_relname_relid(name.as_ptr(), pg_sys::PG_CATALOG_NAMESPACE.into()) };
    Some(oid).filter(|&oid| oid != pg_sys::InvalidOid)
}

fn list_of_tables() -> Option<(Oid, Oid)> {
    Some((catalog(c"pg_dist_partition")?, catalog(c"pg_dist_partition_logical_relid_index")?))
}

pub fn is_installed() -> bool {
    list_of_tables().is_some()
}

/// Whether Citus would send a `VACUUM` of the database to the other nodes. It turns that off in
/// the connections over which it does so.
pub fn propagates() -> bool {
    // SAFETY: the result is null or a C string.
    unsafe {
        let value = pg_sys::GetConfigOption(c"citus.enable_ddl_propagation".as_ptr(), true, false);
        !value.is_null() && CStr::from_ptr(value) == c"on"
    }
}

/// True of distributed and reference tables, and false of their shards.
pub fn is_distributed(table: Oid) -> bool {
    let Some((list, index)) = list_of_tables() else { return false };
    let mut found = false;
    super::scan(list, Some((index, table)), |_| found = true);
    found
}

/// To vacuum the empty shell and report success would mislead.
pub fn refuse_if_distributed(class: &Class) {
    if is_distributed(class.oid) {
        let name = &class.name;
        Error::new(
            Code::ERRCODE_WRONG_OBJECT_TYPE,
            format!("{name} is a Citus table, and its rows are in its shards"),
            format!(
                "Run VACUUM {name} with vacuum_ext.intercept_vacuum on at the workers, or \
                 SELECT run_command_on_workers('CALL vacuum_ext.maintain()')."
            ),
        )
        .raise();
    }
}
