//! Keeps `DROP EXTENSION` from removing our objects under a statement that uses them.
//!
//! The server locks neither a function nor its result type, and fails with an internal error if
//! one of them goes while a call is parsed, planned or run.

use crate::pg::Oid;
use crate::pg::runtime::error::{Code, Error, entry};
use once_cell::sync::OnceCell;
use pgrx::pg_sys::{self, ObjectAccessType};
use std::ffi::{CStr, c_int, c_void};

/// Of the extension, and of its schema.
pub(in crate::pg) const NAME: &CStr = c"vacuum_ext";

static NEXT_HOOK: OnceCell<pg_sys::object_access_hook_type> = OnceCell::new();

/// Keeps the function that is being called, and the rest of the extension, until the transaction
/// ends. From now on this connection does so as soon as a statement names our schema, which is
/// before the parser looks the function up.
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
