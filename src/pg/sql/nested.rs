//! Statements that a user's function, such as an index expression, may not execute inside a run.

use crate::pg::runtime::error::{Code, Error};
use crate::pg::runtime::transaction::{Permit, Transactions};
use pgrx::pg_sys::{self, LogStmtLevel, NodeTag, PlannedStmt};

/// # Safety
/// `plan` is the utility statement that is being executed.
pub(in crate::pg) unsafe fn check(plan: *mut PlannedStmt) {
    let Some(transactions) = Permit::current_run() else { return };
    // SAFETY: the caller's promise. The second only looks at the tree.
    let (tag, level) = unsafe {
        let statement = (*plan).utilityStmt;
        ((*statement).type_, pg_sys::GetCommandLogLevel(statement))
    };
    // The server refuses these inside its own vacuum, but knows nothing of ours.
    if tag == NodeTag::T_VacuumStmt {
        refuse("VACUUM and ANALYZE cannot be executed from a run of vacuum_ext", ".");
    }
    // The next heap, and `datfrozenxid`, would go by a change that may yet be rolled back.
    let is_ddl = level == LogStmtLevel::LOGSTMT_DDL || tag == NodeTag::T_TruncateStmt;
    if is_ddl && transactions == Transactions::Callers {
        refuse("DDL cannot be executed from vacuum_ext.vacuum", ", or use vacuum_ext.run.");
    }
}

fn refuse(message: &str, or_else: &str) -> ! {
    let hint = format!("Change the function of an index or statistics that does so{or_else}");
    Error::new(Code::ERRCODE_FEATURE_NOT_SUPPORTED, message, hint).raise()
}
