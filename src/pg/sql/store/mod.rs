//! The extension's own rows, a short log for every relation.
//!
//! They are read and written as the server does its catalogs, without SQL. So no search path,
//! trigger or isolation level has a say: under `SERIALIZABLE`, two runs that used SQL would make
//! each other's commit fail. Only `change` waits for another transaction.

mod insert;
pub mod log;

use crate::pg::Oid;
use crate::pg::catalog::extension::{self, NAME};
use crate::pg::catalog::{self, security};
use crate::pg::process::lock::{Lock, Wait};
use crate::pg::process::lock_tag;
use crate::pg::runtime::error::{Code, Error};
use crate::pg::runtime::{inject, settings, text, transaction};
use crate::pg::storage::relation::{Relation, Unavailable};
use log::Log;
use model::layout::xid::{Horizon, Xid};
use model::policy::memory::{File, WideHorizon};
use model::policy::past::LONGEST_WAIT_MICROS;
use pgrx::pg_sys::{self, Datum};
use serde::Serialize;
use std::ffi::CStr;
use std::os::unix::fs::MetadataExt;

const HISTORY: &CStr = c"history_rows";
const STATE: &CStr = c"state_rows";
const JOBS: &CStr = c"job_rows";
const RUN_ID: &CStr = c"run_id";

/// The logs, open for writing.
pub struct Store {
    pub history: Log,
    pub state: Log,
    run_id: Relation,
    extension: Extension,
}

impl Store {
    /// `Ok(None)` in a database that has no store of our layout. A cancel is raised, and any other
    /// error is returned. Needs a snapshot that protects rows: not one of `each_vacuum`.
    pub fn read_state<R>(body: impl FnOnce(&Log) -> R) -> Result<Option<R>, Error> {
        Self::read(STATE, body)
    }

    pub fn read_history<R>(body: impl FnOnce(&Log) -> R) -> Result<Option<R>, Error> {
        Self::read(HISTORY, body)
    }

    fn read<R>(name: &CStr, body: impl FnOnce(&Log) -> R) -> Result<Option<R>, Error> {
        let Some(extension) = Extension::find() else { return Ok(None) };
        unless_cancelled(|| Ok(Some(body(&extension.log(name, Lock::Inspect)?))))
    }

    /// As `read_state`. Like `ANALYZE`, it writes in a read-only transaction too.
    pub fn write<R>(body: impl FnOnce(&Store) -> R) -> Result<Option<R>, Error> {
        let Some(extension) = Extension::find() else { return Ok(None) };
        let run = || {
            // The lock that an index takes is the one for changing rows.
            let store = Store {
                run_id: extension.open(RUN_ID, Lock::Index)?,
                history: extension.log(HISTORY, Lock::Index)?,
                state: extension.log(STATE, Lock::Index)?,
                extension,
            };
            [&store.history, &store.state].iter().for_each(|log| log.table.keep_lock());
            // SAFETY: a variable of this process. After an error the abort restores it.
            let was_read_only = unsafe { (&raw mut pg_sys::XactReadOnly).replace(false) };
            let result = security::as_role(store.run_id.form().relowner, || body(&store));
            // SAFETY: as above.
            unsafe { pg_sys::XactReadOnly = was_read_only };
            Ok(Some(result))
        };
        // By then the transaction has its XID, so only the disk or a user's index can fail it.
        if transaction::may_write_in_subtransaction() { unless_cancelled(run) } else { run() }
    }

    /// The log of jobs, which is kept by role.
    pub fn jobs(&self) -> Log {
        let log =
            self.extension.log(JOBS, Lock::Index).unwrap_or_else(|flaw| Error::from(flaw).raise());
        log.table.keep_lock();
        log
    }

    /// The last and the next, which is `least` at least. Not by `nextval`, which would change what
    /// `lastval` tells the caller.
    pub fn next_run_id(&self, least: i64) -> (i64, i64) {
        let (sequence, tag) =
            (Datum::from(self.run_id.oid()), lock_tag::claim_on(&self.run_id.class));
        let mode = pg_sys::ExclusiveLock as pg_sys::LOCKMODE;
        // SAFETY: each function gets the types that it takes. Nothing waits under the lock.
        unsafe {
            pg_sys::LockAcquire(&tag, mode, false, false);
            let last =
                pgrx::direct_function_call(pg_sys::pg_sequence_last_value, &[Some(sequence)]);
            let next = least.max(last.unwrap_or(0) + 1);
            pgrx::direct_function_call::<i64>(
                pg_sys::setval_oid,
                &[Some(sequence), Some(next.into())],
            );
            pg_sys::LockRelease(&tag, mode, false);
            (last.unwrap_or(0), next)
        }
    }
}

