//! Reads one response's body as a part of its object.

use blobflow_runtime::lock;
use bytes::Bytes;
use http::header::CONTENT_RANGE;
use tokio::time::{Instant, sleep_until};

use crate::base::{Fault, Reason};
use crate::http::request::Requester;
use crate::http::transport::{Broken, Cut, DecodedBody, Response};

pub(crate) enum Stop {
    /// Another request may get the rest.
    Cut(Cut),
    Failed(Fault),
}

impl<T: Into<Fault>> From<T> for Stop {
    fn from(fault: T) -> Self {
        Self::Failed(fault.into())
    }
}

/// Where a response's body lies in the object.
pub(crate) struct Span {
    pub start: u64,
    pub length: Option<u64>,
    pub total: Option<u64>,
}

impl Span {
    pub fn is_all(&self) -> bool {
        self.start == 0 && self.length == self.total
    }
}

/// One response's body, under the timeouts and the bandwidth cap.
pub(crate) struct Reader {
    body: DecodedBody,
    pub span: Span,
    at: u64,
    pub held: Option<Bytes>,
}

impl Reader {
    pub fn new(body: DecodedBody, span: Span) -> Self {
        Self { body, span, at: 0, held: None }
    }

    /// The next chunk, of at most `most` bytes.
    pub async fn next(
        &mut self,
        requester: &mut Requester<'_>,
        most: u64,
    ) -> Result<Option<Bytes>, Stop> {
        let mut chunk = match self.held.take() {
            Some(chunk) => chunk,
            None => match self.receive(requester).await? {
                Some(chunk) => chunk,
                None => return Ok(None),
            },
        };
        if chunk.len() as u64 > most {
            self.held = Some(chunk.split_off(most as usize));
        }
        Ok(Some(chunk))
    }

    /// Shows up to `most` bytes to `see`, and counts them. They are fewer if the body seems to end.
    pub async fn pass(
        &mut self,
        requester: &mut Requester<'_>,
        most: u64,
        mut see: impl FnMut(&[u8]),
    ) -> Result<u64, Stop> {
        let mut passed = 0;
        while passed < most {
            let chunk = match self.next(requester, most - passed).await {
                Err(Stop::Cut(cut)) if cut.maybe_whole => None,
                chunk => chunk?,
            };
            let Some(chunk) = chunk else { break };
            passed += chunk.len() as u64;
            see(&chunk);
        }
        Ok(passed)
    }

    pub async fn receive(&mut self, requester: &mut Requester<'_>) -> Result<Option<Bytes>, Stop> {
        let (web, watch) = (requester.web, &mut requester.watch);
        let chunk = match watch.limit(web.settings.idle_timeout, self.body.chunk()).await {
            Ok(Ok(chunk)) => chunk,
            Ok(Err(Broken::Corrupt(error))) => return Err(error.into()),
            Ok(Err(Broken::Cut(cut))) => return Err(Stop::Cut(cut)),
            Err(late) => return Err(Stop::Cut(late.into())),
        };
        self.at += chunk.as_ref().map_or(0, Bytes::len) as u64;
        if self.span.length.is_some_and(|length| self.at > length)
            || (chunk.is_none() && self.body.is_overlong())
        {
            return Err(Fault::link(Reason::Body, "the body is longer than it declares").into());
        }
        if let Some(bandwidth) = &web.bandwidth {
            let now = Instant::now();
            let resume_at = lock(bandwidth).book(self.body.take_received(), now);
            if resume_at > now {
                watch.excuse(sleep_until(resume_at)).await;
            }
        }
        Ok(chunk)
    }
}

/// Parses `Content-Range: bytes FIRST-LAST/TOTAL`.
pub(crate) fn content_range(response: &Response) -> Option<Span> {
    let value = response.headers().get(CONTENT_RANGE)?.to_str().ok()?;
    let (range, total) = value.strip_prefix("bytes ")?.split_once('/')?;
    let (first, last) = range.split_once('-')?;
    let (start, last): (u64, u64) = (first.trim().parse().ok()?, last.parse().ok()?);
    let total = if total == "*" { None } else { Some(total.parse().ok()?) };
    let length = last.checked_sub(start)?.checked_add(1)?;
    Some(Span { start, length: Some(length), total })
}
