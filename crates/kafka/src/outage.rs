//! Waits between tries while a server is down.

use std::time::{Duration, Instant};

use blobflow_runtime::{CancellationToken, Cancelled};

const PAUSES: [Duration; 2] = [Duration::from_millis(100), Duration::from_secs(5)];
const WARNING_INTERVAL: Duration = Duration::from_secs(30);

/// It begins with the first try.
pub(crate) struct Outage {
    started: Instant,
    pause: Duration,
    last_warning: Option<Instant>,
}

impl Default for Outage {
    fn default() -> Self {
        Self { started: Instant::now(), pause: PAUSES[0], last_warning: None }
    }
}

impl Outage {
    pub fn age(&self) -> Duration {
        self.started.elapsed()
    }

    /// Blocks until the next try is due, and now and then says what is `awaited`.
    pub fn pause(&mut self, awaited: &str, token: &CancellationToken) -> Result<(), Cancelled> {
        if self.last_warning.is_none_or(|last| last.elapsed() >= WARNING_INTERVAL) {
            self.last_warning = Some(Instant::now());
            tracing::warn!("waiting for {awaited}");
        }
        let due = Instant::now() + self.pause;
        self.pause = PAUSES[1].min(self.pause * 2);
        while !token.is_cancelled() {
            if Instant::now() >= due {
                return Ok(());
            }
            std::thread::sleep(PAUSES[0] / 2);
        }
        Err(Cancelled)
    }
}
