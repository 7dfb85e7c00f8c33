//! Buffers, with a type for each lock level: a page cannot be touched without its lock.

use super::compat;
use super::error::Error;
use super::relation::Relation;
use crate::model::Block;
use crate::model::page::{Bytes, Malformed, PAGE_SIZE, Page};
use pgrx::pg_sys::{self, ForkNumber, ReadBufferMode};
use std::cell::Cell;
use std::marker::PhantomData;

/// The buffers that a process reuses, so that it does not evict the application's pages.
pub struct Ring(Cell<pg_sys::BufferAccessStrategy>);

impl Ring {
    /// 0 is no ring. It lives in the current memory context.
    pub fn new(kilobytes: u32) -> Self {
        Self(Cell::new(if kilobytes == 0 { std::ptr::null_mut() } else { compat::ring(kilobytes) }))
    }

    /// From now on, use all of shared buffers.
    pub fn abandon(&self) {
        self.0.set(std::ptr::null_mut());
    }

    pub(super) fn raw(&self) -> pg_sys::BufferAccessStrategy {
        self.0.get()
    }
}

pub struct Pinned {
    buffer: pg_sys::Buffer,
    block: Block,
}

pub struct Shared;
pub struct Exclusive;
/// Exclusive, and nobody else had a pin: tuples may move.
pub struct Cleanup;

pub trait Writable {}
impl Writable for Exclusive {}
impl Writable for Cleanup {}

impl Pinned {
    pub fn read(relation: &Relation, block: Block, ring: &Ring) -> Self {
        assert_ne!(block, pg_sys::InvalidBlockNumber, "that would extend the relation");
        let (fork, mode) = (ForkNumber::MAIN_FORKNUM, ReadBufferMode::RBM_NORMAL);
        // SAFETY: the relation is open. A block past its end is an ERROR.
        let buffer =
            unsafe { pg_sys::ReadBufferExtended(relation.raw(), fork, block, mode, ring.raw()) };
        Self { buffer, block }
    }

    /// Releases the page so that the ring will not reuse its buffer: a ring passes over a buffer
    /// that has been asked for outside it.
    pub fn release_for_later(self, relation: &Relation) {
        let (block, state) = (self.block, state(self.buffer));
        drop(self);
        let uses = state.map(|state| state & pg_sys::BUF_USAGECOUNT_MASK);
        if uses.is_some_and(|uses| uses <= pg_sys::BUF_USAGECOUNT_ONE) {
            drop(Self::read(relation, block, &Ring::new(0)));
        }
    }

    /// # Safety
    /// The caller hands over its pin on `buffer`, which holds `block`.
    pub(super) unsafe fn from_raw(buffer: pg_sys::Buffer, block: Block) -> Self {
        Self { buffer, block }
    }

    pub fn block(&self) -> Block {
        self.block
    }

    pub(super) fn address(&self) -> *mut Bytes {
        // SAFETY: a pinned buffer's number is valid; negative ones are local buffers.
        unsafe {
            match usize::try_from(self.buffer - 1) {
                Ok(index) => pg_sys::BufferBlocks.add(index * PAGE_SIZE).cast(),
                Err(_) => (*pg_sys::LocalBufferBlockPointers.add(!self.buffer as usize)).cast(),
            }
        }
    }

