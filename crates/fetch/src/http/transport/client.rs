//! Sends one HTTP request, on a new or a reused connection.

use std::error::Error;
use std::future::poll_fn;
use std::io;
use std::net::IpAddr;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use blobflow_runtime::lock;
use bytes::Bytes;
use http::header::{ACCEPT, ACCEPT_ENCODING, AUTHORIZATION, HOST, PROXY_AUTHORIZATION, USER_AGENT};
use http::{HeaderMap, HeaderValue, Request, StatusCode, Uri};
use http_body_util::BodyExt;
use hyper::body::{Body, Incoming};
use hyper::client::conn::http2;
use percent_encoding::percent_decode_str;
use tokio::sync::{Notify, Semaphore};
use tokio::time::Instant;
use url::{Position, Url};

use super::causes::{find, root_cause};
use super::connect::{Connector, Link, NoBody};
use crate::base::{BoxError, FetcherConfig, LinkError, Reason, authority};
use crate::http::dns::Addresses;
use crate::http::route::{Route, WANTS_CREDENTIALS, proxy_fault};
use crate::http::setback::Setback;
use crate::http::tls::tls_error;
use crate::http::wire::{Crowd, Head, Http1, Malformed};

/// A connection that has been idle for longer may have been forgotten by a NAT on the way.
const LONGEST_IDLE: Duration = Duration::from_secs(30);
const ALL_TURNS: usize = 1 << 16;

/// The connections to one host. The idle ones close when the last clone goes.
#[derive(Clone)]
pub(crate) struct Client(Arc<Connections>);

struct Connections {
    origin: Uri,
    /// The headers sent with every request.
    headers: HeaderMap,
    connector: Connector,
    /// Idle HTTP/1 connections, with the most recently used last.
    idle: Mutex<Vec<(Instant, Box<Http1>)>>,
    shared: Mutex<Option<(Instant, http2::SendRequest<NoBody>)>>,
    /// Permits to open a connection. A TLS handshake costs more than most objects, so HTTPS starts
    /// with one permit and each success adds one. A waiting fetch takes an idle connection instead,
    /// if one comes free first.
    turns: Semaphore,
    came_free: Notify,
}

impl Client {
    pub fn new(
        settings: &FetcherConfig,
        url: &Url,
        addresses: &Arc<Addresses>,
        public_only: bool,
        tls: Option<Arc<rustls::ClientConfig>>,
    ) -> Result<Self, Setback> {
        let origin = format!("{}://{}", url.scheme(), authority(url));
        let (whole, tls) = (origin.parse().map_err(invalid)?, tls.map(Into::into));
        let connector =
            Connector::new(whole, addresses.clone(), public_only, tls, settings.connect_timeout);
        Ok(Self(Arc::new(Connections {
            origin: origin.parse().map_err(invalid)?,
            headers: HeaderMap::from_iter([
                (HOST, authority(url).parse().map_err(invalid)?),
                (USER_AGENT, settings.user_agent.parse().map_err(invalid)?),
                (ACCEPT, HeaderValue::from_static("*/*")),
                (ACCEPT_ENCODING, HeaderValue::from_static("identity")),
            ]),
            connector,
            idle: Mutex::default(),
            shared: Mutex::default(),
            turns: Semaphore::new(if url.scheme() == "https" { 1 } else { ALL_TURNS }),
            came_free: Notify::new(),
        })))
    }

