//! A leader, its workers, and the typed arrays that they share.

use super::pointer_free::PointerFree;
use super::shared::Segment;
use crate::pg::runtime::error::{self, Code, Error};
use crate::pg::runtime::inject;
use crate::pg::runtime::memory::Arena;
use pgrx::pg_sys;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::marker::PhantomData;

const ALIGNMENT: usize = pg_sys::ALIGNOF_BUFFER as usize;

/// Precedes each array, and fills one unit of alignment.
#[repr(C, align(32))]
struct Prefix {
    length: usize,
}
const _: () = assert!(size_of::<Prefix>() == ALIGNMENT);

/// An area holds at most one array of each type. The key covers the build, so that a worker which
/// loaded another file than its leader finds nothing, and misreads nothing.
fn key<T>() -> u64 {
    let mut hasher = DefaultHasher::new();
    (env!("VACUUM_EXT_BUILD"), std::any::type_name::<T>()).hash(&mut hasher);
    // The server keeps the highest keys for itself.
    hasher.finish() >> 1
}

struct Entry<'a> {
    key: u64,
    bytes: usize,
    fill: Box<dyn FnOnce(*mut Prefix) + 'a>,
}

/// What to put into the shared area.
#[derive(Default)]
pub struct Layout<'a>(Vec<Entry<'a>>);

impl<'a> Layout<'a> {
    pub fn add<T: PointerFree>(&mut self, length: usize, mut item: impl FnMut(usize) -> T + 'a) {
        const { assert!(!std::mem::needs_drop::<T>() && align_of::<T>() <= ALIGNMENT) };
        assert!(self.0.iter().all(|entry| entry.key != key::<T>()), "one array of each type");
        let bytes = (ALIGNMENT + length * size_of::<T>()).next_multiple_of(ALIGNMENT);
        // SAFETY: the caller of `fill` allocates `bytes`, aligned.
        let fill = Box::new(move |start: *mut Prefix| unsafe {
            start.write(Prefix { length });
            (0..length).for_each(|at| start.add(1).cast::<T>().add(at).write(item(at)));
        });
        self.0.push(Entry { key: key::<T>(), bytes, fill });
    }

    fn bytes(&self) -> usize {
        self.0.iter().map(|entry| entry.bytes).sum()
    }

    /// Whether shared memory has room for this, and for the server's own part.
    pub fn fits_shared_memory(&self, workers: u32) -> bool {
        const SERVER_PART: usize = 256 * 1024;
        const QUEUE: usize = 16 * 1024;
        Segment::create(self.bytes() + SERVER_PART + workers as usize * QUEUE).is_some()
    }
}

#[derive(Clone, Copy)]
pub struct Area<'a>(*mut pg_sys::shm_toc, PhantomData<&'a ()>);

impl<'a> Area<'a> {
    pub fn get<T: PointerFree>(self) -> &'a [T] {
        // SAFETY: `Layout::add` put an array of this type under this key, or the lookup fails.
        unsafe {
            let start = pg_sys::shm_toc_lookup(self.0, key::<T>(), false).cast::<Prefix>();
            std::slice::from_raw_parts(start.add(1).cast(), (*start).length)
        }
    }
}

/// The query that a worker shows in `pg_stat_activity`, with its NUL.
#[derive(Clone, Copy)]
#[repr(transparent)]
struct QueryByte(std::ffi::c_char);

// SAFETY: a number.
unsafe impl PointerFree for QueryByte {}

/// After an error the abort ends the workers and leaves parallel mode.
pub struct Team {
    /// Null in a serial run, which stays out of parallel mode.
    context: *mut pg_sys::ParallelContext,
    toc: *mut pg_sys::shm_toc,
    /// Holds the area of a serial run.
    _memory: Option<Arena>,
}

