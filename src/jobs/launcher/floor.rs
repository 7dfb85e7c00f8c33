//! What the rota's keys stand for. It turns an action into an errand, and an answer into an event.

use super::errand::{Answer, Errand, Found, Listed};
use crate::inspect::selection::tables::Selection;
use crate::jobs::maintain::task::Due;
use crate::pg::Oid;
use crate::pg::catalog::Target;
use crate::pg::runtime::text;
use crate::pg::stats::counts;
use model::outcome::Outcome;
use model::policy::memory::Memory;
use model::schedule::launcher::heap::{Counts, Ended, Limits, Moment, Reindex};
use model::schedule::launcher::rota::{Action, Event, Key, Pulse, Rota};
use model::schedule::outcome::Need;
use model::schedule::scheduler::Turn;
use std::collections::{BTreeMap, HashMap};

struct Database {
    selection: Selection,
    /// For each pattern, whether its last census found a match.
    matched: Option<Vec<bool>>,
    tables: HashMap<Oid, Table>,
}

/// What one turn hands on to the next.
#[derive(Default)]
struct Table {
    target: Target,
    memory: Option<Box<Memory>>,
    /// While something is in its way.
    due: Option<Box<Due>>,
    /// `history` has a row that says so.
    is_told: bool,
    /// Its counts after a run that has failed.
    failed_at: Option<Counts>,
}

#[derive(Default)]
pub struct Floor {
    pub rota: Rota,
    databases: BTreeMap<u32, Database>,
}

impl Floor {
    pub fn set_databases(&mut self, list: Vec<(Oid, Selection)>) {
        let mut known = std::mem::take(&mut self.databases);
        for (oid, selection) in list {
            let (tables, matched) =
                known.remove(&oid.to_u32()).map(|it| (it.tables, it.matched)).unwrap_or_default();
            self.databases.insert(oid.to_u32(), Database { selection, matched, tables });
        }
        self.rota.set_databases(&Vec::from_iter(self.databases.keys().copied()));
    }

    pub fn has(&self, database: u32) -> bool {
        self.databases.contains_key(&database)
    }

    /// The tables whose last run has failed, unless somebody has vacuumed or emptied them since.
    pub fn failures(&self) -> usize {
        let by_hand = |counts: &Counts| counts.visits - counts.autoanalyses;
        let failed = self.databases.iter().flat_map(|(&database, it)| {
            it.tables
                .iter()
                .filter_map(move |(&oid, table)| Some((database, oid, table.failed_at?)))
        });
        let lasts = |(database, oid, then): &(u32, Oid, Counts)| {
            let now = counts::of_table((*database).into(), *oid);
            by_hand(&now) == by_hand(then)
                && now.dead + now.inserted >= (then.dead + then.inserted).min(1)
        };
        failed.filter(lasts).count()
    }

    /// Clauses for `reason`.
    pub fn troubles(&self, failed: usize) -> Vec<String> {
        let databases = || self.databases.values();
        let failed = (failed > 0)
            .then(|| format!("the last run has failed on {failed} tables, as history says"));
        let patterns = databases()
            .take(1)
            .flat_map(|it| it.selection.tables.0.iter().chain(&it.selection.exclude.0));
        let is_unmatched = |at: usize| {
            databases().all(|it| {
                it.matched.as_ref().is_some_and(|matched| matched.get(at) == Some(&false))
            })
        };
        let unmatched =
            patterns.enumerate().find(|&(at, _)| is_unmatched(at)).map(|(_, pattern)| {
                format!("\"{}\" matches no table that its role may vacuum", text::shorten(pattern))
            });
        failed.into_iter().chain(unmatched).collect()
    }

    /// The shared catalogs have an age in each database, but one count. The first database has that.
    fn counts_for(&self, key: Key) -> bool {
        !counts::is_shared(key.oid.into()) || self.databases.keys().next() == Some(&key.database)
    }

