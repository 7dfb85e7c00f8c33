//! The pages to which no link has led: the free ones, those that are new since, and strays.

use super::entries;
use super::walker::Walker;
use crate::pg::storage::buffer::Pinned;
use crate::pg::storage::reader::Reader;
use model::Block;
use model::gin::page::{DATA, GinPage, Kind, ROOT};
use std::collections::HashSet;

const BATCH: usize = 256;

/// Returns the index's length, and how many pages inserts may reuse.
pub fn of_the_rest(walker: &mut Walker) -> (Block, u32) {
    let (me, gin, counted) = (walker.me, walker.gin, walker.counted);
    let (length, mut free_pages, mut strays) = (gin.index.length(), 0, HashSet::new());
    let mut rest = (ROOT..length).filter(move |&block| !counted.contains(block));
    while let batch = Vec::from_iter(rest.by_ref().take(BATCH))
        && !batch.is_empty()
    {
        for mut pin in Reader::before(&gin, &me.ring, &batch, rest.clone()) {
            walker.arrive();
            let (block, page) = (pin.block(), pin.share());
            let (view, census) = (GinPage(page.page()), &mut walker.counts.census);
            let (kind, is_reusable) = (view.kind(), gin.is_reusable(&page));
            if !is_reusable && view.has_flag(DATA) {
                census.posting_pages += 1;
            } else if kind != Kind::Other {
                entries::count(census, view);
            }
            drop(page);
            if is_reusable {
                gin.index.offer_for_reuse(block);
                free_pages += 1;
            } else if kind == Kind::PostingLeaf {
                clean_strays(walker, Some(block), &mut strays);
            }
        }
    }
    (length, free_pages)
}

/// Older servers delete the left half of an unfinished split, and the right half then never gets a
/// downlink. Should it split meanwhile, its TIDs move to a page that the census may have passed.
fn clean_strays(walker: &mut Walker, mut next: Option<Block>, cleaned: &mut HashSet<Block>) {
    while let Some(block) = next.filter(|&it| !walker.counted.contains(it) && cleaned.insert(it)) {
        walker.me.pause();
        let mut pin = Pinned::read(&walker.gin, block, &walker.me.ring);
        let mut page = pin.exclusive();
        // A new tree's root may have stopped being a leaf.
        if GinPage(page.page()).kind() == Kind::PostingLeaf {
            walker.gin.clean_posting_leaf(&mut page, &mut walker.sieve);
        }
        next = GinPage(page.page()).right();
    }
}
