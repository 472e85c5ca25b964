//! The services that the runtime gives to each task of a node.

use std::hash::Hash;
use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;
use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use crate::engine::scope::TaskScope;
use crate::spill::SpillDir;
use crate::{
    Cancelled, Clock, Counter, JobError, Latency, Metrics, StateDir, TaskError, task_for_key,
};

/// A task's identity, cancellation token, spill directory and metrics. Clones share them.
#[derive(Clone, Debug)]
pub struct TaskContext(Arc<Inner>);

#[derive(Debug)]
struct Inner {
    node: String,
    scope: Arc<TaskScope>,
    spill: Arc<SpillDir>,
}

impl TaskContext {
    pub(crate) fn new(node: &str, scope: &Arc<TaskScope>) -> Result<Self, JobError> {
        let (spill, scope) = (scope.add_node(node)?, scope.clone());
        Ok(Self(Arc::new(Inner { node: node.to_owned(), scope, spill })))
    }

    /// A context for testing a node outside a job. The node is named `test`.
    ///
    /// # Panics
    /// If no directory can be made in `spill_root`.
    #[cfg(feature = "testing")]
    pub fn for_test(spill_root: impl AsRef<Path>, faults: crate::FailPoints) -> Self {
        let job = crate::Job::builder(spill_root.as_ref()).spill_root(spill_root.as_ref());
        let task = crate::TestTask::new(&job.fail_points(faults), &[], 0, 1);
        task.expect("the spill root is writable").context
    }

    pub(crate) fn scope(&self) -> &TaskScope {
        &self.0.scope
    }

    /// For how long this task could not read, because its later steps or tasks had work or no room.
    pub fn backpressure(&self) -> Duration {
        let task = self.0.scope.meter.read();
        task.busy.iter().skip(1).map(|(_, time)| *time).sum::<Duration>() + task.held_back
    }

    /// The node's name.
    pub fn node(&self) -> &str {
        &self.0.node
    }

    /// Which of the node's tasks this is, from 0.
    pub fn index(&self) -> usize {
        self.0.scope.index
    }

    /// How many tasks the node has.
    pub fn parallelism(&self) -> usize {
        self.0.scope.parallelism
    }

    /// Where the job keeps its checkpoints. No two jobs share this, so it identifies the job.
    pub fn state_dir(&self) -> &StateDir {
        &self.0.scope.attempt.settings.state_dir
    }

    /// Whether routing by hash sends `key` to this task.
    ///
    /// The job fails if the route in front of this task does not hash keys of this kind. See
    /// [`Keys`](crate::Keys).
    pub fn owns(&self, key: &impl Hash) -> bool {
        let keys = self.0.scope.keys.get().filter(|_| self.parallelism() > 1);
        if let Some(mismatch) = keys.and_then(|keys| keys.mismatch(key)) {
            self.0.scope.report(TaskError::failed(format!(
                "`{}` restores its keys with `owns`, and the route in front of it {mismatch}, so \
                 state would be lost; route with `Router::hash` or `Router::hash_rows` on that key",
                self.node()
            )));
        }
        task_for_key(key, self.parallelism()) == self.index()
    }

    /// The token that is cancelled when the task must end. Cancelling it yourself cancels the job.
    pub fn token(&self) -> &CancellationToken {
        &self.0.scope.token
    }

    /// Returns once the job is asked to [stop](crate::JobHandle::stop). It never returns if the job
    /// finishes, fails or is cancelled instead. It is cancel-safe.
    ///
    /// After a stop request the task keeps running until the last checkpoint, which may take a
    /// while. Background work can quit early, so that it does not compete with that checkpoint for
    /// the disk. The node must then save the abandoned records as unfinished. It must neither wait
    /// for them nor report [`Load::Idle`](crate::Load::Idle).
    ///
    /// ```
    /// # use blobflow_runtime::{TaskContext, TaskError};
    /// # async fn prefetch() -> Result<(), TaskError> { Ok(()) }
    /// # fn start(context: &TaskContext) {
    /// let task = context.clone();
    /// context.spawn(async move {
    ///     tokio::select! {
    ///         () = task.stopping() => Ok(()),
    ///         result = prefetch() => result,
    ///     }
    /// });
    /// # }
    /// ```
    pub fn stopping(&self) -> impl Future<Output = ()> + Send {
        self.0.scope.stopping.cancelled()
    }

