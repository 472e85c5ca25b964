//! The retry budget of one request: its backoff, its idle timeouts and when to give up.

use std::time::Duration;

use tokio::time::Instant;

/// A request that starts this soon after another gave up is assumed to be its fallback or clean-up,
/// and gets no retries of its own.
pub(crate) const AFTERMATH: Duration = Duration::from_millis(500);

const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);
/// The smallest idle timeout, even if `retry_for` is shorter. A healthy store can pause this long.
pub(crate) const SHORTEST_SILENCE: Duration = Duration::from_secs(5);
/// The first attempt's idle timeout, after which a new connection is tried. Each timeout triples
/// the next one, in case the store is only slow.
const FIRST_SILENCE: Duration = Duration::from_secs(30);

pub(crate) struct Patience {
    retry_for: Duration,
    failing_since: Option<Instant>,
    pause: Duration,
    shortest_silence: Duration,
    longest_silence: Duration,
}

impl Patience {
    pub(crate) fn new(retry_for: Duration) -> Self {
        Self {
            retry_for,
            failing_since: None,
            pause: FIRST_PAUSE,
            shortest_silence: SHORTEST_SILENCE,
            longest_silence: FIRST_SILENCE,
        }
    }

    /// A budget that allows one short attempt and no retry.
    pub(crate) fn spent() -> Self {
        Self { shortest_silence: Duration::from_secs(1), ..Self::new(Duration::ZERO) }
    }

    pub(crate) fn left(&self) -> Duration {
        self.retry_for.saturating_sub(self.failing_since.map_or(Duration::ZERO, |it| it.elapsed()))
    }

    /// Extends the budget by `delay`, which we caused ourselves and the store did not.
    pub(crate) fn excuse(&mut self, delay: Duration) {
        self.failing_since = self.failing_since.map(|since| since + delay);
    }

    /// How long the next attempt may go without sending or receiving a byte.
    pub(crate) fn silence_limit(&self) -> Duration {
        self.left().min(self.longest_silence).max(self.shortest_silence)
    }

    /// Records that an attempt timed out after being idle since `then`. That time counts against
    /// the budget.
    pub(crate) fn fell_silent_at(&mut self, then: Instant) {
        self.failing_since.get_or_insert(then);
        self.longest_silence = self.longest_silence.saturating_mul(3);
    }

    /// The pause before the next try, or `None` to give up.
    pub(crate) fn pause_after_failure(&mut self) -> Option<Duration> {
        self.failing_since.get_or_insert_with(Instant::now);
        let (left, pause) = (self.left(), self.pause.mul_f64(0.5 + fastrand::f64()));
        self.pause = LONGEST_PAUSE.min(self.pause * 2);
        (!left.is_zero()).then(|| pause.min(left))
    }

    pub(crate) fn has_failed_often(&self) -> bool {
        self.pause > Duration::from_secs(1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn silence_counts_against_retry_for_and_a_slow_store_gets_a_longer_try() {
        let seconds = Duration::from_secs;
        let mut patience = Patience::new(seconds(120));
        assert_eq!(patience.silence_limit(), seconds(30));
        patience.fell_silent_at(Instant::now() - seconds(30));
        assert!(patience.pause_after_failure().is_some());
        assert!((seconds(60)..=seconds(90)).contains(&patience.silence_limit()));

        let mut patience = Patience::new(seconds(10));
        assert_eq!(patience.silence_limit(), seconds(10));
        patience.fell_silent_at(Instant::now() - seconds(10));
        assert_eq!(patience.pause_after_failure(), None);
        patience.excuse(seconds(10));
        assert!(patience.pause_after_failure().is_some());
        assert_eq!(Patience::new(Duration::ZERO).silence_limit(), SHORTEST_SILENCE);
    }
}
