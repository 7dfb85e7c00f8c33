//! A table or its partitions. Several take their rounds together, and so share each wait.

use super::account::{self, Account, Halt};
use super::horizon::{self, Outlasted};
use super::table::Table;
use super::work::{self, Order, TRANSACTIONS};
use crate::jobs::history::journal::Journal;
use crate::jobs::history::state::States;
use crate::jobs::messages::skipped;
use crate::pg::Oid;
use crate::pg::catalog::{Class, Kind, citus};
use crate::pg::heap::moving::refusals;
use crate::pg::runtime::error::{Code, Error};
use crate::pg::runtime::transaction::Permit;
use crate::pg::stats::progress::Numbered;
use std::collections::VecDeque;
use std::time::Instant;

/// More tables join a group while fewer than this need rounds, and those have less than 1 GB.
const MOST_TOGETHER: usize = 32;
const LARGEST_GROUP: usize = 256;
const MOST_PAGES_TOGETHER: u64 = 1 << 17;
/// Measuring more of them may take this part of the time that is left.
const MEASURING_FRACTION: u32 = 8;

struct Job<'a> {
    order: &'a Order,
    journal: Journal,
    outlasted: Outlasted,
    /// Each with whether an earlier call has done it.
    pending: VecDeque<(Oid, bool)>,
    group: VecDeque<(Table, bool)>,
    accounts: Vec<Account>,
    /// The first table that the time did not suffice for.
    unfinished: Option<Oid>,
}

pub fn shrink(root: Oid, order: &Order, permit: &Permit) {
    let tables = tables(root);
    let (accounts, unreached) = TRANSACTIONS.enter(permit, || {
        let mut journal = Journal::new(TRANSACTIONS);
        journal.strategy = Some("shrink");
        let _numbered = Numbered::new(journal.begin(0));
        let mut state = TRANSACTIONS.each(|| States::of([root])).take(root);
        // Those that an earlier call has done come last, as far as the time lasts.
        let start = tables.partition_point(|table| {
            state.next_to_shrink().is_some_and(|next| table.to_u32() < next)
        });
        let mut pending =
            VecDeque::from_iter((0..).zip(&tables).map(|(at, &oid)| (oid, at < start)));
        pending.rotate_left(start);
        let (outlasted, group, accounts) = Default::default();
        let mut job = Job { order, journal, outlasted, pending, group, accounts, unfinished: None };
        let result = TRANSACTIONS.recover(|| job.run());
        for (mut table, _) in std::mem::take(&mut job.group) {
            table.record(&mut job.journal, result.as_ref().err());
        }
        if tables != [root] && result.is_ok() {
            let next = job.unfinished.map(Oid::to_u32);
            job.journal.changing(root, &mut state, |state| state.note_next_to_shrink(next));
        }
        job.journal.write();
        result.unwrap_or_else(|error| error.raise());
        let unreached = job.pending.iter().filter(|(_, was_done)| !was_done).count();
        (job.accounts, (unreached, job.pending.len() - unreached))
    });
    account::tell(&accounts, unreached);
}

/// In the order of their OIDs.
fn tables(root: Oid) -> Vec<Oid> {
    let class = Class::require(root);
    let is_partitioned = class.kind == Kind::Partitioned;
    let checked = if is_partitioned { refusals::check_right(&class) } else { work::check(&class) };
    checked.and_then(|()| refusals::check_server()).unwrap_or_else(|refusal| refusal.raise());
    if citus::is_distributed(root) {
        let message = format!("{} is a Citus table, and its rows are in its shards", class.name);
        Error::new(Code::ERRCODE_WRONG_OBJECT_TYPE, message, "Shrink the shards, on the workers.")
            .raise();
    }
    if !is_partitioned && !class.descendants().is_empty() {
        let message =
            format!("vacuum_ext.shrink leaves out the inheritance children of {}", class.name);
        Error::new(Code::ERRCODE_WARNING, message, "Call it for each of them.").notice();
    }
    let mut family = if is_partitioned { class.family() } else { vec![root] };
    family.sort_unstable_by_key(|table| table.to_u32());
    family
}

