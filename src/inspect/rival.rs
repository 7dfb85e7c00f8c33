//! Whether a run would finish a heap sooner than the autovacuum that is at it.

use super::heaps;
use crate::engine::options::Options;
use crate::engine::plan::Plan;
use crate::pg::catalog::Target;
use crate::pg::heap::visibility_map;
use crate::pg::process::lock::Wait;
use crate::pg::process::throttle::commons;
use crate::pg::process::usage::Usage;
use crate::pg::sql::{store, views};
use crate::pg::stats::autovacuum;
use model::layout::page::PAGE_SIZE;
use model::policy::memory::Memory;
use model::schedule::autovacuum::Rival;
use serde::Deserialize;
use std::time::Instant;

/// What a page takes at worst, on a network disk.
const SLOWEST_PAGE_MS: f64 = 1.0;

/// `None` unless we can see how far its scan has come. Nothing tells that of its later steps.
pub fn is_outrun(
    target: Target,
    options: &Options,
    memory: &Memory,
    (pid, is_forced): (i32, bool),
) -> Option<bool> {
    #[derive(Deserialize)]
    struct Scan {
        block: u32,
        elapsed_ms: f64,
    }
    const QUERY: &str = "
        SELECT param3 AS block, extract(epoch FROM clock_timestamp() - xact_start) * 1000 AS elapsed_ms
        FROM pg_stat_get_progress_info('VACUUM') JOIN pg_stat_get_activity(NULL) USING (pid)
        WHERE pid = ($1 ->> 0)::int AND param1 = 1 AND xact_start IS NOT NULL";
    let scan = views::select::<Scan>(QUERY, &[pid]).pop()?;
    let heap = heaps::open(target, Wait::No).ok()??;
    let past = memory.past(store::file(heap.filenode()));
    let plan = Plan::preview(&heap, options, &past)?;

    let ahead = visibility_map::count(&heap, scan.block.min(plan.pages)..plan.pages);
    let hit_ms =
        autovacuum::rate(target).ms_for(Usage { buffer_hits: 1, ..Usage::default() }.cost());
    let their_page_ms = hit_ms.max(scan.elapsed_ms / f64::from(scan.block.saturating_add(1)));
    let rival =
        Rival { is_forced, least_ms: f64::from(ahead.pages - ahead.visible) * their_page_ms };

    let indexes = plan.indexes.iter().map(|(index, now)| {
        Some(u64::from(now.pages) + if index.is_btree() { 0 } else { past.cost_of(now.filenode)? })
    });
    let pages = indexes.sum::<Option<u64>>().map(|pages| pages + 2 * u64::from(plan.reads.to_scan));
    let cost = Usage { buffer_reads: 1, buffer_dirtied: 1, ..Usage::default() }.cost();
    let limits_ms =
        plan.options.rate(&plan.server).ms_for(cost) + plan.options.wal_limits.ms_for(PAGE_SIZE);
    let our_page_ms = SLOWEST_PAGE_MS + limits_ms * f64::from(commons::get().jobs());
    let left_ms =
        options.deadline.map(|at| at.saturating_duration_since(Instant::now()).as_secs_f64() * 1e3);
    Some(rival.is_outrun(pages.map(|pages| pages as f64 * our_page_ms), left_ms))
}
