//! The memory of the dead set. Only the leader allocates, between steps.

use super::shared_state::Params;
use crate::engine::plan::Plan;
use crate::pg::process::shared::{Handle, Words};
use crate::pg::runtime::error::{Code, Error};
use crate::pg::runtime::inject;
use model::layout::dead_set::{self, DeadSet, Extent, REGION_GROUPS};
use model::layout::visibility_map::GROUP_BLOCKS;

/// A range is long enough to make its claim and its read-ahead's start cheap.
const LONGEST_RANGE: u32 = 1024;
/// Enough ranges that the participants end a step at about the same time.
const RANGES_EACH: u32 = 16;

pub struct DeadStore {
    words: Words,
    extent: Extent,
    /// The sizes still to grow through, last first.
    larger: Vec<usize>,
    shared: bool,
    pub range_pages: u32,
    pub limit_bytes: usize,
}

impl DeadStore {
    /// `None` if the system does not have even the first size.
    pub fn new(plan: &Plan, participants: u32) -> Option<Self> {
        let spans = &plan.reads.spans;
        let first = spans.first().map_or(0, |span| span.group);
        let last = spans.last().map_or(0, |span| span.group + span.groups - 1);
        let extent = Extent::new(first * GROUP_BLOCKS, last * GROUP_BLOCKS);
        let budget =
            plan.options.work_mem_kb.unwrap_or(plan.server.work_mem_kb) as usize * 1024 / 4;

        // Every participant reserves for the worst case of a range, which must be a small part.
        let reserved = |pages: u32| dead_set::worst_case(pages) * participants as usize;
        let mut range_pages = LONGEST_RANGE.min(plan.reads.to_scan / (participants * RANGES_EACH));
        while range_pages > GROUP_BLOCKS && reserved(range_pages) > budget / 16 {
            range_pages /= 2;
        }
        range_pages = range_pages.max(GROUP_BLOCKS).next_multiple_of(GROUP_BLOCKS);

        let regions = (last / REGION_GROUPS - first / REGION_GROUPS) as usize;
        let all_dead = dead_set::worst_case(plan.reads.to_scan) + regions * REGION_GROUPS as usize;
        let least = extent.empty_words() + dead_set::worst_case(range_pages);
        let roomy = extent.empty_words() + 4 * reserved(range_pages);
        let mut larger = dead_set::sizes(budget.max(least), roomy.min(budget).max(least));
        // A small table gets no more than it could fill.
        larger[0] = larger[0].min(roomy + all_dead);
        if inject::is_on("tiny_dead_set") {
            larger = vec![least];
        }
        if !Params::collects(plan) {
            larger = vec![extent.empty_words()];
        }
        larger.reverse();

        let shared = participants > 1;
        let words = Words::allocate(larger.pop()?, shared)?;
        DeadSet::create(words.as_slice(), extent);
        Some(Self { words, extent, larger, shared, range_pages, limit_bytes: budget * 4 })
    }

    pub fn set(&self) -> DeadSet<'_> {
        DeadSet::open(self.words.as_slice())
    }

    pub fn handle(&self) -> Handle {
        self.words.handle()
    }

    pub fn clear(&self) {
        DeadSet::create(self.words.as_slice(), self.extent);
    }

    /// False if the set is as large as it may or can be.
    pub fn grow(&mut self) -> bool {
        let Some(size) = self.larger.pop() else { return false };
        let words =
            Words::allocate(size, self.shared).filter(|_| !inject::is_on("no_shared_memory"));
        let Some(words) = words else {
            self.larger.clear();
            out_of_memory("vacuum_ext will do more index rounds").notice();
            return false;
        };
        self.set().copy_to(words.as_slice());
        self.words = words;
        true
    }
}

pub fn out_of_memory(consequence: &str) -> Error {
    Error::new(
        Code::ERRCODE_OUT_OF_MEMORY,
        format!("shared memory has run out, so {consequence}"),
        "Give /dev/shm more room, or lower maintenance_work_mem.",
    )
}
