//! The way through one posting tree, which leads only to the leaves that can hold a dead TID.
//!
//! A downlink says where to jump to. Only the bounds of the leaves themselves say what is done.

use super::tid::Tid;
use crate::Block;
use crate::layout::dead_set::DeadSet;

/// A page of the tree, as its parent describes it.
#[derive(Clone, Copy, Debug)]
pub struct Link {
    pub block: Block,
    /// No leaf to its left has a higher TID. It may have lower ones itself, after a deletion.
    pub after: Tid,
    /// Only a guess: it decides what is read ahead.
    upto: Tid,
}

impl Link {
    pub fn root(block: Block) -> Self {
        Self { block, after: Tid::default(), upto: Tid::MAX }
    }

    /// From the page's downlinks.
    pub fn children(self, downlinks: &[(Block, Tid)]) -> impl Iterator<Item = Self> {
        downlinks.iter().enumerate().map(move |(at, &(block, key))| Self {
            block,
            after: at.checked_sub(1).map_or(self.after, |left| downlinks[left].1),
            upto: if at + 1 == downlinks.len() { self.upto } else { key },
        })
    }
}

pub struct Trail<'a> {
    dead: DeadSet<'a>,
    /// No dead TID up to this one is left.
    done: Tid,
    /// The leaf after the last that was cleaned. `None` before the first, and after the rightmost.
    pub next: Option<Block>,
    /// The last answer of the dead set, and the block that it was asked for.
    known: (Block, Option<Block>),
}

impl<'a> Trail<'a> {
    pub fn new(dead: DeadSet<'a>) -> Self {
        Self { dead, done: Tid::default(), next: None, known: (0, dead.next_block(0)) }
    }

    /// For another tree.
    pub fn restart(&mut self) {
        (self.done, self.next) = (Tid::default(), None);
    }

    /// Whether a block with dead items overlaps the TIDs above `after` and up to `upto`.
    fn overlaps(&mut self, after: Tid, upto: Tid) -> bool {
        if after >= upto {
            return false;
        }
        let (from, (asked, found)) = (after.block(), self.known);
        if from < asked || found.is_some_and(|found| found < from) {
            self.known = (from, self.dead.next_block(from));
        }
        self.known.1.is_some_and(|block| Tid::new(block, 0) <= upto)
    }

    pub fn wants(&mut self, link: Link) -> bool {
        self.overlaps(link.after, link.upto)
    }

    /// Whether right links must be followed, before a jump past the TIDs up to this one.
    pub fn owes(&mut self, upto: Tid) -> bool {
        self.overlaps(self.done, upto)
    }

    /// A leaf has been cleaned. Its bound and its right link are from under the same lock.
    pub fn pass(&mut self, bound: Tid, right: Option<Block>) {
        if bound >= self.done {
            (self.done, self.next) = (bound, right);
        }
    }
}
