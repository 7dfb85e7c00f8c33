//! The setting `vacuum_ext.inject`: a list of `[leader/|worker/]NAME[@ARGUMENT]=ACTION`.
//!
//! | Action | What the process does at that point |
//! |---|---|
//! | `wait(K)` | Waits until nobody holds advisory lock `K`. |
//! | `hold(K)` | The same, whatever `lock_timeout` is. |
//! | `error`, `exit`, `crash` | Raises an error, is terminated, or is killed. |
//! | `on` | Nothing: the name is a switch that the code asks about. |
//!
//! `server_version=N` pretends that the server has that version number.
//! `SIGUSR2`, which a backend otherwise ignores, makes the deadline pass for the heap at hand.

use crate::pg::runtime::error::Error;
use pgrx::{GucContext, GucFlags, GucRegistry, GucSetting, pg_sys};
use std::ffi::{CStr, CString};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

/// A test that misspelt one would pass without its fault.
const NAMES: &[&str] = &[
    "btree_finish",
    "btree_page",
    "cutoffs",
    "freeze_page",
    "fresh_always",
    "fresh_page",
    "gin_census",
    "gin_delete",
    "gin_entry_leaf",
    "gin_listed",
    "gin_posting_page",
    "gin_root",
    "index",
    "index_cleanup",
    "index_entry",
    "indexes_done",
    "inspect_page",
    "no_segment",
    "no_shared_memory",
    "other_build",
    "planned",
    "postpone_all",
    "pruned",
    "reap_page",
    "reap_pinned",
    "relstats",
    "scan_done",
    "scan_page",
    "search_all",
    "search_done",
    "search_page",
    "server_version",
    "shrink_batch",
    "shrink_emptied",
    "shrink_horizon",
    "shrink_impatient",
    "shrink_owners",
    "shrink_rebuild",
    "shrink_retire",
    "shrink_retired",
    "shrink_row",
    "shrink_step",
    "shrink_swap",
    "shrink_truncate",
    "stalling",
    "tiny_dead_set",
    "truncate",
    "truncate_batch",
    "trust_any_map",
    "week_later",
    "worker_start",
];

type OnTimer = unsafe extern "C-unwind" fn();

static SPECS: GucSetting<Option<CString>> = GucSetting::<Option<CString>>::new(None);
static IS_LATE: AtomicBool = AtomicBool::new(false);

pub fn define() {
    let about = c"Faults for tests to inject.";
    let (context, flags) = (GucContext::Userset, GucFlags::default());
    GucRegistry::define_string_guc(c"vacuum_ext.inject", about, about, &SPECS, context, flags);
}

fn actions(name: &str, argument: u32) -> Vec<String> {
    SPECS.get().map_or_else(Vec::new, |specs| actions_in(&specs, name, argument))
}

fn actions_in(specs: &CStr, name: &str, argument: u32) -> Vec<String> {
    assert!(NAMES.contains(&name), "{name} is missing from the list of injection points");
    // SAFETY: a variable of this process.
    let role = if unsafe { pg_sys::ParallelWorkerNumber } < 0 { "leader" } else { "worker" };
    let action = |text: &str| {
        let spec = Spec::parse(text).unwrap_or_else(|| {
            Error::bad_argument(format!("unknown injection point {text}"), "Fix the test.").raise()
        });
        let is_here = spec.name == name && spec.argument.is_none_or(|only| only == argument);
        (is_here && spec.role.is_none_or(|only| only == role)).then(|| spec.action.into())
    };
    let specs = specs.to_string_lossy();
    specs.split(',').map(str::trim).filter(|text| !text.is_empty()).filter_map(action).collect()
}

struct Spec<'a> {
    role: Option<&'a str>,
    name: &'a str,
    argument: Option<u32>,
    action: &'a str,
}

