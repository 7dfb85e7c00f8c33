//! The segment that a leader shares with one worker, and the text that passes through it.

use crate::pg::Oid;
use crate::pg::process::shared::Handle;
use crate::pg::runtime::error::{Code, Error};
use crate::pg::runtime::{text, transaction};
use pgrx::pg_sys::{self, shm_mq_result};
use serde::Serialize;
use serde::de::DeserializeOwned;
use std::ffi::c_void;
use std::sync::atomic::AtomicBool;

pub const QUEUE_BYTES: usize = 64 * 1024;
/// The queue to the leader comes first in every build, so that a worker can say that it is of another.
pub const TO_LEADER: usize = 0;
pub const TO_WORKER: usize = QUEUE_BYTES;
pub const HEADER: usize = 2 * QUEUE_BYTES;

/// The first byte of a worker's message. The server's own errors and notices have theirs.
pub const CONNECTED: u8 = b'Z';
pub const REPLY: u8 = b'd';
pub const ERROR: u8 = b'E';
pub const NOTICE: u8 = b'N';

#[repr(C)]
pub struct Header<Shared> {
    /// Set when the leader wants the worker to stop, or is gone.
    pub is_recalled: AtomicBool,
    pub database: Oid,
    /// Who has logged in, and whose rights the leader has now.
    pub login: Oid,
    pub role: Oid,
    pub leaders_encoding: i32,
    pub commons: Option<Handle>,
    pub shared: Shared,
}

pub fn encode(message: &impl Serialize) -> Vec<u8> {
    let json = serde_json::to_string(message).expect("a message is plain data");
    text::to_server(&json).into_bytes()
}

pub fn decode<T: DeserializeOwned>(bytes: &[u8], encoding: i32) -> T {
    serde_json::from_str(&read(bytes, encoding))
        .unwrap_or_else(|why| Error::internal(format!("a message is garbled: {why}")).raise())
}

/// Text from a database in `encoding`. If ours lacks one of its characters, only ASCII is kept.
pub fn read(bytes: &[u8], encoding: i32) -> String {
    // SAFETY: reads a setting of this process.
    if bytes.is_ascii() || encoding == unsafe { pg_sys::GetDatabaseEncoding() } {
        return text::from_bytes(bytes);
    }
    let source = [bytes, &[0]].concat();
    // SAFETY: converts a C string of the given length, and the result is copied at once.
    let convert = || unsafe {
        text::from_server(pg_sys::pg_any_to_server(
            source.as_ptr().cast(),
            bytes.len() as _,
            encoding,
        ))
    };
    transaction::attempt(convert).unwrap_or_else(|error| match error.code {
        Code::ERRCODE_QUERY_CANCELED => error.raise(),
        _ => text::ascii_only(&String::from_utf8_lossy(bytes)),
    })
}

pub enum Received {
    Message(Vec<u8>),
    NothingYet,
    Closed,
}

/// # Safety
/// `queue` is attached, with this process as its receiver.
pub unsafe fn receive(queue: *mut pg_sys::shm_mq_handle, waits: bool) -> Received {
    let (mut length, mut data) = (0, std::ptr::null_mut::<c_void>());
    // SAFETY: the caller's promise. The bytes are valid until the next call.
    unsafe {
        match pg_sys::shm_mq_receive(queue, &mut length, &mut data, !waits) {
            shm_mq_result::SHM_MQ_SUCCESS => {
                Received::Message(std::slice::from_raw_parts(data.cast(), length).to_vec())
            }
            shm_mq_result::SHM_MQ_WOULD_BLOCK => Received::NothingYet,
            _ => Received::Closed,
        }
    }
}
