//! `reset_history`, and what the update scripts need of the library.

use crate::jobs::history::state;
use crate::pg::catalog::extension;
use crate::pg::sql::call::{Call, sql_function};
use crate::pg::sql::store;

sql_function!("vacuum_ext_reset_history", reset_history);
sql_function!("vacuum_ext_run_outside_script", run_outside_script);

fn reset_history(_: &Call) {
    store::reset(state::CHARTER);
}

fn run_outside_script(call: &Call) {
    if let (Some(role), Some(command)) = (call.oid("role"), call.text("command")) {
        extension::run_outside_script(role, &command);
    }
}
