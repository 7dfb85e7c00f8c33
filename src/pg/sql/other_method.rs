//! The vacuum of a table that is no heap, which only its access method can do.

use crate::pg::process::throttle::Throttle;
use crate::pg::storage::buffer::Ring;
use crate::pg::storage::relation::Relation;
use model::policy::aging::Clock;
use model::policy::throttle::Rate;
use pgrx::pg_sys::{self, VacOptValue};

/// The caller has the vacuum's lock, and acts as the table's owner. The table is not truncated,
/// since nothing would bound the wait for that lock.
pub fn vacuum(table: &Relation, Clock { xids, mxids, .. }: Clock, rate: Rate, ring: &Ring) {
    let mut params = pg_sys::VacuumParams {
        options: pg_sys::VACOPT_VACUUM,
        freeze_min_age: xids.min_age() as i32,
        freeze_table_age: xids.table_age() as i32,
        multixact_freeze_min_age: mxids.min_age() as i32,
        multixact_freeze_table_age: mxids.table_age() as i32,
        log_min_duration: -1,
        index_cleanup: VacOptValue::VACOPTVALUE_AUTO,
        truncate: VacOptValue::VACOPTVALUE_DISABLED,
        nworkers: -1,
        ..Default::default()
    };
    let _throttle = Throttle::start(rate);
    // SAFETY: the table is open, and every table access method has this routine.
    unsafe {
        let vacuum = (*(*table.raw()).rd_tableam).relation_vacuum.expect("it is required");
        crate::pg::runtime::ffi::guarded(|| vacuum(table.raw(), &mut params, ring.raw()));
    }
}
