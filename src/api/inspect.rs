//! The functions that only look: at the map, at the pages, and at what a run would do.

use super::arguments::{block_range, table_request, within};
use crate::engine::options::Options;
use crate::inspect::advice::Advisor;
use crate::inspect::{self, heaps, map_check};
use crate::jobs::history::state::States;
use crate::jobs::messages::skipped;
use crate::pg::catalog::{Class, Kind, Target};
use crate::pg::heap::{Heap, visibility_map};
use crate::pg::runtime::error::Error;
use crate::pg::sql::call::{Call, sql_function};
use crate::pg::{Oid, check_for_interrupts};
use model::Block;
use model::inspect::picture::Picture;
use model::inspect::runs::{Run, Runs};
use model::inspect::sample::Sampling;
use serde::Serialize;
use std::ops::{Range, RangeInclusive};

/// Of a picture's width and height, in characters.
const SIDES: RangeInclusive<i32> = 1..=1000;
pub const SAMPLE_PAGES: RangeInclusive<i32> = 1..=i32::MAX;

sql_function!("vacuum_ext_vm_summary", vm_summary);
sql_function!("vacuum_ext_vm_ranges", vm_ranges);
sql_function!("vacuum_ext_vm_map", vm_map);
sql_function!("vacuum_ext_vm_check", vm_check);
sql_function!("vacuum_ext_pressure", pressure);
sql_function!("vacuum_ext_blockers", blockers);
sql_function!("vacuum_ext_explain", explain);
sql_function!("vacuum_ext_advise", advise);

#[derive(Default, Serialize)]
struct Summary {
    pages: u64,
    all_visible: u64,
    all_frozen: u64,
    to_scan: u64,
    to_scan_aggressive: u64,
}

fn vm_summary(call: &Call) {
    let mut sum = Summary::default();
    each_heap(call, heaps::of_table(table(call), false), |target| {
        let counts = heaps::with_heap(target, |heap| visibility_map::count(heap, 0..heap.pages()))?;
        sum.pages += u64::from(counts.pages);
        sum.all_visible += u64::from(counts.visible);
        sum.all_frozen += u64::from(counts.frozen);
        Ok(())
    });
    sum.to_scan = sum.pages - sum.all_visible;
    sum.to_scan_aggressive = sum.pages - sum.all_frozen;
    call.rows().push(&sum);
}

fn vm_ranges(call: &Call) {
    let ((first, last), mut rows) = (block_range(call), call.rows());
    one_heap(call, |heap| {
        let end = last.map_or(Block::MAX, |last| last + 1).min(heap.pages());
        each_run(heap, first..end, |run| rows.push(&run));
    });
}

fn vm_map(call: &Call) {
    let side = |name, default| within(name, call.int(name).unwrap_or(default), SIDES) as u32;
    let (width, height) = (side("width", 64), side("height", 16));
    call.lines(one_heap(call, |heap| {
        let pages = heap.pages();
        let mut picture = Picture::new(pages, width, height);
        each_run(heap, 0..pages, |run| picture.add(run));
        picture.lines()
    }));
}

fn vm_check(call: &Call) {
    let mut rows = call.rows();
    one_heap(call, |heap| map_check::check(heap, |problem| rows.push(&problem)));
}

fn pressure(call: &Call) {
    let (sampling, mut rows) = (sampling(call), call.rows());
    each_heap(call, heaps::of_table(table(call), true), |target| {
        rows.push(&heaps::with_heap(target, |heap| inspect::pressure::pressure(heap, sampling))?);
        Ok(())
    });
}

fn blockers(call: &Call) {
    let mut rows = call.rows();
    inspect::blockers::all().iter().for_each(|blocker| rows.push(blocker));
}

fn explain(call: &Call) {
    let (request, sampling, mut rows) = (table_request(call), sampling(call), call.rows());
    let root = table(call);
    if root.kind == Kind::Partitioned {
        request.check_fits_partitioned(&root);
    }
    let targets = heaps::of_table(root, request.process_toast && !request.has_block_range());
    let states = States::of(targets.iter().map(|target| target.oid));
    let past = |heap: &Heap| states.past(heap);
    let mut advisor = Advisor::new(&request.options, sampling, &past);
    advisor.tells_grounds = true;
    each_heap(call, targets, |target| {
        rows.push(&advisor.explain(target)?);
        Ok(())
    });
}

fn advise(call: &Call) {
    let least_truncation = inspect::upkeep::LEAST_UNATTENDED_TRUNCATION;
    let options = Options { least_truncation, ..Options::default() };
    let (sampling, mut rows) = (sampling(call), call.rows());
    let states = States::in_database(Oid::INVALID);
    let past = |heap: &Heap| states.past(heap);
    for (_, advice) in Advisor::new(&options, sampling, &past).advise_all() {
        rows.push(&advice);
    }
}

fn table(call: &Call) -> Class {
    Class::require(call.relation())
}

fn sampling(call: &Call) -> Sampling {
    Sampling {
        pages: call.int("sample_pages").map(|n| within("sample_pages", n, SAMPLE_PAGES) as u32),
        seed: call.bigint("seed").map(i64::cast_unsigned),
    }
}

fn each_run(heap: &Heap, blocks: Range<Block>, each: impl FnMut(Run)) {
    let mut runs = Runs::new(each);
    visibility_map::read(heap, blocks, |stretch| runs.add(stretch));
    runs.finish();
}

fn one_heap<R: Send>(call: &Call, body: impl FnOnce(&Heap) -> R) -> R {
    heaps::with_heap(Target::table(call.relation(), None), body)
        .unwrap_or_else(|refusal| refusal.raise())
}

/// A refusal of the table itself is an error. A partition is skipped, as a vacuum would skip it.
fn each_heap(call: &Call, targets: Vec<Target>, mut body: impl FnMut(Target) -> Result<(), Error>) {
    let root = call.relation();
    for target in targets {
        check_for_interrupts();
        match body(target) {
            Err(refusal) if target.oid == root => refusal.raise(),
            Err(refusal) => skipped(refusal),
            Ok(()) => {}
        }
    }
}
