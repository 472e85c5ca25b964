//! Turns a row's value into something to open, and into a name that is safe to show.

use std::path::PathBuf;
use std::sync::Arc;

use blobflow_blob::Descriptor;
use bytes::Bytes;
use url::{ParseError, Url};

use crate::base::{ByteRange, FetcherConfig, LinkError, Reason, is_http, redact, redact_text};
use crate::hosts::{Host, Hosts};
use crate::http::Site;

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

pub(crate) enum ParsedLocation {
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
    pub(crate) fn parse_http(&mut self) {
        let (text, range) = match &*self {
            Self::Url(text) => (text.trim(), None),
            Self::Descriptor(descriptor) => (descriptor.uri(), Some(ByteRange::of(descriptor))),
            _ => return,
        };
        if let Some(url) = Url::parse(text).ok().filter(is_http) {
            *self = Self::Http(url.into(), range);
        }
    }

    pub(crate) fn parse(self, settings: &FetcherConfig) -> (ParsedLocation, Option<ByteRange>) {
        match self {
            Self::Url(text) => (ParsedLocation::parse(text.trim(), settings), None),
            Self::Descriptor(descriptor) => (
                ParsedLocation::parse(descriptor.uri(), settings),
                Some(ByteRange::of(&descriptor)),
            ),
            Self::Http(url, range) => (ParsedLocation::Http(*url), range),
            Self::Inline(bytes) => (ParsedLocation::Inline(bytes), None),
            Self::Barred(error) => {
                (ParsedLocation::Invalid { shown: "a row's URL".into(), error: *error }, None)
            }
            Self::Malformed(problem) => {
                let error = LinkError::new(Reason::InvalidUri, problem);
                (ParsedLocation::Invalid { shown: "a binary value".into(), error }, None)
            }
        }
    }
}

impl ParsedLocation {
    fn parse(text: &str, settings: &FetcherConfig) -> Self {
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

    pub fn host(&self, hosts: &Hosts<Site>) -> Arc<Host<Site>> {
        match self {
            Self::Http(url) | Self::Custom(url, _) => hosts.of_url(url),
            Self::File(_) => hosts.unpaced("file"),
            Self::Inline(_) | Self::Invalid { .. } => hosts.unpaced(""),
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

pub(crate) fn taken_down() -> LinkError {
    LinkError::new(Reason::Erased, "taken down")
}
