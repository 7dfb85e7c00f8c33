//! Our own settings, and reading and changing the server's.

use super::{ffi, inject, text};
use model::policy::throttle::Rate;
use pgrx::{GucContext, GucFlags, GucRegistry, GucSetting, pg_sys};
use std::ffi::{CStr, CString};
use std::time::Duration;

pub static INTERCEPT_VACUUM: GucSetting<bool> = GucSetting::<bool>::new(false);
pub static BYPASS_HOOKS: GucSetting<bool> = GucSetting::<bool>::new(false);
pub static SPLIT_BTREES: GucSetting<bool> = GucSetting::<bool>::new(true);
pub static SEARCH_BTREES: GucSetting<bool> = GucSetting::<bool>::new(true);
pub static SPLIT_GINS: GucSetting<bool> = GucSetting::<bool>::new(true);
pub static POSTPONE_PRUNING: GucSetting<bool> = GucSetting::<bool>::new(true);
pub static FREEZE_NEW_ROWS: GucSetting<bool> = GucSetting::<bool>::new(true);
pub static EAGER_FAILURE_RATE: GucSetting<f64> = GucSetting::<f64>::new(-1.0);
static DATABASE: GucSetting<Option<CString>> = GucSetting::<Option<CString>>::new(None);

pub fn define() {
    // To define a setting of the postmaster after its start would end the connection.
    GucRegistry::define_string_guc(
        c"vacuum_ext.database",
        c"The database from which the launcher resumes when the server starts.",
        c"It needs vacuum_ext in shared_preload_libraries, and one call of vacuum_ext.start there.",
        &DATABASE,
        GucContext::Sighup,
        GucFlags::default(),
    );
    GucRegistry::define_bool_guc(
        c"vacuum_ext.intercept_vacuum",
        c"Makes VACUUM statements use vacuum_ext.",
        c"VACUUM FULL, autovacuum and tables that are not heaps stay with the server's own code.",
        &INTERCEPT_VACUUM,
        GucContext::Userset,
        GucFlags::default(),
    );
    GucRegistry::define_bool_guc(
        c"vacuum_ext.bypass_hooks",
        c"Intercepts VACUUM even if that hides it from libraries that were loaded earlier.",
        c"When off, such a statement is left to them and to the server.",
        &BYPASS_HOOKS,
        GucContext::Suset,
        GucFlags::default(),
    );
    GucRegistry::define_bool_guc(
        c"vacuum_ext.split_btrees",
        c"Lets several processes vacuum one large B-tree.",
        c"When off, each B-tree is vacuumed by one process, with the server's own code.",
        &SPLIT_BTREES,
        GucContext::Userset,
        GucFlags::default(),
    );
    GucRegistry::define_bool_guc(
        c"vacuum_ext.search_btrees",
        c"Looks for dead entries without reading all of a B-tree that follows the heap's order.",
        c"When off, every B-tree that is vacuumed is read whole.",
        &SEARCH_BTREES,
        GucContext::Userset,
        GucFlags::default(),
    );
    GucRegistry::define_bool_guc(
        c"vacuum_ext.split_gins",
        c"Lets several processes vacuum a GIN index, and skip leaves that can hold no dead row.",
        c"When off, each GIN index is read whole by one process, with the server's own code.",
        &SPLIT_GINS,
        GucContext::Userset,
        GucFlags::default(),
    );
    GucRegistry::define_bool_guc(
        c"vacuum_ext.postpone_pruning",
        c"Prunes a page only when its line pointers can be freed too, so that it is written once.",
        c"When off, each page is pruned when it is scanned, as in VACUUM.",
        &POSTPONE_PRUNING,
        GucContext::Userset,
        GucFlags::default(),
    );
    GucRegistry::define_bool_guc(
        c"vacuum_ext.freeze_new_rows",
        c"Has the launcher freeze appended rows before the next checkpoint.",
        c"Turn it off if a standby that is not connected to this server runs queries without feedback.",
        &FREEZE_NEW_ROWS,
        GucContext::Sighup,
        GucFlags::default(),
    );
    GucRegistry::define_float_guc(
        c"vacuum_ext.max_eager_freeze_failure_rate",
        c"The share of all-visible pages that a run may read and fail to freeze.",
        c"0 turns eager freezing off. -1 is the server's setting on 18, and 0.03 before.",
        &EAGER_FAILURE_RATE,
        -1.0,
        1.0,
        GucContext::Userset,
        GucFlags::default(),
    );
    inject::define();
    // SAFETY: takes a C string. From now on a misspelt setting is an error.
    unsafe { pg_sys::MarkGUCPrefixReserved(c"vacuum_ext".as_ptr()) };
}

