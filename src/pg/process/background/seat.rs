//! The one place for a launcher in the cluster, and what it shows there.

use crate::pg::Oid;
use crate::pg::process::shared;
use crate::pg::runtime::text;
use pgrx::pg_sys::{self, Datum};
use serde::Serialize;
use std::ffi::c_int;
use std::sync::atomic::{AtomicI32, AtomicI64, AtomicU8, AtomicU32, Ordering::SeqCst};

/// Connections with the library of another release read it too, so no field may move.
#[repr(C)]
pub struct Seat {
    since: AtomicI64,
    unhindered_at: AtomicI64,
    pid: AtomicI32,
    home: AtomicU32,
    /// Counts the changes of the stored arguments.
    calls: AtomicU32,
    pid_to_halt: AtomicI32,
    cost_limit: AtomicU32,
    tables_due: AtomicU32,
    tables_running: AtomicU32,
    /// ASCII, so that it is text in every database, even if it is read while it changes.
    reason: [AtomicU8; 980],
}
const _: () = assert!(size_of::<Seat>() == 1024);

/// The columns of `vacuum_ext.launcher` that change while it runs.
#[derive(Clone, Default, Serialize)]
pub struct Status {
    pub current_cost_limit: u32,
    pub tables_due: u32,
    pub tables_running: u32,
    #[serde(skip)]
    pub reason: Option<String>,
}

#[derive(Clone, Copy)]
pub struct Occupant {
    pub pid: i32,
    /// The database that has its arguments.
    pub home: Oid,
    pub since: i64,
    /// When it was last seen to run with nothing holding it up.
    pub unhindered_at: i64,
}

unsafe extern "C-unwind" fn on_exit(_: c_int, seat: Datum) {
    // SAFETY: shared memory is still mapped.
    unsafe { (*seat.cast_mut_ptr::<Seat>()).leave() }
}

fn own_pid() -> i32 {
    // SAFETY: set when the process starts.
    unsafe { pg_sys::MyProcPid }
}

impl Seat {
    pub fn get() -> &'static Self {
        // SAFETY: numbers, and the size is checked above.
        unsafe { shared::named(c"vacuum_ext launcher") }
    }

    /// False if another process has it.
    pub fn take(&'static self, home: Oid) -> bool {
        // It is negative until the rest is filled in.
        if self.pid.compare_exchange(0, -own_pid(), SeqCst, SeqCst).is_err() {
            return false;
        }
        self.home.store(home.to_u32(), SeqCst);
        self.show(&Status::default());
        self.note_no_hindrance();
        // SAFETY: reads the clock, and the seat outlasts the callback.
        unsafe {
            self.since.store(pg_sys::GetCurrentTimestamp(), SeqCst);
            self.pid.store(own_pid(), SeqCst);
            pg_sys::before_shmem_exit(Some(on_exit), std::ptr::from_ref(self).into());
        }
        true
    }

    pub fn leave(&self) {
        _ = self.pid.compare_exchange(own_pid(), 0, SeqCst, SeqCst);
    }

    pub fn occupant(&self) -> Option<Occupant> {
        let pid = Some(self.pid.load(SeqCst)).filter(|&pid| pid > 0)?;
        let (since, unhindered_at) = (self.since.load(SeqCst), self.unhindered_at.load(SeqCst));
        Some(Occupant { pid, home: self.home.load(SeqCst).into(), since, unhindered_at })
    }

    pub fn note_no_hindrance(&self) {
        // SAFETY: reads the clock.
        self.unhindered_at.store(unsafe { pg_sys::GetCurrentTimestamp() }, SeqCst);
    }

    pub fn calls(&self) -> u32 {
        self.calls.load(SeqCst)
    }

    /// Has the launcher read its arguments again.
    pub fn call(&self) {
        self.calls.fetch_add(1, SeqCst);
        self.wake();
    }

    /// Has it end its runs too.
    pub fn ask_to_halt(&self, pid: i32) {
        self.pid_to_halt.store(pid, SeqCst);
        self.call();
    }

    pub fn is_asked_to_halt(&self) -> bool {
        self.pid_to_halt.load(SeqCst) == self.pid.load(SeqCst)
    }

    pub fn has_halted(&self) {
        self.pid_to_halt.store(0, SeqCst);
    }

    fn wake(&self) {
        let Some(Occupant { pid, .. }) = self.occupant() else { return };
        // SAFETY: the array of processes stays mapped, and any latch may be set at any time.
        unsafe {
            if let Some(process) = pg_sys::BackendPidGetProc(pid).as_mut() {
                pg_sys::SetLatch(&mut process.procLatch);
            }
        }
    }

    pub fn show(&self, status: &Status) {
        self.cost_limit.store(status.current_cost_limit, SeqCst);
        self.tables_due.store(status.tables_due, SeqCst);
        self.tables_running.store(status.tables_running, SeqCst);
        let reason = text::ascii_only(status.reason.as_deref().unwrap_or_default());
        let bytes = reason.bytes().chain([0]);
        self.reason.iter().zip(bytes).for_each(|(to, byte)| to.store(byte, SeqCst));
    }

    pub fn status(&self) -> Status {
        let bytes = self.reason.iter().map(|byte| byte.load(SeqCst)).take_while(|&byte| byte != 0);
        Status {
            current_cost_limit: self.cost_limit.load(SeqCst),
            tables_due: self.tables_due.load(SeqCst),
            tables_running: self.tables_running.load(SeqCst),
            reason: Some(String::from_iter(bytes.map(char::from))).filter(|it| !it.is_empty()),
        }
    }
}
