//! Downloads a body, and resumes it if the connection is cut. Bytes of two versions of an object
//! are never joined.
//!
//! Where only the close of the connection ends a body, a second download confirms that end.

use std::borrow::Cow;
use std::sync::Arc;

use blobflow_columns::secrets::without_secrets;
use bytes::Bytes;
use http::header::{CONTENT_TYPE, ETAG, IF_RANGE, RANGE};
use http::{HeaderMap, HeaderValue};
use sha2::{Digest, Sha256};
use url::Url;

use super::media;
use super::reader::{Reader, Span, Stop, content_range};
use crate::base::{ByteRange, Fault, LinkError, Reason, Watch, cut_short, jittered, unescaped};
use crate::http::request::{Answer, Requester, check_tags, get_with_issuers, status_error};
use crate::http::transport::{Cut, DecodedBody, Resource, Response, codings};
use crate::staging::Destination;

const MAX_RECOVERIES: u32 = 5;

pub(crate) async fn download(
    requester: &mut Requester<'_>,
    url: &Url,
    range: Option<ByteRange>,
    destination: &mut Destination<'_, '_>,
) -> Result<(), Fault> {
    let wanted = range.unwrap_or_default();
    if let Some(length) = wanted.length {
        destination.declare(length)?;
    }
    if wanted.length == Some(0) {
        return Ok(());
    }
    let (settings, metrics) = (&requester.web.settings, requester.metrics);
    let mut download = Download {
        requester,
        wanted,
        destination,
        version: None,
        ranges: true,
        unconfirmed_end: None,
        differs_each_time: false,
        is_wrapped: false,
    };
    let (mut recoveries, mut url) = (0, Cow::Borrowed(url));
    loop {
        let cut = match download.attempt(&url).await {
            Ok(()) => return Ok(()),
            Err(Stop::Failed(Fault::Link(error)))
                if matches!(error.reason(), Reason::NotFound | Reason::Http4xx)
                    && download.destination.len() == 0
                    && let Some(meant) = unescaped(url.as_str()) =>
            {
                url = Cow::Owned(Url::parse(&meant).map_err(|_| error)?);
                download.requester.step_aside();
                continue;
            }
            Err(Stop::Failed(fault)) => return Err(fault),
            Err(Stop::Cut(cut)) => cut,
        };
        if cut.maybe_whole {
            let end = download.destination.len();
            match download.unconfirmed_end.replace(end) {
                Some(earlier) if earlier == end || download.differs_each_time => return Ok(()),
                Some(_) => {}
                // The second download takes as long as the first.
                None => download.requester.watch = Watch::start(settings.timeout),
            }
        }
        let delay = jittered(settings.backoff * recoveries / 2);
        if recoveries == MAX_RECOVERIES || delay >= download.requester.watch.remaining() {
            return Err(cut.error.into());
        }
        recoveries += 1;
        metrics.resumes.add(1);
        download.requester.rest(delay).await;
    }
}

struct Download<'a, 'r, 'd, 't> {
    requester: &'a mut Requester<'r>,
    wanted: ByteRange,
    destination: &'a mut Destination<'d, 't>,
    /// The version of the object that the bytes so far came from, if it has a strong ETag.
    version: Option<Version>,
    /// Whether to send `Range` requests. False once the server has answered one wrongly.
    ranges: bool,
    /// Where the latest body with no length ended. If the next ends there too, it is whole.
    unconfirmed_end: Option<u64>,
    /// Two downloads differed, so none can confirm another.
    differs_each_time: bool,
    /// The `Content-Encoding` looked like the file's own compression, and proved to be another layer.
    is_wrapped: bool,
}

/// Identifies one version of an object. An ETag is only unique within one URL.
#[derive(PartialEq)]
struct Version {
    etag: HeaderValue,
    resource: Arc<Resource>,
    total: Option<u64>,
}

