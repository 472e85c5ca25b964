//! Tells an outage from ordinary dead links, by the share of recent fetches that failed.
//!
//! While the last 50 fetches look like an outage, failed elements are held back instead of becoming
//! NULL. That ends in one of three ways:
//!
//! - Fetches succeed again, and the held elements are fetched again.
//! - The last 1,000 fetches look like an outage too, and the job fails.
//! - No more rows can arrive to decide the question, and the held elements become NULL. If
//!   they got no answer and no other host can be reached either, the job fails instead.
//!
//! Two causes show however short the list is, and hold their elements back from the first: our own
//! name server is down, or no value at all is a URL.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use blobflow_runtime::{Counter, lock};
use tokio::sync::Notify;

use crate::base::{LinkError, Reason};

const WINDOW: usize = 1000;
const RECENT: usize = 50;
/// Fewer failures than this may be stray links, and not a fault of the set-up.
const MANY: usize = 10;
const LONGEST_PROBE_PAUSE: Duration = Duration::from_secs(60);

/// Why a failure that the policy covers fails the job after all.
pub(crate) enum Outage {
    /// This many of the last 1,000 fetches failed.
    Failures(usize),
    NothingReachable,
    ResolverDown,
    NoUrls,
}

pub(crate) struct OutageGuard {
    ratio: f64,
    has_seen_url: AtomicBool,
    ring: Mutex<Ring>,
    /// Elements, over all queues, whose first fetch has not ended yet.
    unanswered: AtomicUsize,
    queues: AtomicUsize,
    changed: Notify,
    first_probe_pause: Duration,
    /// The pause before the next probe. Held elements probe one at a time, under this lock.
    probe_pause: tokio::sync::Mutex<Duration>,
}

struct Ring {
    failed: [bool; WINDOW],
    next: usize,
    in_window: usize,
    in_recent: usize,
    /// All results, and those for which the name server was down.
    results: usize,
    unresolved: usize,
}

impl Ring {
    const EMPTY: Self = Self {
        failed: [false; WINDOW],
        next: 0,
        in_window: 0,
        in_recent: 0,
        results: 0,
        unresolved: 0,
    };
}

impl OutageGuard {
    pub fn new(ratio: f64, first_probe_pause: Duration) -> Self {
        Self {
            ratio,
            has_seen_url: AtomicBool::new(false),
            ring: Mutex::new(Ring::EMPTY),
            unanswered: AtomicUsize::new(0),
            queues: AtomicUsize::new(0),
            changed: Notify::new(),
            first_probe_pause,
            probe_pause: first_probe_pause.into(),
        }
    }

    pub fn is_on(&self) -> bool {
        self.ratio < 1.0
    }

    pub fn note_url(&self) {
        if !self.has_seen_url.load(SeqCst) {
            self.has_seen_url.store(true, SeqCst);
            self.changed.notify_waiters();
        }
    }

    /// Whether no value so far was a URL, and `error` is about one of them.
    pub fn doubts_column(&self, error: &LinkError) -> bool {
        self.is_on()
            && !self.has_seen_url.load(SeqCst)
            && (error.reason() == Reason::InvalidUri || error.remedy_for_value().is_some())
    }

    /// The fault of the set-up that `error` comes from, if the results so far are enough to show it.
    pub fn fault_behind(&self, error: &LinkError) -> Option<Outage> {
        let ring = lock(&self.ring);
        if error.is_resolver_down && ring.unresolved >= MANY.min(ring.results) {
            return Some(Outage::ResolverDown);
        }
        (self.doubts_column(error) && ring.results >= MANY).then_some(Outage::NoUrls)
    }

    /// Returns the failures in the window, if they are now too many.
    pub fn record(&self, failure: Option<&LinkError>) -> Option<usize> {
        let (ring, failed) = (&mut *lock(&self.ring), failure.is_some());
        ring.results += 1;
        ring.unresolved += usize::from(failure.is_some_and(|it| it.is_resolver_down));
        let was_suspected = self.is_suspect(ring);
        ring.in_window -= usize::from(ring.failed[ring.next]);
        ring.in_recent -= usize::from(ring.failed[(ring.next + WINDOW - RECENT) % WINDOW]);
        ring.in_window += usize::from(failed);
        ring.in_recent += usize::from(failed);
        ring.failed[ring.next] = failed;
        ring.next = (ring.next + 1) % WINDOW;
        if was_suspected && !self.is_suspect(ring) {
            self.changed.notify_waiters();
        }
        self.has_tripped(ring).then_some(ring.in_window)
    }

    pub fn suspects_outage(&self) -> bool {
        self.is_suspect(&lock(&self.ring))
    }

    fn is_suspect(&self, ring: &Ring) -> bool {
        ring.in_recent as f64 / RECENT as f64 > self.ratio
    }

    fn has_tripped(&self, ring: &Ring) -> bool {
        ring.in_window as f64 / WINDOW as f64 > self.ratio
    }

    /// Waits for this element's turn to test the network, and runs `fetch`. An idle job would
    /// otherwise never learn that the outage is over.
    pub async fn probe<T>(&self, fetch: impl Future<Output = T>, failed: impl Fn(&T) -> bool) -> T {
        let mut pause = self.probe_pause.lock().await;
        tokio::time::sleep(*pause).await;
        let result = fetch.await;
        *pause = match failed(&result) {
            true => (*pause * 2).min(LONGEST_PROBE_PAUSE).max(self.first_probe_pause),
            false => Duration::ZERO,
        };
        self.changed.notify_waiters();
        result
    }

