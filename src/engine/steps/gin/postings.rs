//! Posting trees. Each is walked by one participant, who is also the only one to delete its pages.

use super::walker::Walker;
use crate::pg::runtime::error::Place;
use crate::pg::runtime::inject;
use crate::pg::storage::buffer::{Pinned, ReadWrite};
use crate::pg::storage::reader::Reader;
use model::Block;
use model::gin::page::{GinPage, Kind};
use model::gin::tid::Tid;
use model::gin::trail::Link;

/// Nobody can use a key while its leaves are deleted, so that is done for this many at a time.
const DELETIONS_PER_LOCK: usize = 2048;

const MOST_LEVELS: u32 = 32;

struct Tree {
    root: Block,
    /// The root's children that may lead to a dead TID, and the others.
    wanted: Vec<Link>,
    skipped: Vec<Link>,
    is_deep: bool,
    empty: Vec<Block>,
}

/// Most trees are small, so one reader has the children of all these roots.
pub fn clean(walker: &mut Walker, roots: &[Block]) {
    let (me, gin) = (walker.me, walker.gin);
    let (mut trees, later) = (Vec::new(), walker.roots.from(roots[roots.len() - 1] + 1));
    for pin in Reader::before(&gin, &me.ring, roots, later) {
        let root = pin.block();
        if let Page::Parent(children) = visit(walker, pin, Link::root(root)) {
            let (wanted, skipped) = children.into_iter().partition(|&it| walker.trail.wants(it));
            trees.push(Tree { root, wanted, skipped, is_deep: false, empty: Vec::new() });
        }
    }
    let blocks = Vec::from_iter(trees.iter().flat_map(|tree| &tree.wanted).map(|link| link.block));
    let mut pins = Reader::new(&gin, &me.ring, &blocks);
    for tree in &mut trees {
        walker.trail.restart();
        for link in std::mem::take(&mut tree.wanted) {
            descend(walker, tree, (pins.next().expect("a pin for each link"), link), 0);
        }
        catch_up(walker, tree, Tid::MAX);
        if tree.is_deep {
            // The census then knows their leaves without reading them.
            let skipped = std::mem::take(&mut tree.skipped);
            let blocks = Vec::from_iter(skipped.iter().map(|link| link.block));
            for (pin, link) in Reader::new(&gin, &me.ring, &blocks).zip(skipped) {
                step(walker, tree, pin, link);
            }
        }
        for pages in tree.empty.chunks(DELETIONS_PER_LOCK) {
            me.pause();
            inject::point("gin_delete", tree.root);
            walker.counts.deleted_pages += gin.delete_pages(tree.root, pages, &me.ring);
        }
    }
}

fn descend(
    walker: &mut Walker,
    tree: &mut Tree,
    (pin, link): (Pinned<ReadWrite>, Link),
    depth: u32,
) {
    catch_up(walker, tree, link.after);
    let Some(mut children) = step(walker, tree, pin, link) else { return };
    tree.is_deep = true;
    if depth > MOST_LEVELS {
        walker.circle();
    }
    children.retain(|&child| walker.trail.wants(child));
    let (gin, blocks) = (walker.gin, Vec::from_iter(children.iter().map(|link| link.block)));
    for child in Reader::new(&gin, &walker.me.ring, &blocks).zip(children) {
        descend(walker, tree, child, depth + 1);
    }
}

/// Follows right links until no dead TID up to this one is left. That finds the leaves which have
/// been split off since their parent was read, and those which a deletion has given lower TIDs.
fn catch_up(walker: &mut Walker, tree: &mut Tree, upto: Tid) {
    let (mut below, mut links) = (None, 0);
    while walker.trail.owes(upto) {
        // With no leaf to go on from, the way leads down to the leftmost.
        let block = below.or(walker.trail.next).unwrap_or(tree.root);
        let pin = Pinned::read(&walker.gin, block, &walker.me.ring);
        let children = step(walker, tree, pin, Link::root(block));
        below = children.and_then(|children| Some(children.first()?.block));
        links += 1;
        walker.mind_circles(links);
    }
}

/// Returns a parent's children.
fn step(
    walker: &mut Walker,
    tree: &mut Tree,
    pin: Pinned<ReadWrite>,
    link: Link,
) -> Option<Vec<Link>> {
    match visit(walker, pin, link) {
        Page::Parent(children) => {
            // A crash has come between the deletion of its last child and its own.
            tree.empty.extend(children.is_empty().then_some(link.block));
            Some(children)
        }
        Page::Leaf { bound, right, is_empty } => {
            walker.trail.pass(bound, right);
            tree.empty.extend((is_empty && right.is_some()).then_some(link.block));
            None
        }
    }
}

enum Page {
    Parent(Vec<Link>),
    Leaf { bound: Tid, right: Option<Block>, is_empty: bool },
}

/// The lock is exclusive from the start, since a root can stop being a leaf while it is unlocked.
fn visit(walker: &mut Walker, mut pin: Pinned<ReadWrite>, link: Link) -> Page {
    let (gin, block) = (walker.gin, pin.block());
    walker.arrive();
    inject::point("gin_posting_page", block);
    let _place = Place(|| format!("While vacuuming block {block} of {}.", gin.index.name()));
    let mut count = |block| {
        let is_first = walker.is_first_to_count(block);
        walker.counts.census.posting_pages += u32::from(is_first);
    };
    count(block);
    let mut page = pin.exclusive();
    if GinPage(page.page()).kind() == Kind::PostingParent {
        let downlinks = gin.downlinks(&page);
        downlinks.iter().for_each(|&(child, _)| count(child));
        return Page::Parent(link.children(&downlinks).collect());
    }
    let is_empty = gin.clean_posting_leaf(&mut page, &mut walker.sieve);
    let view = GinPage(page.page());
    Page::Leaf { bound: view.bound(), right: view.right(), is_empty }
}
