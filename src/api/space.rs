//! `bloat` and `shrink`: where the space is, and giving it back.

use super::arguments::{pace, within};
use super::inspect::SAMPLE_PAGES;
use super::vacuum::permit_to_commit;
use crate::engine::options::Options;
use crate::inspect::bloat::report::Report;
use crate::inspect::heaps;
use crate::jobs::messages::skipped;
use crate::jobs::request::Request;
use crate::jobs::shrink::table::shrink_table;
use crate::pg::catalog::{self, Class};
use crate::pg::check_for_interrupts;
use crate::pg::process::lock::Wait;
use crate::pg::runtime::memory::in_scratch_memory;
use crate::pg::sql::call::{Call, sql_function};
use model::inspect::sample::Sampling;

sql_function!("vacuum_ext_bloat", bloat);
sql_function!("vacuum_ext_shrink", shrink);

fn bloat(call: &Call) {
    let pages = call.int("sample_pages").map(|n| within("sample_pages", n, SAMPLE_PAGES) as u32);
    let sampling = Sampling { pages, seed: call.bigint("seed").map(i64::cast_unsigned) };
    let (root, mut rows) = (call.relation_if_any(), call.rows());
    let mut report = Report::new(sampling, if root.is_some() { Wait::Yes } else { Wait::No });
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
    let request = Request { options, process_toast: false, and_analyze: false };
    shrink_table(call.relation(), &request, flag("reindex"), &permit);
}
