//! Asks a proxy for a tunnel to a host, with HTTP's `CONNECT` or with SOCKS5 (RFC 1928 and 1929).

use std::io;
use std::sync::Arc;

use http::header::{HOST, MAX_FORWARDS, PROXY_AUTHORIZATION};
use http::request::Builder;
use http::{HeaderValue, Request, StatusCode};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use url::{Host, Url};

use super::proxy_health::ProxyHealth;
use crate::base::{BoxError, authority};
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

impl From<io::Error> for TunnelError {
    fn from(_: io::Error) -> Self {
        Self::HungUp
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
        mut socket: Box<dyn Socket>,
        to: &Url,
    ) -> Result<Box<dyn Socket>, TunnelError> {
        let port = to.port_or_known_default().unwrap_or_default();
        if let Protocol::Socks5(login) = &self.protocol {
            socks_greet(&mut socket, login.as_ref()).await?;
            socks_connect(&mut socket, to.host().unwrap_or(Host::Domain("")), port).await?;
            return Ok(socket);
        }
        let target = format!("{}:{port}", to.host_str().unwrap_or_default());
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

const SOCKS_VERSION: u8 = 5;
const NO_LOGIN: u8 = 0;
const PASSWORD: u8 = 2;
const IPV4: u8 = 1;
const DOMAIN: u8 = 3;
const IPV6: u8 = 4;

async fn socks_greet(
    socket: &mut Box<dyn Socket>,
    login: Option<&(String, String)>,
) -> Result<(), TunnelError> {
    let methods = if login.is_some() { &[2, NO_LOGIN, PASSWORD][..] } else { &[1, NO_LOGIN] };
    let wrong_login = TunnelError::Unusable("it wants another user name or password (SOCKS5)");
    match (exchange(socket, &[&[SOCKS_VERSION], methods]).await?, login) {
        ([SOCKS_VERSION, NO_LOGIN], _) => Ok(()),
        ([SOCKS_VERSION, PASSWORD], Some((user, password))) => {
            let Some((user, password)) = with_length(user).zip(with_length(password)) else {
                return Err(TunnelError::Unusable(
                    "SOCKS5 allows 255 bytes in a user name or password",
                ));
            };
            let [_, status] = exchange(socket, &[&[1], &user, &password]).await?;
            if status == 0 { Ok(()) } else { Err(wrong_login) }
        }
        ([SOCKS_VERSION, _], _) => Err(wrong_login),
        _ => Err(TunnelError::Unusable("it does not speak SOCKS5")),
    }
}

async fn socks_connect(
    socket: &mut Box<dyn Socket>,
    host: Host<&str>,
    port: u16,
) -> Result<(), TunnelError> {
    const CONNECT: u8 = 1;
    let (kind, address) = match host {
        Host::Ipv4(address) => (IPV4, address.octets().to_vec()),
        Host::Ipv6(address) => (IPV6, address.octets().to_vec()),
        Host::Domain(name) => {
            (DOMAIN, with_length(name).ok_or_else(|| declined("the name is too long"))?)
        }
    };
    let request = [&[SOCKS_VERSION, CONNECT, 0, kind][..], &address, &port.to_be_bytes()];
    let [_, reply] = exchange(socket, &request).await?;
    if reply != 0 {
        return Err(declined(&format!("SOCKS5 reply {reply}")));
    }
    // Skip the rest of the reply: a reserved byte, and the address and port that the proxy uses.
    let address_length = match socket.read_u16().await?.to_be_bytes() {
        [_, IPV4] => 4,
        [_, IPV6] => 16,
        [_, DOMAIN] => socket.read_u8().await?.into(),
        _ => return Err(TunnelError::Unusable("it does not speak SOCKS5")),
    };
    socket.read_exact(&mut vec![0; address_length + 2]).await?;
    Ok(())
}

/// Sends a SOCKS message, and reads the first two bytes of the answer.
async fn exchange(socket: &mut Box<dyn Socket>, parts: &[&[u8]]) -> io::Result<[u8; 2]> {
    socket.write_all(&parts.concat()).await?;
    Ok(socket.read_u16().await?.to_be_bytes())
}

fn with_length(text: &str) -> Option<Vec<u8>> {
    Some([&[u8::try_from(text.len()).ok()?], text.as_bytes()].concat())
}
