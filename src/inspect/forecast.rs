//! What a vacuum or an `ANALYZE` would read and write if it ran now, from samples of the pages.

use super::advice::Recall;
use super::heaps;
use super::pressure::Sample;
use crate::engine::options::Options;
use crate::engine::plan::Plan;
use crate::engine::steps::choose;
use crate::pg::Oid;
use crate::pg::catalog::{self, Class, Target};
use crate::pg::heap::map_peek::MapPeek;
use crate::pg::index::Index;
use crate::pg::index::inspected::Inspected;
use crate::pg::process::lock::{Lock, Wait};
use crate::pg::process::usage::Usage;
use crate::pg::stats::{aging, staleness};
use crate::pg::storage::buffer::{Locked, Shared};
use crate::pg::storage::relation::Relation;
use model::inspect::forecast::{Density, Load, chance_of_any, image_bytes};
use model::inspect::sample::{Candidates, Sampling};
use model::layout::btree_page::{BtreePage, Kind};
use model::layout::page::PAGE_SIZE;
use model::policy::past::IndexNow;
use model::policy::search::{self, Prospect};
use model::policy::strategy::Strategy;

/// A WAL record about one page, and what each item adds to it.
const RECORD_BYTES: f64 = 56.0;
const ITEM_BYTES: f64 = 2.0;
const FROZEN_ROW_BYTES: f64 = 8.0;
/// On a page of an index whose entries we cannot read.
const BYTES_PER_ENTRY: f64 = 12.0;
const ANALYSIS_MS_PER_VALUE: f64 = 0.0004;
const ANALYSIS_WAL_PER_COLUMN: f64 = 2000.0;

/// The pages of a sample that would be changed.
#[derive(Default)]
struct Writes {
    pages: f64,
    clean_pages: f64,
    imaged_pages: f64,
    image_bytes: f64,
}

impl Writes {
    /// `pages` like this one, of each of which `kept` stays.
    fn add(&mut self, page: &Locked<Shared>, pages: f64, kept: f64) {
        self.pages += pages;
        self.clean_pages += pages * f64::from(!page.is_dirty());
        let imaged = pages * f64::from(!page.is_fresh());
        self.imaged_pages += imaged;
        self.image_bytes += imaged * kept * image_bytes(page.page());
    }

    /// The bytes that list the items of so many pages. A record with an image leaves that list out.
    fn lists(&self, plan: &Plan, pages: f64, bytes: f64) -> f64 {
        let imaged = self.imaged_pages * f64::from(plan.server.writes_page_images);
        bytes * (1.0 - imaged / pages.max(1.0)).max(0.0)
    }

    fn charge(&self, load: &mut Load, plan: &Plan, record_bytes: f64) {
        let images = if plan.server.writes_page_images { self.image_bytes } else { 0.0 };
        load.dirtied += self.clean_pages;
        load.wal_bytes += (images + record_bytes) * f64::from(plan.heap.needs_wal());
    }
}

fn cached_share(before: Usage) -> f64 {
    let used = before.elapsed();
    used.buffer_hits as f64 / (used.buffer_hits + used.buffer_reads).max(1) as f64
}

/// `None` if the heap or an index is locked.
pub fn of_vacuum(
    target: Target,
    options: &Options,
    past: Recall,
    sampling: Sampling,
) -> Option<Load> {
    let heap = heaps::open(target, Wait::No).ok()??;
    let (options, past) = (Options { own_ages: aging::own_ages(target), ..*options }, past(&heap));
    let plan = Plan::preview(&heap, &options, &past)?;
    let (mut changed, mut marked, mut waiting) = <(Writes, Writes, Writes)>::default();
    let (mut density, mut frozen_rows, before) = (Density::default(), 0.0, Usage::now());
    let sample = Sample::take_and(
        &heap,
        plan.cutoffs,
        plan.blocks.clone(),
        sampling,
        |page, survey, weight| {
            let (found, forecast, weight) =
                (&survey.found, survey.forecast(page.page()), f64::from(weight));
            density.add(
                page.block(),
                f64::from(forecast.stubs) / f64::from((forecast.stubs + found.live).max(1)),
            );
            frozen_rows += weight * f64::from(found.live) * f64::from(found.must_freeze);
            let kept = 1.0 - f64::from(forecast.removable) / f64::from(found.tuples.max(1));
            match forecast.stubs {
                _ if forecast.removable > 0 || found.must_freeze => changed.add(page, weight, kept),
                0 if found.has_invisible => {}
                0 => marked.add(page, weight, f64::from(plan.server.logs_hints)),
                _ => waiting.add(page, weight, f64::from(found.tuples > 0)),
            }
        },
    );
    let (counts, cached, mut load) = (&sample.scan_counts, cached_share(before), Load::default());
    let decision = choose::decide(&plan, counts, (aging::failsafe_is_due(&plan.cutoffs), false));
    let stubs = counts.stubs as f64;
    load.read(plan.reads.to_scan.into(), cached);
    // Each is pruned or frozen, and marked in the map.
    let lists = changed.lists(
        &plan,
        changed.pages,
        counts.removed as f64 * ITEM_BYTES + frozen_rows * FROZEN_ROW_BYTES,
    );
    changed.charge(&mut load, &plan, changed.pages * 2.0 * RECORD_BYTES + lists);
    marked.charge(&mut load, &plan, marked.pages * RECORD_BYTES);
    if decision.strategy == Strategy::Complete && !plan.indexes.is_empty() {
        let pages = counts.stub_pages as f64;
        let lists = waiting.lists(&plan, pages, stubs * ITEM_BYTES);
        waiting.charge(&mut load, &plan, (pages + waiting.pages) * RECORD_BYTES + lists);
        let is_evicted = plan.would_write_twice();
        *(if is_evicted { &mut load.reads } else { &mut load.hits }) += pages;
        load.dirtied +=
            if is_evicted && !plan.may_postpone() { pages - waiting.pages } else { 0.0 };
    }
    // The sample has no all-visible page. Those that a run reads for their age are taken to need it.
    let old_pages = match plan.aggressive {
        true => plan.reads.to_scan.saturating_sub(counts.pages).into(),
        false => f64::from(plan.eager_freezing().successes),
    };
    load.read(if plan.aggressive { 0.0 } else { old_pages }, 0.0);
    let old = Writes {
        pages: old_pages,
        clean_pages: old_pages,
        imaged_pages: old_pages,
        image_bytes: old_pages * PAGE_SIZE as f64,
    };
    old.charge(&mut load, &plan, old_pages * 4.0 * RECORD_BYTES);

    for ((index, now), &is_chosen) in plan.indexes.iter().zip(&decision.indexes) {
        if is_chosen && stubs > 0.0 && !index.is_brin() {
            add_pass(&mut load, &plan, (index, *now), (&sample, &density), sampling)?;
        } else if decision.cleanup && index.is_read_by_its_cleanup() {
            load.read(now.pages.into(), 0.0);
        }
    }
    Some(load)
}

