//! A site's ways to opt out: the `X-Robots-Tag` header, and `robots.txt` (RFC 9309).

use std::sync::Arc;
use std::time::Duration;

use blobflow_runtime::lock;
use http::HeaderMap;
use tokio::time::Instant;
use url::{Position, Url};

use super::requester::{Answer, Requester, Trail, status_error};
use crate::base::{Fault, FetcherConfig, LinkError, Reason, jittered};
use crate::http::web::{RobotsCache, Rules, Verdict, product};

/// RFC 9309 asks crawlers to read at least 500 KiB.
const MAX_FILE: usize = 512 << 10;
/// How long a host's rows wait for an unreadable `robots.txt`, and then how long they fail before
/// it is requested again. A multiple of the first backoff: 30 s by default.
const PATIENCE: u32 = 120;
/// Directives of the form `name: value`. Before any other colon stands a crawler's name.
const WITH_VALUE: [&str; 4] =
    ["unavailable_after", "max-snippet", "max-image-preview", "max-video-preview"];

pub(crate) fn check_tags(headers: &HeaderMap, settings: &FetcherConfig) -> Result<(), LinkError> {
    for value in headers.get_all("x-robots-tag") {
        let value = String::from_utf8_lossy(value.as_bytes()).to_ascii_lowercase();
        if let Some(tag) = opt_out(&value, product(&settings.user_agent), &settings.robots_tags) {
            return Err(LinkError::new(Reason::OptedOut, format!("X-Robots-Tag: {tag}")));
        }
    }
    Ok(())
}

fn opt_out<'a>(value: &'a str, agent: &str, tags: &[String]) -> Option<&'a str> {
    let mut for_us = true;
    for mut item in value.split(',') {
        if let Some((name, rest)) = item.split_once(':').map(|(name, rest)| (name.trim(), rest))
            && !WITH_VALUE.contains(&name)
            && !name.contains(' ')
        {
            for_us = name == "*" || name.eq_ignore_ascii_case(agent);
            item = rest;
        }
        let listed = item.split_whitespace().find(|word| tags.iter().any(|tag| tag == word));
        if for_us && listed.is_some() {
            return listed;
        }
    }
    None
}

impl RobotsCache {
    /// Fetches `robots.txt`. One fetch does so while the host's other fetches wait.
    async fn refresh(
        &self,
        requester: &mut Requester<'_>,
        trail: &Trail<'_>,
    ) -> Result<Verdict, Fault> {
        // Give up the concurrency slot while waiting, because the fetch that reads may need it.
        requester.step_aside();
        let _alone = requester.watch.excuse(self.reading.lock()).await;
        if let Some(verdict) = self.current() {
            return Ok(verdict);
        }
        let settings = &requester.web.settings;
        let (began, patience) = (Instant::now(), settings.backoff * PATIENCE);
        let earlier = lock(&self.latest).clone().map(|it| it.0);
        let (verdict, lifetime) = loop {
            match (read(requester, trail).await?, &earlier) {
                (Ok(rules), _) => break (Ok(rules), settings.robots_lifetime),
                // The RFC lets old rules stand while the file is unreachable.
                (Err(_), Some(Ok(rules))) => break (Ok(rules.clone()), patience),
                (Err(_), None) if settings.retries > 0 && began.elapsed() < patience => {
                    requester.step_aside();
                    let pause = jittered(patience / 16).max(Duration::from_millis(1));
                    requester.watch.excuse(tokio::time::sleep(pause)).await;
                }
                (Err(error), _) => break (Err(error), patience),
            }
        };
        requester.forget_tries();
        *lock(&self.latest) = Some((verdict.clone(), Instant::now() + lifetime));
        Ok(verdict)
    }
}

/// Fails if the host's `robots.txt` disallows the URL that `trail` has come to.
pub(crate) async fn check_file(
    requester: &mut Requester<'_>,
    trail: &Trail<'_>,
) -> Result<(), Fault> {
    let host = requester.web.hosts.of_url(&trail.url);
    let rules = match host.site.robots.current() {
        Some(verdict) => verdict?,
        None => host.site.robots.refresh(requester, trail).await??,
    };
    match rules.allow(&trail.url[Position::BeforePath..Position::AfterQuery]) {
        true => Ok(()),
        false => Err(Fault::link(Reason::RobotsTxt, "robots.txt disallows the path")),
    }
}

/// Fetches and parses `robots.txt`. A missing file allows everything. The inner error means that
/// the file is unreadable, and the outer one that the host itself failed.
async fn read(requester: &mut Requester<'_>, trail: &Trail<'_>) -> Result<Verdict, Fault> {
    let settings = &requester.web.settings;
    let mut file = Url::clone(&trail.url);
    file.set_path("/robots.txt");
    file.set_query(None);
    let unreachable = |error: LinkError| {
        let detail = format!("cannot read robots.txt ({error})");
        Ok(Err(LinkError::new(Reason::RobotsUnreachable, detail)))
    };
    let Answer { response, lease: _lease } = match requester.get(&file, trail.trust.clone()).await {
        Err(Fault::Link(error)) => match error.reason() {
            Reason::Redirect => return Ok(Ok(Arc::default())),
            Reason::Http4xx | Reason::Http5xx => return unreachable(error),
            _ => return Err(error.into()),
        },
        answer => answer?,
    };
    match response.status().as_u16() {
        200..=299 => {}
        300..=499 => return Ok(Ok(Arc::default())),
        _ => return unreachable(status_error(response.status())),
    }
    let text = match requester.read_small(response, MAX_FILE).await? {
        Ok(text) => text,
        Err(error) => return unreachable(error),
    };
    Ok(Ok(Rules::parse(&String::from_utf8_lossy(&text), product(&settings.user_agent)).into()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tag_counts_unless_it_is_for_another_crawler() {
        let tags = ["noai".to_owned()];
        for (value, opts_out) in [
            ("noindex, noai", true),
            ("noaim", false),
            ("blobflow: noai", true),
            ("otherbot: noindex, noai", false),
            ("otherbot: noindex, blobflow: noai", true),
            ("max-snippet: 20, noai", true),
            ("unavailable_after: fri, 25 jun 2010 15:00:00 gmt, noai", true),
        ] {
            assert_eq!(opt_out(value, "blobflow", &tags).is_some(), opts_out, "{value}");
        }
    }
}
