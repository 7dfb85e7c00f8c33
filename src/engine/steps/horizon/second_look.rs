//! After the last round over the whole table, looks for old XIDs that an `UPDATE` has copied out of its sight.
//!
//! Core reads the map as it goes, and so meets a copy on a page that was frozen at its start. Our plan
//! would skip that page. A copy clears the page's map bits, which only we could set again.

use crate::engine::team::run::Leader;
use crate::engine::team::step::Step;
use crate::pg::heap::prune::Pruner;
use crate::pg::heap::visibility_map;
use crate::pg::storage::reader::Reader;
use model::Block;
use model::team::ranges::Span;
use std::time::Instant;

/// Bounds the list of blocks, and is a multiple of what one page of the map covers.
const BLOCKS_AT_ONCE: Block = 8 * model::layout::visibility_map::BLOCKS_PER_PAGE;

pub fn lead(leader: &mut Leader) {
    let (plan, me, watch) = (leader.plan, &leader.me, leader.watch);
    let has_settled = plan.settled.xid == plan.cutoffs.oldest.xid;
    let has_seen_all = plan.covers_table() && leader.totals.scanned_to == plan.pages;
    if has_settled || !has_seen_all || plan.reads.skipped_visible > 0 {
        return;
    }
    // A row that left a page before Scan came may have landed on one that Scan had read. With
    // workers that can be a later page, where core would meet it.
    let is_all_in_doubt = leader.totals.scan_counts.has_roamed || leader.totals.workers > 0;
    let (started, pages) = (Instant::now(), me.heap.pages());
    let mut pruner = Pruner::new(me.heap, plan.cutoffs);
    leader.totals.has_looked_again = me.account(|step_counts| {
        (0..pages).step_by(BLOCKS_AT_ONCE as usize).all(|start| {
            let (end, mut blocks) = (start.saturating_add(BLOCKS_AT_ONCE).min(pages), Vec::new());
            visibility_map::read(me.heap, start..end, |stretch| {
                let mask = stretch.present & !stretch.visible;
                if mask != 0 {
                    let span = Span { group: stretch.group, groups: stretch.groups, mask };
                    blocks.extend(span.blocks());
                }
            });
            blocks.retain(|&block| is_all_in_doubt || !me.shared.is_planned(block));
            Reader::new(me.heap, &me.ring, &blocks).all(|mut pin| {
                me.pause();
                let found = pruner.survey(pin.share()).survey().found;
                step_counts.scan_counts.hold(found.roaming);
                watch.stop().is_none()
            })
        })
    });
    leader.collect(Step::Scan, started);
}
