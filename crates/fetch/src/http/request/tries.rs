//! Decides whether a failed request is tried again and when, and tells its host what happened.

use std::time::{Duration, SystemTime};

use http::header::RETRY_AFTER;
use http::{HeaderMap, StatusCode};
use tokio::time::Instant;

use crate::base::{FetcherConfig, LinkError, Reason, jittered};
use crate::hosts::{Host, Limited, SHORT_PAUSE};
use crate::http::web::Site;

/// Tries beyond `FetcherBuilder::retries`, when a failure may be due to our own load.
const EXTRA_TRIES: u32 = 8;

/// One element's tries. Each `after_` method returns the delay before the next, if there is one.
pub(crate) struct Tries<'a> {
    settings: &'a FetcherConfig,
    began: Instant,
    retries: u32,
    extra: u32,
    throttled_at: Option<Instant>,
    slowed_host: bool,
    reported_unreachable: bool,
    pub redialled: bool,
    pub failed_at: Option<Instant>,
}

impl<'a> Tries<'a> {
    pub fn new(settings: &'a FetcherConfig) -> Self {
        Self {
            settings,
            began: Instant::now(),
            retries: 0,
            extra: 0,
            throttled_at: None,
            slowed_host: false,
            reported_unreachable: false,
            redialled: false,
            failed_at: None,
        }
    }

    pub fn retries_left(&self) -> u32 {
        self.settings.retries.saturating_sub(self.retries)
    }

    pub fn after_failure(&mut self, at_least: Duration) -> Option<Duration> {
        self.spend(at_least, |_| false)
    }

    /// Once the retries are used up, `deserves_extra` decides, given the delay.
    fn spend(
        &mut self,
        at_least: Duration,
        deserves_extra: impl FnOnce(Duration) -> bool,
    ) -> Option<Duration> {
        let doublings = self.retries.saturating_add(self.extra).min(5);
        let delay = jittered(self.settings.backoff * (1 << doublings)).max(at_least);
        if self.retries_left() > 0 {
            self.retries += 1;
        } else if self.settings.retries > 0 && self.extra < EXTRA_TRIES && deserves_extra(delay) {
            self.extra += 1;
        } else {
            return None;
        }
        Some(delay)
    }

    /// The host answered 429 or 503, and `asked` for a pause.
    pub fn after_throttle(
        &mut self,
        host: &Host<Site>,
        status: StatusCode,
        error: &LinkError,
        mut asked: Duration,
        sent: Instant,
    ) -> Option<Duration> {
        let (now, began, settings) = (Instant::now(), self.began, self.settings);
        // Once a ban has ended, an element that met it is a fresh witness of the next.
        let is_first =
            self.throttled_at.replace(now).is_none_or(|at| host.health().came_back_after(at));
        self.slowed_host |= host.pace().throttled(sent, now, is_first);
        let limited = host.pace().limited();
        match limited {
            Limited::Host if asked > SHORT_PAUSE => {
                obey_long_pause(host, settings, asked, error);
                // The element waits for its host's turn, which does not count against its timeout.
                asked = Duration::ZERO;
            }
            _ if asked.is_zero() || asked > SHORT_PAUSE => {}
            Limited::Host => host.pace().pause(now, asked, false),
            Limited::Unknown if is_first => host.pace().pause(now, asked, true),
            Limited::Unknown | Limited::SomeUrls => {}
        }
        self.spend(asked, |delay| {
            let pace = host.pace();
            // A URL that is refused on its own must not cost more than a silent host does.
            let is_brief = (now - began).saturating_add(delay) < settings.idle_timeout;
            pace.is_just_busy(status.as_u16(), began) && (is_brief || pace.was_limited_after(began))
        })
    }

    /// No connection was made.
    pub fn after_no_connection(
        &mut self,
        host: &Host<Site>,
        error: &LinkError,
        is_congested: bool,
    ) -> Option<Duration> {
        let may_be_our_load = is_congested && error.reason() == Reason::Timeout;
        let delay = self.spend(Duration::ZERO, |_| may_be_our_load);
        delay.filter(|_| !host.health().was_dead())
    }

    /// A host that has never answered left `requests` of this element waiting to the end.
    ///
    /// The host as a whole gets the tries that one element would, however many elements share them.
    pub fn after_silence(
        &mut self,
        host: &Host<Site>,
        error: &LinkError,
        requests: u32,
    ) -> Option<Duration> {
        self.retries = self.retries.saturating_add(requests - 1);
        let in_all = host.health().silent(requests);
        self.report_unreachable(host, error);
        let is_decided = in_all > self.settings.retries || host.health().was_dead();
        self.after_failure(Duration::ZERO).filter(|_| !is_decided)
    }

    /// Tells the host that this element has failed for good.
    pub fn give_up(&mut self, host: &Host<Site>, error: &LinkError, is_unreachable: bool) {
        if is_unreachable {
            self.report_unreachable(host, error);
        } else if self.throttled_at.is_some() {
            host.pace().turned_away(self.slowed_host);
        }
    }

    fn report_unreachable(&mut self, host: &Host<Site>, error: &LinkError) {
        if !std::mem::replace(&mut self.reported_unreachable, true) {
            // A verdict that took long to reach is kept for as long.
            let period = (8 * self.settings.backoff).max(self.began.elapsed());
            host.health().unreachable(Instant::now(), error, period);
            host.changed.notify_waiters();
        }
    }
}

/// Sends the host nothing for as long as it `asked`. Its rows wait if that is likely to help, and
/// otherwise fail with `error`.
pub(crate) fn obey_long_pause(
    host: &Host<Site>,
    settings: &FetcherConfig,
    asked: Duration,
    error: &LinkError,
) {
    let now = Instant::now();
    if asked <= settings.timeout && host.pace().is_worth_long_pause(now) {
        host.pace().pause(now, asked, false);
    } else {
        host.health().close(now, asked, error);
        host.changed.notify_waiters();
    }
}

pub(crate) fn is_throttle(status: StatusCode) -> bool {
    matches!(status.as_u16(), 429 | 503)
}

/// The response's `Retry-After`, up to a day, or zero.
pub(crate) fn asked_pause(headers: &HeaderMap) -> Duration {
    retry_after(headers, SystemTime::now()).unwrap_or_default().min(Duration::from_secs(24 * 3600))
}

fn retry_after(headers: &HeaderMap, now: SystemTime) -> Option<Duration> {
    let value = headers.get(RETRY_AFTER)?.to_str().ok()?.trim();
    match value.parse() {
        Ok(seconds) => Some(Duration::from_secs(seconds)),
        Err(_) => httpdate::parse_http_date(value).ok()?.duration_since(now).ok(),
    }
}

/// The pause after the first failed probe: a second by default.
pub(crate) fn first_pause(settings: &FetcherConfig) -> Duration {
    4 * settings.backoff
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn retry_after_is_seconds_or_a_date() {
        let now = httpdate::parse_http_date("Sun, 06 Nov 1994 08:49:00 GMT").unwrap();
        for (value, seconds) in [
            ("7", Some(7)),
            ("Sun, 06 Nov 1994 08:49:37 GMT", Some(37)),
            ("Sun, 06 Nov 1994 08:00:00 GMT", None),
            ("-1", None),
        ] {
            let headers = HeaderMap::from_iter([(RETRY_AFTER, value.parse().unwrap())]);
            assert_eq!(retry_after(&headers, now), seconds.map(Duration::from_secs), "{value}");
        }
    }
}
