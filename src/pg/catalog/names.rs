//! Matches the names of relations with the server's regular expressions.

use crate::pg::Oid;
use crate::pg::runtime::text;
use model::pattern::{Part, Pattern};
use pgrx::pg_sys;

pub struct Name {
    pub schema: String,
    pub table: String,
    is_on_search_path: bool,
}

impl Name {
    /// `None` if the relation has been dropped.
    pub fn of(relation: Oid) -> Option<Name> {
        // SAFETY: catalog lookups, each of which returns a C string or null.
        unsafe {
            let table = pg_sys::get_rel_name(relation);
            let schema = pg_sys::get_namespace_name(pg_sys::get_rel_namespace(relation));
            (!table.is_null() && !schema.is_null()).then(|| Name {
                schema: text::from_server(schema),
                table: text::from_server(table),
                is_on_search_path: pg_sys::RelnameGetRelid(table) == relation,
            })
        }
    }

    /// The pattern's database is for the caller to judge.
    pub fn matches(&self, pattern: &Pattern) -> bool {
        (pattern.schema.as_ref()).map_or(self.is_on_search_path, |s| is_match(&self.schema, s))
            && is_match(&self.table, &pattern.table)
    }
}

/// Raises the server's error if the part is not a regular expression.
pub fn is_match(name: &str, part: &Part) -> bool {
    let expression = match part {
        Part::Any => return true,
        Part::Exactly(wanted) => return name == wanted,
        Part::Like { expression, .. } => expression,
    };
    let operator = Oid::from(pg_sys::F_TEXTREGEXEQ);
    // SAFETY: calls `text ~ text` with two values that are freed afterwards.
    unsafe {
        let [name, expression] =
            [name, expression].map(|s| pg_sys::cstring_to_text(text::to_server(s).as_ptr()));
        let collation = pg_sys::C_COLLATION_OID;
        let found =
            pg_sys::OidFunctionCall2Coll(operator, collation, name.into(), expression.into());
        pg_sys::pfree(name.cast());
        pg_sys::pfree(expression.cast());
        found.value() != 0
    }
}