impl Job<'_> {
    fn run(&mut self) {
        while self.unfinished.is_none() && !self.pending.is_empty() {
            self.gather();
            while let Some(first) = self.waiting().next() {
                self.journal.write();
                let horizon = self.with(first, |table, job| {
                    table.on(job.order, |work| horizon::wait(work, job.outlasted))
                });
                for at in self.waiting() {
                    self.with(at, |table, job| {
                        table.round(job.order, job.journal, horizon.clone())
                    });
                    self.journal.write();
                }
            }
            while !self.group.is_empty() {
                self.finish_first();
            }
        }
    }

    /// The places of the tables that need another round.
    fn waiting(&self) -> impl Iterator<Item = usize> + use<> {
        let places = (0..self.group.len()).filter(|&at| self.group[at].0.waiting().is_some());
        places.collect::<Vec<_>>().into_iter()
    }

    /// Works on one table. A termination meanwhile is recorded for it, and for all that are halfway.
    fn with<R>(&mut self, at: usize, body: impl FnOnce(&mut Table, Shared) -> R) -> R {
        let tables = self.group.iter().enumerate().map(|(place, (table, _))| (place, table));
        let tables = tables.filter(|(place, table)| *place == at || table.has_work);
        let runs = tables.flat_map(|(_, table)| &table.accounts).map(Account::so_far).collect();
        let _last_words = self.journal.if_terminated(runs);
        let Self { order, journal, outlasted, .. } = self;
        body(&mut self.group[at].0, Shared { order, journal, outlasted })
    }

    /// Measures the next table and, if it needs rounds, some more that can share them.
    fn gather(&mut self) {
        let left = self.order.request.time_left();
        let measures_until = left.map(|left| Instant::now() + left / MEASURING_FRACTION);
        while self.group.is_empty() || self.has_room(measures_until) {
            let Some((oid, was_done)) = self.pending.pop_front() else { return };
            let find = || {
                let class = Class::find(oid).filter(|class| class.kind != Kind::Partitioned)?;
                work::check(&class).map_err(skipped).ok().map(|()| (class.partition_of(), class))
            };
            if let Some((parent, class)) = TRANSACTIONS.each(find) {
                self.group.push_back((Table::new(&class, parent), was_done));
                self.with(self.group.len() - 1, |table, job| table.advance(job.order));
            }
        }
    }

    fn has_room(&self, measures_until: Option<Instant>) -> bool {
        let pages = Vec::from_iter(self.group.iter().filter_map(|(table, _)| table.waiting()));
        (1..MOST_TOGETHER).contains(&pages.len())
            && pages.into_iter().map(u64::from).sum::<u64>() < MOST_PAGES_TOGETHER
            && self.group.len() < LARGEST_GROUP
            && measures_until.is_none_or(|until| Instant::now() < until)
    }

    /// Rebuilds the indexes of the group's first table, and lets it go.
    fn finish_first(&mut self) {
        self.with(0, |table, job| table.rebuild(job.order));
        let Some((mut table, was_done)) = self.group.pop_front() else { return };
        let is_late = table.halts().any(Halt::is_late);
        if is_late {
            // Work that fits in no budget must not keep every call from the other partitions.
            let is_too_large = self.accounts.is_empty() && table.has_work && !table.has_gained();
            let oid = table.accounts[0].target.right_on.to_u32() + u32::from(is_too_large);
            self.unfinished.get_or_insert(oid.into());
        }
        // That the time ran out over a table that an earlier call has been through is no news.
        if is_late && was_done && !table.has_work {
            self.pending.push_front((table.accounts[0].target.right_on, true));
            return;
        }
        table.record(&mut self.journal, None);
        self.accounts.append(&mut table.accounts);
        if table.has_work {
            self.journal.write();
        }
    }
}

/// What the tables of a call have in common.
struct Shared<'a> {
    order: &'a Order,
    journal: &'a mut Journal,
    outlasted: &'a mut Outlasted,
}
