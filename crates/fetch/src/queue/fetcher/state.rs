//! What the fetches of a process share, and those of one task.

use std::collections::HashSet;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, OnceLock};

use blobflow_runtime::TaskContext;
use tokio::sync::Semaphore;

use super::file::Files;
use super::repeats::Repeats;
use crate::base::{Fault, FetcherConfig, Limits, LinkError, Metrics, NullPolicy};
use crate::hosts::{Holding, OutageGuard};
use crate::http::Web;
use crate::staging::{Budget, StagingArea};
use crate::transform::TransformPool;

pub(crate) struct FetcherState {
    pub settings: Arc<FetcherConfig>,
    pub limits: Limits,
    pub web: Arc<Web>,
    pub budget: Arc<Budget>,
    pub spill_writes: Arc<Semaphore>,
    pub transforms: TransformPool,
    pub outage: Arc<OutageGuard>,
    pub repeats: Arc<Repeats>,
    /// The remedies that have been logged.
    pub hints: Mutex<HashSet<String>>,
}

pub(crate) struct TaskState {
    pub shared: Arc<FetcherState>,
    pub context: TaskContext,
    pub staging: StagingArea,
    pub metrics: Metrics,
    pub files: Arc<Files>,
    pub policy: NullPolicy,
    pub public_only: Arc<AtomicBool>,
    pub holding: OnceLock<Arc<Holding>>,
}

impl TaskState {
    /// The error, if `result` is a fetch failure that is about to become NULL.
    pub fn possible_outage<'a, T>(&self, result: &'a Result<T, Fault>) -> Option<&'a LinkError> {
        let Err(Fault::Link(error)) = result else { return None };
        let is_expected = error.is_missing() || error.is_denied || error.reason().is_filter();
        (!is_expected && self.policy.covers(error)).then_some(error)
    }

    pub fn may_be_outage<T>(&self, result: &Result<T, Fault>) -> bool {
        self.possible_outage(result).is_some()
    }

    pub async fn cancellable<T>(
        &self,
        work: impl Future<Output = Result<T, Fault>>,
    ) -> Result<T, Fault> {
        let finished = self.context.token().run_until_cancelled(work).await;
        finished.unwrap_or(Err(Fault::Cancelled))
    }
}