/// Empties every log, but for one entry of the state. It deletes rows under the lock that runs take,
/// so they go on recording.
pub fn reset(spared: log::Key) {
    change("vacuum_ext.reset_history()", |store| {
        store.history.empty(None);
        store.state.empty(Some(spared));
        store.jobs().empty(None);
    });
}

/// For a `command` that is about the store itself, and so fails if that cannot be written.
pub fn change<R>(command: &str, body: impl FnOnce(&Store) -> R) -> R {
    // SAFETY: a variable of this process.
    if unsafe { pg_sys::XactReadOnly } {
        let message = format!("cannot execute {command} in a read-only transaction");
        let hint = "Run it on the primary, in a transaction that may write.";
        Error::new(Code::ERRCODE_READ_ONLY_SQL_TRANSACTION, message, hint).raise();
    }
    Store::write(body)
        .and_then(|done| done.ok_or_else(|| Flaw::of(HISTORY, Trouble::Altered).into()))
        .unwrap_or_else(|e| e.raise())
}

fn unless_cancelled<R>(body: impl FnOnce() -> Result<R, Error>) -> Result<R, Error> {
    match transaction::attempt(body) {
        Err(error) if error.code == Code::ERRCODE_QUERY_CANCELED => error.raise(),
        result => result?,
    }
}

#[derive(Clone, Copy)]
struct Extension {
    oid: Oid,
    schema: Oid,
}

impl Extension {
    /// `None` also in parallel mode, which allows no subtransaction, and while older SQL has a
    /// store of another layout.
    fn find() -> Option<Self> {
        // SAFETY: reads this process's state.
        let this = Self::installed().filter(|_| !unsafe { pg_sys::IsInParallelMode() })?;
        // SAFETY: catalog lookups by C strings.
        let has_our_layout = unsafe {
            let history = pg_sys::get_relname_relid(HISTORY.as_ptr(), this.schema);
            pg_sys::get_attnum(history, log::DATABASE.as_ptr()) > 0
        };
        (has_our_layout || extension::older_version().is_none()).then_some(this)
    }

    fn installed() -> Option<Self> {
        let found = |oid: Oid| Some(oid).filter(|&oid| oid != pg_sys::InvalidOid);
        // SAFETY: catalog lookups by a C string. The schema's is the cheaper, so it comes first.
        unsafe {
            let schema = found(pg_sys::get_namespace_oid(NAME.as_ptr(), true))?;
            Some(Self { oid: found(pg_sys::get_extension_oid(NAME.as_ptr(), true))?, schema })
        }
    }

    /// Anybody may create a schema of this name, so its relations need not be the extension's.
    fn member(self, name: &CStr) -> Option<Oid> {
        // SAFETY: catalog lookups by a C string and by value.
        unsafe {
            let oid = pg_sys::get_relname_relid(name.as_ptr(), self.schema);
            let extension = pg_sys::getExtensionOfObject(pg_sys::RelationRelationId, oid);
            (extension == self.oid).then_some(oid)
        }
    }

    fn open(self, name: &CStr, lock: Lock) -> Result<Relation, Flaw> {
        match self.member(name).map(|oid| Relation::open(oid, lock, Wait::No)) {
            Some(Ok(relation)) => Ok(relation),
            Some(Err(Unavailable::Locked)) => Err(Flaw::of(name, Trouble::Locked)),
            Some(Err(Unavailable::Dropped)) | None => Err(Flaw::of(name, Trouble::Altered)),
        }
    }

    /// A log that is not populated is written like any other: its `REFRESH` selects from itself.
    fn log(self, name: &CStr, lock: Lock) -> Result<Log, Flaw> {
        let table = self.open(name, lock)?;
        let columns = log::columns(&table).ok_or(Flaw::of(name, Trouble::Altered))?;
        let indexes = indexes_of(&table, lock).ok_or(Flaw::of(name, Trouble::Locked))?;
        Log::new(table, columns, indexes).ok_or(Flaw::of(name, Trouble::Keyless))
    }
}

