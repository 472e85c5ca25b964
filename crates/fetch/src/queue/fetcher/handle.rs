//! The handle on what all the fetches of a process share.

use std::fmt;
use std::io;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use blobflow_runtime::TaskContext;
use bytes::Bytes;
use tokio::sync::Semaphore;

use super::repeats::RepeatedBody;
use super::session::Session;
use super::state::FetcherState;
use crate::base::{FetcherConfig, Limits, NullPolicy, SettingError, default_concurrency};
use crate::hosts::OutageGuard;
use crate::http::{ServedList, Web, is_public_list, read_list};
use crate::staging::Budget;
use crate::transform::TransformPool;

/// The concurrency limits, connections and memory budget for fetching. Clones share them, so make one for
/// the process and give it to every operator that fetches.
#[derive(Clone)]
pub struct Fetcher(pub(crate) Arc<FetcherState>);

impl Fetcher {
    /// It counts failures and repeats together with its `parent`.
    pub(crate) fn new(
        settings: FetcherConfig,
        parent: Option<&Self>,
    ) -> Result<Self, SettingError> {
        let counts = parent.map(|it| (it.0.web.hosts.failures.clone(), it.0.repeats.clone()));
        let (failures, repeats) = counts.unwrap_or_default();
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
            repeats,
            hints: Default::default(),
            limits,
            settings,
        })))
    }

    /// Up to `count` hosts with the most missing objects and fetch failures, worst first.
    /// The counts are exact for up to 4,096 failing hosts, and lower bounds beyond that.
    pub fn top_failing_hosts(&self, count: usize) -> Vec<(String, u64)> {
        self.0.web.hosts.top_failing(count)
    }

    /// The body that was fetched most often, if that was 20 times or more. It is likely to be a
    /// placeholder. Bodies that spilled are not counted, and a rare one among many may be missed.
    pub fn most_repeated_body(&self) -> Option<RepeatedBody> {
        self.0.repeats.most()
    }

    /// Asks for a range of the list at `url`, and gives `to` what comes.
    #[doc(hidden)]
    pub async fn read_list(
        &self,
        url: &url::Url,
        range: Range<u64>,
        to: &mut (dyn FnMut(Bytes) -> io::Result<()> + Send),
    ) -> io::Result<ServedList> {
        read_list(&self.0.web, url, range, to).await
    }

    /// The folders that lists may name.
    #[doc(hidden)]
    pub fn allowed_dirs(&self) -> &[PathBuf] {
        &self.0.settings.allowed_dirs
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
