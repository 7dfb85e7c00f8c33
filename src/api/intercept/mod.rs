//! `VACUUM` itself, while `vacuum_ext.intercept_vacuum` is on: heaps are ours, and the rest of
//! the statement is the server's.

mod options;

use crate::jobs::heap;
use crate::jobs::history::journal::Journal;
use crate::jobs::messages::skipped;
use crate::pg::catalog::{Class, Kind, Target, citus};
use crate::pg::process::lock::Wait;
use crate::pg::runtime::error;
use crate::pg::runtime::transaction::{Permit, Transactions};
use crate::pg::sql::hook::Interception;
use crate::pg::sql::statement::{Item, Part, Statement};
use crate::pg::stats::relstats;
use model::policy::memory::Memory;
use options::Orders;

const OWN: Transactions = Transactions::Statement;

pub fn begin(statement: Statement) -> Option<Interception> {
    let orders = Orders::parse(statement)?;
    if statement.is_rewritten() || is_for_citus(statement) {
        return None;
    }
    let (mut items, mut journal) = (None, Journal::new(OWN));
    Some(Box::new(std::iter::from_fn(move || {
        OWN.enter(&Permit::request("VACUUM"), || {
            let list = || OWN.each(|| statement.items(orders.skip_locked).into_iter());
            let items = items.get_or_insert_with(list);
            let part = items.find_map(|item| vacuum(item, &orders, &mut journal));
            if part.is_none() {
                if !orders.skip_database_stats {
                    OWN.each(|| relstats::update_database_horizon(Wait::Yes));
                }
                journal.write();
            }
            part
        })
    })))
}

/// Citus's hook comes after ours, and sends the statement on to the shards.
fn is_for_citus(statement: Statement) -> bool {
    citus::is_installed()
        && match statement.is_for_database() {
            true => citus::propagates(),
            false => statement.peek().any(citus::is_distributed),
        }
}

/// Returns what the server still has to do for this relation.
fn vacuum(item: Item, orders: &Orders, journal: &mut Journal) -> Option<Part> {
    // A wait for the lock must hold back no snapshot: its holder may be waiting for ours.
    let claim = OWN.each_vacuum(|| item.claim(orders.skip_locked))?;
    match claim.class.kind {
        Kind::Other(_) | Kind::OtherStorage => return Some(Part::Vacuum(item)),
        _ if claim.class.is_others_temp => return None,
        Kind::Heap if claim.is_temp && orders.asks_for_workers() => {
            return Some(Part::Vacuum(item));
        }
        Kind::Heap => vacuum_heaps(&claim.class, orders, journal),
        Kind::Partitioned => {}
    }
    orders.request.and_analyze.then_some(Part::Analyze(item))
}

fn vacuum_heaps(table: &Class, orders: &Orders, journal: &mut Journal) {
    error::debug(format!("vacuum_ext takes over the VACUUM of {}", table.name));
    let main = orders.process_main.then(|| Target::table(table.oid, table.partition_of()));
    let toast = table.toast.filter(|_| orders.request.process_toast);
    for target in main.into_iter().chain(toast.map(|toast| Target::toast(toast, table.oid))) {
        match heap::vacuum(target, &orders.request, journal, &mut Memory::default()) {
            Ok(report) => journal.add(target, &report),
            Err(refusal) => skipped(refusal),
        }
    }
}