/// All that the executor or the planner would lock. `None` if that would wait.
fn indexes_of(table: &Relation, lock: Lock) -> Option<Vec<Relation>> {
    // SAFETY: the table is open.
    let oids = unsafe { catalog::index_oids(table.raw()) };
    let opened = oids.into_iter().map(|oid| Relation::open(oid, lock, Wait::No));
    opened.filter(|index| !matches!(index, Err(Unavailable::Dropped))).map(Result::ok).collect()
}

/// What is wrong with one of the store's relations.
#[derive(Serialize)]
pub struct Flaw {
    relation: String,
    trouble: Trouble,
}

#[derive(Serialize)]
#[serde(rename_all = "snake_case")]
enum Trouble {
    Locked,
    Altered,
    Keyless,
    /// SQL cannot read it.
    Unpopulated,
}

impl Flaw {
    fn of(relation: &CStr, trouble: Trouble) -> Self {
        Self { relation: relation.to_string_lossy().into_owned(), trouble }
    }
}

impl From<Flaw> for Error {
    fn from(Flaw { relation, .. }: Flaw) -> Self {
        Error::new(
            Code::ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
            format!("vacuum_ext.{relation} is locked, or has been altered or dropped"),
            "The check recording of vacuum_ext.health() says which, and has the remedy.",
        )
    }
}

/// Opens the store as a run would, so it waits for no lock, and it keeps none.
pub fn flaws() -> Vec<Flaw> {
    let Some(extension) = Extension::installed() else {
        return vec![Flaw::of(HISTORY, Trouble::Altered)];
    };
    if Extension::find().is_none() {
        return Vec::new();
    }
    let of_log = |name| match extension.log(name, Lock::Index) {
        Ok(log) => (!log.table.form().relispopulated).then(|| Flaw::of(name, Trouble::Unpopulated)),
        Err(flaw) => Some(flaw),
    };
    let of_logs = [HISTORY, JOBS, STATE].into_iter().filter_map(of_log);
    of_logs.chain(extension.open(RUN_ID, Lock::Index).err()).collect()
}

/// Whether `job_history` can be read, and without a wait. It then can until the transaction ends.
pub fn jobs_are_readable() -> bool {
    let open = || {
        let extension = Extension::installed()?;
        let [view, rows] =
            [c"job_history", JOBS].map(|name| extension.open(name, Lock::Inspect).ok());
        let rows = rows.filter(|rows| rows.form().relispopulated)?;
        Some((indexes_of(&rows, Lock::Inspect)?, [view?, rows]))
    };
    let Some((indexes, relations)) = open() else { return false };
    indexes.iter().chain(&relations).for_each(Relation::keep_lock);
    true
}

/// Lets the current transaction commit without waiting for the disk or for a standby.
pub fn commit_lazily() {
    settings::set(c"synchronous_commit", c"off", pg_sys::GucAction::GUC_ACTION_LOCAL);
}

/// Makes the current transaction's commit wait for the disk, and not for a standby.
pub fn commit_locally() {
    settings::set(c"synchronous_commit", c"local", pg_sys::GucAction::GUC_ACTION_LOCAL);
}

/// Now, as a `timestamptz` column takes it: in microseconds.
pub fn clock() -> i64 {
    // SAFETY: reads the clock.
    let now = unsafe { pg_sys::GetCurrentTimestamp() };
    now + i64::from(inject::is_on("week_later")) * LONGEST_WAIT_MICROS
}

/// When the files of this database were made, or copied to this server.
pub fn origin() -> i64 {
    // SAFETY: a C string that is set when the process connects.
    let folder = unsafe { text::from_server(pg_sys::DatabasePath) };
    let file = std::fs::metadata(format!("{folder}/PG_VERSION"));
    file.map_or_else(|_| clock(), |file| file.mtime() * 1_000_000 + file.mtime_nsec() / 1000)
}

/// Differs after `pg_upgrade`, and after a restore from a dump.
pub fn file(filenode: u32) -> File {
    // SAFETY: reads the control file's copy in shared memory.
    File { cluster: unsafe { pg_sys::GetSystemIdentifier() }, filenode }
}

pub fn widen_horizon(horizon: Horizon) -> WideHorizon {
    WideHorizon { xid: widen(horizon.xid), mxid: horizon.mxid.0 }
}

/// An XID that is in use or past, with its epoch.
pub fn widen(xid: Xid) -> u64 {
    // SAFETY: reads the shared counter under its lock.
    let next = unsafe { pg_sys::ReadNextFullTransactionId() }.value;
    next.saturating_sub((next as u32).wrapping_sub(xid.0).into())
}
