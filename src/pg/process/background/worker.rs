//! The worker's end: it connects as its leader's role, and leaves when it is in anybody's way.
//!
//! `DROP DATABASE` and the copy of a template wait only five seconds for other connections, and
//! signal none but autovacuum. So the worker holds a lock on its database, for which they queue
//! first, and a timer looks for them in that queue.

use super::wire::{self, Header, Post, Received};
use crate::pg::process::pointer_free::PointerFree;
use crate::pg::process::throttle::commons;
use crate::pg::process::{lock_tag, proc_array};
use crate::pg::runtime::error::{self, Code, Error};
use crate::pg::runtime::{ffi, inject, settings, text};
use pgrx::pg_sys::{self, Datum, GucAction};
use serde::Serialize;
use serde::de::DeserializeOwned;
use std::ffi::{CStr, c_int};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32, Ordering::SeqCst};

pub(super) const BUILD: &CStr =
    match CStr::from_bytes_with_nul(concat!(env!("VACUUM_EXT_BUILD"), "\0").as_bytes()) {
        Ok(build) => build,
        Err(_) => panic!("the name of a build has no NUL"),
    };
const PERIOD_MS: i32 = 200;
/// A cancel lets the worker write its history. After this many more ticks it is terminated.
const TICKS_OF_GRACE: u32 = 10;
/// The weakest that conflicts with a copy, a move, a rename and a drop.
const DATABASE_LOCK: pg_sys::LOCKMODE = pg_sys::RowExclusiveLock as _;

static IS_RECALLED: AtomicPtr<AtomicBool> = AtomicPtr::new(std::ptr::null_mut());
static IS_IN_THE_WAY: AtomicBool = AtomicBool::new(false);
static TICKS_SINCE_CANCEL: AtomicU32 = AtomicU32::new(0);

/// Exports `$body: fn(&Link, Shared)` as `$symbol`, a main function of `leader::Worker`.
macro_rules! job_main {
    ($symbol:ident, $body:path) => {
        #[allow(unsafe_code)]
        #[unsafe(no_mangle)]
        unsafe extern "C-unwind" fn $symbol(segment: pgrx::pg_sys::Datum) {
            // SAFETY: the server calls this in a background worker, and the frame owns nothing.
            unsafe { $crate::pg::process::background::worker::dispatch(segment, $body) }
        }
    };
}
pub(crate) use job_main;

pub struct Link {
    inbox: *mut pg_sys::shm_mq_handle,
    leaders_encoding: i32,
}

impl Link {
    /// Waits for the next task. `None` once there will be no more.
    pub fn next<Task: DeserializeOwned>(&self) -> Option<Task> {
        // SAFETY: no catalog scan is open. The queue is attached, and ours to receive from.
        let received = unsafe {
            pg_sys::InvalidateCatalogSnapshot();
            wire::receive(self.inbox, true)
        };
        let Received::Message(json) = received else { return None };
        Some(wire::decode(&json, self.leaders_encoding, wire::IN_NO_NAME))
    }

    pub fn reply(&self, reply: &impl Serialize) {
        send(wire::REPLY, &wire::encode(reply));
    }

    /// What `pg_stat_activity` shows of this process and of its own workers.
    pub fn show_query(&self, query: &str) {
        // SAFETY: the string is never freed.
        unsafe {
            pg_sys::debug_query_string = text::to_server(query).into_raw();
            let running = pg_sys::BackendState::STATE_RUNNING;
            pg_sys::pgstat_report_activity(running, pg_sys::debug_query_string);
        }
    }
}

fn send(kind: u8, bytes: &[u8]) {
    let mut message = pg_sys::StringInfoData::default();
    // SAFETY: the server's way to its client, which is the queue. A cancel halfway through would
    // garble that, so it waits.
    unsafe {
        pg_sys::QueryCancelHoldoffCount += 1;
        pg_sys::pq_beginmessage(&mut message, kind as _);
        pg_sys::pq_sendbytes(&mut message, bytes.as_ptr().cast(), bytes.len() as _);
        pg_sys::pq_endmessage(&mut message);
        pg_sys::QueryCancelHoldoffCount -= 1;
    }
}

