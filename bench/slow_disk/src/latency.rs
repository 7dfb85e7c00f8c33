//! Holds answers back. Any number of them can wait at once.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::{self, Sender};
use std::time::{Duration, Instant};

const LATENCY: Duration = Duration::from_millis(1);

type Answer = Box<dyn FnOnce() + Send>;

#[derive(Default)]
pub struct Counts {
    under_way: AtomicU64,
    requests: AtomicU64,
    bytes: AtomicU64,
    /// The sum of what each request found in `under_way`.
    depths: AtomicU64,
}

impl Counts {
    pub fn take(&self) -> String {
        let [requests, bytes, depths] =
            [&self.requests, &self.bytes, &self.depths].map(|it| it.swap(0, Relaxed) as f64);
        format!("{} {}", bytes / 1048576.0, depths / requests.max(1.0))
    }
}

pub struct Disk(Sender<(Instant, Answer)>, Arc<Counts>);

impl Disk {
    pub fn start() -> (Self, Arc<Counts>) {
        let ((sender, queue), counts) =
            (mpsc::channel::<(Instant, Answer)>(), Arc::<Counts>::default());
        let own = counts.clone();
        std::thread::spawn(move || {
            for (due, answer) in queue {
                std::thread::sleep(due.saturating_duration_since(Instant::now()));
                own.under_way.fetch_sub(1, Relaxed);
                answer();
            }
        });
        (Self(sender, counts.clone()), counts)
    }

    pub fn request(&self, bytes: u32, answer: impl FnOnce() + Send + 'static) {
        let Self(sender, counts) = self;
        counts.depths.fetch_add(counts.under_way.fetch_add(1, Relaxed) + 1, Relaxed);
        counts.requests.fetch_add(1, Relaxed);
        counts.bytes.fetch_add(bytes.into(), Relaxed);
        sender.send((Instant::now() + LATENCY, Box::new(answer))).expect("its thread never ends");
    }
}
