//! The leader's end: it starts a worker, gives it tasks, hears from it, and ends it.

pub use super::wire::Post;
use super::wire::{self, Header, Received};
use crate::pg::Oid;
use crate::pg::process::pointer_free::PointerFree;
use crate::pg::process::proc_array;
use crate::pg::process::shared::Segment;
use crate::pg::process::throttle::{Awaiting, commons, nap};
use crate::pg::runtime::error::{Code, Error};
use crate::pg::runtime::ffi;
use crate::pg::runtime::memory::{in_process_memory, in_scratch_memory};
use pgrx::pg_sys::{self, BgwHandleStatus, Datum, LockTagType, shm_mq_result};
use serde::Serialize;
use serde::de::DeserializeOwned;
use std::collections::VecDeque;
use std::ffi::{CStr, c_char};
use std::mem::ManuallyDrop;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

pub enum Heard<Reply> {
    Reply(Reply),
    /// With the server's level: a warning, a notice or information.
    Notice(u32, Error),
    /// The process has exited, and its slot is free. This is the error that ended it.
    Exit(Option<Error>),
}

/// If it is dropped, or the leader exits, the worker cancels its task and exits too.
pub struct Worker {
    segment: ManuallyDrop<Segment>,
    is_recalled: *const AtomicBool,
    handle: *mut pg_sys::BackgroundWorkerHandle,
    inbox: *mut pg_sys::shm_mq_handle,
    /// Null once the worker has been dismissed.
    outbox: *mut pg_sys::shm_mq_handle,
    /// What the queue has had no room for. A part of the first may be in it.
    unsent: VecDeque<Vec<u8>>,
    encoding: i32,
    has_connected: bool,
    last_error: Option<Error>,
}

fn fill(field: &mut [c_char], text: &CStr) {
    field.iter_mut().zip(text.to_bytes()).for_each(|(to, &byte)| *to = byte as c_char);
}

unsafe extern "C-unwind" fn on_detach(_: *mut pg_sys::dsm_segment, flag: Datum) {
    // SAFETY: the flag is in the segment, which is still mapped.
    unsafe { (*flag.cast_mut_ptr::<AtomicBool>()).store(true, SeqCst) }
}

pub(super) fn request(name: &CStr, function: &CStr) -> pg_sys::BackgroundWorker {
    let mut request = pg_sys::BackgroundWorker {
        bgw_flags: (pg_sys::BGWORKER_SHMEM_ACCESS | pg_sys::BGWORKER_BACKEND_DATABASE_CONNECTION)
            as _,
        bgw_start_time: pg_sys::BgWorkerStartTime::BgWorkerStart_RecoveryFinished,
        bgw_restart_time: pg_sys::BGW_NEVER_RESTART,
        ..Default::default()
    };
    fill(&mut request.bgw_name, name);
    fill(&mut request.bgw_type, name);
    fill(&mut request.bgw_library_name, c"$libdir/vacuum_ext");
    fill(&mut request.bgw_function_name, function);
    request
}

impl Post {
    /// With the rights that this process has now.
    pub fn for_caller(database: Oid, reply_encoding: i32) -> Self {
        // SAFETY: variables of this process.
        let (login, role, task_encoding) = unsafe {
            (pg_sys::GetAuthenticatedUserId(), pg_sys::GetUserId(), pg_sys::GetDatabaseEncoding())
        };
        Self { database, login, role, task_encoding, reply_encoding, is_launchers: false }
    }

    /// With no `identity`, as the server itself. The launcher passes text on without converting it.
    pub fn for_launcher(database: Oid, identity: Option<(Oid, Oid)>, task_encoding: i32) -> Self {
        let (login, role) =
            identity.unwrap_or((Oid::INVALID, pg_sys::BOOTSTRAP_SUPERUSERID.into()));
        let reply_encoding = pg_sys::pg_enc::PG_SQL_ASCII as i32;
        Self { database, login, role, task_encoding, reply_encoding, is_launchers: true }
    }
}

