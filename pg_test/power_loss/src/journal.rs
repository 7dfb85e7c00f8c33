//! A file's journal: what each write since its last sync has replaced. The library appends to it,
//! and `pg_test/support/power.rs` reads it.

use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;

/// The environment variable that names the journals' directory.
pub const DIRECTORY: &str = "VACUUM_EXT_UNSYNCED";

/// It follows a rename, and is not that of an earlier file with the same inode.
pub fn name(file: &Metadata) -> String {
    let born = file.created().expect("a file system that records when a file was made");
    let born = born.duration_since(std::time::UNIX_EPOCH).unwrap();
    format!("{}-{}", file.ino(), born.as_nanos())
}

pub struct Entry<'a> {
    /// The file's, before the change.
    pub length: u64,
    pub offset: u64,
    /// Zeros past the file's end.
    pub bytes: &'a [u8],
}

impl<'a> Entry<'a> {
    pub fn encode(&self) -> Vec<u8> {
        let header = [self.length, self.offset, self.bytes.len() as u64].map(u64::to_le_bytes);
        [header.as_flattened(), self.bytes].concat()
    }

    /// Takes the first entry off `journal`.
    pub fn decode(journal: &mut &'a [u8]) -> Option<Self> {
        let mut number = || Some(u64::from_le_bytes(journal.split_off(..8)?.try_into().ok()?));
        let (length, offset, count) = (number()?, number()?, number()?);
        Some(Self { length, offset, bytes: journal.split_off(..count as usize)? })
    }
}
