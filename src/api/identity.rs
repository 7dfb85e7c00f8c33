//! The arguments by which `health()` follows a job.

use crate::jobs::history::job_log::{Identity, JobLog, LAUNCHER, Patterns};
use crate::jobs::history::journal::Journal;
use crate::pg::runtime::error::Error;
use crate::pg::runtime::text;
use crate::pg::runtime::transaction::{Permit, Transactions, attempt};
use crate::pg::sql::call::Call;
use crate::pg::sql::cron;

const LONGEST_NAME: usize = 200;
const EVERY_SECONDS: std::ops::RangeInclusive<f64> = 1.0..=3650.0 * 86_400.0;
/// The defaults other than NULL, which go without saying.
const USUAL: [(&str, &str); 15] = [
    ("tables", "'{*}'"),
    ("exclude", "'{}'"),
    ("lock_timeout", "'00:00:05'"),
    ("strategy", "'auto'"),
    ("freeze", "'f'"),
    ("disable_page_skipping", "'f'"),
    ("verbose", "'f'"),
    ("process_toast", "'t'"),
    ("yield_to_locks", "'t'"),
    ("cost_mode", "'shared'"),
    ("hint_bits", "'when_dirty'"),
    ("jobs", "'1'"),
    ("fail_on", "'error'"),
    ("replace_autovacuum", "'f'"),
    ("reindex", "'f'"),
];

pub fn of(call: &Call) -> Identity {
    let argument = |name: &str| {
        let value = call.literal(name).filter(|value| !USUAL.contains(&(name, value)))?;
        let is_keyword = ["freeze", "verbose"].contains(&name);
        Some(if is_keyword {
            format!("\"{name}\" => {value}")
        } else {
            format!("{name} => {value}")
        })
    };
    let (name, every, patterns) = (name(call), every(call), Some(patterns(call)));
    let arguments = Vec::from_iter(call.names().filter_map(argument)).join(", ");
    Identity {
        name,
        every,
        patterns,
        command: Some(format!("CALL vacuum_ext.maintain({arguments});")),
    }
}

/// Whoever types a call sees its error. One that is scheduled must not fail in silence.
pub fn refuse(call: &Call, permit: &Permit, error: Error) -> ! {
    let (name, every) =
        (attempt(|| name(call)).ok().flatten(), attempt(|| every(call)).ok().flatten());
    let identity =
        Identity { name, every, patterns: attempt(|| patterns(call)).ok(), command: None };
    if identity.name.is_some() || Transactions::Callers.each(cron::is_caller) {
        let own = Transactions::Procedure;
        own.enter(permit, || JobLog::refuse(&mut Journal::new(own), identity, &error));
    }
    error.raise()
}

fn name(call: &Call) -> Option<String> {
    let name = call.text("name")?.trim_ascii().to_owned();
    if name.is_empty() || name.len() > LONGEST_NAME || name.eq_ignore_ascii_case(LAUNCHER) {
        let hint = format!(
            "Give 1 to {LONGEST_NAME} bytes, and not \"{LAUNCHER}\", which has rows of its own."
        );
        Error::bad_argument(format!("name cannot be \"{}\"", text::shorten(&name)), hint).raise();
    }
    Some(name)
}

fn every(call: &Call) -> Option<String> {
    let seconds = call.seconds("every")?;
    if !EVERY_SECONDS.contains(&seconds) {
        let hint = "Write every => '1 day', say: the longest time between two scheduled calls.";
        Error::bad_argument("every must be from a second to ten years", hint).raise();
    }
    Some(format!("{} days {} seconds", (seconds / 86_400.0).floor(), (seconds % 86_400.0).round()))
}

fn patterns(call: &Call) -> Patterns {
    let list = |name| {
        let plain = |it: String| {
            if it.contains('"') {
                it.trim_ascii().into()
            } else {
                it.trim_ascii().to_ascii_lowercase()
            }
        };
        let mut list = Vec::from_iter(call.texts(name)?.into_iter().flatten().map(plain));
        list.sort_unstable();
        list.dedup();
        Some(list)
    };
    let tables = list("tables").unwrap_or_else(|| vec!["*".into()]);
    Patterns { databases: list("databases"), tables, exclude: list("exclude").unwrap_or_default() }
}
