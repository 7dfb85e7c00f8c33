//! Reads what runs have left for the next ones. There is none where the store cannot be read.
//!
//! These need a snapshot, and not one of `each_vacuum`. They work on a standby.

use crate::pg::Oid;
use crate::pg::heap::Heap;
use crate::pg::sql::store::log::{Entry, Key, Log};
use crate::pg::sql::store::{self, Store};
use model::policy::memory::Memory;
use model::policy::past::Past;
use model::schedule::waits::Waits;
use std::collections::HashMap;

/// The places of three rows that are about no heap. No relation has so low an OID.
pub(super) const WAITS: Key = Key::here(Oid::INVALID);
pub(super) const BYTES_WRITTEN: Key = Key::here(Oid::from_u32(1));
pub const CHARTER: Key = Key::here(Oid::from_u32(2));

#[derive(Debug, Default)]
pub struct States(pub HashMap<Oid, Memory>);

fn read(entry: &Entry) -> Option<Memory> {
    entry.json("state").filter(Memory::is_readable)
}

impl States {
    /// An invalid OID stands for this database.
    pub fn in_database(database: Oid) -> Self {
        Self::find(|log| log.all_newest(database, read))
    }

    pub fn of(heaps: impl IntoIterator<Item = Oid>) -> Self {
        let newest = |log: &Log, heap| (heap, log.newest(Key::here(heap), read).flatten());
        Self::find(|log| heaps.into_iter().map(|heap| newest(log, heap)).collect())
    }

    fn find(find: impl FnOnce(&Log) -> Vec<(Oid, Option<Memory>)>) -> Self {
        let found = Store::read_state(find).ok().flatten().unwrap_or_default();
        Self(found.into_iter().filter_map(|(heap, memory)| Some((heap, memory?))).collect())
    }

    /// Takes in what a job has kept of a heap, unless ours is newer.
    pub fn offer(&mut self, heap: Oid, memory: Memory) {
        if self.0.get(&heap).is_none_or(|own| memory.is_newer_than(own)) {
            self.0.insert(heap, memory);
        }
    }

    pub fn past(&self, heap: &Heap) -> Past {
        let file = store::file(heap.filenode());
        self.0.get(&heap.oid()).map(|memory| memory.past(file)).unwrap_or_default()
    }

    pub fn next_block(&self, heap: Oid) -> Option<model::Block> {
        self.0.get(&heap)?.next_block()
    }

    pub fn take(&mut self, heap: Oid) -> Memory {
        self.0.remove(&heap).unwrap_or_default()
    }
}

pub fn waits_in(log: &Log) -> Waits {
    log.newest(WAITS, |entry| entry.json("state")).flatten().unwrap_or_default()
}
