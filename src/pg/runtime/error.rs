//! Errors and messages, and the boundary at which a panic becomes the server's ERROR again.

use super::origin::{self, Origin, Source};
use super::{ffi, text};
pub use pgrx::PgSqlErrorCode as Code;
use pgrx::pg_sys::{self, panic::CaughtError, panic::ErrorReportWithLevel};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use std::any::Any;
use std::cell::RefCell;
use std::ffi::CString;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Error {
    #[serde(serialize_with = "to_number", deserialize_with = "from_number")]
    pub code: Code,
    pub message: String,
    pub detail: Option<String>,
    pub hint: Option<String>,
    #[serde(skip)]
    pub origin: Box<Origin>,
}

fn to_number<S: Serializer>(code: &Code, to: S) -> Result<S::Ok, S::Error> {
    to.serialize_i32(*code as i32)
}

fn from_number<'de, D: Deserializer<'de>>(from: D) -> Result<Code, D::Error> {
    i32::deserialize(from).map(Code::from)
}

thread_local! {
    /// Where the error that is unwinding happened.
    static PLACE: RefCell<Option<String>> = const { RefCell::new(None) };
}

impl Error {
    #[track_caller]
    pub fn new(code: Code, message: impl Into<String>, hint: impl Into<String>) -> Self {
        Self { hint: Some(hint.into()), ..Self::without_hint(code, message.into()) }
    }

    #[track_caller]
    pub(in crate::pg) fn without_hint(code: Code, message: String) -> Self {
        Self { code, message, detail: None, hint: None, origin: Origin::here().into() }
    }

    #[track_caller]
    pub fn bad_argument(message: impl Into<String>, hint: impl Into<String>) -> Self {
        Self::new(Code::ERRCODE_INVALID_PARAMETER_VALUE, message, hint)
    }

    /// A state that the engine's own checks rule out.
    #[track_caller]
    pub fn internal(message: impl Into<String>) -> Self {
        let hint = "Report this to the maintainers of vacuum_ext, and use VACUUM meanwhile.";
        Self::new(Code::ERRCODE_INTERNAL_ERROR, message, hint)
    }

    #[track_caller]
    pub fn corrupt(message: impl Into<String>) -> Self {
        let hint = "Check the table and its indexes with the amcheck extension.";
        Self::new(Code::ERRCODE_DATA_CORRUPTED, message, hint)
    }

    pub fn terminated() -> Self {
        Self::without_hint(Code::ERRCODE_ADMIN_SHUTDOWN, "its process was terminated".into())
    }

    pub fn detail(self, detail: impl Into<String>) -> Self {
        Self { detail: Some(detail.into()), ..self }
    }

    /// A wait for a lock ended in a timeout, or would have been a deadlock.
    pub fn is_about_a_lock(&self) -> bool {
        [Code::ERRCODE_LOCK_NOT_AVAILABLE, Code::ERRCODE_T_R_DEADLOCK_DETECTED].contains(&self.code)
    }

    pub fn raise(self) -> ! {
        resume_unwind(Box::new(self))
    }

    pub fn warn(self) {
        self.say(pg_sys::WARNING);
    }

    pub fn notice(self) {
        self.say(pg_sys::NOTICE);
    }

    /// `level` is the server's, and below an error's.
    pub fn say(self, level: u32) {
        assert!(level < pg_sys::PGERROR);
        let fields = self.encode();
        // SAFETY: the closure owns nothing. Reporting can raise a pending interrupt's error.
        unsafe {
            ffi::guarded(|| {
                if fields.start(level) {
                    finish(fields.source);
                }
            });
        }
    }

    fn encode(self) -> Fields {
        // A name that the client's encoding lacks must not turn a warning into an error.
        let encode = |text: String| {
            let bytes = text::to_server(&text);
            // SAFETY: converts a C string of the given length. A failure leaves nothing held.
            let convert = || unsafe {
                pg_sys::pg_server_to_client(bytes.as_ptr(), bytes.count_bytes() as i32);
            };
            match text.is_ascii() || catch(convert).is_ok() {
                true => bytes,
                false => text::to_server(&text::ascii_only(&text)),
            }
        };
        Fields {
            code: self.code as i32,
            message: encode(self.message),
            detail: self.detail.map(encode),
            hint: self.hint.map(encode),
            source: self.origin.source(),
            context: self.origin.context.map(encode),
        }
    }

    fn from_panic(payload: Box<dyn Any + Send>) -> Self {
        let from_report = |report: &ErrorReportWithLevel| Self {
            code: report.sql_error_code(),
            message: text::from_pgrx(report.message()),
            detail: report.detail().map(text::from_pgrx),
            hint: report.hint().map(text::from_pgrx),
            origin: Origin::of_report(report).into(),
        };
        let mut error = if let Some(error) = payload.downcast_ref::<Self>() {
            error.clone()
        } else if let Some(report) = payload.downcast_ref::<ErrorReportWithLevel>() {
            from_report(report)
        } else if let Some(caught) = payload.downcast_ref::<CaughtError>() {
            let (CaughtError::PostgresError(report)
            | CaughtError::ErrorReport(report)
            | CaughtError::RustPanic { ereport: report, .. }) = caught;
            from_report(report)
        } else {
            let text = payload.downcast_ref::<String>().map(String::as_str);
            let text = text.or(payload.downcast_ref().copied()).unwrap_or("unknown panic");
            Self { origin: Origin::of_panic().into(), ..Self::internal(text) }
        };
        if let Some(place) = PLACE.take() {
            error.detail = Some(error.detail.map_or(place.clone(), |d| format!("{d}\n{place}")));
        }
        error
    }
}

