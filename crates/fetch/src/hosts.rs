//! Schedules fetches by host, so that a slow or busy host delays only its own URLs.
//!
//! A fetch needs two permits, called slots: one of its host's, and one of the whole process's.

use std::borrow::Cow;
use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use blobflow_runtime::Cancelled;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, sleep_until};
use url::{Position, Url};

use super::http::Site;
use super::pace::Pace;
use super::settings::Settings;
use super::target::{Target, authority};
use blobflow_runtime::lock;

/// How many idle hosts keep their state, such as their request rate.
const REMEMBERED: usize = 8192;
const FAILING_COUNTED: usize = 4096;

/// One scheme, host name and port.
pub(super) struct Host {
    pub key: Arc<str>,
    pub site: Site,
    slots: Arc<Semaphore>,
    pace: Mutex<Pace>,
    /// Requests to a rate-limited host queue on this lock, and start one at a time.
    turnstile: tokio::sync::Mutex<()>,
}

impl Host {
    pub fn pace(&self) -> MutexGuard<'_, Pace> {
        lock(&self.pace)
    }

    async fn until_due(&self) {
        loop {
            let Some(due) = self.pace().due(Instant::now()) else { return };
            sleep_until(due).await;
        }
    }
}

pub(super) struct Hosts {
    table: Mutex<Table>,
    slots: Arc<Semaphore>,
    slots_per_host: usize,
    least_gap: Duration,
    pub failures: FailuresByHost,
}

pub(super) type FailuresByHost = Arc<Mutex<HashMap<String, u64>>>;

struct Table {
    /// Each host, with the value of `tick` at its latest use.
    hosts: HashMap<Arc<str>, (Arc<Host>, usize)>,
    tick: usize,
    sweep_at: usize,
}

impl Hosts {
    pub fn new(settings: &Settings, concurrency: usize, failures: FailuresByHost) -> Self {
        let gap = settings.host_rate.map_or(0.0, |rate| rate.recip().min(1e9));
        Self {
            table: Mutex::new(Table { hosts: HashMap::new(), tick: 0, sweep_at: 2 * REMEMBERED }),
            slots: Arc::new(Semaphore::new(concurrency)),
            slots_per_host: settings.host_concurrency.min(concurrency),
            least_gap: Duration::from_secs_f64(gap),
            failures,
        }
    }

    pub fn of(&self, target: &Target) -> Arc<Host> {
        match target {
            Target::Http(url) | Target::Custom(url, _) => self.of_url(url),
            Target::File(_) => self.named("file", Duration::ZERO),
            Target::Inline(_) | Target::Invalid { .. } => self.named("", Duration::ZERO),
        }
    }

    pub fn of_url(&self, url: &Url) -> Arc<Host> {
        let key = match url[Position::BeforeUsername..Position::BeforeHost].is_empty() {
            true => Cow::Borrowed(&url[..Position::AfterPort]),
            false => Cow::Owned(format!("{}://{}", url.scheme(), authority(url))),
        };
        self.named(&key, self.least_gap)
    }

    fn named(&self, key: &str, least_gap: Duration) -> Arc<Host> {
        let table = &mut *lock(&self.table);
        table.tick += 1;
        let tick = table.tick;
        if let Some((host, used)) = table.hosts.get_mut(key) {
            *used = tick;
            return host.clone();
        }
        if table.hosts.len() >= table.sweep_at {
            table.hosts.retain(|_, (host, used)| {
                Arc::strong_count(host) > 1 || host.site.has_client() || tick - *used < REMEMBERED
            });
            table.sweep_at = table.hosts.len() + REMEMBERED;
        }
        let host = Arc::new(Host {
            key: key.into(),
            site: Site::default(),
            slots: Arc::new(Semaphore::new(self.slots_per_host)),
            pace: Mutex::new(Pace::new(least_gap)),
            turnstile: tokio::sync::Mutex::new(()),
        });
        table.hosts.insert(host.key.clone(), (host.clone(), tick));
        host
    }

    pub async fn admit(&self, host: Arc<Host>) -> Result<Slot, Cancelled> {
        let at_host = Some(host.slots.clone().acquire_owned().await.map_err(|_| Cancelled)?);
        let mut slot = Slot { _host: host.clone(), at_host, overall: None, keep: false };
        if !host.pace().is_metered(Instant::now()) {
            slot.overall = self.slots.clone().try_acquire_owned().ok();
        }
        if slot.overall.is_none() {
            // Boxed, since thousands of elements wait above and only a few get here.
            Box::pin(self.take_turn(&mut slot, &host)).await;
        }
        Ok(slot)
    }

    /// Waits until `host` may be sent a request, and leaves `slot` with one of the process's slots.
    pub async fn take_turn(&self, slot: &mut Slot, host: &Host) {
        let is_metered = || host.pace().is_metered(Instant::now());
        if slot.overall.is_none() && !is_metered() {
            slot.overall = self.slots.clone().acquire_owned().await.ok();
        }
        if slot.overall.is_some() && !is_metered() {
            return;
        }
        if slot.keep {
            host.until_due().await;
            return host.pace().start(Instant::now());
        }
        slot.step_aside();
        let _first_in_line = host.turnstile.lock().await;
        host.until_due().await;
        slot.overall = self.slots.clone().acquire_owned().await.ok();
        host.pace().start(Instant::now());
    }

    pub fn count_failure(&self, target: &Target) {
        let (Target::Http(url) | Target::Custom(url, _)) = target else { return };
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
pub(super) struct Slot {
    /// Keeps the host from being evicted, which would reset its count of fetches.
    _host: Arc<Host>,
    at_host: Option<OwnedSemaphorePermit>,
    overall: Option<OwnedSemaphorePermit>,
    keep: bool,
}

impl Slot {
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
