//! Looks for a dead set's entries in a B-tree without reading all of it.
//!
//! A stub has no key. But where keys grow with time, the leaves point to the heap in its own order,
//! and can be bisected by the blocks that they point to. All of this is guesswork: it decides which
//! pages are read, and only `Tally` proves that nothing was missed.
//!
//! The unread part of the tree is a set of gaps, each between two leaves that have been read. The
//! search cuts the most promising gap in two by reading one of its leaves.

mod gap;
#[cfg(test)]
mod tests;

use crate::Block;
use crate::layout::btree_entries::{Child, End, KEY_BYTES, shared_bytes};
use gap::{Gap, Lead, Node, Shape, Side};
use std::collections::BinaryHeap;
use std::ops::Range;

/// Finding every entry earns the right to read this share of the index.
const EARNED_SHARE: f64 = 0.5;
/// A read that depends on the one before cannot be asked for ahead, and costs as much as this many.
const PROBE_COST: f64 = 3.0;
/// A full pass, which is read ahead, gets so many pages in the time of one read that stalls.
const STALL_COST: f64 = 32.0;
/// The way down, and a look at each end.
const FREE_STALLS: f64 = 12.0;
/// The reads that a search gets with nothing to show: a fiftieth of the index, within these bounds.
const CREDIT: Range<Block> = 24..256;
/// So many leaves tell whether the index follows the heap at all.
const SAMPLE_LEAVES: u32 = 8;
const MOST_AHEAD: usize = 32;

pub trait Tree {
    /// Reads a page. If it is a leaf, its dead entries are deleted.
    fn visit(&mut self, block: Block) -> Visit;
    fn prefetch(&mut self, block: Block);
    /// How many of the dead set's items have not been found yet.
    fn missing(&self) -> u64;
    /// How many visits have waited for the disk, where a full pass would be spared that.
    fn stalls(&self) -> u32;
}

pub enum Visit {
    Branch(Vec<Child>),
    Leaf(Leaf),
    /// An empty leaf, or a page that is no part of the tree.
    Nothing,
}

/// A leaf as it was before its dead entries went.
#[derive(Clone, Copy, Debug)]
pub struct Leaf {
    pub first: End,
    pub last: End,
    /// The distance between the lowest and the highest heap block that it points to.
    pub span: Block,
    pub dead_tids: u32,
    pub live_tids: u32,
}

pub struct Quest<'a> {
    pub root: Block,
    pub index_pages: Block,
    pub heap_pages: Block,
    /// The heap blocks with dead items, in order.
    pub dead_blocks: &'a [Range<Block>],
    pub memory_bytes: usize,
    /// For tests: go on whatever it costs, until every leaf has been read.
    pub is_tireless: bool,
}

/// Returns when every entry has been found, or a full pass has become the better bet.
pub fn search(tree: &mut impl Tree, quest: &Quest) {
    let mut search = Search {
        total: tree.missing(),
        tree,
        quest,
        promising: Default::default(),
        blind: BinaryHeap::new(),
        shared_bytes: [0; KEY_BYTES + 1],
        order: 0,
        nodes: 1,
        reads: 0,
        probes: 0,
        reads_in_vain: 0,
        leaves: 0,
        scattered_leaves: 0,
    };
    search.file(Gap::whole(quest.root, quest.index_pages));
    while search.tree.missing() > 0
        && (quest.is_tireless || search.is_paying())
        && let Some((gap, lead)) = search.next_gap()
    {
        search.cut(gap, lead);
    }
}

struct Search<'a, T> {
    tree: &'a mut T,
    quest: &'a Quest<'a>,
    total: u64,
    /// A stack for each lead but the last. Depth first, finds come steadily and pay for the rest.
    promising: [Vec<Gap>; Lead::None as usize],
    /// The widest first.
    blind: BinaryHeap<Gap>,
    /// How many leaves' keys shared each number of leading bytes.
    shared_bytes: [u32; KEY_BYTES + 1],
    /// The sum of how each leaf's first block compared with its last.
    order: i64,
    /// In all gaps together.
    nodes: usize,
    reads: u32,
    probes: u32,
    /// Since the last find.
    reads_in_vain: u32,
    leaves: u32,
    scattered_leaves: u32,
}

