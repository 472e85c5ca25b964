//! Building and starting a job.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use tokio_util::sync::CancellationToken;

use crate::engine::graph::Graph;
use crate::engine::supervisor;
use crate::fail_points::FailPoints;
use crate::{JobError, JobHandle, Source, StateDir, Stream};

/// A dataflow graph with its settings. The [crate's example](crate) builds and runs one.
pub struct Job {
    settings: Settings,
    graph: Arc<Graph>,
}

impl Job {
    /// Begins a job that keeps its checkpoints in `state_dir` and resumes from them.
    pub fn builder(state_dir: impl Into<StateDir>) -> JobBuilder {
        JobBuilder(Settings {
            state_dir: state_dir.into(),
            name: None,
            checkpoint_interval: Duration::from_secs(10),
            channel_capacity: 4,
            spill_roots: Vec::new(),
            restart: None,
            parent_token: CancellationToken::new(),
            fail_points: None,
        })
    }

    /// Adds a source.
    ///
    /// A node's name keys its state and its metrics. It must be unique in the job, and made of
    /// ASCII letters, digits, `-` and `_`.
    pub fn source<S: Source>(&self, name: &str, source: S) -> Stream<S::Item> {
        Stream::from_source(self.graph.clone(), name, source)
    }

    /// Checks the graph, locks and reads the state, and runs the job in the background.
    pub async fn start(self) -> Result<JobHandle, JobError> {
        supervisor::start(self.settings, self.graph).await
    }
}

#[derive(Debug)]
pub(crate) struct Settings {
    pub state_dir: StateDir,
    pub name: Option<String>,
    pub checkpoint_interval: Duration,
    pub channel_capacity: usize,
    pub spill_roots: Vec<PathBuf>,
    pub restart: Option<RestartPolicy>,
    pub parent_token: CancellationToken,
    pub fail_points: Option<FailPoints>,
}

/// The settings of a [`Job`].
#[derive(Debug)]
#[must_use]
pub struct JobBuilder(Settings);

impl JobBuilder {
    /// Names the job in its commits, so that a sink can notice that the job's state was lost
    /// instead of writing everything again. The rules for node names apply.
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.0.name = Some(name.into());
        self
    }

    /// The pause from the end of one checkpoint to the start of the next. The default is 10 s.
    pub fn checkpoint_every(mut self, interval: Duration) -> Self {
        self.0.checkpoint_interval = interval;
        self
    }

    /// How many batches a task may have on their way to another before it waits. The default is 4.
    pub fn channel_capacity(mut self, batches: usize) -> Self {
        self.0.channel_capacity = batches.max(1);
        self
    }

    /// Adds a root for spill directories. Tasks take the roots in turn. Without any, the process's
    /// temp directory is used.
    pub fn spill_root(mut self, root: impl Into<PathBuf>) -> Self {
        self.0.spill_roots.push(root.into());
        self
    }

    /// Restarts from the last checkpoint when a task fails. By default the job fails.
    pub fn restart(mut self, policy: RestartPolicy) -> Self {
        self.0.restart = Some(policy);
        self
    }

    /// Cancels the job when `token` fires. The job never fires it.
    pub fn cancel_on(mut self, token: CancellationToken) -> Self {
        self.0.parent_token = token;
        self
    }

    /// Injects faults into this job.
    #[cfg(feature = "testing")]
    pub fn fail_points(mut self, faults: FailPoints) -> Self {
        self.0.fail_points = Some(faults);
        self
    }

    /// Makes the job, with an empty graph.
    pub fn build(self) -> Job {
        Job { settings: self.0, graph: Arc::default() }
    }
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
    /// Allows this many restarts in one run, after delays from 1 s up to 1 min.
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
