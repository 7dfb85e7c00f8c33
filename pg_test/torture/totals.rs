//! What a torture run has done, and the paths that it must take.

use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use super::WRITERS;

/// One scene or shrink meets its race only by chance. A slow machine must not lower the odds.
const FEWEST_SCENES: u64 = 24;
const FEWEST_SUBSCRIBER_SHRINKS: u64 = 16;

#[derive(Default)]
pub struct Totals {
    pub rounds: AtomicU64,
    pub crashes: AtomicU64,
    /// Among the crashes.
    pub power_losses: AtomicU64,
    pub lost_sectors: AtomicU64,
    pub standby_crashes: AtomicU64,
    /// Calls that returned without an error.
    pub vacuums: AtomicU64,
    pub jobs: AtomicU64,
    /// The launcher's runs whose record has outlasted the crash, up to the run with the next number.
    pub launched: AtomicU64,
    pub last_run_id: AtomicU64,
    /// Those that moved rows.
    pub shrinks: AtomicU64,
    pub interrupted: AtomicU64,
    // These seven come from reports, which only `vacuum` returns.
    pub stopped: AtomicU64,
    pub several_passes: AtomicU64,
    pub truncated: AtomicU64,
    pub searched: AtomicU64,
    pub fell_short: AtomicU64,
    pub postponed: AtomicU64,
    pub gin_passes: AtomicU64,
    pub scenes: AtomicU64,
    /// Rows that took an aborted updater to another page, while a run was paused.
    pub carried_in_runs: AtomicU64,
    pub carried_between_windows: AtomicU64,
    /// Passes that advanced `relfrozenxid` on the evidence of several windows.
    pub advanced_over_windows: AtomicU64,
    pub swaps_in_rebuilds: AtomicU64,
    pub upserts_in_rebuilds: AtomicU64,
    /// Those that moved rows.
    pub publisher_shrinks: AtomicU64,
    pub subscriber_shrinks: AtomicU64,
    /// Shrinks on either side that replaced an index.
    pub replicated_rebuilds: AtomicU64,
    /// What each writer has been told is committed.
    pub commits: [AtomicU64; WRITERS],
}

impl Totals {
    /// A run that has missed one of these has shown nothing about it.
    pub fn has_taken_every_path(&self) -> bool {
        let paths = [
            &self.searched,
            &self.fell_short,
            &self.postponed,
            &self.gin_passes,
            &self.lost_sectors,
            &self.shrinks,
            &self.launched,
            &self.carried_in_runs,
            &self.carried_between_windows,
            &self.advanced_over_windows,
            &self.swaps_in_rebuilds,
            &self.upserts_in_rebuilds,
            &self.publisher_shrinks,
            &self.replicated_rebuilds,
        ];
        paths.iter().all(|count| count.load(SeqCst) > 0)
            && self.scenes.load(SeqCst) >= FEWEST_SCENES
            && self.subscriber_shrinks.load(SeqCst) >= FEWEST_SUBSCRIBER_SHRINKS
    }
}

impl fmt::Display for Totals {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Totals { rounds, crashes, standby_crashes, vacuums, jobs, interrupted, .. } = self;
        let Totals { stopped, several_passes, truncated, commits, shrinks, launched, .. } = self;
        let Totals {
            searched, fell_short, postponed, gin_passes, power_losses, lost_sectors, ..
        } = self;
        let Totals { scenes, carried_in_runs, carried_between_windows, .. } = self;
        let Totals { advanced_over_windows, swaps_in_rebuilds, upserts_in_rebuilds, .. } = self;
        let Totals { publisher_shrinks, subscriber_shrinks, replicated_rebuilds, .. } = self;
        let commits: u64 = commits.iter().map(|count| count.load(SeqCst)).sum();
        write!(
            f,
            "{rounds:?} rounds, {crashes:?} crashes ({power_losses:?} of them power losses, which \
             undid {lost_sectors:?} sectors), {vacuums:?} vacuums \
             (at least {stopped:?} stopped early, {several_passes:?} with several index passes, \
             {truncated:?} truncating, {searched:?} with a search that succeeded, \
             {fell_short:?} with one that fell short, {postponed:?} pruning in Reap, \
             {gin_passes:?} with our pass over GIN), \
             {jobs:?} maintain jobs, {launched:?} runs of the launcher, {shrinks:?} shrinks that moved rows, \
             {interrupted:?} more cancelled or ended, \
             {standby_crashes:?} standby crashes, {commits} commits, \
             {scenes:?} staged scenes (aborted updaters moved {carried_in_runs:?} times in runs and \
             {carried_between_windows:?} times between windows, {advanced_over_windows:?} passes \
             advanced relfrozenxid over several windows, {swaps_in_rebuilds:?} swaps and \
             {upserts_in_rebuilds:?} upserts met a rebuild), \
             {publisher_shrinks:?} shrinks that moved rows on a publisher and \
             {subscriber_shrinks:?} on a subscriber, {replicated_rebuilds:?} that rebuilt an index there"
        )
    }
}
