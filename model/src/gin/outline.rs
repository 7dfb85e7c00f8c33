//! The shape of a posting tree that nobody is changing, and what goes with each empty leaf.

use crate::Block;

/// One page to take out of the tree.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cut {
    /// By the downlinks. An unfinished split can hide a page between the two.
    pub left: Block,
    pub page: Block,
    pub parent: Block,
}

struct Node {
    block: Block,
    /// Positions in the level above, and in its own.
    parent: usize,
    left: Option<usize>,
    right: usize,
    children: usize,
}

/// The root's level is first, and the leaves' last.
pub struct Outline(Vec<Vec<Node>>);

impl Outline {
    pub fn new(root: Block) -> Self {
        Self(vec![vec![Node { block: root, parent: 0, left: None, right: 1, children: 0 }]])
    }

    pub fn lowest(&self) -> Vec<Block> {
        self.0[self.0.len() - 1].iter().map(|node| node.block).collect()
    }

    /// Takes the children of each page of the lowest level.
    pub fn deepen(&mut self, families: &[Vec<Block>]) {
        let (above, mut level) = (self.0.len() - 1, Vec::new());
        for (parent, family) in families.iter().enumerate() {
            self.0[above][parent].children = family.len();
            for &block in family {
                let (left, right) = (level.len().checked_sub(1), level.len() + 1);
                level.push(Node { block, parent, left, right, children: 0 });
            }
        }
        self.0.push(level);
    }

    /// Offers each of these pages to `cut`, followed by the ancestors that have no other child. It
    /// takes them all, or returns false. The leftmost pages are never offered.
    pub fn prune(mut self, is_empty: impl Fn(Block) -> bool, mut cut: impl FnMut(&[Cut]) -> bool) {
        for lowest in 1..self.0.len() {
            for at in 0..self.0[lowest].len() {
                if is_empty(self.0[lowest][at].block)
                    && let Some((places, cuts)) = self.branch(lowest, at)
                    && cut(&cuts)
                {
                    (0..=lowest).rev().zip(places).for_each(|(level, at)| self.remove(level, at));
                }
            }
        }
    }

    fn remove(&mut self, level: usize, at: usize) {
        let Node { parent, left, right, .. } = self.0[level][at];
        self.0[level - 1][parent].children -= 1;
        left.into_iter().for_each(|left| self.0[level][left].right = right);
        self.0[level].get_mut(right).into_iter().for_each(|right| right.left = left);
    }

    fn branch(&self, level: usize, mut at: usize) -> Option<(Vec<usize>, Vec<Cut>)> {
        let (mut places, mut cuts) = (Vec::new(), Vec::new());
        for pair in self.0[..=level].windows(2).rev() {
            let (node, parent) = (&pair[1][at], &pair[0][pair[1][at].parent]);
            let left = pair[1][node.left?].block;
            places.push(at);
            cuts.push(Cut { left, page: node.block, parent: parent.block });
            if parent.children > 1 {
                return Some((places, cuts));
            }
            at = node.parent;
        }
        None
    }
}
