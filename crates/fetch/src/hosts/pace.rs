//! Adapts the request rate for one host to its answers. The caller does the waiting.

use std::time::Duration;

use tokio::time::Instant;

const FIRST_GAP: Duration = Duration::from_millis(4);
const WIDEST_GAP: Duration = Duration::from_secs(2);
/// A longer `Retry-After` is waited out only by a host that serves between such pauses.
pub(crate) const SHORT_PAUSE: Duration = Duration::from_secs(60);
/// After this many consecutive elements end on 429 or 503, the host no longer counts as merely busy.
const HOPELESS_AFTER: u32 = 8;
/// After a ban, the gap takes this many times the ban's length to halve.
const CAUTION: f64 = 8.0;

#[derive(Default)]
pub(crate) struct Pace {
    /// The least time between requests that `FetcherBuilder::host_rate` allows.
    floor: Duration,
    /// The time between requests that the host's 429s and 503s ask for.
    gap: Duration,
    gap_when_served: Duration,
    last_start: Option<Instant>,
    slowed_at: Option<Instant>,
    paused_until: Option<Instant>,
    /// Whether the pause rests on one URL's word, so that any other answer lifts it.
    pause_is_tentative: bool,
    served_at: Option<Instant>,
    served_since_rest: u32,
    /// A bit for each of the last eight answers, set for a 429 or 503. An element sets one at most.
    recent: u8,
    recent_count: u32,
    limited_at: Option<Instant>,
    last_ban: Duration,
    turned_away: u32,
}

/// Whom the recent 429s and 503s are about.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Limited {
    /// Most answers are good, so only some URLs are refused.
    SomeUrls,
    /// One URL is refused, and little else is known.
    Unknown,
    Host,
}

impl Pace {
    pub fn new(floor: Duration) -> Self {
        Self { floor, ..Self::default() }
    }

    /// Whether the host is rate-limited or paused, so that requests must start one at a time.
    pub fn is_metered(&self, now: Instant) -> bool {
        self.is_paused(now) || !self.spacing().is_zero()
    }

    pub fn is_paused(&self, now: Instant) -> bool {
        self.paused_until > Some(now)
    }

    fn spacing(&self) -> Duration {
        self.gap.max(self.floor)
    }

    /// When the next request may start, unless that is now.
    pub fn due(&self, now: Instant) -> Option<Instant> {
        let spaced = self.last_start.map(|start| start + self.spacing());
        spaced.max(self.paused_until).filter(|&due| due > now)
    }

    pub fn start(&mut self, now: Instant) {
        // Timers are up to 2 ms late. Counting from the due time keeps high rates exact.
        let due = self.last_start.map(|start| start + self.spacing());
        let just_passed = |due: &Instant| *due <= now && now - *due < Duration::from_millis(3);
        self.last_start = Some(due.filter(just_passed).unwrap_or(now));
    }

    /// The host gave an answer other than 429 or 503. Returns whether that lifted a pause.
    pub fn served(&mut self, now: Instant) -> bool {
        self.remember(false);
        (self.served_at, self.turned_away) = (Some(now), 0);
        if !self.is_paused(now) {
            self.served_since_rest = self.served_since_rest.saturating_add(1);
        }
        if !self.gap.is_zero() {
            let halvings = self.gap.as_secs_f64() / (CAUTION * self.last_ban.as_secs_f64());
            self.narrow(0.5f64.powf(halvings).max(0.9));
        }
        self.gap_when_served = self.gap;
        std::mem::take(&mut self.pause_is_tentative) && self.paused_until.take().is_some()
    }

    /// The host answered 429 or 503 to a request sent at `sent`. Returns whether the rate was lowered.
    ///
    /// Requests that were in flight together slow it only once. So do all the tries of one element,
    /// since a single URL that always gets 503 says nothing about the rate.
    pub fn throttled(&mut self, sent: Instant, now: Instant, first_for_element: bool) -> bool {
        if !first_for_element {
            return false;
        }
        self.remember(true);
        if self.limited() != Limited::Host {
            return false;
        }
        self.limited_at = Some(now);
        let slows = self.slowed_at <= Some(sent);
        if slows {
            self.gap = (self.gap * 2).clamp(FIRST_GAP, WIDEST_GAP);
            self.slowed_at = Some(now);
        }
        slows
    }

    fn remember(&mut self, throttled: bool) {
        self.recent = (self.recent << 1) | u8::from(throttled);
        self.recent_count = (self.recent_count + 1).min(u8::BITS);
    }

    pub fn limited(&self) -> Limited {
        match self.recent.count_ones() {
            refused if refused == 0 || 2 * refused < self.recent_count => Limited::SomeUrls,
            1 => Limited::Unknown,
            _ => Limited::Host,
        }
    }

    /// Whether the host as a whole has limited us at any time after `time`.
    pub fn was_limited_after(&self, time: Instant) -> bool {
        self.limited_at >= Some(time)
    }

    /// A probe was served at once, so the refusals were about their own URLs.
    pub fn blame_urls(&mut self) {
        (self.recent, self.limited_at) = (0, None);
    }

    /// Obeys a `Retry-After`.
    pub fn pause(&mut self, now: Instant, length: Duration, is_tentative: bool) {
        self.pause_is_tentative = is_tentative && !self.is_paused(now);
        self.paused_until = self.paused_until.max(Some(now + length));
        if length > SHORT_PAUSE {
            self.served_since_rest = 0;
        }
    }

    /// Whether a long pause is likely to help: the host has served since its last one.
    pub fn is_worth_long_pause(&self, now: Instant) -> bool {
        self.served_since_rest > 0 || self.paused_until > Some(now + SHORT_PAUSE)
    }

    /// The host refused everything for `length`. Guesses that it allows, in each `window`, as many
    /// requests as it served before the ban.
    pub fn ban_ended(&mut self, length: Duration, window: Duration) {
        let allowed = window / std::mem::take(&mut self.served_since_rest).max(1);
        self.gap = (self.gap_when_served * 2).max(allowed).clamp(FIRST_GAP, WIDEST_GAP);
        (self.last_ban, self.recent) = (length, 0);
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
        let serves_others = self.served_at >= Some(element_began);
        self.turned_away < HOPELESS_AFTER && (status == 429 || serves_others)
    }

    fn narrow(&mut self, factor: f64) {
        self.gap = self.gap.mul_f64(factor);
        if self.gap < FIRST_GAP / 4 {
            self.gap = Duration::ZERO;
        }
    }
}

/// A cap on the bytes, or the requests, of all hosts together.
pub(crate) struct Allowance {
    per_second: f64,
    paid_until: Instant,
}

impl Allowance {
    pub fn new(per_second: f64, now: Instant) -> Self {
        Self { per_second, paid_until: now }
    }

    /// Counts `amount` against the cap, and returns when the caller may go on.
    pub fn book(&mut self, amount: u64, now: Instant) -> Instant {
        let earliest = now.checked_sub(Duration::from_millis(50)).unwrap_or(now);
        let cost = Duration::from_secs_f64((amount as f64 / self.per_second).min(1e9));
        self.paid_until = self.paid_until.max(earliest) + cost;
        self.paid_until
    }
}
