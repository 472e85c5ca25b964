//! Asks a proxy for a tunnel to a host, with HTTP's `CONNECT` or with SOCKS5.
//!
//! hyper-util has connectors for both, but does not export their errors. Only their text would tell
//! our wrong credentials from a dead host. So `CONNECT` is one request on our HTTP/1 connection.

use std::sync::Arc;

use http::header::{HOST, MAX_FORWARDS, PROXY_AUTHORIZATION};
use http::request::Builder;
use http::{HeaderValue, Request, StatusCode};
use url::{Host, Url};

use super::proxy_health::ProxyHealth;
use super::socks;
use super::tunnel_error::{TunnelError, declined};
use crate::base::{BoxError, authority, port};
use crate::http::wire::{Http1, Malformed, Socket};

pub(crate) const WANTS_CREDENTIALS: &str = "it wants other credentials (HTTP 407)";

pub(crate) struct Proxy {
    /// Where the proxy listens. The scheme is `https` if it is reached over TLS, else `http`.
    pub url: Url,
    pub protocol: Protocol,
    pub health: Arc<ProxyHealth>,
}

pub(crate) enum Protocol {
    /// With the value of `Proxy-Authorization`.
    Http(Option<HeaderValue>),
    /// With a user name and a password.
    Socks5(Option<(String, String)>),
}

impl Proxy {
    /// Whether requests for `url` are sent to the proxy itself, and not through a tunnel.
    pub fn forwards(&self, url: &Url) -> bool {
        matches!(self.protocol, Protocol::Http(_)) && url.scheme() == "http"
    }

    pub fn authorization(&self) -> Option<HeaderValue> {
        if let Protocol::Http(value) = &self.protocol { value.clone() } else { None }
    }

    pub async fn tunnel(
        &self,
        mut socket: Box<dyn Socket>,
        to: &Url,
    ) -> Result<Box<dyn Socket>, TunnelError> {
        let (host, port) = (to.host_str().unwrap_or_default(), port(to));
        if let Protocol::Socks5(login) = &self.protocol {
            socks::greet(&mut socket, login.as_ref()).await?;
            socks::connect(&mut socket, to.host().unwrap_or(Host::Domain("")), port).await?;
            return Ok(socket);
        }
        let target = format!("{host}:{port}");
        let mut connection = Http1::new(socket);
        match self.send(&mut connection, Request::connect(&target).header(HOST, &target)).await {
            Ok(status) if status.is_success() => Ok(connection.into_socket()),
            Ok(StatusCode::PROXY_AUTHENTICATION_REQUIRED) => {
                Err(TunnelError::Unusable(WANTS_CREDENTIALS))
            }
            Ok(status) => Err(declined(&format!("HTTP {}", status.as_u16()))),
            Err(error) if error.is::<Malformed>() => Err(declined(&error.to_string())),
            Err(_) => Err(TunnelError::HungUp),
        }
    }

    /// Succeeds if the proxy gives any answer about `origin`. No object is requested.
    pub async fn ask_about(&self, socket: Box<dyn Socket>, origin: &Url) -> Result<(), BoxError> {
        if self.forwards(origin) {
            // With `Max-Forwards: 0`, the proxy answers by itself (RFC 9110, section 7.6.2).
            let request = Request::options(origin.as_str()).header(HOST, authority(origin));
            return self
                .send(&mut Http1::new(socket), request.header(MAX_FORWARDS, 0))
                .await
                .map(drop);
        }
        match self.tunnel(socket, origin).await {
            Ok(_) | Err(TunnelError::Declined(_)) => Ok(()),
            Err(_) => Err("no answer".into()),
        }
    }

    async fn send(&self, connection: &mut Http1, request: Builder) -> Result<StatusCode, BoxError> {
        let mut request = request.body(())?;
        request.headers_mut().extend(self.authorization().map(|it| (PROXY_AUTHORIZATION, it)));
        Ok(connection.send(request).await?.status)
    }
}