fn add_pass(
    load: &mut Load,
    plan: &Plan,
    (index, now): (&Index, IndexNow),
    (Sample { scan_counts: counts, .. }, density): (&Sample, &Density),
    sampling: Sampling,
) -> Option<()> {
    let (index, mut map) = (Inspected::open(index.oid(), Wait::No).ok()?, MapPeek::new(plan.heap));
    let rows = plan.heap.estimate_rows(plan.pages, counts.pages, counts.live).max(0.0);
    let dead_share = counts.stubs as f64 / (rows + counts.stubs as f64);
    let (mut writes, mut entries, before) = (Writes::default(), 0.0, Usage::now());
    super::read_pages(&index, Candidates::all(now.pages).draw(sampling), |mut pin, weight| {
        let blocks = index.is_btree().then(|| {
            let page = pin.share();
            let leaf = Some(BtreePage(page.page()))
                .filter(|it| page.block() > 0 && it.kind() == Kind::Leaf);
            leaf.and_then(|leaf| leaf.heap_blocks().ok()).unwrap_or_default()
        });
        let (count, share) = match blocks {
            Some(blocks) => {
                let modified =
                    blocks.iter().filter(|&&it| plan.blocks.contains(&it) && !map.bits(it).visible);
                let dead: f64 = modified.map(|&block| density.at(block)).sum();
                (blocks.len() as f64, dead / blocks.len().max(1) as f64)
            }
            None => (image_bytes(pin.share().page()) / BYTES_PER_ENTRY, dead_share),
        };
        writes.add(&pin.share(), f64::from(weight) * chance_of_any(count, share), 1.0 - share);
        entries += f64::from(weight) * count * share;
    });
    let lists = writes.lists(plan, writes.pages, entries * ITEM_BYTES);
    writes.charge(load, plan, writes.pages * RECORD_BYTES + lists);
    let expected = search::expected_pages(now.pages, counts.stub_pages, plan.pages) as f64;
    let is_searched = matches!(now.search, Prospect::Untried | Prospect::Good)
        && search::are_few_enough(counts.stub_pages, plan.pages)
        && writes.pages <= 3.0 * expected;
    load.read(if is_searched { expected } else { now.pages.into() }, cached_share(before));
    Some(())
}

/// Of a table alone, or with its partitions or children.
pub fn of_analysis(table: Oid, with_family: bool) -> Load {
    let mut load = Load::default();
    let Some(class) = Class::find(table) else { return load };
    let members = if with_family { class.family() } else { vec![table] };
    let size = |oid| {
        let relation = Relation::open(oid, Lock::Inspect, Wait::No).ok()?;
        let pages = f64::from(relation.class.check_is_heap().ok().map(|()| relation.pages())?);
        Some((pages, Some(relation.class.rows).filter(|&rows| rows > 0.0).unwrap_or(pages * 50.0)))
    };
    let (pages, rows) =
        members.into_iter().filter_map(size).fold((0.0, 0.0), |a, b| (a.0 + b.0, a.1 + b.1));
    let (most, columns) = (staleness::sample_rows(), f64::from(catalog::columns(table)));
    load.read(f64::min(pages, most), 0.0);
    load.other_ms += f64::min(rows, most) * columns * ANALYSIS_MS_PER_VALUE;
    load.wal_bytes += columns * ANALYSIS_WAL_PER_COLUMN;
    load
}
