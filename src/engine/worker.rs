//! A background worker: it joins each step that the leader opens, until it is dismissed.
//!
//! Stands in for `parallel_vacuum_main`.

use super::steps::{freeze, indexes, reap, scan};
use super::team::participant::Participant;
use super::team::shared_state::SharedState;
use super::team::step::Step;
use crate::pg::catalog;
use crate::pg::heap::VacuumHeap;
use crate::pg::index::Index;
use crate::pg::process::lock::{Lock, Wait};
use crate::pg::process::parallel::{Area, worker_main};
use crate::pg::process::shared::Words;
use crate::pg::process::throttle::commons;
use crate::pg::runtime::inject;
use crate::pg::storage::relation::Relation;
use model::layout::dead_set::DeadSet;
use std::sync::atomic::Ordering::SeqCst;

worker_main!(main);

fn main(area: Area, number: usize) {
    inject::point("worker_start", number as u32);
    let shared = SharedState::open(area);
    let (control, oid) = (shared.control, shared.params.heap);
    control.started.fetch_add(1, SeqCst);
    if control.dismissed.load(SeqCst) {
        return;
    }
    commons::join(shared.params.commons);
    // The leader holds these locks, and members of its lock group never wait for them.
    let heap = Relation::open(oid, Lock::Vacuum, Wait::Yes).map_err(|_| catalog::dropped(oid));
    let heap = heap.and_then(VacuumHeap::new).unwrap_or_else(|error| error.raise());
    let indexes: Vec<Index> = shared.indexes.iter().map(|slot| Index::open(slot.oid)).collect();
    let me = Participant::new(number, shared, (&heap, indexes.iter().collect()), None);

    let mut last = 0;
    while let Some(opening) = control.signal.wait_for(|| {
        if control.dismissed.load(SeqCst) { Some(None) } else { control.gate.enter(last).map(Some) }
    }) {
        last = opening;
        let (step, handle) = control.step.get();
        // Attached for this step only, so that the leader can replace the set with a larger one.
        let words = Words::attach(handle);
        let dead = DeadSet::open(words.as_slice());
        me.account(|step_counts| match step {
            Step::Scan => scan::scan_ranges(&me, dead, step_counts),
            Step::Indexes => indexes::delete(&me, dead, step_counts),
            Step::Reap { proof, prunes } => {
                reap::reap_ranges(&me, dead, (proof, prunes), step_counts)
            }
            Step::Cleanup { heap_rows, is_estimate } => {
                indexes::clean_up(&me, heap_rows, is_estimate)
            }
            Step::Freeze { blocks, failures_per_region } => {
                freeze::regions(&me, blocks.0..blocks.1, failures_per_region, step_counts)
            }
        });
        drop(words);
        control.gate.leave();
        control.signal.wake_all();
    }
}