impl Team {
    /// Workers inherit the role, the settings and the snapshot that are current now.
    /// `None` if the server has no shared segment for them.
    pub fn new(workers: u32, mut layout: Layout) -> Option<Team> {
        // SAFETY: the string is null or lives as long as the statement.
        let query =
            unsafe { pg_sys::debug_query_string.as_ref().map(|q| std::ffi::CStr::from_ptr(q)) };
        let query = query.filter(|_| workers > 0).unwrap_or(c"").to_bytes_with_nul();
        layout.add(query.len(), |at| QueryByte(query[at] as _));
        let ask = |estimator: &mut pg_sys::shm_toc_estimator| {
            estimator.space_for_chunks += layout.bytes();
            estimator.number_of_keys += layout.0.len();
        };
        // SAFETY: the table of contents is sized for the entries that then fill it.
        unsafe {
            let team = if workers == 0 {
                let mut estimator = pg_sys::shm_toc_estimator::default();
                ask(&mut estimator);
                let bytes = pg_sys::shm_toc_estimate(&mut estimator);
                let (arena, flags) = (Arena::new(), pg_sys::MCXT_ALLOC_HUGE as _);
                let memory = arena.enter(|| pg_sys::palloc_extended(bytes + ALIGNMENT, flags));
                let start = memory.map_addr(|address| address.next_multiple_of(ALIGNMENT));
                let toc = pg_sys::shm_toc_create(0, start, bytes);
                Team { context: std::ptr::null_mut(), toc, _memory: Some(arena) }
            } else {
                pg_sys::EnterParallelMode();
                let (library, main) = (c"$libdir/vacuum_ext", c"vacuum_ext_worker");
                let context =
                    pg_sys::CreateParallelContext(library.as_ptr(), main.as_ptr(), workers as _);
                ask(&mut (*context).estimator);
                if inject::is_on("no_segment") {
                    (*context).nworkers = 0;
                }
                pg_sys::InitializeParallelDSM(context);
                let team = Team { context, toc: (*context).toc, _memory: None };
                // The server has fallen back on private memory, which is not aligned for us.
                if (*context).seg.is_null() {
                    return None;
                }
                team
            };
            for entry in layout.0 {
                let start = pg_sys::shm_toc_allocate(team.toc, entry.bytes);
                assert!(start.cast::<Prefix>().is_aligned());
                (entry.fill)(start.cast());
                pg_sys::shm_toc_insert(team.toc, entry.key, start);
            }
            Some(team)
        }
    }

    pub fn area(&self) -> Area<'_> {
        Area(self.toc, PhantomData)
    }

    /// Returns how many workers got a slot. Any of them may start late.
    pub fn launch(&self) -> u32 {
        if self.context.is_null() {
            return 0;
        }
        // SAFETY: the context is initialised.
        unsafe {
            pg_sys::LaunchParallelWorkers(self.context);
            (*self.context).nworkers_launched as u32
        }
    }

    /// Waits until every worker has returned. Raises the error of one that failed.
    pub fn join(&self) {
        if !self.context.is_null() {
            // SAFETY: the context is initialised.
            unsafe { pg_sys::WaitForParallelWorkersToFinish(self.context) }
        }
    }
}

impl Drop for Team {
    fn drop(&mut self) {
        if !self.context.is_null() && !std::thread::panicking() {
            // SAFETY: no area outlives the team. This waits for the processes to exit.
            unsafe {
                pg_sys::DestroyParallelContext(self.context);
                pg_sys::ExitParallelMode();
            }
        }
    }
}

/// Exports `$body: fn(Area, usize)` as the workers' main function. It gets a number from 1.
macro_rules! worker_main {
    ($body:path) => {
        #[allow(unsafe_code)]
        #[unsafe(no_mangle)]
        unsafe extern "C-unwind" fn vacuum_ext_worker(
            _: *mut pgrx::pg_sys::dsm_segment,
            toc: *mut pgrx::pg_sys::shm_toc,
        ) {
            // SAFETY: the server calls this in a parallel worker, and the frame owns nothing.
            unsafe { $crate::pg::process::parallel::dispatch(toc, $body) }
        }
    };
}

pub(crate) use worker_main;

/// # Safety
/// For `worker_main!` only.
pub unsafe fn dispatch(toc: *mut pg_sys::shm_toc, body: fn(Area, usize)) {
    // SAFETY: the segment stays mapped until the process exits, and with it the query's text.
    unsafe {
        error::entry(|| {
            // The leader expects no worker, so the run goes on.
            if pg_sys::shm_toc_lookup(toc, key::<QueryByte>(), true).is_null() {
                return Error::new(
                    Code::ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE,
                    "a worker does not take part: it loaded another build of vacuum_ext than its leader",
                    "The library has been replaced since this connection loaded it. Connect again.",
                )
                .warn();
            }
            let area = Area(toc, PhantomData);
            pg_sys::debug_query_string = area.get::<QueryByte>().as_ptr().cast();
            let running = pg_sys::BackendState::STATE_RUNNING;
            pg_sys::pgstat_report_activity(running, pg_sys::debug_query_string);
            body(area, pg_sys::ParallelWorkerNumber as usize + 1);
        });
    }
}
