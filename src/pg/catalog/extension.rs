//! The extension in this database: its version, its update, and a guard against `DROP EXTENSION`.

use super::security;
use crate::pg::Oid;
use crate::pg::runtime::error::{Code, Error, entry};
use crate::pg::runtime::text;
use once_cell::sync::OnceCell;
use pgrx::pg_sys::{self, ObjectAccessType};
use std::ffi::{CStr, c_int, c_void};

/// Of the extension, and of its schema.
pub(in crate::pg) const NAME: &CStr = c"vacuum_ext";

const VERSION: &str = env!("CARGO_PKG_VERSION");

/// The version of this database's SQL, if it is older than the library.
pub fn older_version() -> Option<String> {
    // SAFETY: a catalog lookup by a C string.
    let oid = unsafe { pg_sys::get_extension_oid(NAME.as_ptr(), true) };
    let (by_oid, mut installed) = (Some((pg_sys::ExtensionOidIndexId.into(), oid)), None);
    // SAFETY: the scan has locked the catalog, and the version is text that is never NULL.
    super::scan(pg_sys::ExtensionRelationId, by_oid, |row| unsafe {
        let catalog = pgrx::PgRelation::open(pg_sys::ExtensionRelationId);
        let (column, mut is_null) = (pg_sys::Anum_pg_extension_extversion as c_int, false);
        let version = pg_sys::heap_getattr(row, column, catalog.rd_att, &mut is_null);
        installed = Some(text::from_server(pg_sys::text_to_cstring(version.cast_mut_ptr())));
    });
    let numbers = |version: &str| -> Option<Vec<u32>> {
        version.split('.').map(|number| number.parse().ok()).collect()
    };
    installed.filter(|installed| numbers(installed).is_some_and(|old| Some(old) < numbers(VERSION)))
}

pub fn warn_if_update_is_due() {
    let Some(installed) = older_version() else { return };
    let (_, database, _) = super::this_database();
    Error::new(
        Code::ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
        format!("the update of vacuum_ext from {installed} to {VERSION} is due in {database}"),
        "Run ALTER EXTENSION vacuum_ext UPDATE there. Until then, runs may not be recorded.",
    )
    .warn();
}

/// Lets an update script run a `GRANT` or `REVOKE` as if `role` had typed it. The server takes a
/// script's own grants for the extension's initial ones, which `pg_dump` leaves out, and SQL has
/// no way to undo that: `ALTER EXTENSION ADD` records them too.
pub fn run_outside_script(role: Oid, command: &str) {
    let command = text::to_server(command);
    // SAFETY: a variable of this process, which the server clears when a script fails. The abort
    // also ends the connection to SPI.
    unsafe {
        if !pg_sys::creating_extension || !pg_sys::superuser() {
            let message = "only an update of vacuum_ext may call this function";
            Error::new(Code::ERRCODE_INSUFFICIENT_PRIVILEGE, message, "Use GRANT.").raise();
        }
        pg_sys::creating_extension = false;
        security::as_role(role, || {
            pg_sys::SPI_connect();
            assert_eq!(
                pg_sys::SPI_execute(command.as_ptr(), false, 0),
                pg_sys::SPI_OK_UTILITY as i32
            );
            pg_sys::SPI_finish();
        });
        pg_sys::creating_extension = true;
    }
}

static NEXT_HOOK: OnceCell<pg_sys::object_access_hook_type> = OnceCell::new();

/// Keeps the function that is being called, and the rest of the extension, until the transaction
/// ends. From now on this connection does so as soon as a statement names our schema, which is
/// before the parser looks the function up.
///
/// The server locks neither a function nor its result type, and fails with an internal error if
/// one of them goes while a call is parsed, planned or run.
pub(in crate::pg) fn hold_for_call(function: Oid) {
    // SAFETY: a variable of this single-threaded process.
    NEXT_HOOK.get_or_init(|| unsafe { (&raw mut pg_sys::object_access_hook).replace(Some(hook)) });
    hold();
    // SAFETY: a catalog lookup by value.
    if unsafe { pg_sys::get_func_name(function) }.is_null() {
        let hint = "Run CREATE EXTENSION vacuum_ext, and then the statement again.";
        Error::new(Code::ERRCODE_UNDEFINED_FUNCTION, "vacuum_ext has been dropped", hint).raise();
    }
}

/// This is the first lock that `DROP EXTENSION` takes.
fn hold() {
    // SAFETY: a catalog lookup by a C string, and a lock by value.
    unsafe {
        let extension = pg_sys::get_extension_oid(NAME.as_ptr(), true);
        if extension != pg_sys::InvalidOid {
            let mode = pg_sys::AccessShareLock as pg_sys::LOCKMODE;
            pg_sys::LockDatabaseObject(pg_sys::ExtensionRelationId, extension, 0, mode);
        }
    }
}

unsafe extern "C-unwind" fn hook(
    access: ObjectAccessType::Type,
    class: Oid,
    object: Oid,
    part: c_int,
    argument: *mut c_void,
) {
    // SAFETY: the server's own arguments go on unchanged, and no value here has a destructor. A
    // search has this argument, whose flag tells a qualified name from the search path.
    unsafe {
        if let Some(Some(next)) = NEXT_HOOK.get() {
            next(access, class, object, part, argument);
        }
        if access == ObjectAccessType::OAT_NAMESPACE_SEARCH
            && (*argument.cast::<pg_sys::ObjectAccessNamespaceSearch>()).ereport_on_violation
        {
            entry(|| {
                if pg_sys::get_namespace_oid(NAME.as_ptr(), true) == object {
                    hold();
                }
            });
        }
    }
}
