//! Asks a proxy for a tunnel to a host, with HTTP's `CONNECT` or with SOCKS5 (RFC 1928 and 1929).
//!
//! hyper-util has connectors for both, but does not export their errors. Only their text would tell
//! our wrong credentials from a dead host. So `CONNECT` is one request on our HTTP/1 connection.

use std::sync::Arc;

use http::header::{HOST, MAX_FORWARDS, PROXY_AUTHORIZATION};
use http::request::Builder;
use http::{HeaderValue, Request, StatusCode};
use tokio_socks::Error as SocksError;
use tokio_socks::tcp::Socks5Stream;
use url::Url;

use super::proxy_health::ProxyHealth;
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

pub(crate) enum TunnelError {
    /// The proxy answered that it would not or could not connect to the host.
    Declined(String),
    /// The proxy will serve no request, for example because our credentials are wrong.
    Unusable(&'static str),
    /// The connection closed or broke without an answer.
    HungUp,
}

impl From<SocksError> for TunnelError {
    fn from(error: SocksError) -> Self {
        use SocksError::*;
        match error {
            Io(_) => Self::HungUp,
            GeneralSocksServerFailure
            | ConnectionNotAllowedByRuleset
            | NetworkUnreachable
            | HostUnreachable
            | ConnectionRefused
            | TtlExpired
            | CommandNotSupported
            | AddressTypeNotSupported
            | InvalidTargetAddress(_) => declined(&format!("SOCKS5: {error}")),
            NoAcceptableAuthMethods | AuthorizationRequired | PasswordAuthFailure(_) => {
                Self::Unusable("it wants another user name or password (SOCKS5)")
            }
            InvalidAuthValues(_) => {
                Self::Unusable("SOCKS5 allows 1 to 255 bytes in a user name or password")
            }
            _ => Self::Unusable("it does not speak SOCKS5"),
        }
    }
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
        socket: Box<dyn Socket>,
        to: &Url,
    ) -> Result<Box<dyn Socket>, TunnelError> {
        let (host, port) = (to.host_str().unwrap_or_default(), port(to));
        if let Protocol::Socks5(login) = &self.protocol {
            let target = (host.trim_matches(['[', ']']), port);
            let tunnel = match login {
                Some((user, password)) => {
                    Socks5Stream::connect_with_password_and_socket(socket, target, user, password)
                        .await
                }
                None => Socks5Stream::connect_with_socket(socket, target).await,
            };
            return Ok(tunnel?.into_inner());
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

fn declined(answer: &str) -> TunnelError {
    TunnelError::Declined(format!(
        "the proxy would not or could not connect to the host ({answer})"
    ))
}
