//! Answers the survey's questions about transactions, asking the server once for each.

use super::Heap;
use crate::pg::compat;
use crate::pg::runtime::transaction;
use crate::pg::storage::buffer::Locked;
use model::layout::heap_page::{Tuple, XMAX_INVALID};
use model::layout::xid::{Cutoffs, Xid};
use model::survey::Survey;
use model::survey::findings::{Multixact, Status, Transactions};
use pgrx::pg_sys;

const CACHE_SIZE: usize = 1024;

pub struct XactLog {
    /// Hints on other tables cannot outlive a lost commit, so they need not wait for its flush.
    permanent: bool,
    page: u64,
    /// With the last page for which the answer holds. Outcomes hold for ever.
    cache: Box<[(Xid, Status, u64); CACHE_SIZE]>,
}

impl XactLog {
    pub fn new(heap: &Heap) -> Self {
        let cache = Box::new([(Xid::INVALID, Status::Aborted, u64::MAX); CACHE_SIZE]);
        // A standby only predicts for its primary, where every commit that it knows is flushed.
        let permanent = heap.needs_wal() && !transaction::is_standby();
        Self { permanent, page: 0, cache }
    }

    /// Surveys a locked page of `heap`, and raises an error if it cannot be read.
    pub fn survey<Mode>(&mut self, heap: &Heap, page: &Locked<Mode>, survey: &mut Survey) {
        survey.read(page.page(), self).unwrap_or_else(|why| page.malformed(heap, why));
    }

    fn ask(&self, xid: Xid) -> Status {
        let xid = xid.0.into();
        // SAFETY: lookups by value. A transaction is in the commit log before it stops running,
        // so the order of the first two questions matters.
        unsafe {
            if pg_sys::TransactionIdIsInProgress(xid) {
                Status::Running
            } else if !pg_sys::TransactionIdDidCommit(xid) {
                Status::Aborted
            } else if self.permanent
                && pg_sys::XLogNeedsFlush(pg_sys::TransactionIdGetCommitLSN(xid))
            {
                Status::Unflushed
            } else {
                Status::Committed
            }
        }
    }
}

impl Transactions for XactLog {
    fn status(&mut self, xid: Xid) -> Status {
        let slot = xid.0 as usize % CACHE_SIZE;
        let (cached, status, until) = self.cache[slot];
        if cached == xid && self.page <= until {
            return status;
        }
        let status = self.ask(xid);
        let is_final = matches!(status, Status::Committed | Status::Aborted);
        self.cache[slot] = (xid, status, if is_final { u64::MAX } else { self.page });
        status
    }

    fn multixact(&mut self, tuple: Tuple, cutoffs: &Cutoffs) -> Multixact {
        let xact = tuple.xact_fields();
        let header: pg_sys::HeapTupleHeader = tuple.0.as_ptr().cast_mut().cast();
        let has_updater = !xact.xmax_only_locks() && !xact.has(XMAX_INVALID);
        // SAFETY: both only read the header, which is aligned and on a locked page.
        unsafe {
            let updater = has_updater.then(|| Xid(pg_sys::HeapTupleGetUpdateXid(header).into()));
            let (horizon, must_freeze) = compat::multixact_age(header, xact.xmax, cutoffs);
            Multixact { updater, horizon, must_freeze }
        }
    }

    fn refresh(&mut self) {
        self.page += 1;
    }
}
