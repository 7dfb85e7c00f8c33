//! What the caller asks for, and how much of its time is left.

use crate::engine::options::Options;
use crate::pg::catalog::Class;
use crate::pg::process::lock::Wait;
use crate::pg::process::pointer_free::pointer_free;
use crate::pg::runtime::error::Error;
use crate::pg::runtime::settings;
use std::time::{Duration, Instant};

#[derive(Clone, Copy, Debug, Default)]
pub struct Request {
    pub options: Options,
    pub process_toast: bool,
    pub and_analyze: bool,
    pub replaces_autovacuum: bool,
    /// It is `maintain`'s: it goes on where the last stopped, and leaves others' work to them.
    pub is_job: bool,
    /// The job may rebuild indexes.
    pub reindex: bool,
}
pointer_free!(Request {
    options,
    process_toast,
    and_analyze,
    replaces_autovacuum,
    is_job,
    reindex
});

impl Request {
    pub fn has_block_range(&self) -> bool {
        self.options.first_block > 0 || self.options.last_block.is_some()
    }

    pub fn check_fits_partitioned(&self, table: &Class) {
        if self.has_block_range() {
            let message = format!("{} is partitioned, and has no blocks of its own", table.name);
            Error::bad_argument(message, "Give the block range for one of its partitions.").raise();
        }
    }

    pub fn time_left(&self) -> Option<Duration> {
        self.options.deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()))
    }

    /// A wait for a lock ends at the deadline too.
    pub fn wait(&self) -> Wait {
        match (self.options.lock_wait, self.time_left()) {
            (Wait::Yes, Some(left)) => {
                Wait::AtMost(left.min(settings::lock_timeout().unwrap_or(left)))
            }
            (Wait::AtMost(time), Some(left)) => Wait::AtMost(time.min(left)),
            (wait, _) => wait,
        }
    }
}
