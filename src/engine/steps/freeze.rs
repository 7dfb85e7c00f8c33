//! Freeze: reads some of the all-visible pages that Scan skipped, and freezes those that are old.
//!
//! Stands in for the eager scanning of 18. It follows the work that is owed, so a stop costs
//! nothing but some freezing.

use super::scanner::Scanner;
use crate::engine::team::participant::Participant;
use crate::engine::team::run::Leader;
use crate::engine::team::step::Step;
use crate::engine::team::totals::StepCounts;
use crate::pg::heap::visibility_map;
use crate::pg::runtime::inject;
use crate::pg::storage::reader::Reader;
use model::Block;
use model::policy::eager;
use model::team::ranges::Span;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

pub fn lead(leader: &mut Leader) {
    let (plan, control) = (leader.plan, leader.me.shared.control);
    let eager::Allowance { successes, failures_per_region } = plan.eager_freezing();
    let is_stopping = leader.totals.stop.is_some() || leader.check_stop().is_err();
    if successes == 0 || is_stopping || leader.totals.failsafe {
        return;
    }
    control.may_freeze.store(successes, Relaxed);
    leader.recruit(successes.into());
    let step = Step::Freeze { blocks: (plan.blocks.start, plan.blocks.end), failures_per_region };
    leader.run(step, |me, _, step_counts| {
        regions(me, plan.blocks.clone(), failures_per_region, step_counts)
    });
}

pub fn regions(
    me: &Participant,
    blocks: Range<Block>,
    failures_per_region: u32,
    step_counts: &mut StepCounts,
) {
    let (control, mut scanner) = (me.shared.control, Scanner::new(me));
    let goes_on = || control.may_freeze.load(Relaxed) > 0 && !me.is_halted();
    while goes_on()
        && let Some(region) =
            eager::region(blocks.clone(), control.next_region.fetch_add(1, Relaxed))
    {
        let mut failures = 0;
        for mut pin in Reader::new(me.heap, &me.ring, &candidates(me, region)) {
            me.pause();
            inject::point("freeze_page", pin.block());
            if scanner.freeze(&mut pin) {
                let _ = control.may_freeze.fetch_update(Relaxed, Relaxed, |n| n.checked_sub(1));
            } else {
                failures += 1;
            }
            if failures == failures_per_region || !goes_on() {
                break;
            }
        }
    }
    scanner.finish(step_counts);
}

/// The region's all-visible pages that are not frozen, and that Scan has not just read.
fn candidates(me: &Participant, region: Range<Block>) -> Vec<Block> {
    let mut blocks = Vec::new();
    visibility_map::read(me.heap, region, |stretch| {
        let mask = stretch.visible & !stretch.frozen;
        let span = Span { group: stretch.group, groups: stretch.groups, mask };
        blocks.extend(span.blocks().filter(|&block| !me.shared.is_planned(block)));
    });
    // Each run starts elsewhere, so that the same young pages do not use up the failures for ever.
    let start = (me.shared.params.cutoffs.oldest.xid.0 as usize).checked_rem(blocks.len());
    blocks.rotate_left(start.unwrap_or(0));
    blocks
}
