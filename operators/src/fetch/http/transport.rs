//! One HTTP exchange. Nothing outside this file knows the client library.

use std::error::Error;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::header::{ACCEPT_ENCODING, TRANSFER_ENCODING};
use http::{HeaderMap, HeaderValue, StatusCode, Version};
use hyper_util::client::legacy::connect::{HttpConnector, proxy::Tunnel};
use reqwest::dns::{Addrs, Name, Resolve, Resolving};
use rustix::io::Errno;
use url::Url;

use super::Setback;
use super::dns::Addresses;
use super::route::{Route, proxy_fault};
use crate::fetch::builder::Settings;
use crate::fetch::error::{LinkError, LocalFault, Reason};
use crate::fetch::limits::is_out_of_descriptors;

type TunnelError = <Tunnel<HttpConnector> as tower_service::Service<http::Uri>>::Error;

/// The connections to one host. The idle ones close when the last clone goes.
#[derive(Clone)]
pub(super) struct Client(reqwest::Client);

impl Client {
    pub fn new(
        settings: &Settings,
        route: &Route,
        addresses: &Arc<Addresses>,
        tls: rustls::ClientConfig,
    ) -> Result<Self, LocalFault> {
        let identity = [(ACCEPT_ENCODING, HeaderValue::from_static("identity"))];
        let mut builder = reqwest::Client::builder()
            .tls_backend_preconfigured(tls)
            .dns_resolver(Checked(addresses.clone()))
            .no_proxy()
            .redirect(reqwest::redirect::Policy::none())
            .user_agent(&settings.user_agent)
            .default_headers(HeaderMap::from_iter(identity))
            .connect_timeout(settings.connect_timeout)
            .pool_idle_timeout(Duration::from_secs(30))
            .pool_max_idle_per_host(settings.host_concurrency)
            .tcp_keepalive(None)
            .tcp_keepalive_interval(None)
            .tcp_keepalive_retries(None)
            .http1_title_case_headers()
            .http1_allow_obsolete_multiline_headers_in_responses(true)
            .http1_allow_spaces_after_header_name_in_responses(true)
            .http1_ignore_invalid_headers_in_responses(true)
            .http1_max_headers(2000)
            .http2_max_header_list_size(256 << 10);
        if let Some(proxy) = &route.proxy {
            let mut via = reqwest::Proxy::all(proxy.url.as_str()).map_err(proxy_fault)?;
            if let Some(credentials) = &proxy.credentials {
                via = via.custom_http_auth(credentials.clone());
            }
            builder = builder.proxy(via);
        }
        let fault = |error| LocalFault::new("set up an HTTP client", error, "Check the settings");
        builder.build().map(Self).map_err(fault)
    }

    pub async fn get(
        self,
        url: &Url,
        headers: HeaderMap,
        route: &Route,
        addresses: &Addresses,
    ) -> Result<Response, Setback> {
        match self.0.get(url.clone()).headers(headers).send().await {
            Ok(response) => Ok(Response(response)),
            Err(error) => Err(classify(error.without_url(), url, route, addresses)),
        }
    }
}

/// Gives the client the addresses that passed the guard, so it never looks a name up again.
struct Checked(Arc<Addresses>);

impl Resolve for Checked {
    fn resolve(&self, _: Name) -> Resolving {
        let addresses = self.0.latest().into_iter().map(|ip| SocketAddr::new(ip, 0));
        Box::pin(std::future::ready(Ok(Box::new(addresses) as Addrs)))
    }
}

pub(super) struct Response(reqwest::Response);

/// A body that ended before its time.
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
        self.0.status()
    }

    pub fn headers(&self) -> &HeaderMap {
        self.0.headers()
    }

    /// The URL that answered, without credentials.
    pub fn url(&self) -> &Url {
        self.0.url()
    }

    /// The bytes still to come, if the response declares its length.
    pub fn length(&self) -> Option<u64> {
        self.0.content_length()
    }

    pub async fn chunk(&mut self) -> Result<Option<Bytes>, Cut> {
        let error = match self.0.chunk().await {
            Ok(chunk) => return Ok(chunk),
            Err(error) => error.without_url(),
        };
        let unframed = self.0.version() < Version::HTTP_2
            && self.length().is_none()
            && !self.headers().contains_key(TRANSFER_ENCODING);
        let closed = find::<io::Error>(&error).any(|io| io.kind() == io::ErrorKind::UnexpectedEof);
        let error = LinkError::new(Reason::Body, root_cause(&error));
        Err(Cut { error, maybe_whole: unframed && closed })
    }
}

fn classify(error: reqwest::Error, url: &Url, route: &Route, addresses: &Addresses) -> Setback {
    let link = |reason| LinkError::new(reason, root_cause(&error));
    let is_shortage = |io: &io::Error| {
        // The same code means "no route" for IPv6 on a machine that lacks it.
        let no_port = Errno::from_io_error(io) == Some(Errno::ADDRNOTAVAIL);
        is_out_of_descriptors(io) || (no_port && addresses.are_routable())
    };
    if find(&error).any(is_shortage) {
        return Setback::Shortage(root_cause(&error).into());
    }
    let proxy_failed = match find::<TunnelError>(&error).next() {
        // The proxy works, and says that the host does not.
        Some(TunnelError::TunnelUnsuccessful) => {
            let detail = "the proxy would not or could not connect to the host";
            return Setback::Unreachable(LinkError::new(Reason::Connect, detail));
        }
        Some(_) => true,
        None => route.proxy.is_some() && error.is_connect() && url.scheme() == "http",
    };
    if proxy_failed {
        Setback::Final(proxy_fault(root_cause(&error)).into())
    } else if error.is_builder() {
        Setback::Final(link(Reason::InvalidUri).into())
    } else if find::<rustls::Error>(&error).next().is_some() {
        Setback::Final(link(Reason::Tls).into())
    } else if find(&error).any(hyper::Error::is_parse) {
        Setback::Final(link(Reason::Protocol).into())
    } else if error.is_connect() && error.is_timeout() {
        Setback::Unreachable(LinkError::new(Reason::Timeout, "no connection within the limit"))
    } else if error.is_connect() {
        Setback::Unreachable(link(Reason::Connect))
    } else {
        Setback::Dropped(link(Reason::Connect))
    }
}

/// An error and all below it. `io::Error::source` skips the error that it wraps.
fn causes<'a>(error: &'a (dyn Error + 'static)) -> impl Iterator<Item = &'a (dyn Error + 'static)> {
    std::iter::successors(Some(error), |&error| match error.downcast_ref::<io::Error>() {
        Some(io) => io.get_ref().map(|inner| inner as &(dyn Error + 'static)),
        None => error.source(),
    })
}

fn find<T: Error + 'static>(error: &reqwest::Error) -> impl Iterator<Item = &T> {
    causes(error).filter_map(|cause| cause.downcast_ref())
}

fn root_cause(error: &reqwest::Error) -> String {
    causes(error).last().map(ToString::to_string).unwrap_or_default()
}
