//! Takes empty pages out of a posting tree.
//!
//! Stands in for `ginScanToDelete` and `ginDeletePage`.

use super::{Gin, STANDARD};
use crate::pg::critical;
use crate::pg::runtime::ffi::{self, guarded};
use crate::pg::storage::buffer::{Cleanup, Exclusive, Locked, Pinned, Ring, Writable};
use model::Block;
use model::gin::outline::{Cut, Outline};
use model::gin::page::{DELETED, FLAGS_AT, GinPage, INCOMPLETE_SPLIT, Kind, RIGHT_AT, SPECIAL_AT};
use model::layout::page::Malformed;
use pgrx::pg_sys;
use std::collections::HashSet;

const POSTING_PAGES: &[Kind] = &[Kind::PostingParent, Kind::PostingLeaf];

impl Gin<'_> {
    /// Returns how many pages went. Every insert pins the root, so the tree keeps its shape under the
    /// root's cleanup lock. The caller must have no pin in this tree.
    pub fn delete_pages(self, root: Block, empty: &[Block], ring: &Ring) -> u32 {
        let (empty, mut deleted) = (HashSet::<&Block>::from_iter(empty), 0);
        let mut pin = Pinned::read(&self, root, ring);
        let mut root = pin.cleanup();
        self.outline(&root, ring).prune(
            |page| empty.contains(&page),
            |cuts| {
                let is_cut = self.cut(&mut root, cuts, ring);
                deleted += u32::from(is_cut) * cuts.len() as u32;
                is_cut
            },
        );
        deleted
    }

    fn children<Mode>(self, page: &Locked<Mode>) -> Vec<Block> {
        self.downlinks(page).into_iter().map(|(child, _)| child).collect()
    }

    fn outline(self, root: &Locked<Cleanup>, ring: &Ring) -> Outline {
        let (mut outline, mut seen) = (Outline::new(root.block()), HashSet::from([root.block()]));
        let read = |block| Pinned::read(&self, block, ring);
        let mut families = vec![self.children(root)];
        loop {
            outline.deepen(&families);
            let level = outline.lowest();
            // To lock a page twice would be a wait that nothing ends.
            if level.is_empty() || !level.iter().all(|&block| seen.insert(block)) {
                root.malformed(self.index, Malformed("its downlinks do not form a tree"));
            }
            if self.view(&read(level[0]).share(), POSTING_PAGES).kind() == Kind::PostingLeaf {
                return outline;
            }
            families = level.iter().map(|&block| self.children(&read(block).share())).collect();
        }
    }

    /// All of `cuts` or none, so that no scan meets a parent without children. A scan holds a page
    /// only while it locks its right sibling, so within a level our locks go from left to right.
    fn cut(self, root: &mut Locked<Cleanup>, cuts: &[Cut], ring: &Ring) -> bool {
        let (read, top) = (|block| Pinned::read(&self, block, ring), cuts[cuts.len() - 1].parent);
        let mut pins = Vec::from_iter(cuts.iter().map(|cut| (read(cut.left), read(cut.page))));
        let mut top = (top != root.block()).then(|| read(top));
        let mut top = top.as_mut().map(Pinned::exclusive);
        let mut pairs = Vec::from_iter(
            pins.iter_mut().map(|(left, page)| (left.exclusive(), page.exclusive())),
        );
        // The right half of an unfinished split has no downlink, and must stay in the chain.
        let is_free = |(left, page): &(Locked<Exclusive>, Locked<Exclusive>)| {
            let view = self.view(page, POSTING_PAGES);
            let is_adjacent = self.view(left, POSTING_PAGES).right() == Some(page.block());
            is_adjacent && view.right().is_some() && !view.has_flag(INCOMPLETE_SPLIT)
        };
        let is_empty = self.view(&pairs[0].1, POSTING_PAGES).is_empty();
        if !is_empty || !pairs.iter().all(is_free) {
            return false;
        }
        let mut rest = &mut pairs[..];
        while let Some(((left, page), above)) = rest.split_first_mut() {
            match (above.first_mut(), &mut top) {
                (Some((_, parent)), _) | (None, Some(parent)) => self.unlink(left, page, parent),
                (None, None) => self.unlink(left, page, root),
            }
            rest = above;
        }
        true
    }

    /// The page keeps its right link, for scans that are on their way to it.
    fn unlink(
        self,
        left: &mut Locked<Exclusive>,
        page: &mut Locked<Exclusive>,
        parent: &mut Locked<impl Writable>,
    ) {
        let right = GinPage(page.page()).right().expect("it is not the rightmost page");
        let at = self.children(parent).iter().position(|&child| child == page.block());
        // SAFETY: all zeroes is a record, and leaves its padding defined.
        let mut record: ffi::ginxlogDeletePage = unsafe { std::mem::zeroed() };
        (record.parentOffset, record.rightLink) = (at.expect("a downlink") as u16 + 1, right);
        // SAFETY: the index is open. Rows that would have gone to the page go to its right sibling.
        unsafe {
            guarded(|| ffi::PredicateLockPageCombine(self.index.raw(), page.block(), right));
            record.deleteXid = (pg_sys::ReadNextFullTransactionId().value as u32).into();
        }
        // SAFETY: the three pages are locked exclusively, and the parent has a downlink at that offset.
        critical(|| unsafe {
            left.bytes_mut()[SPECIAL_AT + RIGHT_AT..][..4].copy_from_slice(&right.to_ne_bytes());
            ffi::GinPageDeletePostingItem(parent.raw_page(), record.parentOffset);
            page.bytes_mut()[SPECIAL_AT + FLAGS_AT] |= DELETED as u8;
            page.header_mut().pd_prune_xid = record.deleteXid;
            page.dirty();
            parent.dirty();
            left.dirty();
            if self.index.needs_wal() {
                pg_sys::XLogBeginInsert();
                pg_sys::XLogRegisterData((&raw const record) as _, size_of_val(&record) as _);
                for (number, buffer) in (0..).zip([page.buffer(), parent.buffer(), left.buffer()]) {
                    pg_sys::XLogRegisterBuffer(number, buffer, STANDARD);
                }
                let kind = ffi::XLOG_GIN_DELETE_PAGE as u8;
                let lsn = pg_sys::XLogInsert(pg_sys::RmgrIds::RM_GIN_ID as u8, kind);
                page.set_lsn(lsn);
                parent.set_lsn(lsn);
                left.set_lsn(lsn);
            }
        });
    }
}
