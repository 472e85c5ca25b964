//! Tells a host that is dead from one that is only down for a while. The caller does the waiting.
//!
//! A host that never answers is *dead*, and its rows fail at once. A host that has served an object
//! and now fails that same URL is *down*, and its rows wait for it.

use std::time::Duration;

use tokio::time::Instant;
use url::Url;

use crate::base::LinkError;

/// After this many consecutive elements get no answer, the host counts as dead.
const DEAD_AFTER: u32 = 3;
const LONGEST_DEATH: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(crate) struct Health {
    has_answered: bool,
    /// Requests that timed out before the host's first answer.
    silent_requests: u32,
    unreachable_elements: u32,
    dead: Option<Box<Dead>>,
    /// A URL that worked. Asking for it again shows whether failures are the host's or one URL's.
    good_url: Option<Box<Url>>,
    objects_served: u64,
    /// When the latest request that got a final answer was sent.
    served_request: Option<Instant>,
    down_since: Option<Instant>,
    back_at: Option<Instant>,
    stayed_down: bool,
    /// Whether a probe is running, during which no other request is sent.
    pub is_probed: bool,
}

struct Dead {
    until: Instant,
    period: Duration,
    cause: LinkError,
}

impl Health {
    /// The host sent a response, of any status.
    pub fn answered(&mut self) {
        (self.has_answered, self.unreachable_elements) = (true, 0);
    }

    pub fn has_answered(&self) -> bool {
        self.has_answered
    }

    /// The request sent at `sent` got a final answer. Returns whether it is the host's first.
    pub fn served(&mut self, sent: Instant, object: Option<&Url>) -> bool {
        (self.dead, self.stayed_down) = (None, false);
        if let Some(url) = object {
            self.objects_served += 1;
            // Copying every URL would cost more than a recent one is worth.
            if self.good_url.is_none() || self.objects_served.is_power_of_two() {
                self.good_url = Some(url.clone().into());
            }
        }
        let is_first = self.served_request.is_none();
        self.served_request = self.served_request.max(Some(sent));
        is_first
    }

    /// Counts requests that a host which has never answered left waiting, and returns their total.
    pub fn silent(&mut self, requests: u32) -> u32 {
        self.silent_requests = self.silent_requests.saturating_add(requests);
        self.silent_requests
    }

    /// An element has given up on getting an answer.
    pub fn unreachable(&mut self, now: Instant, cause: &LinkError, first_period: Duration) {
        self.unreachable_elements = self.unreachable_elements.saturating_add(1);
        if self.unreachable_elements >= DEAD_AFTER && self.death(now).is_none() {
            let period = self.dead.as_ref().map_or(first_period, |dead| dead.period * 2);
            self.close(now, period.min(LONGEST_DEATH), cause);
        }
    }

    /// Fails the host's rows for `period`, without a request.
    pub fn close(&mut self, now: Instant, period: Duration, cause: &LinkError) {
        self.dead = Some(Dead { until: now + period, period, cause: cause.clone() }.into());
    }

    /// The error for the host's rows, while it counts as dead.
    pub fn death(&self, now: Instant) -> Option<&LinkError> {
        self.dead.as_ref().filter(|dead| dead.until > now).map(|dead| &dead.cause)
    }

    /// Whether the host was dead and has served nothing since. One try is then enough.
    pub fn was_dead(&self) -> bool {
        self.dead.is_some()
    }

    /// The URL to probe, unless a request sent after `since` has shown that the host is up.
    pub fn url_to_probe(&self, since: Instant) -> Option<&Url> {
        self.good_url.as_deref().filter(|_| self.served_request < Some(since))
    }

    /// A probe has failed. Returns when the first one did.
    pub fn down(&mut self, now: Instant) -> Instant {
        *self.down_since.get_or_insert(now)
    }

    /// Lets the rows that waited try again. Returns how long the host was down, if it was.
    pub fn come_back(&mut self, now: Instant) -> Option<Duration> {
        let since = self.down_since.take()?;
        self.back_at = Some(now);
        Some(now - since)
    }

    pub fn has_come_back(&self) -> bool {
        self.back_at.is_some()
    }

    pub fn came_back_after(&self, time: Instant) -> bool {
        self.back_at > Some(time)
    }

    /// Stops waiting for the host, until it serves an object again.
    pub fn give_up(&mut self) {
        (self.down_since, self.good_url, self.stayed_down) = (None, None, true);
    }

    pub fn stayed_down(&self) -> bool {
        self.stayed_down
    }
}
