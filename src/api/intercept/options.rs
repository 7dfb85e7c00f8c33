//! The options of a `VACUUM` statement, as a request to the engine.

use crate::api::arguments::{RING_KB, WORKERS};
use crate::engine::options::Options;
use crate::jobs::request::Request;
use crate::pg::runtime::settings;
use crate::pg::sql::statement::{Statement, Value};
use model::policy::strategy::IndexCleanup;

#[derive(Clone, Copy)]
pub struct Orders {
    pub request: Request,
    pub process_main: bool,
    /// As in core, this is about the lock of the table that is named, and no other.
    pub skip_locked: bool,
    pub skip_database_stats: bool,
}

impl Orders {
    /// `None` if the statement is the server's: either to run, or to refuse in its own words.
    pub fn parse(statement: Statement) -> Option<Self> {
        let mut options = Options::default();
        let (mut process_main, mut process_toast) = (true, true);
        let [mut and_analyze, mut skip_locked, mut skip_database_stats] = [false; 3];
        let [mut full, mut only_database_stats] = [false; 2];
        for (name, value) in statement.options() {
            match name?.as_str() {
                "analyze" => and_analyze = boolean(&value)?,
                "buffer_usage_limit" => options.ring_kb = Some(ring_kb(&value)?),
                "disable_page_skipping" => options.disable_page_skipping = boolean(&value)?,
                "freeze" => options.freeze = boolean(&value)?,
                "full" => full = boolean(&value)?,
                "index_cleanup" => options.index_cleanup = Some(index_cleanup(&value)?),
                "only_database_stats" => only_database_stats = boolean(&value)?,
                "parallel" => options.most_workers = Some(workers(&value)?),
                "process_main" => process_main = boolean(&value)?,
                "process_toast" => process_toast = boolean(&value)?,
                "skip_database_stats" => skip_database_stats = boolean(&value)?,
                "skip_locked" => skip_locked = boolean(&value)?,
                "truncate" => options.truncate = Some(boolean(&value)?),
                "verbose" => options.verbose = boolean(&value)?,
                _ => return None,
            }
        }
        let request = Request { options, process_toast, and_analyze, ..Request::default() };
        let is_ours = !full && !only_database_stats && (and_analyze || !statement.has_columns());
        is_ours.then_some(Self { request, process_main, skip_locked, skip_database_stats })
    }

    pub fn asks_for_workers(&self) -> bool {
        self.request.options.most_workers.is_some_and(|workers| workers > 0)
    }
}

fn is_word(value: &Value, word: &str) -> bool {
    matches!(value, Value::Word(given) if given.eq_ignore_ascii_case(word))
}

fn boolean(value: &Value) -> Option<bool> {
    match value {
        Value::Absent | Value::Integer(1) => Some(true),
        Value::Integer(0) => Some(false),
        _ if is_word(value, "true") || is_word(value, "on") => Some(true),
        _ if is_word(value, "false") || is_word(value, "off") => Some(false),
        _ => None,
    }
}

fn index_cleanup(value: &Value) -> Option<IndexCleanup> {
    if matches!(value, Value::Absent) || is_word(value, "auto") {
        return Some(IndexCleanup::Auto);
    }
    boolean(value).map(|on| if on { IndexCleanup::On } else { IndexCleanup::Off })
}

fn workers(value: &Value) -> Option<u32> {
    let Value::Integer(workers) = *value else { return None };
    WORKERS.contains(&workers).then_some(workers as u32)
}

fn ring_kb(value: &Value) -> Option<u32> {
    let kilobytes = match value {
        Value::Integer(kilobytes) => *kilobytes,
        Value::Word(size) => settings::parse_kilobytes(size)?,
        _ => return None,
    };
    (kilobytes == 0 || RING_KB.contains(&kilobytes)).then_some(kilobytes as u32)
}
