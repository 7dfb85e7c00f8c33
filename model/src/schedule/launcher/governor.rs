//! A cost limit that follows the need.

use super::heap::Heap;
use std::time::Duration;

/// Counts reach shared memory every second or so, and one step must see the effect of the last.
const STEP_TIME: Duration = Duration::from_secs(3);
const STEP: f64 = 1.25;

/// Of the heaps that a higher rate would help: neither short, nor obstructed.
#[derive(Clone, Copy, Debug, Default)]
pub struct Pressure {
    /// The dead and the inserted rows of those that are past autovacuum's threshold.
    pub backlog: u64,
    pub has_old: bool,
}

impl Pressure {
    pub(super) fn add(&mut self, heap: &Heap, age: Option<f64>) {
        self.has_old |= age.is_some();
        if heap.fullness() > 1.0 {
            self.backlog += heap.counts.dead + heap.counts.inserted;
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    Backlog,
    Age,
}

#[derive(Debug, Default)]
pub struct Governor {
    /// Why the limit is raised.
    pub cause: Option<Cause>,
    steps: i32,
    backlog: u64,
    stepped_at: Duration,
}

impl Governor {
    /// Returns the limit, from `least` to `most`.
    pub fn follow(&mut self, now: Duration, pressure: Pressure, (least, most): (u32, u32)) -> u32 {
        let limit = |steps| (f64::from(least) * STEP.powi(steps)).min(most.into()) as u32;
        if now >= self.stepped_at + STEP_TIME {
            let grows = self.backlog > 0 && pressure.backlog > self.backlog;
            if (grows || pressure.has_old) && limit(self.steps) < most {
                self.steps += 1;
                self.cause = Some(if pressure.has_old { Cause::Age } else { Cause::Backlog });
            } else if pressure.backlog == 0 && !pressure.has_old {
                self.steps = (self.steps - 1).max(0);
                self.cause.take_if(|_| self.steps == 0);
            }
            (self.backlog, self.stepped_at) = (pressure.backlog, now);
        }
        limit(self.steps)
    }
}
