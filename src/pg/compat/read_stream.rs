//! Read-ahead from 17 on: the server's read streams.

use crate::model::Block;
use crate::pg::buffer::{Pinned, Ring};
use crate::pg::relation::Relation;
use pgrx::pg_sys;
use std::ffi::c_void;
use std::slice::Iter;

/// Pins the given blocks one after the other, reading ahead.
pub struct Reader<'a> {
    stream: *mut pg_sys::ReadStream,
    /// Where the stream's look-ahead has got to. Owned, and reached by the callback.
    ahead: *mut Iter<'a, Block>,
    blocks: Iter<'a, Block>,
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

impl<'a> Reader<'a> {
    pub fn new(relation: &'a Relation, ring: &'a Ring, blocks: &'a [Block]) -> Self {
        let ahead = Box::into_raw(Box::new(blocks.iter()));
        let flags = pg_sys::READ_STREAM_MAINTENANCE | pg_sys::READ_STREAM_FULL;
        #[cfg(feature = "pg18")]
        let flags = flags | pg_sys::READ_STREAM_USE_BATCHING;
        // SAFETY: the relation and the ring outlive the reader. The callback takes no lock.
        let stream = unsafe {
            pg_sys::read_stream_begin_relation(
                flags as i32,
                ring.raw(),
                relation.raw(),
                pg_sys::ForkNumber::MAIN_FORKNUM,
                Some(next_block),
                ahead.cast(),
                0,
            )
        };
        Self { stream, ahead, blocks: blocks.iter() }
    }
}

impl Iterator for Reader<'_> {
    type Item = Pinned;

    fn next(&mut self) -> Option<Pinned> {
        let block = *self.blocks.next()?;
        // SAFETY: the stream returns one pinned buffer for each block, in order.
        Some(unsafe {
            Pinned::from_raw(
                pg_sys::read_stream_next_buffer(self.stream, std::ptr::null_mut()),
                block,
            )
        })
    }
}

impl Drop for Reader<'_> {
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
