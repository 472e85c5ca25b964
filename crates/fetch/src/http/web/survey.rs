//! Tells a public list from an internal one, by the hosts of a sample of its rows.

use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tokio::time::{Instant, timeout};
use url::Url;

use super::state::Web;
use crate::base::{Fault, Network, Reason, Watch, event_loops, is_http, port};
use crate::http::setback::Setback;

const SAMPLE: usize = 50;
const PATIENCE: Duration = Duration::from_secs(3);
/// A list is internal if it has more than this many private rows for each public one.
const ODDS: usize = 9;

/// What one row says about its list.
enum Evidence {
    Public,
    Private,
    NoSuchName,
    Forbidden,
    Unanswered,
}

#[derive(Default)]
struct Tally {
    public: usize,
    private: usize,
    nonexistent: usize,
    /// Rows whose look-up is under way or has failed, and which could be of either kind.
    open: usize,
}

impl Tally {
    fn add(&mut self, evidence: Evidence) {
        match evidence {
            Evidence::Public => self.public += 1,
            Evidence::Private => self.private += 1,
            Evidence::NoSuchName => self.nonexistent += 1,
            Evidence::Forbidden => {}
            Evidence::Unanswered => return,
        }
        self.open -= 1;
    }

    /// Only a clear case is internal, so that a stray address among dead names decides nothing.
    fn is_public(&self) -> Option<bool> {
        if self.public > 0 && ODDS * self.public >= self.private {
            return Some(true);
        }
        let is_internal = self.private > (ODDS * (self.public + self.open)).max(self.nonexistent);
        is_internal.then_some(false)
    }

    /// Whether the open rows cannot change the verdict.
    fn is_settled(&self) -> bool {
        ODDS * self.public >= self.private + self.open
            || self.private > (ODDS * (self.public + self.open)).max(self.nonexistent + self.open)
    }
}

pub(crate) async fn is_public_list(web: &Arc<Web>, urls: &[String]) -> Option<bool> {
    let urls = urls.iter().filter_map(|text| Url::parse(text.trim()).ok().filter(is_http));
    // The same rows give the same sample, so that the shards of a list agree.
    let sample = fastrand::Rng::with_seed(0).choose_multiple(urls, SAMPLE);
    let [runtime, _] = event_loops().ok()?;
    let mut tally = Tally { open: sample.len(), ..Tally::default() };
    // As tasks, the look-ups go on after the verdict, and the fetches get their answers.
    let mut rows: FuturesUnordered<_> =
        sample.into_iter().map(|url| runtime.spawn(examine(web.clone(), url))).collect();
    let count = async {
        while let Some(evidence) = rows.next().await {
            tally.add(evidence.unwrap_or(Evidence::Unanswered));
            if tally.is_settled() {
                break;
            }
        }
    };
    let _ = timeout(PATIENCE, count).await;
    tally.is_public()
}

async fn examine(web: Arc<Web>, url: Url) -> Evidence {
    let (host, watch) = (web.hosts.of_url(&url), &mut Watch::start(web.settings.timeout));
    let port = port(&url);
    match web.locate(&host, &url, Instant::now(), watch).await {
        Ok((route, _))
            if route.proxy.is_none()
                && route.denied.allowed(host.site.addresses.latest(), port).is_err() =>
        {
            Evidence::Forbidden
        }
        Ok((_, Network::Private)) => Evidence::Private,
        Ok(_) => Evidence::Public,
        Err(Setback::Final(Fault::Link(error))) if error.reason() == Reason::Dns => {
            Evidence::NoSuchName
        }
        Err(Setback::Final(Fault::Link(_))) => Evidence::Forbidden,
        Err(_) => Evidence::Unanswered,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_is_internal_only_beyond_doubt() {
        for (public, private, nonexistent, open, verdict) in [
            (1, 1, 0, 0, Some(true)),
            (5, 45, 0, 0, Some(true)),
            (4, 46, 0, 0, Some(false)),
            (0, 1, 0, 0, Some(false)),
            (0, 30, 20, 0, Some(false)),
            (0, 1, 3, 0, None),
            (0, 25, 0, 25, None),
            (1, 0, 0, 49, Some(true)),
            (0, 0, 0, 0, None),
        ] {
            let tally = Tally { public, private, nonexistent, open };
            assert_eq!(tally.is_public(), verdict, "{public} {private} {nonexistent} {open}");
        }
    }
}
