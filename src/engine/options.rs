//! What the caller asks of a run. `None` means what `VACUUM` would use.

use crate::pg::process::lock::Wait;
use crate::pg::process::pointer_free::pointer_free;
use crate::pg::process::server::Server;
use crate::pg::process::throttle::wal::WalLimits;
use model::Block;
use model::layout::xid::Horizon;
use model::policy::aging::OwnAges;
use model::policy::strategy::{IndexCleanup, Strategy};
use model::policy::throttle::{Mode, Rate, Sharing};
use std::time::Instant;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Hints {
    /// Never dirty a page for hint bits alone.
    #[default]
    WhenDirty,
    Always,
}
pointer_free!(Hints: WhenDirty | Always);

#[derive(Clone, Copy, Debug, Default)]
pub struct Options {
    pub workers: Option<u32>,
    /// A limit on the number that is chosen, as `VACUUM`'s `PARALLEL` is.
    pub most_workers: Option<u32>,
    /// `None` is `auto`.
    pub strategy: Option<Strategy>,
    /// Overrides the table's `vacuum_index_cleanup`.
    pub index_cleanup: Option<IndexCleanup>,
    pub freeze: bool,
    pub disable_page_skipping: bool,
    pub verbose: bool,
    pub truncate: Option<bool>,
    /// Fewer empty pages than this are not worth the exclusive lock of a truncation.
    pub least_truncation: Block,
    pub work_mem_kb: Option<u32>,
    /// For all participants together. 0 is no ring.
    pub ring_kb: Option<u32>,
    pub first_block: Block,
    pub last_block: Option<Block>,
    pub deadline: Option<Instant>,
    /// When a timeout ends the call with an error. A job's worker has no such timer of its own.
    pub times_out_at: Option<Instant>,
    pub yield_to_locks: bool,
    pub cost_delay_ms: Option<f64>,
    pub cost_limit: Option<u32>,
    pub cost_mode: Mode,
    pub sharing: Sharing,
    pub wal_limits: WalLimits,
    pub hints: Hints,
    /// For any lock: the table's, an index's, or that of a catalog row. `AtMost` covers pins too.
    pub lock_wait: Wait,
    pub own_ages: OwnAges,
    /// Whether the transaction is the run's alone.
    pub owns_transaction: bool,
    /// Read the all-visible pages that are not frozen too, so that the run yields `evidence`.
    pub scan_unfrozen: bool,
    /// Earlier runs have done every block before `first_block`.
    pub resumes: bool,
    /// The last of those had no time for its index pass.
    pub was_stalled: bool,
    /// One of them has gone on without that pass.
    pub has_left_stubs: bool,
    /// Autovacuum comes for so many dead rows and this share of the live ones, unless it is off.
    pub autovacuum_rule: Option<(f64, f64)>,
    /// No `ANALYZE` follows, so take a sample of the pages that are skipped for `reltuples`.
    pub recounts: bool,
    /// Index expressions see the search path that the server's own `VACUUM` would show them.
    pub path_as_in_core: bool,
    /// What earlier runs have proved about every block before `first_block`.
    pub evidence: Option<Horizon>,
}
pointer_free!(Options {
    workers,
    most_workers,
    strategy,
    index_cleanup,
    freeze,
    disable_page_skipping,
    verbose,
    truncate,
    least_truncation,
    work_mem_kb,
    ring_kb,
    first_block,
    last_block,
    deadline,
    times_out_at,
    yield_to_locks,
    cost_delay_ms,
    cost_limit,
    cost_mode,
    sharing,
    wal_limits,
    hints,
    lock_wait,
    own_ages,
    owns_transaction,
    scan_unfrozen,
    resumes,
    was_stalled,
    has_left_stubs,
    autovacuum_rule,
    recounts,
    path_as_in_core,
    evidence
});

impl Options {
    pub fn rate(&self, server: &Server) -> Rate {
        Rate {
            delay_ms: self.cost_delay_ms.unwrap_or(server.rate.delay_ms),
            limit: self.cost_limit.unwrap_or(server.rate.limit),
        }
    }

    /// How many pages that a later step needs again may stay outside the ring. None may if
    /// somebody has set the ring's size, which is then all that the run takes.
    pub fn pages_to_keep(&self, server: &Server) -> u32 {
        const MOST_KB: u64 = 256 * 1024;
        let kilobytes = (server.shared_buffers_kb / 8).min(MOST_KB);
        if self.ring_kb.or(server.ring_kb).is_some() { 0 } else { kilobytes as u32 / 8 }
    }

    /// One of `participants` processes' part of the ring.
    pub fn ring_share_kb(&self, server: &Server, participants: u32) -> u32 {
        /// Core's ring is so small that nearly every page written waits for a flush of the WAL.
        /// The server itself holds any ring to an eighth of shared buffers.
        const DEFAULT_KB: u64 = 16 * 1024;
        const SMALLEST_KB: u32 = 128;
        let default = (DEFAULT_KB * u64::from(participants)).min(server.shared_buffers_kb / 8);
        match self.ring_kb.or(server.ring_kb).unwrap_or(default as u32) {
            0 => 0,
            total => (total / participants).max(SMALLEST_KB),
        }
    }
}
