//! Waits for a host's first answer, so that a silent host costs one timeout and a slow one still wins.

use std::pin::pin;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tokio::time::{Instant, sleep_until, timeout};

use crate::base::{FetcherConfig, Metrics, Waiting};
use crate::hosts::{Host, Slot};
use crate::http::setback::Setback;
use crate::http::web::{Site, Web};

/// A wait for an answer that is longer than this marks the host as slow: 2 s by default.
pub(crate) fn slow_after(settings: &FetcherConfig) -> Duration {
    settings.connect_timeout / 5
}

/// One element's wait for a host that has never answered.
#[derive(Default)]
pub(crate) struct FirstContact {
    /// The requests that the latest wait sent beside its first.
    pub overlapped: u32,
    pub waiting: Option<Waiting>,
}

impl FirstContact {
    /// Awaits `send`. While that stays silent, it spends up to `retries` on further requests beside it.
    pub async fn race<T, F: Future<Output = Result<T, Setback>>>(
        &mut self,
        web: &Web,
        metrics: &Metrics,
        host: &Host<Site>,
        slot: &mut Slot<Site>,
        retries: u32,
        send: impl Fn() -> F,
    ) -> Result<T, Setback> {
        let (settings, began) = (&*web.settings, Instant::now());
        self.overlapped = 0;
        let mut first = pin!(send());
        if let Ok(result) = timeout(slow_after(settings), &mut first).await {
            return result;
        }
        host.mark_slow();
        // A concurrency that the user chose is a promise about connections too.
        if settings.concurrency.is_none() && !web.congestion.lasted_until(began) {
            web.hosts.wait_aside(slot);
        }
        let longest = longest_wait(settings, retries).saturating_sub(began.elapsed());
        self.waiting.get_or_insert_with(|| metrics.wait(longest));

        // The first request has connected or failed by the connect timeout. The others follow it.
        let step = settings.idle_timeout / retries.saturating_add(1);
        let (mut next, mut left) = (began + settings.connect_timeout + step, retries);
        let mut others = FuturesUnordered::new();
        loop {
            tokio::select! {
                biased;
                result = &mut first => return result,
                Some(result) = others.next() => if let Ok(answer) = result { return Ok(answer) },
                cause = host.death() => return Err(Setback::Final(cause.into())),
                () = sleep_until(next), if left > 0 => {
                    (next, left) = (next + step, left - 1);
                    if let Some(slots) = web.hosts.spare_slots(host) {
                        self.overlapped += 1;
                        metrics.retries.add(1);
                        let request = Box::pin(send());
                        others.push(async move {
                            let _slots = slots;
                            request.await
                        });
                    }
                }
            }
        }
    }
}

/// The longer of one wait for a response, and a connect timeout for each try with its backoff.
fn longest_wait(settings: &FetcherConfig, retries: u32) -> Duration {
    let each = settings.connect_timeout + 3 * settings.backoff;
    let connecting = each.saturating_mul(retries.saturating_add(1));
    connecting.max(settings.connect_timeout + settings.idle_timeout).min(settings.timeout)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::{Limits, LinkError, Reason};
    use crate::hosts::{Congestion, Hosts};
    use crate::http::request::tries::Tries;

    #[tokio::test]
    async fn a_connect_timeout_gets_extra_tries_while_most_new_hosts_are_slow() {
        let (settings, now) = (FetcherConfig::default(), Instant::now());
        let hosts = Hosts::new(&settings, Limits::of_process(1), Default::default());
        let host = hosts.of_url(&"http://a.test".parse().unwrap());
        let timeout = LinkError::new(Reason::Timeout, "");
        for (slow_of_16, retries) in [(8, 3), (9, 11)] {
            let (congestion, mut tries) = (Congestion::default(), Tries::new(&settings));
            (0..16).for_each(|nth| congestion.first_answer(nth < slow_of_16, now));
            let next = || tries.after_no_connection(&host, &timeout, congestion.lasted_until(now));
            assert_eq!(std::iter::from_fn(next).count(), retries);
        }
    }
}
