//! Turns a row's value into something to open, and into a name that is safe to show.

use std::path::PathBuf;
use std::sync::Arc;

use blobflow_blob::Descriptor;
use blobflow_storage::SCHEMES;
use bytes::Bytes;
use data_url::DataUrl;
use url::{ParseError, Url};

use crate::base::{
    ByteRange, FetcherConfig, LinkError, NO_SCHEME, Reason, SEVERAL_URLS, is_http, redact,
    redact_text, split_urls,
};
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
    /// The same, but it is checked and described as a fetched body is.
    Attached(Bytes),
    /// Among the job's inputs.
    Input(Descriptor),
    /// Nowhere, because an earlier fetch failed. It is NULL under any policy.
    Failed(Box<LinkError>),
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
    /// With the type that a `data:` URI declares.
    Inline(Bytes, Option<Box<str>>),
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
            Self::Url(text) if !has_several_urls(text) => (text.trim(), None),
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
            Self::Input(place) => {
                let range = Some(ByteRange::of(&place)).filter(|it| *it != ByteRange::default());
                let target = match place.uri() {
                    path if path.starts_with('/') => ParsedLocation::File(path.into()),
                    url => ParsedLocation::parse(url, settings),
                };
                (target, range)
            }
            Self::Inline(bytes) | Self::Attached(bytes) => {
                (ParsedLocation::Inline(bytes, None), None)
            }
            Self::Barred(error) | Self::Failed(error) => {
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
    /// Whether another machine serves it.
    pub fn is_remote(&self) -> bool {
        matches!(self, Self::Http(_) | Self::Custom(..))
    }

    fn parse(text: &str, settings: &FetcherConfig) -> Self {
        let invalid = |detail: String| Self::Invalid {
            shown: redact_text(text),
            error: LinkError::new(Reason::InvalidUri, detail),
        };
        if let Ok(data) = DataUrl::process(text) {
            return match data.decode_to_vec() {
                Ok((bytes, _)) => {
                    Self::Inline(bytes.into(), Some(data.mime_type().to_string().into()))
                }
                Err(_) => invalid("the data: URI has bad base64".into()),
            };
        }
        match Url::parse(text) {
            _ if has_several_urls(text) => invalid(SEVERAL_URLS.into()),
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
                    invalid(NO_SCHEME.into())
                }
            }
            Err(error) => invalid(error.to_string()),
        }
    }

    /// False if the settings allow nothing of its kind.
    pub fn may_be_read(&self, settings: &FetcherConfig) -> bool {
        match self {
            Self::Http(_) | Self::Inline(..) => true,
            Self::File(_) => !settings.allowed_dirs.is_empty(),
            Self::Custom(url, _) => {
                !SCHEMES.contains(&url.scheme()) || !settings.allowed_buckets.is_empty()
            }
            Self::Invalid { .. } => false,
        }
    }

    pub fn host(&self, hosts: &Hosts<Site>) -> Arc<Host<Site>> {
        match self {
            Self::Http(url) | Self::Custom(url, _) => hosts.of_url(url),
            Self::File(_) => hosts.unpaced("file"),
            Self::Inline(..) | Self::Invalid { .. } => hosts.unpaced(""),
        }
    }

    /// The name to use in messages.
    pub fn redacted(&self) -> String {
        match self {
            Self::Http(url) => redact(url),
            Self::Custom(url, _) if url.has_host() => redact(url),
            Self::Custom(_, text) => redact_text(text),
            Self::File(path) => redact_text(&path.to_string_lossy()),
            Self::Inline(..) => "an inline value".into(),
            Self::Invalid { shown, .. } => shown.clone(),
        }
    }
}

/// A comma alone is no sign, since image proxies have URLs such as `/w_100,https://origin/a.jpg`.
fn has_several_urls(text: &str) -> bool {
    let has_gap =
        || text.contains(char::is_whitespace) || text.split('?').take(1).any(|it| it.contains('|'));
    text.starts_with("http") && split_urls(text).nth(1).is_some() && has_gap()
}

pub(crate) fn taken_down() -> LinkError {
    LinkError::new(Reason::Erased, "taken down")
}