/// `vacuum_ext.database`.
pub fn launcher_database() -> Option<String> {
    DATABASE.get().filter(|name| !name.is_empty()).map(|name| text::from_bytes(name.to_bytes()))
}

/// A numeric setting of the server whose variable is not bound.
pub(in crate::pg) fn number(name: &CStr) -> f64 {
    // SAFETY: the setting is built in, and its value is a C string.
    let value = unsafe { CStr::from_ptr(pg_sys::GetConfigOption(name.as_ptr(), false, false)) };
    value.to_string_lossy().parse().expect("the setting is a number")
}

/// The same for one that is on or off.
pub(in crate::pg) fn is_on(name: &CStr) -> bool {
    // SAFETY: as above.
    unsafe { CStr::from_ptr(pg_sys::GetConfigOption(name.as_ptr(), false, false)) == c"on" }
}

pub(in crate::pg) fn server_version() -> u32 {
    inject::pretended_version().unwrap_or(number(c"server_version_num") as u32)
}

pub(in crate::pg) fn has_assertions() -> bool {
    // SAFETY: the setting is built in, and its value is a C string.
    unsafe {
        CStr::from_ptr(pg_sys::GetConfigOption(c"debug_assertions".as_ptr(), false, false)) == c"on"
    }
}

/// Reads a size as the server's settings spell it. A bare number is kilobytes.
pub fn parse_kilobytes(size: &str) -> Option<i32> {
    let (size, mut kilobytes) = (text::to_server(size), 0);
    let (unit, no_hint) = (pg_sys::GUC_UNIT_KB as i32, std::ptr::null_mut());
    // SAFETY: reads a C string and writes a local.
    unsafe { pg_sys::parse_int(size.as_ptr(), &mut kilobytes, unit, no_hint) }.then_some(kilobytes)
}

/// How long until `statement_timeout` ends this statement, if it is running.
pub fn statement_time_left() -> Option<Duration> {
    time_left(ffi::TimeoutId::STATEMENT_TIMEOUT)
}

pub(in crate::pg) fn time_left(timer: ffi::TimeoutId::Type) -> Option<Duration> {
    // SAFETY: these read the timer's state, and cannot fail.
    unsafe {
        let left = ffi::get_timeout_finish_time(timer) - pg_sys::GetCurrentTimestamp();
        ffi::get_timeout_active(timer).then(|| Duration::from_micros(left.max(0) as u64))
    }
}

pub(in crate::pg) fn with_lock_timeout<R>(time: Duration, body: impl FnOnce() -> R) -> R {
    // Zero would mean no timeout.
    let milliseconds = time.as_millis().clamp(1, i32::MAX as u128);
    with(c"lock_timeout", &text::to_server(&milliseconds.to_string()), body)
}

/// For server code that sets its throttle up by itself.
pub(in crate::pg) fn with_rate<R>(rate: Rate, body: impl FnOnce() -> R) -> R {
    let delay = text::to_server(&format!("{:.6}", rate.delay_ms));
    let limit = text::to_server(&rate.limit.to_string());
    with(c"vacuum_cost_delay", &delay, || with(c"vacuum_cost_limit", &limit, body))
}

/// A run writes the C variables of these settings directly. If an index expression then runs `SET`
/// on one, guc.c stacks our value as the one to restore, and it would outlast the run. So the real
/// values are stacked first, at an outer nest level, and `AtEOXact_GUC` restores them last.
pub(in crate::pg) fn save_overwritten() {
    for name in [c"maintenance_work_mem", c"vacuum_cost_delay", c"vacuum_cost_limit"] {
        // SAFETY: the setting is built in, and its value is a C string.
        let value = unsafe { CStr::from_ptr(pg_sys::GetConfigOption(name.as_ptr(), false, false)) };
        set(name, &CString::from(value), pg_sys::GucAction::GUC_ACTION_SAVE);
    }
}

/// How long a standby may take to report a newer horizon. Its own setting is not known here.
pub fn feedback_interval() -> Duration {
    const DEFAULT_SECONDS: i32 = 10;
    // SAFETY: reads a setting.
    Duration::from_secs(unsafe { pg_sys::wal_receiver_status_interval }.max(DEFAULT_SECONDS) as u64)
}

