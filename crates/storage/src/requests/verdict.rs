//! Decides whether to retry a response, by the error codes that S3, R2, MinIO and STS document.

use http::{Method, Request, Response};
use opendal::Buffer;
use serde::Deserialize;

use super::client::Body;
use super::region::is_region;

const THROTTLING: &[&str] = &["SlowDown", "Throttling", "TooManyRequests"];
/// Transient errors that come with a 4xx status, which would otherwise mean a bad request.
const PASSING: &[&str] =
    &["RequestTimeout", "ClientDisconnect", "IncompleteBody", "BadDigest", "IDPCommunicationError"];
/// Errors in the body of a 200 response that a retry cannot fix.
const LASTING_IN_200: &[&str] = &[
    "AccessDenied",
    "EntityTooSmall",
    "InvalidPart",
    "InvalidPartOrder",
    "NoSuchUpload",
    "PreconditionFailed",
];
const WRONG_REGION: &[&str] = &[
    "AuthorizationHeaderMalformed",
    "IllegalLocationConstraintException",
    "InvalidRegion",
    "InvalidRegionName",
];
const EXPIRED: &[&str] = &["ExpiredToken", "TokenRefreshRequired"];
const WRONG_CREDENTIALS: &[&str] = &[
    "InvalidAccessKeyId",
    "InvalidClientTokenId",
    "InvalidSecurity",
    "InvalidToken",
    "InvalidTokenId",
    "SignatureDoesNotMatch",
];
const WRONG_CLOCK: &[&str] = &["RequestTimeTooSkewed", "RequestExpired", "ExpiredRequest"];
const WRONG_ACCOUNT: &[&str] = &["AccountProblem", "NotEntitled", "NotSignedUp"];

/// What to do about a response. Each message holds the server's answer and, if our setup is at
/// fault, the remedy.
#[derive(Debug)]
pub(crate) enum Verdict {
    /// A success, or a refusal that concerns only this object.
    Final,
    Retry {
        problem: String,
        throttled: bool,
    },
    WrongRegion {
        problem: String,
        region: Option<String>,
    },
    BadCredentials(String),
    LocalFault(String),
}

impl Verdict {
    /// For a server whose error codes we do not know.
    pub(crate) fn by_status(_: &Request<Buffer>, response: &Response<Body>) -> Self {
        let problem = response.status().to_string();
        match response.status().as_u16() {
            429 | 503 => Self::Retry { problem, throttled: true },
            408 | 500 | 502 | 504 => Self::Retry { problem, throttled: false },
            _ => Self::Final,
        }
    }

    pub(crate) fn on(request: &Request<Buffer>, response: &Response<Body>) -> Self {
        let (status, Body::Whole(body)) = (response.status(), response.body()) else {
            return Self::Final;
        };
        if status.is_success() && !can_fail_after_200(request) {
            return Self::Final;
        }
        let document = ErrorDocument::parse(body);
        let is_readable = document.is_some();
        let ErrorDocument { code, message, region, .. } = document.unwrap_or_default();
        let answer = match (code.is_empty(), message.trim_end_matches('.')) {
            (true, _) => status.to_string(),
            (false, "") => code.clone(),
            (false, message) => format!("{code}: {message}"),
        };
        let is = |codes: &[&str]| codes.contains(&code.as_str());
        let retry = |throttled| Self::Retry { problem: answer.clone(), throttled };
        let advise = |remedy: &str| format!("{answer} ({remedy})");
        let wrong_region = || {
            let header = response.headers().get("x-amz-bucket-region");
            let region = header.and_then(|it| it.to_str().ok()).or(region.as_deref());
            let region = region.filter(|it| is_region(it)).map(str::to_owned);
            let problem = advise(&match &region {
                Some(region) => format!("set the storage option endpoint to that of {region}"),
                None => "check the storage options region and endpoint".into(),
            });
            Self::WrongRegion { problem, region }
        };
        match status.as_u16() {
            _ if is(THROTTLING) => retry(true),
            200..=299 if is_readable && (code.is_empty() || is(LASTING_IN_200)) => Self::Final,
            200..=299 => retry(false),
            429 | 503 => retry(true),
            // 409 means that two conditional writes collided. R2 sends 499 for a broken connection.
            408 | 409 | 499 | 500 | 502 | 504 => retry(false),
            _ if is(PASSING) => retry(false),
            301 | 302 | 307 | 308 => wrong_region(),
            _ if is(WRONG_REGION) => wrong_region(),
            _ if is(EXPIRED) => Self::BadCredentials(advise("renew the credentials")),
            status if status == 401 || is(WRONG_CREDENTIALS) => {
                Self::BadCredentials(advise("check the access key, the secret and the token"))
            }
            _ if is(WRONG_CLOCK) => Self::LocalFault(advise("set this machine's clock")),
            _ if is(WRONG_ACCOUNT) => Self::LocalFault(advise("check the account")),
            407 => Self::LocalFault(advise("check the proxy's credentials")),
            _ => Self::Final,
        }
    }
}

/// S3 answers 200 as soon as it begins to complete an upload or to copy an object. The outcome
/// follows in the body.
fn can_fail_after_200(request: &Request<Buffer>) -> bool {
    let names_upload = request.uri().query().is_some_and(|query| query.contains("uploadId="));
    (request.method() == Method::POST && names_upload)
        || request.headers().contains_key("x-amz-copy-source")
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub(crate) struct ErrorDocument {
    pub code: String,
    pub message: String,
    region: Option<String>,
    /// STS wraps its error in another element.
    error: Option<Box<Self>>,
}

impl ErrorDocument {
    /// Any other XML document gives an empty code.
    pub(crate) fn parse(body: &[u8]) -> Option<Self> {
        let mut document: Self = quick_xml::de::from_reader(body).ok()?;
        Some(document.error.take().map_or(document, |inner| *inner))
    }
}
