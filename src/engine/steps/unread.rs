//! The rows on the pages that a run does not read, from a sample of them.
//!
//! `vac_estimate_reltuples` takes those pages to be as dense as `pg_class` says. That holds only if
//! whoever marked them all-visible went on to write `pg_class`, and a run that stops does not. It
//! also fails where the pages that were read had fewer rows than the rest, as after a purge.

use crate::engine::plan::Plan;
use crate::pg::check_for_interrupts;
use crate::pg::heap::visibility_map;
use crate::pg::heap::xact_log::XactLog;
use crate::pg::storage::buffer::Ring;
use crate::pg::storage::reader::Reader;
use model::Block;
use model::inspect::sample::{Candidates, Sampling};
use model::survey::Survey;

/// Of the all-visible pages, and again of the others, where all the dead rows are.
const SAMPLING: Sampling = Sampling { pages: Some(300), seed: Some(0) };

/// As in `vac_estimate_reltuples`: a run over less than this part of a table leaves its rows alone.
const NOTICEABLE_FRACTION: Block = 50;

/// Blocks, each with the number of pages that it stands for.
pub struct Unread(Vec<(Block, u32)>);

#[derive(Clone, Copy, Debug, Default)]
pub struct Rows {
    pub live: u64,
    /// Stubs included.
    pub dead: u64,
}

impl Unread {
    /// Before the scan, which changes the map. `None` if `pg_class` will do, or is not to change.
    pub fn draw(plan: &Plan) -> Option<Self> {
        let is_in_doubt = plan.blocks.start > 0
            || (plan.options.recounts && plan.reads.to_scan >= plan.pages / NOTICEABLE_FRACTION)
            || plan.past.is_unfinished
            || plan.reads.map.visible > plan.heap.recorded_visible();
        if !is_in_doubt || plan.blocks.end < plan.pages || plan.reads.to_scan == plan.pages {
            return None;
        }
        let (mut visible, mut modified) = (Candidates::default(), Candidates::default());
        visibility_map::read(plan.heap, 0..plan.blocks.start, |stretch| {
            visible.add_masked(stretch, stretch.visible);
            modified.add(stretch);
        });
        if plan.reads.to_scan < plan.blocks.len() as u32 {
            let skips_unfrozen = plan.reads.skipped_visible > 0;
            visibility_map::read(plan.heap, plan.blocks.clone(), |stretch| {
                let skipped = if skips_unfrozen { stretch.visible } else { stretch.frozen };
                visible.add_masked(stretch, skipped);
            });
        }
        Some(Self(visible.draw(SAMPLING).chain(modified.draw(SAMPLING)).collect()))
    }

    pub fn count(&self, plan: &Plan) -> Rows {
        let (heap, ring) = (plan.heap, Ring::new(plan.options.ring_share_kb(&plan.server, 1)));
        let (mut log, mut rows) = (XactLog::new(heap), Rows::default());
        let mut survey = Survey::new(plan.cutoffs, plan.cutoffs.freeze.xid);
        let (blocks, weights): (Vec<Block>, Vec<u32>) = self.0.iter().copied().unzip();
        for (mut pin, weight) in Reader::new(heap, &ring, &blocks).zip(weights) {
            check_for_interrupts();
            log.survey(heap, &pin.share(), &mut survey);
            let dead = survey.found.recently_dead as usize + survey.dead.len() + survey.stubs.len();
            rows.live += u64::from(survey.found.live) * u64::from(weight);
            rows.dead += dead as u64 * u64::from(weight);
        }
        rows
    }
}
