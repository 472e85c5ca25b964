//! Opens a connection to one host: TCP, a proxy's tunnel, TLS, and the HTTP handshake.

use std::convert::Infallible;
use std::future::{Ready, poll_fn, ready};
use std::net::SocketAddr;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use http::Uri;
use hyper::client::conn::http2;
use hyper_rustls::HttpsConnector;
use hyper_util::client::legacy::connect::dns::Name;
use hyper_util::client::legacy::connect::proxy::Tunnel;
use hyper_util::client::legacy::connect::{Connection, HttpConnector};
use hyper_util::rt::{TokioExecutor, TokioTimer};
use rustls::ClientConfig;
use tower_service::Service;

use super::dns::Addresses;
use super::http1::{Http1, LARGEST_HEAD, NoBody, Room, Socket};
use super::route::Route;
use crate::error::BoxError;

const PING: Duration = Duration::from_secs(15);

pub(super) type TunnelError = <Tunnel<HttpConnector> as Service<Uri>>::Error;

pub(super) enum Link {
    Http1(Box<Http1>),
    Http2(http2::SendRequest<NoBody>),
}

pub(super) async fn connect(
    origin: &Uri,
    route: &Route,
    addresses: &Arc<Addresses>,
    tls: &Arc<ClientConfig>,
    room: Room,
) -> Result<Link, BoxError> {
    let mut tcp = HttpConnector::new_with_resolver(Checked(addresses.clone()));
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    let Some(proxy) = &route.proxy else {
        return handshake(HttpsConnector::from((tcp, tls.clone())), origin.clone(), room).await;
    };
    let (mut proxy_tls, address) = (ClientConfig::clone(tls), proxy.url.as_str().parse()?);
    proxy_tls.alpn_protocols.clear();
    let to_proxy = HttpsConnector::from((tcp, proxy_tls));
    if origin.scheme_str() == Some("http") {
        return handshake(to_proxy, address, room).await;
    }
    let tunnel =
        proxy.credentials.iter().cloned().fold(Tunnel::new(address, to_proxy), Tunnel::with_auth);
    handshake(HttpsConnector::from((tunnel, tls.clone())), origin.clone(), room).await
}

async fn handshake<C>(mut connector: C, to: Uri, room: Room) -> Result<Link, BoxError>
where
    C: Service<Uri, Error = BoxError, Response: Socket + Connection + 'static>,
{
    poll_fn(|context| connector.poll_ready(context)).await?;
    let socket = connector.call(to).await?;
    let is_http2 = socket.connected().is_negotiated_h2();
    let socket: Box<dyn Socket> = Box::new(socket);
    if is_http2 {
        let mut settings = http2::Builder::new(TokioExecutor::new());
        // Pings detect a connection that died silently, which every fetch would keep using.
        settings.timer(TokioTimer::new()).keep_alive_interval(PING).keep_alive_timeout(PING);
        let (sender, driver) =
            settings.max_header_list_size(LARGEST_HEAD as u32).handshake(socket).await?;
        tokio::spawn(driver);
        return Ok(Link::Http2(sender));
    }
    Ok(Link::Http1(Http1::over(socket, room).await?))
}

/// A resolver that returns the addresses already checked by the address guard. A second DNS look-up
/// could return addresses that the guard has not seen.
#[derive(Clone)]
struct Checked(Arc<Addresses>);

impl Service<Name> for Checked {
    type Response = std::vec::IntoIter<SocketAddr>;
    type Error = Infallible;
    type Future = Ready<Result<Self::Response, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, _: Name) -> Self::Future {
        let addresses = self.0.latest().into_iter().map(|ip| SocketAddr::new(ip, 0));
        ready(Ok(addresses.collect::<Vec<_>>().into_iter()))
    }
}
