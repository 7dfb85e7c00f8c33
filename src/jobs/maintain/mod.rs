//! `maintain`: whatever is due in the database, most urgent first, with nobody watching.

mod job;
mod leftovers;
mod record;
pub mod schedule;
pub mod selection;
mod turn;

use crate::pg::runtime::transaction::Transactions;

const OWN: Transactions = Transactions::Procedure;
/// As `advise` samples.
const SAMPLE_PAGES: u32 = 300;
