//! Where an error came from: its file and line, and the server's CONTEXT.

use super::memory::Arena;
use super::text;
use pgrx::PgSqlErrorCode;
use pgrx::pg_sys::{self, panic::ErrorReportWithLevel};
use std::cell::RefCell;
use std::collections::HashSet;
use std::ffi::{CStr, c_void};
use std::panic::Location;

#[derive(Clone, Debug, Default)]
pub struct Origin {
    file: String,
    line: u32,
    function: String,
    /// The lines that the server's routines between the error and our code have added.
    pub(super) context: Option<String>,
}

/// What `errfinish` takes. The server keeps these pointers, and copies nothing.
#[derive(Clone, Copy)]
pub(super) struct Source {
    pub file: &'static CStr,
    pub line: i32,
    pub function: &'static CStr,
}

thread_local! {
    /// The line of the server's last error, and its context.
    static CONTEXT: RefCell<Option<(u32, String)>> = const { RefCell::new(None) };
    static LAST_PANIC: RefCell<Origin> = RefCell::default();
    /// It can grow no larger than the list of files and functions that raise errors.
    static NAMES: RefCell<HashSet<&'static CStr>> = RefCell::default();
}

impl Origin {
    #[track_caller]
    pub(super) fn here() -> Self {
        Self::at(Location::caller())
    }

    /// The server drops a file's folder, so that goes where the function's name would.
    fn at(location: &Location) -> Self {
        let (folder, file) = location.file().rsplit_once('/').unwrap_or_default();
        let function = format!("vacuum_ext/{folder}");
        Self { file: file.into(), line: location.line(), function, context: None }
    }

    pub(super) fn of_report(report: &ErrorReportWithLevel) -> Self {
        let (line, function) = (report.line_number(), report.function_name().unwrap_or_default());
        let context = CONTEXT.take().filter(|(of, _)| *of == line).map(|(_, context)| context);
        Self { file: report.file().into(), line, function: function.into(), context }
    }

    pub(super) fn of_panic() -> Self {
        LAST_PANIC.take()
    }

    pub(super) fn source(&self) -> Source {
        let lasting = |name: &str| {
            let name = text::to_server(name);
            NAMES.with_borrow_mut(|names| {
                let known = names.get(&*name).copied();
                let name = known.unwrap_or_else(|| Box::leak(name.into_boxed_c_str()));
                names.insert(name);
                name
            })
        };
        let (file, function) = (lasting(&self.file), lasting(&self.function));
        Source { file, line: self.line.cast_signed(), function }
    }
}

/// A panic's payload does not say where it happened.
pub fn note_panics() {
    let previous = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        LAST_PANIC.set(panic.location().map(Origin::at).unwrap_or_default());
        previous(panic);
    }));
}

/// pgrx drops the CONTEXT of an error that it catches, so a callback saves it first. Callbacks run
/// from the inside out: ours sees the lines that would be lost, and the outer ones add theirs again.
pub(super) fn noting_context<R>(body: impl FnOnce() -> R) -> R {
    struct Pop(*mut pg_sys::ErrorContextCallback);
    impl Drop for Pop {
        fn drop(&mut self) {
            // SAFETY: a variable of this process.
            unsafe { pg_sys::error_context_stack = self.0 };
        }
    }
    let mut frame = pg_sys::ErrorContextCallback { callback: Some(save), ..Default::default() };
    // SAFETY: the frame is popped before it goes.
    let _pop = unsafe {
        frame.previous = pg_sys::error_context_stack;
        Pop((&raw mut pg_sys::error_context_stack).replace(&raw mut frame))
    };
    body()
}

unsafe extern "C-unwind" fn save(_: *mut c_void) {
    // SAFETY: the server calls this while a report is open. The copy needs memory outside its
    // `ErrorContext`, which a critical section may not ask for.
    unsafe {
        let is_out_of_memory = pg_sys::geterrcode() == PgSqlErrorCode::ERRCODE_OUT_OF_MEMORY as i32;
        if is_out_of_memory || pg_sys::CritSectionCount > 0 {
            return;
        }
        // `FreeErrorData` would not free all of the copy.
        let memory = Arena::under(pg_sys::TopMemoryContext);
        let report = memory.enter(|| pg_sys::CopyErrorData());
        if (*report).elevel == pg_sys::PGERROR as i32 {
            let context = (*report).context.as_ref().map(|lines| text::from_server(lines));
            CONTEXT.set(context.map(|lines| ((*report).lineno.cast_unsigned(), lines)));
        }
    }
}
