//! pg_cron's tables, which a monitoring role may not read itself.

use super::views;
use crate::pg::Oid;
use crate::pg::catalog::{self, security};
use crate::pg::process::lock::{Lock, Wait};
use crate::pg::storage::relation::Relation;
use pgrx::pg_sys;
use serde::Serialize;
use serde::de::DeserializeOwned;
use std::ffi::CStr;

/// Runs a constant `query` as their owner, with the caller's OID and `facts` in `$1`. There are no rows if they are locked, or not in this database.
pub fn select<Row: DeserializeOwned>(query: &'static str, facts: &impl Serialize) -> Vec<Row> {
    let locked = [c"job", c"job_run_details"].map(open);
    let [Some(jobs), Some(runs)] = &locked else { return Vec::new() };
    let (owner, caller) = (jobs[0].class.owner, security::current_role().0);
    let is_plain = runs[0].class.owner == owner;
    if is_plain {
        security::as_role(owner, || views::select(query, &(caller, facts)))
    } else {
        Vec::new()
    }
}

/// The table, and then its indexes. Anybody may create a schema `cron`.
fn open(name: &CStr) -> Option<Vec<Relation>> {
    let open = |oid| Relation::open(oid, Lock::Inspect, Wait::No).ok();
    // SAFETY: catalog lookups by C strings and by value, and the table is open for the last.
    unsafe {
        let extension = Some(pg_sys::get_extension_oid(c"pg_cron".as_ptr(), true))
            .filter(|&it| it != Oid::INVALID)?;
        let oid = pg_sys::get_relname_relid(
            name.as_ptr(),
            pg_sys::get_namespace_oid(c"cron".as_ptr(), true),
        );
        (pg_sys::getExtensionOfObject(pg_sys::RelationRelationId, oid) == extension)
            .then_some(())?;
        let table = open(oid)?;
        let indexes = catalog::index_oids(table.raw()).into_iter().map(open);
        std::iter::once(Some(table)).chain(indexes).collect()
    }
}

/// Whether pg_cron has made this connection, in either of its modes. Needs a snapshot.
pub fn is_caller() -> bool {
    const QUERY: &str = "
        SELECT pid FROM pg_stat_get_activity(pg_backend_pid())
        WHERE application_name = 'pg_cron' OR backend_type = 'pg_cron'";
    !views::select::<serde_json::Value>(QUERY, &()).is_empty()
}