impl Worker {
    /// `None` if no slot or no segment is free.
    pub fn start<Shared: PointerFree + Copy>(post: Post, shared: Shared) -> Option<Self> {
        const { assert!(align_of::<Shared>() <= 16) };
        commons::share();
        let segment = Segment::create(wire::HEADER + size_of::<Header<Shared>>())?;
        let mut request = match post.is_launchers {
            true => request(c"vacuum_ext worker", c"vacuum_ext_errands"),
            false => request(c"vacuum_ext job", c"vacuum_ext_job"),
        };
        fill(&mut request.bgw_extra, super::worker::BUILD);
        // SAFETY: the segment has room for both queues and the header, all aligned, and is filled
        // before the worker can start. What is allocated here lasts until `drop` frees it.
        in_process_memory(|| unsafe {
            let (raw, mut handle) = (segment.raw(), std::ptr::null_mut());
            let start = pg_sys::dsm_segment_address(raw);
            let [inbox, outbox] = [wire::TO_LEADER, wire::TO_WORKER]
                .map(|at| pg_sys::shm_mq_create(start.byte_add(at), wire::QUEUE_BYTES));
            pg_sys::shm_mq_set_receiver(inbox, pg_sys::MyProc);
            pg_sys::shm_mq_set_sender(outbox, pg_sys::MyProc);
            let header = start.byte_add(wire::HEADER).cast::<Header<Shared>>();
            header.write(Header {
                is_recalled: AtomicBool::new(false),
                post,
                commons: commons::handle(),
                shared,
            });
            request.bgw_main_arg = pg_sys::dsm_segment_handle(raw).into();
            request.bgw_notify_pid = pg_sys::MyProcPid;
            if !pg_sys::RegisterDynamicBackgroundWorker(&mut request, &mut handle) {
                return None;
            }
            let is_recalled = &raw const (*header).is_recalled;
            pg_sys::dsm_pin_mapping(raw);
            pg_sys::on_dsm_detach(raw, Some(on_detach), is_recalled.into());
            Some(Self {
                segment: ManuallyDrop::new(segment),
                is_recalled,
                handle,
                inbox: pg_sys::shm_mq_attach(inbox, raw, handle),
                outbox: pg_sys::shm_mq_attach(outbox, raw, handle),
                unsent: VecDeque::new(),
                encoding: post.reply_encoding,
                has_connected: false,
                last_error: None,
            })
        })
    }

    /// It does not wait: `hear` sends what is left, and says if the worker has gone.
    pub fn send(&mut self, task: &impl Serialize) {
        assert!(!self.outbox.is_null(), "the worker has been dismissed");
        self.unsent.push_back(wire::encode(task));
        self.flush();
    }

    fn flush(&mut self) {
        while let Some(bytes) = self.unsent.front() {
            // SAFETY: the queue is attached while anything is unsent, with this process as its
            // sender. A message that did not fit is offered again unchanged.
            let result = unsafe {
                pg_sys::shm_mq_send(self.outbox, bytes.len(), bytes.as_ptr().cast(), true, true)
            };
            if result == shm_mq_result::SHM_MQ_WOULD_BLOCK {
                return;
            }
            self.unsent.pop_front();
        }
    }

    /// There will be no more tasks.
    pub fn dismiss(&mut self) {
        self.unsent.clear();
        if !self.outbox.is_null() {
            // SAFETY: attached, and not used again.
            unsafe { pg_sys::shm_mq_detach(std::mem::take(&mut self.outbox)) };
        }
    }

    pub fn is_dismissed(&self) -> bool {
        self.outbox.is_null()
    }

    /// Cancels its task too, at the next tick of its timer.
    pub fn recall(&mut self) {
        // SAFETY: the flag is in the segment, which is mapped while `self` lives.
        unsafe { (*self.is_recalled).store(true, SeqCst) };
        self.dismiss();
    }

    /// Ends it at once, so that it writes no history.
    pub fn terminate(&mut self) {
        // SAFETY: the handle lives as long as `self`.
        unsafe { pg_sys::TerminateBackgroundWorker(self.handle) };
    }

