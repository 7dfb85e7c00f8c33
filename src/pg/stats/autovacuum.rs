//! The settings that autovacuum goes by for a heap.

use crate::pg::catalog::{self, Target};
use crate::pg::process::server::Server;
use crate::pg::runtime::settings;
use model::policy::throttle::Rate;
use pgrx::pg_sys::AutoVacOpts;
use std::ffi::CStr;

/// A TOAST table with no storage parameters has its table's.
pub(super) fn own_options(target: Target) -> Option<AutoVacOpts> {
    let found = [target.oid, target.right_on].into_iter().find_map(catalog::storage_options);
    found.map(|options| options.autovacuum)
}

/// A negative value stands for the next.
fn first_set(own: Option<f64>, setting: &CStr) -> Option<f64> {
    own.filter(|&own| own >= 0.0).or(Some(settings::number(setting))).filter(|&it| it >= 0.0)
}

pub fn rate(target: Target) -> Rate {
    let (own, usual) = (own_options(target), Server::now().rate);
    let delay = first_set(own.map(|own| own.vacuum_cost_delay), c"autovacuum_vacuum_cost_delay");
    let limit =
        first_set(own.map(|own| own.vacuum_cost_limit.into()), c"autovacuum_vacuum_cost_limit");
    let limit = limit.filter(|&limit| limit > 0.0).map_or(usual.limit, |limit| limit as u32);
    Rate { delay_ms: delay.unwrap_or(usual.delay_ms), limit }
}

/// Its threshold and its scale factor for dead rows. `None` if it is turned off.
pub fn rule(target: Target) -> Option<(f64, f64)> {
    let own = own_options(target);
    let base =
        first_set(own.map(|own| own.vacuum_threshold.into()), c"autovacuum_vacuum_threshold");
    let share =
        first_set(own.map(|own| own.vacuum_scale_factor), c"autovacuum_vacuum_scale_factor");
    let is_on = [c"autovacuum", c"track_counts"].into_iter().all(settings::is_on)
        && own.is_none_or(|own| own.enabled);
    base.zip(share).filter(|_| is_on)
}
