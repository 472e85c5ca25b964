//! Schedules fetches by host, so that a slow or busy host delays only its own URLs.
//!
//! A fetch needs two permits, called slots: one of its host's, and one of the whole process's.

use std::borrow::Cow;
use std::collections::HashMap;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use blobflow_runtime::{Cancelled, lock};
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, sleep_until};
use tokio_util::sync::CancellationToken;
use url::{Position, Url};

use super::health::Health;
use super::outage::Holding;
use super::pace::{Allowance, Pace};
use crate::base::{FetcherConfig, Limits, LinkError, Reason, authority};

/// How many idle hosts keep their state, such as their request rate.
const REMEMBERED: usize = 8192;
const FAILING_COUNTED: usize = 4096;

/// What a protocol keeps for each host.
pub(crate) trait HostCache: Default {
    /// Whether the host must be remembered, however long it has been idle.
    fn is_in_use(&self) -> bool;
}

/// One scheme, host name and port.
pub(crate) struct Host<S> {
    pub key: Arc<str>,
    pub site: S,
    slots: Arc<Semaphore>,
    pace: Mutex<Pace>,
    health: Mutex<Health>,
    unanswered: AtomicUsize,
    /// Signalled when the host dies or revives, when a pause or a probe ends early, and when its
    /// last request in flight ends.
    pub changed: Notify,
    /// Fires once the host has kept a request waiting. Its queued rows are parked from then on.
    slow: CancellationToken,
    /// Held by the one element that finds out whether the host is down.
    pub prober: tokio::sync::Mutex<()>,
    /// Requests to a rate-limited host queue on this lock, and start one at a time.
    turnstile: tokio::sync::Mutex<()>,
}

impl<S> Host<S> {
    pub fn pace(&self) -> MutexGuard<'_, Pace> {
        lock(&self.pace)
    }

    pub fn health(&self) -> MutexGuard<'_, Health> {
        lock(&self.health)
    }

    pub fn mark_slow(&self) {
        self.slow.cancel();
    }

    /// Waits until `look` finds something, and looks again at each change.
    async fn until<T>(&self, look: impl Fn() -> Option<T>) -> T {
        loop {
            let changed = self.changed.notified();
            if let Some(found) = look() {
                return found;
            }
            changed.await;
        }
    }

    /// Waits until the host counts as dead, and returns why.
    pub async fn death(&self) -> LinkError {
        self.until(|| self.health().death(Instant::now()).cloned()).await
    }

    /// Counts a request as in flight, until the result is dropped.
    pub fn in_flight(&self) -> impl Drop {
        self.unanswered.fetch_add(1, SeqCst);
        scopeguard::guard(self, |host| {
            if host.unanswered.fetch_sub(1, SeqCst) == 1 {
                host.changed.notify_waiters();
            }
        })
    }

    /// Whether the host was closed for its answers, and more are still to come. Refusals arrive
    /// sooner than objects, so the first few may say nothing about the rest.
    pub fn may_reopen(&self) -> bool {
        let reason = self.health().death(Instant::now()).map(LinkError::reason);
        matches!(reason, Some(Reason::Http4xx | Reason::Http5xx))
            && self.unanswered.load(SeqCst) > 0
    }

    pub async fn until_decided(&self) {
        self.until(|| (!self.may_reopen()).then_some(())).await
    }

    /// Whether requests must start one at a time. A dead host's rows fail without waiting.
    fn is_metered(&self) -> bool {
        let (now, health) = (Instant::now(), self.health());
        (health.is_probed || self.pace().is_metered(now)) && health.death(now).is_none()
    }

    async fn until_due(&self, is_probe: bool) {
        loop {
            let changed = self.changed.notified();
            if !self.is_metered() {
                return;
            }
            if !is_probe && self.health().is_probed {
                changed.await;
                continue;
            }
            let Some(due) = self.pace().due(Instant::now()) else { return };
            let _ = tokio::time::timeout_at(due, changed).await;
        }
    }

    /// Waits for one of the host's slots. Behind a slow host, the element counts as parked.
    async fn queue_for_slot(&self, holding: Option<&Holding>) -> Option<OwnedSemaphorePermit> {
        let park = async {
            self.slow.cancelled().await;
            let _parked = holding.map(Holding::park);
            std::future::pending().await
        };
        tokio::select! {
            biased;
            slot = self.slots.clone().acquire_owned() => slot.ok(),
            never = park => never,
        }
    }
}