impl Download<'_, '_, '_, '_> {
    async fn attempt(&mut self, url: &Url) -> Result<(), Stop> {
        let settings = &self.requester.web.settings;
        let have = self.destination.len();
        let resumes = have > 0 && self.ranges && self.version.is_some();
        let from = self.wanted.offset.saturating_add(if resumes { have } else { 0 });
        let headers = self.range_headers(from, resumes);
        let Answer { response, lease: _lease } =
            get_with_issuers(self.requester, url, &headers).await?;

        let is_packed = !self.is_wrapped && media::is_own_packing(url, response.headers());
        let codings = codings(response.headers(), settings.keep_encoding || is_packed);
        let plain = codings.as_ref().is_ok_and(Vec::is_empty);
        let confirms = self.unconfirmed_end == Some(have) && !self.differs_each_time;
        let part = content_range(&response);
        let length =
            response.length().or(part.as_ref().filter(|it| it.is_all()).and_then(|it| it.length));
        // Some servers send a part of the object with the status 200.
        let part_total = part.as_ref().and_then(|part| part.total).filter(|it| Some(*it) > length);
        let starts_late = part.as_ref().is_some_and(|part| part.start > 0)
            && (part_total.is_some() || part.as_ref().is_some_and(|part| part.total.is_none()));
        let status = match response.status().as_u16() {
            200 | 203 if starts_late => 206,
            206 if headers.is_empty() && part.as_ref().is_some_and(Span::is_all) => 200,
            status => status,
        };
        let span = match status {
            200 | 203 | 204 => {
                let (length, total) =
                    if plain { (length, part_total.or(length)) } else { (None, None) };
                Span { start: 0, length, total }
            }
            206 if !headers.is_empty() => {
                let agrees = |span: &Span| {
                    let end = span.length.and_then(|length| span.start.checked_add(length));
                    end.is_some_and(|end| span.total.is_none_or(|total| end <= total))
                        && length.is_none_or(|length| Some(length) == span.length)
                };
                let span = part.filter(|span| plain && span.start == from && agrees(span));
                let fits = |span: &Span| match resumes {
                    true => self.is_same_version(&response, span),
                    false => span.total.or(self.wanted.length).is_some(),
                };
                span.filter(fits).ok_or_else(|| self.distrust_ranges())?
            }
            206 => {
                return Err(Fault::link(Reason::Protocol, "a part that was not asked for").into());
            }
            412 | 416 if !headers.is_empty() => return Err(self.distrust_ranges()),
            // The link was good for one download, and the server is still up.
            400..=499 if confirms && have > 0 => return Ok(()),
            404 if have > 0 => return Err(changed().into()),
            _ => return Err(status_error(response.status()).into()),
        };
        check_tags(response.headers(), settings)?;

        let continues = resumes && status == 206;
        let version = Version::of(&response, span.total).filter(|_| plain);
        if have == 0 {
            let content_type = response.headers().get(CONTENT_TYPE);
            let content_type = content_type.map(|value| String::from_utf8_lossy(value.as_bytes()));
            self.destination.content_type = content_type.map(Into::into);
            if let Some(final_url) = &mut self.destination.final_url {
                let (origin, path) = &**response.resource();
                let whole = format!("{}{path}", origin.to_string().trim_end_matches('/'));
                *final_url = without_secrets(&whole).into();
            }
        }
        let mut reader = Reader::new(DecodedBody::new(response, codings?), span);
        if !continues {
            if !confirms {
                self.declare(reader.span.total)?;
            }
            if have == 0 && self.wanted == ByteRange::default() {
                self.inspect(url, &mut reader, is_packed && !settings.keep_encoding).await?;
            }
            self.skip_to_offset(&mut reader).await?;
            if have > 0 && !Box::pin(self.replay(&mut reader, confirms)).await? {
                return Box::pin(self.choose_version(&mut reader, confirms)).await;
            }
            self.version = version;
        }
        self.copy_rest(&mut reader).await
    }

    fn range_headers(&self, from: u64, resumes: bool) -> HeaderMap {
        let mut headers = HeaderMap::new();
        if self.ranges && (from > 0 || self.wanted.length.is_some()) {
            let last =
                self.wanted.length.map(|length| self.wanted.offset.saturating_add(length - 1));
            let range = format!("bytes={from}-{}", last.map(|n| n.to_string()).unwrap_or_default());
            headers.extend(HeaderValue::try_from(range).map(|range| (RANGE, range)));
            let version = self.version.as_ref().filter(|_| resumes);
            headers.extend(version.map(|version| (IF_RANGE, version.etag.clone())));
        }
        headers
    }

    fn is_same_version(&self, response: &Response, span: &Span) -> bool {
        let (Some(old), Some(new)) = (&self.version, Version::of(response, span.total)) else {
            return false;
        };
        let same_total = old.total.is_none_or(|total| new.total == Some(total));
        let has_end = new.total.or(self.wanted.length).is_some();
        old.etag == new.etag && old.resource == new.resource && same_total && has_end
    }

    fn distrust_ranges(&mut self) -> Stop {
        self.ranges = false;
        Stop::Cut(LinkError::new(Reason::Body, "the server sent the wrong range").into())
    }

    /// Works out the wanted range's length from the object's total, and tells the destination.
    fn declare(&mut self, total: Option<u64>) -> Result<(), LinkError> {
        let Some(total) = total else { return Ok(()) };
        let available = total.checked_sub(self.wanted.offset).ok_or_else(past_the_end)?;
        match (self.wanted.length, self.destination.declared()) {
            (Some(length), _) if length > available => Err(cut_short(length, available)),
            (Some(_), _) => Ok(()),
            (None, Some(before)) if before != available && self.destination.len() > 0 => {
                Err(changed())
            }
            (None, _) => self.destination.declare(available),
        }
    }