/// A line of `verbose` output.
#[track_caller]
pub fn info(message: String) {
    Error::without_hint(Code::ERRCODE_SUCCESSFUL_COMPLETION, message).say(pg_sys::INFO);
}

/// A line for the server's log.
#[track_caller]
pub fn log(message: String) {
    Error::without_hint(Code::ERRCODE_SUCCESSFUL_COMPLETION, message).say(pg_sys::LOG);
}

/// A line for those who have set `log_min_messages` or `client_min_messages` to `debug1`.
#[track_caller]
pub fn debug(message: String) {
    Error::without_hint(Code::ERRCODE_SUCCESSFUL_COMPLETION, message).say(pg_sys::DEBUG1);
}

struct Fields {
    code: i32,
    message: CString,
    detail: Option<CString>,
    hint: Option<CString>,
    context: Option<CString>,
    source: Source,
}

impl Fields {
    /// Copies the fields into a new report. If it returns true, `finish` must follow.
    unsafe fn start(&self, level: u32) -> bool {
        let verbatim = c"%s".as_ptr();
        // SAFETY: the sequence of the `ereport` macro, with C strings for each `%s`.
        unsafe {
            if !ffi::errstart(level as i32, std::ptr::null()) {
                return false;
            }
            ffi::errcode(self.code);
            ffi::errmsg_internal(verbatim, self.message.as_ptr());
            self.detail.as_ref().map(|text| ffi::errdetail_internal(verbatim, text.as_ptr()));
            self.hint.as_ref().map(|text| ffi::errhint(verbatim, text.as_ptr()));
            self.context.as_ref().map(|text| ffi::errcontext_msg(verbatim, text.as_ptr()));
        }
        true
    }
}

unsafe fn finish(Source { file, line, function }: Source) {
    // SAFETY: a report has been started, and both strings are static.
    unsafe { ffi::errfinish(file.as_ptr(), line, function.as_ptr()) }
}

/// Wraps all Rust code that the server calls.
///
/// # Safety
/// An error leaves by `longjmp`, so the calling frame is `extern "C-unwind"` and owns nothing.
#[inline(always)]
pub unsafe fn entry<R>(body: impl FnOnce() -> R) -> R {
    // SAFETY: the caller's promise.
    unsafe { reentry(|| origin::noting_context(body)) }
}

/// As `entry`, for a callback that is called so often that it relies on the `entry` further out.
///
/// # Safety
/// As for `entry`.
#[inline(always)]
pub(in crate::pg) unsafe fn reentry<R>(body: impl FnOnce() -> R) -> R {
    match catch_unwind(AssertUnwindSafe(body)) {
        Ok(result) => result,
        // SAFETY: the caller's promise.
        Err(payload) => unsafe { throw(payload) },
    }
}

#[cold]
unsafe fn throw(payload: Box<dyn Any + Send>) -> ! {
    let fields = Error::from_panic(payload).encode();
    // SAFETY: the last owned value is dropped before `finish` jumps away.
    unsafe {
        fields.start(pg_sys::PGERROR);
        let source = fields.source;
        drop(fields);
        finish(source);
    }
    unreachable!("an ERROR does not return")
}

/// The caller must abort a subtransaction, or otherwise release what `body` held.
pub(in crate::pg) fn catch<R>(body: impl FnOnce() -> R) -> Result<R, Error> {
    // SAFETY: reads counters of this process.
    let held_off = unsafe { (pg_sys::InterruptHoldoffCount, pg_sys::QueryCancelHoldoffCount) };
    catch_unwind(AssertUnwindSafe(body)).map_err(|payload| {
        // Each lock that `body` held is still counted, and would keep interrupts off for good.
        // SAFETY: the server's own errors reset these too, and its abort expects that.
        unsafe { (pg_sys::InterruptHoldoffCount, pg_sys::QueryCancelHoldoffCount) = held_off };
        Error::from_panic(payload)
    })
}

/// While it lives, an error's detail says where it happened. The innermost place wins.
/// The closure runs during the unwinding, so it must not call the server.
pub struct Place<F: Fn() -> String>(pub F);

impl<F: Fn() -> String> Drop for Place<F> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            PLACE.with_borrow_mut(|place| _ = place.get_or_insert_with(&self.0));
        }
    }
}

/// Exports `$body: fn()` as what the server runs when it loads the library.
macro_rules! load_hook {
    ($body:path) => {
        #[allow(unsafe_code)]
        #[unsafe(no_mangle)]
        unsafe extern "C-unwind" fn _PG_init() {
            $crate::pg::runtime::origin::note_panics();
            // SAFETY: the server calls this, and the frame owns nothing.
            unsafe { $crate::pg::runtime::error::entry($body) }
        }
    };
}
pub(crate) use load_hook;
