//! Sends one HTTP request, on a new or a reused connection.
//!
//! It uses hyper's connections directly. reqwest on top of them adds a task and a wake-up to each
//! exchange, and cannot bound a connection's read buffer.

use std::error::Error;
use std::future::poll_fn;
use std::io;
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use http::header::{
    ACCEPT, ACCEPT_ENCODING, AUTHORIZATION, HOST, PROXY_AUTHORIZATION, TRANSFER_ENCODING,
    USER_AGENT,
};
use http::{HeaderMap, HeaderValue, Request, StatusCode, Uri, Version};
use hyper::body::{Body, Incoming};
use hyper::client::conn::http2;
use percent_encoding::percent_decode_str;
use rustix::io::Errno;
use tokio::sync::{Notify, Semaphore};
use tokio::time::{Instant, error::Elapsed, timeout};
use url::{Position, Url};

use super::connect::{Link, TunnelError, connect};
use super::dns::Addresses;
use super::http1::{Http1, NoBody, Room, SMALL_READ_BUFFER};
use super::route::{Route, proxy_fault};
use super::setback::Setback;
use crate::error::{BoxError, LinkError, Reason};
use crate::limits::is_out_of_descriptors;
use crate::settings::Settings;
use crate::target::authority;
use blobflow_runtime::lock;

/// A connection that has been idle for longer may have been forgotten by a NAT on the way.
const LONGEST_IDLE: Duration = Duration::from_secs(30);
/// An unread body up to this size has probably arrived, so its connection can be reused.
const DRAINABLE: u64 = 16 << 10;
const ALL_TURNS: usize = 1 << 16;

/// The connections to one host. The idle ones close when the last clone goes.
#[derive(Clone)]
pub(super) struct Client(Arc<Connections>);

struct Connections {
    origin: Uri,
    /// The headers sent with every request.
    headers: HeaderMap,
    addresses: Arc<Addresses>,
    tls: Arc<rustls::ClientConfig>,
    connect_timeout: Duration,
    /// Idle HTTP/1 connections, with the most recently used last.
    idle: Mutex<Vec<(Instant, Box<Http1>)>>,
    shared: Mutex<Option<(Instant, http2::SendRequest<NoBody>)>>,
    has_large_heads: AtomicBool,
    /// Permits to open a connection. A TLS handshake costs more than most objects, so HTTPS starts
    /// with one permit and each success adds one. A waiting fetch takes an idle connection instead,
    /// if one comes free first.
    turns: Semaphore,
    came_free: Notify,
}

impl Client {
    pub fn new(
        settings: &Settings,
        url: &Url,
        addresses: &Arc<Addresses>,
        tls: Arc<rustls::ClientConfig>,
    ) -> Result<Self, Setback> {
        Ok(Self(Arc::new(Connections {
            origin: format!("{}://{}", url.scheme(), authority(url)).parse().map_err(invalid)?,
            headers: HeaderMap::from_iter([
                (HOST, authority(url).parse().map_err(invalid)?),
                (USER_AGENT, settings.user_agent.parse().map_err(invalid)?),
                (ACCEPT, HeaderValue::from_static("*/*")),
                (ACCEPT_ENCODING, HeaderValue::from_static("identity")),
            ]),
            addresses: addresses.clone(),
            tls,
            connect_timeout: settings.connect_timeout,
            idle: Mutex::default(),
            shared: Mutex::default(),
            has_large_heads: AtomicBool::new(false),
            turns: Semaphore::new(if url.scheme() == "https" { 1 } else { ALL_TURNS }),
            came_free: Notify::new(),
        })))
    }

    pub async fn get(
        self,
        url: &Url,
        headers: HeaderMap,
        route: &Route,
        is_one_of_many: bool,
    ) -> Result<Response, Setback> {
        let path: Uri = url[Position::BeforePath..Position::AfterQuery].parse().map_err(invalid)?;
        let room = Room {
            for_large_heads: self.0.has_large_heads.load(Relaxed),
            is_scarce: is_one_of_many,
        };
        let (link, is_reused) = match self.kept_link().await {
            Some(link) => (link, true),
            None => Box::pin(self.next_link(route, room)).await?,
        };
        let request = self.request(url, &path, headers, route, &link)?;
        let (answer, connection) = match link {
            Link::Http2(mut sender) => (Box::pin(sender.send_request(request)).await, None),
            Link::Http1(mut connection) => {
                let answer = connection.sender.send_request(request);
                (connection.drive(answer).await, Some(connection))
            }
        };
        let error = match answer {
            Ok(response) => {
                let (home, resource) =
                    (Arc::downgrade(&self.0), Arc::new((self.0.origin.clone(), path)));
                let length = response.body().size_hint().upper();
                let is_large = length.is_none_or(|n| n > SMALL_READ_BUFFER as u64);
                let shrinks = room.is_scarce && is_large;
                return Ok(Response {
                    response,
                    connection,
                    home,
                    resource,
                    shrinks,
                    is_whole: false,
                });
            }
            Err(error) => BoxError::from(error),
        };
        let link = |reason| LinkError::new(reason, root_cause(&error));
        Err(if find::<rustls::Error>(&error).next().is_some() {
            Setback::Final(link(Reason::Tls).into())
        } else if !find(&error).any(hyper::Error::is_parse) {
            let may_be_stale = is_reused || connection.is_none();
            if may_be_stale {
                Setback::Dropped(link(Reason::Connect))
            } else {
                Setback::Transient(link(Reason::Connect))
            }
        } else if room.for_large_heads {
            Setback::Final(link(Reason::Protocol).into())
        } else {
            self.0.has_large_heads.store(true, Relaxed);
            Setback::Cramped(link(Reason::Protocol))
        })
    }

