//! A table or its partitions, one after the other: the TOAST table, the heap, and their indexes.

use super::account::{self, Account, Halt};
use super::horizon::Outlasted;
use super::work::{self, TRANSACTIONS, Work};
use super::{indexes, rounds};
use crate::jobs::history::journal::Journal;
use crate::jobs::messages::skipped;
use crate::jobs::request::Request;
use crate::pg::Oid;
use crate::pg::catalog::{Class, Kind, Target, citus};
use crate::pg::heap::moving::refusals;
use crate::pg::index::Index;
use crate::pg::index::rebuild::TopLevel;
use crate::pg::process::lock::{Lock, Wait};
use crate::pg::process::usage::Usage;
use crate::pg::runtime::error::{Code, Error};
use crate::pg::runtime::transaction::Permit;
use crate::pg::sql::store;
use crate::pg::stats::progress::Numbered;
use crate::pg::storage::relation::Relation;
use std::time::Instant;

struct Job<'a> {
    request: &'a Request,
    reindex: bool,
    top_level: Option<TopLevel>,
    journal: Journal,
    outlasted: Outlasted,
}

pub fn shrink_table(root: Oid, request: &Request, reindex: bool, permit: &Permit) {
    let (tables, top_level) = (tables(root), TopLevel::find());
    let accounts = TRANSACTIONS.enter(permit, || {
        let journal = Journal::new(TRANSACTIONS);
        let mut job = Job { request, reindex, top_level, journal, outlasted: Outlasted::default() };
        let _numbered = Numbered::new(job.journal.begin());
        let accounts = Vec::from_iter(tables.into_iter().flat_map(|heaps| job.shrink(heaps)));
        job.journal.write();
        accounts
    });
    account::tell(&accounts);
}

/// The heaps of each table. The TOAST table is first, since moving its values updates the rows.
fn tables(root: Oid) -> Vec<Vec<Target>> {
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
    let family = if is_partitioned { class.family() } else { vec![root] };
    let leaves =
        family.into_iter().filter_map(Class::find).filter(|class| class.kind != Kind::Partitioned);
    let heaps = |class: Class| {
        let toast = class.toast.map(|toast| Target::toast(toast, class.oid));
        toast.into_iter().chain([Target::table(class.oid, class.partition_of())]).collect()
    };
    leaves.filter(|class| work::check(class).map_err(skipped).is_ok()).map(heaps).collect()
}

impl Job<'_> {
    fn shrink(&mut self, heaps: Vec<Target>) -> Vec<Account> {
        let mut accounts = Vec::from_iter(heaps.into_iter().map(Account::new));
        for account in &mut accounts {
            let (heap, all) = pages(account.target).unwrap_or_default();
            (account.report.pages, account.pages) = (heap, (all, all));
        }
        let result = TRANSACTIONS.recover(|| {
            let mut has_warned = false;
            self.each(&mut accounts, |job, work| {
                work.pause()?;
                indexes::drop_leftovers(work, job.request.wait())?;
                rounds::shrink(work, &mut job.journal, &mut job.outlasted, &mut has_warned)
            });
            if self.reindex {
                let has_moved = accounts.iter().any(|account| account.moved > 0);
                self.each(&mut accounts, |job, work| {
                    indexes::rebuild(work, job.top_level, has_moved)
                });
            }
        });
        for account in &mut accounts {
            account.pages.1 = pages(account.target).map_or(account.pages.1, |(_, all)| all);
            account.record(&mut self.journal, result.as_ref().err());
        }
        if let Err(error) = result {
            self.journal.write();
            error.raise();
        }
        accounts
    }

    /// Whatever has halted the work on one of a table's heaps would halt the rest of it too. A
    /// rebuild would even wait for it without end.
    fn each(
        &mut self,
        accounts: &mut [Account],
        mut body: impl FnMut(&mut Self, &mut Work) -> Result<(), Halt>,
    ) {
        for at in 0..accounts.len() {
            let mut halts = accounts.iter().flat_map(|account| &account.halts);
            let halt = halts.find(|halt| !matches!(halt, Halt::Unable(_))).cloned();
            let account = &mut accounts[at];
            if halt.is_some() {
                // The table's own row speaks for the whole.
                let is_table = account.target.oid == account.target.right_on;
                account.halts.extend(halt.filter(|_| is_table && account.halts.is_empty()));
                continue;
            }
            let (started, usage) = (Instant::now(), Usage::now());
            account.report.started_at.get_or_insert_with(store::clock);
            let result = body(self, &mut Work::new(self.request, account));
            account.halts.extend(result.err());
            account.report.elapsed_ms += started.elapsed().as_millis() as u64;
            account.report.usage = account.report.usage.plus(usage.elapsed());
        }
    }
}

/// Of the heap, and of that with its indexes. `None` if one of them is locked or gone.
fn pages(target: Target) -> Option<(u32, u64)> {
    TRANSACTIONS.each(|| {
        let open = |oid| Relation::open(oid, Lock::Inspect, Wait::No).ok();
        let heap = open(target.oid)?;
        let indexes = Index::oids(&heap).into_iter().map(|oid| Some(u64::from(open(oid)?.pages())));
        Some((heap.pages(), u64::from(heap.pages()) + indexes.sum::<Option<u64>>()?))
    })
}