    /// Asks for a checkpoint now, and does not wait for it. It suits a source whose start would be
    /// another one after a kill, such as "the newest record".
    pub fn request_checkpoint(&self) {
        self.0.scope.attempt.checkpoint_wanted.notify_one();
    }

    /// A private directory that is removed when the task ends, however it ends. Never name its
    /// files in a checkpoint.
    pub fn spill_dir(&self) -> &Path {
        self.0.spill.path()
    }

    /// The job's processing time. A node that reads it here can be tested with a manual clock.
    pub fn clock(&self) -> &Clock {
        &self.0.scope.attempt.settings.clock
    }

    /// All of the job's metrics.
    pub fn metrics(&self) -> &Metrics {
        &self.0.scope.attempt.metrics
    }

    /// The counter `NODE.name`, which the node's tasks share.
    pub fn counter(&self, name: &str) -> Counter {
        self.metrics().counter(&format!("{}.{name}", self.node()))
    }

    /// The histogram `NODE.name`, which the node's tasks share.
    pub fn latency(&self, name: &str) -> Latency {
        self.metrics().latency(&format!("{}.{name}", self.node()))
    }

    /// Returns the error that a test has injected at the fail point `name`, if any.
    pub fn fail_point(&self, name: &str) -> io::Result<()> {
        self.0.scope.attempt.fail_point(name)
    }

    /// Runs `work` in the background. Its error or panic ends the task, and it is dropped when the
    /// task ends.
    pub fn spawn(&self, work: impl Future<Output = Result<(), TaskError>> + Send + 'static) {
        self.spawn_boxed(Box::pin(work));
    }

    /// Not generic, or Tokio's machinery for a task would be compiled again for each caller.
    fn spawn_boxed(&self, work: BoxFuture<'static, Result<(), TaskError>>) {
        let scope = self.0.scope.clone();
        let supervised = async move {
            let work = AssertUnwindSafe(work).catch_unwind();
            match scope.token.run_until_cancelled(work).await {
                Some(Ok(Err(error))) => scope.report(error),
                Some(Err(panic)) => scope.report(TaskError::from_panic(panic)),
                Some(Ok(Ok(()))) | None => {}
            }
        };
        self.0.scope.background.spawn(supervised.in_current_span());
    }

    /// Runs `work` on a thread that may block, and waits until it returns or the task is cancelled.
    ///
    /// The work cannot be aborted and the task waits for it before it ends, so long work must check
    /// [`TaskContext::token`] between chunks. Its panic fails the task, even if nobody waits
    /// for the result any more.
    pub async fn blocking<R: Send + 'static>(
        &self,
        work: impl FnOnce() -> R + Send + 'static,
    ) -> Result<R, Cancelled> {
        let (sender, mut result) = oneshot::channel();
        self.blocking_boxed(Box::new(move || drop(sender.send(work())))).await?;
        result.try_recv().map_err(|_| Cancelled)
    }

    async fn blocking_boxed(&self, work: Box<dyn FnOnce() + Send>) -> Result<(), Cancelled> {
        if self.token().is_cancelled() {
            return Err(Cancelled);
        }
        // The clone also keeps the spill directory alive if the async runtime shuts down first.
        let (context, span) = (self.clone(), tracing::Span::current());
        let thread = self.0.scope.background.spawn_blocking(move || {
            catch_unwind(AssertUnwindSafe(|| span.in_scope(work)))
                .map_err(|panic| context.0.scope.report(TaskError::from_panic(panic)))
        });
        match self.token().run_until_cancelled(thread).await {
            Some(Ok(Ok(()))) => Ok(()),
            _ => Err(Cancelled),
        }
    }
}
