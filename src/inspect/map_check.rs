//! Finds the bits of the visibility map that claim more than their pages hold.

use crate::pg::check_for_interrupts;
use crate::pg::heap::Heap;
use crate::pg::heap::map_peek::MapPeek;
use crate::pg::heap::visibility_map::Bits;
use crate::pg::heap::xact_log::XactLog;
use crate::pg::stats::aging;
use model::Block;
use model::layout::heap_page::Tuple;
use model::layout::page::{Malformed, PAGE_ALL_VISIBLE, Page};
use model::layout::visibility_map::BLOCKS_PER_PAGE;
use model::layout::xid::{Cutoffs, Horizon, Mxid, Xid};
use model::policy::aging::OwnAges;
use model::survey::Survey;
use model::survey::findings::{Multixact, Status, Transactions};
use serde::Serialize;

#[derive(Serialize)]
pub struct Problem {
    block: Block,
    problem: String,
}

pub fn check(heap: &Heap, mut each: impl FnMut(Problem)) {
    let (pages, table) = (heap.pages(), heap.frozen_horizon());
    // The horizon can move back, so a row that is younger than today's proves nothing. Against
    // the next XID, only what was never visible to all, or is no longer, stands out.
    let clock = aging::clock(Some(heap), OwnAges::default());
    let next = Horizon { xid: Xid(clock.xids.next), mxid: Mxid(clock.mxids.next) };
    let mut survey = Survey::new(Cutoffs { table, oldest: next, freeze: table }, table.xid);
    let mut log = Forgetful { log: XactLog::new(heap), table };

    let (mut ahead, mut map) = (MapPeek::new(heap), MapPeek::new(heap));
    let mut claims = |&block: &Block| {
        check_for_interrupts();
        ahead.bits(block) != Bits::default()
    };
    super::read_pages(heap, (0..pages).filter(&mut claims).map(|b| (b, ())), |mut pin, ()| {
        let block = pin.block();
        map.bits(block);
        let problems = {
            // A writer clears the bits before it unlocks the page, so here the two agree.
            let page = pin.share();
            problems(map.bits(block), page.page(), &mut survey, &mut log)
        };
        problems.into_iter().for_each(|problem| each(Problem { block, problem }));
    });

    // Such a bit would vouch for whatever is put there. The table may have grown meanwhile.
    let map_end = (pages / BLOCKS_PER_PAGE + 1).saturating_mul(BLOCKS_PER_PAGE);
    for block in (pages..map_end).filter(claims).filter(|&block| block >= heap.pages()) {
        each(Problem { block, problem: "marked, but past the end of the table".into() });
    }
}

fn problems(bits: Bits, page: Page, survey: &mut Survey, log: &mut Forgetful) -> Vec<String> {
    if !bits.visible {
        return Vec::from_iter(
            bits.frozen.then(|| "marked all-frozen, but not all-visible".into()),
        );
    }
    if let Err(Malformed(why)) = survey.read(page, log) {
        return vec![format!("marked all-visible, but {why}")];
    }
    let found = &survey.found;
    let has_invisible = found.live < found.tuples || found.next_prunable.is_normal();
    let has_ids = found.has_xmax || found.newest_xmin.is_normal();
    let faults = [
        (!page.has_flag(PAGE_ALL_VISIBLE), "marked all-visible, but the page's own flag is clear"),
        (has_invisible, "marked all-visible, but holds a deleted or uncommitted row"),
        (!survey.stubs.is_empty(), "marked all-visible, but holds an LP_DEAD stub"),
        (bits.frozen && has_ids, "marked all-frozen, but holds a row that is not frozen"),
    ];
    faults.into_iter().filter(|fault| fault.0).map(|fault| fault.1.into()).collect()
}

/// A wrong all-frozen bit leaves IDs behind whose log is gone. Asking for one would be an error.
struct Forgetful {
    log: XactLog,
    table: Horizon,
}

impl Transactions for Forgetful {
    fn status(&mut self, xid: Xid) -> Status {
        let is_gone = xid.is_normal() && xid.precedes(self.table.xid);
        if is_gone { Status::Committed } else { self.log.status(xid) }
    }

    fn multixact(&mut self, tuple: Tuple, cutoffs: &Cutoffs) -> Multixact {
        if Mxid(tuple.xact_fields().xmax).precedes(self.table.mxid) {
            return Multixact { updater: None, horizon: self.table, must_freeze: true };
        }
        self.log.multixact(tuple, cutoffs)
    }

    fn refresh(&mut self) {
        self.log.refresh();
    }
}
