//! One B-tree, searched for a dead set's entries. `README.md` argues why none is missed.
//!
//! Core has nothing like it: `btbulkdelete` reads every page.

use crate::engine::team::participant::Participant;
use crate::engine::team::shared_state::{Approach, IndexSlot};
use crate::engine::team::totals::StepCounts;
use crate::pg::heap::reapable::Receipt;
use crate::pg::index::btree::Btree;
use crate::pg::index::search::Search;
use crate::pg::index::{Index, Pass, Stats};
use crate::pg::runtime::error::Place;
use crate::pg::runtime::inject;
use crate::pg::storage::buffer::Pinned;
use crate::pg::storage::reader::Reader;
use model::Block;
use model::layout::btree_page::Kind;
use model::layout::dead_set::DeadSet;
use model::policy::search::has_lost_too_many;
use model::search::{self, Quest, Tree, Visit};
use model::team::depth::STALL;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

/// `None` means that a full pass must follow. `pass` then counts the entries that have gone.
pub fn attempt(
    me: &Participant,
    (index, slot): (&Index, &IndexSlot),
    dead: DeadSet,
    pass: &mut Pass,
    step_counts: &mut StepCounts,
) -> Option<(Option<Stats>, Receipt)> {
    let approach = Some(slot.approach.get()).filter(|&approach| approach != Approach::FullPass)?;
    let tree = Btree::new(me.heap, index);
    let meta = tree.meta(&me.ring)?;
    let reminders = if meta.waiting_pages > 0 { tree.reminders(&me.ring) } else { Vec::new() };
    // A crash may have left the map with old reminders in place of the newest.
    let trusted = if me.heap.vacuums() > 0 { reminders.len() as u32 } else { 0 };
    let is_pass_owed = has_lost_too_many(meta.waiting_pages.saturating_sub(trusted), slot.pages);
    if is_pass_owed && approach != Approach::SearchAnyway {
        return None;
    }

    let (search, stalls) = (Search::new(tree, dead)?, (approach == Approach::Search).then_some(0));
    let mut walk = Walk { me, tree, search, empty: Vec::new(), pages: 0, stalls };
    let quest = Quest {
        root: meta.root,
        index_pages: slot.pages,
        heap_pages: me.heap.pages(),
        dead_blocks: &dead.stretches(),
        memory_bytes: me.shared.params.index_memory_kb as usize * 1024,
        is_tireless: inject::is_on("search_all"),
    };
    search::search(&mut walk, &quest);
    inject::point("search_done", 0);

    let Walk { search, mut empty, mut pages, .. } = walk;
    let stats = pass.stats.get_or_insert_default();
    stats.tuples_removed += search.removed as f64;
    slot.note_run(search.longest_run);
    let searched = search.finish(&me.ring);
    // Having read few leaves, a search knows nothing of the index's rows.
    stats.estimated_count = searched.is_some();
    pages += searched.as_ref().map_or(0, |_| reminders.len() as u64);
    step_counts.effort.pages += pages;
    slot.result.update(|result| {
        result.pages_read += pages;
        *if searched.is_some() { &mut result.searches } else { &mut result.failed_searches } += 1;
    });
    let (searched, mut stats) = (searched?, *stats);

    let (deleted, reusable) = recycle(me, tree, &reminders);
    // The metapage's count takes in the pages that have lost their reminder.
    (stats.pages_deleted, stats.pages_free) = (meta.waiting_pages.max(deleted), reusable);
    empty.sort_unstable();
    tree.delete_pages(*pass, (&mut stats, true), |delete| {
        for pin in Reader::new(&tree, &me.ring, &empty) {
            me.pause();
            delete(pin);
        }
    });
    stats.num_pages = tree.index.length();
    Some((Some(stats), searched.receipt(&stats)))
}

/// Offers for reuse the pages that earlier runs have deleted. Returns how many of `blocks` are
/// deleted pages, and how many of those it has offered.
fn recycle(me: &Participant, tree: Btree, blocks: &[Block]) -> (u32, u32) {
    let (mut deleted, mut reusable) = (0, 0);
    for mut pin in Reader::new(&tree, &me.ring, blocks) {
        me.pause();
        let Kind::Deleted(safe_xid) = tree.view(&pin.share()).kind() else {
            tree.forget(pin.block());
            continue;
        };
        deleted += 1;
        if tree.is_reusable(safe_xid) {
            tree.index.offer_for_reuse(pin.block());
            reusable += 1;
        }
    }
    (deleted, reusable)
}

/// Reads the pages that the search asks for.
struct Walk<'a> {
    me: &'a Participant<'a>,
    tree: Btree<'a>,
    search: Search<'a>,
    /// Leaves to take out of the tree.
    empty: Vec<Block>,
    pages: u64,
    /// `None` if there is no time for a full pass anyway.
    stalls: Option<u32>,
}

impl Tree for Walk<'_> {
    fn visit(&mut self, block: Block) -> Visit {
        let (me, tree) = (self.me, self.tree);
        me.pause();
        inject::point("search_page", self.pages as u32);
        self.pages += 1;
        me.shared.control.gauges.index_pages.fetch_add(1, Relaxed);
        let _place = Place(|| format!("While searching block {block} of {}.", tree.index.name()));
        let started = Instant::now();
        let mut pin = Pinned::read(&tree, block, &me.ring);
        self.stalls.iter_mut().for_each(|stalls| *stalls += u32::from(started.elapsed() >= STALL));
        let page = pin.share();
        let view = tree.view(&page);
        match view.kind() {
            Kind::Leaf => drop(page),
            Kind::Internal => {
                let children = view.children();
                return Visit::Branch(
                    children.unwrap_or_else(|why| page.malformed(tree.index, why)),
                );
            }
            _ => return Visit::Nothing,
        }
        // It is still a leaf: only a vacuum deletes pages.
        let leaf = self.search.clean(pin.cleanup());
        if leaf.is_none_or(|leaf| leaf.live_tids == 0) {
            self.empty.push(block);
            me.keep(&tree, pin);
        }
        leaf.map_or(Visit::Nothing, Visit::Leaf)
    }

    fn prefetch(&mut self, block: Block) {
        self.search.prefetch(block);
    }

    fn missing(&self) -> u64 {
        self.search.missing()
    }

    fn stalls(&self) -> u32 {
        self.stalls.unwrap_or(0)
    }
}
