//! Requests one object until there is a final response. Handles retries, redirects and each host's
//! rate limit.

use std::borrow::Cow;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use http::header::LOCATION;
use http::{HeaderMap, StatusCode};
use percent_encoding::{AsciiSet, percent_encode};
use tokio::time::{Instant, sleep};
use url::Url;

use super::cookies::Cookies;
use super::first_contact::{FirstContact, slow_after};
use super::tries::{Tries, asked_pause, first_pause, is_throttle};
use crate::base::{
    Fault, LinkError, LocalFault, Metrics, Network, Reach, Reason, Shortage, Watch, is_http, port,
};
use crate::hosts::{Host, Limited, Slot};
use crate::http::route::Trust;
use crate::http::setback::Setback;
use crate::http::transport::{
    Broken, Client, Cut, DecodedBody, Lease, Response, basic_credentials, codings,
};
use crate::http::web::{Site, Web};

const MAX_REDIRECTS: usize = 20;

/// Makes the requests for one object, which share a deadline and the retries.
pub(crate) struct Requester<'a> {
    pub web: &'a Web,
    pub metrics: &'a Metrics,
    /// Whether the list is known to be public, which can change during a fetch.
    public_only: &'a AtomicBool,
    pub watch: Watch,
    pub(crate) slot: &'a mut Slot<Site>,
    /// Whether the next request may go without waiting for the host. True at first, because the
    /// queue has already waited for it.
    has_turn: bool,
    tries: Tries<'a>,
    first_contact: FirstContact,
    /// The reach of a URL that the latest host names.
    pub onward: Reach,
}

/// A request that failed in a way that may pass.
struct Failed {
    error: LinkError,
    /// The delay before the next try, if one is left.
    delay: Option<Duration>,
    is_unreachable: bool,
    may_be_ban: bool,
}

impl Failed {
    fn new(error: LinkError, delay: Option<Duration>) -> Self {
        Self { error, delay, is_unreachable: false, may_be_ban: false }
    }
}

/// Where one request's redirects have led so far.
pub(crate) struct Trail<'a> {
    pub url: Cow<'a, Url>,
    redirects: usize,
    pub trust: Trust,
    cookies: Cookies,
}

impl<'a> Trail<'a> {
    pub fn new(url: &'a Url, trust: Trust) -> Self {
        Self { url: Cow::Borrowed(url), redirects: 0, trust, cookies: Cookies::default() }
    }
}

/// A response, and the lease that counts its connection as busy.
pub(crate) struct Answer {
    pub response: Response,
    pub lease: Lease,
}

impl<'a> Requester<'a> {
    pub fn new(
        web: &'a Web,
        metrics: &'a Metrics,
        public_only: &'a AtomicBool,
        slot: &'a mut Slot<Site>,
    ) -> Self {
        let (watch, tries) = (Watch::start(web.settings.timeout), Tries::new(&web.settings));
        let (first_contact, onward) = (FirstContact::default(), Reach::of_list(public_only));
        Self {
            web,
            metrics,
            public_only,
            watch,
            slot,
            has_turn: true,
            tries,
            first_contact,
            onward,
        }
    }

    /// The reach of the URLs in the list.
    pub fn reach(&self) -> Reach {
        Reach::of_list(self.public_only)
    }

    /// The response at the end of the redirects, with a status that is not worth a retry.
    pub async fn get(&mut self, url: &Url, trust: Trust) -> Result<Answer, Fault> {
        let mut trail = Trail::new(url, trust);
        loop {
            if let Some(answer) = self.follow(&mut trail, &HeaderMap::new()).await? {
                return Ok(answer);
            }
        }
    }

