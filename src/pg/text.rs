//! Moves text between Rust's UTF-8 and the database's encoding.

use pgrx::pg_sys::{self, pg_enc};
use std::ffi::{CStr, CString, c_char};

const UTF8: i32 = pg_enc::PG_UTF8 as i32;

/// In `SQL_ASCII` bytes have no declared meaning, so there is nothing to convert.
fn needs_conversion(bytes: &[u8]) -> bool {
    // SAFETY: reads a setting of this process.
    let encoding = unsafe { pg_sys::GetDatabaseEncoding() };
    !bytes.is_ascii() && encoding != UTF8 && encoding != pg_enc::PG_SQL_ASCII as i32
}

/// # Safety
/// `text` is a C string in the database's encoding.
pub(super) unsafe fn from_server(text: *const c_char) -> String {
    // SAFETY: the caller's promise. The conversion returns a C string.
    unsafe {
        let mut text = CStr::from_ptr(text);
        if needs_conversion(text.to_bytes()) {
            let length = text.count_bytes() as i32;
            text = CStr::from_ptr(pg_sys::pg_server_to_any(text.as_ptr(), length, UTF8));
        }
        text.to_string_lossy().into_owned()
    }
}

pub(super) fn to_server(text: &str) -> CString {
    // What was not valid UTF-8 on its way in may have no place in the database's encoding.
    let text = text.replace(['\0', char::REPLACEMENT_CHARACTER], "?");
    let text = CString::new(text).expect("NULs were replaced");
    if !needs_conversion(text.to_bytes()) {
        return text;
    }
    // SAFETY: converts a C string of the given length, and returns one.
    unsafe {
        CStr::from_ptr(pg_sys::pg_any_to_server(text.as_ptr(), text.count_bytes() as i32, UTF8))
            .to_owned()
    }
}
