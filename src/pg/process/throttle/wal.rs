//! `max_wal_rate` and `max_standby_lag`: pauses between pages, by the WAL that has been written.

use super::{Awaiting, commons, nap};
use crate::pg::process::pointer_free::pointer_free;
use crate::pg::process::standbys;
use pgrx::pg_sys;
use std::cell::Cell;
use std::time::{Duration, Instant};

/// A process looks at the limits after this many bytes, or sooner at a low rate.
const MOST_UNSEEN: u64 = 128 * 1024;
const LOOKS_PER_SECOND: u64 = 50;
/// Time without WAL is made up for only this far, so a burst stays short.
const MOST_CREDIT: Duration = Duration::from_millis(50);
const POLL: Duration = Duration::from_millis(20);
/// The server's count leaves out each record's padding to eight bytes.
const MEAN_PADDING: u64 = 4;

thread_local! {
    /// This process's count of WAL when it last paid. `None` makes the next pause look at once.
    static SEEN: Cell<Option<u64>> = const { Cell::new(None) };
}

/// For all processes of a call together.
#[derive(Clone, Copy, Debug, Default)]
pub struct WalLimits {
    bytes_per_second: Option<u64>,
    lag_bytes: Option<u64>,
}
pointer_free!(WalLimits { bytes_per_second, lag_bytes });

/// Why a process pauses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hold {
    Rate,
    Standby { sender: u32 },
}
pointer_free!(Hold: Rate | Standby { sender });

fn written() -> u64 {
    // SAFETY: copies counters of this process.
    let usage = unsafe { pg_sys::pgWalUsage };
    usage.wal_bytes + usage.wal_records as u64 * MEAN_PADDING
}

impl WalLimits {
    /// For a call that begins now, and owes nothing for earlier ones.
    pub fn begin(bytes_per_second: Option<u64>, lag_bytes: Option<u64>) -> Self {
        if bytes_per_second.is_some() {
            commons::share();
            commons::get().paid_until.set(None);
        }
        SEEN.set(None);
        Self { bytes_per_second, lag_bytes }
    }

    #[inline]
    pub fn are_on(self) -> bool {
        self.bytes_per_second.or(self.lag_bytes).is_some()
    }

    /// The milliseconds that `max_wal_rate` asks for so many bytes.
    pub fn ms_for(self, bytes: usize) -> f64 {
        self.bytes_per_second.map_or(0.0, |rate| bytes as f64 * 1e3 / rate as f64)
    }

    /// Whether this process has written enough since its last `pause` to need another.
    #[inline]
    pub fn are_due(self) -> bool {
        let most = self.bytes_per_second.map_or(MOST_UNSEEN, |rate| rate / LOOKS_PER_SECOND);
        self.are_on() && SEEN.get().is_none_or(|seen| written() - seen >= most.min(MOST_UNSEEN))
    }

    /// Adds this process's new WAL to what the call owes, and returns when that is paid off.
    /// It never sleeps.
    pub fn charge(self) -> Option<Instant> {
        let (now, total) = (Instant::now(), written());
        let bytes = total - SEEN.replace(Some(total)).unwrap_or(total);
        let price = Duration::from_secs_f64(bytes as f64 / self.bytes_per_second? as f64);
        let earliest = now.checked_sub(MOST_CREDIT).unwrap_or(now);
        commons::get().paid_until.update(|until| {
            Some(*until.insert(until.map_or(now, |until| until.max(earliest)) + price))
        })
    }

    /// Sleeps until both limits are kept, and returns the milliseconds. `goes_on` is asked before
    /// each nap whether to wait any longer. Call it with no buffer lock held.
    pub fn pause(self, mut goes_on: impl FnMut(Hold) -> bool) -> f64 {
        let (paid_at, started, mut slept) = (self.charge(), Instant::now(), Duration::ZERO);
        loop {
            let owed = paid_at.map(|at| at.saturating_duration_since(Instant::now()));
            let (hold, time) = match (self.lag_bytes.and_then(standbys::behind_by), owed) {
                (Some(sender), _) => (Hold::Standby { sender }, POLL),
                (None, Some(owed)) if owed.as_millis() > 0 => (Hold::Rate, owed.min(POLL)),
                (None, _) => break,
            };
            if !goes_on(hold) {
                break;
            }
            if hold == Hold::Rate {
                nap(time, Awaiting::Throttle);
            } else {
                standbys::send_our_wal();
                nap(time, Awaiting::Neighbour);
            }
            slept = started.elapsed();
        }
        slept.as_secs_f64() * 1e3
    }
}