    /// Reads a small file, such as `robots.txt`, and stops once it has more than `most` bytes. The
    /// inner error means that its body is cut or corrupt.
    pub async fn read_small(
        &mut self,
        response: Response,
        most: usize,
    ) -> Result<Result<Vec<u8>, LinkError>, LinkError> {
        let codings = codings(response.headers(), false)?;
        let (mut body, mut file) = (DecodedBody::new(response, codings), Vec::new());
        while file.len() <= most {
            match self.watch.limit(self.web.settings.idle_timeout, body.chunk()).await? {
                Ok(Some(chunk)) => file.extend_from_slice(&chunk),
                Ok(None) | Err(Broken::Cut(Cut { maybe_whole: true, .. })) => break,
                Err(Broken::Cut(Cut { error, .. }) | Broken::Corrupt(error)) => {
                    return Ok(Err(error));
                }
            }
        }
        Ok(Ok(file))
    }

    /// Requests `trail.url`. On a redirect, sets it to the new URL and returns `None`.
    pub async fn follow(
        &mut self,
        trail: &mut Trail<'_>,
        headers: &HeaderMap,
    ) -> Result<Option<Answer>, Fault> {
        self.web.settings.denied.check_whole(&trail.url)?;
        let host = self.web.hosts.of_url(&trail.url);
        let headers = trail.cookies.added_to(headers, &trail.url);
        let answer = self.persist(&host, &trail.url, &headers, &trail.trust).await?;
        if !matches!(answer.response.status().as_u16(), 301..=303 | 307 | 308) {
            return Ok(Some(answer));
        }
        let secrets = host.site.secrets();
        let had_credentials = secrets.iter().any(|it| trail.trust.may_send(it))
            || basic_credentials(&trail.url).is_some();
        trail.cookies.store(&trail.url, answer.response.headers(), had_credentials);
        let target = redirect_target(&trail.url, answer.response.headers())?;
        trail.trust.follow(&trail.url, &target, secrets);
        (trail.url, trail.trust.reach) = (Cow::Owned(target), self.onward);
        trail.redirects += 1;
        if trail.redirects > MAX_REDIRECTS {
            return Err(Fault::link(
                Reason::Redirect,
                format!("more than {MAX_REDIRECTS} redirects"),
            ));
        }
        Ok(None)
    }

    /// Asks for one URL until the answer is final or the tries are spent.
    async fn persist(
        &mut self,
        host: &Arc<Host<Site>>,
        url: &Url,
        headers: &HeaderMap,
        trust: &Trust,
    ) -> Result<Answer, Fault> {
        let web = self.web;
        let mut shortage = Shortage::default();
        loop {
            if !std::mem::take(&mut self.has_turn) {
                self.watch.excuse(Box::pin(web.hosts.take_turn(self.slot, host))).await;
            }
            let sent = Instant::now();
            let death = host.health().death(sent).cloned();
            if let Some(cause) = death {
                if !host.may_reopen() && host.health().was_dead() {
                    return Err(cause.into());
                }
                self.step_aside();
                self.watch.excuse(Box::pin(host.until_decided())).await;
                continue;
            }
            let in_flight = host.in_flight();
            let failed = match self.exchange(host, url, headers, trust, sent).await {
                Ok(answer) if is_transient(answer.response.status()) => {
                    self.after_status(host, answer.response, sent)
                }
                Ok(answer) => {
                    // A probe repeats the URL, with secrets that a foreign host must not steer.
                    let is_fit_for_probes = answer.response.status().is_success()
                        && host.site.secrets().iter().all(|it| trust.may_send(it));
                    self.note_served(host, url, is_fit_for_probes, sent);
                    return Ok(answer);
                }
                Err(Setback::Final(fault)) => return Err(fault),
                Err(Setback::Shortage(cause)) => {
                    drop(in_flight);
                    web.pool.close_idle();
                    self.watch.excuse(sleep(shortage.pause(cause)?)).await;
                    continue;
                }
                Err(Setback::Dropped(error)) if !self.tries.redialled => {
                    self.tries.redialled = true;
                    Failed::new(error, Some(Duration::ZERO))
                }
                Err(Setback::Transient(error)) if self.is_silence(host, &error, sent) => {
                    let delay =
                        self.tries.after_silence(host, &error, 1 + self.first_contact.overlapped);
                    Failed::new(error, delay)
                }
                Err(Setback::Dropped(error) | Setback::Transient(error)) => {
                    Failed::new(error, self.tries.after_failure(Duration::ZERO))
                }
                Err(Setback::Unreachable(error)) => {
                    let is_congested = web.congestion.lasted_until(sent);
                    let delay = self.tries.after_no_connection(host, &error, is_congested);
                    Failed { is_unreachable: true, ..Failed::new(error, delay) }
                }
            };
            drop(in_flight);
            Box::pin(self.wait_for_next_try(host, failed, sent, trust)).await?;
        }
    }

