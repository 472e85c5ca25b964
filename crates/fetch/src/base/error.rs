//! The classes of failure, and the policy that decides which may become NULL.

use std::error::Error;
use std::fmt;
use std::sync::Arc;

use blobflow_runtime::Cancelled;

use crate::setting::{
    ALLOW_BUCKET, ALLOW_FILES, DNS_SERVER, FETCH, MAX_FAILURE_RATIO, MAX_SIZE, MEMORY,
    NULL_ON_FETCH_FAILURE, NULL_ON_MISSING, PUBLIC_ONLY, STAGING,
};

pub(crate) type BoxError = Box<dyn Error + Send + Sync>;

macro_rules! reasons {
    ($($(#[$doc:meta])* $name:ident = $code:literal,)*) => {
        /// Why a link gave no object.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
        #[non_exhaustive]
        pub enum Reason {
            $($(#[$doc])* $name,)*
        }

        impl Reason {
            /// Every reason.
            pub const ALL: &'static [Reason] = &[$(Reason::$name,)*];

            /// The stable code that starts an error column's text.
            pub fn as_str(self) -> &'static str {
                match self {
                    $(Reason::$name => $code,)*
                }
            }
        }
    };
}

reasons! {
    /// HTTP 404, or no such file or object. The only reason that counts as missing.
    NotFound = "not_found",
    /// Any other 4xx status.
    Http4xx = "http_4xx",
    /// A 5xx status.
    Http5xx = "http_5xx",
    /// Not a URL, or one of an unknown scheme.
    InvalidUri = "invalid_uri",
    /// The host's name has no address.
    Dns = "dns",
    /// The name server did not answer, or reported trouble of its own.
    Resolver = "resolver",
    /// The TLS handshake or the certificate was bad.
    Tls = "tls",
    /// The connection was refused, or broke before a response.
    Connect = "connect",
    /// The connect, idle or whole-object timeout passed.
    Timeout = "timeout",
    /// The response was not HTTP, or its status promises no whole object.
    Protocol = "protocol",
    /// The body stayed short of its declared length, or could not be decoded.
    Body = "body",
    /// The object changed between a cut body and its replay.
    Changed = "changed",
    /// The object is larger than the size limit, the memory budget or the output format allows.
    TooLarge = "too_large",
    /// A redirect loop, or a redirect with no usable target.
    Redirect = "redirect",
    /// The address or path is one that lists may not reach.
    Refused = "refused",
    /// A local file or a user's stream could not be read.
    Unreadable = "unreadable",
    /// The response's `X-Robots-Tag` opts out.
    OptedOut = "opted_out",
    /// The host's `robots.txt` disallows the path.
    RobotsTxt = "robots_txt",
    /// The bytes do not have the expected digest.
    HashMismatch = "hash_mismatch",
    /// The host's `robots.txt` could not be read, which forbids everything until it can.
    RobotsUnreachable = "robots_unreachable",
    /// A transform could not handle the body.
    Transform = "transform",
    /// A transform's filter left the body out.
    Filtered = "filtered",
    /// The body is in no image format that blobflow reads.
    NotImage = "not_image",
    /// The body starts as an image, but cannot be decoded whole.
    BadImage = "bad_image",
    /// A filter: the image has a side below the minimum.
    TooSmall = "too_small",
    /// A filter: the image is too long and thin.
    AspectRatio = "aspect_ratio",
    /// A filter: the image has more pixels than the limit.
    TooManyPixels = "too_many_pixels",
    /// A filter: the BLOB was taken down after it had been stored.
    Erased = "erased",
    /// The URL names a binary file, such as a `.jpg`, and the answer is a page, JSON or empty.
    NotMedia = "not_media",
    /// The body is not the video, audio or PDF that is expected, or is in a container that blobflow
    /// does not read.
    WrongKind = "wrong_kind",
    /// The body starts as the expected kind of media, but is cut short or damaged.
    BadMedia = "bad_media",
    /// A filter: the video or audio is shorter or longer than the limits.
    Duration = "duration",
}

impl Reason {
    /// Whether it is a filter that the user asked for. Such an element is always NULL, counts as no
    /// failure, and is not retried.
    pub fn is_filter(self) -> bool {
        matches!(
            self,
            Self::Filtered
                | Self::TooSmall
                | Self::AspectRatio
                | Self::TooManyPixels
                | Self::Duration
                | Self::Erased
        )
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

/// A missing object, a fetch failure or a filtered body: all that may become NULL.
///
/// It displays as `CODE: detail`, with no query string or credentials.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{reason}: {detail}")]
pub struct LinkError {
    reason: Reason,
    detail: String,
    /// After a TLS failure, the URL of a certificate that may complete the server's chain.
    pub(crate) missing_issuer: Option<Arc<url::Url>>,
    /// Whether a denied host or a private address is the cause, which is no sign of an outage.
    pub(crate) is_denied: bool,
    /// Whether the name server fails other names too, so that this says nothing about the link.
    pub(crate) is_resolver_down: bool,
}

impl LinkError {
    #[doc(hidden)]
    pub fn new(reason: Reason, detail: impl Into<String>) -> Self {
        Self {
            reason,
            detail: detail.into(),
            missing_issuer: None,
            is_denied: false,
            is_resolver_down: false,
        }
    }

    pub(crate) fn denied(detail: String) -> Self {
        Self { is_denied: true, ..Self::new(Reason::Refused, detail) }
    }

    /// The class of the failure.
    pub fn reason(&self) -> Reason {
        self.reason
    }

    /// Whether the object is missing, as opposed to a fetch failure.
    pub fn is_missing(&self) -> bool {
        self.reason == Reason::NotFound
    }
}

/// Which failures become NULL. By default none does.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct NullPolicy {
    pub(crate) missing: bool,
    pub(crate) fetch_failure: bool,
}

impl NullPolicy {
    /// Each switch covers its own class alone: `fetch_failure` never covers a missing object.
    pub fn new(missing: bool, fetch_failure: bool) -> Self {
        Self { missing, fetch_failure }
    }

    #[doc(hidden)]
    pub fn covers_fetch_failures(self) -> bool {
        self.fetch_failure
    }

    /// Whether `error` becomes NULL.
    pub fn covers(self, error: &LinkError) -> bool {
        error.reason.is_filter()
            || if error.is_missing() { self.missing } else { self.fetch_failure }
    }
}

/// A failure of this machine or its set-up, which says nothing about the link.
#[derive(Debug, thiserror::Error)]
#[error("cannot {action}: {cause}. {remedy}")]
pub struct LocalFault {
    action: String,
    cause: BoxError,
    remedy: Box<str>,
}

impl LocalFault {
    pub(crate) fn new(
        action: impl Into<String>,
        cause: impl Into<BoxError>,
        remedy: impl Into<Box<str>>,
    ) -> Self {
        Self { action: action.into(), cause: cause.into(), remedy: remedy.into() }
    }
}

/// Why a fetch failed its job. Each `url` is free of query string and credentials.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum FetchError {
    /// The policy does not let this failure become NULL.
    #[error("cannot fetch {url} ({error}). {}", remedies(error, *policy))]
    #[non_exhaustive]
    Link {
        /// What was being fetched.
        url: String,
        /// How it failed.
        error: LinkError,
        /// Which failures would have become NULL.
        policy: NullPolicy,
    },
    /// A body failed after part of it had gone to the output.
    #[error(
        "cannot fetch the rest of {url} ({error}), and direct staging cannot take back what it \
         wrote. Run again, or leave {STAGING} staged and set {NULL_ON_FETCH_FAILURE}"
    )]
    #[non_exhaustive]
    Partial {
        /// What was being fetched.
        url: String,
        /// How it failed.
        error: LinkError,
    },
    /// This machine failed.
    #[error("while fetching {url}: {fault}")]
    #[non_exhaustive]
    Local {
        /// What was being fetched.
        url: String,
        /// What failed.
        fault: LocalFault,
    },
    /// So many fetches failed that the network is the likely cause.
    #[error(
        "{failures} of the last 1,000 fetches failed, which is above {MAX_FAILURE_RATIO} {ratio} \
         and looks like an outage. The latest was {url} ({error}). Run the same command again \
         once the cause is gone, or set {MAX_FAILURE_RATIO} to 1 to store these failures as NULL"
    )]
    #[non_exhaustive]
    Outage {
        /// Fetch failures among the last 1,000 fetches.
        failures: usize,
        /// The limit that was passed.
        ratio: f64,
        /// The latest link to fail.
        url: String,
        /// How it failed.
        error: LinkError,
    },
    /// The last fetches of the input failed, and no host can be reached to show that the network works.
    #[error(
        "nearly all of the last 50 fetches failed and no host answers, which looks like an outage. The latest \
         was {url} ({error}). Run the same command again once the cause is gone, or set \
         {MAX_FAILURE_RATIO} to 1 to store these failures as NULL"
    )]
    #[non_exhaustive]
    NothingReachable {
        /// The latest link to fail.
        url: String,
        /// How it failed.
        error: LinkError,
    },
    /// Our own name server resolves no name.
    #[error(
        "the name server is down, so {url} cannot be fetched ({error}). Run the same command again once \
         it answers, set {DNS_SERVER}, or set {MAX_FAILURE_RATIO} to 1 to \
         store these failures as NULL"
    )]
    #[non_exhaustive]
    ResolverDown {
        /// The latest link to fail.
        url: String,
        /// How it failed.
        error: LinkError,
    },
    /// Many values were read, and none was a URL.
    #[error(
        "no value was a URL that lists may name, the latest being \"{url}\" ({error}). {}Check that {FETCH} names the \
         column of URLs, or set {MAX_FAILURE_RATIO} to 1 to store NULL for these rows",
        error.remedy_for_value().unwrap_or_default()
    )]
    #[non_exhaustive]
    NoUrls {
        /// The latest value.
        url: String,
        /// What is wrong with it.
        error: LinkError,
    },
}

