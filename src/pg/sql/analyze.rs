//! The server's `ANALYZE`, which is not re-entrant: an expression that starts a second one inside
//! the first would free the first's memory.

use crate::pg::process::deadlock::Pace;
use crate::pg::process::lock::Wait;
use crate::pg::runtime::settings;
use crate::pg::storage::buffer::Ring;
use crate::pg::{Oid, compat};
use model::policy::throttle::Rate;
use pgrx::pg_sys;

/// Analyzes one relation, which the caller has locked, in the current transaction.
pub fn run(oid: Oid, verbose: bool, wait: Wait, rate: Rate, ring: &Ring) {
    let options = pg_sys::VACOPT_ANALYZE | if verbose { pg_sys::VACOPT_VERBOSE } else { 0 };
    let params = pg_sys::VacuumParams { options, log_min_duration: -1, ..Default::default() };
    let analyze = || wait.bound(Pace::Gentle, || compat::analyze(oid, params, ring.raw()));
    settings::with_rate(rate, analyze);
}
