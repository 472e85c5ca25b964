//! Opens connections to one host: TCP, a proxy's tunnel, TLS, and the HTTP handshake.

use std::io;
use std::net::IpAddr;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use blobflow_runtime::lock;
use bytes::Bytes;
use http_body_util::Empty;
use hyper::client::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use rustix::io::Errno;
use rustls::AlertDescription;
use rustls::pki_types::ServerName;
use tokio::time::{Instant, error::Elapsed, timeout_at};
use tokio_rustls::{TlsConnector, client::TlsStream};
use url::{Host, Url};

use super::causes::{find, root_cause};
use super::dial::dial;
use crate::base::{BoxError, LinkError, Reason, is_out_of_descriptors, is_public, port};
use crate::http::dns::Addresses;
use crate::http::route::{Proxy, Route, TunnelError, proxy_fault};
use crate::http::setback::Setback;
use crate::http::tls::tls_error;
use crate::http::wire::{Http1, LARGEST_HEAD, Socket};

const PING: Duration = Duration::from_secs(15);

pub(crate) type NoBody = Empty<Bytes>;

pub(crate) enum Link {
    Http1(Box<Http1>),
    Http2(http2::SendRequest<NoBody>),
}

pub(crate) struct Connector {
    /// The host's scheme, name and port.
    origin: Url,
    /// The host's addresses or its proxy's. They have passed the address guard, which a second DNS
    /// look-up here would get around.
    addresses: Arc<Addresses>,
    /// Skips the private ones, which a later answer for the name may bring.
    public_only: bool,
    /// `None` if neither the host nor its proxy speaks TLS, so that no roots need to be loaded.
    tls: Option<TlsConnector>,
    timeout: Duration,
    /// The address that last gave a response, which is tried first.
    proven: Mutex<Option<IpAddr>>,
    /// Until an address is proven, each connection starts with the next one. So a retry gets past
    /// an address that accepts connections and then fails.
    dials: AtomicUsize,
    avoids_http2: Arc<AtomicBool>,
}

impl Connector {
    pub fn new(
        origin: Url,
        addresses: Arc<Addresses>,
        public_only: bool,
        tls: Option<TlsConnector>,
        timeout: Duration,
    ) -> Self {
        let (proven, dials, avoids_http2) = Default::default();
        Self { origin, addresses, public_only, tls, timeout, proven, dials, avoids_http2 }
    }

    /// A new connection, and the address that it goes to.
    pub async fn connect(&self, route: &Route) -> Result<(Link, IpAddr), Setback> {
        let deadline = Instant::now() + self.timeout;
        let (socket, address) = match &route.proxy {
            Some(proxy) => Box::pin(self.through(proxy, deadline)).await?,
            None => {
                let allowed = route.denied.allowed(self.candidates(), port(&self.origin));
                let allowed = allowed.map_err(|denied| Setback::Final(denied.into()))?;
                let dialled = within(deadline, dial(&allowed, port(&self.origin))).await;
                let (stream, address) = dialled.map_err(|error| self.setback(&error))?;
                (Box::new(stream) as Box<dyn Socket>, address)
            }
        };
        if self.origin.scheme() == "http" {
            return Ok((Link::Http1(Http1::new(socket).into()), address));
        }
        let link = within(deadline, Box::pin(self.handshake(socket))).await;
        Ok((link.map_err(|error| self.setback(&error))?, address))
    }

    /// Records that a new connection to `address` gave a response.
    pub fn note_response(&self, address: IpAddr, route: &Route) {
        *lock(&self.proven) = Some(address);
        if let Some(proxy) = route.proxy.as_ref().filter(|proxy| proxy.forwards(&self.origin)) {
            proxy.health.note_answer(&self.origin);
        }
    }

    pub fn avoids_http2(&self) -> bool {
        self.avoids_http2.load(Relaxed)
    }

    /// Switches the host to HTTP/1.1 if `error` calls for that, and tells whether it does.
    pub fn falls_back(&self, error: &BoxError) -> bool {
        fall_back(&self.avoids_http2, error)
    }

    fn candidates(&self) -> Vec<IpAddr> {
        let (mut all, proven) = (self.addresses.latest(), *lock(&self.proven));
        all.retain(|&address| !self.public_only || is_public(address));
        let first = all.iter().position(|&address| Some(address) == proven);
        let first = first.unwrap_or_else(|| self.dials.fetch_add(1, Relaxed) % all.len().max(1));
        all.rotate_left(first);
        all
    }

    async fn handshake(&self, socket: Box<dyn Socket>) -> Result<Link, BoxError> {
        let protocols = if self.avoids_http2() { &["http/1.1"][..] } else { &["h2", "http/1.1"] };
        let stream = self.secure(socket, &self.origin, protocols).await?;
        if stream.get_ref().1.alpn_protocol() != Some(b"h2") {
            return Ok(Link::Http1(Http1::new(Box::new(stream)).into()));
        }
        let mut settings = http2::Builder::new(TokioExecutor::new());
        // Pings detect a connection that died silently, which every fetch would keep using.
        settings.timer(TokioTimer::new()).keep_alive_interval(PING).keep_alive_timeout(PING);
        settings.max_header_list_size(LARGEST_HEAD as u32);
        let socket: Box<dyn Socket> = Box::new(stream);
        let (sender, driver) = settings.handshake(TokioIo::new(socket)).await?;
        let avoids_http2 = self.avoids_http2.clone();
        // A server may ask for HTTP/1.1 before any request is under way to hear of it.
        tokio::spawn(async move {
            driver.await.map_err(|error| fall_back(&avoids_http2, &error.into()))
        });
        Ok(Link::Http2(sender))
    }

