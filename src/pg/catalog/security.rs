//! Who may vacuum a table, and as whom its index expressions run.

use super::Class;
use crate::pg::runtime::error::{Code, Error};
use crate::pg::runtime::text;
use crate::pg::{Oid, compat};
use pgrx::pg_sys;
use std::ffi::{CStr, CString};

/// The role whose rights apply now, and its name.
pub fn current_role() -> (Oid, String) {
    // SAFETY: a catalog lookup by value, which returns a C string.
    unsafe {
        let role = pg_sys::GetUserId();
        (role, text::from_server(pg_sys::GetUserNameFromId(role, false)))
    }
}

pub fn is_superuser() -> bool {
    // SAFETY: a catalog lookup.
    unsafe { pg_sys::superuser() }
}

/// Who has logged in.
pub fn login_role() -> Oid {
    // SAFETY: a variable of this process.
    unsafe { pg_sys::GetAuthenticatedUserId() }
}

pub fn role_exists(role: Oid) -> bool {
    // SAFETY: a catalog lookup by value.
    !unsafe { pg_sys::GetUserNameFromId(role, true) }.is_null()
}

/// Whether the role may see what goes on in other databases.
pub fn may_read_all_stats() -> bool {
    // SAFETY: a catalog lookup by value.
    unsafe { pg_sys::has_privs_of_role(pg_sys::GetUserId(), pg_sys::ROLE_PG_READ_ALL_STATS.into()) }
}

/// The role for that came with 18.
pub fn may_signal_autovacuum() -> bool {
    // SAFETY: catalog lookups by a C string and by value.
    unsafe {
        let role = pg_sys::get_role_oid(c"pg_signal_autovacuum_worker".as_ptr(), true);
        pg_sys::superuser()
            || (role != Oid::INVALID && pg_sys::has_privs_of_role(pg_sys::GetUserId(), role))
    }
}

pub fn may_vacuum(class: &Class) -> bool {
    compat::may_vacuum(class.oid, class.is_shared)
}

pub fn check_may_vacuum(class: &Class) -> Result<(), Error> {
    may_vacuum(class).then_some(()).ok_or_else(|| {
        let message = format!("permission denied to vacuum {}", class.name);
        Error::new(Code::ERRCODE_INSUFFICIENT_PRIVILEGE, message, compat::HOW_TO_GET_THE_RIGHT)
    })
}

/// Monitoring roles may look at any table's pages, as they may with `pg_visibility`.
pub fn check_may_inspect(class: &Class) -> Result<(), Error> {
    let monitors = Oid::from(pg_sys::ROLE_PG_STAT_SCAN_TABLES);
    // SAFETY: a catalog lookup by value.
    let allowed =
        may_vacuum(class) || unsafe { pg_sys::has_privs_of_role(pg_sys::GetUserId(), monitors) };
    allowed.then_some(()).ok_or_else(|| {
        let message = format!("permission denied to inspect {}", class.name);
        let hint = "Run it as a role that may vacuum the table, or GRANT pg_stat_scan_tables.";
        Error::new(Code::ERRCODE_INSUFFICIENT_PRIVILEGE, message, hint)
    })
}

const SAFE_PATH: &CStr = c"pg_catalog, pg_temp";

/// Which search path index expressions see.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SearchPath {
    Catalog,
    /// What this server's `VACUUM` and `REINDEX` show them: the caller's, before 17.
    AsInCore,
}

/// Whether both of those are the same path.
pub const HAS_ONE_SEARCH_PATH: bool = compat::RESTRICTS_SEARCH_PATH;

/// Runs `body` as the relation's owner.
pub fn as_owner_of<R>(relation: &Class, path: SearchPath, body: impl FnOnce() -> R) -> R {
    let path = match path == SearchPath::AsInCore && !compat::RESTRICTS_SEARCH_PATH {
        // SAFETY: the setting's value is a C string.
        true => unsafe { CStr::from_ptr(pg_sys::namespace_search_path) },
        false => SAFE_PATH,
    };
    as_role_with_path(relation.owner, &CString::from(path), || {
        crate::pg::runtime::settings::save_overwritten();
        body()
    })
}

pub fn with_safe_path<R>(body: impl FnOnce() -> R) -> R {
    crate::pg::runtime::settings::with(c"search_path", SAFE_PATH, body)
}

/// Runs `body` as `role`, with a search path that only the catalog is on.
pub(in crate::pg) fn as_role<R>(role: Oid, body: impl FnOnce() -> R) -> R {
    as_role_with_path(role, SAFE_PATH, body)
}

/// Undoes whatever `body` sets. After an error the abort does the undoing.
fn as_role_with_path<R>(role: Oid, path: &CStr, body: impl FnOnce() -> R) -> R {
    let (mut caller, mut context) = (pg_sys::InvalidOid, 0);
    // SAFETY: changes this process's identity, and changes it back.
    unsafe {
        pg_sys::GetUserIdAndSecContext(&mut caller, &mut context);
        pg_sys::SetUserIdAndSecContext(
            role,
            context | pg_sys::SECURITY_RESTRICTED_OPERATION as i32,
        );
        let result = crate::pg::runtime::settings::with(c"search_path", path, body);
        pg_sys::SetUserIdAndSecContext(caller, context);
        result
    }
}