    /// Returns the error if there will be no next try.
    async fn wait_for_next_try(
        &mut self,
        host: &Host<Site>,
        mut failed: Failed,
        sent: Instant,
        trust: &Trust,
    ) -> Result<(), LinkError> {
        let (now, settings) = (Instant::now(), &self.web.settings);
        let delay = failed.delay.filter(|&delay| delay < self.watch.remaining());
        let names = &self.web.names;
        // The host is not to blame, and the outage guard takes over the waiting.
        if failed.error.reason() == Reason::Resolver
            && settings.max_failure_ratio < 1.0
            && (delay.is_none() || names.is_down())
            && names.proves_down().await
        {
            failed.error.is_resolver_down = true;
            return Err(failed.error);
        }
        let previous_failure = self.tries.failed_at.replace(now);
        let suspect_since = match delay {
            None => previous_failure.or(Some(now)),
            Some(_) => now.checked_sub(first_pause(settings)).filter(|_| failed.may_be_ban),
        };
        if let Some(since) = suspect_since
            && self.wait_while_down(host, since, sent, trust).await
        {
            self.forget_tries();
            self.metrics.retries.add(1);
            return Ok(());
        }
        let Some(delay) = delay else {
            self.tries.give_up(host, &failed.error, failed.is_unreachable);
            return Err(failed.error);
        };
        self.metrics.retries.add(1);
        self.rest(delay).await;
        Ok(())
    }

    /// Gives up this fetch's concurrency slot until its next request, so that others can run.
    pub fn step_aside(&mut self) {
        self.slot.step_aside();
        self.has_turn = false;
    }

    /// Resets the retry counts, when the failures so far were not about the object.
    pub fn forget_tries(&mut self) {
        self.tries = Tries::new(&self.web.settings);
    }

    pub async fn rest(&mut self, delay: Duration) {
        if !delay.is_zero() {
            self.step_aside();
            let is_long = delay > slow_after(&self.web.settings);
            let _waiting = is_long.then(|| self.metrics.wait(delay));
            sleep(delay).await;
        }
    }

    fn note_served(
        &mut self,
        host: &Arc<Host<Site>>,
        url: &Url,
        is_fit_for_probes: bool,
        sent: Instant,
    ) {
        let (web, now) = (self.web, Instant::now());
        let was_slow = now - sent > slow_after(&web.settings);
        if was_slow {
            host.mark_slow();
        }
        let was_closed = host.health().was_dead();
        let is_first = host.health().served(sent, is_fit_for_probes.then_some(url));
        if host.pace().served(now) || was_closed {
            host.changed.notify_waiters();
        }
        if is_first {
            let proxy = host.site.route.get().and_then(|route| route.proxy.as_ref());
            web.witnesses.add(host, port(proxy.map_or(url, |proxy| &proxy.url)));
            web.congestion.first_answer(was_slow, now);
        }
    }

    /// Whether a host that has never answered let the whole wait for a response pass.
    fn is_silence(&self, host: &Host<Site>, error: &LinkError, sent: Instant) -> bool {
        error.reason() == Reason::Timeout
            && !host.health().has_answered()
            && !self.watch.remaining().is_zero()
            && !self.web.congestion.lasted_until(sent + self.head_patience() / 2)
    }

