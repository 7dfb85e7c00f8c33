//! The rows of `vacuum_ext.bloat`.

use super::remedy::{Measured, Rebuilding, Remedy, Table};
use super::{heap, index};
use crate::inspect::heaps;
use crate::pg::Oid;
use crate::pg::catalog::{Class, Target};
use crate::pg::heap::Heap;
use crate::pg::index::Index;
use crate::pg::index::inspected::Inspected;
use crate::pg::process::lock::Wait;
use crate::pg::process::server::Server;
use crate::pg::runtime::error::{Code, Error, Place};
use crate::pg::runtime::memory::in_scratch_memory;
use crate::pg::runtime::transaction::attempt;
use crate::pg::sql::store;
use crate::pg::storage::relation::Unavailable;
use model::Block;
use model::inspect::bloat::wal::Footprint;
use model::inspect::bloat::waste::Bar;
use model::inspect::sample::Sampling;
use model::layout::page::PAGE_SIZE;
use model::policy::past::Past;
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
    wal_bytes: Option<u64>,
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

    fn with(self, pages: Block, needed: Option<Block>) -> Self {
        let bytes = |pages: Block| u64::from(pages) * PAGE_SIZE as u64;
        let wasted = needed.map(|needed| pages.saturating_sub(needed));
        let percent = |wasted| (f64::from(wasted) * 1e3 / f64::from(pages.max(1))).round() / 10.0;
        Self {
            bytes: Some(bytes(pages)),
            needed_bytes: needed.map(bytes),
            wasted_bytes: wasted.map(bytes),
            wasted_percent: wasted.map(percent),
            ..self
        }
    }
}

/// A row whose remedy depends on the whole table.
enum Pending {
    Heap(Measured),
    Index { name: String, how: Rebuilding, rebuilt: Block },
}

pub struct Report<'a> {
    sampling: Sampling,
    wait: Wait,
    past: &'a dyn Fn(&Heap) -> Past,
    rows: Vec<Bloat>,
    /// The table at hand, with the share of its TOAST table that a rewrite would drop.
    table: Option<(Oid, Table, f64)>,
    is_logged: bool,
    /// Each with its place in `rows`.
    pending: Vec<(usize, Pending)>,
}

impl<'a> Report<'a> {
    /// A relation whose lock is not to be had within `wait` gets a row without figures.
    pub fn new(sampling: Sampling, wait: Wait, past: &'a dyn Fn(&Heap) -> Past) -> Self {
        let (rows, pending) = (Vec::new(), Vec::new());
        Self { sampling, wait, past, rows, table: None, is_logged: true, pending }
    }

    /// Adds a heap and its indexes. Add a TOAST table straight after its table.
    pub fn add(&mut self, target: Target) -> Result<(), Error> {
        in_scratch_memory(|| {
            let class = heaps::class(target)?;
            if self.table.as_ref().is_none_or(|(table, ..)| *table != target.right_on) {
                self.advise();
                let table = heaps::open(Target::table(target.right_on, None), self.wait)?;
                self.is_logged = table.as_ref().is_some_and(|table| table.needs_wal());
                self.table = table.map(|table| (table.oid(), Table::of(&table), 0.0));
            }
            let kind = if class.is_toast { "toast" } else { "table" };
            let at = self.rows.len();
            let heap = heaps::open(target, self.wait)?;
            self.rows.push(Bloat::unmeasured(target.oid, kind, target.parent));
            heap.inspect(|heap| self.measure(heap, at));
            Ok(())
        })
    }