    pub async fn get(
        self,
        url: &Url,
        headers: HeaderMap,
        route: &Route,
        crowd: &Crowd,
    ) -> Result<Response, Setback> {
        let path: Uri = url[Position::BeforePath..Position::AfterQuery].parse().map_err(invalid)?;
        let connector = &self.0.connector;
        let forwarder = route.proxy.as_ref().filter(|proxy| proxy.forwards(url));
        let (mut has_fallen_back, mut reuses) = (false, true);
        loop {
            let (link, dialled) = match reuses.then(|| self.kept_link()).flatten() {
                Some(link) => (link, None),
                None => Box::pin(self.next_link(route, reuses)).await?,
            };
            let may_be_stale = dialled.is_none() || matches!(link, Link::Http2(_));
            let request = self.request(url, &path, &headers, route, &link)?;
            let error = match send(link, request, crowd).await {
                Ok((head, _)) if head.status == 407 && forwarder.is_some() => {
                    return Err(Setback::Final(proxy_fault(WANTS_CREDENTIALS).into()));
                }
                Ok((head, source)) => {
                    if let Some(address) = dialled {
                        connector.note_response(address, route);
                    }
                    let resource = Arc::new((self.0.origin.clone(), path));
                    let (home, is_plain) = (Arc::downgrade(&self.0), url.scheme() == "http");
                    let end = match &source {
                        BodySource::Http1(it) if it.ends_at_close() && is_plain => End::Unsure,
                        BodySource::Http1(it) if it.left().is_some() => End::Declared,
                        _ => End::Marked,
                    };
                    return Ok(Response { head, source, end, home, resource });
                }
                Err(error) => error,
            };
            if connector.falls_back(&error) && !std::mem::replace(&mut has_fallen_back, true) {
                continue;
            }
            // An earlier response may have left stray bytes on the connection.
            if dialled.is_none() && error.is::<Malformed>() {
                reuses = false;
                continue;
            }
            let link = |reason| LinkError::new(reason, root_cause(&error));
            let in_tls = find(&error).next().map(tls_error);
            return Err(if let Some(in_tls) = in_tls {
                Setback::Final(in_tls.into())
            } else if error.is::<Malformed>() {
                Setback::Final(link(Reason::Protocol).into())
            } else if may_be_stale {
                Setback::Dropped(link(Reason::Connect))
            } else if let Some(proxy) = forwarder {
                Box::pin(connector.after_hang_up(proxy)).await
            } else {
                Setback::Transient(link(Reason::Connect))
            });
        }
    }

    fn kept_link(&self) -> Option<Link> {
        let is_fresh = |since: &Instant| since.elapsed() < LONGEST_IDLE;
        if let Some((used, sender)) = &mut *lock(&self.0.shared)
            && is_fresh(used)
            && !sender.is_closed()
            && !self.0.connector.avoids_http2()
        {
            *used = Instant::now();
            return Some(Link::Http2(sender.clone()));
        }
        loop {
            let (since, mut connection) = lock(&self.0.idle).pop()?;
            if is_fresh(&since) && connection.is_usable() {
                return Some(Link::Http1(connection));
            }
        }
    }

    /// Waits for an idle connection or a permit to open one. A new one comes with its address.
    async fn next_link(
        &self,
        route: &Route,
        reuses: bool,
    ) -> Result<(Link, Option<IpAddr>), Setback> {
        let turns = &self.0.turns;
        loop {
            let turn = tokio::select! {
                biased;
                turn = turns.acquire() => turn.ok(),
                () = self.0.came_free.notified(), if reuses => None,
            };
            if reuses && let Some(link) = self.kept_link() {
                return Ok((link, None));
            }
            if turn.is_some() {
                let connected = self.0.connector.connect(route).await;
                if let Ok((link, _)) = &connected {
                    let sender = if let Link::Http2(sender) = link { Some(sender) } else { None };
                    *lock(&self.0.shared) = sender.map(|sender| (Instant::now(), sender.clone()));
                }
                // After a failure, let all waiting fetches connect at once. Otherwise each would
                // wait for its own timeout in turn.
                let more = if connected.is_ok() { 1 } else { ALL_TURNS };
                turns.add_permits(if turns.available_permits() < ALL_TURNS { more } else { 0 });
                return connected.map(|(link, address)| (link, Some(address)));
            }
        }
    }

    fn request(
        &self,
        url: &Url,
        path: &Uri,
        extra_headers: &HeaderMap,
        route: &Route,
        link: &Link,
    ) -> Result<Request<NoBody>, Setback> {
        let is_http1 = matches!(link, Link::Http1(_));
        let forwarder = route.proxy.as_ref().filter(|proxy| proxy.forwards(url));
        let mut request = Request::default();
        let headers = request.headers_mut();
        *headers = self.0.headers.clone();
        if !is_http1 {
            headers.remove(HOST);
        }
        if let Some(credentials) = basic_credentials(url) {
            headers.insert(AUTHORIZATION, credentials);
        }
        if let Some(credentials) = forwarder.and_then(|proxy| proxy.authorization()) {
            headers.insert(PROXY_AUTHORIZATION, credentials);
        }
        for more in [&route.public_headers, extra_headers] {
            if !more.is_empty() {
                headers.extend(more.clone());
            }
        }
        *request.uri_mut() = if is_http1 && forwarder.is_none() {
            path.clone()
        } else {
            let mut whole = self.0.origin.clone().into_parts();
            whole.path_and_query = path.path_and_query().cloned();
            Uri::from_parts(whole).map_err(invalid)?
        };
        Ok(request)
    }
}

