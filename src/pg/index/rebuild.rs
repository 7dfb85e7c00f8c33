//! `REINDEX CONCURRENTLY` from inside a procedure, and dropping what a stopped one leaves.

use crate::pg::Oid;
use crate::pg::catalog::Class;
use crate::pg::heap::Exclusive;
use crate::pg::runtime::error::{self, Error};
use crate::pg::runtime::text;
use pgrx::{PgList, PgXactCallbackEvent, pg_sys};
use std::ptr::null_mut;

/// Proof that the `CALL` is the client's own statement.
///
/// `REINDEX CONCURRENTLY` commits by itself, which ends every connection to SPI. Ours can be closed
/// for that time, but that of a `DO` block or a procedure around us cannot.
#[derive(Clone, Copy)]
pub struct TopLevel(());

impl TopLevel {
    /// Ask before `Transactions::enter`, in a call that may commit.
    pub fn find() -> Option<Self> {
        // SAFETY: reads this process's state.
        (!unsafe { pg_sys::SPI_inside_nonatomic_context() }).then_some(Self(()))
    }

    /// Rebuilds an index of `heap`, and goes on in a new transaction. Call it inside
    /// `Transactions::Procedure.enter` and outside `each`. `around` runs it.
    ///
    /// For a TOAST table, check first that the caller may reindex its table.
    pub fn reindex(
        self,
        (heap, index): (&Class, &Class),
        around: impl FnOnce(&dyn Fn()),
    ) -> Result<(), Error> {
        let statement = text::to_server(&format!("REINDEX INDEX CONCURRENTLY {}", index.name));
        // SAFETY: the stage is set as for a statement of the client's: no connection to SPI, one
        // snapshot, and memory that outlasts commits. The portal survives an abort as it does
        // `SPI_rollback`, and the abort releases the statement's session locks.
        unsafe {
            pg_sys::SPI_finish();
            let outer = pg_sys::CurrentMemoryContext;
            let run = || {
                pg_sys::CurrentMemoryContext = pg_sys::PortalContext;
                let parsed =
                    PgList::<pg_sys::RawStmt>::from_pg(pg_sys::pg_parse_query(statement.as_ptr()));
                let mut plan = pg_sys::PlannedStmt {
                    type_: pg_sys::NodeTag::T_PlannedStmt,
                    commandType: pg_sys::CmdType::CMD_UTILITY,
                    utilityStmt: (*parsed.head().expect("one statement")).stmt,
                    ..Default::default()
                };
                let (text, context) =
                    (statement.as_ptr(), pg_sys::ProcessUtilityContext::PROCESS_UTILITY_TOPLEVEL);
                let nowhere = pg_sys::None_Receiver;
                pg_sys::PushActiveSnapshot(pg_sys::GetTransactionSnapshot());
                if heap.is_toast {
                    reindex_toast(plan.utilityStmt.cast());
                } else {
                    pg_sys::ProcessUtility(
                        &mut plan,
                        text,
                        false,
                        context,
                        null_mut(),
                        null_mut(),
                        nowhere,
                        null_mut(),
                    );
                }
                // It pops the snapshot itself, unless it finds nothing to do.
                if pg_sys::ActiveSnapshotSet() {
                    pg_sys::PopActiveSnapshot();
                }
                pg_sys::CommitTransactionCommand();
            };
            let result = error::catch(|| around(&run));
            // Without a transaction this does nothing.
            pg_sys::AbortCurrentTransaction();
            pg_sys::StartTransactionCommand();
            pg_sys::CurrentMemoryContext = outer;
            pg_sys::SPI_connect_ext(pg_sys::SPI_OPT_NONATOMIC as i32);
            result
        }
    }
}

/// Only a superuser may name a TOAST table's index. The table's owner may rebuild it too, but only
/// together with all the table's indexes, which needs room for them all. So a superuser looks the
/// name up. No user's code runs meanwhile: the index has none, and this fires no event trigger.
///
/// # Safety
/// The transaction began under the caller's name, which its abort therefore restores.
unsafe fn reindex_toast(statement: *mut pg_sys::ReindexStmt) {
    /// `BOOTSTRAP_SUPERUSERID`.
    const SUPERUSER: u32 = 10;
    let (mut caller, mut context) = (pg_sys::InvalidOid, 0);
    // SAFETY: the name is restored before the rebuild's first commit, so that each of its later
    // transactions begins under the caller's too.
    unsafe {
        pg_sys::GetUserIdAndSecContext(&mut caller, &mut context);
        let restore = move || pg_sys::SetUserIdAndSecContext(caller, context);
        pgrx::register_xact_callback(PgXactCallbackEvent::PreCommit, restore);
        let borrowed = context | pg_sys::SECURITY_LOCAL_USERID_CHANGE as i32;
        pg_sys::SetUserIdAndSecContext(SUPERUSER.into(), borrowed);
        pg_sys::ExecReindex(pg_sys::make_parsestate(null_mut()), statement, true);
    }
}

/// Drops an index of the locked table. The lock then stays until the transaction ends.
pub fn drop_index(_: &Exclusive, index: Oid) {
    let object = pg_sys::ObjectAddress {
        classId: pg_sys::RelationRelationId,
        objectId: index,
        objectSubId: 0,
    };
    let (restrict, internal) =
        (pg_sys::DropBehavior::DROP_RESTRICT, pg_sys::PERFORM_DELETION_INTERNAL);
    // SAFETY: drops by value. An index that is open or needed is an ERROR.
    unsafe {
        pg_sys::performDeletion(&object, restrict, internal as i32);
        pg_sys::CommandCounterIncrement();
    }
}
