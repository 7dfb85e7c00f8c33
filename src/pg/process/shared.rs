//! Building blocks for memory that processes share.

use super::pointer_free::PointerFree;
use crate::pg::runtime::error::{self, Code};
use pgrx::PGRXSharedMemory;
use pgrx::pg_sys::{self, ResourceReleasePhase::*};
use pgrx::spinlock::PgSpinLock;
use std::cell::UnsafeCell;
use std::ffi::CStr;
use std::sync::atomic::AtomicU32;

/// A small value behind one of the server's spinlocks. Rust's locks work within one process only.
pub struct SharedCell<T>(PgSpinLock<Plain<T>>);

struct Plain<T>(T);

// SAFETY: what pgrx asks for is what `PointerFree` promises.
unsafe impl<T: PointerFree> PGRXSharedMemory for Plain<T> {}
// SAFETY: a spinlock is a number.
unsafe impl<T: PointerFree> PointerFree for SharedCell<T> {}

impl<T: Default> Default for SharedCell<T> {
    fn default() -> Self {
        Self(PgSpinLock::new(Plain(T::default())))
    }
}

impl<T: Copy + PointerFree> SharedCell<T> {
    /// `change` is short, and neither fails nor calls the server.
    pub fn update<R>(&self, change: impl FnOnce(&mut T) -> R) -> R {
        change(&mut self.0.lock().0)
    }

    pub fn get(&self) -> T {
        self.update(|value| *value)
    }

    pub fn set(&self, new: T) {
        self.update(|value| *value = new);
    }
}

/// Wakes the processes that wait for a change in shared memory.
pub struct Signal(UnsafeCell<pg_sys::ConditionVariable>);

// SAFETY: a condition variable has its own lock.
unsafe impl Sync for Signal {}
// SAFETY: its queue is made of process numbers.
unsafe impl PointerFree for Signal {}

impl Default for Signal {
    fn default() -> Self {
        let mut variable = pg_sys::ConditionVariable::default();
        // SAFETY: it holds no pointer, so it can be moved until somebody waits on it.
        unsafe { pg_sys::ConditionVariableInit(&mut variable) };
        Self(UnsafeCell::new(variable))
    }
}

impl Signal {
    /// A waiter also looks this often, so that the leader keeps its progress and its watch.
    const POLL_MS: std::ffi::c_long = 50;

    pub fn wake_all(&self) {
        // SAFETY: initialised by `default`.
        unsafe { pg_sys::ConditionVariableBroadcast(self.0.get()) }
    }

    /// Serves interrupts meanwhile, a worker's error among them.
    pub fn wait_for<T>(&self, mut ready: impl FnMut() -> Option<T>) -> T {
        loop {
            let result = ready();
            // SAFETY: the first sleep only joins the queue, so no signal is missed. An abort
            // leaves the queue before the memory is unmapped.
            unsafe {
                if let Some(result) = result {
                    pg_sys::ConditionVariableCancelSleep();
                    return result;
                }
                let event = pg_sys::PG_WAIT_EXTENSION;
                pg_sys::ConditionVariableTimedSleep(self.0.get(), Self::POLL_MS, event);
            }
        }
    }
}

/// Names a segment to other processes.
#[derive(Clone, Copy, Debug, Default)]
pub struct Handle(pg_sys::dsm_handle);

// SAFETY: a number.
unsafe impl PointerFree for Handle {}

/// An array of words, in a segment of dynamic shared memory unless the run is serial.
pub enum Words {
    Private(Vec<AtomicU32>),
    Shared(Segment),
}

impl Words {
    /// `None` if the system has no more memory of that kind.
    pub fn allocate(count: usize, shared: bool) -> Option<Words> {
        if shared {
            return Segment::create(count * 4).map(Words::Shared);
        }
        let mut words = Vec::new();
        words.try_reserve_exact(count).ok()?;
        words.resize_with(count, AtomicU32::default);
        Some(Words::Private(words))
    }

    pub fn attach(handle: Handle) -> Words {
        // SAFETY: an unknown handle gives null.
        let segment = unsafe { pg_sys::dsm_attach(handle.0) };
        if segment.is_null() {
            let hint = "The leader has ended. Its own error says why.";
            error::Error::new(Code::ERRCODE_ADMIN_SHUTDOWN, "the dead set is gone", hint).raise();
        }
        Words::Shared(Segment(segment))
    }

    pub fn handle(&self) -> Handle {
        match self {
            Words::Private(_) => Handle::default(),
            // SAFETY: the segment is attached.
            Words::Shared(segment) => Handle(unsafe { pg_sys::dsm_segment_handle(segment.0) }),
        }
    }

