//! The counters and the latency histogram that fetches update.

use std::future::poll_fn;
use std::pin::Pin;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use blobflow_runtime::{Counter, Latency, TaskContext};

/// The default belongs to no job.
#[derive(Default)]
pub(crate) struct Metrics {
    pub total: Counter,
    pub success: Counter,
    pub bytes: Counter,
    pub null_missing: Counter,
    pub null_failure: Counter,
    pub null_filtered: Counter,
    pub fatal: Counter,
    pub retries: Counter,
    pub resumes: Counter,
    pub latency: Latency,
    /// Remote fetches that wait for a slot or a turn at their host.
    pub queued: Gauge,
    /// Remote fetches between their start and the end of their body.
    pub active: Gauge,
    /// Those of them that wait for their host's address.
    pub resolving: Gauge,
    /// Fetches that wait for the writer to catch up.
    pub backed_up: Gauge,
    waiting: Counter,
    waiting_until: Counter,
}

impl Metrics {
    pub fn new(context: &TaskContext) -> Self {
        Self {
            total: context.counter("fetch.total"),
            success: context.counter("fetch.success"),
            bytes: context.counter("fetch.bytes"),
            null_missing: context.counter("fetch.null_missing"),
            null_failure: context.counter("fetch.null_failure"),
            null_filtered: context.counter("fetch.null_filtered"),
            fatal: context.counter("fetch.fatal"),
            retries: context.counter("fetch.retries"),
            resumes: context.counter("fetch.resumes"),
            latency: context.latency("fetch.latency"),
            queued: Gauge(context.counter("fetch.queued").gauge()),
            active: Gauge(context.counter("fetch.active").gauge()),
            resolving: Gauge(context.counter("fetch.resolving").gauge()),
            backed_up: Gauge(context.counter("fetch.backed_up").gauge()),
            waiting: context.counter("fetch.waiting").gauge(),
            waiting_until: context.counter("fetch.waiting_until").gauge(),
        }
    }

    /// Counts a fetch as waiting for a silent, down or busy host, until the result is dropped.
    pub fn wait(&self, at_most: Duration) -> Waiting {
        let end = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default() + at_most;
        let others = if self.waiting.get() == 0 { 0 } else { self.waiting_until.get() };
        self.waiting_until.set(others.max(end.as_secs() + 1));
        self.waiting.add(1);
        Waiting(self.waiting.clone())
    }
}

/// How many fetches are at one step now.
#[derive(Default)]
pub(crate) struct Gauge(Counter);

impl Gauge {
    /// Counts a fetch until the result is dropped.
    pub fn enter(&self) -> impl Drop {
        self.0.add(1);
        scopeguard::guard(&self.0, |gauge| gauge.subtract(1))
    }

    /// Counts a fetch while it waits for `work`. Work that is ready at once costs nothing.
    pub fn during<F: Future>(&self, mut work: Pin<&mut F>) -> impl Future<Output = F::Output> {
        let mut entered = None;
        poll_fn(move |context| {
            let poll = work.as_mut().poll(context);
            if poll.is_pending() {
                entered.get_or_insert_with(|| self.enter());
            }
            poll
        })
    }
}

pub(crate) struct Waiting(Counter);

impl Drop for Waiting {
    fn drop(&mut self) {
        self.0.subtract(1);
    }
}
