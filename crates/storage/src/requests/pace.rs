//! Slows down the requests to a bucket after the store has throttled one.

use std::sync::Mutex;
use std::time::Duration;

use blobflow_runtime::lock;
use tokio::time::{Instant, sleep_until};

const FIRST_GAP: Duration = Duration::from_millis(4);
const WIDEST_GAP: Duration = Duration::from_millis(500);

#[derive(Default)]
pub(crate) struct Pace {
    state: Mutex<Throttle>,
    /// When the last delayed request started. Requests queue up by waiting for this lock.
    last_start: tokio::sync::Mutex<Option<Instant>>,
}

#[derive(Default)]
struct Throttle {
    /// The least time between two requests.
    gap: Duration,
    widened_at: Option<Instant>,
    served_at: Option<Instant>,
}

impl Pace {
    /// Waits until the next request may start.
    pub(crate) async fn turn(&self) {
        if self.gap().is_zero() {
            return;
        }
        let mut last_start = self.last_start.lock().await;
        let due = last_start.map(|start| start + self.gap());
        if let Some(due) = due.filter(|due| *due > Instant::now()) {
            sleep_until(due).await;
        }
        *last_start = Some(Instant::now());
    }

    fn gap(&self) -> Duration {
        lock(&self.state).gap
    }

    /// Doubles the gap after a throttled request. Requests sent before the last doubling are
    /// ignored, so that one burst of rejections doubles it only once.
    pub(crate) fn throttled(&self, sent: Instant) {
        let mut state = lock(&self.state);
        if state.widened_at.is_none_or(|widened| widened <= sent) {
            state.gap = (state.gap * 2).clamp(FIRST_GAP, WIDEST_GAP);
            state.widened_at = Some(Instant::now());
        }
    }

    /// Shrinks the gap by a tenth after a served request. Below the timer's resolution it becomes
    /// zero.
    pub(crate) fn served(&self) {
        let mut state = lock(&self.state);
        let gap = state.gap.mul_f64(0.9);
        state.gap = if gap < Duration::from_millis(1) { Duration::ZERO } else { gap };
        state.served_at = Some(Instant::now());
    }

    pub(crate) fn has_served_since(&self, then: Instant) -> bool {
        lock(&self.state).served_at.is_some_and(|served| served > then)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_gap_widens_once_a_round_and_closes_again() {
        let (pace, together) = (Pace::default(), Instant::now() - Duration::from_secs(1));
        (0..64).for_each(|_| pace.throttled(together));
        assert_eq!(pace.gap(), FIRST_GAP);
        (0..64).for_each(|_| pace.throttled(Instant::now()));
        assert_eq!(pace.gap(), WIDEST_GAP);
        (0..64).for_each(|_| pace.served());
        assert_eq!(pace.gap(), Duration::ZERO);
    }
}
