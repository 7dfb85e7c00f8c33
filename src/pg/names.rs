//! Matches the names of relations with the server's regular expressions.

use super::{Oid, text};
use crate::model::pattern::Pattern;
use pgrx::pg_sys;
use std::ffi::{CStr, CString};

pub struct Name {
    schema: CString,
    table: CString,
    is_on_search_path: bool,
}

impl Name {
    /// `None` if the relation has been dropped.
    pub fn of(relation: Oid) -> Option<Name> {
        // SAFETY: catalog lookups, each of which returns a C string or null.
        unsafe {
            let copy = |name: *mut std::ffi::c_char| {
                name.as_ref().map(|name| CStr::from_ptr(name).to_owned())
            };
            let table = copy(pg_sys::get_rel_name(relation))?;
            let schema = copy(pg_sys::get_namespace_name(pg_sys::get_rel_namespace(relation)))?;
            let is_on_search_path = pg_sys::RelnameGetRelid(table.as_ptr()) == relation;
            Some(Name { schema, table, is_on_search_path })
        }
    }

    pub fn matches(&self, pattern: &Pattern) -> bool {
        (pattern.schema.as_ref()).map_or(self.is_on_search_path, |s| is_match(&self.schema, s))
            && is_match(&self.table, &pattern.table)
    }
}

/// Raises the server's error if `expression` is not a regular expression.
pub fn is_match(name: &CStr, expression: &str) -> bool {
    let (operator, expression) = (Oid::from(pg_sys::F_TEXTREGEXEQ), text::to_server(expression));
    // SAFETY: calls `text ~ text` with two values that are freed afterwards.
    unsafe {
        let [name, expression] = [name, &expression].map(|s| pg_sys::cstring_to_text(s.as_ptr()));
        let collation = pg_sys::C_COLLATION_OID;
        let found =
            pg_sys::OidFunctionCall2Coll(operator, collation, name.into(), expression.into());
        pg_sys::pfree(name.cast());
        pg_sys::pfree(expression.cast());
        found.value() != 0
    }
}
