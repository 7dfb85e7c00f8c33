//! Whether a table's failure comes from damage, and what mends that.

use crate::pg::Oid;
use crate::pg::catalog::{Class, Target};
use crate::pg::index::Index;
use crate::pg::process::lock::{Lock, Wait};
use crate::pg::runtime::error::{Code, Error};
use crate::pg::runtime::memory::in_scratch_memory;
use crate::pg::storage::relation::Relation;

pub enum Damage {
    /// With what to rebuild, as `REINDEX` takes it.
    Index(String),
    Rows,
}

impl Damage {
    /// The server translates its messages, so this goes by codes, names and paths.
    pub fn behind(error: &Error, heap: Target) -> Option<Self> {
        let text = format!("{}\n{}", error.message, error.detail.as_deref().unwrap_or_default());
        let index = || in_scratch_memory(|| index_in(&text, heap.oid));
        // A row has an ID of which the server no longer knows anything.
        let is_forgotten =
            ["pg_xact/", "pg_multixact/", "MultiXactId "].iter().any(|w| text.contains(w));
        match error.code {
            Code::ERRCODE_INDEX_CORRUPTED => {
                let table = || in_scratch_memory(|| Class::find(heap.oid));
                index().or_else(|| Some(Self::Index(format!("TABLE {}", table()?.name))))
            }
            Code::ERRCODE_DATA_CORRUPTED => index().or(Some(Self::Rows)),
            Code::ERRCODE_UNDEFINED_FILE | Code::ERRCODE_INTERNAL_ERROR if is_forgotten => {
                Some(Self::Rows)
            }
            Code::ERRCODE_UNDEFINED_FILE | Code::ERRCODE_IO_ERROR => index(),
            _ => None,
        }
    }

    pub fn remedy(&self) -> String {
        match self {
            Self::Index(what) => format!("An index is damaged. Rebuild it with REINDEX {what}."),
            Self::Rows => {
                "The table is damaged. Find the rows with verify_heapam of the extension \
                           amcheck, and restore them, or freeze or remove them with pg_surgery."
                    .into()
            }
        }
    }
}

/// The heap's index that `text` names: as the place of our error, or by its file.
fn index_in(text: &str, heap: Oid) -> Option<Damage> {
    let open = |oid| Relation::open(oid, Lock::Inspect, Wait::No).ok();
    let is_named = |index: &Relation| {
        let (place, file) = (format!(" {}.", index.name()), format!("/{}", index.filenode()));
        let ends_path = |after: &str| !after.starts_with(|c: char| c.is_ascii_digit() || c == '/');
        text.ends_with(&place) || text.split(&file).skip(1).any(ends_path)
    };
    let heap = open(heap)?;
    let index = Index::oids(&heap).into_iter().filter_map(open).find(is_named)?;
    Some(Damage::Index(format!("INDEX {}", index.name())))
}
