//! A site's ways to opt out: the `X-Robots-Tag` header, and `robots.txt` (RFC 9309).

use futures::future::BoxFuture;
use http::HeaderMap;
use url::{Position, Url};

use super::decode::{Body, Broken, codings};
use super::request::{Answer, Requester, status_error};
use crate::fetch::builder::Settings;
use crate::fetch::error::{Fault, LinkError, Reason};
use crate::fetch::hosts::Host;

/// The RFC asks that at least 500 KiB be read.
const MAX_FILE: usize = 512 << 10;
/// Directives whose colon is followed by a value, and does not end a crawler's name.
const WITH_VALUE: [&str; 4] =
    ["unavailable_after", "max-snippet", "max-image-preview", "max-video-preview"];

/// The product name at the start of a user agent.
fn product(user_agent: &str) -> &str {
    user_agent.trim().split(['/', ' ']).next().unwrap_or_default()
}

pub(super) fn check_tags(headers: &HeaderMap, settings: &Settings) -> Result<(), LinkError> {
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

/// Boxed, because reading the file makes requests of its own.
pub(super) fn check<'a>(
    requester: &'a mut Requester<'_>,
    host: &'a Host,
    url: &'a Url,
) -> BoxFuture<'a, Result<(), Fault>> {
    Box::pin(async move {
        if !host.site.robots.initialized() {
            // The one element that reads the file may need a slot that the waiting ones hold.
            requester.step_aside();
        }
        let rules = host.site.robots.get_or_try_init(|| read(requester, url)).await?;
        match rules.allow(&url[Position::BeforePath..Position::AfterQuery]) {
            Ok(true) => Ok(()),
            Ok(false) => Err(Fault::link(Reason::RobotsTxt, "robots.txt disallows the path")),
            Err(error) => Err(error.into()),
        }
    })
}

async fn read(requester: &mut Requester<'_>, url: &Url) -> Result<Rules, Fault> {
    let settings = &requester.task.shared.settings;
    let mut file = url.clone();
    file.set_path("/robots.txt");
    file.set_query(None);
    // A file that cannot be had forbids everything, and one that does not exist forbids nothing.
    let closed = |error: LinkError| {
        let detail = format!("robots.txt is unreachable ({error})");
        Ok(Rules(Err(LinkError::new(Reason::RobotsTxt, detail))))
    };
    let Answer { response, lease: _lease } =
        match requester.get(&file, &HeaderMap::new(), false).await {
            Err(Fault::Link(error)) => match error.reason() {
                Reason::Redirect => return Ok(Rules(Ok(Vec::new()))),
                Reason::Http4xx | Reason::Http5xx => return closed(error),
                _ => return Err(error.into()),
            },
            answer => answer?,
        };
    match response.status().as_u16() {
        200..=299 => {}
        300..=499 => return Ok(Rules(Ok(Vec::new()))),
        _ => return closed(status_error(response.status())),
    }
    let codings = codings(response.headers())?;
    let (mut body, mut text) = (Body::new(response, codings), Vec::new());
    while text.len() < MAX_FILE {
        match requester.watch.limit(settings.idle_timeout, body.chunk()).await? {
            Ok(Some(chunk)) => text.extend_from_slice(&chunk),
            Ok(None) => break,
            Err(Broken::Cut(cut)) if cut.maybe_whole => break,
            Err(Broken::Cut(cut)) => return Err(cut.error.into()),
            Err(Broken::Corrupt(error)) => return closed(error),
        }
    }
    Ok(Rules::parse(&String::from_utf8_lossy(&text), product(&settings.user_agent)))
}

/// The patterns that apply to us and whether each allows, or why the host is closed.
pub(super) struct Rules(Result<Vec<(String, bool)>, LinkError>);

