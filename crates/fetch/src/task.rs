//! What the fetches of one task share.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};

use blobflow_runtime::TaskContext;

use super::error::{Fault, LinkError, NullPolicy};
use super::guard::Reach;
use super::metrics::Metrics;
use super::open_file::OpenSource;
use super::outage::Holding;
use super::shared::Shared;
use super::stage::StagingArea;

pub(super) struct Task {
    pub shared: Arc<Shared>,
    pub context: TaskContext,
    pub staging: StagingArea,
    pub metrics: Metrics,
    pub open_source: OpenSource,
    pub policy: NullPolicy,
    pub public_only: Arc<AtomicBool>,
    pub holding: OnceLock<Arc<Holding>>,
}

impl Task {
    /// The reach of the URLs in the list.
    pub fn reach(&self) -> Reach {
        if self.public_only.load(SeqCst) { Reach::PublicList } else { Reach::Anywhere }
    }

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