    fn measure(&mut self, heap: &Heap, at: usize) {
        let Some(size) = unless_damaged(&heap.class, || heap::measure(heap, self.sampling)) else {
            return;
        };
        let kept = match &mut self.table {
            Some((.., dropped)) if heap.class.is_toast => 1.0 - *dropped,
            Some((.., dropped)) => {
                *dropped = size.dropped_toast_share;
                1.0
            }
            None => 1.0,
        };
        let rewritten = (f64::from(size.rewritten) * kept).ceil() as Block;
        self.rows[at] = self.rows[at].clone().with(size.pages, Some(rewritten));

        let mut indexes = Vec::new();
        for oid in Index::oids(heap) {
            let row = Bloat::unmeasured(oid, "index", Some(heap.oid()));
            let index = match Inspected::open(oid, self.wait) {
                Err(Unavailable::Dropped) => continue,
                index => index.ok(),
            };
            let measure = |index: &Inspected| {
                let needed = || index::needed(index, (heap, &size), kept, self.sampling);
                unless_damaged(&index.class, || (index.pages(), needed()))
            };
            let Some(((pages, needed), index)) = index.as_ref().and_then(measure).zip(index) else {
                self.rows.push(row);
                continue;
            };
            let rebuilt = needed.map_or(pages, |needed| needed.rebuilt);
            indexes.push((pages, rebuilt));
            if let Some((_, table, _)) = &self.table
                && Bar::REMEDY.is_passed(pages, rebuilt)
            {
                let (name, how) = (index.name().into(), table.rebuilding(&index, heap));
                self.pending.push((self.rows.len(), Pending::Index { name, how, rebuilt }));
            }
            self.rows.push(row.with(pages, needed.map(|needed| needed.rewritten)));
        }
        let footprint = Footprint {
            pages: size.pages,
            packed: size.packed,
            rewritten,
            rows: size.rows,
            rows_to_move: size.rows_to_move,
            pages_to_empty: size.pages_to_empty,
            dirty_pages: size.dirty_pages,
            hint_images: size.hint_images,
            indexes,
            has_images: Server::now().writes_page_images,
        };
        let stuck = (self.past)(heap)
            .stuck
            .filter(|stuck| stuck.holds(size.pages, size.packed, store::clock()));
        let measured = Measured { size, footprint, may_truncate: heap.may_truncate(None), stuck };
        self.pending.push((at, Pending::Heap(measured)));
    }

    /// Gives the rows of the table at hand their remedies.
    fn advise(&mut self) {
        let pending = std::mem::take(&mut self.pending);
        let Some((_, table, _)) = self.table.take() else { return };
        let heaps = Vec::from_iter(pending.iter().filter_map(|(_, row)| match row {
            Pending::Heap(heap) => Some(heap),
            Pending::Index { .. } => None,
        }));
        for (at, row) in &pending {
            let remedy = match row {
                Pending::Heap(heap) => table.for_heap(heap, &heaps),
                Pending::Index { name, how, rebuilt } => Some(table.for_index(
                    name,
                    *how,
                    f64::from(*rebuilt) * PAGE_SIZE as f64,
                    &heaps,
                )),
            };
            if let Some(Remedy { statement, wal_bytes }) = remedy {
                self.rows[*at].remedy = Some(statement);
                self.rows[*at].wal_bytes = Some(if self.is_logged { wal_bytes as u64 } else { 0 });
            }
        }
    }

    /// Most waste first.
    pub fn finish(mut self) -> Vec<Bloat> {
        self.advise();
        self.rows.sort_by_key(|row| std::cmp::Reverse((row.wasted_bytes, row.bytes)));
        self.rows
    }
}

/// One relation that cannot be read must not hide all the others.
fn unless_damaged<R>(relation: &Class, measure: impl FnOnce() -> R) -> Option<R> {
    let unreadable = [
        Code::ERRCODE_DATA_CORRUPTED,
        Code::ERRCODE_INDEX_CORRUPTED,
        Code::ERRCODE_IO_ERROR,
        Code::ERRCODE_UNDEFINED_FILE,
    ];
    let _place = Place(|| format!("While measuring {}.", relation.name));
    match attempt(measure) {
        Err(error) if unreadable.contains(&error.code) => {
            let message = format!("{} has no figures: {}", relation.name, error.message);
            let hint = "Check it with the amcheck extension. REINDEX mends an index.";
            Error::new(error.code, message, hint).warn();
            None
        }
        measured => Some(measured.unwrap_or_else(|error| error.raise())),
    }
}
