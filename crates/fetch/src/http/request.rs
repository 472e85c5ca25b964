//! Requests one object until there is a final response. Handles retries, redirects and each host's
//! rate limit.

use std::borrow::Cow;
use std::net::{IpAddr, SocketAddr};
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use http::header::{LOCATION, RETRY_AFTER};
use http::{HeaderMap, StatusCode};
use tokio::time::{Instant, sleep};
use url::Url;

use super::pool::Lease;
use super::route::{Proxy, Route, proxy_fault};
use super::setback::Setback;
use super::transport::{Client, Response};
use crate::error::{Fault, LinkError, LocalFault, Reason};
use crate::guard;
use crate::hosts::{Host, Slot};
use crate::limits::Shortage;
use crate::target::is_http;
use crate::task::Task;
use crate::watch::Watch;

const MAX_REDIRECTS: usize = 20;
/// Extra tries, beyond `FetcherBuilder::retries`, when a working host answers 429 or 503.
const BUSY_TRIES: u32 = 8;

/// Makes the requests for one object, which share a deadline and the retries.
pub(super) struct Requester<'a> {
    pub task: &'a Task,
    pub watch: Watch,
    slot: &'a mut Slot,
    began: Instant,
    /// Whether the next request may go without waiting for the host. True at first, because the
    /// queue has already waited for it.
    has_turn: bool,
    tries: Tries,
}

#[derive(Default)]
struct Tries {
    retries: u32,
    busy: u32,
    redialled: bool,
    throttled: bool,
    slowed_host: bool,
}

/// Where one request's redirects have led so far.
pub(super) struct Trail<'a> {
    pub url: Cow<'a, Url>,
    redirects: usize,
    /// Whether any hop used HTTPS. If so, the user's headers are not sent over plain HTTP.
    was_secure: bool,
}

impl<'a> Trail<'a> {
    pub fn new(url: &'a Url) -> Self {
        Self { url: Cow::Borrowed(url), redirects: 0, was_secure: false }
    }
}

/// A response, and the lease that counts its connection as busy.
pub(super) struct Answer {
    pub response: Response,
    pub lease: Lease,
}

impl<'a> Requester<'a> {
    pub fn new(task: &'a Task, slot: &'a mut Slot) -> Self {
        let (watch, began) = (Watch::start(task.shared.settings.timeout), Instant::now());
        Self { task, watch, slot, began, has_turn: true, tries: Tries::default() }
    }

    /// The response at the end of the redirects, with a status that is not worth a retry.
    pub async fn get(&mut self, url: &Url, headers: &HeaderMap) -> Result<Answer, Fault> {
        let mut trail = Trail::new(url);
        loop {
            if let Some(answer) = self.follow(&mut trail, headers).await? {
                return Ok(answer);
            }
        }
    }

    /// Requests `trail.url`. On a redirect, sets it to the new URL and returns `None`.
    pub async fn follow(
        &mut self,
        trail: &mut Trail<'_>,
        headers: &HeaderMap,
    ) -> Result<Option<Answer>, Fault> {
        let (host, secure) =
            (self.task.shared.hosts.of_url(&trail.url), trail.url.scheme() == "https");
        trail.was_secure |= secure;
        let answer = self.persist(&host, &trail.url, headers, secure || !trail.was_secure).await?;
        if !matches!(answer.response.status().as_u16(), 301..=303 | 307 | 308) {
            return Ok(Some(answer));
        }
        trail.url = Cow::Owned(redirect_target(&trail.url, answer.response.headers())?);
        trail.redirects += 1;
        match trail.redirects > MAX_REDIRECTS {
            true => {
                Err(Fault::link(Reason::Redirect, format!("more than {MAX_REDIRECTS} redirects")))
            }
            false => Ok(None),
        }
    }

    /// Asks for one URL until the answer is final or the tries are spent.
    async fn persist(
        &mut self,
        host: &Arc<Host>,
        url: &Url,
        headers: &HeaderMap,
        send_secrets: bool,
    ) -> Result<Answer, Fault> {
        let shared = &*self.task.shared;
        let (mut shortage, mut was_cramped) = (Shortage::default(), false);
        loop {
            if !std::mem::take(&mut self.has_turn) {
                self.watch.excuse(Box::pin(shared.hosts.take_turn(self.slot, host))).await;
            }
            let sent = Instant::now();
            if let Some(cause) = host.pace().death(sent) {
                return Err(cause.clone().into());
            }
            let delay = match self.exchange(host, url, headers, send_secrets, sent).await {
                Ok(answer) if is_transient(answer.response.status()) => {
                    self.after_status(host, answer.response, sent)?
                }
                Ok(answer) => {
                    host.pace().served(Instant::now());
                    return Ok(answer);
                }
                Err(Setback::Final(fault)) => return Err(fault),
                Err(Setback::Shortage(cause)) => {
                    shared.web.pool.close_idle();
                    self.watch.excuse(sleep(shortage.pause(cause)?)).await;
                    continue;
                }
                Err(Setback::Dropped(_)) if !self.tries.redialled => {
                    self.tries.redialled = true;
                    Duration::ZERO
                }
                Err(Setback::Cramped(_)) if !was_cramped => {
                    was_cramped = true;
                    Duration::ZERO
                }
                Err(
                    Setback::Dropped(error) | Setback::Cramped(error) | Setback::Transient(error),
                ) => self.next_delay(Duration::ZERO, false).ok_or(error)?,
                Err(Setback::Unreachable(error)) => self.after_no_connection(host, error)?,
            };
            self.task.metrics.retries.add(1);
            self.rest(delay).await;
        }
    }

