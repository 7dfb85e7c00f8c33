//! `REINDEX CONCURRENTLY` from inside a procedure, and dropping what a stopped one leaves.

use crate::pg::Oid;
use crate::pg::heap::Exclusive;
use crate::pg::runtime::error::{self, Error};
use crate::pg::runtime::text;
use pgrx::{PgList, pg_sys};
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

    /// Runs a `REINDEX` with the caller's rights, and goes on in a new transaction. Call it inside
    /// `Transactions::Procedure.enter` and outside `each`. `around` runs it.
    pub fn reindex(self, statement: &str, around: impl FnOnce(&dyn Fn())) -> Result<(), Error> {
        let statement = text::to_server(statement);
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
