//! A background worker: it joins each step that the leader opens, until it is dismissed.

use super::board::Shared;
use super::participant::Participant;
use crate::model::dead_set::DeadSet;
use crate::pg::heap::Heap;
use crate::pg::index::Index;
use crate::pg::parallel::Area;
use crate::pg::relation::{Lock, Relation, Wait};
use crate::pg::shared::Words;
use crate::pg::{catalog, inject};
use std::sync::atomic::Ordering::SeqCst;

crate::worker_main!(main);

fn main(area: Area, number: usize) {
    inject::point("worker_start", number as u32);
    let shared = Shared::open(area);
    let (board, oid) = (shared.board, shared.job.heap);
    board.started.fetch_add(1, SeqCst);
    if board.dismissed.load(SeqCst) {
        return;
    }
    // The leader holds these locks, and members of its lock group never wait for them.
    let heap = Relation::open(oid, Lock::Vacuum, Wait::Yes).map_err(|_| catalog::dropped(oid));
    let heap = heap.and_then(Heap::new).unwrap_or_else(|error| error.raise());
    let indexes: Vec<Index> = shared.indexes.iter().map(|slot| Index::open(slot.oid)).collect();
    let me = Participant::new(number, shared, (&heap, indexes.iter().collect()), None);

    let mut last = 0;
    while let Some(opening) = board.signal.wait_for(|| {
        if board.dismissed.load(SeqCst) { Some(None) } else { board.gate.enter(last).map(Some) }
    }) {
        last = opening;
        let (step, handle) = board.step.get();
        // Attached for this step only, so that the leader can replace the set with a larger one.
        let words = Words::attach(handle);
        me.perform(step, DeadSet::open(words.as_slice()));
        drop(words);
        board.gate.leave();
        board.signal.wake_all();
    }
}
