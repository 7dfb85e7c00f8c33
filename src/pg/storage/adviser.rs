//! Keeps a slow disk's queue full, by advice to the kernel.
//!
//! The server reads ahead by a few blocks, and on 18 through three processes for the whole cluster.
//! Advice pins nothing, so it can run megabytes ahead, and past the end of a reader's own blocks.

use super::relation::Relation;
use crate::pg::compat;
use crate::pg::process::throttle::Throttle;
use crate::pg::runtime::inject;
use crate::pg::runtime::memory::in_scratch_memory;
use model::Block;
use model::layout::page::PAGE_SIZE;
use model::team::depth::Depth;
use pgrx::pg_sys;
use std::cell::RefCell;
use std::collections::VecDeque;
use std::fs::File;
use std::iter::Peekable;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::time::Instant;

/// 128 kB. The kernel may cut longer advice short.
pub const REQUEST_BLOCKS: Block = 16;
/// Unless somebody has set `maintenance_io_concurrency`.
const MOST_REQUESTS: usize = 96;
const MOST_PAGES: usize = 1024;
/// After a block that is not in shared buffers, so many more in a row are taken not to be either.
const PRESUMED_ABSENT: Block = 128;

thread_local! {
    static DEPTH: RefCell<(Depth, Instant)> = RefCell::new((Depth::default(), Instant::now()));
}

fn requests() -> usize {
    let requests = DEPTH.with_borrow(|(depth, _)| depth.requests as usize);
    if inject::is_on("stalling") { MOST_REQUESTS } else { requests }
}

/// Runs `read`, which waits for so many pages.
pub fn timed<R>(pages: Block, read: impl FnOnce() -> R) -> R {
    let started = Instant::now();
    let (result, now) = (read(), Instant::now());
    DEPTH.with_borrow_mut(|(depth, origin)| {
        depth.note(pages, now - started, now.saturating_duration_since(*origin));
    });
    result
}

pub struct Adviser<'a> {
    relation: &'a Relation,
    upcoming: Peekable<Box<dyn Iterator<Item = Block> + 'a>>,
    /// How many blocks have been taken from `upcoming`.
    taken: usize,
    /// That count at the end of each request whose blocks have not all been read.
    under_way: VecDeque<usize>,
    most_requests: Option<usize>,
    presumed_absent: std::ops::Range<Block>,
    /// The server can advise only on single blocks before 17. This has the segment's number.
    file: Option<(Block, Option<File>)>,
}

impl<'a> Adviser<'a> {
    pub fn new(relation: &'a Relation, upcoming: impl Iterator<Item = Block> + 'a) -> Self {
        let upcoming = (Box::new(upcoming) as Box<dyn Iterator<Item = Block>>).peekable();
        let (taken, under_way, most_requests, presumed_absent, file) = Default::default();
        Self { relation, upcoming, taken, under_way, most_requests, presumed_absent, file }
    }

    /// So many blocks have been read. Returns whether it advises at all. Hold no buffer lock.
    pub fn keep_ahead_of(&mut self, read: usize) -> bool {
        let requests = match requests() {
            0 => 0,
            wanted => wanted.min(*self.most_requests.get_or_insert_with(|| limit(self.relation))),
        };
        if requests == 0 {
            return false;
        }
        self.under_way.retain(|&end| end > read);
        self.taken += self.upcoming.by_ref().take(read.saturating_sub(self.taken)).count();
        // A burst beyond the throttle would fill the queue that the application's reads wait in.
        let pages = Throttle::reads_per_sleep().unwrap_or(MOST_PAGES);
        let pages = pages.clamp(2 * REQUEST_BLOCKS as usize, MOST_PAGES);
        while self.under_way.len() < requests
            && self.taken < read + pages
            && let Some(first) = self.upcoming.next()
        {
            let mut end = first + 1;
            // A segment ends at a multiple of this too.
            while !end.is_multiple_of(REQUEST_BLOCKS) && self.upcoming.next_if_eq(&end).is_some() {
                end += 1;
            }
            self.advise(first, end);
            self.taken += (end - first) as usize;
            self.under_way.push_back(self.taken);
        }
        true
    }

