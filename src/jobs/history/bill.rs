//! What a job's work has cost. Its fields are columns of `job_history`, and stored by name.

use crate::engine::report::Report;
use crate::pg::process::usage::Usage;
use serde::{Deserialize, Serialize};
use std::ops::AddAssign;

#[derive(Clone, Copy, Default, PartialEq, Deserialize, Serialize)]
pub struct Bill {
    pub wal_bytes: u64,
    pub pages_read: u64,
    pub pages_dirtied: u64,
    pub delay_ms: u64,
    pub analyzed: u64,
}

impl Bill {
    /// For work that does not count its pages, every buffer that it asked for is one.
    pub fn of_usage(usage: Usage) -> Self {
        Self {
            wal_bytes: usage.wal_bytes,
            pages_read: usage.buffer_hits + usage.buffer_reads,
            pages_dirtied: usage.buffer_dirtied,
            ..Self::default()
        }
    }

    pub fn of_vacuum(report: &Report) -> Self {
        let pages_read = u64::from(report.pages_scanned) + report.index_pages_read;
        Self { pages_read, delay_ms: report.delay_ms, ..Self::of_usage(report.usage) }
    }
}

impl AddAssign for Bill {
    fn add_assign(&mut self, other: Self) {
        self.wal_bytes += other.wal_bytes;
        self.pages_read += other.pages_read;
        self.pages_dirtied += other.pages_dirtied;
        self.delay_ms += other.delay_ms;
        self.analyzed += other.analyzed;
    }
}