    /// Gives up this fetch's concurrency slot until its next request, so that others can run.
    pub fn step_aside(&mut self) {
        self.slot.step_aside();
        self.has_turn = false;
    }

    /// Resets the retry counts, so that retries of `robots.txt` do not count against the object.
    pub fn forget_tries(&mut self) {
        self.tries = Tries::default();
    }

    pub async fn rest(&mut self, delay: Duration) {
        if !delay.is_zero() {
            self.step_aside();
            sleep(delay).await;
        }
    }

    /// Uses up one retry and returns the delay before it. Returns `None` if no retry or no time is
    /// left.
    fn next_delay(&mut self, at_least: Duration, host_is_busy: bool) -> Option<Duration> {
        let (settings, tries) = (&self.task.shared.settings, &mut self.tries);
        let doublings = tries.retries.saturating_add(tries.busy).min(5);
        if host_is_busy && settings.retries > 0 && tries.busy < BUSY_TRIES {
            tries.busy += 1;
        } else if tries.retries < settings.retries {
            tries.retries += 1;
        } else {
            return None;
        }
        let delay = jittered(settings.backoff * (1 << doublings)).max(at_least);
        (delay < self.watch.remaining()).then_some(delay)
    }

    fn after_status(
        &mut self,
        host: &Host,
        response: Response,
        sent: Instant,
    ) -> Result<Duration, LinkError> {
        let (status, now) = (response.status(), Instant::now());
        let asked = retry_after(response.headers(), SystemTime::now()).unwrap_or_default();
        let mut pace = host.pace();
        if !matches!(status.as_u16(), 429 | 503) {
            pace.served(now);
            return self.next_delay(asked, false).ok_or_else(|| status_error(status));
        }
        let first = !std::mem::replace(&mut self.tries.throttled, true);
        self.tries.slowed_host |= pace.throttled(sent, now, first);
        let delay = self.next_delay(asked, pace.is_just_busy(status.as_u16(), self.began));
        match delay {
            Some(_) => pace.pause(now, asked),
            None => pace.turned_away(self.tries.slowed_host),
        }
        delay.ok_or_else(|| status_error(status))
    }

    fn after_no_connection(
        &mut self,
        host: &Host,
        error: LinkError,
    ) -> Result<Duration, LinkError> {
        let mut pace = host.pace();
        self.next_delay(Duration::ZERO, false).filter(|_| !pace.was_dead()).ok_or_else(|| {
            pace.unreachable(Instant::now(), &error, 8 * self.task.shared.settings.backoff);
            error
        })
    }

    async fn exchange(
        &mut self,
        host: &Host,
        url: &Url,
        headers: &HeaderMap,
        send_secrets: bool,
        now: Instant,
    ) -> Result<Answer, Setback> {
        let (settings, web) = (&self.task.shared.settings, &self.task.shared.web);
        let local = |fault: LocalFault| Setback::Final(fault.into());
        let route = match host.site.route.get() {
            Some(route) => route,
            None => {
                let route = web.routes.to(url, &host.key).map_err(local)?;
                host.site.route.get_or_init(|| Box::new(route))
            }
        };
        self.resolve(host, url, route, now).await?;

        let addresses = &host.site.addresses;
        let is_tls = |url: &Url| url.scheme() == "https";
        let speaks_tls = is_tls(url) || route.proxy.as_ref().is_some_and(|p| is_tls(&p.url));
        let new_client =
            || Client::new(settings, url, addresses, web.tls.config(speaks_tls).map_err(local)?);
        let (client, lease) = web.pool.lease(&host.key, new_client)?;
        let mut headers = headers.clone();
        if send_secrets {
            headers.extend(route.headers.clone());
        }
        let patience = settings.connect_timeout + settings.idle_timeout;
        let sent = self
            .watch
            .limit(patience, pin!(client.get(url, headers, route, lease.is_one_of_many)))
            .await;
        match (sent.unwrap_or_else(|late| Err(Setback::Transient(late))), &route.proxy) {
            (Ok(response), Some(_)) if response.status() == 407 && !is_tls(url) => {
                Err(local(proxy_fault("it wants other credentials (HTTP 407)")))
            }
            (Ok(response), _) => Ok(Answer { response, lease }),
            (Err(Setback::Unreachable(error)), Some(proxy))
                if error.reason() == Reason::Timeout =>
            {
                let probe = probe(proxy, addresses.latest(), settings.connect_timeout);
                Err(Box::pin(probe).await.map_or_else(local, |()| Setback::Unreachable(error)))
            }
            (Err(setback), _) => Err(setback),
        }
    }

