//! Turns a row's value into something to open, and into a name that is safe to show.

use std::path::PathBuf;

use bytes::Bytes;
use url::{ParseError, Position, Url};

use super::error::{LinkError, Reason};
use super::range::ByteRange;
use super::settings::Settings;
use blobflow_blob::Descriptor;

/// Where an element's bytes are.
#[derive(Clone, Debug)]
pub enum Location {
    /// A URL or a path.
    Url(String),
    /// A range of an object.
    Descriptor(Descriptor),
    /// In the row itself.
    Inline(Bytes),
    /// A URL or descriptor that is known to be HTTP.
    Http(Box<Url>, Option<ByteRange>),
    /// Bytes that should have been a descriptor, with what is wrong with them.
    Malformed(String),
    /// Nowhere that may be read, for this reason.
    Barred(Box<LinkError>),
}

pub(super) enum Target {
    Http(Url),
    File(PathBuf),
    Inline(Bytes),
    /// A registered scheme, with the URI as the row spells it.
    Custom(Url, String),
    Invalid {
        shown: String,
        error: LinkError,
    },
}

impl Location {
    /// Parses an HTTP URL ahead of the fetch, which takes that work off the event loop.
    pub(super) fn parse_http(&mut self) {
        let (text, range) = match &*self {
            Self::Url(text) => (text.trim(), None),
            Self::Descriptor(descriptor) => (descriptor.uri(), Some(ByteRange::of(descriptor))),
            _ => return,
        };
        if let Some(url) = Url::parse(text).ok().filter(is_http) {
            *self = Self::Http(url.into(), range);
        }
    }

    pub(super) fn parse(self, settings: &Settings) -> (Target, Option<ByteRange>) {
        match self {
            Self::Url(text) => (Target::parse(text.trim(), settings), None),
            Self::Descriptor(descriptor) => {
                (Target::parse(descriptor.uri(), settings), Some(ByteRange::of(&descriptor)))
            }
            Self::Http(url, range) => (Target::Http(*url), range),
            Self::Inline(bytes) => (Target::Inline(bytes), None),
            Self::Barred(error) => {
                (Target::Invalid { shown: "a row's URL".into(), error: *error }, None)
            }
            Self::Malformed(problem) => {
                let error = LinkError::new(Reason::InvalidUri, problem);
                (Target::Invalid { shown: "a binary value".into(), error }, None)
            }
        }
    }
}

impl Target {
    fn parse(text: &str, settings: &Settings) -> Self {
        let invalid = |detail: String| Self::Invalid {
            shown: redact_text(text),
            error: LinkError::new(Reason::InvalidUri, detail),
        };
        match Url::parse(text) {
            Ok(url) if is_http(&url) => Self::Http(url),
            Ok(url) if settings.openers.contains_key(url.scheme()) => {
                Self::Custom(url, text.to_owned())
            }
            Ok(url) if url.scheme() == "file" => match url.to_file_path() {
                Ok(path) => Self::File(path),
                Err(()) => invalid("a file URL cannot name another host".into()),
            },
            Ok(_) => invalid("the scheme is not http, https, file or a registered one".into()),
            Err(ParseError::RelativeUrlWithoutBase) => {
                let absolute = text.starts_with('/') && !text.starts_with("//");
                if absolute || !settings.allowed_dirs.is_empty() {
                    Self::File(text.into())
                } else {
                    invalid("no scheme such as https://".into())
                }
            }
            Err(error) => invalid(error.to_string()),
        }
    }

    /// The name to use in messages.
    pub fn redacted(&self) -> String {
        match self {
            Self::Http(url) => redact(url),
            Self::Custom(url, _) if url.has_host() => redact(url),
            Self::Custom(_, text) => redact_text(text),
            Self::File(path) => redact_text(&path.to_string_lossy()),
            Self::Inline(_) => "an inline value".into(),
            Self::Invalid { shown, .. } => shown.clone(),
        }
    }
}

pub(super) fn taken_down() -> LinkError {
    LinkError::new(Reason::Erased, "taken down")
}

pub(super) fn is_http(url: &Url) -> bool {
    matches!(url.scheme(), "http" | "https")
}

/// The host and port.
pub(super) fn authority(url: &Url) -> &str {
    &url[Position::BeforeHost..Position::AfterPort]
}

fn redact(url: &Url) -> String {
    shorten(&format!("{}://{}{}", url.scheme(), authority(url), url.path()))
}

/// Redacts text that is no valid URL. Everything before an `@` or after a `?` may be secret, and is dropped.
fn redact_text(text: &str) -> String {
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
pub(super) fn redact_message(message: &str) -> String {
    let words = message.split_whitespace().map(|word| match word.contains("://") {
        true => redact_text(word),
        false => word.to_owned(),
    });
    shorten(&words.collect::<Vec<_>>().join(" "))
}
