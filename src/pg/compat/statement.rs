//! What the `VACUUM` statement means.

use pgrx::pg_sys::{self, Oid};

/// Options that only later versions have.
pub const LATER_OPTIONS: &[&str] = match cfg!(feature = "pg15") {
    true => &["buffer_usage_limit", "process_main", "skip_database_stats", "only_database_stats"],
    false => &[],
};

/// Whether a table's name stands for the tables that inherit from it too.
pub const VACUUMS_CHILDREN: bool = cfg!(feature = "pg18");

/// Whether a `VACUUM` of the database warns about others' indexes and views as well.
pub const WARNS_OF_EVERY_RELATION: bool = cfg!(feature = "pg15");

/// Whether `VACUUM` hides the caller's search path from index expressions.
pub const RESTRICTS_SEARCH_PATH: bool = cfg!(any(feature = "pg17", feature = "pg18"));

/// # Safety
/// `form` is the relation's `pg_class` row.
pub unsafe fn may_vacuum_or_warn(oid: Oid, form: pg_sys::Form_pg_class) -> bool {
    #[cfg(any(feature = "pg17", feature = "pg18"))]
    use pg_sys::vacuum_is_permitted_for_relation as check;
    #[cfg(any(feature = "pg15", feature = "pg16"))]
    use pg_sys::vacuum_is_relation_owner as check;
    // SAFETY: the caller's promise.
    unsafe { check(oid, form, pg_sys::VACOPT_VACUUM) }
}
