//! Tells our own load from hosts that are slow.

use std::sync::Mutex;

use blobflow_runtime::lock;
use tokio::time::Instant;

/// Notices when most new hosts are slow to answer. The cause is then our own load, on the link or
/// on a server that many names share, and a timeout says little about its host.
#[derive(Default)]
pub(crate) struct Congestion(Mutex<Recent>);

#[derive(Default)]
struct Recent {
    /// A bit for each of the latest first answers, set if it was slow.
    slow: u16,
    congested_at: Option<Instant>,
}

impl Congestion {
    pub fn first_answer(&self, was_slow: bool, now: Instant) {
        let recent = &mut *lock(&self.0);
        recent.slow = (recent.slow << 1) | u16::from(was_slow);
        if recent.slow.count_ones() > u16::BITS / 2 {
            recent.congested_at = Some(now);
        }
    }

    pub fn lasted_until(&self, time: Instant) -> bool {
        lock(&self.0).congested_at >= Some(time)
    }
}
