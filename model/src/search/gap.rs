//! An unread stretch of a B-tree, and which of its pages to read next.

use crate::Block;
use crate::layout::btree_entries::{Child, End, KEY_BYTES, Key, shared_bytes};
use std::cmp::Ordering;
use std::ops::Range;

/// An unread page, at any level.
#[derive(Clone, Copy)]
pub struct Node {
    pub block: Block,
    /// About how many pages lie under it.
    weight: f32,
    low: Key,
}

/// The entry that borders on a gap.
#[derive(Clone, Copy)]
pub struct Side {
    pub end: End,
    /// How many leaves in a row, up to this one, had dead entries.
    pub streak: u32,
    /// How many of the gap's nodes on this side have been prefetched.
    pub ahead: usize,
}

/// Why a gap may hold dead entries, the best reason first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lead {
    /// It is at an end of the index, or next to a leaf that had some.
    Neighbour,
    /// There are dead items between the heap blocks that its sides point to.
    Blocks,
    /// Its keys' prefix changes, and with it the order of the heap starts anew.
    Prefix,
    /// It runs against the heap's order, as where new rows began to reuse the table's start.
    Wrap,
    None,
}

/// What the leaves so far say of the index.
#[derive(Clone, Copy)]
pub struct Shape {
    /// How many bytes of a key name its run, as the tenant does in `(tenant, at)`.
    pub prefix_bytes: usize,
    /// How a leaf's first block compares with its last.
    pub order: Ordering,
}

pub struct Gap {
    /// `None` at an end of the index.
    left: Option<Side>,
    right: Option<Side>,
    /// In key order.
    pub nodes: Vec<Node>,
    weight: f32,
}

impl Gap {
    pub fn whole(root: Block, pages: Block) -> Self {
        Self::new(None, vec![Node { block: root, weight: pages as f32, low: [0; KEY_BYTES] }], None)
    }

    fn new(left: Option<Side>, nodes: Vec<Node>, right: Option<Side>) -> Self {
        Self { left, right, weight: nodes.iter().map(|node| node.weight).sum(), nodes }
    }

    pub fn lead(&self, dead_blocks: &[Range<Block>], shape: Shape) -> Lead {
        let is_cold = |side: &Side| side.streak == 0;
        let (Some(left), Some(right)) = (self.left.filter(is_cold), self.right.filter(is_cold))
        else {
            return Lead::Neighbour;
        };
        let (a, b) = (left.end.block, right.end.block);
        let next = dead_blocks.partition_point(|blocks| blocks.end <= a.min(b));
        if dead_blocks.get(next).is_some_and(|blocks| blocks.start <= a.max(b)) {
            Lead::Blocks
        } else if shared_bytes(&left.end.key, &right.end.key) < shape.prefix_bytes {
            Lead::Prefix
        } else if a != b && a.cmp(&b) == shape.order.reverse() {
            Lead::Wrap
        } else {
            Lead::None
        }
    }

    /// The node to read next.
    pub fn pick(&self, lead: Lead, prefix_bytes: usize) -> usize {
        match (lead, self.left) {
            (Lead::Neighbour, left) if left.is_none_or(|left| left.streak > 0) => 0,
            (Lead::Neighbour, _) => self.nodes.len() - 1,
            (Lead::Prefix, Some(left)) => {
                let is_past = |node: &Node| shared_bytes(&node.low, &left.end.key) < prefix_bytes;
                self.nodes.iter().position(is_past).unwrap_or(self.nodes.len()).saturating_sub(1)
            }
            _ => {
                let mut before = 0.0;
                let is_middle = |node: &Node| {
                    before += node.weight;
                    before * 2.0 >= self.weight
                };
                self.nodes.iter().position(is_middle).unwrap_or(0)
            }
        }
    }

    /// The side from which a run of dead leaves reaches the node at `at`, if one does.
    pub fn side_of(&self, at: usize) -> Option<Side> {
        let left = self.left.filter(|side| at == 0 && side.streak > 0);
        left.or(self.right.filter(|side| at + 1 == self.nodes.len() && side.streak > 0))
    }

    /// Replaces a node with its children.
    pub fn expand(&mut self, at: usize, children: &[Child]) {
        let parent = self.nodes[at];
        let weight = parent.weight / children.len() as f32;
        let node = |child: &Child| Node {
            block: child.block,
            weight,
            low: child.low.unwrap_or(parent.low),
        };
        self.nodes.splice(at..=at, children.iter().map(node));
        self.left.iter_mut().chain(&mut self.right).for_each(|side| side.ahead = 0);
    }

    /// The gaps on either side of a leaf.
    pub fn split(self, at: usize, first: Side, last: Side) -> (Gap, Gap) {
        let left = Gap::new(self.left, self.nodes[..at].to_vec(), Some(first));
        (left, Gap::new(Some(last), self.nodes[at + 1..].to_vec(), self.right))
    }
}

impl Ord for Gap {
    fn cmp(&self, other: &Self) -> Ordering {
        self.weight.total_cmp(&other.weight)
    }
}

impl PartialOrd for Gap {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Gap {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for Gap {}
