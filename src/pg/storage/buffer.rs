//! Buffers, with a type for each lock level: a page cannot be touched without its lock.

use super::relation::Relation;
use crate::pg::compat;
use crate::pg::runtime::error::Error;
use crate::pg::runtime::memory::in_process_memory;
use model::Block;
use model::layout::page::{Bytes, Malformed, PAGE_SIZE, Page};
use pgrx::pg_sys::{self, ForkNumber, ReadBufferMode};
use std::cell::Cell;
use std::marker::PhantomData;

/// The buffers that a process reuses, so that it does not evict the application's pages.
pub struct Ring {
    strategy: pg_sys::BufferAccessStrategy,
    is_abandoned: Cell<bool>,
}

impl Ring {
    /// 0 is no ring.
    pub fn new(kilobytes: u32) -> Self {
        let strategy = match kilobytes {
            0 => std::ptr::null_mut(),
            _ => in_process_memory(|| compat::ring(kilobytes)),
        };
        Self { strategy, is_abandoned: Cell::new(false) }
    }

    /// From now on, use all of shared buffers.
    pub fn abandon(&self) {
        self.is_abandoned.set(true);
    }

    pub(in crate::pg) fn raw(&self) -> pg_sys::BufferAccessStrategy {
        if self.is_abandoned.get() { std::ptr::null_mut() } else { self.strategy }
    }
}

impl Drop for Ring {
    fn drop(&mut self) {
        // SAFETY: ours or null. It holds no pin, and no abort looks at it.
        unsafe { pg_sys::FreeAccessStrategy(self.strategy) }
    }
}

pub struct ReadOnly;
pub struct ReadWrite;

/// A relation whose pages can be pinned.
///
/// # Safety
/// `Access` is `ReadWrite` only if the table is locked for a vacuum.
pub unsafe trait Source {
    type Access;
    fn relation(&self) -> &Relation;
}

/// Only a `ReadWrite` pin can be locked for writing.
pub struct Pinned<Access = ReadOnly> {
    buffer: pg_sys::Buffer,
    block: Block,
    access: PhantomData<Access>,
}

pub struct Shared;
pub struct Exclusive;
/// Exclusive, and nobody else had a pin: tuples may move.
pub struct Cleanup;

pub trait Writable {}
impl Writable for Exclusive {}
impl Writable for Cleanup {}

impl Pinned<ReadOnly> {
    /// # Safety
    /// The caller hands over its pin on `buffer`, which holds `block`.
    pub(in crate::pg) unsafe fn from_raw(buffer: pg_sys::Buffer, block: Block) -> Self {
        // SAFETY: the caller's promise.
        unsafe { Self::adopt(buffer, block) }
    }
}

impl<Access> Pinned<Access> {
    pub fn read(source: &impl Source<Access = Access>, block: Block, ring: &Ring) -> Self {
        assert_ne!(block, pg_sys::InvalidBlockNumber, "that would extend the relation");
        let (fork, mode) = (ForkNumber::MAIN_FORKNUM, ReadBufferMode::RBM_NORMAL);
        // SAFETY: the relation is open. A block past its end is an ERROR.
        unsafe {
            let relation = source.relation().raw();
            Self::adopt(pg_sys::ReadBufferExtended(relation, fork, block, mode, ring.raw()), block)
        }
    }

    /// Releases the page so that the ring will not reuse its buffer: a ring passes over a buffer
    /// that has been asked for outside it.
    pub fn release_for_later(self, source: &impl Source<Access = Access>) {
        let (block, state) = (self.block, state(self.buffer));
        drop(self);
        let uses = state.map(|state| state & pg_sys::BUF_USAGECOUNT_MASK);
        if uses.is_some_and(|uses| uses <= pg_sys::BUF_USAGECOUNT_ONE) {
            drop(Self::read(source, block, &Ring::new(0)));
        }
    }

    /// # Safety
    /// As `from_raw`, and the buffer is from a source with this access.
    pub(super) unsafe fn adopt(buffer: pg_sys::Buffer, block: Block) -> Self {
        Self { buffer, block, access: PhantomData }
    }

    pub fn block(&self) -> Block {
        self.block
    }

    pub(in crate::pg) fn address(&self) -> *mut Bytes {
        address(self.buffer)
    }

    /// Without a lock, it may be torn if somebody is changing the page.
    pub(in crate::pg) fn lsn(&self) -> u64 {
        lsn(self.buffer)
    }

    fn locked<Mode>(&mut self) -> Locked<'_, Mode> {
        Locked { buffer: self.buffer, block: self.block, pin: PhantomData }
    }

    fn lock<Mode>(&mut self, mode: u32) -> Locked<'_, Mode> {
        // SAFETY: pinned, and `&mut self` shows that we hold no lock on it.
        unsafe { pg_sys::LockBuffer(self.buffer, mode as _) };
        self.locked()
    }

    pub fn share(&mut self) -> Locked<'_, Shared> {
        self.lock(pg_sys::BUFFER_LOCK_SHARE)
    }
}

impl Pinned<ReadWrite> {
    pub fn exclusive(&mut self) -> Locked<'_, Exclusive> {
        self.lock(pg_sys::BUFFER_LOCK_EXCLUSIVE)
    }

    pub fn try_cleanup(&mut self) -> Option<Locked<'_, Cleanup>> {
        // SAFETY: as in `lock`.
        let locked = unsafe { pg_sys::ConditionalLockBufferForCleanup(self.buffer) };
        locked.then(|| self.locked())
    }

    /// Waits for every other pin to go. Only one process may wait on a buffer.
    pub fn cleanup(&mut self) -> Locked<'_, Cleanup> {
        // SAFETY: as in `lock`.
        unsafe { pg_sys::LockBufferForCleanup(self.buffer) };
        self.locked()
    }
}

