//! Backpressure: slows fetching down to the speed of the writer or the transform.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use tokio::sync::Notify;

/// Counts the fetched bytes that have not been written or transformed yet. Above a limit, new requests wait: their
/// bodies would only spill to disk and be written twice.
pub struct Backlog {
    bytes: AtomicU64,
    limit: u64,
    shrunk: Notify,
}

impl Backlog {
    /// Requests wait above `limit` bytes.
    pub fn new(limit: u64) -> Arc<Self> {
        Arc::new(Self { bytes: AtomicU64::new(0), limit, shrunk: Notify::new() })
    }

    pub(super) fn add(&self, bytes: u64) {
        self.bytes.fetch_add(bytes, Ordering::AcqRel);
    }

    /// Call it once the bytes are written and their memory is freed.
    pub fn remove(&self, bytes: u64) {
        if self.bytes.fetch_sub(bytes, Ordering::AcqRel) > self.limit {
            self.shrunk.notify_waiters();
        }
    }

    /// Whether the backlog is far below its limit, so that a writer can wait for a larger batch.
    pub fn is_small(&self) -> bool {
        !self.is_worth_releasing(self.bytes.load(Ordering::Acquire))
    }

    /// Whether a writer that holds this many bytes should flush, to let requests go on.
    pub fn is_worth_releasing(&self, bytes: u64) -> bool {
        bytes > self.limit / 4
    }

    pub(super) async fn room(&self) {
        while self.bytes.load(Ordering::Acquire) > self.limit {
            let shrunk = self.shrunk.notified();
            if self.bytes.load(Ordering::Acquire) > self.limit {
                shrunk.await;
            }
        }
    }
}
