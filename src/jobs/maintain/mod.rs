//! `maintain`: whatever is due in some databases, most urgent first, with nobody watching.
//!
//! `model::schedule` makes every decision. The caller's backend is the `leader`. Its `ledger` turns
//! each action into a `task` and each reply into an event. A `pool` of workers does the tasks, or
//! the leader itself: a `survey` of some heaps, or one table's `turn`. A `preview` has the same
//! survey, and then a `dry_turn` for each table.

mod dry_turn;
pub mod leader;
mod ledger;
mod pool;
pub mod preview;
mod rebuilds;
pub mod summary;
mod survey;
pub(super) mod task;
mod turn;
pub(super) mod worker;

use crate::pg::runtime::transaction::Transactions;

pub(super) const OWN: Transactions = Transactions::Procedure;