    fn forget(&self, elements: usize) {
        if self.unanswered.fetch_sub(elements, SeqCst) == elements {
            self.changed.notify_waiters();
        }
    }
}

/// Holds one queue's failed elements back during a suspected outage.
pub(crate) struct Holding {
    guard: Arc<OutageGuard>,
    unanswered: AtomicUsize,
    held: AtomicUsize,
    /// Elements that wait for a slot at a slow host.
    parked: AtomicUsize,
    /// The queue is full, or its input has ended, while fewer elements than this are held.
    starved_below: AtomicUsize,
    held_counter: Counter,
    /// Tells the queue that it may start another row.
    made_room: Box<dyn Fn() + Send + Sync>,
}

/// Why an element is no longer held.
pub(crate) enum Release {
    /// Fetches succeed again, so the element gets another try.
    Recovered,
    /// No more fetches are coming that could confirm an outage, so the element's failure stands.
    Undecided,
}

impl Holding {
    pub(crate) fn new(
        guard: &Arc<OutageGuard>,
        held_counter: Counter,
        made_room: impl Fn() + Send + Sync + 'static,
    ) -> Self {
        // A restarted job repeats its held rows, which must not count twice.
        let (is_first, ring) = (guard.queues.fetch_add(1, SeqCst) == 0, &mut *lock(&guard.ring));
        if is_first || guard.has_tripped(ring) {
            *ring = Ring::EMPTY;
        }
        guard.has_seen_url.fetch_and(!is_first, SeqCst);
        let (unanswered, held, parked, starved_below) = Default::default();
        let made_room = Box::new(made_room);
        Self {
            guard: guard.clone(),
            unanswered,
            held,
            parked,
            starved_below,
            held_counter,
            made_room,
        }
    }

    /// Counts elements that are queued. Held elements wait for their results before giving up.
    pub(crate) fn expect(&self, elements: usize) {
        self.unanswered.fetch_add(elements, SeqCst);
        self.guard.unanswered.fetch_add(elements, SeqCst);
    }

    pub(crate) fn note_first_result(&self) {
        self.unanswered.fetch_sub(1, SeqCst);
        self.guard.forget(1);
    }

    /// Held elements do not count against the queue's limit, so that new rows can test the network.
    pub(crate) fn held(&self) -> usize {
        self.held.load(SeqCst)
    }

    pub(crate) fn parked(&self) -> usize {
        self.parked.load(SeqCst)
    }

    /// Counts an element as parked until the result is dropped.
    pub(crate) fn park(&self) -> impl Drop {
        self.parked.fetch_add(1, SeqCst);
        (self.made_room)();
        scopeguard::guard(&self.parked, |parked| _ = parked.fetch_sub(1, SeqCst))
    }

    /// Says that the queue can get no more rows while it holds fewer than `held` elements.
    pub(crate) fn starve_below(&self, held: usize) {
        if self.starved_below.swap(held, SeqCst) < held && self.held() > 0 {
            self.guard.changed.notify_waiters();
        }
    }

    /// Counts an element as held until this returns or is dropped.
    pub(crate) async fn hold(&self, is_suspect: impl Fn() -> bool) -> Release {
        self.held.fetch_add(1, SeqCst);
        self.held_counter.add(1);
        scopeguard::defer! {
            self.held.fetch_sub(1, SeqCst);
            self.held_counter.subtract(1);
        }
        (self.made_room)();
        loop {
            let changed = self.guard.changed.notified();
            if !is_suspect() {
                return Release::Recovered;
            }
            let is_starved = self.held() < self.starved_below.load(SeqCst)
                && self.guard.unanswered.load(SeqCst) == 0;
            // While other fetches succeed, the window would never end the job and limit the rows held.
            if is_starved || (self.held() > WINDOW && !self.guard.suspects_outage()) {
                return Release::Undecided;
            }
            changed.await;
        }
    }
}

impl Drop for Holding {
    fn drop(&mut self) {
        self.guard.forget(*self.unanswered.get_mut());
        self.guard.queues.fetch_sub(1, SeqCst);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fail(guard: &OutageGuard) -> Option<usize> {
        guard.record(Some(&LinkError::new(Reason::Connect, "")))
    }

    #[test]
    fn it_trips_just_above_the_ratio_and_forgets_old_failures() {
        let window = OutageGuard::new(0.9, Duration::ZERO);
        for n in 1..=900 {
            assert_eq!(fail(&window), None);
            assert_eq!(window.suspects_outage(), n > 45);
        }
        assert_eq!(fail(&window), Some(901));
        for n in 1..=1000 {
            window.record(None);
            assert_eq!(window.suspects_outage(), n < 5);
        }
        assert_eq!(fail(&window), None);
    }

    #[test]
    fn a_ratio_of_one_never_trips() {
        let window = OutageGuard::new(1.0, Duration::ZERO);
        assert!((0..3000).all(|_| fail(&window).is_none() && !window.suspects_outage()));
    }
}
