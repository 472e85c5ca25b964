//! Connections that record when they last sent or received a byte, so that a slow server can be
//! told from one that has stopped responding.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};
use std::time::Duration;

use blobflow_runtime::{BoxError, lock};
use futures::future::BoxFuture;
use http::Uri;
use http::uri::Scheme;
use hyper_rustls::{HttpsConnector, MaybeHttpsStream};
use hyper_util::client::legacy::connect::proxy::Tunnel;
use hyper_util::client::legacy::connect::{Connected, Connection, HttpConnector};
use hyper_util::client::proxy::matcher::Matcher;
use hyper_util::rt::TokioIo;
use rustls::ClientConfig;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::time::Instant;
use tower_service::Service;

use super::error::root_cause;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// Keeps a NAT gateway from forgetting a quiet connection.
const KEEPALIVE: Duration = Duration::from_secs(15);
/// Limits the unsent bytes in a socket's buffer. Otherwise the kernel accepts megabytes at once,
/// and the connection looks idle while it sends them.
const MOST_UNSENT_BYTES: u32 = 128 << 10;

/// The proxy itself, and not the server behind it, cannot be reached.
#[derive(Debug, thiserror::Error)]
#[error("cannot reach the proxy: {0}")]
pub(crate) struct ProxyDown(String);

/// Connects to a server, directly or through a proxy. The caller adds TLS to the server.
#[derive(Clone)]
pub(crate) struct Connector {
    pub proxies: Arc<Matcher>,
    pub tls: Arc<ClientConfig>,
}

impl Service<Uri> for Connector {
    type Response = MaybeHttpsStream<TokioIo<Socket>>;
    type Error = BoxError;
    type Future = BoxFuture<'static, Result<Self::Response, BoxError>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, server: Uri) -> Self::Future {
        let Some(proxy) = self.proxies.intercept(&server) else {
            return Box::pin(async {
                Ok(MaybeHttpsStream::Http(Peer::Server.call(server).await?))
            });
        };
        let via = |peer| HttpsConnector::from((peer, self.tls.clone()));
        if server.scheme() == Some(&Scheme::HTTP) {
            return via(Peer::ForwardingProxy).call(proxy.uri().clone());
        }
        let mut tunnel = Tunnel::new(proxy.uri().clone(), via(Peer::TunnellingProxy));
        if let Some(credentials) = proxy.basic_auth() {
            tunnel = tunnel.with_auth(credentials.clone());
        }
        Box::pin(async move { Ok(tunnel.call(server).await?) })
    }
}

/// The other end of a TCP connection.
#[derive(Clone, Copy, PartialEq)]
enum Peer {
    Server,
    ForwardingProxy,
    TunnellingProxy,
}

impl Service<Uri> for Peer {
    type Response = TokioIo<Socket>;
    type Error = BoxError;
    type Future = BoxFuture<'static, Result<Self::Response, BoxError>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, address: Uri) -> Self::Future {
        let (peer, mut tcp) = (*self, HttpConnector::new());
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        tcp.set_keepalive(Some(KEEPALIVE));
        tcp.set_connect_timeout(Some(CONNECT_TIMEOUT));
        Box::pin(async move {
            let stream = match tcp.call(address).await {
                Ok(stream) => stream.into_inner(),
                Err(error) if peer == Self::Server => return Err(error.into()),
                Err(error) => return Err(ProxyDown(root_cause(&error)).into()),
            };
            // Some sandboxes lack the option. Progress is then seen in larger steps.
            let _ = socket2::SockRef::from(&stream).set_tcp_notsent_lowat(MOST_UNSENT_BYTES);
            let activity = Activity(Arc::new(Mutex::new(Instant::now())));
            Ok(TokioIo::new(Socket { stream, peer, activity }))
        })
    }
}

/// When a connection last sent or received a byte.
#[derive(Clone)]
pub(crate) struct Activity(Arc<Mutex<Instant>>);

impl Activity {
    pub(crate) fn latest(&self) -> Instant {
        *lock(&self.0)
    }

    fn note<T>(&self, poll: Poll<io::Result<T>>) -> Poll<io::Result<T>> {
        if matches!(poll, Poll::Ready(Ok(_))) {
            *lock(&self.0) = Instant::now();
        }
        poll
    }
}

pub(crate) struct Socket {
    stream: TcpStream,
    peer: Peer,
    activity: Activity,
}

impl Connection for Socket {
    fn connected(&self) -> Connected {
        Connected::new().proxy(self.peer == Peer::ForwardingProxy).extra(self.activity.clone())
    }
}

impl AsyncRead for Socket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        into: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let poll = Pin::new(&mut self.stream).poll_read(cx, into);
        self.activity.note(poll)
    }
}

impl AsyncWrite for Socket {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let poll = Pin::new(&mut self.stream).poll_write_vectored(cx, slices);
        self.activity.note(poll)
    }

    /// Without this, hyper copies each body into a buffer of its own.
    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