/// Whether this process is a worker that was cancelled because somebody wants its database.
pub fn is_in_the_way() -> bool {
    IS_IN_THE_WAY.load(SeqCst)
}

/// What a worker says when it leaves for that reason.
pub fn gave_way() -> Error {
    let message = "another process wants the database to itself";
    Error::new(Code::ERRCODE_OBJECT_IN_USE, message, "The next job goes on.")
}

/// What a worker says when the library on disk is no longer its leader's.
pub fn other_build() -> Error {
    Error::new(
        Code::ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
        "a worker loaded another build of vacuum_ext than its leader",
        "The library has been replaced since this connection loaded it. Connect again.",
    )
}

/// Takes no lock, as a signal handler may not.
fn database_is_wanted() -> bool {
    // SAFETY: set when the process connects.
    let ours = lock_tag::database(unsafe { pg_sys::MyDatabaseId });
    let key = |t: pg_sys::LOCKTAG| (t.locktag_type, t.locktag_field2, t.locktag_field3);
    proc_array::entries().any(|process| {
        // SAFETY: the array of processes stays mapped, and the field is one aligned word.
        let mode = unsafe { (&raw const (*process).waitLockMode).read_volatile() };
        proc_array::awaited_lock(process).map(key) == Some(key(ours))
            && mode >= pg_sys::ShareLock as pg_sys::LOCKMODE
    })
}

unsafe extern "C-unwind" fn on_timer() {
    // SAFETY: the pointer is cleared before the segment goes.
    let is_recalled = unsafe { IS_RECALLED.load(SeqCst).as_ref() }.is_some_and(|f| f.load(SeqCst));
    if database_is_wanted() {
        IS_IN_THE_WAY.store(true, SeqCst);
    }
    if is_recalled || is_in_the_way() {
        let signal = match TICKS_SINCE_CANCEL.fetch_add(1, SeqCst) {
            0 => libc::SIGINT,
            TICKS_OF_GRACE => libc::SIGTERM,
            _ => return,
        };
        // SAFETY: the server's handlers of both only set flags.
        unsafe { libc::raise(signal) };
    }
}

unsafe extern "C-unwind" fn on_detach(_: *mut pg_sys::dsm_segment, _: Datum) {
    IS_RECALLED.store(std::ptr::null_mut(), SeqCst);
}

unsafe extern "C" {
    /// A backend's way to terminate, which waits for a safe place. A worker's default does not.
    #[link_name = "die"]
    pub(super) fn on_terminate(signal: c_int);
}

/// # Safety
/// For `job_main!` only.
pub unsafe fn dispatch<Shared: PointerFree + Copy>(segment: Datum, body: fn(&Link, Shared)) {
    // SAFETY: the leader has laid the segment out as `wire` says, and it stays mapped until the
    // process exits. The header is read only once the builds are known to be the same.
    unsafe {
        error::entry(|| {
            libc::signal(libc::SIGTERM, on_terminate as *const () as usize);
            pg_sys::BackgroundWorkerUnblockSignals();
            let segment = pg_sys::dsm_attach(segment.value() as _);
            if segment.is_null() {
                return;
            }
            let start = pg_sys::dsm_segment_address(segment);
            let outbox = start.byte_add(wire::TO_LEADER).cast();
            pg_sys::shm_mq_set_sender(outbox, pg_sys::MyProc);
            let outbox = pg_sys::shm_mq_attach(outbox, segment, std::ptr::null_mut());
            ffi::guarded(|| ffi::pq_redirect_to_shm_mq(segment, outbox));
            let leaders_build = CStr::from_ptr((*pg_sys::MyBgworkerEntry).bgw_extra.as_ptr());
            if leaders_build != BUILD || inject::is_on("other_build") {
                other_build().raise();
            }
            let inbox = start.byte_add(wire::TO_WORKER).cast();
            pg_sys::shm_mq_set_receiver(inbox, pg_sys::MyProc);
            let inbox = pg_sys::shm_mq_attach(inbox, segment, std::ptr::null_mut());
            let header = &*start.byte_add(wire::HEADER).cast::<Header<Shared>>();
            IS_RECALLED.store((&raw const header.is_recalled).cast_mut(), SeqCst);
            pg_sys::on_dsm_detach(segment, Some(on_detach), Datum::from(0));
            commons::join(header.commons);

            connect(header.post);
            send(wire::CONNECTED, &[]);
            body(&Link { inbox, leaders_encoding: header.post.task_encoding }, header.shared);
            pg_sys::CommitTransactionCommand();
            // The server's exit releases the lock on the database only if it has to abort.
            pg_sys::LockReleaseAll(pg_sys::DEFAULT_LOCKMETHOD as _, true);
        });
    }
}

