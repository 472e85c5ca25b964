//! The counters and the latency histogram that fetches update.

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

pub(crate) struct Waiting(Counter);

impl Drop for Waiting {
    fn drop(&mut self) {
        self.0.subtract(1);
    }
}
