//! What a call does about an autovacuum that has the table.

use super::request::Request;
use crate::inspect::rival::is_outrun;
use crate::pg::catalog::{Class, Target};
use crate::pg::process::lock::{self, Wait};
use crate::pg::sql::views;
use model::policy::memory::Memory;
use serde::de::IgnoredAny;
use std::time::Duration;

/// An autovacuum may take this long to notice a cancel.
const TIME_TO_LEAVE: Duration = Duration::from_secs(5);

/// How long to queue for the table's lock, which has an ordinary autovacuum cancelled. `None` if
/// one is to be left alone. An `ANALYZE` has no `memory`, and replaces no vacuum by its speed.
pub fn make_way(target: Target, request: &Request, memory: Option<&Memory>) -> Option<Wait> {
    match Class::find(target.oid).and_then(|class| lock::autovacuum_at(&class)) {
        Some((pid, _)) if request.replaces_autovacuum => {
            views::select::<IgnoredAny>("SELECT pg_cancel_backend(($1 ->> 0)::int)", &[pid]);
            Some(match request.wait() {
                Wait::Yes => Wait::Yes,
                Wait::AtMost(time) => Wait::AtMost(time.max(TIME_TO_LEAVE)),
                Wait::No => Wait::AtMost(TIME_TO_LEAVE),
            })
        }
        Some(worker) if request.is_job => {
            is_outrun(target, &request.options, memory?, worker)?.then(|| request.wait())
        }
        _ => Some(request.wait()),
    }
}
