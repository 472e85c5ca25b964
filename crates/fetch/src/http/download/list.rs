//! Reads a list that the user has named by its URL.

use std::io;
use std::ops::Range;
use std::sync::atomic::AtomicBool;

use bytes::Bytes;
use http::header::{ETAG, LAST_MODIFIED, RANGE};
use http::{HeaderMap, HeaderValue};
use url::Url;

use super::reader::{Reader, Span, Stop, content_range};
use crate::base::{Fault, LinkError, Metrics, Reason, cut_short};
use crate::http::request::{Answer, Requester, get_with_issuers, status_error};
use crate::http::transport::{DecodedBody, codings};
use crate::http::web::Web;
use crate::setting::HEADER;

/// What a server has said of a list.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ServedList {
    /// The size of all of it.
    pub size: u64,
    /// Its ETag, or else its time.
    pub version: Option<String>,
    /// Whether all of it came, because the server gives no ranges.
    pub is_whole: bool,
}

/// A body that breaks off is an error of the kind `UnexpectedEof`, and another try may succeed.
pub(crate) async fn read_list(
    web: &Web,
    url: &Url,
    range: Range<u64>,
    to: &mut (dyn FnMut(Bytes) -> io::Result<()> + Send),
) -> io::Result<ServedList> {
    // The user has typed this URL, so it may be a private one.
    let (metrics, public_only) = (Metrics::default(), AtomicBool::new(false));
    let slot = web.hosts.admit(web.hosts.of_url(url), None).await;
    let mut slot = slot.map_err(io::Error::other)?;
    let requester = &mut Requester::new(web, &metrics, &public_only, &mut slot);
    let asked = HeaderValue::try_from(format!("bytes={}-{}", range.start, range.end - 1));
    let headers = HeaderMap::from_iter([(RANGE, asked.map_err(io::Error::other)?)]);
    let Answer { response, lease: _lease } =
        get_with_issuers(requester, url, &headers).await.map_err(failed)?;

    let header = |name| Some(response.headers().get(name)?.to_str().ok()?.to_owned());
    let version = header(ETAG).or_else(|| header(LAST_MODIFIED));
    let codings = codings(response.headers(), false).map_err(io::Error::other)?;
    let part = content_range(&response).filter(|it| it.start == range.start && it.total.is_some());
    let span = match (response.status().as_u16(), part) {
        (200 | 206, Some(part)) => part,
        (200, None) => Span { start: 0, length: None, total: None },
        (416, _) if range.start == 0 => {
            return Ok(ServedList { size: 0, version, is_whole: false });
        }
        (206, None) => return Err(io::Error::other("the server sent the wrong range")),
        (401 | 403, _) => {
            let error = status_error(response.status());
            return Err(io::Error::other(format!("{error}; if it needs a token, set {HEADER}")));
        }
        _ => return Err(io::Error::other(status_error(response.status()))),
    };
    // A range of encoded bytes cannot be decoded alone. Such a list is decompressed when it is read.
    let codings = if span.total.is_some() { Vec::new() } else { codings };
    let (mut reader, mut received) = (Reader::new(DecodedBody::new(response, codings), span), 0);
    loop {
        match reader.receive(requester).await {
            Ok(Some(chunk)) => {
                received += chunk.len() as u64;
                to(chunk)?;
            }
            Ok(None) => break,
            Err(Stop::Cut(cut)) if cut.maybe_whole => break,
            Err(Stop::Cut(cut)) => return Err(broken_off(cut.error)),
            Err(Stop::Failed(fault)) => return Err(failed(fault)),
        }
    }
    let Span { length, total, .. } = reader.span;
    if let Some(length) = length.filter(|length| *length != received) {
        return Err(broken_off(cut_short(length, received)));
    }
    Ok(ServedList { size: total.unwrap_or(received), version, is_whole: total.is_none() })
}

fn broken_off(error: LinkError) -> io::Error {
    io::Error::new(io::ErrorKind::UnexpectedEof, error)
}

fn failed(fault: Fault) -> io::Error {
    match fault {
        Fault::Link(error) if error.reason() == Reason::Body => broken_off(error),
        Fault::Link(error) => io::Error::other(error),
        Fault::Local(fault) => io::Error::other(fault),
        Fault::Cancelled => io::Error::other(blobflow_runtime::Cancelled),
    }
}