    pub fn observe(&mut self, moment: &Moment) {
        let (first, shared) = (self.databases.keys().next(), counts::pulse(Oid::INVALID).rows);
        let pulse = |database: u32| {
            let own = counts::pulse(database.into());
            Pulse { rows: own.rows + if Some(&database) == first { shared } else { 0 }, ..own }
        };
        let mut rota = std::mem::take(&mut self.rota);
        rota.observe(moment, pulse, |key| match self.counts_for(key) {
            true => counts::of_table(key.database.into(), key.oid.into()),
            false => Counts::default(),
        });
        self.rota = rota;
    }

    pub fn errand(&self, action: Action) -> Errand {
        let database = &self.databases[&action.database()];
        let (key, summons) = match action {
            Action::Census(_) => return Errand::Census(database.selection.clone()),
            Action::Close(_) => return Errand::Close,
            Action::Turn(key, summons) => (key, summons),
        };
        let unlisted = Table { target: Target::table(key.oid.into(), None), ..Table::default() };
        let table = database.tables.get(&key.oid.into()).unwrap_or(&unlisted);
        let heap = self.rota.heap(key).filter(|heap| heap.is_obstructed());
        let need = match summons.reindex {
            Reindex::Now => Need::Rebuild,
            _ => heap.map_or(Need::Turn, |heap| heap.need),
        };
        // Then it first sees whether that is still in the way. An `ANALYZE` is not held back.
        let is_retry =
            need == Need::Release || (table.due.is_some() && summons.analyzes != Some(true));
        let earlier = table.due.clone().filter(|_| is_retry && !key.is_parent).unwrap_or_default();
        let (target, is_parent, summons) = (table.target, key.is_parent, Some(summons));
        let due = Due { target, is_parent, summons, has_twin: true, ..*earlier };
        let turn = Turn { need, is_first: !is_retry, until: None, tells: !table.is_told };
        Errand::Turn(due.into(), turn, table.memory.clone())
    }

    pub fn event(&mut self, action: Action, Answer { mut reply, found, visit }: Answer) -> Event {
        let (listed, matched) = if let Found::Heaps(listed, matched) = found {
            (listed, matched)
        } else {
            Default::default()
        };
        let mut heaps = Vec::from_iter(listed.iter().map(|it| self.heap(action.database(), it)));
        let Some(database) = self.databases.get_mut(&action.database()) else {
            return Event::Closed;
        };
        match (action, reply.turned) {
            (Action::Close(_), _) => Event::Closed,
            (Action::Census(_), _) => {
                let mut known = std::mem::take(&mut database.tables);
                for Listed { target, .. } in listed {
                    let table =
                        || Table { target, ..known.remove(&target.oid).unwrap_or_default() };
                    database.tables.entry(target.oid).or_insert_with(table);
                }
                database.matched = Some(matched);
                Event::Listed(heaps)
            }
            (Action::Turn(key, _), turned) => {
                let need = turned.as_ref().map_or(Need::Nothing, |it| it.0.need);
                if let Some(((turned, due), table)) =
                    turned.zip(database.tables.get_mut(&key.oid.into()))
                {
                    let is_obstructed = matches!(need, Need::Release | Need::Horizon(_));
                    let memory = reply.memories.pop().filter(|it| !it.1.is_empty());
                    table.memory = memory.map(|it| it.1.into());
                    table.due = due.filter(|_| is_obstructed);
                    table.is_told = is_obstructed && (table.is_told || turned.outcome.is_some());
                    table.failed_at = (turned.outcome == Some(Outcome::Failed))
                        .then(|| heaps.last().map_or_else(Counts::default, |it| it.2));
                }
                let (rows_removed, pages_read) = (reply.rows_removed, reply.pages_read);
                Event::Turned(
                    Ended { need, rows_removed, pages_read, visit },
                    heaps.pop().map(|it| (it.1, it.2)),
                )
            }
        }
    }

    fn heap(&self, database: u32, listed: &Listed) -> (Key, Limits, Counts) {
        let Listed { target, is_parent, limits, counts } = *listed;
        let key = Key { database, oid: target.oid.to_u32(), is_parent };
        match self.counts_for(key) {
            true => (key, limits, counts),
            false => (key, Limits { ages: limits.ages, ..Limits::default() }, Counts::default()),
        }
    }
}