impl Rules {
    fn parse(text: &str, agent: &str) -> Self {
        let (mut ours, mut anyones) = (None, Vec::new());
        let (mut names_us, mut names_anyone, mut in_rules) = (false, false, false);
        for line in text.trim_start_matches('\u{feff}').split(['\n', '\r']) {
            let line = line.split('#').next().unwrap_or_default();
            let Some((key, value)) = line.split_once(':') else { continue };
            let (key, value) = (key.trim().to_ascii_lowercase(), value.trim());
            if key == "user-agent" {
                if std::mem::take(&mut in_rules) {
                    (names_us, names_anyone) = (false, false);
                }
                names_anyone |= value == "*";
                if product(value).eq_ignore_ascii_case(agent) {
                    names_us = true;
                    ours.get_or_insert_with(Vec::new);
                }
            } else if key == "allow" || key == "disallow" {
                in_rules = true;
                let rule = (!value.is_empty()).then(|| (normalise(value), key == "allow"));
                if names_us {
                    ours.get_or_insert_with(Vec::new).extend(rule);
                } else if names_anyone {
                    anyones.extend(rule);
                }
            }
        }
        Self(Ok(ours.unwrap_or(anyones)))
    }

    /// The longest matching pattern decides, and `Allow` wins a tie.
    fn allow(&self, path: &str) -> Result<bool, LinkError> {
        let (rules, path) = (self.0.as_ref().map_err(Clone::clone)?, normalise(path));
        let matching = rules.iter().filter(|(pattern, _)| matches(pattern, &path));
        let decisive = matching.map(|(pattern, allows)| (pattern.len(), *allows)).max();
        Ok(decisive.is_none_or(|(_, allows)| allows))
    }
}

/// Spells each byte one way: unreserved ones plain, and escapes in upper case.
fn normalise(path: &str) -> String {
    let (mut normal, mut rest) = (String::new(), path.as_bytes());
    while let [first, after @ ..] = rest {
        let escape =
            after.get(..2).filter(|_| *first == b'%').and_then(|two| hex::decode(two).ok());
        let (byte, plain) = match escape.as_deref() {
            Some(&[byte]) => (byte, byte.is_ascii_alphanumeric() || b"-._~".contains(&byte)),
            _ => (*first, first.is_ascii_graphic()),
        };
        match plain {
            true => normal.push(byte.into()),
            false => normal.push_str(&format!("%{byte:02X}")),
        }
        rest = if escape.is_some() { &after[2..] } else { after };
    }
    normal
}

fn matches(pattern: &str, path: &str) -> bool {
    let anchored = pattern.strip_suffix('$');
    let mut parts = anchored.unwrap_or(pattern).split('*');
    let Some(mut rest) = path.strip_prefix(parts.next().unwrap_or_default()) else { return false };
    let Some(last) = parts.next_back() else { return anchored.is_none() || rest.is_empty() };
    for part in parts {
        let Some((_, after)) = rest.split_once(part) else { return false };
        rest = after;
    }
    if anchored.is_some() { rest.ends_with(last) } else { rest.contains(last) }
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

    #[test]
    fn the_longest_rule_of_our_own_group_decides() {
        let text = "\u{feff}User-agent: *\nDisallow: /\n\nuser-agent: BlobFlow/1\r\nUser-agent: b\n\
                    Disallow: /a # why\nAllow: /a/open\nDisallow: /*.gif$\nDisallow:\n\
                    Disallow: /café\nDisallow: /%7ex\nAllow: /tie\nDisallow: /tie\n\
                    User-agent: c\nDisallow: /c";
        let rules = Rules::parse(text, "blobflow");
        for path in ["/", "/a/open/1", "/x.gif?1", "/tie", "/c"] {
            assert_eq!(rules.allow(path), Ok(true), "{path}");
        }
        for path in ["/a", "/about", "/x/y.gif", "/caf%c3%a9/1", "/~x"] {
            assert_eq!(rules.allow(path), Ok(false), "{path}");
        }
        assert_eq!(Rules::parse(text, "stranger").allow("/c/d"), Ok(false));
        assert_eq!(Rules::parse("<html>", "blobflow").allow("/"), Ok(true));
    }
}