async fn send(
    link: Link,
    request: Request<NoBody>,
    crowd: &Crowd,
) -> Result<(Head, BodySource), BoxError> {
    match link {
        Link::Http1(mut connection) => {
            connection.crowd = Some(crowd.clone());
            Ok((connection.send(request).await?, BodySource::Http1(connection)))
        }
        Link::Http2(mut sender) => {
            let (parts, body) = Box::pin(sender.send_request(request)).await?.into_parts();
            Ok((Head { status: parts.status, headers: parts.headers }, BodySource::Http2(body)))
        }
    }
}

pub(crate) fn basic_credentials(url: &Url) -> Option<HeaderValue> {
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

pub(crate) struct Response {
    head: Head,
    source: BodySource,
    end: End,
    /// Where an HTTP/1 connection goes afterwards.
    home: Weak<Connections>,
    resource: Arc<Resource>,
}

/// What says that a body is over.
#[derive(PartialEq)]
enum End {
    /// A last chunk or frame, or the notice with which TLS closes.
    Marked,
    /// `Content-Length`, which may be too small.
    Declared,
    /// The close of a plain connection, which is also what a cut looks like.
    Unsure,
}

/// Where a body comes from.
enum BodySource {
    Http1(Box<Http1>),
    Http2(Incoming),
    /// The response is being dropped.
    Gone,
}

/// The origin, and the path with its query.
pub(crate) type Resource = (Uri, Uri);

/// A body that ended early.
#[derive(Debug, thiserror::Error)]
#[error("{error}")]
pub(crate) struct Cut {
    pub error: LinkError,
    /// The body had no length or framing, and its connection closed without notice. It may be whole.
    pub maybe_whole: bool,
}

impl Cut {
    fn unconfirmed() -> Self {
        let detail = "the body has no length, and no two downloads ended at the same byte";
        Self { error: LinkError::new(Reason::Body, detail), maybe_whole: true }
    }
}

impl From<LinkError> for Cut {
    fn from(error: LinkError) -> Self {
        Self { error, maybe_whole: false }
    }
}

impl Response {
    pub fn status(&self) -> StatusCode {
        self.head.status
    }

    pub fn headers(&self) -> &HeaderMap {
        &self.head.headers
    }

    /// The URL that gave this response, after any redirects.
    pub fn resource(&self) -> &Arc<Resource> {
        &self.resource
    }

    /// The bytes still to come, if the response declares its length.
    pub fn length(&self) -> Option<u64> {
        match &self.source {
            BodySource::Http1(connection) => connection.left(),
            BodySource::Http2(body) => body.size_hint().exact(),
            BodySource::Gone => None,
        }
    }

    /// Whether a body that has ended goes on past its `Content-Length`.
    pub fn is_overlong(&mut self) -> bool {
        let BodySource::Http1(connection) = &mut self.source else { return false };
        self.end == End::Declared && connection.has_surplus()
    }

    pub async fn chunk(&mut self) -> Result<Option<Bytes>, Cut> {
        let (error, ends_at_close): (BoxError, _) = match &mut self.source {
            BodySource::Http1(connection) => match poll_fn(|it| connection.poll_chunk(it)).await {
                Ok(None) if self.end == End::Unsure => return Err(Cut::unconfirmed()),
                Ok(chunk) => return Ok(chunk),
                Err(error) => (error, connection.ends_at_close()),
            },
            BodySource::Http2(body) => loop {
                match body.frame().await.map(|frame| frame.map(|frame| frame.into_data())) {
                    Some(Ok(Ok(chunk))) => return Ok(Some(chunk)),
                    Some(Ok(Err(_trailers))) => {}
                    Some(Err(error)) => break (error.into(), false),
                    None => return Ok(None),
                }
            },
            BodySource::Gone => return Ok(None),
        };
        let closed = find::<io::Error>(&error).any(|io| io.kind() == io::ErrorKind::UnexpectedEof);
        Err(match ends_at_close && closed {
            true => Cut::unconfirmed(),
            false => LinkError::new(Reason::Body, root_cause(&error)).into(),
        })
    }
}

impl Drop for Response {
    fn drop(&mut self) {
        if let BodySource::Http1(mut connection) =
            std::mem::replace(&mut self.source, BodySource::Gone)
            && let Some(home) = self.home.upgrade()
            && connection.is_worth_keeping()
        {
            lock(&home.idle).push((Instant::now(), connection));
            home.came_free.notify_one();
        }
    }
}
