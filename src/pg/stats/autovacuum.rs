//! The settings that autovacuum goes by for a heap.

use crate::pg::catalog::{self, Target};
use crate::pg::compat;
use crate::pg::heap::remote::Table;
use crate::pg::process::server::Server;
use crate::pg::runtime::settings;
use model::policy::aging::{Clock, Counter, OwnAges};
use model::policy::throttle::Rate;
use model::schedule::launcher::heap::{AgeLimit, Limits};
use pgrx::pg_sys::{self, AutoVacOpts};
use std::ffi::CStr;
use std::time::Duration;

/// A TOAST table with no storage parameters has its table's.
pub(super) fn own_options(target: Target) -> Option<AutoVacOpts> {
    let found = [target.oid, target.right_on].into_iter().find_map(catalog::storage_options);
    found.map(|options| options.autovacuum)
}

/// A negative value stands for the next.
fn first_set(own: Option<f64>, setting: &CStr) -> Option<f64> {
    own.filter(|&own| own >= 0.0).or(Some(settings::number(setting))).filter(|&it| it >= 0.0)
}

/// What holds for every table that has no options of its own.
#[derive(Clone, Copy)]
pub struct Settings {
    pub rate: Rate,
    pub workers: u32,
    /// `max_worker_processes`, of which autovacuum itself takes none.
    pub slots: u32,
    pub naptime: Duration,
    pub work_mem_kb: Option<u32>,
    pub tracks_counts: bool,
}

impl Settings {
    pub fn now() -> Self {
        Self {
            rate: rate_under(None),
            workers: settings::number(c"autovacuum_max_workers") as u32,
            slots: settings::number(c"max_worker_processes") as u32,
            naptime: naptime(),
            work_mem_kb: first_set(None, c"autovacuum_work_mem").map(|size| size as u32),
            tracks_counts: settings::is_on(c"track_counts"),
        }
    }
}

pub fn naptime() -> Duration {
    Duration::from_secs_f64(settings::number(c"autovacuum_naptime"))
}

pub fn rate(target: Target) -> Rate {
    rate_under(own_options(target))
}

/// `None` unless its storage parameters give it a throttle.
pub fn own_rate(target: Target) -> Option<Rate> {
    let own =
        own_options(target).filter(|it| it.vacuum_cost_delay >= 0.0 || it.vacuum_cost_limit > 0);
    own.map(|own| rate_under(Some(own)))
}

fn rate_under(own: Option<AutoVacOpts>) -> Rate {
    let usual = Server::now().rate;
    let delay = first_set(own.map(|own| own.vacuum_cost_delay), c"autovacuum_vacuum_cost_delay");
    let limit =
        first_set(own.map(|own| own.vacuum_cost_limit.into()), c"autovacuum_vacuum_cost_limit");
    let limit = limit.filter(|&limit| limit > 0.0).map_or(usual.limit, |limit| limit as u32);
    Rate { delay_ms: delay.unwrap_or(usual.delay_ms), limit }
}

fn dead_rule(own: Option<AutoVacOpts>) -> Option<(f64, f64)> {
    let base =
        first_set(own.map(|own| own.vacuum_threshold.into()), c"autovacuum_vacuum_threshold");
    base.zip(first_set(own.map(|own| own.vacuum_scale_factor), c"autovacuum_vacuum_scale_factor"))
}

/// Here -1 turns it off, and -2 stands for the setting.
fn insert_rule(own: Option<AutoVacOpts>) -> Option<(f64, f64)> {
    let base = own.map(|own| own.vacuum_ins_threshold);
    let share = own.map(|own| own.vacuum_ins_scale_factor);
    first_set(base.map(f64::from), c"autovacuum_vacuum_insert_threshold")
        .filter(|_| base != Some(-1))
        .zip(first_set(share, c"autovacuum_vacuum_insert_scale_factor"))
}

fn change_rule(own: Option<AutoVacOpts>) -> Option<(f64, f64)> {
    let base =
        first_set(own.map(|own| own.analyze_threshold.into()), c"autovacuum_analyze_threshold");
    base.zip(first_set(own.map(|own| own.analyze_scale_factor), c"autovacuum_analyze_scale_factor"))
}

/// Whether freezing a table's pages lowers its threshold for inserts, as it does from 18 on.
pub const COUNTS_FROZEN_PAGES: bool = compat::COUNTS_FROZEN_PAGES;

/// Its threshold and its scale factor for dead rows. `None` if it is turned off.
pub fn rule(target: Target) -> Option<(f64, f64)> {
    let own = own_options(target);
    let is_on = [c"autovacuum", c"track_counts"].into_iter().all(settings::is_on)
        && own.is_none_or(|own| own.enabled);
    dead_rule(own).filter(|_| is_on)
}

/// The dead rows at which it would come for a heap of any database, and whether it is on for that.
/// `owner` is the heap itself, or the table of a TOAST table.
pub fn threshold_of(heap: &Table, owner: &Table) -> (f64, bool) {
    let own = heap.options.or(owner.options).map(|options| options.autovacuum);
    let (base, share) = dead_rule(own).unwrap_or_default();
    let rows = base + share * f64::from(heap.form.reltuples).max(0.0);
    let is_on = settings::is_on(c"autovacuum") && own.is_none_or(|own| own.enabled);
    (rows.min(compat::most_dead_rows(own).unwrap_or(f64::MAX)), is_on)
}

/// Where it would come for the heap, if it is on. `clock` has no table's own ages.
pub fn limits(target: Target, clock: &Clock, own_ages: OwnAges) -> Option<Limits> {
    let (form, own) = (catalog::form(target.oid)?, own_options(target));
    let rows = f64::from(form.reltuples).max(0.0);
    let threshold = |rule: Option<(f64, f64)>, rows: f64| {
        rule.filter(|_| own.is_none_or(|own| own.enabled)).map(|(base, share)| base + share * rows)
    };
    let has_statistics = target.oid == target.right_on && target.oid != pg_sys::StatisticRelationId;
    let frozen = catalog::frozen_horizon(&form);
    let age = |frozen: u32, counter: Counter| AgeLimit {
        frozen,
        aggressive_at: counter.table_age(),
        forced_at: counter.freeze_max_age,
    };
    let ages = [
        age(frozen.xid.0, clock.xids.with(own_ages.xids)),
        age(frozen.mxid.0, clock.mxids.with(own_ages.mxids)),
    ];
    let most_dead = compat::most_dead_rows(own).unwrap_or(f64::MAX);
    let off = pg_sys::StdRdOptIndexCleanup::STDRD_OPTION_VACUUM_INDEX_CLEANUP_OFF;
    Some(Limits {
        dead: threshold(dead_rule(own), rows).map(|rows| rows.min(most_dead)),
        inserted: threshold(insert_rule(own), rows * compat::unfrozen_share(&form)),
        changed: threshold(change_rule(own), rows).filter(|_| has_statistics),
        ages: frozen.xid.is_normal().then_some(ages),
        pages: form.relpages as u32,
        spares_indexes: catalog::storage_options(target.oid)
            .is_some_and(|options| options.vacuum_index_cleanup == off),
        is_ordinary: own.is_none_or(|own| own.enabled) && !catalog::is_for_the_system(target),
    })
}
