//! The utility hook, through which `VACUUM` reaches the engine.
//!
//! An error that crosses Rust code loses its position and its object names. So whatever the
//! server is to execute, it executes from `hook`, a frame that catches nothing and owns nothing.

use super::statement::{Part, Statement};
use super::{nested, other_hooks};
use crate::pg::runtime::error::{Code, Error, entry};
use crate::pg::runtime::settings::{BYPASS_HOOKS, INTERCEPT_VACUUM};
use crate::pg::runtime::{ffi, transaction};
use once_cell::sync::OnceCell;
use pgrx::pg_sys::{self, PlannedStmt, ProcessUtilityContext};
use std::cell::Cell;

/// A statement at work. Each step runs until the server must do a part, and holds nothing then.
pub type Interception = Box<dyn Iterator<Item = Part>>;

struct Chain {
    /// `None` leaves the statement to the next hook.
    begin: fn(Statement) -> Option<Interception>,
    next: pg_sys::ProcessUtility_hook_type,
}

static CHAIN: OnceCell<Chain> = OnceCell::new();

thread_local! {
    /// After an error in the server's part, it stays here until the next one replaces it.
    static INTERCEPTION: Cell<Option<Interception>> = const { Cell::new(None) };
}

pub fn install(begin: fn(Statement) -> Option<Interception>) {
    CHAIN.get_or_init(|| {
        // SAFETY: a variable of this single-threaded process.
        Chain { begin, next: unsafe { (&raw mut pg_sys::ProcessUtility_hook).replace(Some(hook)) } }
    });
}

#[allow(clippy::too_many_arguments)]
unsafe extern "C-unwind" fn hook(
    plan: *mut PlannedStmt,
    text: *const std::ffi::c_char,
    read_only: bool,
    context: ProcessUtilityContext::Type,
    parameters: pg_sys::ParamListInfo,
    environment: *mut pg_sys::QueryEnvironment,
    receiver: *mut pg_sys::DestReceiver,
    completion: *mut pg_sys::QueryCompletion,
) {
    let core = ffi::standard_ProcessUtility;
    // SAFETY: the server's own arguments go on unchanged, and no value here has a destructor.
    unsafe {
        let is_top_level = context == ProcessUtilityContext::PROCESS_UTILITY_TOPLEVEL;
        entry(|| nested::check(plan));
        if !(is_top_level && entry(|| begin(plan))) {
            let next = CHAIN.get().and_then(|chain| chain.next).unwrap_or(core);
            return next(
                plan,
                text,
                read_only,
                context,
                parameters,
                environment,
                receiver,
                completion,
            );
        }
        while let Some(part) = entry(|| advance(plan)) {
            core(part, text, true, context, parameters, environment, receiver, completion);
            entry(|| commit_part());
        }
    }
}

/// Whether the statement has become ours.
unsafe fn begin(plan: *mut PlannedStmt) -> bool {
    // SAFETY: the tree lives as long as the statement. The rest reads this process's state.
    unsafe {
        let Some(statement) = Statement::of(plan).filter(|_| INTERCEPT_VACUUM.get()) else {
            return false;
        };
        if transaction::is_standby() || pg_sys::IsTransactionBlock() {
            return false;
        }
        let Some(interception) = CHAIN.get().and_then(|chain| (chain.begin)(statement)) else {
            return false;
        };
        let next = CHAIN.get().and_then(|chain| chain.next).filter(|_| !BYPASS_HOOKS.get());
        if let Some(library) = other_hooks::must_see_vacuum(next) {
            Error::new(
                Code::ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
                format!("vacuum_ext leaves this VACUUM to the server, so that {library} sees it"),
                "Put vacuum_ext before it in shared_preload_libraries, or set vacuum_ext.bypass_hooks.",
            )
            .notice();
            return false;
        }
        // What is left for it to refuse is a pipeline of the extended protocol.
        pg_sys::PreventInTransactionBlock(true, c"VACUUM".as_ptr());
        INTERCEPTION.set(Some(interception));
        true
    }
}

/// Works until the server's turn, and sets the stage as it is for a statement of the client's.
unsafe fn advance(whole: *mut PlannedStmt) -> Option<*mut PlannedStmt> {
    let mut interception = INTERCEPTION.take()?;
    let part = interception.next()?;
    INTERCEPTION.set(Some(interception));
    // SAFETY: the portal's memory outlasts the part's commits. `commit_part` pops the snapshot.
    unsafe {
        pg_sys::PushActiveSnapshot(pg_sys::GetTransactionSnapshot());
        pg_sys::CurrentMemoryContext = pg_sys::PortalContext;
        Some(part.plan(whole))
    }
}

unsafe fn commit_part() {
    // SAFETY: the part has returned, in a transaction that holds nothing of ours.
    unsafe {
        // `VACUUM` pops the snapshot itself, and `ANALYZE` does not.
        if pg_sys::ActiveSnapshotSet() {
            pg_sys::PopActiveSnapshot();
        }
        pg_sys::CommitTransactionCommand();
        pg_sys::StartTransactionCommand();
    }
}
