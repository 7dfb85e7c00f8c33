//! Preloaded into a test server. Before a write or a truncation it puts the old bytes into the file's
//! journal, and a sync drops the journal in place of going to the disk.
//!
//! No lock is needed. The server never writes one part of a file from two processes at once, and a
//! write that races a sync only counts as having reached the disk, as it might have.
#![allow(unsafe_code, clippy::missing_safety_doc, reason = "these are the C library's functions")]

pub mod journal;

use journal::Entry;
use libc::{c_int, c_uint, c_void, iovec, off_t, size_t, ssize_t, syscall};
use std::fs::{self, File};
use std::io::Write;
use std::mem::ManuallyDrop;
use std::os::fd::FromRawFd;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

fn journal_of(file: &fs::Metadata) -> PathBuf {
    PathBuf::from(std::env::var_os(journal::DIRECTORY).unwrap()).join(journal::name(file))
}

/// Saves `count` bytes from `offset`, or all from there to the end.
fn save(fd: c_int, offset: off_t, count: Option<usize>) {
    let path = format!("/proc/self/fd/{fd}");
    // Shared memory is sized with `ftruncate` too, and no recovery reads a temporary file.
    let is_data = |path: &str| path.contains("/data/") && !path.contains("pgsql_tmp");
    if !fs::read_link(&path).is_ok_and(|path| is_data(&path.to_string_lossy())) {
        return;
    }
    // The server's own descriptor may be for writing only.
    let file = File::open(path).unwrap();
    let (status, offset) = (file.metadata().unwrap(), offset as u64);
    let mut bytes = vec![0; count.unwrap_or(status.len().saturating_sub(offset) as usize)];
    file.read_at(&mut bytes, offset).unwrap();
    let entry = Entry { length: status.len(), offset, bytes: &bytes };
    let journal = File::options().create(true).append(true).open(journal_of(&status));
    journal.and_then(|mut journal| journal.write_all(&entry.encode())).unwrap();
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn pwrite(fd: c_int, from: *const c_void, n: size_t, at: off_t) -> ssize_t {
    save(fd, at, Some(n));
    // SAFETY: the caller's own call.
    unsafe { syscall(libc::SYS_pwrite64, fd, from, n, at) as ssize_t }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn pwritev(fd: c_int, parts: *const iovec, n: c_int, at: off_t) -> ssize_t {
    // SAFETY: the caller has given `n` parts, and this is its own call.
    unsafe {
        let lengths = std::slice::from_raw_parts(parts, n as usize).iter().map(|part| part.iov_len);
        save(fd, at, Some(lengths.sum()));
        syscall(libc::SYS_pwritev, fd, parts, n, at, 0) as ssize_t
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn ftruncate(fd: c_int, length: off_t) -> c_int {
    save(fd, length, None);
    // SAFETY: the caller's own call.
    unsafe { syscall(libc::SYS_ftruncate, fd, length) as c_int }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn fsync(fd: c_int) -> c_int {
    // SAFETY: the descriptor is open, and stays the caller's.
    let file = ManuallyDrop::new(unsafe { File::from_raw_fd(fd) });
    // There is no journal if nothing has been written.
    let _ = fs::remove_file(journal_of(&file.metadata().unwrap()));
    0
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn fdatasync(fd: c_int) -> c_int {
    // SAFETY: as for the caller.
    unsafe { fsync(fd) }
}

/// It promises nothing, and would only cost time.
#[unsafe(no_mangle)]
pub extern "C" fn sync_file_range(_fd: c_int, _at: off_t, _n: off_t, _flags: c_uint) -> c_int {
    0
}