impl<T: Tree> Search<'_, T> {
    fn is_paying(&self) -> bool {
        let pages = self.quest.index_pages;
        let credit = (pages / 50).clamp(CREDIT.start, CREDIT.end);
        let found = 1.0 - self.tree.missing() as f64 / self.total as f64;
        let earned = found * EARNED_SHARE * f64::from(pages);
        let is_shuffled =
            self.leaves >= SAMPLE_LEAVES && self.scattered_leaves * 4 > self.leaves * 3;
        // Each stretch of dead blocks may take probes of its own.
        let stretches = self.quest.dead_blocks.len() as f64;
        let trust = (f64::from(pages) / 8.0 - stretches * STALL_COST).max(0.0);
        !is_shuffled
            && f64::from(self.tree.stalls()) < FREE_STALLS + (trust + earned) / STALL_COST
            && self.reads_in_vain < credit
            && f64::from(self.reads) < f64::from(credit) + earned
            && f64::from(self.probes) < f64::from(credit) + earned / PROBE_COST
            && self.nodes * size_of::<Node>() <= self.quest.memory_bytes
    }

    /// The prefix is what the keys of a typical leaf share.
    fn shape(&self) -> Shape {
        let mut below = 0;
        let is_median = |&count: &u32| {
            below += count;
            below * 2 >= self.leaves
        };
        let prefix_bytes = self.shared_bytes.iter().position(is_median).unwrap_or(0);
        Shape { prefix_bytes, order: self.order.cmp(&0) }
    }

    fn file(&mut self, gap: Gap) {
        if !gap.nodes.is_empty() {
            match gap.lead(self.quest.dead_blocks, self.shape()) {
                Lead::None => self.blind.push(gap),
                lead => self.promising[lead as usize].push(gap),
            }
        }
    }

    fn next_gap(&mut self) -> Option<(Gap, Lead)> {
        let gap = self.promising.iter_mut().find_map(Vec::pop).or_else(|| self.blind.pop())?;
        let lead = gap.lead(self.quest.dead_blocks, self.shape());
        Some((gap, lead))
    }

    /// Reads one page of the gap.
    fn cut(&mut self, mut gap: Gap, lead: Lead) {
        let at = gap.pick(lead, self.shape().prefix_bytes);
        let from = gap.side_of(at).filter(|_| lead == Lead::Neighbour);
        let (streak, ahead) = from.map_or((0, 0), |side| (side.streak, side.ahead));
        // The longer a run of dead leaves has been, the likelier it is to go on.
        let wanted = (streak as usize / 2).min(MOST_AHEAD).min(gap.nodes.len() - 1);
        for distance in ahead.max(1)..=wanted {
            let [before, block] = [distance - 1, distance].map(|d| gap.nodes[at.abs_diff(d)].block);
            // The kernel sees a sequential read coming, and advice would only get in its way.
            if block != before.wrapping_add(1) {
                self.tree.prefetch(block);
            }
        }
        self.reads += 1;
        self.probes += u32::from(streak == 0);
        self.reads_in_vain += 1;
        self.nodes -= 1;
        match self.tree.visit(gap.nodes[at].block) {
            Visit::Branch(children) => {
                self.nodes += children.len();
                gap.expand(at, &children);
                self.file(gap);
            }
            Visit::Nothing => {
                gap.expand(at, &[]);
                self.file(gap);
            }
            Visit::Leaf(leaf) => {
                self.learn(&leaf);
                let streak = if leaf.dead_tids > 0 { streak + 1 } else { 0 };
                let side = |end: End| Side { end, streak, ahead: wanted };
                let (left, right) = gap.split(at, side(leaf.first), side(leaf.last));
                self.file(right);
                self.file(left);
            }
        }
    }

    fn learn(&mut self, leaf: &Leaf) {
        self.leaves += 1;
        self.order += leaf.first.block.cmp(&leaf.last.block) as i64;
        self.shared_bytes[shared_bytes(&leaf.first.key, &leaf.last.key)] += 1;
        // A queue's rows may lie anywhere in the heap, and still die side by side in the index.
        let is_scattered = leaf.span > self.quest.heap_pages / 2 && leaf.dead_tids < leaf.live_tids;
        self.scattered_leaves += u32::from(is_scattered);
        if leaf.dead_tids > 0 {
            self.reads_in_vain = 0;
        }
    }
}