    fn lock<Mode>(&mut self, mode: u32) -> Locked<'_, Mode> {
        // SAFETY: pinned, and `&mut self` shows that we hold no lock on it.
        unsafe { pg_sys::LockBuffer(self.buffer, mode as _) };
        Locked(self, PhantomData)
    }

    pub fn share(&mut self) -> Locked<'_, Shared> {
        self.lock(pg_sys::BUFFER_LOCK_SHARE)
    }

    pub fn exclusive(&mut self) -> Locked<'_, Exclusive> {
        self.lock(pg_sys::BUFFER_LOCK_EXCLUSIVE)
    }

    pub fn try_cleanup(&mut self) -> Option<Locked<'_, Cleanup>> {
        // SAFETY: as in `lock`.
        let locked = unsafe { pg_sys::ConditionalLockBufferForCleanup(self.buffer) };
        locked.then(|| Locked(self, PhantomData))
    }

    /// Waits for every other pin to go. Only one process may wait on a buffer.
    pub fn cleanup(&mut self) -> Locked<'_, Cleanup> {
        // SAFETY: as in `lock`.
        unsafe { pg_sys::LockBufferForCleanup(self.buffer) };
        Locked(self, PhantomData)
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            // SAFETY: our pin, and no lock outlives it.
            unsafe { pg_sys::ReleaseBuffer(self.buffer) }
        }
    }
}

pub struct Locked<'p, Mode>(&'p mut Pinned, PhantomData<Mode>);

impl<Mode> Locked<'_, Mode> {
    pub fn block(&self) -> Block {
        self.0.block
    }

    pub fn page(&self) -> Page<'_> {
        // SAFETY: the lock keeps the page still. Under a share lock others may set hint bits,
        // and either value of a hint bit is true.
        Page(unsafe { &*self.0.address() })
    }

    pub(super) fn buffer(&self) -> pg_sys::Buffer {
        self.0.buffer
    }

    pub(super) fn raw_page(&self) -> pg_sys::Page {
        self.0.address().cast()
    }

    /// The room for a new tuple on a heap page.
    pub fn free_space(&self) -> usize {
        // SAFETY: only reads the locked page.
        unsafe { pg_sys::PageGetHeapFreeSpace(self.raw_page()) }
    }

    pub fn malformed(&self, relation: &Relation, Malformed(why): Malformed) -> ! {
        Error::corrupt(format!("block {} of {} is corrupt: {why}", self.block(), relation.name()))
            .raise()
    }
}

impl<Mode: Writable> Locked<'_, Mode> {
    pub(super) fn bytes_mut(&mut self) -> &mut Bytes {
        // SAFETY: the lock is exclusive.
        unsafe { &mut *self.0.address() }
    }

    pub(super) fn header_mut(&mut self) -> &mut pg_sys::PageHeaderData {
        // SAFETY: the lock is exclusive, and buffers are aligned.
        unsafe { &mut *self.0.address().cast() }
    }

    /// Whether the page will be written anyway. Our lock keeps it from being cleaned meanwhile.
    pub fn is_dirty(&self) -> bool {
        // Hints on a temporary table cost no WAL, and nobody else will set them.
        state(self.buffer()).is_none_or(|state| state & pg_sys::BM_DIRTY != 0)
    }

    /// For a change that may be lost. With checksums on, it can log a page image.
    pub fn dirty_for_hints(&mut self) {
        // SAFETY: pinned and locked, and the page has the standard layout.
        unsafe { pg_sys::MarkBufferDirtyHint(self.buffer(), true) }
    }

    /// Call it in a critical section, and log the change before that ends.
    pub(super) fn dirty(&mut self) {
        // SAFETY: pinned and locked exclusively.
        unsafe { pg_sys::MarkBufferDirty(self.buffer()) }
    }
}

impl<Mode> Drop for Locked<'_, Mode> {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            // SAFETY: we hold the lock.
            unsafe { pg_sys::LockBuffer(self.0.buffer, pg_sys::BUFFER_LOCK_UNLOCK as _) }
        }
    }
}

/// A shared buffer's flags and counts. `None` for a temporary table's buffer.
fn state(buffer: pg_sys::Buffer) -> Option<u32> {
    let index = usize::try_from(buffer - 1).ok()?;
    // SAFETY: a shared buffer has a descriptor, whose state is an atomic word.
    let state = unsafe {
        let word = &raw mut (*pg_sys::BufferDescriptors.add(index)).bufferdesc.state.value;
        std::sync::atomic::AtomicU32::from_ptr(word)
    };
    Some(state.load(std::sync::atomic::Ordering::Relaxed))
}
