//! Keeps `log_lock_waits` to the two lines that it writes for any other statement.
//!
//! Once it has looked for a deadlock, `ProcSleep` logs that it is still waiting whenever it wakes.
//! Our timer has it look early, and wakes it a hundred times a second.

use super::waits::waits;
use pgrx::pg_sys::{self, TimestampTz, emit_log_hook_type};
use std::cell::Cell;
use std::ffi::CStr;

thread_local! {
    static NEXT_HOOK: Cell<emit_log_hook_type> = const { Cell::new(None) };
    static DEPTH: Cell<u32> = const { Cell::new(0) };
    /// When the wait began that has been logged, until its end has been too.
    static LOGGED: Cell<Option<TimestampTz>> = const { Cell::new(None) };
}

pub struct Filter(());

impl Filter {
    pub fn install() -> Self {
        if DEPTH.replace(DEPTH.get() + 1) == 0 {
            LOGGED.set(None);
            // SAFETY: a variable of this single-threaded process.
            NEXT_HOOK.set(unsafe { (&raw mut pg_sys::emit_log_hook).replace(Some(filter)) });
        }
        Self(())
    }
}

impl Drop for Filter {
    fn drop(&mut self) {
        // SAFETY: a variable of this single-threaded process.
        let hook = unsafe { pg_sys::emit_log_hook };
        let ours: unsafe extern "C-unwind" fn(_) = filter;
        // A library that was loaded meanwhile calls us from its own hook, so we stay for good.
        if DEPTH.get() > 1 || hook.is_some_and(|hook| std::ptr::fn_addr_eq(hook, ours)) {
            DEPTH.set(DEPTH.get() - 1);
        }
        if DEPTH.get() == 0 {
            // SAFETY: as above.
            unsafe { pg_sys::emit_log_hook = NEXT_HOOK.get() };
        }
    }
}

unsafe extern "C-unwind" fn filter(report: *mut pg_sys::ErrorData) {
    // SAFETY: the report is the server's own, and its untranslated text is null or a C string.
    unsafe {
        let text = (*report).message_id.as_ref().map(|text| CStr::from_ptr(text).to_bytes());
        let says = |start: &[u8]| text.is_some_and(|text| text.starts_with(start));
        let is_news = if says(b"process %d still waiting for") {
            let ours = waits().find(|wait| wait.is_ours && wait.overdue_us() >= 0);
            ours.is_some_and(|wait| LOGGED.replace(Some(wait.since)) != Some(wait.since))
        } else {
            !says(b"process %d acquired") || LOGGED.take().is_some()
        };
        if !is_news {
            ((*report).output_to_server, (*report).output_to_client) = (false, false);
        } else if let Some(next) = NEXT_HOOK.get() {
            next(report);
        }
    }
}
