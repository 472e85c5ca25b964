//! Processing time, which a test can drive.

use std::time::{Duration, SystemTime};

use tokio::sync::watch;

/// A sleep does not notice that the system's time was set, so a long one looks again this often.
const LONGEST_SLEEP: Duration = Duration::from_secs(1);

/// The time that a job's timers follow. The default is the system's. Clones share their time.
#[derive(Clone, Debug, Default)]
pub struct Clock(Option<watch::Sender<SystemTime>>);

impl Clock {
    /// A clock that stands at `start` until [`Clock::advance`] moves it.
    pub fn manual(start: SystemTime) -> Self {
        Self(Some(watch::Sender::new(start)))
    }

    /// Moves a manual clock forward. The system's clock ignores it.
    pub fn advance(&self, by: Duration) {
        self.0.iter().for_each(|time| time.send_modify(|now| *now += by));
    }

    /// The current time.
    pub fn now(&self) -> SystemTime {
        self.0.as_ref().map_or_else(SystemTime::now, |time| *time.borrow())
    }

    /// Returns once the clock has reached `time`. It is cancel-safe.
    pub async fn sleep_until(&self, time: SystemTime) {
        if let Some(manual) = &self.0 {
            // The wait cannot fail, because this clock is a sender.
            return drop(manual.subscribe().wait_for(|now| *now >= time).await);
        }
        while let Ok(left) = time.duration_since(SystemTime::now()) {
            tokio::time::sleep(left.min(LONGEST_SLEEP)).await;
        }
    }
}
