//! An HTTP/1 connection, which sends requests without a body and reads their responses.
//!
//! hyper's client refuses responses that browsers accept, and keeps its buffers while it waits.
//! This one parses with `httparse`, as hyper does. It never reads ahead of its caller, and it has
//! no buffer while it is idle or waits for a response.

use std::future::poll_fn;
use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, Waker, ready};

use bytes::{Buf, Bytes, BytesMut};
use futures::FutureExt;
use http::header::CONNECTION;
use http::{HeaderMap, HeaderName, HeaderValue, Request, StatusCode};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, ReadBuf};
use tokio::task::coop::unconstrained;
use tokio_util::io::poll_read_buf;

use super::crowd::Crowd;
use super::framing::{Framing, Malformed, Step, items};
use crate::base::BoxError;

/// The size limit of a response's status line and headers, the same as in browsers.
pub(crate) const LARGEST_HEAD: usize = 256 << 10;
const MOST_HEADERS: usize = 2000;
/// The size of a response's first read, and of every read while many connections are open.
const SMALL_READ: usize = 16 << 10;
const LARGE_READ: usize = 256 << 10;
/// A read buffer with less room than this is replaced.
const LEAST_ROOM: usize = 2 << 10;
/// An unread body up to this size has probably arrived, so its connection can be reused.
const DRAINABLE: u64 = 16 << 10;

pub(crate) trait Socket: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Socket for T {}

/// A response's status and headers.
pub(crate) struct Head {
    pub status: StatusCode,
    pub headers: HeaderMap,
}

pub(crate) struct Http1 {
    socket: Box<dyn Socket>,
    /// Bytes that were read and not yet handed out.
    input: BytesMut,
    body: Framing,
    keeps_alive: bool,
    /// The body's bytes so far.
    received: usize,
    /// Decides the size of each read.
    pub crowd: Option<Crowd>,
}

impl Http1 {
    pub fn new(socket: Box<dyn Socket>) -> Self {
        let (input, body) = (BytesMut::new(), Framing::Length(0));
        Self { socket, input, body, keeps_alive: true, received: 0, crowd: None }
    }

    pub fn into_socket(self) -> Box<dyn Socket> {
        self.socket
    }

    /// Sends a request, and waits for its final response. The body is left for `poll_chunk`.
    pub async fn send<B>(&mut self, request: Request<B>) -> Result<Head, BoxError> {
        self.keeps_alive = false;
        self.socket.write_all(&encode(request)).await?;
        self.socket.flush().await?;
        loop {
            let mut searched = 0;
            let bytes = poll_fn(|context| self.poll_head(context, &mut searched)).await?;
            let (head, is_version_1_1) = parse(&bytes)?;
            if head.status.is_informational() && head.status != StatusCode::SWITCHING_PROTOCOLS {
                continue;
            }
            (self.body, self.received) = (Framing::of(head.status, &head.headers)?, 0);
            let says = |word: &[u8]| {
                items(&head.headers, CONNECTION).any(|it| it.eq_ignore_ascii_case(word))
            };
            self.keeps_alive = !head.status.is_informational()
                && !says(b"close")
                && match self.body {
                    Framing::Length(_) => is_version_1_1 || says(b"keep-alive"),
                    Framing::Chunked(_) => is_version_1_1,
                    Framing::UntilClose => false,
                };
            return Ok(head);
        }
    }

    /// Reads up to the empty line that ends the headers. It is not in the first `searched` bytes.
    fn poll_head(
        &mut self,
        context: &mut Context,
        searched: &mut usize,
    ) -> Poll<Result<Bytes, BoxError>> {
        loop {
            self.input.advance(self.input.iter().take_while(|byte| b"\r\n".contains(byte)).count());
            if !b"HTTP/".starts_with(&self.input[..self.input.len().min(5)]) {
                return Poll::Ready(Err(Malformed("the response is not HTTP").into()));
            }
            let ends_head =
                |at: &usize| matches!(self.input[..*at], [.., b'\n'] | [.., b'\n', b'\r']);
            let line_ends = memchr::memchr_iter(b'\n', &self.input[*searched..]);
            if let Some(end) = line_ends.map(|at| *searched + at).find(ends_head) {
                return Poll::Ready(Ok(self.input.split_to(end + 1).freeze()));
            }
            *searched = self.input.len();
            if *searched >= LARGEST_HEAD {
                return Poll::Ready(Err(Malformed("the response's headers are too large").into()));
            }
            let read = self.poll_read(context, SMALL_READ.max(*searched));
            if self.input.is_empty() {
                self.input = BytesMut::new();
            }
            if ready!(read)? == 0 {
                return Poll::Ready(Err("the connection closed before a response".into()));
            }
        }
    }

