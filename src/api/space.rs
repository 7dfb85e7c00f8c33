//! `bloat` and `shrink`: where the space is, and giving it back.

use super::arguments::{pace, within};
use super::inspect::SAMPLE_PAGES;
use super::vacuum::permit_to_commit;
use crate::engine::options::Options;
use crate::inspect::bloat::report::Report;
use crate::inspect::heaps;
use crate::jobs::history::state::States;
use crate::jobs::messages::skipped;
use crate::jobs::request::Request;
use crate::jobs::shrink::family;
use crate::jobs::shrink::work::Order;
use crate::pg::catalog::{self, Class};
use crate::pg::check_for_interrupts;
use crate::pg::heap::Heap;
use crate::pg::process::lock::Wait;
use crate::pg::runtime::error::Error;
use crate::pg::runtime::memory::in_scratch_memory;
use crate::pg::sql::call::{Call, sql_function};
use model::inspect::sample::Sampling;
use std::time::Duration;

sql_function!("vacuum_ext_bloat", bloat);
sql_function!("vacuum_ext_shrink", shrink);

fn bloat(call: &Call) {
    let pages = call.int("sample_pages").map(|n| within("sample_pages", n, SAMPLE_PAGES) as u32);
    let sampling = Sampling { pages, seed: call.bigint("seed").map(i64::cast_unsigned) };
    let (root, mut rows) = (call.relation_if_any(), call.rows());
    let past = |heap: &Heap| States::of([heap.oid()]).past(heap);
    let wait = if root.is_some() { Wait::Yes } else { Wait::No };
    let mut report = Report::new(sampling, wait, &past);
    for table in root.map_or_else(catalog::tables, |root| vec![root]) {
        let targets = in_scratch_memory(|| {
            let class =
                if root.is_some() { Some(Class::require(table)) } else { Class::find(table) };
            class.map(|class| heaps::of_table(class, true))
        });
        for target in targets.unwrap_or_default() {
            check_for_interrupts();
            match report.add(target) {
                Err(refusal) if Some(target.oid) == root => refusal.raise(),
                // Of a whole database, the caller sees what it may.
                Err(refusal) if root.is_some() => skipped(refusal),
                _ => {}
            }
        }
    }
    report.finish().iter().for_each(|row| rows.push(row));
}

fn shrink(call: &Call) {
    let permit = permit_to_commit(call, "vacuum_ext.shrink");
    let flag = |name| call.bool(name).unwrap_or(true);
    let options = Options { yield_to_locks: flag("yield_to_locks"), ..pace(call) };
    let request = Request { options, ..Request::default() };
    let (reindex, keep_order) = (flag("reindex"), flag("keep_order"));
    let order = Order::new(request, reindex, keep_order, lock_timeout(call));
    family::shrink(call.relation(), &order, &permit);
}

fn lock_timeout(call: &Call) -> Duration {
    /// The server's limit for its setting.
    const LONGEST: f64 = i32::MAX as f64 / 1e3;
    let seconds = call.seconds("lock_timeout").unwrap_or(1.0);
    Duration::try_from_secs_f64(seconds.min(LONGEST)).unwrap_or_else(|_| {
        let hint = "Write lock_timeout => '1s', say, or '0' not to queue at all.";
        Error::bad_argument("lock_timeout cannot be negative", hint).raise()
    })
}
