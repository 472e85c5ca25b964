//! Building and starting a job.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use tokio_util::sync::CancellationToken;

use crate::engine::graph::Graph;
use crate::engine::source_input::Positions;
use crate::engine::supervisor;
use crate::settings::{JobSettings, RestartPolicy};
use crate::spill::{IoManager, SpillDir};
use crate::store::Savepoint;
use crate::{Clock, JobError, JobHandle, Source, StateBackend, StateDir, Stream};

/// A dataflow graph with its settings. The [crate's example](crate) builds and runs one.
pub struct Job {
    settings: JobSettings,
    pub(crate) graph: Arc<Graph>,
}

impl Job {
    /// Begins a job that keeps its checkpoints in `state_dir` and resumes from them.
    pub fn builder(state_dir: impl Into<StateDir>) -> JobBuilder {
        JobBuilder(JobSettings {
            state_dir: state_dir.into(),
            name: None,
            checkpoint_interval: Duration::from_secs(10),
            channel_capacity: 4,
            io: IoManager::default(),
            restart: None,
            parent_token: CancellationToken::new(),
            clock: Clock::default(),
            dropped_nodes: Default::default(),
            backend: None,
            savepoint: None,
            fail_points: None,
        })
    }

    /// Adds a source that runs as one task.
    ///
    /// The name identifies the node's state in checkpoints, and its metrics. It must be unique in
    /// the job, and made of ASCII letters, digits, `-` and `_`.
    pub fn source<S: Source>(&self, name: &str, source: S) -> Stream<S::Item> {
        Stream::from_sources(self.graph.clone(), name, vec![source], Positions::OF_ONE_TASK)
    }

    /// A spill directory for work that comes before the start.
    #[doc(hidden)]
    pub fn spill_dir(&self) -> Result<SpillDir, JobError> {
        self.settings.io.sweep();
        self.settings.io.create(0)
    }

    /// Checks the graph, locks and reads the state, and runs the job in the background.
    pub async fn start(self) -> Result<JobHandle, JobError> {
        supervisor::start(self.settings, self.graph).await
    }
}

/// The settings of a [`Job`].
#[derive(Debug)]
#[must_use]
pub struct JobBuilder(pub(crate) JobSettings);

impl JobBuilder {
    /// Names the job in its commits, so that a sink can notice that the job's state was lost
    /// instead of writing everything again. The rules for node names apply.
    ///
    /// The default comes from the state folder's path, so a job whose state may move needs a name.
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.0.name = Some(name.into());
        self
    }

    /// The pause from the end of one checkpoint to the start of the next. The default is 10 s.
    pub fn checkpoint_every(mut self, interval: Duration) -> Self {
        self.0.checkpoint_interval = interval;
        self
    }

    /// How many batches may be in flight from one task to another before the sender waits. The
    /// default is 4.
    pub fn channel_capacity(mut self, batches: usize) -> Self {
        self.0.channel_capacity = batches.max(1);
        self
    }

    /// Adds a folder in which tasks make their spill directories. With several, tasks are assigned
    /// to them round-robin. With none, the process's temp directory is used.
    pub fn spill_root(mut self, root: impl Into<PathBuf>) -> Self {
        self.0.io.chosen_roots.push(root.into());
        self
    }

    /// Restarts from the last checkpoint when a task fails. By default the job fails.
    pub fn restart(mut self, policy: RestartPolicy) -> Self {
        self.0.restart = Some(policy);
        self
    }

    /// Cancels the job when `token` is cancelled. The job itself never cancels `token`.
    pub fn cancel_on(mut self, token: CancellationToken) -> Self {
        self.0.parent_token = token;
        self
    }

    /// Sets the clock that timers follow. The pause between checkpoints is always in real time.
    pub fn clock(mut self, clock: Clock) -> Self {
        self.0.clock = clock;
        self
    }

    /// Lets the job start without `node`, and discards all that the node saved, including records
    /// that it had not finished or committed. A node that saved nothing can go without this.
    pub fn drop_state(mut self, node: impl Into<String>) -> Self {
        self.0.dropped_nodes.insert(node.into());
        self
    }

    /// Lets keyed state outgrow memory, into the tasks' [spill directories](Self::spill_root).
    /// Checkpoints are the same with any backend or none.
    pub fn keyed_state(mut self, backend: impl StateBackend) -> Self {
        self.0.backend = Some(Arc::new(backend));
        self
    }

    /// Starts from the [savepoint](JobHandle::savepoint) `name` of the job in `state_dir`.
    ///
    /// This job needs a new state folder. Once it has a checkpoint there, it resumes from that.
    pub fn start_from(mut self, state_dir: impl Into<StateDir>, name: &str) -> Self {
        self.0.savepoint = Some(Savepoint::new(state_dir.into(), name));
        self
    }

    /// Injects faults into this job.
    #[cfg(feature = "testing")]
    pub fn fail_points(mut self, faults: crate::FailPoints) -> Self {
        self.0.fail_points = Some(faults);
        self
    }

    /// Makes the job, with an empty graph.
    pub fn build(self) -> Job {
        Job { settings: self.0, graph: Arc::default() }
    }
}
