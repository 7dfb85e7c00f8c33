//! Chooses the statement that gives a relation's waste back, and says what it costs.

use super::heap::HeapSize;
use super::movability::{Movability, Obstacle};
use crate::pg::catalog::Class;
use crate::pg::catalog::replication::Incoming;
use crate::pg::heap::Heap;
use crate::pg::heap::moving::refusals;
use crate::pg::index::inspected::Inspected;
use model::inspect::bloat::wal::Footprint;
use model::inspect::bloat::waste::{Bar, Stuck};

const TRUNCATES: &str = "this overrides vacuum_truncate = false: the brief exclusive lock for \
                         truncating can cancel queries on a standby";

pub struct Remedy {
    pub statement: String,
    pub wal_bytes: f64,
}

impl Remedy {
    /// The comment holds no name, which could end it.
    fn new(statement: String, comment: Option<String>, wal_bytes: f64) -> Self {
        let comment = comment.map(|comment| format!(" /* {comment} */")).unwrap_or_default();
        Self { statement: statement + &comment, wal_bytes }
    }
}

/// What decides the remedies of a table, its TOAST table and their indexes.
pub struct Table {
    class: Class,
    /// `shrink` takes a relation of its kind.
    can_shrink: bool,
    obstacle: Option<Obstacle>,
    may_be_subscribed: bool,
    is_partition: bool,
    /// A rewrite fails if a TOASTed value of this column does not fit into a row.
    plain_column: Option<String>,
}

/// One of the two heaps.
pub struct Measured {
    pub size: HeapSize,
    /// Its `rewritten` leaves out the values of dropped columns.
    pub footprint: Footprint,
    pub may_truncate: bool,
    pub stuck: Option<Stuck>,
}

/// How an index can be rebuilt.
#[derive(Clone, Copy)]
pub enum Rebuilding {
    Concurrently,
    /// `REINDEX CONCURRENTLY` would fail the application's statements, or lose replicated changes.
    OnlyByShrink,
    /// It can fail two upserts that race for the same new key.
    BetterByShrink,
    OnlyUnderLock,
}

impl Table {
    pub fn of(heap: &Heap) -> Self {
        let (class, incoming) = (heap.class.clone(), Incoming::of(&heap.class));
        let can_shrink = refusals::check_kind(&class).is_ok();
        let obstacle = can_shrink.then(|| Movability::of(heap, incoming, true).obstacle).flatten();
        let may_be_subscribed = can_shrink && incoming.is_possible();
        let is_partition = class.partition_of().is_some();
        Self {
            class,
            can_shrink,
            obstacle,
            may_be_subscribed,
            is_partition,
            plain_column: heap.column_made_plain(),
        }
    }

    pub fn rebuilding(&self, index: &Inspected, heap: &Heap) -> Rebuilding {
        let is_arbiter = index.is_unique() && self.is_partition;
        if !super::index::can_rebuild_concurrently(index, heap) {
            Rebuilding::OnlyUnderLock
        } else if !heap.class.is_toast
            && (index.is_deferrable() || is_arbiter || self.may_be_subscribed)
        {
            Rebuilding::OnlyByShrink
        } else if !heap.class.is_toast && index.is_unique() {
            Rebuilding::BetterByShrink
        } else {
            Rebuilding::Concurrently
        }
    }

