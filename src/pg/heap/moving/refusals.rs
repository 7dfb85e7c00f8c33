//! Whose rows must not be moved, and who may ask for it.

use crate::pg::catalog::{self, Class};
use crate::pg::compat;
use crate::pg::runtime::error::{Code, Error};
use pgrx::pg_sys;

pub fn check_kind(class: &Class) -> Result<(), Error> {
    class.check_is_heap()?;
    // SAFETY: a catalog lookup by value.
    let kind = unsafe { pg_sys::get_rel_relkind(class.oid) } as u8;
    let (what, hint) = if class.is_catalog() {
        // Caches and in-place updates rely on where its rows are.
        ("a system catalog", "Use VACUUM FULL, which locks it meanwhile.".into())
    } else if class.is_toast {
        // Readers of chunks ignore xmax, and would see a moved chunk twice.
        let table = table_of_toast(class).map_or("its table".into(), |table| table.name);
        ("a TOAST table", format!("Shrink {table}, which does its TOAST table too."))
    } else if kind == pg_sys::RELKIND_MATVIEW {
        ("a materialized view", "REFRESH MATERIALIZED VIEW and VACUUM FULL rewrite it.".into())
    } else if class.is_temp {
        ("a temporary table", "Use VACUUM FULL, whose lock holds up nobody else.".into())
    } else {
        return Ok(());
    };
    let message = format!("cannot shrink {}, which is {what}", class.name);
    Err(Error::new(Code::ERRCODE_FEATURE_NOT_SUPPORTED, message, hint))
}

fn table_of_toast(toast: &Class) -> Option<Class> {
    let mut table = None;
    catalog::each_relation(|form| {
        table = table.or((form.reltoastrelid == toast.oid).then_some(form.oid))
    });
    Class::find(table?)
}

/// The right to `REINDEX` the table. To own the database is not enough, as for a shared catalog.
pub fn check_right(class: &Class) -> Result<(), Error> {
    compat::may_vacuum(class.oid, true).then_some(()).ok_or_else(|| {
        let message = format!("permission denied to shrink {}", class.name);
        let hint = "Run it as the table's owner or, from PostgreSQL 17 on, with MAINTAIN on it.";
        Error::new(Code::ERRCODE_INSUFFICIENT_PRIVILEGE, message, hint)
    })
}

pub fn check_server() -> Result<(), Error> {
    // SAFETY: reads the transaction's state and a setting.
    if unsafe { pg_sys::XactReadOnly || pg_sys::DefaultXactReadOnly } {
        let message = "cannot shrink a table in a read-only transaction";
        let hint = "It updates rows. Run SET default_transaction_read_only = off first.";
        return Err(Error::new(Code::ERRCODE_READ_ONLY_SQL_TRANSACTION, message, hint));
    }
    compat::may_truncate(Some(true), None).then_some(()).ok_or_else(|| {
        let message = "cannot shrink a table while old_snapshot_threshold is set";
        let hint = "That setting forbids truncation. Turn it off, or use VACUUM FULL.";
        Error::new(Code::ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE, message, hint)
    })
}
