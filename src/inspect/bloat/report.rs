//! The rows of `vacuum_ext.bloat`.

use super::heap::{self, HeapSize};
use super::index;
use crate::inspect::heaps;
use crate::pg::Oid;
use crate::pg::catalog::{Class, Target};
use crate::pg::heap::Heap;
use crate::pg::heap::moving::refusals;
use crate::pg::index::Index;
use crate::pg::index::inspected::Inspected;
use crate::pg::process::lock::Wait;
use crate::pg::runtime::error::Error;
use crate::pg::runtime::memory::in_scratch_memory;
use crate::pg::storage::relation::Unavailable;
use model::Block;
use model::inspect::bloat::waste::Bar;
use model::inspect::sample::Sampling;
use model::layout::page::PAGE_SIZE;
use serde::Serialize;

/// The columns of `vacuum_ext.relation_bloat`.
#[derive(Clone, Default, Serialize)]
pub struct Bloat {
    relation: u32,
    kind: &'static str,
    parent: Option<u32>,
    bytes: Option<u64>,
    needed_bytes: Option<u64>,
    wasted_bytes: Option<u64>,
    wasted_percent: Option<f64>,
    remedy: Option<String>,
}

impl Bloat {
    fn unmeasured(relation: Oid, kind: &'static str, parent: Option<Oid>) -> Self {
        Self {
            relation: relation.to_u32(),
            kind,
            parent: parent.map(Oid::to_u32),
            ..Self::default()
        }
    }

    fn with(self, pages: Block, needed: Option<Block>, remedy: Option<String>) -> Self {
        let bytes = |pages: Block| u64::from(pages) * PAGE_SIZE as u64;
        let wasted = needed.map(|needed| pages.saturating_sub(needed));
        let percent = |wasted| (f64::from(wasted) * 1e3 / f64::from(pages.max(1))).round() / 10.0;
        Self {
            bytes: Some(bytes(pages)),
            needed_bytes: needed.map(bytes),
            wasted_bytes: wasted.map(bytes),
            wasted_percent: wasted.map(percent),
            remedy,
            ..self
        }
    }
}

pub struct Report {
    sampling: Sampling,
    wait: Wait,
    rows: Vec<Bloat>,
    /// The last table, with the share of its TOAST table that a rewrite would drop.
    last_table: Option<(Oid, f64)>,
}

impl Report {
    /// A relation whose lock is not to be had within `wait` gets a row without figures.
    pub fn new(sampling: Sampling, wait: Wait) -> Self {
        Self { sampling, wait, rows: Vec::new(), last_table: None }
    }

    /// Adds a heap and its indexes. Add a TOAST table straight after its table.
    pub fn add(&mut self, target: Target) -> Result<(), Error> {
        in_scratch_memory(|| {
            let kind = if heaps::class(target)?.is_toast { "toast" } else { "table" };
            let row = Bloat::unmeasured(target.oid, kind, target.parent);
            match heaps::open(target, self.wait)? {
                Some(heap) => self.measure(target, &heap, row),
                None => self.rows.push(row),
            }
            Ok(())
        })
    }

    fn measure(&mut self, target: Target, heap: &Heap, row: Bloat) {
        let size = heap::measure(heap, self.sampling);
        let last_table = self.last_table.replace((target.oid, size.dropped_toast_share));
        let own_table =
            last_table.filter(|(table, _)| heap.class.is_toast && *table == target.right_on);
        let kept = 1.0 - own_table.map_or(0.0, |(_, dropped)| dropped);
        let needed = (f64::from(size.rewritten) * kept).ceil() as Block;
        let table = Class::find(target.right_on);
        let remedy = table.as_ref().and_then(|table| heap_remedy(table, &size));
        self.rows.push(row.with(size.pages, Some(needed), remedy));

        for oid in Index::oids(heap) {
            let row = Bloat::unmeasured(oid, "index", Some(target.oid));
            let index = match Inspected::open(oid, self.wait) {
                Ok(index) => index,
                Err(Unavailable::Dropped) => continue,
                Err(Unavailable::Locked) => {
                    self.rows.push(row);
                    continue;
                }
            };
            let (pages, needed) =
                (index.pages(), index::needed(&index, (heap, &size), kept, self.sampling));
            let pays = needed.is_some_and(|needed| Bar::REMEDY.is_passed(pages, needed.rebuilt))
                && index::can_rebuild_concurrently(&index, heap);
            let remedy = pays.then(|| format!("REINDEX INDEX CONCURRENTLY {}", index.name()));
            self.rows.push(row.with(pages, needed.map(|needed| needed.rewritten), remedy));
        }
    }

    /// Most waste first.
    pub fn finish(mut self) -> Vec<Bloat> {
        self.rows.sort_by_key(|row| std::cmp::Reverse((row.wasted_bytes, row.bytes)));
        self.rows
    }
}

fn heap_remedy(table: &Class, size: &HeapSize) -> Option<String> {
    if !Bar::REMEDY.is_passed(size.pages, size.packed) {
        return None;
    }
    let name = literal(table);
    if !Bar::REMEDY.is_passed(size.occupied_end, size.packed) {
        return Some(format!(
            "CALL vacuum_ext.run({name}, strategy => 'complete', truncate => true)"
        ));
    }
    refusals::check_kind(table).ok().map(|()| format!("CALL vacuum_ext.shrink({name})"))
}

/// Reads the same whatever `standard_conforming_strings` is.
fn literal(table: &Class) -> String {
    let prefix = if table.name.contains('\\') { "E" } else { "" };
    format!("{prefix}'{}'", table.name.replace('\\', "\\\\").replace('\'', "''"))
}