    pub fn is_forbidden(&self) -> bool {
        self.most_requests == Some(0)
    }

    fn advise(&mut self, mut first: Block, end: Block) {
        let is_presumed = first == self.presumed_absent.start && end <= self.presumed_absent.end;
        if !is_presumed {
            let Some(absent) = (first..end).find(|&block| self.prefetch(block)) else { return };
            (first, self.presumed_absent.end) =
                (absent + 1, absent.saturating_add(PRESUMED_ABSENT));
        }
        self.presumed_absent.start = end;
        if let Some((file, offset)) = (first < end).then(|| self.locate(first)).flatten() {
            let length = i64::from(end - first) * PAGE_SIZE as i64;
            // SAFETY: an open file. Advice changes nothing, and may fail.
            unsafe {
                libc::posix_fadvise(
                    file.as_raw_fd(),
                    offset as i64,
                    length,
                    libc::POSIX_FADV_WILLNEED,
                )
            };
        }
    }

    /// False if it is in shared buffers, and under direct I/O.
    fn prefetch(&self, block: Block) -> bool {
        let fork = pg_sys::ForkNumber::MAIN_FORKNUM;
        // SAFETY: the relation is open.
        unsafe { pg_sys::PrefetchBuffer(self.relation.raw(), fork, block).initiated_io }
    }

    /// Waits until the kernel has the block. False if the server has it, or will not ask the kernel.
    pub fn await_block(&mut self, block: Block) -> bool {
        let place = self.prefetch(block).then(|| self.locate(block)).flatten();
        // The server's own read will meet any error, and tell of it.
        place.is_some_and(|(file, offset)| {
            timed(REQUEST_BLOCKS, || file.read_at(&mut [0], offset)).is_ok()
        })
    }

    fn locate(&mut self, block: Block) -> Option<(&File, u64)> {
        let (segment, relation) = (block / pg_sys::RELSEG_SIZE, self.relation.oid());
        self.file.take_if(|(open, _)| *open != segment);
        let (_, file) = self.file.get_or_insert_with(|| {
            // SAFETY: the function takes an OID, and returns text or NULL.
            let path: Option<String> = in_scratch_memory(|| unsafe {
                pgrx::direct_function_call(pg_sys::pg_relation_filepath, &[Some(relation.into())])
            });
            let path =
                path.map(|path| if segment == 0 { path } else { format!("{path}.{segment}") });
            (segment, path.and_then(|path| File::open(path).ok()))
        });
        Some((file.as_ref()?, u64::from(block % pg_sys::RELSEG_SIZE) * PAGE_SIZE as u64))
    }
}

/// A value that somebody has set, for the tablespace or else for the server, is a limit.
fn limit(relation: &Relation) -> usize {
    // The look-ups here may need the very catalog.
    if relation.class.is_catalog() {
        return 0;
    }
    let tablespace = relation.form().reltablespace;
    // SAFETY: catalog lookups by value. The second finds the first's entry in its cache, so nothing
    // else sees the variable meanwhile. It returns that for a tablespace that has no value.
    let (own, servers) = unsafe {
        pg_sys::get_tablespace_maintenance_io_concurrency(tablespace);
        let setting = &raw mut pg_sys::maintenance_io_concurrency;
        let servers = setting.replace(-1);
        let own = pg_sys::get_tablespace_maintenance_io_concurrency(tablespace);
        setting.write(servers);
        (own, servers)
    };
    let servers = compat::is_set(c"maintenance_io_concurrency").then_some(servers as usize);
    usize::try_from(own).ok().or(servers).unwrap_or(MOST_REQUESTS)
}
