//! Carries the server's text in Rust's strings, and back, without loss.
//!
//! Nothing is converted, since not every byte of every encoding has a place in Unicode. Unless the
//! database is in UTF-8, each byte travels as the character of its own number. Our own words are
//! ASCII, which all server encodings share.

use pgrx::pg_sys::{self, pg_enc};
use std::ffi::{CStr, CString, c_char};

/// How much of a user's text a message repeats, in bytes.
const EXCERPT: usize = 80;

fn is_utf8() -> bool {
    // SAFETY: reads a setting of this process.
    unsafe { pg_sys::GetDatabaseEncoding() == pg_enc::PG_UTF8 as i32 }
}

pub(in crate::pg) fn from_bytes(bytes: &[u8]) -> String {
    match bytes.is_ascii() || is_utf8() {
        true => String::from_utf8_lossy(bytes).into_owned(),
        false => bytes.iter().copied().map(char::from).collect(),
    }
}

/// # Safety
/// `text` is a C string in the database's encoding.
pub(in crate::pg) unsafe fn from_server(text: *const c_char) -> String {
    // SAFETY: the caller's promise.
    from_bytes(unsafe { CStr::from_ptr(text) }.to_bytes())
}

/// For the text of an error that pgrx has caught, which it reads as UTF-8 whatever it is.
pub(in crate::pg) fn from_pgrx(text: &str) -> String {
    match text.contains(char::REPLACEMENT_CHARACTER) {
        true => ascii_only(text),
        false => from_bytes(text.as_bytes()),
    }
}

pub(in crate::pg) fn ascii_only(text: &str) -> String {
    text.replace(|character: char| !character.is_ascii(), "?")
}

pub(in crate::pg) fn to_server(text: &str) -> CString {
    let bytes = match text.is_ascii() || is_utf8() {
        true => text.as_bytes().to_vec(),
        false => text.chars().map(|character| u8::try_from(character).unwrap_or(b'?')).collect(),
    };
    CString::new(bytes).expect("the server's text has no NUL")
}

/// The start of a user's text, for a message.
pub(in crate::pg) fn excerpt(bytes: &[u8]) -> String {
    if bytes.len() <= EXCERPT {
        return from_bytes(bytes);
    }
    // SAFETY: reads no further than the length that it is given.
    let end =
        unsafe { pg_sys::pg_mbcliplen(bytes.as_ptr().cast(), bytes.len() as _, EXCERPT as _) };
    from_bytes(&bytes[..end as usize]) + "..."
}

/// As `excerpt`, for text that has been read already.
pub fn shorten(text: &str) -> String {
    excerpt(to_server(text).as_bytes())
}

/// A word with an underscore is a name, and keeps its case.
pub fn sentence(clause: &str) -> String {
    let mut sentence = format!("{clause}.");
    if !clause.split(' ').next().is_some_and(|word| word.contains('_')) {
        sentence.get_mut(..1).map(str::make_ascii_uppercase);
    }
    sentence
}