pub(crate) struct Hosts<S> {
    table: Mutex<Table<S>>,
    slots: Arc<Semaphore>,
    /// For requests that a host has not answered yet. They hold a connection, but no body.
    waiting_slots: Arc<Semaphore>,
    rate: Option<Mutex<Allowance>>,
    slots_per_host: usize,
    least_gap: Duration,
    pub failures: FailuresByHost,
}

pub(crate) type FailuresByHost = Arc<Mutex<HashMap<String, u64>>>;

struct Table<S> {
    /// Each host, with the value of `tick` at its latest use.
    hosts: HashMap<Arc<str>, (Arc<Host<S>>, usize)>,
    tick: usize,
    sweep_at: usize,
}

impl<S: HostCache> Hosts<S> {
    pub fn new(settings: &FetcherConfig, limits: Limits, failures: FailuresByHost) -> Self {
        let gap = settings.host_rate.map_or(0.0, |rate| rate.recip().min(1e9));
        Self {
            table: Mutex::new(Table { hosts: HashMap::new(), tick: 0, sweep_at: 2 * REMEMBERED }),
            slots: Arc::new(Semaphore::new(limits.fetches)),
            waiting_slots: Arc::new(Semaphore::new(limits.waiting())),
            rate: settings.rate.map(|rate| Allowance::new(rate, Instant::now()).into()),
            slots_per_host: settings.host_concurrency.min(limits.fetches),
            least_gap: Duration::from_secs_f64(gap),
            failures,
        }
    }

    /// Stands for the locations that have no URL, such as all local files.
    pub fn unpaced(&self, key: &str) -> Arc<Host<S>> {
        self.named(key, Duration::ZERO)
    }

    pub fn of_url(&self, url: &Url) -> Arc<Host<S>> {
        let key = match url[Position::BeforeUsername..Position::BeforeHost].is_empty() {
            true => Cow::Borrowed(&url[..Position::AfterPort]),
            false => Cow::Owned(format!("{}://{}", url.scheme(), authority(url))),
        };
        self.named(&key, self.least_gap)
    }

    fn named(&self, key: &str, least_gap: Duration) -> Arc<Host<S>> {
        let table = &mut *lock(&self.table);
        table.tick += 1;
        let tick = table.tick;
        if let Some((host, used)) = table.hosts.get_mut(key) {
            *used = tick;
            return host.clone();
        }
        if table.hosts.len() >= table.sweep_at {
            table.hosts.retain(|_, (host, used)| {
                Arc::strong_count(host) > 1 || host.site.is_in_use() || tick - *used < REMEMBERED
            });
            table.sweep_at = table.hosts.len() + REMEMBERED;
        }
        let host = Arc::new(Host {
            key: key.into(),
            site: S::default(),
            slots: Arc::new(Semaphore::new(self.slots_per_host)),
            pace: Mutex::new(Pace::new(least_gap)),
            health: Mutex::default(),
            unanswered: AtomicUsize::new(0),
            changed: Notify::new(),
            slow: CancellationToken::new(),
            prober: tokio::sync::Mutex::new(()),
            turnstile: tokio::sync::Mutex::new(()),
        });
        table.hosts.insert(host.key.clone(), (host.clone(), tick));
        host
    }

