//! Read-ahead from 17 on: the server's read streams.

use crate::pg::runtime::memory::Arena;
use model::Block;
use pgrx::pg_sys;
use std::ffi::c_void;
use std::slice::Iter;

pub struct ReadAhead<'a> {
    stream: *mut pg_sys::ReadStream,
    /// Where the stream's look-ahead has got to. Owned, and reached by the callback.
    ahead: *mut Iter<'a, Block>,
    /// Holds the stream.
    _memory: Arena,
}

unsafe extern "C-unwind" fn next_block(
    _: *mut pg_sys::ReadStream,
    ahead: *mut c_void,
    _: *mut c_void,
) -> Block {
    // SAFETY: the reader's iterator, which outlives the stream. Nothing here can panic.
    let ahead = unsafe { &mut *ahead.cast::<Iter<Block>>() };
    ahead.next().copied().unwrap_or(pg_sys::InvalidBlockNumber)
}

impl<'a> ReadAhead<'a> {
    /// # Safety
    /// The relation and the ring outlive it.
    pub unsafe fn new(
        relation: pg_sys::Relation,
        ring: pg_sys::BufferAccessStrategy,
        blocks: &'a [Block],
    ) -> Self {
        let ahead = Box::into_raw(Box::new(blocks.iter()));
        let flags = pg_sys::READ_STREAM_MAINTENANCE | pg_sys::READ_STREAM_FULL;
        #[cfg(feature = "pg18")]
        let flags = flags | pg_sys::READ_STREAM_USE_BATCHING;
        let memory = Arena::new();
        // SAFETY: the caller's promise. The callback takes no lock.
        let stream = memory.enter(|| unsafe {
            pg_sys::read_stream_begin_relation(
                flags as i32,
                ring,
                relation,
                pg_sys::ForkNumber::MAIN_FORKNUM,
                Some(next_block),
                ahead.cast(),
                0,
            )
        });
        Self { stream, ahead, _memory: memory }
    }

    /// Call it once for each block.
    pub fn pin_next(&mut self) -> pg_sys::Buffer {
        // SAFETY: the stream is open.
        unsafe { pg_sys::read_stream_next_buffer(self.stream, std::ptr::null_mut()) }
    }
}

impl Drop for ReadAhead<'_> {
    fn drop(&mut self) {
        // SAFETY: after an error the stream is never used again, and the abort frees its pins.
        unsafe {
            if !std::thread::panicking() {
                pg_sys::read_stream_end(self.stream);
            }
            drop(Box::from_raw(self.ahead));
        }
    }
}
