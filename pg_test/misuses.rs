//! Safe code that would break an invariant, and must not build.
//!
//! `scripts/test-misuses` makes this file a module of the extension. Without the marked lines it must
//! build, and each of them must fail with the error that it names.

#![allow(unused)]

use crate::pg::heap::prune::Pruner;
use crate::pg::heap::reapable::{Reapable, Receipt};
use crate::pg::heap::visibility_map::MapPin;
use crate::pg::heap::{Heap, VacuumHeap};
use crate::pg::index::btree::{Btree, Scratch};
use crate::pg::index::search::{Search, Searched};
use crate::pg::index::{Index, Stats};
use crate::pg::process::parallel::Layout;
use crate::pg::process::pointer_free::pointer_free;
use crate::pg::runtime::memory::in_scratch_memory;
use crate::pg::storage::buffer::{Cleanup, Exclusive, Locked, Pinned, Ring};
use model::layout::dead_set::DeadSet;
use model::layout::xid::Cutoffs;

fn reap_before_the_indexes(
    heap: &VacuumHeap,
    index: &Index,
    dead: DeadSet,
    receipts: &[Receipt],
    pruner: &mut Pruner,
    page: Locked<Exclusive>,
) {
    let receipts = &[Receipt::new(index.oid(), dead)]; //~ E0624
    let proof = Reapable::prove(heap, dead, receipts).unwrap();
    let proof = Reapable { heap: heap.oid(), set_version: dead.version() }; //~ E0451
    let mut page = pruner.survey(page);
    page.reap(dead); //~ E0061
    page.reap(dead, proof);
}

fn trust_a_search_without_its_count(tree: Btree, dead: DeadSet, ring: &Ring, stats: &Stats) {
    Searched(tree, dead).receipt(stats); //~ E0423
    Search::new(tree, dead).unwrap().finish(ring).unwrap().receipt(stats);
}

fn apply_a_survey_to_another_page(
    pruner: &mut Pruner,
    page: Locked<Cleanup>,
    other: Locked<Cleanup>,
) {
    let mut surveyed = pruner.survey(page);
    pruner.survey(other); //~ E0499
    drop(page); //~ E0382
    surveyed.prune_and_freeze();
}

fn delete_from_another_leaf(
    tree: Btree,
    dead: DeadSet,
    page: Locked<Cleanup>,
    other: Locked<Cleanup>,
) {
    let mut scratch = Scratch::default();
    let mut leaf = tree.search(page, dead, &mut scratch);
    tree.search(other, dead, &mut scratch); //~ E0499
    leaf.page = other; //~ E0616
    leaf.clean(1);
}

fn write_to_a_heap_that_is_open_for_reading(heap: &Heap, ring: &Ring, cutoffs: Cutoffs) {
    Pinned::read(heap, 0, ring).share();
    Pinned::read(heap, 0, ring).exclusive(); //~ E0599
    Pruner::new(heap, cutoffs); //~ E0308
    MapPin::new(heap); //~ E0308
    heap.try_exclusive(); //~ E0599
}

fn share_a_pointer(mut layout: Layout) {
    struct Named {
        name: &'static str,
    }
    layout.add(1, |_| 0u32);
    layout.add(1, |_| "a pointer"); //~ E0277
    pointer_free!(Named { name }); //~ E0277
}

fn return_from_scratch_memory(heap: impl Fn() -> Heap) {
    in_scratch_memory(|| heap().pages());
    in_scratch_memory(heap); //~ E0277
}