    /// Reads into the buffer. If that is nearly full, a new one gets room for `wanted` more bytes.
    fn poll_read(&mut self, context: &mut Context, wanted: usize) -> Poll<io::Result<usize>> {
        if self.input.capacity() - self.input.len() < wanted.min(LEAST_ROOM) {
            let mut fresh = BytesMut::with_capacity(self.input.len() + wanted);
            fresh.extend_from_slice(&self.input);
            self.input = fresh;
        }
        poll_read_buf(Pin::new(&mut self.socket), context, &mut self.input)
    }

    /// The next bytes of the body, or `None` at its end.
    pub fn poll_chunk(&mut self, context: &mut Context) -> Poll<Result<Option<Bytes>, BoxError>> {
        let chunk = ready!(self.poll_body(context));
        self.keeps_alive &= chunk.is_ok();
        Poll::Ready(chunk)
    }

    fn poll_body(&mut self, context: &mut Context) -> Poll<Result<Option<Bytes>, BoxError>> {
        loop {
            match self.body.take(&mut self.input)? {
                Step::Data(chunk) => {
                    self.received = self.received.saturating_add(chunk.len());
                    return Poll::Ready(Ok(Some(chunk)));
                }
                Step::End => return Poll::Ready(Ok(None)),
                Step::NeedsInput => {}
            }
            // A chunk keeps its whole buffer alive, so no buffer may be much larger than the body.
            let likely = self.body.left().unwrap_or(self.received.max(SMALL_READ) as u64);
            let is_one_of_many = self.crowd.as_ref().is_some_and(Crowd::is_large);
            let most = if is_one_of_many { SMALL_READ } else { LARGE_READ };
            if ready!(self.poll_read(context, likely.min(most as u64) as usize))? == 0 {
                if !self.ends_at_close() {
                    return Poll::Ready(Err("the connection closed before the body's end".into()));
                }
                self.body = Framing::Length(0);
            }
        }
    }

    /// The body's bytes still to come, if the response declares its length.
    pub fn left(&self) -> Option<u64> {
        self.body.left()
    }

    /// Whether nothing but the end of the connection marks the end of the body.
    pub fn ends_at_close(&self) -> bool {
        matches!(self.body, Framing::UntilClose)
    }

    /// Whether more has arrived behind a body's end. A stray line end or response does not count.
    pub fn has_surplus(&mut self) -> bool {
        let more = &mut [0; 16];
        let more = &mut ReadBuf::new(more);
        let read = poll_fn(|context| Pin::new(&mut self.socket).poll_read(context, more));
        if unconstrained(read).now_or_never().is_some() {
            self.keeps_alive = false;
            self.input.extend_from_slice(more.filled());
        }
        let line_ends = self.input.iter().take(4).take_while(|byte| b"\r\n".contains(byte)).count();
        let rest = &self.input[line_ends..];
        !rest.is_empty() && !rest.starts_with(b"HTTP/1.")
    }

    /// Whether it may be of use for another request, now or once a short body has arrived.
    pub fn is_worth_keeping(&mut self) -> bool {
        self.drain() != Poll::Ready(false)
    }

    /// False if the last body is not over, or the server has since closed it or sent stray bytes.
    pub fn is_usable(&mut self) -> bool {
        let (context, byte) = (&mut Context::from_waker(Waker::noop()), &mut [0]);
        self.drain() == Poll::Ready(true)
            && Pin::new(&mut self.socket).poll_read(context, &mut ReadBuf::new(byte)).is_pending()
    }

    /// Discards what has arrived of a short body, and tells whether that leaves a clean connection.
    fn drain(&mut self) -> Poll<bool> {
        let (context, mut drained) = (&mut Context::from_waker(Waker::noop()), 0);
        while self.keeps_alive && self.left().unwrap_or(drained) <= DRAINABLE {
            match self.poll_chunk(context) {
                Poll::Ready(Ok(Some(chunk))) => drained += chunk.len() as u64,
                Poll::Ready(Ok(None)) => {
                    return Poll::Ready(std::mem::take(&mut self.input).is_empty());
                }
                Poll::Pending if self.left().is_some() => return Poll::Pending,
                _ => break,
            }
        }
        Poll::Ready(false)
    }
}

/// Header names are capitalised, since some old servers know them in no other spelling.
fn encode<B>(request: Request<B>) -> Vec<u8> {
    let mut bytes = format!("{} {} HTTP/1.1\r\n", request.method(), request.uri()).into_bytes();
    bytes.reserve(256);
    for (name, value) in request.headers() {
        for letter in name.as_str().bytes() {
            let starts_word = matches!(bytes.last(), Some(b'\n' | b'-'));
            bytes.push(if starts_word { letter.to_ascii_uppercase() } else { letter });
        }
        [b": ", value.as_bytes(), b"\r\n"].iter().for_each(|part| bytes.extend_from_slice(part));
    }
    bytes.extend_from_slice(b"\r\n");
    bytes
}

