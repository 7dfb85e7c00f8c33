//! One table's way through a shrink: its TOAST table, its heap, and their indexes.

use super::account::{Account, Halt};
use super::indexes;
use super::queue::BRIEFLY;
use super::rounds::{Rounds, SAMPLING};
use super::work::{Order, TRANSACTIONS, Work};
use crate::jobs::history::journal::Journal;
use crate::jobs::history::state::States;
use crate::pg::Oid;
use crate::pg::catalog::{Class, Target};
use crate::pg::heap::Heap;
use crate::pg::index::Index;
use crate::pg::process::lock::{Lock, Wait};
use crate::pg::runtime::error::Error;
use crate::pg::sql::store;
use crate::pg::stats::progress::Phase;
use crate::pg::storage::relation::Relation;
use model::Block;
use model::inspect::bloat::waste::Bar;

pub struct Table {
    /// The TOAST table is first, since moving its values updates the rows.
    pub accounts: Vec<Account>,
    /// The heaps before this one are done with.
    at: usize,
    rounds: Option<Rounds>,
    /// Some heap or index of it was found to be too large.
    pub has_work: bool,
}

impl Table {
    pub fn new(class: &Class, parent: Option<Oid>) -> Self {
        let toast = class.toast.map(|toast| Target::toast(toast, class.oid));
        let heaps = toast.into_iter().chain([Target::table(class.oid, parent)]);
        let account = |target| {
            let (mut account, size) = (Account::new(target), Size::of(target).unwrap_or_default());
            (account.report.pages, account.pages) = (size.heap, (size.all, size.all));
            account
        };
        Self { accounts: heaps.map(account).collect(), at: 0, rounds: None, has_work: false }
    }

    /// The pages of the heap that waits for its next round, if one does.
    pub fn waiting(&self) -> Option<Block> {
        self.rounds.as_ref().map(Rounds::pages)
    }

    pub fn halts(&self) -> impl Iterator<Item = &Halt> {
        self.accounts.iter().flat_map(|account| &account.halts)
    }

    pub fn has_gained(&self) -> bool {
        let gain =
            |a: &Account| a.moved + a.rebuilt.len() as u64 + u64::from(a.report.pages_truncated);
        self.accounts.iter().map(gain).sum::<u64>() > 0
    }

    /// Runs `body` on behalf of the heap that waits.
    pub fn on<R>(&mut self, order: &Order, body: impl FnOnce(&mut Work) -> R) -> R {
        Work::on(order, &mut self.accounts[self.at], body)
    }

    /// Goes on to the next heap that needs rounds.
    pub fn advance(&mut self, order: &Order) {
        while self.rounds.is_none() && self.at < self.accounts.len() {
            let begun = self.on(order, |work| {
                work.pause()?;
                indexes::leftovers::drop_all(work, order.request.wait())?;
                Rounds::begin(work)
            });
            match begun {
                Ok(Some(rounds)) => (self.rounds, self.has_work) = (Some(rounds), true),
                ended => self.leave(ended.err()),
            }
        }
    }

    pub fn round(&mut self, order: &Order, journal: &mut Journal, horizon: Result<(), Halt>) {
        let Some(mut rounds) = self.rounds.take() else { return };
        match self.on(order, |work| rounds.next(work, journal, horizon)) {
            Ok(flow) if flow.is_continue() => self.rounds = Some(rounds),
            ended => {
                self.note_stuck(journal, &rounds, ended.as_ref().err());
                self.leave(ended.err());
                self.advance(order);
            }
        }
    }

    /// Whatever has halted the work on one heap would mostly halt that on the other too.
    fn leave(&mut self, halt: Option<Halt>) {
        let (rest, ends) =
            (&mut self.accounts[self.at..], halt.as_ref().is_some_and(Halt::is_for_table));
        let left = if ends { rest.len() } else { 1 };
        rest[..left].iter_mut().for_each(|account| account.halts.extend(halt.clone()));
        self.at += left;
    }

    /// So that `bloat` does not advise what has just been tried.
    fn note_stuck(&self, journal: &mut Journal, rounds: &Rounds, halt: Option<&Halt>) {
        let target = self.accounts[self.at].target;
        let Some(size) = Size::of(target) else { return };
        // The state that its vacuums have left must be there to build on.
        journal.write();
        let mut state = TRANSACTIONS.each(|| States::of([target.oid])).take(target.oid);
        let (file, stuck) = (store::file(size.filenode), rounds.stuck(halt, size.heap));
        journal.changing(target.oid, &mut state, |state| state.note_stuck(file, stuck));
    }

    /// The indexes gain even where the heap has not.
    pub fn rebuild(&mut self, order: &Order) {
        let has_moved = self.accounts.iter().any(|account| account.moved > 0);
        for at in 0..self.accounts.len() {
            let is_held = |halt: &Halt| matches!(halt, Halt::HeldBack(_));
            if !order.reindex || self.halts().any(|halt| halt.is_for_table() && !is_held(halt)) {
                return;
            }
            let patience = self.halts().any(is_held).then_some(BRIEFLY.patience);
            let choose = |heap: &Heap| indexes::wasteful(heap, (Bar::REBUILD, SAMPLING), has_moved);
            let account = &mut self.accounts[at];
            let halt =
                Work::on(order, account, |work| indexes::rebuild(work, choose, patience)).err();
            self.has_work |= account.phase == Phase::Rebuild;
            account.halts.extend(halt.clone());
            // The table's own row speaks for the whole.
            for table in self.accounts[at + 1..].iter_mut().filter(|table| table.halts.is_empty()) {
                table.halts.extend(halt.clone().filter(|halt| !is_held(halt)));
            }
        }
    }

    /// `error` is what has ended the whole call.
    pub fn record(&mut self, journal: &mut Journal, error: Option<&Error>) {
        for account in &mut self.accounts {
            account.pages.1 = Size::of(account.target).map_or(account.pages.1, |size| size.all);
            account.record(journal, error);
        }
    }
}

#[derive(Default)]
struct Size {
    filenode: u32,
    heap: Block,
    /// With its indexes.
    all: u64,
}

impl Size {
    /// `None` if the heap or an index is locked or gone.
    fn of(target: Target) -> Option<Self> {
        TRANSACTIONS.each(|| {
            let open = |oid| Relation::open(oid, Lock::Inspect, Wait::No).ok();
            let heap = open(target.oid)?;
            let indexes =
                Index::oids(&heap).into_iter().map(|oid| Some(u64::from(open(oid)?.pages())));
            let all = u64::from(heap.pages()) + indexes.sum::<Option<u64>>()?;
            Some(Self { filenode: heap.filenode(), heap: heap.pages(), all })
        })
    }
}
