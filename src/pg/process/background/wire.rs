//! The segment that a leader shares with one worker, and the text that passes through it.

use crate::pg::Oid;
use crate::pg::process::shared::Handle;
use crate::pg::runtime::error::{Code, Error};
use crate::pg::runtime::memory::in_scratch_memory;
use crate::pg::runtime::{text, transaction};
use pgrx::pg_sys::{self, pg_enc, shm_mq_result};
use serde::Serialize;
use serde::de::DeserializeOwned;
use std::collections::HashMap;
use std::ffi::{CStr, c_void};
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

/// Where a worker connects, and as whom.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Post {
    pub database: Oid,
    /// Who has logged in, and whose rights apply.
    pub login: Oid,
    pub role: Oid,
    /// Of the text in its tasks, and of that in its replies.
    pub task_encoding: i32,
    pub reply_encoding: i32,
    pub is_launchers: bool,
}

#[repr(C)]
pub struct Header<Shared> {
    /// Set when the leader wants the worker to stop, or is gone.
    pub is_recalled: AtomicBool,
    pub post: Post,
    pub commons: Option<Handle>,
    pub shared: Shared,
}

pub fn encode(message: &impl Serialize) -> Vec<u8> {
    let json = serde_json::to_string(message).expect("a message is plain data");
    text::to_server(&json).into_bytes()
}

/// What stands for a character that our encoding lacks, in text for people.
pub const UNKNOWN: &str = "?";
/// The same in a task, where `?` would be a wildcard: ASCII's "substitute", as JSON writes it.
pub const IN_NO_NAME: &str = "\\u001a";

pub fn decode<T: DeserializeOwned>(bytes: &[u8], encoding: i32, substitute: &str) -> T {
    serde_json::from_str(&read(bytes, encoding, substitute))
        .unwrap_or_else(|why| Error::internal(format!("a message is garbled: {why}")).raise())
}

/// Text from a database in `encoding`, with `substitute` for each character that ours lacks.
pub fn read(bytes: &[u8], encoding: i32, substitute: &str) -> String {
    // SAFETY: reads a setting of this process.
    let ours = unsafe { pg_sys::GetDatabaseEncoding() };
    if bytes.is_ascii() || encoding == ours {
        return text::from_bytes(bytes);
    }
    // The server takes bytes of no declared encoding to be in its own.
    let encoding = if encoding == pg_enc::PG_SQL_ASCII as i32 { ours } else { encoding };
    convert(bytes, encoding, ours).unwrap_or_else(|| {
        let (mut text, mut rest, mut known) = (String::new(), bytes, HashMap::new());
        while !rest.is_empty() {
            // SAFETY: in a server's encoding, it reads only the first byte.
            let length = unsafe { pg_sys::pg_encoding_mblen(encoding, rest.as_ptr().cast()) };
            // The bytes of a wide character are never ASCII, so a broken one takes no quote with it.
            let wide = rest.iter().take(length as usize).take_while(|byte| !byte.is_ascii());
            let character;
            (character, rest) = rest.split_at(wide.count().max(1));
            let converted =
                known.entry(character).or_insert_with(|| convert(character, encoding, ours));
            text += converted.as_deref().unwrap_or(substitute);
        }
        text
    })
}

/// By way of UTF-8, since most other pairs of encodings have no conversion.
fn convert(bytes: &[u8], from: i32, ours: i32) -> Option<String> {
    let is_verbatim = from == ours || ours == pg_enc::PG_SQL_ASCII as i32;
    let (utf8, mut source) = (pg_enc::PG_UTF8 as i32, [bytes, &[0]].concat());
    // SAFETY: each step takes a C string with its length and returns one, which is copied at once.
    let convert = || unsafe {
        let (start, length) = (source.as_mut_ptr(), bytes.len() as i32);
        if is_verbatim {
            return text::from_server(pg_sys::pg_any_to_server(start.cast(), length, ours));
        }
        let between = pg_sys::pg_do_encoding_conversion(start, length, from, utf8).cast();
        let length = CStr::from_ptr(between).count_bytes() as i32;
        text::from_server(pg_sys::pg_any_to_server(between, length, utf8))
    };
    match transaction::attempt(|| in_scratch_memory(convert)) {
        Err(error) if error.code == Code::ERRCODE_QUERY_CANCELED => error.raise(),
        converted => converted.ok(),
    }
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