    pub async fn admit(
        &self,
        host: Arc<Host<S>>,
        holding: Option<&Holding>,
    ) -> Result<Slot<S>, Cancelled> {
        let at_host = match host.slots.clone().try_acquire_owned() {
            Ok(slot) => slot,
            Err(_) => host.queue_for_slot(holding).await.ok_or(Cancelled)?,
        };
        let mut slot =
            Slot { host: host.clone(), at_host: Some(at_host), overall: None, keep: false };
        if !host.is_metered() && self.rate.is_none() {
            slot.overall = self.slots.clone().try_acquire_owned().ok();
        }
        if slot.overall.is_none() {
            // Boxed, since thousands of elements wait above and only a few get here.
            Box::pin(self.take_turn(&mut slot, &host)).await;
        }
        Ok(slot)
    }

    /// Waits until `host` may be sent a request, and leaves `slot` with one of the process's slots.
    pub async fn take_turn(&self, slot: &mut Slot<S>, host: &Host<S>) {
        if !host.is_metered() {
            self.take_process_turn(slot).await;
            if !host.is_metered() {
                return;
            }
        }
        host.mark_slow();
        slot.step_aside();
        // An element that keeps its slot must not queue behind one that is waiting for a slot.
        let _first_in_line = if slot.keep { None } else { Some(host.turnstile.lock().await) };
        host.until_due(false).await;
        self.take_process_turn(slot).await;
        host.pace().start(Instant::now());
    }

    /// Like [`Self::take_turn`], but passes the requests that wait for the probe's result.
    pub async fn take_probe_turn(&self, slot: &mut Slot<S>, host: &Host<S>) {
        host.until_due(true).await;
        self.take_process_turn(slot).await;
        host.pace().start(Instant::now());
    }

    async fn take_process_turn(&self, slot: &mut Slot<S>) {
        if slot.overall.is_none() {
            slot.overall = self.slots.clone().acquire_owned().await.ok();
        }
        if let Some(rate) = &self.rate {
            let due = lock(rate).book(1, Instant::now());
            sleep_until(due).await;
        }
    }

    /// Trades the process's slot for a waiting slot, if one is free.
    pub fn wait_aside(&self, slot: &mut Slot<S>) {
        if let (false, Ok(waiting)) = (slot.keep, self.waiting_slots.clone().try_acquire_owned()) {
            slot.overall = Some(waiting);
        }
    }

    /// The slots for a second request beside one that is unanswered, if every limit allows it now.
    pub fn spare_slots(&self, host: &Host<S>) -> Option<[OwnedSemaphorePermit; 2]> {
        if host.is_metered() || self.rate.is_some() {
            return None;
        }
        let at_host = host.slots.clone().try_acquire_owned().ok()?;
        Some([at_host, self.waiting_slots.clone().try_acquire_owned().ok()?])
    }

    pub fn count_failure(&self, url: &Url) {
        let mut failing = lock(&self.failures);
        *failing.entry(authority(url).to_owned()).or_default() += 1;
        if failing.len() > 2 * FAILING_COUNTED {
            *failing = worst(failing.drain().collect(), FAILING_COUNTED).into_iter().collect();
        }
    }

    pub fn top_failing(&self, count: usize) -> Vec<(String, u64)> {
        worst(lock(&self.failures).clone().into_iter().collect(), count)
    }
}

fn worst(mut hosts: Vec<(String, u64)>, count: usize) -> Vec<(String, u64)> {
    hosts.sort_unstable_by(|a, b| b.1.cmp(&a.1).then_with(|| a.0.cmp(&b.0)));
    hosts.truncate(count);
    hosts
}

/// The two permits of one fetch: its host's and the process's.
pub(crate) struct Slot<S> {
    /// Keeps the host from being evicted, which would reset its count of fetches.
    pub host: Arc<Host<S>>,
    at_host: Option<OwnedSemaphorePermit>,
    overall: Option<OwnedSemaphorePermit>,
    keep: bool,
}

impl<S> Slot<S> {
    /// Gives up the process's slot during a wait, so that another host can use it. `take_turn` gets one back.
    pub fn step_aside(&mut self) {
        if !self.keep {
            self.overall = None;
        }
    }

    pub fn keep_while_waiting(&mut self) {
        self.keep = true;
    }

    /// Frees both slots, once the element will send no more requests.
    pub fn release(&mut self) {
        (self.at_host, self.overall) = (None, None);
    }
}