/// A rollback lets go of the lock, so a worker that goes on after one must call this. In any other
/// process it does nothing.
pub fn lock_database() {
    let (for_session, no_wait) = (true, true);
    // SAFETY: locks by value, the database that the process has connected to.
    let is_refused = !IS_RECALLED.load(SeqCst).is_null()
        && unsafe {
            let tag = lock_tag::database(pg_sys::MyDatabaseId);
            pg_sys::LockAcquire(&tag, DATABASE_LOCK, for_session, no_wait)
                == pg_sys::LockAcquireResult::LOCKACQUIRE_NOT_AVAIL
        };
    if is_refused {
        gave_way().raise();
    }
}

/// Leaves a transaction open, as a procedure has when it is called.
fn connect(post: Post) {
    // SAFETY: the start of a background worker, in the server's order. The handler is safe in a signal.
    unsafe {
        // The role itself may be one that cannot log in.
        pg_sys::BackgroundWorkerInitializeConnectionByOid(post.database, post.login, 0);
        settings::fix_for_worker();
        if post.is_launchers {
            settings::fix_as_for_autovacuum();
        }
        // A procedure's connection to SPI lives in its portal's memory.
        pg_sys::PortalContext = pg_sys::TopMemoryContext;
        pg_sys::SetCurrentStatementStartTimestamp();
        pg_sys::StartTransactionCommand();
        lock_database();
        let timer =
            ffi::guarded(|| ffi::RegisterTimeout(ffi::TimeoutId::USER_TIMEOUT, Some(on_timer)));
        let first = pg_sys::GetCurrentTimestamp() + i64::from(PERIOD_MS) * 1000;
        ffi::guarded(|| ffi::enable_timeout_every(timer, first, PERIOD_MS));

        // The database's owner can give both settings a default.
        let encoding = CStr::from_ptr(pg_sys::GetDatabaseEncodingName());
        settings::set(c"client_encoding", encoding, GucAction::GUC_ACTION_SET);
        let role = CStr::from_ptr(pg_sys::GetUserNameFromId(post.role, false));
        settings::set(c"role", role, GucAction::GUC_ACTION_SET);
        assert_eq!(pg_sys::GetUserId(), post.role, "a worker has its leader's rights");
    }
}

/// Whether a worker could connect without waiting for a copy, a move or a drop.
pub fn database_is_free(database: pg_sys::Oid) -> bool {
    let tag = lock_tag::database(database);
    // SAFETY: locks by value, and unlocks only what it got.
    unsafe {
        pg_sys::LockAcquire(&tag, DATABASE_LOCK, false, true)
            != pg_sys::LockAcquireResult::LOCKACQUIRE_NOT_AVAIL
            && pg_sys::LockRelease(&tag, DATABASE_LOCK, false)
    }
}
