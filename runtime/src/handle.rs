//! Controlling a running job.

use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinHandle;
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::engine::coordinator::Request;
use crate::{JobError, Metrics, Outcome};

/// A running job. Dropping the handle cancels the job.
#[derive(Debug)]
#[must_use = "dropping the handle cancels the job"]
pub struct JobHandle {
    pub(crate) requests: mpsc::UnboundedSender<Request>,
    pub(crate) stopping: CancellationToken,
    pub(crate) token: CancellationToken,
    pub(crate) metrics: Metrics,
    pub(crate) supervisor: JoinHandle<Result<Outcome, JobError>>,
    pub(crate) _cancel_on_drop: DropGuard,
}

impl JobHandle {
    /// Takes a checkpoint now, commits it, and returns its epoch.
    ///
    /// Fails with [`JobError::Ended`] if the job ends first.
    pub async fn checkpoint(&self) -> Result<u64, JobError> {
        self.request(None).await
    }

    /// Takes a checkpoint now, and keeps a copy in the state folder under `name`, from which
    /// another job can [start](crate::JobBuilder::start_from). The rules for node names apply.
    pub async fn savepoint(&self, name: &str) -> Result<u64, JobError> {
        self.request(Some(name.to_owned())).await
    }

    async fn request(&self, savepoint: Option<String>) -> Result<u64, JobError> {
        let (reply, epoch) = oneshot::channel();
        self.requests.send(Request { savepoint, reply }).map_err(|_| JobError::Ended)?;
        // A request that is sent just as the job ends stays in the channel, with no one to drop it.
        tokio::select! {
            biased;
            epoch = epoch => epoch.map_err(|_| JobError::Ended)?,
            () = self.ended() => Err(JobError::Ended),
        }
    }

    /// Asks the job to take a last checkpoint, commit it and end. Work in flight is abandoned, and
    /// its records wait in the checkpoint for the next run.
    pub fn stop(&self) {
        self.stopping.cancel();
    }

    /// Asks the job to end at once, with no further commit.
    pub fn cancel(&self) {
        self.token.cancel();
    }

    /// The job's live metrics. A clone stays readable after the job has ended.
    pub fn metrics(&self) -> &Metrics {
        &self.metrics
    }

    /// Returns once the job has ended. It is cancel-safe and leaves the handle usable, so it can be
    /// raced with a signal or a timer.
    pub async fn ended(&self) {
        self.requests.closed().await;
    }

    /// Waits until every task has ended and cleaned up.
    pub async fn wait(self) -> Result<Outcome, JobError> {
        match self.supervisor.await {
            Ok(ending) => ending,
            Err(error) if error.is_cancelled() => Ok(Outcome::Cancelled),
            Err(error) => Err(JobError::Task { task: "coordinator".into(), cause: error.into() }),
        }
    }
}
