//! The procedure `maintain`.

use super::arguments::common_request;
use super::vacuum::permit_to_commit;
use crate::jobs::maintain::schedule;
use crate::jobs::maintain::selection::Selection;
use crate::pg::process::lock::Wait;
use crate::pg::runtime::error::Error;
use crate::pg::sql::call::{Call, sql_function};
use std::time::Duration;

sql_function!("vacuum_ext_maintain", maintain);

fn maintain(call: &Call) {
    let permit = permit_to_commit(call, "vacuum_ext.maintain");
    let mut request = common_request(call);
    request.options.lock_wait = lock_wait(call);
    request.options.yield_to_locks = call.bool("yield_to_locks").unwrap_or(true);
    let selection = Selection::new(call.texts("tables"), call.texts("exclude"));
    let failures = schedule::run(&permit, request, call.bool("and_analyze"), &selection);
    // Only an error marks a run as failed in pg_cron.
    if let Some(first) = failures.first() {
        let others =
            Some(failures.len() - 1).filter(|&n| n > 0).map(|n| format!(" (and {n} more)"));
        Error {
            message: format!("{}{}", first.message, others.unwrap_or_default()),
            hint: Some(
                "The other tables were done. See the column error of vacuum_ext.history.".into(),
            ),
            ..first.clone()
        }
        .raise();
    }
}

fn lock_wait(call: &Call) -> Wait {
    match call.seconds("lock_timeout").map(Duration::try_from_secs_f64) {
        None => Wait::Yes,
        Some(Ok(time)) => Wait::AtMost(time),
        Some(Err(_)) => {
            let hint = "Write lock_timeout => '5s', say, or '0' not to wait at all.";
            Error::bad_argument("lock_timeout cannot be negative", hint).raise()
        }
    }
}