pub(crate) const NOT_PUBLIC: &str = "has no public address";
pub(crate) const FOLDER_NOT_ALLOWED: &str = "the path is not under a folder that lists may name";
pub(crate) const NO_SCHEME: &str = "no scheme such as https://";
pub(crate) const SEVERAL_URLS: &str = "it holds several URLs";
pub(crate) const OVER_BUDGET: &str = "which takes a memory budget of";
pub(crate) const BUCKET_NOT_ALLOWED: &str = "the object is not in a bucket that lists may name";

impl LinkError {
    pub(crate) fn is_over_budget(&self) -> bool {
        self.reason == Reason::TooLarge && self.detail.contains(OVER_BUDGET)
    }

    /// A sentence on the setting that would let the job read a value which it has not even asked for.
    pub(crate) fn remedy_for_value(&self) -> Option<String> {
        Some(match (self.reason, self.detail.as_str()) {
            (Reason::Refused, FOLDER_NOT_ALLOWED) => format!("To read it, set {ALLOW_FILES}. "),
            (Reason::Refused, BUCKET_NOT_ALLOWED) => format!("To read it, set {ALLOW_BUCKET}. "),
            (Reason::InvalidUri, NO_SCHEME) => format!("If it is a path, set {ALLOW_FILES}. "),
            (Reason::InvalidUri, SEVERAL_URLS) => {
                format!("To fetch each, put [] after the column's name in {FETCH}. ")
            }
            _ => return None,
        })
    }
}

