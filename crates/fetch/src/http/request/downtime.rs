//! Holds a host's rows while it is down or has banned us.
//!
//! Failures alone cannot tell that from URLs that always fail. So one element probes: it asks again
//! for a URL that the host has served, while every other request to the host waits.

use std::time::Duration;

use http::HeaderMap;
use tokio::time::{Instant, sleep, timeout};
use url::Url;

use super::requester::{Requester, is_transient, status_error};
use super::tries::{asked_pause, first_pause, is_throttle, obey_long_pause};
use crate::hosts::{Host, SHORT_PAUSE};
use crate::http::route::Trust;
use crate::http::setback::Setback;
use crate::http::web::Site;

/// How long rows wait for a host, in pauses of the first length: two minutes by default.
const PATIENCE: u32 = 120;
/// The longest pause between probes of a host that is down. A ban has no such limit, because each
/// probe may restart it.
const LONGEST_PAUSE: u32 = 8;

impl Requester<'_> {
    /// If the host has served nothing since `since`, finds out whether it is down, and waits while
    /// it is. Returns whether it has come back after the failed request that was `sent`.
    pub(crate) async fn wait_while_down(
        &mut self,
        host: &Host<Site>,
        since: Instant,
        sent: Instant,
        trust: &Trust,
    ) -> bool {
        let settings = &self.web.settings;
        let is_suspect = {
            let health = host.health();
            health.url_to_probe(since).is_some() && health.death(Instant::now()).is_none()
        };
        if is_suspect && settings.retries > 0 {
            self.step_aside();
            let remaining = self.watch.remaining();
            let _waiting = self.metrics.wait(remaining.min(first_pause(settings) * PATIENCE));
            let wait = async {
                let _alone = host.prober.lock().await;
                let url = {
                    let health = host.health();
                    health.url_to_probe(since).filter(|_| !health.came_back_after(sent)).cloned()
                };
                if let Some(url) = url {
                    self.probe_until_up(host, &url, trust).await;
                }
            };
            let _ = timeout(remaining, wait).await;
            self.step_aside();
        }
        host.health().came_back_after(sent) && !self.watch.remaining().is_zero()
    }

    async fn probe_until_up(&mut self, host: &Host<Site>, url: &Url, trust: &Trust) {
        // Keeps other requests from the host meanwhile.
        host.health().is_probed = true;
        scopeguard::defer! {
            host.health().is_probed = false;
            host.changed.notify_waiters();
        }
        let web = self.web;
        let unit = first_pause(&web.settings);
        let (mut pause, mut is_ban) = (unit, false);
        loop {
            web.hosts.take_probe_turn(self.slot, host).await;
            let sent = Instant::now();
            let answer = self.exchange(host, url, &HeaderMap::new(), trust, sent).await;
            let now = Instant::now();
            let (status, asked) = match answer {
                Ok(answer) => {
                    (Some(answer.response.status()), asked_pause(answer.response.headers()))
                }
                // Waiting would not mend this, so the element's own failure stands.
                Err(Setback::Final(_)) => return host.health().give_up(),
                Err(_) => (None, Duration::ZERO),
            };
            if status.is_some_and(|status| !is_transient(status)) {
                let mut health = host.health();
                health.served(sent, None);
                return match health.come_back(now) {
                    Some(length) if is_ban => host.pace().ban_ended(length, unit),
                    Some(_) => {}
                    None => host.pace().blame_urls(),
                };
            }
            let since = host.health().down(now);
            host.mark_slow();
            let throttle = status.filter(|&status| is_throttle(status));
            if let Some(status) = throttle.filter(|_| asked > SHORT_PAUSE) {
                obey_long_pause(host, &web.settings, asked, &status_error(status));
                host.health().come_back(now);
                return;
            }
            if now - since >= unit * PATIENCE {
                return host.health().give_up();
            }
            // A 503 is also what a restart looks like, unless the host has done it before.
            let is_repeat = host.health().has_come_back();
            is_ban = asked.is_zero() && throttle.is_some_and(|status| status == 429 || is_repeat);
            self.step_aside();
            sleep(pause.max(asked.min(SHORT_PAUSE))).await;
            pause =
                if throttle.is_some() { pause * 2 } else { (pause * 2).min(unit * LONGEST_PAUSE) };
        }
    }
}
