//! Freezes the pages at a heap's end that have been written since the last checkpoint began. They
//! need no page image, and are mostly dirty still. It is no vacuum, and reports to nobody.

use super::options::{Hints, Options};
use super::steps::update_map::update_map;
use crate::pg::heap::VacuumHeap;
use crate::pg::heap::prune::Pruner;
use crate::pg::heap::visibility_map::{self, MapPin};
use crate::pg::index::Index;
use crate::pg::process::lock::{Lock, Wait};
use crate::pg::process::server::Server;
use crate::pg::process::standbys;
use crate::pg::process::throttle::wal::Hold;
use crate::pg::process::throttle::{Throttle, commons};
use crate::pg::process::watch::Watch;
use crate::pg::runtime::error::Place;
use crate::pg::runtime::inject;
use crate::pg::runtime::settings::FREEZE_NEW_ROWS;
use crate::pg::stats::progress::{Phase, Progress};
use crate::pg::stats::{aging, autovacuum};
use crate::pg::storage::buffer::{Pinned, ReadWrite, Ring};
use crate::pg::storage::reader::Reader;
use model::Block;
use model::policy::fresh::{self, CHUNK_BLOCKS, Kind, Visit};
use model::policy::throttle::Sharing;
use model::team::ranges::Span;
use std::ops::Range;

/// The records' conflict horizons are seconds old, and would cancel a standby's queries.
pub fn is_allowed() -> bool {
    (FREEZE_NEW_ROWS.get() && standbys::all_give_feedback()) || inject::is_on("fresh_always")
}

/// It reads nothing while the horizon is `last_horizon`. Also returns the milliseconds slept.
pub fn freeze(heap: &VacuumHeap, options: &Options, last_horizon: u32) -> (Visit, f64) {
    let horizon = aging::clock(Some(heap), options.own_ages).xids.oldest;
    let mut visit = Visit { is_unfit: !gains(heap), ..Visit::default() };
    if visit.is_unfit {
        return (visit, 0.0);
    }
    if horizon == last_horizon {
        return (Visit { horizon, is_unfinished: true, ..visit }, 0.0);
    }
    let (server, (cutoffs, _)) = (Server::now(), aging::cutoffs(heap, true, options.own_ages));
    let (mut pruner, mut map) = (Pruner::new(heap, cutoffs), MapPin::new(heap));
    let (ring, mut pace) =
        (Ring::new(options.ring_share_kb(&server, 1)), Pace::start(heap, options, &server));
    let (mut end, mut goes_on) = (heap.pages(), true);
    while std::mem::take(&mut goes_on) {
        let chunk = end.saturating_sub(CHUNK_BLOCKS)..end;
        end = chunk.start;
        for mut pin in Reader::new(heap, &ring, &unfrozen(heap, chunk)) {
            inject::point("fresh_page", pin.block());
            if !pace.pause() {
                return (Visit { is_unfinished: true, ..visit }, pace.slept_ms);
            }
            goes_on |= visit.add(page(heap, &mut pin, &mut pruner, &mut map));
        }
    }
    (if visit.is_unfinished { visit } else { Visit { horizon, ..visit } }, pace.slept_ms)
}

/// Where frozen pages bring the vacuum for inserts sooner, that must not read a whole index each time.
fn gains(heap: &VacuumHeap) -> bool {
    let are_cheap = |indexes: Vec<Index>| indexes.iter().all(Index::is_cheap_to_clean_up);
    let open = || Index::open_all(heap, Lock::Inspect, Wait::No);
    heap.needs_wal() && (!autovacuum::COUNTS_FROZEN_PAGES || open().is_some_and(are_cheap))
}

fn unfrozen(heap: &VacuumHeap, chunk: Range<Block>) -> Vec<Block> {
    let mut blocks = Vec::new();
    visibility_map::read(heap, chunk, |stretch| {
        let mask = stretch.present & !stretch.frozen;
        blocks.extend(Span { group: stretch.group, groups: stretch.groups, mask }.blocks());
    });
    blocks
}

/// Freezes it if it is ready, with Scan's own routines.
fn page(
    heap: &VacuumHeap,
    pin: &mut Pinned<ReadWrite>,
    pruner: &mut Pruner,
    map: &mut MapPin,
) -> Kind {
    let block = pin.block();
    let _place = Place(|| format!("While freezing block {block} of {}.", heap.name()));
    map.pin(block);
    let Some(page) = pin.try_cleanup() else { return Kind::Filling };
    // An empty page has not been logged yet, and the ones before it may have been.
    if !page.is_fresh() {
        return if page.page().item_count() == 0 { Kind::Filling } else { Kind::Stale };
    }
    let (free, mut page) = (page.free_space(), pruner.survey(page));
    let kind = fresh::kind(page.locked().page(), page.survey(), free, heap.fillfactor());
    if kind == Kind::Ready {
        page.prune_and_freeze();
        update_map(heap, &mut page, map, Hints::WhenDirty);
    }
    kind
}

/// The throttles, and whoever waits for the table.
struct Pace<'a> {
    options: &'a Options,
    throttle: Throttle,
    watch: Watch,
    _shown: Progress,
    slept_ms: f64,
}

impl<'a> Pace<'a> {
    fn start(heap: &VacuumHeap, options: &'a Options, server: &Server) -> Self {
        let (watch, shown) =
            (Watch::start(None, true, &heap.class, []), Progress::start(heap.oid()));
        watch.yield_to_autovacuum();
        shown.phase(Phase::Scan);
        let throttle = Throttle::start(options.rate(server));
        Self { options, throttle, watch, _shown: shown, slept_ms: 0.0 }
    }

    /// False if the visit is to end. It waits for no standby, as its pages would go stale meanwhile.
    fn pause(&mut self) -> bool {
        if self.options.sharing == Sharing::Launcher {
            self.throttle.change(commons::get().rate.get());
            self.throttle.share(commons::get().jobs());
        }
        self.slept_ms += self.throttle.pause();
        let mut is_held = false;
        if self.options.wal_limits.are_due() {
            self.slept_ms += self.options.wal_limits.pause(|hold| {
                is_held = hold != Hold::Rate;
                !is_held && self.watch.stop().is_none()
            });
        }
        !is_held && self.watch.stop().is_none() && is_allowed()
    }
}