    fn head_patience(&self) -> Duration {
        self.web.settings.connect_timeout + self.web.settings.idle_timeout
    }

    fn after_status(&mut self, host: &Host<Site>, response: Response, sent: Instant) -> Failed {
        let (status, asked) = (response.status(), asked_pause(response.headers()));
        let error = status_error(status);
        if !is_throttle(status) {
            host.pace().served(Instant::now());
            return Failed::new(error, self.tries.after_failure(asked));
        }
        let delay = self.tries.after_throttle(host, status, &error, asked, sent);
        if host.pace().is_paused(Instant::now()) {
            host.mark_slow();
        }
        let may_be_ban = asked.is_zero() && host.pace().limited() == Limited::Host;
        Failed { may_be_ban, ..Failed::new(error, delay) }
    }

    pub(crate) async fn exchange(
        &mut self,
        host: &Host<Site>,
        url: &Url,
        headers: &HeaderMap,
        trust: &Trust,
        now: Instant,
    ) -> Result<Answer, Setback> {
        let (settings, web) = (&*self.web.settings, self.web);
        let local = |fault: LocalFault| Setback::Final(fault.into());
        let (route, network) = self
            .metrics
            .resolving
            .during(pin!(web.locate(host, url, now, &mut self.watch)))
            .await?;
        let onward = trust.reach.enter(url.host_str().unwrap_or_default(), network);
        self.onward = onward.map_err(|refused| Setback::Final(refused.into()))?;
        let public_only =
            route.proxy.is_none() && (network == Network::Public || trust.reach != Reach::Anywhere);

        let addresses = &host.site.addresses;
        let is_tls = |url: &Url| url.scheme() == "https";
        let speaks_tls = is_tls(url) || route.proxy.as_ref().is_some_and(|p| is_tls(&p.url));
        let new_client = || {
            let tls = speaks_tls.then(|| web.tls.config()).transpose().map_err(local)?;
            Client::new(settings, url, addresses, public_only, tls)
        };
        let mut headers = headers.clone();
        route.add_secrets(&mut headers, trust);
        let send = |headers| async move {
            let (client, lease) = web.pool.lease(&host.key, public_only, new_client)?;
            let response = client.get(url, headers, route, &web.pool.crowd).await?;
            Ok(Answer { response, lease })
        };
        let (patience, has_answered) = (self.head_patience(), host.health().has_answered());
        let sent = if has_answered {
            self.watch.limit(patience, pin!(send(headers))).await
        } else {
            let (retries, send) = (self.tries.retries_left(), || send(headers.clone()));
            let race = self.first_contact.race(web, self.metrics, host, self.slot, retries, send);
            self.watch.limit(patience, Box::pin(race)).await
        };
        let answer = sent.map_err(Setback::Transient)??;
        host.health().answered();
        self.first_contact.waiting = None;
        Ok(answer)
    }
}

/// 520 to 524 are a CDN's codes for an origin that it could not reach.
pub(crate) fn is_transient(status: StatusCode) -> bool {
    matches!(status.as_u16(), 408 | 429 | 500 | 502..=504 | 520..=524)
}

pub(crate) fn status_error(status: StatusCode) -> LinkError {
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

fn redirect_target(from: &Url, headers: &HeaderMap) -> Result<Url, LinkError> {
    let unusable = |why: &str| LinkError::new(Reason::Redirect, format!("a redirect {why}"));
    let location = headers.get(LOCATION).ok_or_else(|| unusable("without a Location"))?;
    // Browsers escape the raw bytes, whatever encoding they are in.
    let escaped = percent_encode(location.as_bytes(), &AsciiSet::EMPTY).to_string();
    let target = from.join(&escaped).map_err(|_| unusable("to an invalid URL"))?;
    if !is_http(&target) {
        return Err(LinkError::new(Reason::Refused, "a redirect away from http and https"));
    }
    Ok(target)
}
