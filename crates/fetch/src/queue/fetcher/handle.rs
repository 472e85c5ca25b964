//! The handle on what all the fetches of a process share.

use std::fmt;
use std::sync::Arc;

use blobflow_runtime::TaskContext;
use tokio::sync::Semaphore;

use super::session::Session;
use super::state::FetcherState;
use crate::base::{FetcherConfig, Limits, NullPolicy, SettingError, default_concurrency};
use crate::hosts::{FailuresByHost, OutageGuard};
use crate::http::{Web, is_public_list};
use crate::staging::Budget;
use crate::transform::TransformPool;

/// The concurrency limits, connections and memory budget for fetching. Clones share them, so make one for
/// the process and give it to every operator that fetches.
#[derive(Clone)]
pub struct Fetcher(pub(crate) Arc<FetcherState>);

impl Fetcher {
    pub(crate) fn new(
        settings: FetcherConfig,
        failures: FailuresByHost,
    ) -> Result<Self, SettingError> {
        let wanted = settings.concurrency.unwrap_or(default_concurrency(settings.memory));
        let limits = Limits::of_process(wanted);
        if limits.fetches < wanted {
            tracing::info!("`ulimit -n` leaves room for {} fetches at once", limits.fetches);
        }
        let (budget, settings) = (Budget::new(settings.memory), Arc::new(settings));
        Ok(Self(Arc::new(FetcherState {
            web: Web::new(&settings, limits, failures)?.into(),
            transforms: TransformPool::new(settings.memory, &budget),
            budget,
            spill_writes: Semaphore::new(limits.spill_writes).into(),
            outage: OutageGuard::new(settings.max_failure_ratio, 8 * settings.backoff).into(),
            limits,
            settings,
        })))
    }

    /// Up to `count` hosts with the most missing objects and fetch failures, worst first.
    /// The counts are exact for up to 4,096 failing hosts, and lower bounds beyond that.
    pub fn top_failing_hosts(&self, count: usize) -> Vec<(String, u64)> {
        self.0.web.hosts.top_failing(count)
    }

    /// A handle through which one task's `RowQueue` fetches.
    pub(crate) fn session(&self, context: &TaskContext, policy: NullPolicy) -> Session {
        Session::new(self.0.clone(), context, policy)
    }

    /// Whether a list that starts with these URLs is public, or else internal: over nine in ten of
    /// its rows are private. `None` if they do not show it, because none is HTTP or too few names
    /// resolve. It takes three seconds at most, and later fetches share its look-ups.
    pub(crate) async fn are_hosts_public(&self, urls: &[String]) -> Option<bool> {
        is_public_list(&self.0.web, urls).await
    }

    /// The most fetches in flight, after fitting them to the limit on open files.
    #[doc(hidden)]
    pub fn concurrency(&self) -> usize {
        self.0.limits.fetches
    }

    /// How many rows a queue should start at once. It is far above the concurrency, so that rows for
    /// idle hosts can overtake those that wait for a busy one.
    ///
    /// It is 16,384 rows, raised or lowered to stay between 4 and 16 for each fetch in flight. Up
    /// to four times as many rows that wait for a slow, throttled or down host do not count.
    #[doc(hidden)]
    pub fn look_ahead(&self) -> usize {
        16_384.clamp(4 * self.concurrency(), 16 * self.concurrency())
    }

    /// The budget for staged bodies, in bytes.
    #[doc(hidden)]
    pub fn memory(&self) -> u64 {
        self.0.settings.memory
    }
}

impl fmt::Debug for Fetcher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Fetcher").field("concurrency", &self.concurrency()).finish_non_exhaustive()
    }
}