    async fn kept_link(&self) -> Option<Link> {
        let is_fresh = |since: &Instant| since.elapsed() < LONGEST_IDLE;
        if let Some((used, sender)) = &mut *lock(&self.0.shared)
            && is_fresh(used)
            && !sender.is_closed()
        {
            *used = Instant::now();
            return Some(Link::Http2(sender.clone()));
        }
        loop {
            let (since, mut connection) = lock(&self.0.idle).pop()?;
            let fits = connection.takes_large_heads || !self.0.has_large_heads.load(Relaxed);
            if is_fresh(&since) && fits && connection.is_usable().await {
                return Some(Link::Http1(connection));
            }
        }
    }

    /// Waits for an idle connection or a permit to open one. The flag is true for a reused one.
    async fn next_link(&self, route: &Route, room: Room) -> Result<(Link, bool), Setback> {
        let turns = &self.0.turns;
        loop {
            let turn = tokio::select! {
                biased;
                turn = turns.acquire() => turn.ok(),
                () = self.0.came_free.notified() => None,
            };
            if let Some(link) = self.kept_link().await {
                return Ok((link, true));
            }
            if turn.is_some() {
                let link = self.new_link(route, room).await;
                // After a failure, let all waiting fetches connect at once. Otherwise each would
                // wait for its own timeout in turn.
                let more = if link.is_ok() { 1 } else { ALL_TURNS };
                turns.add_permits(if turns.available_permits() < ALL_TURNS { more } else { 0 });
                return Ok((link?, false));
            }
        }
    }

    async fn new_link(&self, route: &Route, room: Room) -> Result<Link, Setback> {
        let Connections { origin, addresses, tls, connect_timeout, .. } = &*self.0;
        let link = timeout(*connect_timeout, connect(origin, route, addresses, tls, room)).await;
        let link = link.unwrap_or_else(|late| Err(late.into()));
        let link = link.map_err(|error| no_connection(&error, origin, route, addresses))?;
        if let Link::Http2(sender) = &link {
            *lock(&self.0.shared) = Some((Instant::now(), sender.clone()));
        }
        Ok(link)
    }

    fn request(
        &self,
        url: &Url,
        path: &Uri,
        extra_headers: HeaderMap,
        route: &Route,
        link: &Link,
    ) -> Result<Request<NoBody>, Setback> {
        let is_http1 = matches!(link, Link::Http1(_));
        let plain_proxy = route.proxy.as_ref().filter(|_| url.scheme() == "http");
        let mut request = Request::default();
        let headers = request.headers_mut();
        *headers = self.0.headers.clone();
        if !is_http1 {
            headers.remove(HOST);
        }
        if let Some(credentials) = basic_credentials(url) {
            headers.insert(AUTHORIZATION, credentials);
        }
        if let Some(credentials) = plain_proxy.and_then(|proxy| proxy.credentials.clone()) {
            headers.insert(PROXY_AUTHORIZATION, credentials);
        }
        if !extra_headers.is_empty() {
            headers.extend(extra_headers);
        }
        *request.uri_mut() = if is_http1 && plain_proxy.is_none() {
            path.clone()
        } else {
            let mut whole = self.0.origin.clone().into_parts();
            whole.path_and_query = path.path_and_query().cloned();
            Uri::from_parts(whole).map_err(invalid)?
        };
        Ok(request)
    }
}

fn basic_credentials(url: &Url) -> Option<HeaderValue> {
    let has_any = !url.username().is_empty() || url.password().is_some();
    let pair =
        has_any.then(|| format!("{}:{}", url.username(), url.password().unwrap_or_default()))?;
    let encoded = BASE64_STANDARD.encode(percent_decode_str(&pair).collect::<Vec<_>>());
    let mut value: HeaderValue = format!("Basic {encoded}").parse().ok()?;
    value.set_sensitive(true);
    Some(value)
}

fn invalid(error: impl Error) -> Setback {
    Setback::Final(LinkError::new(Reason::InvalidUri, error.to_string()).into())
}

pub(super) struct Response {
    response: http::Response<Incoming>,
    connection: Option<Box<Http1>>,
    home: Weak<Connections>,
    resource: Arc<Resource>,
    /// Whether to shrink the connection's read buffer once this response is read.
    shrinks: bool,
    is_whole: bool,
}

/// The origin, and the path with its query.
pub(super) type Resource = (Uri, Uri);