    /// `all` are the table's heaps.
    pub fn for_heap(&self, heap: &Measured, all: &[&Measured]) -> Option<Remedy> {
        let Measured { size, footprint, stuck, .. } = heap;
        let rewrite_wal: f64 = all.iter().map(|heap| heap.footprint.rewrite_wal()).sum();
        let hint_wal: f64 = all.iter().map(|heap| heap.footprint.hint_wal()).sum();
        let has_values = all.get(1).is_some_and(|toast| toast.size.rows > 0.0);
        let rewrite = |why: &str| match self.plain_column.as_ref().filter(|_| has_values) {
            Some(column) => Some(self.allow_toast(column)),
            None => Some(self.rewrite(why, rewrite_wal + hint_wal)),
        };
        let is_busy = matches!(stuck, Some(Stuck::Busy { .. }));
        if is_busy || !Bar::REMEDY.is_passed(size.pages, size.packed.min(footprint.rewritten)) {
            return None;
        }
        if Bar::REMEDY.is_passed(size.packed, footprint.rewritten) {
            return rewrite("only a rewrite removes the data of dropped columns");
        }
        if !Bar::REMEDY.is_passed(size.occupied_end, size.packed) {
            let name = self.literal();
            let call =
                format!("CALL vacuum_ext.run({name}, strategy => 'complete', truncate => true)");
            let comment = (!heap.may_truncate).then(|| TRUNCATES.into());
            return Some(Remedy::new(call, comment, footprint.vacuum_wal()));
        }
        match (&self.obstacle, stuck) {
            _ if !self.can_shrink => rewrite("shrink cannot move the rows of such a relation"),
            (Some(obstacle), _) => rewrite(&format!("the table {}", obstacle.cause())),
            (_, Some(_)) => rewrite("shrink has found something at its end that it cannot move"),
            _ if footprint.is_far_cheaper_to_rewrite(rewrite_wal) => rewrite(&format!(
                "shrink would write about {:.0} MB of WAL instead, and pg_repack rewrites online",
                footprint.shrink_wal() / 1e6
            )),
            _ => Some(self.shrink(all)),
        }
    }

    pub fn for_index(&self, name: &str, how: Rebuilding, bytes: f64, all: &[&Measured]) -> Remedy {
        // The build reads the table.
        let bytes = bytes + all.first().map_or(0.0, |table| table.footprint.hint_wal());
        let would_be_refused =
            self.obstacle.is_some() && all.iter().any(|heap| heap.size.needs_moves());
        match how {
            Rebuilding::Concurrently => {
                Remedy::new(format!("REINDEX INDEX CONCURRENTLY {name}"), None, bytes)
            }
            Rebuilding::OnlyByShrink | Rebuilding::BetterByShrink
                if self.can_shrink && !would_be_refused =>
            {
                self.shrink(all)
            }
            Rebuilding::BetterByShrink => {
                let comment = "meanwhile INSERT ... ON CONFLICT can fail with a unique violation";
                let comment = self.can_shrink.then(|| comment.into());
                Remedy::new(format!("REINDEX INDEX CONCURRENTLY {name}"), comment, bytes)
            }
            _ => {
                let comment = "locks the table against writes, and most reads, until it ends; \
                               CONCURRENTLY is not safe or not possible for this index";
                Remedy::new(format!("REINDEX INDEX {name}"), Some(comment.into()), bytes)
            }
        }
    }

    fn shrink(&self, all: &[&Measured]) -> Remedy {
        let shrinks = |heap: &Measured| Bar::MOVE.is_passed(heap.size.pages, heap.size.packed);
        let overrides = all.iter().any(|heap| shrinks(heap) && !heap.may_truncate);
        let wal = |heap: &&Measured| match shrinks(heap) {
            true => heap.footprint.shrink_wal(),
            false => heap.footprint.rebuild_wal(),
        };
        let call = format!("CALL vacuum_ext.shrink({})", self.literal());
        Remedy::new(call, overrides.then(|| TRUNCATES.into()), all.iter().map(wal).sum())
    }

    fn allow_toast(&self, column: &str) -> Remedy {
        let statement =
            format!("ALTER TABLE {} ALTER {column} SET STORAGE EXTENDED", self.class.name);
        let comment = "locks the table for a moment; its TOASTed values can then be stored anew, \
                       so ask bloat again";
        Remedy::new(statement, Some(comment.into()), 0.0)
    }

    fn rewrite(&self, why: &str, wal_bytes: f64) -> Remedy {
        let is_clustered = matches!(self.obstacle, Some(Obstacle::Clustered(_)));
        let command = if is_clustered { "CLUSTER" } else { "VACUUM FULL" };
        let comment = format!(
            "locks out readers and writers until it ends, and needs room for a copy; {why}"
        );
        Remedy::new(format!("{command} {}", self.class.name), Some(comment), wal_bytes)
    }

    /// Reads the same whatever `standard_conforming_strings` is.
    fn literal(&self) -> String {
        let name = &self.class.name;
        let prefix = if name.contains('\\') { "E" } else { "" };
        format!("{prefix}'{}'", name.replace('\\', "\\\\").replace('\'', "''"))
    }
}
