//! A job's settings.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use tokio_util::sync::CancellationToken;

use crate::fail_points::FailPoints;
use crate::spill::IoManager;
use crate::store::Savepoint;
use crate::{Clock, StateBackend, StateDir};

#[derive(Clone, Debug)]
pub(crate) struct JobSettings {
    pub state_dir: StateDir,
    pub name: Option<String>,
    pub checkpoint_interval: Duration,
    pub channel_capacity: usize,
    pub io: IoManager,
    pub restart: Option<RestartPolicy>,
    pub parent_token: CancellationToken,
    pub clock: Clock,
    pub dropped_nodes: BTreeSet<String>,
    pub backend: Option<Arc<dyn StateBackend>>,
    pub savepoint: Option<Savepoint>,
    pub fail_points: Option<FailPoints>,
}

/// When a failed job starts again. A job that is cancelled or asked to stop never does.
///
/// ```
/// use std::time::Duration;
/// use blobflow_runtime::{Job, RestartPolicy};
///
/// let policy = RestartPolicy::up_to(5).backoff(Duration::from_secs(2), Duration::from_secs(30));
/// let job = Job::builder("state").restart(policy).build();
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct RestartPolicy {
    restarts: u32,
    first_delay: Duration,
    longest_delay: Duration,
}

impl RestartPolicy {
    /// Allows this many restarts in a row, after delays from 1 s up to 1 min.
    ///
    /// The count and the delay start again once the job has stored a checkpoint with new records,
    /// or any checkpoint 10 minutes after a restart.
    pub fn up_to(restarts: u32) -> Self {
        let (first_delay, longest_delay) = (Duration::from_secs(1), Duration::from_secs(60));
        Self { restarts, first_delay, longest_delay }
    }

    /// Sets the first delay, which doubles with each restart up to `longest`.
    pub fn backoff(self, first: Duration, longest: Duration) -> Self {
        Self { first_delay: first, longest_delay: longest, ..self }
    }

    pub(crate) fn delay_after(&self, restarts: u32) -> Option<Duration> {
        let delay = self.first_delay.saturating_mul(2u32.saturating_pow(restarts));
        (restarts < self.restarts).then_some(delay.min(self.longest_delay))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn delays_double_up_to_the_longest_and_then_end() {
        let policy =
            RestartPolicy::up_to(4).backoff(Duration::from_secs(1), Duration::from_secs(5));
        let delays = [0, 1, 2, 3, 4].map(|n| policy.delay_after(n).map(|delay| delay.as_secs()));
        assert_eq!(delays, [Some(1), Some(2), Some(4), Some(5), None]);
    }
}