impl<'a> Spec<'a> {
    fn parse(text: &'a str) -> Option<Self> {
        let (place, action) = text.split_once('=')?;
        let (role, place) = place.split_once('/').map_or((None, place), |(r, p)| (Some(r), p));
        let (name, argument) = match place.split_once('@') {
            Some((name, argument)) => (name, Some(argument.parse().ok()?)),
            None => (place, None),
        };
        (NAMES.contains(&name) && matches!(role, None | Some("leader" | "worker")))
            .then_some(Self { role, name, argument, action })
    }
}

pub fn is_on(switch: &str) -> bool {
    let actions = actions(switch, 0);
    assert!(actions.iter().all(|action| action == "on"), "{switch} can only be switched on");
    !actions.is_empty()
}

/// Asked before the setting is defined, while the server holds it as a placeholder.
pub fn pretended_version() -> Option<u32> {
    // SAFETY: the value is null or a C string, and is read before any setting changes.
    let specs = unsafe {
        let value = pg_sys::GetConfigOption(c"vacuum_ext.inject".as_ptr(), true, false);
        (!value.is_null()).then(|| CStr::from_ptr(value))?
    };
    actions_in(specs, "server_version", 0).first()?.parse().ok()
}

pub fn start_clock(on_timer: OnTimer) {
    static ON_TIMER: OnceLock<OnTimer> = OnceLock::new();
    extern "C" fn on_signal(_: i32) {
        IS_LATE.store(true, SeqCst);
        // SAFETY: this is what the timer's own signal does.
        unsafe {
            ON_TIMER.get().inspect(|on_timer| on_timer());
            set_latch(pg_sys::MyLatch);
        }
    }
    unsafe extern "C" {
        // The bound one keeps state that a signal handler must not touch.
        #[link_name = "SetLatch"]
        fn set_latch(latch: *mut pg_sys::Latch);
    }
    ON_TIMER.get_or_init(|| on_timer);
    IS_LATE.store(false, SeqCst);
    // SAFETY: the handler is safe to run in a signal.
    unsafe { libc::signal(libc::SIGUSR2, on_signal as *const () as usize) };
}

pub fn is_late() -> bool {
    IS_LATE.load(SeqCst)
}

pub fn point(name: &str, argument: u32) {
    for action in actions(name, argument) {
        let call = action.strip_suffix(')').and_then(|call| call.split_once('('));
        let (verb, key) = call.map_or((&*action, None), |(verb, key)| (verb, key.parse().ok()));
        match (verb, key) {
            ("wait", Some(key)) => wait(key),
            // SAFETY: a variable of this process. After an error the abort sets it afresh.
            ("hold", Some(key)) => unsafe {
                let timeout = (&raw mut pg_sys::LockTimeout).replace(0);
                wait(key);
                pg_sys::LockTimeout = timeout;
            },
            ("error", _) => Error::internal(format!("injected error at {name}")).raise(),
            ("exit", _) => signal_self(pg_sys::SIGTERM),
            ("crash", _) => signal_self(pg_sys::SIGKILL),
            _ => Error::bad_argument(format!("unknown action {action}"), "Fix the test.").raise(),
        }
    }
}

fn signal_self(signal: u32) {
    unsafe extern "C" {
        safe fn raise(signal: i32) -> i32;
    }
    raise(signal as i32);
    crate::pg::check_for_interrupts();
}

/// For the lock of `pg_advisory_lock(key)`.
fn wait(key: u32) {
    let tag = pg_sys::LOCKTAG {
        // SAFETY: set when the process connects.
        locktag_field1: unsafe { pg_sys::MyDatabaseId }.to_u32(),
        locktag_field2: 0,
        locktag_field3: key,
        locktag_field4: 1,
        locktag_type: pg_sys::LockTagType::LOCKTAG_ADVISORY as u8,
        locktag_lockmethodid: pg_sys::USER_LOCKMETHOD as u8,
    };
    // SAFETY: locks by value.
    unsafe {
        pg_sys::LockAcquire(&tag, pg_sys::ShareLock as _, false, false);
        pg_sys::LockRelease(&tag, pg_sys::ShareLock as _, false);
    }
}
