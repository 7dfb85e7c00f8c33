//! The transaction that a vacuum runs in: when one is fit for it, and how to get one's own.

use super::error::{self, Code, Error};
use super::memory::in_scratch_memory;
use pgrx::pg_sys;
use std::cell::Cell;

thread_local! {
    static RUNNING: Cell<Option<Transactions>> = const { Cell::new(None) };
    /// The transaction and command at which an earlier call ended, if it needed an XID.
    static OWN_WRITES: Cell<Option<(u64, u32)>> = const { Cell::new(None) };
}

/// Proof that the connection may vacuum now.
pub struct Permit(());

/// The XID, if there is one, and the command after the last that wrote.
fn writes() -> Option<(u64, u32)> {
    // SAFETY: reads the state of a transaction that is not in parallel mode.
    unsafe {
        pg_sys::CommandCounterIncrement();
        let xid = pg_sys::GetTopFullTransactionIdIfAny().value;
        (xid != 0).then(|| (xid, pg_sys::GetCurrentCommandId(false)))
    }
}

impl Permit {
    /// Where the run that is under way gets its transactions from.
    pub(in crate::pg) fn current_run() -> Option<Transactions> {
        RUNNING.get()
    }

    /// `function` is the SQL name, for messages.
    pub fn request(function: &str) -> Permit {
        let refuse = |code, place: &str, hint: &str| -> ! {
            Error::new(code, format!("{function} cannot run {place}"), hint).raise()
        };
        // SAFETY: these read this process's state.
        let (nested, in_block) = unsafe {
            let nested = pg_sys::IsInParallelMode() || pg_sys::InSecurityRestrictedOperation();
            (nested, pg_sys::IsTransactionBlock())
        };
        if is_standby() {
            let hint = "Run it on the primary. The standby replays what it does there.";
            refuse(Code::ERRCODE_READ_ONLY_SQL_TRANSACTION, "on a standby", hint);
        }
        if nested || RUNNING.get().is_some() {
            let place = "inside a parallel query or a maintenance command";
            refuse(Code::ERRCODE_FEATURE_NOT_SUPPORTED, place, "Run it as a statement of its own.");
        }
        if in_block {
            let hint = "Send it as a statement of its own, outside BEGIN and EXCEPTION blocks. \
                        In a driver, turn autocommit on. In a pg_cron job, write nothing else.";
            refuse(Code::ERRCODE_ACTIVE_SQL_TRANSACTION, "inside a transaction block", hint);
        }
        // A rollback could bring back an index that was not there for us to vacuum.
        if writes().is_some_and(|writes| Some(writes) != OWN_WRITES.get()) {
            let place = "in a transaction that has made changes";
            refuse(Code::ERRCODE_ACTIVE_SQL_TRANSACTION, place, "Commit the changes first.");
        }
        RUNNING.set(Some(Transactions::Callers));
        Permit(())
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        RUNNING.set(None);
        if !std::thread::panicking() {
            OWN_WRITES.set(writes());
        }
    }
}

/// Where the work on each table gets its transaction from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transactions {
    /// All in the caller's.
    Callers,
    /// One each, committed as a procedure commits.
    Procedure,
    /// One each, committed as a top-level utility statement commits.
    Statement,
}

impl Transactions {
    /// Runs `body`, inside which `each` and `each_vacuum` may be called.
    pub fn enter<R>(self, _: &Permit, body: impl FnOnce() -> R) -> R {
        RUNNING.set(Some(self));
        // SAFETY: the caller has checked that it may commit. An abort ends the connection to SPI.
        unsafe {
            match self {
                Self::Callers => return body(),
                Self::Procedure => _ = pg_sys::SPI_connect_ext(pg_sys::SPI_OPT_NONATOMIC as i32),
                Self::Statement if pg_sys::ActiveSnapshotSet() => pg_sys::PopActiveSnapshot(),
                Self::Statement => {}
            }
            self.commit();
            let result = body();
            if self == Self::Procedure {
                pg_sys::SPI_finish();
            }
            result
        }
    }

    /// Commits, and begins a transaction that has no snapshot yet. Not inside `each`.
    pub fn commit(self) {
        // SAFETY: `enter` has prepared for it, and no relation or buffer is held across it.
        unsafe {
            match self {
                Self::Callers => {}
                Self::Procedure => pg_sys::SPI_commit(),
                Self::Statement => {
                    pg_sys::CommitTransactionCommand();
                    pg_sys::StartTransactionCommand();
                }
            }
        }
    }

    /// Runs `body` with a snapshot, and commits if the transaction is ours. Whatever `body`
    /// allocates in the server's memory is freed.
    pub fn each<R: Send>(self, body: impl FnOnce() -> R) -> R {
        // SAFETY: the snapshot is popped below, or by the abort.
        unsafe { pg_sys::PushActiveSnapshot(pg_sys::GetTransactionSnapshot()) };
        let result = in_scratch_memory(body);
        // SAFETY: pushed above.
        unsafe { pg_sys::PopActiveSnapshot() };
        self.commit();
        result
    }