    pub fn as_slice(&self) -> &[AtomicU32] {
        match self {
            Words::Private(words) => words,
            // SAFETY: mapped while `self` lives, aligned, and any bytes are valid words.
            Words::Shared(Segment(segment)) => unsafe {
                let count = pg_sys::dsm_segment_map_length(*segment) / 4;
                std::slice::from_raw_parts(pg_sys::dsm_segment_address(*segment).cast(), count)
            },
        }
    }
}

/// A value in a segment that stays mapped until this process exits. `None` if there is no room.
pub(in crate::pg) fn create_for_good<T: PointerFree + Default>() -> Option<(&'static T, Handle)> {
    let segment = std::mem::ManuallyDrop::new(Segment::create(size_of::<T>())?).0;
    // SAFETY: the segment is large enough, starts on a page, and is never detached.
    unsafe {
        pg_sys::dsm_pin_mapping(segment);
        let value = pg_sys::dsm_segment_address(segment).cast::<T>();
        value.write(T::default());
        Some((&*value, Handle(pg_sys::dsm_segment_handle(segment))))
    }
}

/// What `create_for_good` made of the same type. `None` if its maker has exited.
pub(in crate::pg) fn attach_for_good<T: PointerFree>(handle: Handle) -> Option<&'static T> {
    // SAFETY: an unknown handle gives null. The segment is never detached.
    unsafe {
        let segment = pg_sys::dsm_attach(handle.0);
        (!segment.is_null()).then(|| {
            pg_sys::dsm_pin_mapping(segment);
            &*pg_sys::dsm_segment_address(segment).cast()
        })
    }
}

/// A value in the server's spare shared memory, which a crash or a restart clears. This fails for
/// good once the lock table has overflowed into that memory.
///
/// # Safety
/// All zeros are a `T`. Its name and its size are the same in every release.
pub(in crate::pg) unsafe fn named<T: Sync>(name: &CStr) -> &'static T {
    /// `AddinShmemInitLock`, whose place is the same in every supported version.
    const INIT_LOCK: usize = 21;
    let mut exists = false;
    // SAFETY: the memory is aligned and stays mapped. It is cleared once, under the lock.
    unsafe {
        let lock = &raw mut (*pg_sys::MainLWLockArray.add(INIT_LOCK)).lock;
        pg_sys::LWLockAcquire(lock, pg_sys::LWLockMode::LW_EXCLUSIVE);
        let value = pg_sys::ShmemInitStruct(name.as_ptr(), size_of::<T>(), &mut exists);
        if !exists {
            value.write_bytes(0, size_of::<T>());
        }
        pg_sys::LWLockRelease(lock);
        &*value.cast()
    }
}

pub struct Segment(*mut pg_sys::dsm_segment);

impl Segment {
    pub(in crate::pg) fn raw(&self) -> *mut pg_sys::dsm_segment {
        self.0
    }

    /// `None` if the system has no room. `dsm_create` raises an ERROR when `/dev/shm` is full, and
    /// parallel mode allows no subtransaction to catch it in. It can be caught without one: the
    /// routine holds no lock at that point, and leaves only a segment descriptor behind. That
    /// belongs to a resource owner made for this call, which is then released.
    pub(in crate::pg) fn create(bytes: usize) -> Option<Segment> {
        // SAFETY: the owner is ours alone. A segment moves to the outer one before it goes.
        let created = unsafe {
            let outer = pg_sys::CurrentResourceOwner;
            let owner = pg_sys::ResourceOwnerCreate(outer, c"vacuum_ext segment".as_ptr());
            pg_sys::CurrentResourceOwner = owner;
            let flags = pg_sys::DSM_CREATE_NULL_IF_MAXSEGMENTS as i32;
            let created = error::catch(|| pg_sys::dsm_create(bytes, flags));
            pg_sys::CurrentResourceOwner = outer;
            let created = created.map(|segment| (!segment.is_null()).then(|| Segment(segment)));
            if let Ok(Some(Segment(segment))) = &created {
                pg_sys::dsm_pin_mapping(*segment);
                pg_sys::dsm_unpin_mapping(*segment);
            }
            for phase in [
                RESOURCE_RELEASE_BEFORE_LOCKS,
                RESOURCE_RELEASE_LOCKS,
                RESOURCE_RELEASE_AFTER_LOCKS,
            ] {
                pg_sys::ResourceOwnerRelease(owner, phase, false, false);
            }
            pg_sys::ResourceOwnerDelete(owner);
            created
        };
        created.unwrap_or_else(|error| match error.code {
            Code::ERRCODE_DISK_FULL | Code::ERRCODE_OUT_OF_MEMORY => None,
            _ => error.raise(),
        })
    }
}

impl Drop for Segment {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            // SAFETY: attached, and no slice of it outlives `self`.
            unsafe { pg_sys::dsm_detach(self.0) }
        }
    }
}
