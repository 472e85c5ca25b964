//! The parts of a URL, and the forms of it that are safe to show.

use url::{Position, Url};

pub(crate) fn is_http(url: &Url) -> bool {
    matches!(url.scheme(), "http" | "https")
}

/// The host and port.
pub(crate) fn authority(url: &Url) -> &str {
    &url[Position::BeforeHost..Position::AfterPort]
}

pub(crate) fn port(url: &Url) -> u16 {
    url.port_or_known_default().unwrap_or_default()
}

/// Splits `HOST` or `HOST:PORT` as a user typed it. `None` if the port is no number.
pub(crate) fn split_port(text: &str) -> Option<(&str, Option<u16>)> {
    match text.rsplit_once(':').filter(|_| !text.ends_with(']')) {
        Some((host, port)) => Some((host, Some(port.parse().ok()?))),
        None => Some((text, None)),
    }
}

/// The URL that was meant, if this one has kept the `&amp;` of the page that it was taken from.
pub(crate) fn unescaped(url: &str) -> Option<String> {
    let mut meant = url.contains("&amp;").then(|| url.to_owned())?;
    // Some were escaped more than once.
    while meant.contains("&amp;amp;") {
        meant = meant.replace("amp;amp;", "amp;");
    }
    Some(meant.replace("&amp;", "&"))
}

/// Splits text in which spaces, bars, commas or semicolons stand between HTTP URLs.
///
/// After a `?` only a space or a bar counts, since a query may list URLs of its own.
pub fn split_urls(text: &str) -> impl Iterator<Item = &str> {
    let is_gap = |it: char| it.is_whitespace() || "|,;".contains(it);
    let (mut rest, mut searched) = (text.trim_matches(is_gap), 0);
    std::iter::from_fn(move || {
        while let Some(found) = rest[searched..].find("://").map(|at| searched + at) {
            searched = found + 3;
            let before = rest[..found].strip_suffix("https").or(rest[..found].strip_suffix("http"));
            let Some(before) = before else { continue };
            let url = before.trim_end_matches(is_gap);
            let gap = &before[url.len()..];
            if !gap.is_empty() && (!url.contains('?') || !matches!(gap, "," | ";")) {
                (rest, searched) = (&rest[before.len()..], 0);
                return Some(url);
            }
        }
        searched = 0;
        Some(std::mem::take(&mut rest)).filter(|url| !url.is_empty())
    })
}

pub(crate) fn redact(url: &Url) -> String {
    shorten(&format!("{}://{}{}", url.scheme(), authority(url), url.path()))
}

/// Redacts text that is no valid URL. Everything before an `@` or after a `?` may be secret, and is dropped.
pub(crate) fn redact_text(text: &str) -> String {
    let before_query = text.split(['?', '#']).next().unwrap_or_default();
    match text.rfind('@') {
        None => shorten(before_query),
        Some(at) if at < before_query.len() => shorten(&format!("…{}", &before_query[at..])),
        Some(_) => "a value that may hold credentials".into(),
    }
}

fn shorten(text: &str) -> String {
    let printable = |c: char| if c.is_control() { '\u{fffd}' } else { c };
    let mut shown: String = text.chars().take(300).map(printable).collect();
    shown.extend(text.chars().nth(300).map(|_| '…'));
    shown
}

/// Redacts each URL inside a message that someone else wrote.
pub(crate) fn redact_message(message: &str) -> String {
    let words = message.split_whitespace().map(|word| match word.contains("://") {
        true => redact_text(word),
        false => word.to_owned(),
    });
    shorten(&words.collect::<Vec<_>>().join(" "))
}
