//! One task's handle on the fetcher.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use blobflow_runtime::{Cancelled, TaskContext};

use super::admitted::Admitted;
use super::file::Files;
use super::location::Location;
use super::state::{FetcherState, TaskState};
use crate::base::{Metrics, NullPolicy};
use crate::hosts::Holding;
use crate::staging::{Budget, StagingArea};

/// One task's handle on the fetcher, with its own NULL policy and metrics.
#[derive(Clone)]
pub struct Session(Arc<TaskState>);

impl Session {
    pub(crate) fn new(
        shared: Arc<FetcherState>,
        context: &TaskContext,
        policy: NullPolicy,
    ) -> Self {
        let public_only = Arc::new(shared.settings.public_only.into());
        Self::with_budget(shared.budget.clone(), shared, context, policy, public_only)
    }

    pub(crate) fn context(&self) -> &TaskContext {
        &self.0.context
    }

    pub(crate) fn metrics(&self) -> &Metrics {
        &self.0.metrics
    }

    /// A session whose stages may take only `memory` of the fetcher's budget.
    pub fn within(&self, memory: u64) -> Self {
        let TaskState { shared, context, policy, public_only, .. } = &*self.0;
        let (budget, public_only) = (shared.budget.share(memory), public_only.clone());
        Self::with_budget(budget, shared.clone(), context, *policy, public_only)
    }

    /// Turns `public_only` on for the fetches that start from here on, in this session, its clones
    /// and those made by [`Self::within`]. The fetcher's other sessions are not affected.
    pub(crate) fn refuse_private_addresses(&self) {
        // Every fetch asks for this, and a store would have the threads fight over its cache line.
        if !self.0.public_only.load(Ordering::SeqCst) {
            self.0.public_only.store(true, Ordering::SeqCst);
        }
    }

    /// Says that huge spill files will be renamed into BLOB files, so they should be flushed as they grow.
    pub fn expect_adoption(&self) {
        self.0.staging.adopts_spills.store(true, Ordering::Relaxed);
    }

    /// Holds failed elements back during a suspected outage. The caller announces every element.
    pub(crate) fn hold_in_outages(
        &self,
        made_room: impl Fn() + Send + Sync + 'static,
    ) -> Arc<Holding> {
        let TaskState { shared, context, holding, .. } = &*self.0;
        let new = || {
            Holding::new(&shared.outage, context.counter("fetch.held").gauge(), made_room).into()
        };
        holding.get_or_init(new).clone()
    }

    fn with_budget(
        budget: Arc<Budget>,
        shared: Arc<FetcherState>,
        context: &TaskContext,
        policy: NullPolicy,
        public_only: Arc<AtomicBool>,
    ) -> Self {
        let (metrics, files) = (Metrics::new(context), Files::new(context, &shared.settings));
        let (threshold, writes) = (shared.settings.spill_threshold, shared.spill_writes.clone());
        let staging = StagingArea::new(context, budget, threshold, writes);
        Self(Arc::new(TaskState {
            shared,
            context: context.clone(),
            staging,
            metrics,
            files,
            policy,
            public_only,
            holding: OnceLock::new(),
        }))
    }

    /// Waits for a slot at the location's host, and only then for one of the process's.
    pub(crate) async fn admit(&self, location: Location) -> Result<Admitted, Cancelled> {
        let shared = &self.0.shared;
        let is_input = matches!(location, Location::Input(_));
        let (target, range) = location.parse(&shared.settings);
        if is_input || target.may_be_read(&shared.settings) {
            shared.outage.note_url();
        }
        let (hosts, holding) = (&shared.web.hosts, self.0.holding.get().map(Arc::as_ref));
        let queued = target.is_remote().then(|| self.0.metrics.queued.enter());
        let slot = tokio::select! {
            biased;
            slot = hosts.admit(target.host(hosts), holding) => slot?,
            () = self.0.context.token().cancelled() => return Err(Cancelled),
        };
        drop(queued);
        if self.0.context.token().is_cancelled() {
            return Err(Cancelled);
        }
        Ok(Admitted::new(self.0.clone(), target, range, slot))
    }
}