    async fn secure(
        &self,
        socket: Box<dyn Socket>,
        peer: &Url,
        protocols: &[&str],
    ) -> Result<TlsStream<Box<dyn Socket>>, BoxError> {
        let name = match peer.host() {
            Some(Host::Ipv6(address)) => IpAddr::from(address).into(),
            _ => ServerName::try_from(peer.host_str().unwrap_or_default().to_owned())?,
        };
        let protocols = protocols.iter().map(|name| name.as_bytes().to_vec()).collect();
        let tls = self.tls.as_ref().ok_or("TLS is not set up")?;
        Ok(tls.with_alpn(protocols).connect(name, socket).await?)
    }

    /// A connection on which the host can be spoken to: a tunnel, or the forwarding proxy itself.
    async fn through(
        &self,
        proxy: &Proxy,
        deadline: Instant,
    ) -> Result<(Box<dyn Socket>, IpAddr), Setback> {
        let (socket, address) = within(deadline, self.reach(proxy)).await.map_err(|error| {
            self.shortage(&error).unwrap_or_else(|| proxy.health.unreachable(root_cause(&error)))
        })?;
        if proxy.forwards(&self.origin) {
            return Ok((socket, address));
        }
        let tunnel = timeout_at(deadline, proxy.tunnel(socket, &self.origin)).await;
        let tunnel = match tunnel.map_err(|late| self.setback(&late.into()))? {
            Ok(socket) => Ok((socket, address)),
            Err(TunnelError::Declined(why)) => {
                Err(Setback::Unreachable(LinkError::new(Reason::Connect, why)))
            }
            Err(TunnelError::Unusable(why)) => return Err(Setback::Final(proxy_fault(why).into())),
            Err(TunnelError::HungUp) => return Err(self.after_hang_up(proxy).await),
        };
        proxy.health.note_answer(&self.origin);
        tunnel
    }

    async fn reach(&self, proxy: &Proxy) -> Result<(Box<dyn Socket>, IpAddr), BoxError> {
        let (stream, address) = dial(&self.candidates(), port(&proxy.url)).await?;
        let mut socket: Box<dyn Socket> = Box::new(stream);
        if proxy.url.scheme() == "https" {
            socket = Box::new(self.secure(socket, &proxy.url, &[]).await?);
        }
        Ok((socket, address))
    }

    /// Decides who is to blame when the proxy closed a connection without an answer.
    pub async fn after_hang_up(&self, proxy: &Proxy) -> Setback {
        let probe = |origin: Url| async move {
            let ask = async { proxy.ask_about(self.reach(proxy).await?.0, &origin).await };
            within(Instant::now() + self.timeout, ask).await.is_ok()
        };
        proxy.health.hung_up(probe).await
    }

    fn shortage(&self, error: &BoxError) -> Option<Setback> {
        let is_shortage = |io: &io::Error| {
            // The same code means "no route" for IPv6 on a machine that lacks it.
            let no_port = Errno::from_io_error(io) == Some(Errno::ADDRNOTAVAIL);
            is_out_of_descriptors(io) || (no_port && self.addresses.are_routable())
        };
        find(error).any(is_shortage).then(|| Setback::Shortage(root_cause(error).into()))
    }

    fn setback(&self, error: &BoxError) -> Setback {
        if let Some(shortage) = self.shortage(error) {
            shortage
        } else if let Some(error) = find(error).next() {
            if *error == rustls::Error::AlertReceived(AlertDescription::NoApplicationProtocol) {
                // The server speaks only HTTP/2, so one bad response must not cut off its other URLs.
                self.avoids_http2.store(false, Relaxed);
            }
            Setback::Final(tls_error(error).into())
        } else if error.is::<Elapsed>() {
            Setback::Unreachable(LinkError::new(Reason::Timeout, "no connection within the limit"))
        } else {
            Setback::Unreachable(LinkError::new(Reason::Connect, root_cause(error)))
        }
    }
}

/// HTTP/2 forbids headers such as `Connection`, so a response with one is a `PROTOCOL_ERROR`.
fn fall_back(avoids_http2: &AtomicBool, error: &BoxError) -> bool {
    let reasons = [h2::Reason::HTTP_1_1_REQUIRED, h2::Reason::PROTOCOL_ERROR];
    let is_needed = find(error).filter_map(h2::Error::reason).any(|it| reasons.contains(&it));
    avoids_http2.fetch_or(is_needed, Relaxed);
    is_needed
}

async fn within<T, E: Into<BoxError>>(
    deadline: Instant,
    work: impl Future<Output = Result<T, E>>,
) -> Result<T, BoxError> {
    timeout_at(deadline, work).await?.map_err(Into::into)
}
