//! The counters and the latency histogram that fetches update.

use blobflow_runtime::{Counter, Latency, TaskContext};

pub(super) struct Metrics {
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
        }
    }
}
