//! `maintain`: whatever is due in some databases, most urgent first, with nobody watching.
//!
//! The caller's backend keeps the order (`schedule`) and the accounts (`tally`). It cuts the work
//! into tasks, each about one database, and `crew` has them done by workers or by itself. Whoever
//! does them has a `Job`, which writes the history of its own database.

mod crew;
mod damage;
pub mod databases;
mod job;
mod record;
pub mod schedule;
pub mod selection;
pub mod tally;
mod task;
mod turn;
mod worker;

use crate::pg::runtime::transaction::Transactions;

const OWN: Transactions = Transactions::Procedure;
/// As `advise` samples.
const SAMPLE_PAGES: u32 = 300;