/// `None` if it is off.
pub fn lock_timeout() -> Option<Duration> {
    // SAFETY: reads a setting, which is not negative.
    Some(Duration::from_millis(unsafe { pg_sys::LockTimeout } as u64)).filter(|t| !t.is_zero())
}

/// Runs `body` with one setting changed, and then undoes that too.
pub(in crate::pg) fn with<R>(name: &CStr, value: &CStr, body: impl FnOnce() -> R) -> R {
    undoing(|| {
        set(name, value, pg_sys::GucAction::GUC_ACTION_SAVE);
        body()
    })
}

/// Runs `body`, and then undoes whatever it has set. After an error the abort does the undoing.
pub(in crate::pg) fn undoing<R>(body: impl FnOnce() -> R) -> R {
    // SAFETY: the nest level ends below.
    let level = unsafe { pg_sys::NewGUCNestLevel() };
    let result = body();
    // SAFETY: begun above.
    unsafe { pg_sys::AtEOXact_GUC(false, level) };
    result
}

/// What a job's worker has, whatever its role, its database or its leader say. A deferrable
/// snapshot waits for every serializable writer, and the job's budget is the limit of its time.
const FIXED_IN_WORKERS: [(&CStr, &CStr); 3] = [
    (c"default_transaction_isolation", c"read committed"),
    (c"default_transaction_deferrable", c"off"),
    (c"transaction_timeout", c"0"),
];

/// Call it before the worker's first transaction.
pub(in crate::pg) fn fix_for_worker() {
    for (name, value) in FIXED_IN_WORKERS {
        // SAFETY: takes a C string. It returns null for a setting that this version lacks.
        if !unsafe { pg_sys::GetConfigOption(name.as_ptr(), true, false) }.is_null() {
            set(name, value, pg_sys::GucAction::GUC_ACTION_SET);
        }
    }
}

/// Work that nobody has asked for must not zero a page, wait for a standby or read stale counts.
pub(in crate::pg) fn fix_as_for_autovacuum() {
    let (context, source) = (pg_sys::GucContext::PGC_SUSET, pg_sys::GucSource::PGC_S_OVERRIDE);
    for (name, value) in [
        (c"zero_damaged_pages", c"off"),
        (c"lock_timeout", c"0"),
        (c"synchronous_commit", c"local"),
        (c"stats_fetch_consistency", c"none"),
    ] {
        // SAFETY: takes C strings.
        unsafe { pg_sys::SetConfigOption(name.as_ptr(), value.as_ptr(), context, source) };
    }
}

/// The search path, if it is not the one that the connection began with.
pub fn chosen_search_path() -> Option<String> {
    // SAFETY: the setting is built in, and both of its values are C strings.
    let [now, first] = unsafe {
        let first = pg_sys::GetConfigOptionResetString(c"search_path".as_ptr());
        [pg_sys::namespace_search_path.cast_const(), first].map(|path| text::from_server(path))
    };
    (now != first).then_some(now)
}

/// Sets what another process has set, with this role's rights. A value that is refused here, such
/// as the name of an object in another database, is passed over.
pub fn adopt(name: &str, value: &str) {
    let (name, value) = (text::to_server(name), text::to_server(value));
    if FIXED_IN_WORKERS.iter().any(|(fixed, _)| *fixed == &*name) {
        return;
    }
    let (source, action) = (pg_sys::GucSource::PGC_S_SESSION, pg_sys::GucAction::GUC_ACTION_SET);
    // SAFETY: takes C strings.
    unsafe {
        let context = match pg_sys::superuser() {
            true => pg_sys::GucContext::PGC_SUSET,
            false => pg_sys::GucContext::PGC_USERSET,
        };
        let (name, value, quietly) = (name.as_ptr(), value.as_ptr(), pg_sys::DEBUG1 as i32);
        pg_sys::set_config_option(name, value, context, source, action, true, quietly, false);
    }
}

pub(in crate::pg) fn set(name: &CStr, value: &CStr, action: pg_sys::GucAction::Type) {
    let (context, source) = (pg_sys::GucContext::PGC_USERSET, pg_sys::GucSource::PGC_S_SESSION);
    // SAFETY: takes C strings.
    unsafe {
        let (name, value) = (name.as_ptr(), value.as_ptr());
        pg_sys::set_config_option(name, value, context, source, action, true, 0, false);
    }
}
