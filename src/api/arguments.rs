//! The arguments that `vacuum` and its relatives share, checked before any work begins.

use crate::engine::options::{Hints, Options};
use crate::jobs::request::Request;
use crate::pg::catalog::security;
use crate::pg::process::lock::Wait;
use crate::pg::process::server;
use crate::pg::process::throttle::wal::WalLimits;
use crate::pg::runtime::error::{Code, Error};
use crate::pg::runtime::{settings, text};
use crate::pg::sql::call::Call;
use model::Block;
use model::policy::strategy::Strategy;
use model::policy::throttle::Mode;
use std::fmt::Display;
use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

/// The server's own limits for the settings of the same names.
pub const WORKERS: RangeInclusive<i32> = 0..=1024;
const JOBS: RangeInclusive<i32> = 1..=1024;
const COST_DELAY_MS: RangeInclusive<f64> = 0.0..=100.0;
const COST_LIMIT: RangeInclusive<i32> = 1..=10_000;
const WORK_MEM_KB: RangeInclusive<i32> = 64..=i32::MAX;
pub const RING_KB: RangeInclusive<i32> = 128..=16 * 1024 * 1024;
const WAL_RATE_KB: RangeInclusive<i32> = 64..=i32::MAX;
/// An idle standby can be a page or so behind for good.
const STANDBY_LAG_KB: RangeInclusive<i32> = 64..=i32::MAX;
const BLOCKS: RangeInclusive<i64> = 0..=Block::MAX as i64 - 1;

/// A longer budget is no limit in practice, and `'infinity'` must not overflow the clock.
const LONGEST_BUDGET: Duration = Duration::from_secs(100 * 365 * 86_400);
/// The part of a `statement_timeout` that a budget may take. Stopping needs the rest.
const TIMEOUT_SHARE: f64 = 0.75;

/// For `vacuum`, `run` and `explain`.
pub fn table_request(call: &Call) -> Request {
    let (first_block, last_block) = block_range(call);
    let lock_wait = if call.bool("skip_locked") == Some(true) { Wait::No } else { Wait::Yes };
    let request = common_request(call);
    Request {
        options: Options { first_block, last_block, lock_wait, ..request.options },
        ..request
    }
}

/// The arguments that `maintain` has too.
pub fn common_request(call: &Call) -> Request {
    let flag = |name: &str| call.bool(name).unwrap_or(false);
    let strategies = [
        ("auto", None),
        ("complete", Some(Strategy::Complete)),
        ("selective", Some(Strategy::Selective)),
        ("heap_only", Some(Strategy::HeapOnly)),
    ];
    let options = Options {
        strategy: choice(call, "strategy", &strategies),
        freeze: flag("freeze"),
        disable_page_skipping: flag("disable_page_skipping"),
        truncate: call.bool("truncate"),
        work_mem_kb: size(call, "maintenance_work_mem", WORK_MEM_KB, false),
        ring_kb: size(call, "buffer_usage_limit", RING_KB, true),
        hints: choice(
            call,
            "hint_bits",
            &[("when_dirty", Hints::WhenDirty), ("always", Hints::Always)],
        ),
        ..pace(call)
    };
    Request {
        options,
        process_toast: call.bool("process_toast").unwrap_or(true),
        and_analyze: flag("and_analyze"),
        ..Request::default()
    }
}

/// For `run` and `maintain`.
pub fn replaces_autovacuum(call: &Call) -> bool {
    let replaces = call.bool("replace_autovacuum") == Some(true);
    if replaces && !security::may_signal_autovacuum() {
        Error::new(
            Code::ERRCODE_INSUFFICIENT_PRIVILEGE,
            "permission denied for the argument replace_autovacuum",
            "It needs a superuser or, from PostgreSQL 18, a member of pg_signal_autovacuum_worker.",
        )
        .raise();
    }
    replaces
}

/// The arguments that `shrink` has too: how hard to work, and for how long.
pub fn pace(call: &Call) -> Options {
    Options {
        workers: call.int("workers").map(|n| within("workers", n, WORKERS) as u32),
        verbose: call.bool("verbose").unwrap_or(false),
        yield_to_locks: call.bool("yield_to_locks").unwrap_or(false),
        cost_delay_ms: cost_delay_ms(call),
        cost_limit: cost_limit(call, "cost_limit"),
        cost_mode: choice(
            call,
            "cost_mode",
            &[("shared", Mode::Shared), ("divided", Mode::Divided)],
        ),
        deadline: deadline(call),
        times_out_at: server::times_out_at(),
        wal_limits: wal_limits(call),
        ..Options::default()
    }
}