/// Also tells whether the version is 1.1. Header lines that make no sense are left out.
fn parse(bytes: &Bytes) -> Result<(Head, bool), Malformed> {
    let lines = memchr::memchr_iter(b'\n', bytes).count();
    let mut fields = vec![httparse::EMPTY_HEADER; lines.min(MOST_HEADERS)];
    let mut response = httparse::Response::new(&mut fields);
    let parsed = httparse::ParserConfig::default()
        .allow_multiple_spaces_in_response_status_delimiters(true)
        .allow_obsolete_multiline_headers_in_responses(true)
        .allow_spaces_after_header_name_in_responses(true)
        .ignore_invalid_headers_in_responses(true)
        .parse_response(&mut response, bytes);
    let status = match (parsed, response.code.map(StatusCode::from_u16)) {
        (Ok(httparse::Status::Complete(_)), Some(Ok(status))) => status,
        (Err(httparse::Error::TooManyHeaders), _) => {
            return Err(Malformed("the response has too many headers"));
        }
        _ => return Err(Malformed("the response's status line or headers are invalid")),
    };
    let mut headers = HeaderMap::with_capacity(response.headers.len());
    for field in response.headers.iter() {
        let value = HeaderValue::from_maybe_shared(bytes.slice_ref(field.value)).or_else(|_| {
            let folded = field.value.split(|&byte| byte == b'\n').map(<[u8]>::trim_ascii);
            HeaderValue::from_bytes(&folded.collect::<Vec<_>>().join(&b' '))
        });
        if let (Ok(name), Ok(value)) = (HeaderName::from_bytes(field.name.as_bytes()), value) {
            headers.append(name, value);
        }
    }
    Ok((Head { status, headers }, response.version == Some(1)))
}

#[cfg(test)]
mod tests {
    use std::pin::pin;

    use tokio::io::DuplexStream;

    use super::*;

    /// Sends a request, and has all of `response` arrive at once.
    async fn answered(response: &[u8]) -> (Http1, DuplexStream) {
        let (client, mut server) = tokio::io::duplex(4 << 20);
        let mut connection = Http1::new(Box::new(client));
        server.write_all(response).await.unwrap();
        connection.send(Request::new(())).await.unwrap();
        (connection, server)
    }

    #[tokio::test]
    async fn reads_are_small_among_many_connections_and_no_buffer_outlives_the_body() {
        let head = b"HTTP/1.1 200 OK\r\nContent-Length: 1000000\r\n\r\n";
        for (connections, largest) in [(1, LARGE_READ), (2000, SMALL_READ)] {
            let (mut connection, _server) = answered(&[&head[..], &[0; 1_000_000]].concat()).await;
            let (crowd, mut sizes) = (Crowd::default(), Vec::new());
            connection.crowd = Some(crowd.clone());
            // The others arrive after this response has begun.
            crowd.set(connections);
            while let Some(chunk) = poll_fn(|it| connection.poll_chunk(it)).await.unwrap() {
                sizes.push(chunk.len());
            }
            assert_eq!((sizes.iter().sum(), sizes.iter().max()), (1_000_000, Some(&largest)));
            assert!(connection.is_usable());
            let context = &mut Context::from_waker(Waker::noop());
            assert!(pin!(connection.send(Request::new(()))).poll(context).is_pending());
            assert_eq!(connection.input.capacity(), 0);
        }
    }

    #[tokio::test]
    async fn a_connection_is_reused_only_after_a_clean_end() {
        for (response, is_usable) in [
            ("1.1 200 OK\r\nContent-Length: 2\r\n\r\nok", true),
            ("1.1 302 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nok\r\n0\r\n\r\n", true),
            ("1.0 200 OK\r\nConnection: Keep-Alive\r\nContent-Length: 2\r\n\r\nok", true),
            ("1.0 200 OK\r\nContent-Length: 2\r\n\r\nok", false),
            ("1.1 200 OK\r\nConnection: x, close\r\nContent-Length: 2\r\n\r\nok", false),
            ("1.1 200 OK\r\nContent-Length: 3\r\n\r\nok", false),
            ("1.1 200 OK\r\nContent-Length: 1\r\n\r\nok", false),
            ("1.1 200 OK\r\n\r\n", false),
            ("1.1 101 OK\r\n\r\n", false),
        ] {
            let (mut connection, _server) = answered(format!("HTTP/{response}").as_bytes()).await;
            assert_eq!(connection.is_usable(), is_usable, "{response}");
        }
    }

    #[tokio::test]
    async fn an_idle_connection_notices_a_close_or_stray_bytes() {
        for stray in [&b""[..], b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n"] {
            let (mut connection, mut server) = answered(b"HTTP/1.1 204 OK\r\n\r\n").await;
            assert!(connection.is_usable());
            server.write_all(stray).await.unwrap();
            let _still_open = (!stray.is_empty()).then_some(server);
            assert!(!connection.is_usable());
        }
    }
}