    /// Runs `body`, which may call `each`, and after an error goes on in a new transaction. So a
    /// procedure can record the cancel that ends it. Whatever in `body` runs SQL or a user's code
    /// must be inside `attempt`, or the server refuses the rollback.
    pub fn recover<R>(self, body: impl FnOnce() -> R) -> Result<R, Error> {
        assert_eq!(self, Self::Procedure);
        // SAFETY: the portal's context outlasts the transactions. `enter` has committed, so every
        // active snapshot is one that `each` has pushed.
        unsafe {
            error::catch(body).inspect_err(|_| {
                pg_sys::CurrentMemoryContext = pg_sys::PortalContext;
                while pg_sys::ActiveSnapshotSet() {
                    pg_sys::PopActiveSnapshot();
                }
                pg_sys::SPI_rollback();
            })
        }
    }

    /// As `each`, but a transaction of our own holds back nobody's cleanup. In return its
    /// snapshot protects nothing, so `body` must not read or write rows.
    pub fn each_vacuum<R: Send>(self, body: impl FnOnce() -> R) -> R {
        self.each_flagged(pg_sys::PROC_IN_VACUUM, body)
    }

    /// As `each`, but no concurrent index build waits for our snapshot. So `body` must read no table
    /// but the one that we hold the vacuum's lock on.
    pub fn each_index_build<R: Send>(self, body: impl FnOnce() -> R) -> R {
        self.each_flagged(pg_sys::PROC_IN_SAFE_IC, body)
    }

    fn each_flagged<R: Send>(self, flag: u32, body: impl FnOnce() -> R) -> R {
        /// Its place among the server's named locks, the same in every supported version.
        const PROC_ARRAY_LOCK: usize = 4;
        if self != Self::Callers {
            // SAFETY: both copies of the flags change under the lock that guards them, before
            // there is a snapshot. The commit or the abort clears them.
            unsafe {
                pg_sys::InvalidateCatalogSnapshot();
                let lock = &raw mut (*pg_sys::MainLWLockArray.add(PROC_ARRAY_LOCK)).lock;
                pg_sys::LWLockAcquire(lock, pg_sys::LWLockMode::LW_EXCLUSIVE);
                let me = pg_sys::MyProc;
                (*me).statusFlags |= flag as u8;
                *(*pg_sys::ProcGlobal).statusFlags.add((*me).pgxactoff as usize) =
                    (*me).statusFlags;
                pg_sys::LWLockRelease(lock);
            }
        }
        self.each(body)
    }
}

/// Whether another subtransaction may take an XID. Past 64 of them in one transaction, every
/// snapshot in the cluster has to consult `pg_subtrans`. The caller may need some too.
pub fn may_write_in_subtransaction() -> bool {
    const OUR_SHARE: u8 = 16;
    // SAFETY: only this process changes its own count.
    unsafe { (*pg_sys::MyProc).subxidStatus.count < OUR_SHARE }
}

/// Runs `body` in a subtransaction, which an error aborts. Not for parallel mode.
///
/// On a standby the error is raised: inside a subtransaction, a conflict with recovery would end
/// the connection and not just the statement.
pub fn attempt<R>(body: impl FnOnce() -> R) -> Result<R, Error> {
    if is_standby() { Ok(body()) } else { subtransaction(true, body) }
}

/// For work that no rollback undoes. A standby keeps an exclusive lock until it replays the end of
/// the transaction, or the abort of the subtransaction that took it.
pub fn releasing_standbys<R>(body: impl FnOnce() -> R) -> R {
    let result = subtransaction(false, body).unwrap_or_else(|error| error.raise());
    // SAFETY: the end of this process's last record. Only what is flushed is sent.
    unsafe { pg_sys::XLogFlush(pg_sys::XactLastRecEnd) };
    result
}

fn subtransaction<R>(is_kept: bool, body: impl FnOnce() -> R) -> Result<R, Error> {
    // SAFETY: the subtransaction ends on both paths, and the caller's memory context and
    // resource owner come back.
    unsafe {
        let (memory, owner) = (pg_sys::CurrentMemoryContext, pg_sys::CurrentResourceOwner);
        // The server refuses a subtransaction while a change to `pg_class` is unannounced.
        pg_sys::CommandCounterIncrement();
        pg_sys::BeginInternalSubTransaction(std::ptr::null());
        pg_sys::CurrentMemoryContext = memory;
        let result = error::catch(body);
        pg_sys::CurrentMemoryContext = memory;
        match result {
            Ok(_) if is_kept => pg_sys::ReleaseCurrentSubTransaction(),
            _ => pg_sys::RollbackAndReleaseCurrentSubTransaction(),
        }
        (pg_sys::CurrentMemoryContext, pg_sys::CurrentResourceOwner) = (memory, owner);
        result
    }
}

pub fn is_standby() -> bool {
    // SAFETY: reads shared state.
    unsafe { pg_sys::RecoveryInProgress() }
}
