//! The launcher's own process. It connects to no database, since any connection keeps
//! `DROP DATABASE` and the copy of a template waiting. So it can read only the shared catalogs.

use super::leader::request;
use super::worker::on_terminate;
use crate::pg::runtime::memory::in_scratch_memory;
use crate::pg::runtime::{error, settings, text};
use crate::pg::{Oid, catalog};
use pgrx::pg_sys::{self, Datum};
use std::ffi::c_int;

const RESTART_SECONDS: c_int = 5;

/// Exports `$body: fn(Option<Oid>)` as the launcher's main function. It gets the database that has
/// its arguments, unless the preloaded library has started it. If it returns, it stays away.
/// After an error the postmaster starts it again, with the library that is on disk.
macro_rules! launcher_main {
    ($body:path) => {
        #[allow(unsafe_code)]
        #[unsafe(no_mangle)]
        unsafe extern "C-unwind" fn vacuum_ext_launcher_main(home: pgrx::pg_sys::Datum) {
            // SAFETY: the server calls this in a background worker, and the frame owns nothing.
            unsafe { $crate::pg::process::background::launcher::dispatch(home, $body) }
        }
    };
}
pub(crate) use launcher_main;

fn entry(home: Oid) -> pg_sys::BackgroundWorker {
    let entry = request(c"vacuum_ext launcher", c"vacuum_ext_launcher_main");
    pg_sys::BackgroundWorker {
        bgw_restart_time: RESTART_SECONDS,
        bgw_main_arg: home.into(),
        ..entry
    }
}

/// False if no slot is free.
pub fn register(home: Oid) -> bool {
    // SAFETY: the server copies the entry.
    unsafe {
        !pg_sys::IsBinaryUpgrade
            && pg_sys::RegisterDynamicBackgroundWorker(&mut entry(home), std::ptr::null_mut())
    }
}

/// Call it while the library is loaded. The launcher then starts whenever recovery has ended.
pub fn register_if_preloaded() {
    // SAFETY: variables of this process, and the server copies the entry.
    unsafe {
        let is_preloaded = pg_sys::process_shared_preload_libraries_in_progress;
        if is_preloaded && !pg_sys::IsBinaryUpgrade && settings::launcher_database().is_some() {
            pg_sys::RegisterBackgroundWorker(&mut entry(Oid::INVALID));
        }
    }
}

unsafe extern "C" {
    #[link_name = "SignalHandlerForConfigReload"]
    fn on_reload(signal: c_int);
}

/// # Safety
/// For `launcher_main!` only.
pub unsafe fn dispatch(home: Datum, body: fn(Option<Oid>)) {
    // SAFETY: the start of a background worker, in the server's order.
    unsafe {
        error::entry(|| {
            libc::signal(libc::SIGTERM, on_terminate as *const () as usize);
            libc::signal(libc::SIGHUP, on_reload as *const () as usize);
            // A cancel has nothing to end here.
            libc::signal(libc::SIGINT, libc::SIG_IGN);
            pg_sys::BackgroundWorkerUnblockSignals();
            pg_sys::BackgroundWorkerInitializeConnectionByOid(Oid::INVALID, Oid::INVALID, 0);
            settings::fix_for_worker();
            settings::fix_as_for_autovacuum();
            body(Some(Oid::from(home.value() as u32)).filter(|&home| home != Oid::INVALID));
        });
    }
}

/// Whatever `body` allocates in the server's memory is freed.
pub fn in_transaction<R: Send>(body: impl FnOnce() -> R) -> R {
    // SAFETY: the launcher is in no other. An error ends its process.
    unsafe {
        pg_sys::SetCurrentStatementStartTimestamp();
        pg_sys::StartTransactionCommand();
        let result = in_scratch_memory(body);
        pg_sys::CommitTransactionCommand();
        result
    }
}

/// Reads the configuration again if the server has been told to, and says whether it did.
pub fn follow_reload() -> bool {
    // SAFETY: a flag that the signal handler sets.
    unsafe {
        let is_pending = (&raw mut pg_sys::ConfigReloadPending).replace(0) != 0;
        if is_pending {
            pg_sys::ProcessConfigFile(pg_sys::GucContext::PGC_SIGHUP);
        }
        is_pending
    }
}

/// Any change to a database's row changes this too.
#[derive(Clone, PartialEq)]
pub struct Listed {
    pub oid: Oid,
    pub name: String,
    pub encoding: i32,
    version: u32,
}

pub fn databases() -> Vec<Listed> {
    let mut found = Vec::new();
    // SAFETY: that is the catalog's row.
    catalog::scan(pg_sys::DatabaseRelationId, None, |row| unsafe {
        let form: &pg_sys::FormData_pg_database = &*pg_sys::heap_tuple_get_struct(row);
        let version = (*(*row).t_data).t_choice.t_heap.t_xmin.into();
        let name = text::from_server(form.datname.data.as_ptr());
        found.push(Listed { oid: form.oid, name, encoding: form.encoding, version });
    });
    found
}
