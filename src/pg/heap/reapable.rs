//! The proof that no index points to the items of a dead set, without which none can be freed.

use super::VacuumHeap;
use crate::pg::Oid;
use crate::pg::process::pointer_free::pointer_free;
use model::layout::dead_set::DeadSet;

/// One index has no entry left for the items of a dead set. Only a bulk delete gives one.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Receipt {
    index: Oid,
    set_version: u64,
}
pointer_free!(Receipt { index, set_version });

impl Receipt {
    pub(in crate::pg) fn new(index: Oid, dead: DeadSet) -> Self {
        Self { index, set_version: dead.version() }
    }
}

/// Every index of a heap has given a receipt. It is void once the set changes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Reapable {
    heap: Oid,
    set_version: u64,
}
pointer_free!(Reapable { heap, set_version });

impl Reapable {
    /// `None` unless each index has a receipt for the set as it is now.
    pub fn prove(heap: &VacuumHeap, dead: DeadSet, receipts: &[Receipt]) -> Option<Self> {
        let is_clean = |&index: &Oid| receipts.contains(&Receipt::new(index, dead));
        let proof = Self { heap: heap.oid(), set_version: dead.version() };
        heap.indexes.iter().all(is_clean).then_some(proof)
    }

    pub(super) fn covers(self, heap: &VacuumHeap, dead: DeadSet) -> bool {
        (self.heap, self.set_version) == (heap.oid(), dead.version())
    }
}
