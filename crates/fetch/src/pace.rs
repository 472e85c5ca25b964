//! Adapts the request rate for one host to its answers, and notices when it is down. The caller does the waiting.

use std::time::Duration;

use tokio::time::Instant;

use super::error::LinkError;

const FIRST_GAP: Duration = Duration::from_millis(4);
const WIDEST_GAP: Duration = Duration::from_secs(2);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
/// After this many consecutive elements cannot connect, the host counts as down and others fail at once.
const DEAD_AFTER: u32 = 3;
/// After this many consecutive elements end on 429 or 503, the host no longer counts as merely busy.
const HOPELESS_AFTER: u32 = 8;

#[derive(Default)]
pub(super) struct Pace {
    /// The least time between requests that `FetcherBuilder::host_rate` allows.
    floor: Duration,
    /// The time between requests that the host's 429s and 503s ask for.
    gap: Duration,
    last_start: Option<Instant>,
    slowed_at: Option<Instant>,
    paused_until: Option<Instant>,
    served_at: Option<Instant>,
    turned_away: u32,
    unreachable: u32,
    dead: Option<Dead>,
}

struct Dead {
    until: Instant,
    period: Duration,
    cause: LinkError,
}

impl Pace {
    pub fn new(floor: Duration) -> Self {
        Self { floor, ..Self::default() }
    }

    /// Whether the host is rate-limited or paused, so that requests must start one at a time.
    pub fn is_metered(&self, now: Instant) -> bool {
        let paused = self.paused_until.is_some_and(|until| until > now);
        (paused || !self.spacing().is_zero()) && self.death(now).is_none()
    }

    fn spacing(&self) -> Duration {
        self.gap.max(self.floor)
    }

    /// When the next request may start, unless that is now.
    pub fn due(&self, now: Instant) -> Option<Instant> {
        let spaced = self.last_start.map(|start| start + self.spacing());
        spaced.max(self.paused_until).filter(|&due| due > now && self.death(now).is_none())
    }

    pub fn start(&mut self, now: Instant) {
        // Timers are up to 2 ms late. Counting from the due time keeps high rates exact.
        let due = self.last_start.map(|start| start + self.spacing());
        let just_passed = |due: &Instant| *due <= now && now - *due < Duration::from_millis(3);
        self.last_start = Some(due.filter(just_passed).unwrap_or(now));
    }

    /// The host gave an answer other than 429 or 503.
    pub fn served(&mut self, now: Instant) {
        self.reached();
        self.served_at = Some(now);
        self.turned_away = 0;
        self.narrow(0.9);
    }

    /// The host answered 429 or 503 to a request sent at `sent`. Returns whether the rate was lowered.
    ///
    /// Requests that were in flight together slow it only once. So do all the tries of one element,
    /// since a single URL that always gets 503 says nothing about the rate.
    pub fn throttled(&mut self, sent: Instant, now: Instant, first_for_element: bool) -> bool {
        self.reached();
        let slows = first_for_element && self.slowed_at.is_none_or(|slowed| slowed <= sent);
        if slows {
            self.gap = (self.gap * 2).clamp(FIRST_GAP, WIDEST_GAP);
            self.slowed_at = Some(now);
        }
        slows
    }

    /// Obeys a `Retry-After`.
    pub fn pause(&mut self, now: Instant, length: Duration) {
        self.paused_until = self.paused_until.max(Some(now + length.min(LONGEST_PAUSE)));
    }

    /// An element's last try got 429 or 503. If it had lowered the rate, that did not help and is undone.
    pub fn turned_away(&mut self, had_slowed: bool) {
        self.turned_away = self.turned_away.saturating_add(1);
        if had_slowed {
            self.narrow(0.5);
        }
    }

    /// Whether `status` looks like rate limiting, so that trying again later should succeed.
    pub fn is_just_busy(&self, status: u16, element_began: Instant) -> bool {
        let serves_others = self.served_at.is_some_and(|served| served >= element_began);
        self.turned_away < HOPELESS_AFTER && (status == 429 || serves_others)
    }

    fn narrow(&mut self, factor: f64) {
        self.gap = self.gap.mul_f64(factor);
        if self.gap < FIRST_GAP / 4 {
            self.gap = Duration::ZERO;
        }
    }

    fn reached(&mut self) {
        self.unreachable = 0;
        self.dead = None;
    }

    /// An element used up its tries without a connection.
    pub fn unreachable(&mut self, now: Instant, cause: &LinkError, first_period: Duration) {
        self.unreachable = self.unreachable.saturating_add(1);
        if self.unreachable >= DEAD_AFTER && self.death(now).is_none() {
            let period = self.dead.as_ref().map_or(first_period, |dead| dead.period * 2);
            let period = period.min(LONGEST_PAUSE);
            self.dead = Some(Dead { until: now + period, period, cause: cause.clone() });
        }
    }

    /// The connection error, while the host counts as down.
    pub fn death(&self, now: Instant) -> Option<&LinkError> {
        self.dead.as_ref().filter(|dead| dead.until > now).map(|dead| &dead.cause)
    }

    /// Whether the host was dead and has not answered since. One try is then enough.
    pub fn was_dead(&self) -> bool {
        self.dead.is_some()
    }
}

/// The cap on all hosts' bytes together.
pub(super) struct Bandwidth {
    bytes_per_second: u64,
    paid_until: Instant,
}

impl Bandwidth {
    pub fn new(bytes_per_second: u64, now: Instant) -> Self {
        Self { bytes_per_second, paid_until: now }
    }

    /// Counts bytes that have arrived, and returns when their download may continue.
    pub fn book(&mut self, bytes: u64, now: Instant) -> Instant {
        let earliest = now.checked_sub(Duration::from_millis(50)).unwrap_or(now);
        let cost = Duration::from_secs_f64(bytes as f64 / self.bytes_per_second as f64);
        self.paid_until = self.paid_until.max(earliest) + cost;
        self.paid_until
    }
}