    /// Judges the body by its first bytes, before any is passed on.
    async fn inspect(
        &mut self,
        url: &Url,
        reader: &mut Reader,
        is_packed: bool,
    ) -> Result<(), Stop> {
        let mut head = Bytes::new();
        while head.len() < media::HEAD && (is_packed || media::may_be_text(&head)) {
            match reader.receive(self.requester).await {
                Ok(Some(chunk)) if head.is_empty() => head = chunk,
                Ok(Some(chunk)) => head = [head, chunk].concat().into(),
                Ok(None) => break,
                Err(Stop::Cut(cut))
                    if cut.maybe_whole && (!head.is_empty() || self.unconfirmed_end.is_some()) =>
                {
                    break;
                }
                Err(stop) => return Err(stop),
            }
        }
        let content_type = self.destination.content_type.as_deref();
        if is_packed && media::is_wrapper(url, content_type, &head) {
            self.is_wrapped = true;
            self.destination.clear().await?;
            return Err(Stop::Cut(LinkError::new(Reason::Body, "it is compressed twice").into()));
        }
        if let Err(objection) = media::check(url, content_type, &head) {
            self.destination.object(objection)?;
        }
        reader.held = Some(head).filter(|head| !head.is_empty());
        Ok(())
    }

    async fn skip_to_offset(&mut self, reader: &mut Reader) -> Result<(), Stop> {
        let offset = self.wanted.offset - reader.span.start;
        match reader.pass(self.requester, offset, |_| {}).await? < offset {
            true => Err(Stop::Cut(past_the_end().into())),
            false => Ok(()),
        }
    }

    /// After a restart from the first byte, reads up to the cut, and tells whether these bytes
    /// match the ones already stored.
    async fn replay(&mut self, reader: &mut Reader, confirms: bool) -> Result<bool, Stop> {
        let (mut replayed, have) = (Sha256::new(), self.destination.len());
        let read = reader.pass(self.requester, have, |chunk| replayed.update(chunk)).await?;
        let is_same = match self.destination.sha256(read).await? {
            Some(stored) => replayed.finalize()[..] == stored,
            // With nothing to compare, only a page is likely to have changed its length.
            None => media::media_type(self.destination.content_type.as_deref()) != "text/html",
        };
        if read < have && (is_same || !confirms) {
            let short = LinkError::new(Reason::Body, "the replay ended before the cut");
            return Err(Stop::Cut(short.into()));
        }
        Ok(is_same)
    }

    /// The replay differs. A body with no length stands, unless the replay is so much longer that
    /// it was probably cut. A third download then takes its place.
    async fn choose_version(&mut self, reader: &mut Reader, confirms: bool) -> Result<(), Stop> {
        let margin = self.destination.len() / 16 + 64;
        if confirms && reader.pass(self.requester, margin, |_| {}).await? < margin {
            return Ok(());
        }
        if !confirms || !self.destination.clear().await? {
            return Err(changed().into());
        }
        (self.differs_each_time, self.version) = (true, None);
        Err(Stop::Cut(changed().into()))
    }

    async fn copy_rest(&mut self, reader: &mut Reader) -> Result<(), Stop> {
        self.declare(reader.span.total)?;
        loop {
            let left = self.wanted.length.map_or(u64::MAX, |all| all - self.destination.len());
            if left == 0 {
                return Ok(());
            }
            match reader.next(self.requester, left).await {
                Ok(Some(chunk)) => self.destination.push(chunk).await?,
                Ok(None) => {
                    return self.destination.check_length().map_err(|e| Stop::Cut(e.into()));
                }
                Err(Stop::Cut(cut))
                    if cut.maybe_whole
                        && self.destination.declared() == Some(self.destination.len()) =>
                {
                    return Ok(());
                }
                Err(Stop::Cut(cut)) if cut.error.reason() == Reason::Body => {
                    let short = self.destination.check_length().err();
                    return Err(Stop::Cut(short.map_or(cut, Cut::from)));
                }
                Err(stop) => return Err(stop),
            }
        }
    }
}

impl Version {
    fn of(response: &Response, total: Option<u64>) -> Option<Self> {
        let etag =
            response.headers().get(ETAG).filter(|etag| etag.as_bytes().starts_with(b"\""))?;
        // Copied, since a header's value keeps the connection's read buffer alive.
        let etag = HeaderValue::from_bytes(etag.as_bytes()).ok()?;
        Some(Self { etag, resource: response.resource().clone(), total })
    }
}

fn changed() -> LinkError {
    LinkError::new(Reason::Changed, "the object changed after its body was cut")
}

fn past_the_end() -> LinkError {
    LinkError::new(Reason::Body, "the descriptor's offset is past the object's end")
}
