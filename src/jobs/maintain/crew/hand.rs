//! A worker with its tasks, and how to tell that it hangs.

use super::site::Item;
use crate::jobs::maintain::task::Orders;
use crate::pg::process::background::leader::Worker;
use std::collections::VecDeque;
use std::time::{Duration, Instant};

/// A busy machine may take this long to start a process, however short `lock_timeout` is.
const LEAST_PATIENCE: Duration = Duration::from_secs(5);
/// A run that stops at the deadline still has its free space map and `pg_class` to write.
const LEAST_OVERRUN: Duration = Duration::from_secs(10);
const OVERRUNS_PER_BUDGET: u32 = 10;

pub struct Hand {
    pub worker: Worker,
    pub site: usize,
    /// The one that it is at, and perhaps a light one that it has been sent ahead.
    pub items: VecDeque<Item>,
    /// When it began the task that it is at, or ended its last.
    since: Instant,
}

impl Hand {
    pub fn new(worker: Worker, site: usize) -> Self {
        Self { worker, site, items: VecDeque::new(), since: Instant::now() }
    }

    pub fn give(&mut self, item: Item) {
        if self.items.is_empty() {
            self.since = Instant::now();
        }
        self.worker.send(&item.task);
        self.items.push_back(item);
    }

    /// The task to which it has replied.
    pub fn finish(&mut self) -> Item {
        self.since = Instant::now();
        self.items.pop_front().expect("a reply is to a task")
    }

    pub fn has_been_idle(&self, time: Duration) -> bool {
        self.items.is_empty() && self.since.elapsed() >= time
    }

    /// Why the job should wait for it no longer. Ask only when it has nothing more to say.
    pub fn hang(&self, orders: &Orders) -> Option<String> {
        let task = &self.items.front()?.task;
        let patience = orders.lock_patience().max(LEAST_PATIENCE);
        if self.since.elapsed() >= patience {
            if !self.worker.has_connected() {
                return Some(format!("its worker did not connect in {} s", patience.as_secs()));
            }
            // No table has its turn until every database has been looked at.
            if task.table().is_none() && self.worker.waits_for_a_relation() {
                return Some("another process keeps one of its catalogs locked".into());
            }
        }
        let deadline = orders.request.options.deadline?;
        let overrun = ((deadline - orders.started) / OVERRUNS_PER_BUDGET).max(LEAST_OVERRUN);
        (deadline.max(self.since).elapsed() >= overrun).then(|| {
            format!("its worker was still busy {} s after time_budget ran out", overrun.as_secs())
        })
    }
}
