//! Words that several jobs need for their messages.

use crate::pg::Oid;
use crate::pg::catalog::Class;
use crate::pg::runtime::error::{Code, Error};
use crate::pg::runtime::memory::in_scratch_memory;

pub fn name_of(relation: Oid) -> String {
    let class = in_scratch_memory(|| Class::find(relation));
    class.map_or("a table".into(), |class| class.name)
}

/// A table that has been dropped meanwhile needs no word.
pub fn skipped(refusal: Error) {
    if refusal.code != Code::ERRCODE_UNDEFINED_TABLE {
        Error { message: format!("{}, so it is skipped", refusal.message), ..refusal }.warn();
    }
}
