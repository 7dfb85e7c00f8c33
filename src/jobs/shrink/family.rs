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
use crate::pg::runtime::termination::OnTermination;
use crate::pg::runtime::transaction::Permit;
use crate::pg::stats::progress::Numbered;
use std::collections::VecDeque;
use std::time::Instant;

/// More tables join a round while it has fewer than this, and less than 1 GB.
const MOST_TOGETHER: usize = 32;
const MOST_PAGES_TOGETHER: u64 = 1 << 17;
/// Measuring more of them may take this part of the time that is left.
const MEASURING_FRACTION: u32 = 8;

struct Job<'a> {
    order: &'a Order,
    journal: Journal,
    outlasted: Outlasted,
    /// Each with whether an earlier call has done it.
    pending: VecDeque<(Oid, bool)>,
    active: Vec<(Table, bool)>,
    accounts: Vec<Account>,
    /// The first table that the time did not suffice for.
    unfinished: Option<Oid>,
}

pub fn shrink(root: Oid, order: &Order, permit: &Permit) {
    let tables = tables(root);
    let (accounts, unreached) = TRANSACTIONS.enter(permit, || {
        let mut journal = Journal::new(TRANSACTIONS);
        let _numbered = Numbered::new(journal.begin());
        let mut state = TRANSACTIONS.each(|| States::of([root])).take(root);
        // Those that an earlier call has done come last, as far as the time lasts.
        let start = tables.partition_point(|table| {
            state.next_to_shrink().is_some_and(|next| table.to_u32() < next.to_u32())
        });
        let mut pending =
            VecDeque::from_iter((0..).zip(&tables).map(|(at, &oid)| (oid, at < start)));
        pending.rotate_left(start);
        let (outlasted, active, accounts) = Default::default();
        let mut job =
            Job { order, journal, outlasted, pending, active, accounts, unfinished: None };
        let result = TRANSACTIONS.recover(|| job.run());
        for (mut table, _) in std::mem::take(&mut job.active) {
            table.record(&mut job.journal, result.as_ref().err());
        }
        if tables != [root] && result.is_ok() {
            state.note_next_to_shrink(job.unfinished.or(job.pending.front().map(|next| next.0)));
            job.journal.keep(root, state);
        }
        job.journal.write();
        result.unwrap_or_else(|error| error.raise());
        (job.accounts, job.pending.iter().filter(|(_, was_done)| !was_done).count())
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
        loop {
            self.admit();
            let Some((first, _)) = self.active.first_mut() else { return };
            let horizon = {
                let _last_words = last_words(&self.journal, first);
                first.on(self.order, |work| horizon::wait(work, &mut self.outlasted))
            };
            let mut at = 0;
            while let Some((table, _)) = self.active.get_mut(at) {
                self.journal.write();
                let last_words = last_words(&self.journal, table);
                table.round(self.order, &mut self.journal, horizon.clone());
                drop(last_words);
                at += usize::from(!self.finish_if_idle(at));
            }
        }
    }

    /// Takes up more tables, and is done at once with those that need no rounds.
    fn admit(&mut self) {
        let left = self.order.request.time_left();
        let measures_until = left.map(|left| Instant::now() + left / MEASURING_FRACTION);
        while self.unfinished.is_none() && self.has_room(measures_until) {
            let Some((oid, was_done)) = self.pending.pop_front() else { return };
            let find = || {
                let class = Class::find(oid).filter(|class| class.kind != Kind::Partitioned)?;
                work::check(&class).map_err(skipped).ok().map(|()| (class.partition_of(), class))
            };
            let Some((parent, class)) = TRANSACTIONS.each(find) else { continue };
            self.active.push((Table::new(&class, parent), was_done));
            let at = self.active.len() - 1;
            let last_words = last_words(&self.journal, &self.active[at].0);
            self.active[at].0.advance(self.order);
            drop(last_words);
            self.finish_if_idle(at);
        }
    }

    fn has_room(&self, measures_until: Option<Instant>) -> bool {
        let pages = self.active.iter().filter_map(|(table, _)| table.waiting()).map(u64::from);
        self.active.is_empty()
            || (self.active.len() < MOST_TOGETHER
                && pages.sum::<u64>() < MOST_PAGES_TOGETHER
                && measures_until.is_none_or(|until| Instant::now() < until))
    }

    /// Rebuilds the indexes of a table whose heaps are done with, and lets it go.
    fn finish_if_idle(&mut self, at: usize) -> bool {
        let (table, _) = &mut self.active[at];
        if table.waiting().is_some() {
            return false;
        }
        let was_late = table.halts().any(Halt::is_late);
        let last_words = last_words(&self.journal, table);
        table.rebuild(self.order);
        drop(last_words);
        let (mut table, was_done) = self.active.remove(at);
        let is_late = table.halts().any(Halt::is_late);
        if is_late {
            // An index that fits in no budget must not keep every call from the other partitions.
            let is_too_large = !was_late && self.accounts.is_empty() && table.has_work;
            let oid = table.accounts[0].target.right_on.to_u32() + u32::from(is_too_large);
            self.unfinished.get_or_insert(oid.into());
        }
        // That the time ran out over a table that needed nothing when it was last seen is no news.
        if !(is_late && was_done && !table.has_work) {
            table.record(&mut self.journal, None);
            self.accounts.append(&mut table.accounts);
        }
        true
    }
}

fn last_words(journal: &Journal, table: &Table) -> OnTermination {
    journal.if_terminated(Some("shrink"), table.accounts.iter().map(Account::so_far).collect())
}