impl<Access> Drop for Pinned<Access> {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            // SAFETY: our pin, and no lock outlives it.
            unsafe { pg_sys::ReleaseBuffer(self.buffer) }
        }
    }
}

pub struct Locked<'p, Mode> {
    buffer: pg_sys::Buffer,
    block: Block,
    pin: PhantomData<&'p mut Mode>,
}

impl<Mode> Locked<'_, Mode> {
    pub fn block(&self) -> Block {
        self.block
    }

    pub fn page(&self) -> Page<'_> {
        // SAFETY: the lock keeps the page still. Under a share lock others may set hint bits,
        // and either value of a hint bit is true.
        Page(unsafe { &*address(self.buffer) })
    }

    pub(in crate::pg) fn buffer(&self) -> pg_sys::Buffer {
        self.buffer
    }

    pub(in crate::pg) fn raw_page(&self) -> pg_sys::Page {
        address(self.buffer).cast()
    }

    /// Whether it has been logged since the last checkpoint began, and so has had its image.
    pub fn is_fresh(&self) -> bool {
        // SAFETY: reads shared state.
        lsn(self.buffer) > unsafe { pg_sys::GetRedoRecPtr() }
    }

    /// Whether the page will be written anyway. An exclusive lock keeps it from being cleaned meanwhile.
    pub fn is_dirty(&self) -> bool {
        // Hints on a temporary table cost no WAL, and nobody else will set them.
        state(self.buffer()).is_none_or(|state| state & pg_sys::BM_DIRTY != 0)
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
    pub(in crate::pg) fn bytes_mut(&mut self) -> &mut Bytes {
        // SAFETY: the lock is exclusive.
        unsafe { &mut *address(self.buffer) }
    }

    pub(in crate::pg) fn header_mut(&mut self) -> &mut pg_sys::PageHeaderData {
        // SAFETY: the lock is exclusive, and buffers are aligned.
        unsafe { &mut *address(self.buffer).cast() }
    }

    pub(in crate::pg) fn set_lsn(&mut self, lsn: u64) {
        let field = &mut self.header_mut().pd_lsn;
        (field.xlogid, field.xrecoff) = ((lsn >> 32) as u32, lsn as u32);
    }

    /// For a change that may be lost. With checksums on, it can log a page image.
    pub fn dirty_for_hints(&mut self) {
        // SAFETY: pinned and locked, and the page has the standard layout.
        unsafe { pg_sys::MarkBufferDirtyHint(self.buffer(), true) }
    }

    /// Call it in a critical section, and log the change before that ends.
    pub(in crate::pg) fn dirty(&mut self) {
        // SAFETY: pinned and locked exclusively.
        unsafe { pg_sys::MarkBufferDirty(self.buffer()) }
    }
}

impl<Mode> Drop for Locked<'_, Mode> {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            // SAFETY: we hold the lock.
            unsafe { pg_sys::LockBuffer(self.buffer, pg_sys::BUFFER_LOCK_UNLOCK as _) }
        }
    }
}

fn address(buffer: pg_sys::Buffer) -> *mut Bytes {
    // SAFETY: a pinned buffer's number is valid; negative ones are local buffers.
    unsafe {
        match usize::try_from(buffer - 1) {
            Ok(index) => pg_sys::BufferBlocks.add(index * PAGE_SIZE).cast(),
            Err(_) => (*pg_sys::LocalBufferBlockPointers.add(!buffer as usize)).cast(),
        }
    }
}

fn lsn(buffer: pg_sys::Buffer) -> u64 {
    // SAFETY: the buffer is pinned, and aligned.
    let lsn = unsafe { (*address(buffer).cast::<pg_sys::PageHeaderData>()).pd_lsn };
    u64::from(lsn.xlogid) << 32 | u64::from(lsn.xrecoff)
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

/// The relation's blocks that somebody has pinned. It has every block whose pin lasts through the
/// call, since such a buffer keeps its tag. It may have any other number too.
pub fn pinned_blocks(relation: &Relation) -> Vec<Block> {
    blocks_with(relation, pg_sys::BUF_REFCOUNT_MASK)
}

/// A block on which somebody waits for the other pins to go. It calls nothing in the server.
pub fn awaited_block(relation: &Relation) -> Option<Block> {
    blocks_with(relation, pg_sys::BM_PIN_COUNT_WAITER).pop()
}

fn blocks_with(relation: &Relation, bits: u32) -> Vec<Block> {
    let file = relation.read(compat::file_of);
    // SAFETY: the number of buffers is fixed when the server starts.
    let buffers = 1..=unsafe { pg_sys::NBuffers };
    let has_bits = |&buffer: &i32| state(buffer).is_some_and(|state| state & bits != 0);
    let block = |buffer: i32| {
        // SAFETY: a shared buffer has a descriptor, and any bits are a tag.
        let tag = unsafe {
            (&raw const (*pg_sys::BufferDescriptors.add(buffer as usize - 1)).bufferdesc.tag)
                .read_volatile()
        };
        let is_ours = compat::file_in(&tag) == file && tag.forkNum == ForkNumber::MAIN_FORKNUM;
        is_ours.then_some(tag.blockNum)
    };
    buffers.filter(has_bits).filter_map(block).collect()
}
