//! One task of a node outside a job, on which the test harness is built.

use std::sync::Arc;

use tokio_util::sync::CancellationToken;

use crate::engine::scope::{Attempt, TaskScope};
use crate::{JobBuilder, JobError, Metrics, Saved, Snapshot, TaskContext, TaskError};

/// What the runtime gives to one task of a node.
pub struct TestTask {
    /// The node is named `test`.
    pub context: TaskContext,
    /// What the task restores.
    pub saved: Saved,
    scope: Arc<TaskScope>,
}

impl TestTask {
    /// `restored` has the snapshot of each task of the last run.
    pub fn new(
        JobBuilder(settings): &JobBuilder,
        restored: &[Snapshot],
        index: usize,
        parallelism: usize,
    ) -> Result<Self, JobError> {
        let (token, stopping) = (CancellationToken::new(), CancellationToken::new());
        let attempt = Attempt::new(settings, token, stopping, Metrics::default());
        let scope = TaskScope::new(attempt, index, parallelism);
        let values = restored.iter().map(|snapshot| snapshot.values.clone()).collect();
        let saved = Saved::new(Arc::new(values), index, parallelism);
        Ok(Self { context: TaskContext::new("test", &scope)?, saved, scope })
    }

    /// Lets `save` fill a snapshot, and checks it as a checkpoint would.
    pub fn snapshot(
        &self,
        epoch: u64,
        save: impl FnOnce(&mut Snapshot) -> Result<(), TaskError>,
    ) -> Result<Snapshot, TaskError> {
        let mut snapshot = Snapshot::new(epoch);
        save(&mut snapshot)?;
        self.saved.types.check(&snapshot.values)?;
        Ok(snapshot)
    }

    /// Runs `work`, unless it or the task's background work fails or is cancelled first.
    pub async fn run<T>(
        &self,
        work: impl Future<Output = Result<T, TaskError>>,
    ) -> Result<T, JobError> {
        let result = self.scope.guard(work).await;
        result.ok_or_else(|| self.scope.attempt.take_failure().unwrap_or(JobError::Ended))
    }
}
