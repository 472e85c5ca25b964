//! The HTTP client for object stores. It makes single attempts; `transport` retries them.

use std::error::Error;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::{TryStreamExt, future, stream};
use http::header::PROXY_AUTHORIZATION;
use http::uri::Scheme;
use http::{Extensions, Request, Response};
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper_rustls::HttpsConnector;
use hyper_util::client::legacy;
use hyper_util::client::legacy::connect::{CaptureConnection, capture_connection};
use hyper_util::client::proxy::matcher::Matcher;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use opendal::{Buffer, ErrorKind, HttpBody};
use rustix::io::Errno;
use rustls_platform_verifier::BuilderVerifierExt;
use tokio::time::Instant;

use super::connect::{Activity, Connector, ProxyDown};
use super::error::root_cause;

#[derive(Clone)]
pub(crate) struct Client {
    pool: Arc<legacy::Client<HttpsConnector<Connector>, Full<Buffer>>>,
    proxies: Arc<Matcher>,
}

impl Client {
    pub(crate) fn new() -> io::Result<Self> {
        let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let tls = rustls::ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .and_then(BuilderVerifierExt::with_platform_verifier)
            .map_err(io::Error::other)?;
        let (tls, proxies) = (Arc::new(tls.with_no_client_auth()), Arc::new(Matcher::from_env()));
        let connector = Connector { proxies: proxies.clone(), tls: tls.clone() };
        let pool = legacy::Client::builder(TokioExecutor::new())
            .pool_timer(TokioTimer::new())
            .build(HttpsConnector::from((connector, tls)));
        Ok(Self { pool: Arc::new(pool), proxies })
    }

    /// Sends a request without following redirects. With `streaming`, a successful response's body
    /// is left for the caller to read. Any other body is read into memory.
    pub(crate) fn send(
        &self,
        mut request: Request<Buffer>,
        streaming: bool,
    ) -> (impl Future<Output = Result<Response<Body>, Failure>>, Traffic) {
        // Add the proxy's credentials to plain HTTP requests only. HTTPS goes through a tunnel,
        // where this header would reach the server instead of the proxy.
        if request.uri().scheme() == Some(&Scheme::HTTP)
            && let Some(proxy) = self.proxies.intercept(request.uri())
            && let Some(credentials) = proxy.basic_auth()
        {
            request.headers_mut().insert(PROXY_AUTHORIZATION, credentials.clone());
        }
        let traffic =
            Traffic { began: Instant::now(), connection: capture_connection(&mut request) };
        let response = self.pool.request(request.map(Full::new));
        let exchange = async move {
            let (head, body) = response.await.map_err(|it| Failure::of(&it))?.into_parts();
            let body = match streaming && head.status.is_success() {
                true => Body::Arriving(body),
                false => {
                    Body::Whole(body.collect().await.map_err(|it| Failure::of(&it))?.to_bytes())
                }
            };
            Ok(Response::from_parts(head, body))
        };
        (exchange, traffic)
    }
}

pub(crate) struct Traffic {
    began: Instant,
    connection: CaptureConnection,
}

impl Traffic {
    /// The last time that a byte was sent or received, or the request's start if none has been.
    pub(crate) fn moved_at(&self) -> Instant {
        let mut extras = Extensions::new();
        if let Some(connection) = &*self.connection.connection_metadata() {
            connection.get_extras(&mut extras);
        }
        extras.get().map_or(self.began, |it: &Activity| it.latest().max(self.began))
    }
}

pub(crate) enum Body {
    Whole(Bytes),
    Arriving(Incoming),
}

impl From<Body> for HttpBody {
    /// Passes no expected length to opendal, because hyper already checks it.
    fn from(body: Body) -> Self {
        match body {
            Body::Whole(bytes) => Self::new(stream::iter([Ok(bytes.into())]), None),
            Body::Arriving(body) => {
                let cut = |error| {
                    opendal::Error::new(ErrorKind::Unexpected, "the body was cut").set_source(error)
                };
                // Drop empty chunks, because opendal treats one as the end of the body.
                let chunks = body.into_data_stream().try_filter(|it| future::ready(!it.is_empty()));
                Self::new(chunks.map_ok(Buffer::from).map_err(cut), None)
            }
        }
    }
}

/// Why an attempt did not get a complete response.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Failure {
    #[error("nothing moved for {} s (the storage option retry_for sets the wait)", .0.as_secs())]
    Silence(Duration),
    /// The proxy is down, or the process is out of descriptors.
    #[error("{0}")]
    Local(String),
    #[error("{0}")]
    Connection(String),
}

impl Failure {
    fn of(error: &(dyn Error + 'static)) -> Self {
        let is_local = std::iter::successors(Some(error), |&it| it.source()).any(|cause| {
            let errno = cause.downcast_ref().and_then(Errno::from_io_error);
            cause.is::<ProxyDown>() || matches!(errno, Some(Errno::MFILE | Errno::NFILE))
        });
        if is_local { Self::Local(root_cause(error)) } else { Self::Connection(root_cause(error)) }
    }
}
