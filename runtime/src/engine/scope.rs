//! Cancellation scopes. Cancelling a job cancels its current attempt, which cancels its tasks.

use std::io;
use std::panic::AssertUnwindSafe;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, OnceLock};

use futures::FutureExt;
use tokio::sync::Notify;
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tracing::{Instrument, Span};

use crate::meter::Meter;
use crate::settings::JobSettings;
use crate::spill::SpillDir;
use crate::{BoxError, JobError, Keys, Metrics, SplitId, TaskError, lock};

/// One run of the graph, from a restore to its end.
#[derive(Debug)]
pub(crate) struct Attempt {
    pub settings: JobSettings,
    pub token: CancellationToken,
    /// Fires when the job is asked to stop.
    pub stopping: CancellationToken,
    /// Notified when a node asks for a checkpoint.
    pub checkpoint_wanted: Notify,
    /// The tasks that may still read their input.
    pub readers: TaskTracker,
    pub metrics: Metrics,
    failure: Mutex<Option<JobError>>,
}

impl Attempt {
    pub(crate) fn new(
        settings: &JobSettings,
        token: CancellationToken,
        stopping: CancellationToken,
        metrics: Metrics,
    ) -> Arc<Self> {
        Arc::new(Self {
            settings: settings.clone(),
            token,
            stopping,
            checkpoint_wanted: Notify::new(),
            readers: TaskTracker::new(),
            metrics,
            failure: Mutex::default(),
        })
    }

    /// Fails the attempt. Only the first error is kept, since errors after a failure or a
    /// cancellation are usually its consequences.
    pub(crate) fn fail(&self, error: JobError) {
        let mut failure = lock(&self.failure);
        if !self.token.is_cancelled() {
            *failure = Some(error);
            self.token.cancel();
        }
    }

    pub(crate) fn take_failure(&self) -> Option<JobError> {
        lock(&self.failure).take()
    }

    pub(crate) fn fail_point(&self, name: &str) -> io::Result<()> {
        self.settings.fail_points.as_ref().map_or(Ok(()), |points| points.check(name))
    }
}

/// What the nodes of one task share, and what must be cleaned up after them.
#[derive(Debug)]
pub(crate) struct TaskScope {
    pub attempt: Arc<Attempt>,
    pub index: usize,
    pub parallelism: usize,
    pub token: CancellationToken,
    /// A child of the attempt's `stopping` token, so that tasks do not contend for one token's
    /// lock.
    pub stopping: CancellationToken,
    pub background: TaskTracker,
    /// Which keys the route in front of this task hashes. A source's task has no such keys.
    pub keys: OnceLock<Keys>,
    pub meter: Arc<Meter>,
    /// The splits that the task's source reads. They are kept up to date once a node has asked.
    pub splits: Mutex<Option<Arc<[SplitId]>>>,
    pub wants_splits: AtomicBool,
    labels: Mutex<Vec<String>>,
    spill_dirs: Mutex<Vec<Arc<SpillDir>>>,
}

impl TaskScope {
    pub(crate) fn new(attempt: Arc<Attempt>, index: usize, parallelism: usize) -> Arc<Self> {
        Arc::new(Self {
            token: attempt.token.child_token(),
            stopping: attempt.stopping.child_token(),
            attempt,
            index,
            parallelism,
            background: TaskTracker::new(),
            keys: OnceLock::new(),
            meter: Arc::default(),
            splits: Mutex::default(),
            wants_splits: AtomicBool::new(false),
            labels: Mutex::default(),
            spill_dirs: Mutex::default(),
        })
    }

    pub(crate) fn label(&self, label: &str) {
        lock(&self.labels).push(label.to_owned());
    }

    pub(crate) fn name(&self) -> String {
        let labels = lock(&self.labels);
        let chain = if labels.is_empty() { "unnamed".to_owned() } else { labels.join(" > ") };
        if self.parallelism == 1 { chain } else { format!("{chain} #{}", self.index) }
    }

    /// Adds a node to the task, and makes its spill directory.
    pub(crate) fn add_node(&self, node: &str) -> Result<Arc<SpillDir>, JobError> {
        let spill = Arc::new(self.attempt.settings.io.create(self.index)?);
        lock(&self.spill_dirs).push(spill.clone());
        self.label(node);
        Ok(spill)
    }

    pub(crate) fn span(&self) -> Span {
        tracing::info_span!("task", name = self.name())
    }

    pub(crate) fn fail(&self, cause: BoxError) {
        self.attempt.fail(JobError::Task { task: self.name(), cause });
    }

    /// Ends the task because of `error`. If the task is already cancelled, the error is taken for a
    /// consequence of that and dropped.
    pub(crate) fn report(&self, error: TaskError) {
        match error {
            TaskError::Failed(cause) if !self.token.is_cancelled() => self.fail(cause),
            _ => self.token.cancel(),
        }
    }

    /// Runs `work` until it ends or the token fires. `None` means that the attempt is over.
    pub(crate) async fn guard<T>(
        &self,
        work: impl Future<Output = Result<T, TaskError>>,
    ) -> Option<T> {
        let work = self.token.run_until_cancelled(work).instrument(self.span());
        match AssertUnwindSafe(work).catch_unwind().await {
            Ok(Some(Ok(value))) if !self.token.is_cancelled() => return Some(value),
            Ok(Some(Err(error))) => self.report(error),
            Err(panic) => self.report(TaskError::from_panic(panic)),
            _ => {}
        }
        self.attempt.token.cancel();
        None
    }

    /// Ends and joins background work, and only then removes the directories that it may use.
    pub(crate) async fn clean_up(&self) {
        self.token.cancel();
        self.background.close();
        self.background.wait().await;
        let dirs = std::mem::take(&mut *lock(&self.spill_dirs));
        let removal = tokio::task::spawn_blocking(move || {
            dirs.iter().filter_map(|dir| dir.remove().err()).collect::<Vec<_>>()
        });
        for error in removal.await.unwrap_or_default() {
            self.fail(error.into());
        }
    }
}

/// Waits for `work`, and turns a panic in it into a job error. The panic may come from the runtime
/// or from a user's operator factory.
pub(crate) async fn joined<T>(work: JoinHandle<T>) -> Result<T, JobError> {
    work.await.map_err(|error| JobError::Task { task: "coordinator".into(), cause: error.into() })
}