/// A body that ended early.
#[derive(Debug, thiserror::Error)]
#[error("{error}")]
pub(super) struct Cut {
    pub error: LinkError,
    /// The body had no length or framing, and TLS closed without notice. It may be whole.
    pub maybe_whole: bool,
}

impl From<LinkError> for Cut {
    fn from(error: LinkError) -> Self {
        Self { error, maybe_whole: false }
    }
}

impl Response {
    pub fn status(&self) -> StatusCode {
        self.response.status()
    }

    pub fn headers(&self) -> &HeaderMap {
        self.response.headers()
    }

    /// The URL that gave this response, after any redirects.
    pub fn resource(&self) -> &Arc<Resource> {
        &self.resource
    }

    /// The bytes still to come, if the response declares its length.
    pub fn length(&self) -> Option<u64> {
        self.response.body().size_hint().exact()
    }

    pub async fn chunk(&mut self) -> Result<Option<Bytes>, Cut> {
        let error: BoxError = loop {
            let (body, connection) = (self.response.body_mut(), &mut self.connection);
            if connection.is_some() && body.is_end_stream() {
                return Ok(None);
            }
            let frame = poll_fn(|context| match connection {
                Some(it) => {
                    it.poll_with(context, |_, context| Pin::new(&mut *body).poll_frame(context))
                }
                None => Pin::new(&mut *body).poll_frame(context),
            });
            match frame.await.map(|frame| frame.map(|frame| frame.into_data())) {
                Some(Ok(Ok(chunk))) => return Ok(Some(chunk)),
                Some(Ok(Err(_trailers))) => {}
                Some(Err(error)) => break error.into(),
                None => {
                    self.is_whole = true;
                    return Ok(None);
                }
            }
        };
        self.connection = None;
        let unframed = self.response.version() < Version::HTTP_2
            && self.length().is_none()
            && !self.headers().contains_key(TRANSFER_ENCODING);
        let closed = find::<io::Error>(&error).any(|io| io.kind() == io::ErrorKind::UnexpectedEof);
        let error = LinkError::new(Reason::Body, root_cause(&error));
        Err(Cut { error, maybe_whole: unframed && closed })
    }

    fn reusable_connection(&mut self) -> Option<Box<Http1>> {
        // A shrunk connection would take what is left of this body for its next response.
        let drainable = if self.shrinks { 0 } else { DRAINABLE };
        let is_near_end = self.is_whole || self.length().is_some_and(|left| left <= drainable);
        let connection = self.connection.take().filter(|_| is_near_end)?;
        if self.shrinks { connection.shrunk() } else { Some(connection) }
    }
}

impl Drop for Response {
    fn drop(&mut self) {
        if let Some(home) = self.home.upgrade()
            && let Some(connection) = self.reusable_connection()
        {
            lock(&home.idle).push((Instant::now(), connection));
            home.came_free.notify_one();
        }
    }
}

fn no_connection(error: &BoxError, origin: &Uri, route: &Route, addresses: &Addresses) -> Setback {
    let link = |reason| LinkError::new(reason, root_cause(error));
    let is_shortage = |io: &io::Error| {
        // The same code means "no route" for IPv6 on a machine that lacks it.
        let no_port = Errno::from_io_error(io) == Some(Errno::ADDRNOTAVAIL);
        is_out_of_descriptors(io) || (no_port && addresses.are_routable())
    };
    if find(error).any(is_shortage) {
        return Setback::Shortage(root_cause(error).into());
    }
    let proxy_failed = match find::<TunnelError>(error).next() {
        // The proxy answered, but could not reach the host.
        Some(TunnelError::TunnelUnsuccessful) => {
            let detail = "the proxy would not or could not connect to the host";
            return Setback::Unreachable(LinkError::new(Reason::Connect, detail));
        }
        Some(_) => true,
        None => route.proxy.is_some() && origin.scheme_str() == Some("http"),
    };
    if proxy_failed {
        Setback::Final(proxy_fault(root_cause(error)).into())
    } else if find::<rustls::Error>(error).next().is_some() {
        Setback::Final(link(Reason::Tls).into())
    } else if error.is::<Elapsed>() {
        Setback::Unreachable(LinkError::new(Reason::Timeout, "no connection within the limit"))
    } else {
        Setback::Unreachable(link(Reason::Connect))
    }
}

/// An error and its chain of causes. `io::Error::source` would skip the error that it wraps.
fn causes<'a>(error: &'a (dyn Error + 'static)) -> impl Iterator<Item = &'a (dyn Error + 'static)> {
    std::iter::successors(Some(error), |&error| match error.downcast_ref::<io::Error>() {
        Some(io) => io.get_ref().map(|inner| inner as &(dyn Error + 'static)),
        None => error.source(),
    })
}

fn find<T: Error + 'static>(error: &BoxError) -> impl Iterator<Item = &T> {
    causes(&**error).filter_map(|cause| cause.downcast_ref())
}

fn root_cause(error: &BoxError) -> String {
    causes(&**error).last().map(ToString::to_string).unwrap_or_default()
}
