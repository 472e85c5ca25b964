//! Finds what limited a run, by looking at its threads and its fetches a few times a second.

mod threads;
mod verdict;

use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use blobflow::runtime::{Metrics, lock};

use self::threads::Threads;
pub(crate) use self::verdict::Limit;
use self::verdict::{Fetches, Sample, Tally};

/// A run's first seconds are sampled more often, so that a short one has enough samples too.
const EARLY: Duration = Duration::from_secs(20);
const EARLY_PAUSE: Duration = Duration::from_millis(250);
const PAUSE: Duration = Duration::from_secs(1);

/// Samples until it is dropped. It has its own thread, since a busy runtime would run it only in
/// its quiet moments.
pub(crate) struct LimitSampler {
    tally: Arc<Mutex<Tally>>,
    _stop: Sender<()>,
}

impl LimitSampler {
    pub(crate) fn start(metrics: Metrics) -> Self {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let (tally, (_stop, stopped)) = (Arc::new(Mutex::new(Tally::new(cores))), mpsc::channel());
        let shared = tally.clone();
        let sample = move || {
            let (began, mut threads) = (Instant::now(), Threads::default());
            threads.look();
            loop {
                let since = Instant::now();
                let pause = if since - began < EARLY { EARLY_PAUSE } else { PAUSE };
                if stopped.recv_timeout(pause) != Err(RecvTimeoutError::Timeout) {
                    return;
                }
                let (threads, fetches) = (threads.look(), fetches_of(&metrics));
                // Without the threads, a busy processor would pass for slow hosts.
                if let Some(threads) = threads {
                    lock(&shared).add(&Sample { span: since.elapsed(), threads, fetches });
                }
            }
        };
        // With no thread to spare, the summary says nothing.
        let _ = std::thread::Builder::new().name("sampler".into()).spawn(sample);
        Self { tally, _stop }
    }

    pub(crate) fn verdict(self) -> Option<Limit> {
        lock(&self.tally).verdict()
    }
}

fn fetches_of(metrics: &Metrics) -> Fetches {
    let counters = metrics.counters();
    let sum = |end| counters.iter().filter(|it| it.0.ends_with(end)).map(|it| it.1).sum();
    Fetches {
        queued: sum(".fetch.queued"),
        active: sum(".fetch.active"),
        resolving: sum(".fetch.resolving"),
        backed_up: sum(".fetch.backed_up"),
    }
}