    /// Finds the addresses to connect to: the host's, or its proxy's.
    async fn resolve(
        &mut self,
        host: &Host,
        url: &Url,
        route: &Route,
        now: Instant,
    ) -> Result<(), Setback> {
        let shared = &*self.task.shared;
        let (peer, public_only) = match &route.proxy {
            None => (url, Some(shared.settings.public_only)),
            Some(proxy) => {
                let literal: Option<IpAddr> = match url.host() {
                    Some(url::Host::Ipv4(ip)) => Some(ip.into()),
                    Some(url::Host::Ipv6(ip)) => Some(ip.into()),
                    _ => None,
                };
                let checked = literal.map(|ip| guard::check(ip, shared.settings.public_only));
                checked.transpose().map_err(|refused| Setback::Final(refused.into()))?;
                (&proxy.url, None)
            }
        };
        let name = peer.host().unwrap_or(url::Host::Domain(""));
        let (names, addresses) = (&shared.web.names, &host.site.addresses);
        match names.resolve(name, addresses, public_only, now, &mut self.watch).await {
            Err(Setback::Transient(error) | Setback::Final(Fault::Link(error)))
                if route.proxy.is_some() =>
            {
                Err(Setback::Final(proxy_fault(error).into()))
            }
            Err(Setback::Transient(error)) => Err(Setback::Unreachable(error)),
            resolved => resolved,
        }
    }
}

/// After a timeout, checks that the proxy itself accepts connections. If it does, the host is to
/// blame.
async fn probe(proxy: &Proxy, addresses: Vec<IpAddr>, limit: Duration) -> Result<(), LocalFault> {
    let port = proxy.url.port_or_known_default().unwrap_or_default();
    let addresses: Vec<_> = addresses.into_iter().map(|ip| SocketAddr::new(ip, port)).collect();
    let connect = tokio::time::timeout(limit, tokio::net::TcpStream::connect(&addresses[..]));
    connect.await.map_err(proxy_fault)?.map(drop).map_err(proxy_fault)
}

pub(super) fn jittered(delay: Duration) -> Duration {
    delay.mul_f64(0.5 + fastrand::f64())
}

/// 520 to 524 are a CDN's codes for an origin that it could not reach.
fn is_transient(status: StatusCode) -> bool {
    matches!(status.as_u16(), 408 | 429 | 500 | 502..=504 | 520..=524)
}

pub(super) fn status_error(status: StatusCode) -> LinkError {
    let reason = match status.as_u16() {
        404 => Reason::NotFound,
        300..=399 => Reason::Redirect,
        400..=499 => Reason::Http4xx,
        500..=599 => Reason::Http5xx,
        _ => Reason::Protocol,
    };
    let text = format!("HTTP {} {}", status.as_u16(), status.canonical_reason().unwrap_or(""));
    LinkError::new(reason, text.trim_end())
}

fn retry_after(headers: &HeaderMap, now: SystemTime) -> Option<Duration> {
    let value = headers.get(RETRY_AFTER)?.to_str().ok()?.trim();
    match value.parse() {
        Ok(seconds) => Some(Duration::from_secs(seconds)),
        Err(_) => httpdate::parse_http_date(value).ok()?.duration_since(now).ok(),
    }
}

fn redirect_target(from: &Url, headers: &HeaderMap) -> Result<Url, LinkError> {
    let unusable = |why: &str| LinkError::new(Reason::Redirect, format!("a redirect {why}"));
    let location = headers.get(LOCATION).ok_or_else(|| unusable("without a Location"))?;
    // Browsers escape the raw bytes, whatever encoding they are in.
    let mut escaped = String::new();
    for &byte in location.as_bytes() {
        match byte.is_ascii() {
            true => escaped.push(byte.into()),
            false => escaped.push_str(&format!("%{byte:02X}")),
        }
    }
    let target = from.join(&escaped).map_err(|_| unusable("to an invalid URL"))?;
    if !is_http(&target) {
        return Err(LinkError::new(Reason::Refused, "a redirect away from http and https"));
    }
    Ok(target)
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
