//! The tree of keys. Its pages are never deleted, and only the root ever changes its level.

use super::postings;
use super::walker::Walker;
use crate::pg::index::gin::Census;
use crate::pg::runtime::error::Place;
use crate::pg::runtime::inject;
use crate::pg::storage::buffer::{Exclusive, Locked, Pinned, ReadWrite};
use crate::pg::storage::reader::Reader;
use model::Block;
use model::gin::page::{GinPage, Kind, ROOT};

const ENTRY_PAGES: &[Kind] = &[Kind::EntryParent, Kind::EntryLeaf];

/// Lists the leaves that have a downlink, and cleans the run from the leftmost.
pub fn begin(walker: &mut Walker) {
    let (gin, ring) = (walker.gin, &walker.me.ring);
    walker.arrive();
    let mut pin = Pinned::read(&gin, ROOT, ring);
    inject::point("gin_root", 0);
    let root = pin.exclusive();
    if gin.view(&root, ENTRY_PAGES).kind() == Kind::EntryLeaf {
        leaf(walker, root);
        return;
    }
    let mut level = children(walker, &root);
    drop(root);
    // The pages of the level above the leaves may be many, and their children are never held at once.
    let (mut leftmost, mut depth) = (level[0], 0);
    let is_leaf = |block| {
        gin.view(&Pinned::read(&gin, block, ring).share(), ENTRY_PAGES).kind() == Kind::EntryLeaf
    };
    while !is_leaf(leftmost) {
        let parents = std::mem::take(&mut level);
        leftmost = gin.entry_children(&Pinned::read(&gin, parents[0], ring).share())[0];
        let are_leaves = is_leaf(leftmost);
        for mut pin in Reader::new(&gin, ring, &parents) {
            walker.arrive();
            level.extend(children(walker, &pin.share()));
            if are_leaves {
                list(walker, level.drain(..), leftmost);
            }
        }
        depth += 1;
        walker.mind_circles(depth);
    }
    list(walker, level.into_iter(), leftmost);
    inject::point("gin_listed", 0);
    run(walker, Pinned::read(&gin, leftmost, ring));
}

fn children<Mode>(walker: &mut Walker, page: &Locked<Mode>) -> Vec<Block> {
    let children = walker.gin.entry_children(page);
    if walker.is_first_to_count(page.block()) {
        count(&mut walker.counts.census, GinPage(page.page()));
    }
    children
}

/// A leaf for which the set has no room is reached by a right link.
fn list(walker: &Walker, leaves: impl Iterator<Item = Block>, leftmost: Block) {
    for leaf in leaves.filter(|&leaf| leaf != leftmost) {
        walker.split.leaves.add(walker.leaves, leaf);
    }
}

pub fn clean(walker: &mut Walker, hand: &[Block]) {
    let (gin, later) = (walker.gin, walker.leaves.from(hand[hand.len() - 1] + 1));
    for pin in Reader::before(&gin, &walker.me.ring, hand, later) {
        run(walker, pin);
    }
}

/// Cleans a leaf, and those to its right up to the next that is listed.
fn run(walker: &mut Walker, mut pin: Pinned<ReadWrite>) {
    for links in 0.. {
        walker.arrive();
        walker.mind_circles(links);
        inject::point("gin_entry_leaf", pin.block());
        match leaf(walker, pin.exclusive()) {
            Some(right) if !walker.leaves.contains(right) => {
                pin = Pinned::read(&walker.gin, right, &walker.me.ring);
            }
            _ => return,
        }
    }
}

/// Returns its right link.
fn leaf(walker: &mut Walker, mut page: Locked<Exclusive>) -> Option<Block> {
    let (gin, block) = (walker.gin, page.block());
    let place = Place(|| format!("While vacuuming block {block} of {}.", gin.index.name()));
    let mut roots = gin.clean_entry_leaf(&mut page, &mut walker.sieve);
    let (view, is_first) = (GinPage(page.page()), walker.is_first_to_count(block));
    if is_first {
        count(&mut walker.counts.census, view);
    }
    let right = view.right();
    drop((page, place));
    // The trees for which the set has no room are ours.
    roots.retain(|&root| !walker.split.roots.add(walker.roots, root));
    if !roots.is_empty() {
        postings::clean(walker, &roots);
    }
    right
}

pub fn count(census: &mut Census, page: GinPage) {
    census.entry_pages += 1;
    if page.kind() == Kind::EntryLeaf {
        census.entries += page.0.item_count() as u64;
    }
}
