//! This process among the others: locks, workers, shared memory, timers and the throttle.

pub mod background;
pub mod deadlock;
pub mod lock;
pub mod parallel;
pub mod pointer_free;
pub mod proc_array;
pub mod server;
pub mod shared;
pub mod standbys;
pub mod throttle;
pub mod usage;
pub mod watch;

pub(super) mod lock_tag;