/// Details are stored in tables and name no setting, so a job's error adds those that would help.
fn remedies(error: &LinkError, policy: NullPolicy) -> String {
    let fetch = match (error.reason, error.detail.as_str()) {
        // A NULL would hide a list that is fine.
        _ if let Some(remedy) = error.remedy_for_value() => {
            return format!("{remedy}If it is a stray value, set {NULL_ON_FETCH_FAILURE}");
        }
        (Reason::Refused, detail) if detail.ends_with(NOT_PUBLIC) => {
            format!("If you trust the list, set {PUBLIC_ONLY} to false. ")
        }
        _ if error.is_over_budget() => format!("To process it, raise {MEMORY}. "),
        (Reason::TooLarge, _) => format!("To fetch it, raise {MAX_SIZE}. "),
        _ => String::new(),
    };
    let nulls = match (policy.missing, policy.fetch_failure) {
        // A list with one kind of dead link nearly always has the other too.
        (false, false) => format!(
            "{NULL_ON_MISSING} for missing objects and {NULL_ON_FETCH_FAILURE} for other failures"
        ),
        (false, true) => NULL_ON_MISSING.to_string(),
        (true, _) => NULL_ON_FETCH_FAILURE.to_string(),
    };
    format!("{fetch}To store NULL and go on, set {nulls}")
}

/// Why a fetch gave no object: the link, this machine, or a cancellation. The code that meets an error decides which.
#[derive(Debug)]
pub(crate) enum Fault {
    Link(LinkError),
    Local(LocalFault),
    Cancelled,
}

impl Fault {
    pub fn link(reason: Reason, detail: impl Into<String>) -> Self {
        Self::Link(LinkError::new(reason, detail))
    }
}

impl From<LinkError> for Fault {
    fn from(error: LinkError) -> Self {
        Self::Link(error)
    }
}

impl From<LocalFault> for Fault {
    fn from(fault: LocalFault) -> Self {
        Self::Local(fault)
    }
}

impl From<Cancelled> for Fault {
    fn from(_: Cancelled) -> Self {
        Self::Cancelled
    }
}

pub(crate) fn cut_short(expected: u64, received: u64) -> LinkError {
    LinkError::new(Reason::Body, format!("expected {expected} bytes, received {received}"))
}
