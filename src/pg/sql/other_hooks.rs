//! The utility hooks that come after ours, and so miss a statement that we take.

use once_cell::sync::OnceCell;
use pgrx::pg_sys;
use std::ffi::{CStr, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

/// Its hook only keeps statistics. Any other may audit the statement, as pgaudit's does, or widen
/// it, as TimescaleDB's does.
const OBSERVER: &str = "pg_stat_statements";
/// It insists on being loaded first, and what concerns it is passed on to it anyway.
const CITUS: &str = "citus";

/// A library in the chain from `next` on that we may not hide a `VACUUM` from.
pub(super) fn must_see_vacuum(next: pg_sys::ProcessUtility_hook_type) -> Option<&'static str> {
    // What is behind our hook never changes.
    static FOUND: OnceCell<Option<String>> = OnceCell::new();
    let next = next? as *const libc::c_void;
    FOUND.get_or_init(|| search(next)).as_deref()
}

fn search(next: *const libc::c_void) -> Option<String> {
    let loaded = loaded_libraries();
    let Some(at) = library_of(next).and_then(|path| loaded.iter().position(|its| *its == path))
    else {
        return Some("another library".into());
    };
    // Each hook keeps the next to itself, so all that was loaded before the observer is a suspect.
    let chain = loaded[..=at].iter().rev().take_while(|path| name(path) != CITUS);
    let mut suspects = chain.filter(|path| name(path) != OBSERVER);
    suspects.find(|path| **path == loaded[at] || may_have_hook(path)).map(|path| name(path))
}

fn name(library: &Path) -> String {
    library.file_stem().unwrap_or_default().to_string_lossy().into_owned()
}

/// A library cannot set the server's variable without importing it by name.
fn may_have_hook(library: &Path) -> bool {
    const SYMBOL: &[u8] = b"ProcessUtility_hook";
    let imports = |code: Vec<u8>| code.windows(SYMBOL.len()).any(|bytes| bytes == SYMBOL);
    std::fs::read(library).map_or(true, imports)
}

fn library_of(function: *const libc::c_void) -> Option<PathBuf> {
    // SAFETY: zeros are a valid answer, and the call replaces them or leaves them.
    unsafe {
        let mut found: libc::Dl_info = std::mem::zeroed();
        libc::dladdr(function, &mut found);
        found
            .dli_fname
            .as_ref()
            .map(|path| OsStr::from_bytes(CStr::from_ptr(path).to_bytes()).into())
    }
}

/// In the order of loading.
fn loaded_libraries() -> Vec<PathBuf> {
    // SAFETY: the server writes C strings into a buffer of the size that it has asked for.
    let list = unsafe {
        let mut list = vec![0u8; pg_sys::EstimateLibraryStateSpace()];
        pg_sys::SerializeLibraryState(list.len(), list.as_mut_ptr().cast());
        list
    };
    let paths = list.split(|&byte| byte == 0).filter(|path| !path.is_empty());
    paths.map(|path| OsStr::from_bytes(path).into()).collect()
}