    pub fn waits_for_a_relation(&self) -> bool {
        let mut pid = 0;
        // SAFETY: the handle lives as long as `self`, and the array of processes stays mapped.
        let process = unsafe {
            pg_sys::GetBackgroundWorkerPid(self.handle, &mut pid);
            proc_array::entries()
                .find(|&it| pid > 0 && (&raw const (*it).pid).read_volatile() == pid)
        };
        let lock = process.and_then(proc_array::awaited_lock);
        lock.is_some_and(|tag| u32::from(tag.locktag_type) == LockTagType::LOCKTAG_RELATION)
    }

    pub fn has_connected(&self) -> bool {
        self.has_connected
    }

    /// It does not wait.
    pub fn hear<Reply: DeserializeOwned>(&mut self) -> Option<Heard<Reply>> {
        self.flush();
        loop {
            // SAFETY: the queue is attached, with this process as its receiver.
            let message = match unsafe { wire::receive(self.inbox, false) } {
                Received::Message(message) => message,
                Received::Closed if self.has_exited() => {
                    return Some(Heard::Exit(self.last_error.take()));
                }
                Received::Closed | Received::NothingYet => return None,
            };
            match message.split_first() {
                Some((&wire::CONNECTED, _)) => self.has_connected = true,
                Some((&wire::REPLY, json)) => {
                    return Some(Heard::Reply(wire::decode(json, self.encoding, wire::UNKNOWN)));
                }
                Some((&wire::ERROR, fields)) => self.last_error = Some(self.parse(fields).1),
                Some((&wire::NOTICE, fields)) => {
                    let (level, notice) = self.parse(fields);
                    if level >= pg_sys::INFO {
                        return Some(Heard::Notice(level, notice));
                    }
                }
                _ => {}
            }
        }
    }

    fn has_exited(&self) -> bool {
        let mut pid = 0;
        // SAFETY: the handle lives as long as `self`.
        let status = unsafe { pg_sys::GetBackgroundWorkerPid(self.handle, &mut pid) };
        status == BgwHandleStatus::BGWH_STOPPED
    }

    fn parse(&self, fields: &[u8]) -> (u32, Error) {
        let mut fields = [fields, &[0]].concat();
        // SAFETY: the server reads the bytes that it is told of, and returns C strings or nulls.
        let (level, code, texts) = in_scratch_memory(|| unsafe {
            let (data, len) = (fields.as_mut_ptr().cast(), fields.len() as i32 - 1);
            let mut message = pg_sys::StringInfoData { data, len, maxlen: len + 1, cursor: 0 };
            let mut report = pg_sys::ErrorData::default();
            ffi::guarded(|| ffi::pq_parse_errornotice(&mut message, &mut report));
            let copy = |text: *mut c_char| text.as_ref().map(|t| CStr::from_ptr(t).to_owned());
            (
                report.elevel,
                report.sqlerrcode,
                [report.message, report.detail, report.hint].map(copy),
            )
        });
        let [message, detail, hint] = texts
            .map(|text| text.map(|text| wire::read(text.as_bytes(), self.encoding, wire::UNKNOWN)));
        let error = Error::without_hint(Code::from(code), message.unwrap_or_default());
        (level as u32, Error { detail, hint, ..error })
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        // SAFETY: the segment is mapped, and nothing of it is used afterwards. While an error
        // unwinds, the flag alone ends the worker.
        unsafe {
            (*self.is_recalled).store(true, SeqCst);
            if !std::thread::panicking() {
                pg_sys::TerminateBackgroundWorker(self.handle);
                self.dismiss();
                pg_sys::shm_mq_detach(self.inbox);
                ManuallyDrop::drop(&mut self.segment);
                pg_sys::pfree(self.handle.cast());
            }
        }
    }
}

/// Sleeps until a worker has something to say, or for `most`. It holds back nobody's cleanup.
pub fn wait(most: Duration) {
    // SAFETY: no catalog scan is open.
    unsafe { pg_sys::InvalidateCatalogSnapshot() };
    nap(most, Awaiting::Neighbour);
}