pub fn within<T: PartialOrd + Display>(name: &str, value: T, range: RangeInclusive<T>) -> T {
    if !range.contains(&value) {
        let hint = format!("Give a value from {} to {}.", range.start(), range.end());
        Error::bad_argument(format!("{name} cannot be {value}"), hint).raise();
    }
    value
}

/// `first_block` and `last_block`, both inclusive.
pub fn block_range(call: &Call) -> (Block, Option<Block>) {
    let block = |name: &str| call.bigint(name).map(|block| within(name, block, BLOCKS) as Block);
    let (first, last) = (block("first_block").unwrap_or(0), block("last_block"));
    if let Some(last) = last.filter(|&last| last < first) {
        let message = format!("last_block {last} comes before first_block {first}");
        Error::bad_argument(message, "Swap them, or leave last_block out to go to the end.")
            .raise();
    }
    (first, last)
}

/// NULL stands for the first of `choices`.
pub fn choice<T: Copy>(call: &Call, name: &str, choices: &[(&str, T)]) -> T {
    let Some(given) = call.text(name) else { return choices[0].1 };
    let found = choices.iter().find(|(word, _)| word.eq_ignore_ascii_case(given.trim_ascii()));
    found.map(|(_, value)| *value).unwrap_or_else(|| {
        let words: Vec<_> = choices.iter().map(|(word, _)| *word).collect();
        let hint = format!("Valid values are: {}.", words.join(", "));
        Error::bad_argument(format!("unknown {name} \"{}\"", text::shorten(&given)), hint).raise()
    })
}

fn size(call: &Call, name: &str, range: RangeInclusive<i32>, zero_is_off: bool) -> Option<u32> {
    let given = call.text(name)?;
    let is_valid = |kilobytes: &i32| range.contains(kilobytes) || (zero_is_off && *kilobytes == 0);
    // The server knows each unit in one spelling only.
    let spelt = given.to_ascii_uppercase().replace("KB", "kB");
    let Some(kilobytes) = settings::parse_kilobytes(&spelt).filter(is_valid) else {
        let (least, most) = (range.start(), range.end() / (1024 * 1024));
        let off = if zero_is_off { ", or '0' for none" } else { "" };
        let hint = format!("Give a size from '{least}kB' to '{most}GB', such as '64MB'{off}.");
        Error::bad_argument(format!("{name} cannot be \"{}\"", text::shorten(&given)), hint).raise()
    };
    Some(kilobytes as u32)
}

/// `max_wal_rate` and `max_standby_lag`.
pub fn wal_limits(call: &Call) -> WalLimits {
    let [rate, lag] = wal_bytes(call);
    WalLimits::begin(rate, lag)
}

pub fn wal_bytes(call: &Call) -> [Option<u64>; 2] {
    [("max_wal_rate", WAL_RATE_KB), ("max_standby_lag", STANDBY_LAG_KB)]
        .map(|(name, range)| size(call, name, range, false).map(|size| u64::from(size) * 1024))
}

pub fn cost_delay_ms(call: &Call) -> Option<f64> {
    call.float("cost_delay_ms").map(|ms| within("cost_delay_ms", ms, COST_DELAY_MS))
}

pub fn cost_limit(call: &Call, name: &str) -> Option<u32> {
    call.int(name).map(|limit| within(name, limit, COST_LIMIT) as u32)
}

pub fn jobs(call: &Call) -> Option<u32> {
    call.int("jobs").map(|jobs| within("jobs", jobs, JOBS) as u32)
}

fn deadline(call: &Call) -> Option<Instant> {
    let mut budget = call.interval("time_budget")?.min(LONGEST_BUDGET);
    if budget.is_zero() {
        let hint = "Write time_budget => '30 minutes', say, or leave it out for no limit.";
        Error::bad_argument("time_budget must be more than zero", hint).raise();
    }
    let allowed = settings::statement_time_left().map(|left| left.mul_f64(TIMEOUT_SHARE));
    if let Some(allowed) = allowed.filter(|&allowed| allowed < budget) {
        Error::new(
            Code::ERRCODE_WARNING,
            format!("statement_timeout cuts time_budget to {:.1} s", allowed.as_secs_f64()),
            "Raise statement_timeout for this role to use the whole budget.",
        )
        .warn();
        budget = allowed;
    }
    Some(Instant::now() + budget)
}
